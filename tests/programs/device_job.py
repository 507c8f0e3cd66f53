"""Checks the device path on three workers, against the bits of the host's.

The arguments are a scratch folder and the device: cuda, or cpu. With cpu, tensors stand in for a
GPU's, and a memfd for CUDA's IPC. Worker 0 prints a line for each check that has passed.
"""

import collections
import contextlib
import copy
import functools
import itertools
import logging.handlers
import os
import re
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import psvar.torch
from psvar._api import devices
from psvar._api.torch_backend import TorchBackend
from psvar._cli.doctor import command, workload
from psvar._cli.doctor.report import HostReport, Report, as_text
from psvar._data.device import rings
from psvar._data.device.backend import Refused
from psvar._data.device.tasks import PostTurn

SCRATCH, KIND = Path(sys.argv[1]), sys.argv[2]
ME = MPI.COMM_WORLD.rank
CHECKS = []
LAYOUTS = {
    "one host": {},
    "two hosts": {"PSVAR_PRETEND_HOSTS": "2,1"},
    "no shared memory": {"PSVAR_SHARED_MEMORY": "0"},
    "a dedicated server": {"PSVAR_SERVERS": "1"},
}
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


def check(function):
    CHECKS.append(function)
    return function


def export_by_memfd(_backend, ring):
    return f"/proc/{os.getpid()}/fd/{ring.descriptor}", len(ring)


def open_memfd(_backend, handle):
    return torch.from_file(handle[0], shared=True, size=handle[1], dtype=torch.uint8)


def empty_in_memfd(backend, size, dtype, empty=TorchBackend.empty):
    if dtype != "uint8":
        return empty(backend, size, dtype)
    os.ftruncate(descriptor := os.memfd_create("ring"), size)
    ring = open_memfd(backend, (f"/proc/self/fd/{descriptor}", size))
    ring.descriptor = descriptor
    return ring


def copy_to_one_dtype(targets, sources, copy=torch._foreach_copy_):
    assert len({target.dtype for target in targets}) == 1, "older torch garbles these on CUDA"
    copy(targets, sources)


@contextlib.contextmanager
def on(kind):
    """Gives the device for tensors: that under test, or with None the host."""
    with contextlib.ExitStack() as stack:
        if kind == "cpu":
            stack.enter_context(mock.patch.multiple(devices, TORCH_DEVICE=kind, JAX_PLATFORM=kind))
            stack.enter_context(mock.patch("psvar.torch._memory.is_on_host", lambda _: False))
        yield torch.device(kind or "cpu")


def in_job(function, settings=(), kind=KIND, **options):
    """Returns what the function does on this rank, the stats of the GPU, and the warnings."""
    log, results = logging.handlers.BufferingHandler(100), [None, None]

    def main():
        with on(kind) as device:
            results[:] = function(device), psvar.stats()["gpu"]
            psvar.barrier()
            psvar.shutdown()

    # So small that a few thousand numbers take many buckets, rounds and turns.
    with mock.patch.dict(os.environ, {"_PSVAR_SIZES": "1024,512,512,4096", **dict(settings)}):
        logging.getLogger("psvar").addHandler(log)
        psvar.run(main, **options)
        logging.getLogger("psvar").removeHandler(log)
    return *results, MPI.COMM_WORLD.allreduce([record.getMessage() for record in log.buffer])


def bits(tensors):
    return [(t.dtype, t.shape, t.detach().cpu().double().numpy().tobytes()) for t in tensors]


def same_as_on_the_host(function, settings=(), kind=KIND, **options):
    found, gpu, warnings = in_job(function, settings, kind, **options)
    expected, no_gpu, expected_warnings = in_job(function, settings, None, **options)
    assert (found, no_gpu) == (expected, None), (function.__name__, settings)
    return gpu, [text for text in warnings if text not in expected_warnings]


def noise(shape, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1000 * seed + psvar.worker_id())
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def tree(seed, device):
    shapes = (3, 700), (), (0,), (5,)
    leaves = [noise(shape, seed, dtype).to(device) for dtype in DTYPES for shape in shapes]
    return [*leaves, noise((40, 30), seed).to(device).t()]


def averages(device):
    me, seen = psvar.worker_id(), []
    for seed, weight in enumerate([1, 1, 0.3 + me, me, 0]):
        seen += psvar.average(
            [*tree(seed, device), torch.arange(me, me + 3).to(device)], weight=weight
        )
        psvar.average(leaves := tree(seed, device), weight=weight, inplace=True)
        handles = [psvar.average(leaves, weight=weight, wait=False) for _ in range(2)]
        seen += [leaf.clone() for leaf in leaves]
        torch._foreach_zero_(leaves)
        seen += [leaf for handle in handles for leaf in handle.wait()]
    return bits(seen)


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weights = nn.ParameterList(noise((9, 111), 0, dtype) for dtype in DTYPES)
        self.kernel = nn.Parameter(noise((2, 3, 2, 2), 1).to(memory_format=torch.channels_last))
        self.register_buffer("count", torch.zeros(2, dtype=torch.int64))
        self.register_buffer("narrow", torch.arange(3, dtype=torch.int8))
        self.register_buffer("wider", torch.arange(3, dtype=torch.int32))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.to(device)

    def change(self, seed):
        for each in [*self.parameters(), self.mask]:
            each.detach().add_(noise(each.shape, seed, each.dtype).to(each.device))
        self.count += psvar.worker_id() + 1

    def bits(self):
        return bits(self.state_dict().values())


def steps(model, seeds, **options):
    for seed in seeds:
        model.change(seed)
        psvar.sync(**options)
        yield model.bits()


def bytes_to_host():
    return (psvar.stats()["gpu"] or {}).get("bytes_to_host", 0)


def jax_for_the_device():
    jax = pytest.importorskip("jax")
    if (KIND == "cuda") != (jax.default_backend() == "gpu"):
        pytest.skip("JAX is on another device")
    return jax


@check
def averages_have_the_bits_of_the_host():
    for name, settings in LAYOUTS.items():
        gpu, warnings = same_as_on_the_host(averages, settings)
        assert not warnings
        assert gpu["path"] == "device" if gpu else name == "a dedicated server"


@check
def one_copy_leaves_the_devices_of_each_host_and_none_those_of_one():
    def count(device):
        psvar.average(leaf := noise(5000, 0).to(device))
        before = bytes_to_host()
        psvar.average(leaf)
        return psvar.allreduce(bytes_to_host() - before) / leaf.nbytes

    assert in_job(count)[0] == 0
    assert in_job(count, LAYOUTS["two hosts"])[0] == 2


@check
def workers_meet_twice_if_the_call_fits_the_smallest_ring():
    def meetings(device):
        psvar.average(leaves := tree(0, device))
        with mock.patch.object(PostTurn, "perform", autospec=True, side_effect=post) as posted:
            psvar.average(leaves)
        return posted.call_count

    post = PostTurn.perform
    assert in_job(meetings)[0] > 10
    for ring_bytes, most in ((60_000, 2), (20_000, 8)):
        with mock.patch.object(TorchBackend, "free_bytes", return_value=96 * ring_bytes * (3 - ME)):
            assert 2 <= in_job(meetings)[0] <= most
            same_as_on_the_host(averages)


@check
def numbers_and_small_host_arrays_join_the_rest_on_the_device():
    def mixed(device):
        seen, others = [], [ME, 0.1 * ME, ME > 0, np.float32(ME / 7), np.arange(ME, ME + 4)[::-1]]
        for weight, wait in itertools.product([1, 0.3 + ME, ME, 0], [True, False]):
            means = psvar.average([noise(999, 0).to(device), *others], weight=weight, wait=wait)
            first, *rest = means if wait else means.wait()
            seen += [bits([first]), [(type(each), np.asarray(each).tobytes()) for each in rest]]
        return seen

    gpu, _ = same_as_on_the_host(mixed)
    assert gpu["path"] == "device"
    same_as_on_the_host(mixed, LAYOUTS["two hosts"], KIND if ME else None)
    for other in (1j, np.zeros(1000)):
        assert in_job(lambda at, x=other: psvar.average([noise(999, 0).to(at), x]))[1] is None


@check
def a_model_that_moves_after_it_is_shared_is_summed_on_the_device():
    def train(_, kind):
        shared = psvar.torch.share(model := Model("cpu"))
        held, seen = shared.variables["weights.2"].value, list(steps(model, range(2)))
        model.change(9)
        with on(kind) as device:
            model.to(device)._apply(torch.clone)  # as a move to the same device copies nothing
            seen += steps(model, range(4))
            kept = psvar._current._context.session.rank.worker.on_device
            assert any(each.is_ahead for each in kept.values()) == bool(kind)
            assert np.array_equal(held, model.weights[2].detach().cpu())
        return seen + list(steps(model.cpu(), range(2)))

    found, expected = (in_job(functools.partial(train, kind=k), kind=None)[0] for k in (KIND, None))
    assert found == expected


@check
def workers_may_differ_in_their_devices_or_be_absent():
    def uneven(device):
        seen = [psvar.average(tree(n, device), weight=int(n < 3 + ME))[0] for n in range(5)]
        return bits(seen + [psvar.average(noise((), n).to(device)) for n in range(3 + ME)])

    for settings in (LAYOUTS["one host"], LAYOUTS["two hosts"]):
        same_as_on_the_host(averages, settings, KIND if ME else None)
        same_as_on_the_host(uneven, settings)


@check
def a_shared_model_has_the_bits_of_the_host():
    def train(device):
        psvar.torch.share(model := Model(device))
        psvar.torch.share(summed := Model(device), "summed", reduce="sum", exclude=["mask"])
        other, seen = psvar.shared(np.zeros(3), "other"), []
        for seed, weight in enumerate([1, 1, 1, 2 + ME, ME, 0.7, 1]):
            summed.change(seed)
            other += seed
            seen += [*steps(model, [seed], weight=weight), summed.bits(), other.tolist()]
        kept = psvar._current._context.session.rank.worker.on_device
        assert any(each.is_ahead for each in kept.values()) == (bool(kept) and on_all)
        return seen

    on_all = True
    for settings in LAYOUTS.values():
        assert not same_as_on_the_host(train, settings)[1]
    on_all = False
    same_as_on_the_host(train, kind=KIND if ME else None)


@check
def steps_leave_the_host_alone_until_it_is_asked():
    def train(device):
        shared, copied = psvar.torch.share(model := Model(device)), []
        variable = shared.variables["weights.2"]

        def step(seed):
            before = bytes_to_host()
            list(steps(model, [seed]))
            psvar.allreduce(1.0)
            copied.append(bytes_to_host() - before)

        for seed in range(3):
            step(seed)
        held = variable.value[1:]
        step(3)
        assert np.array_equal(held, model.weights[2].detach().cpu()[1:])
        del held
        step(4)
        assert np.array_equal(variable, model.weights[2].detach().cpu())
        return copied

    assert in_job(train)[0] == [0, 0, 0, 9 * 111 * 4, 0]
    assert in_job(train, comm=MPI.COMM_SELF)[0] == [0, 0, 0, 9 * 111 * 4, 0]


@check
def a_lone_worker_keeps_its_counters_on_the_device_too():
    def train(device):
        psvar.torch.share(model := Model(device), exclude=["mask", "narrow", "wider"])
        with mock.patch("psvar.torch._staging.Staging.copy") as through_host:
            seen = list(steps(model, range(4), weight=3))
        return seen, through_host.call_count

    same_as_on_the_host(train, comm=MPI.COMM_SELF)


@check
def an_observer_sees_whole_steps_of_the_device():
    def main(device):
        model = nn.Linear(40, 30).to(device)
        nn.init.zeros_(model.weight)
        psvar.torch.share(model, exclude=["bias"])
        count = psvar.shared(np.zeros(1), "count", reduce="mean")
        for _ in range(0 if psvar.is_observer() else 200):
            model.weight.detach().add_(1)
            count += 1
            psvar.sync()
        while psvar.is_observer() and count[0] < 200:
            psvar.sync()
            assert (model.weight == count[0]).all()

    with on(KIND) as device:
        psvar.run(lambda: main(device), observers=1)


@check
def an_average_under_way_does_not_send_a_step_through_the_host():
    def train(device, is_late=False):
        psvar.torch.share(model := Model(device))
        seen = list(steps(model, range(3)))
        before = bytes_to_host()
        for seed in range(2 if is_late else 6):
            time.sleep(0.02 * ME)
            handle = None if is_late and ME else psvar.average(float(ME), name="n", wait=False)
            seen += steps(model, [seed])
            seen.append(handle.wait() if handle else psvar.average(float(ME), name="n"))
        assert is_late or bytes_to_host() == before
        return seen

    same_as_on_the_host(train)
    same_as_on_the_host(lambda device: train(device, is_late=True))


@check
def two_threads_write_back_once():
    def train(device):
        variable = psvar.torch.share(model := Model(device)).variables["kernel"]
        list(steps(model, range(3)))
        before, drain = bytes_to_host(), TorchBackend.drain
        with mock.patch.object(TorchBackend, "drain", lambda b: (time.sleep(0.1), drain(b))):
            (thread := threading.Thread(target=lambda: variable.value)).start()
            variable.tolist()
            thread.join()
        return bytes_to_host() - before == model.kernel.nbytes

    assert in_job(train)[0]


@check
def the_host_can_take_over_at_any_step():
    def train(device):
        shared = psvar.torch.share(model := Model(device))
        variable, path = shared.variables["weights.3"], SCRATCH / "saved"
        events = [
            lambda: psvar.save(path),
            shared.pull,
            lambda: psvar.load(path),
            lambda: (model.change(9), shared.assign(root=1)),
            lambda: variable.push(np.ones(variable.shape)) if ME == 1 else None,
            lambda: psvar.sync(wait=False).wait(),
            lambda: (list(steps(model, range(ME))), psvar.sync(barrier=True)),
            lambda: (list(steps(model, range(ME))), psvar.barrier()),
            lambda: model.weights[2].detach()[0].fill_(torch.inf),
        ]
        seen = []
        for seed, event in enumerate(events):
            seen += steps(model, range(3 * seed, 3 * seed + 3))
            event()
        return [*seen, *steps(model, range(3 + ME)), variable.value.tolist()]

    for settings in (LAYOUTS["one host"], LAYOUTS["two hosts"]):
        same_as_on_the_host(train, settings)


@check
def periodic_saves_hold_the_values_of_the_device():
    def loop(device):
        psvar.torch.share(model := Model(device))
        for seed in psvar.resumable(range(5), SCRATCH / "loop", every=2):
            list(steps(model, [seed]))
        assert psvar.read_checkpoint(SCRATCH / "loop")["kernel"].tolist() == model.kernel.tolist()

    in_job(loop, LAYOUTS["two hosts"])


@check
def optimizers_compression_and_other_modes_go_through_the_host():
    def train(device, **options):
        psvar.torch.share(model := Model(device), **options)
        return list(steps(model, range(3)))

    def take_turns(device):
        psvar.torch.share(model := Model(device), reduce="sum", exclude=["mask"])
        for turn in range(3):
            psvar.barrier()  # also so that nobody declares after the first push
            list(steps(model, [turn] * (turn == ME)))
        psvar.barrier()
        psvar.sync()
        return model.bits()

    same_as_on_the_host(lambda device: train(device, optimizer=psvar.optim.Adam(0.1)))
    same_as_on_the_host(lambda device: train(device, compress="int8"), LAYOUTS["two hosts"])
    same_as_on_the_host(take_turns, mode="async")


@check
def a_failed_check_sends_all_through_the_host_with_one_line():
    def refuse(*_):
        raise Refused("no")

    def both(device):
        psvar.torch.share(model := Model(device))
        return list(steps(model, range(3))), averages(device)

    # On a card the real `open` must run, as it tells the owner that nobody holds its ring.
    in_torch = torch.UntypedStorage, "_new_shared_cuda", mock.Mock(side_effect=RuntimeError("no"))
    no_opening = in_torch if KIND == "cuda" else (TorchBackend, "open", refuse)
    faults = {
        "cannot export GPU memory (no)": (TorchBackend, "export", refuse),
        "cannot reach the GPU memory of worker 0": no_opening,
        "got a wrong sum": (TorchBackend, "divide", lambda _, target, by: target.mul_(1 / by)),
    }
    for cause, fault in faults.items():
        with mock.patch.object(*fault) if ME == 1 else contextlib.nullcontext():
            gpu, warnings = same_as_on_the_host(both, LAYOUTS["two hosts"])
        assert len(warnings) == 1 and cause in warnings[0], warnings
        assert gpu["path"] == "host" and cause in gpu["why"]
    gpu, warnings = same_as_on_the_host(both, {"PSVAR_ON_DEVICE": str(min(ME, 1))})
    assert not warnings and (gpu["why"] == "PSVAR_ON_DEVICE is off") == (ME == 0)


@check
def gradients_and_ddp_stay_on_the_device():
    def train(device):
        psvar.torch.init_process_group()
        torch.manual_seed(0)
        plain, inner = (nn.Sequential(nn.Linear(40, 50), nn.Linear(50, 1)).to(device) for _ in "ab")
        inner.load_state_dict(plain.state_dict())
        ddp = nn.parallel.DistributedDataParallel(inner, bucket_cap_mb=0.001)
        for seed in range(3):
            before = bytes_to_host()
            for model in (plain, ddp):
                model.zero_grad()
                model(noise((4, 40), seed).to(device)).square().sum().backward()
            psvar.torch.average_gradients(plain)
            for ours, theirs in zip(plain.parameters(), inner.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad)
        dist.all_reduce(total := torch.full((2, 3), 1.0 + ME, device=device).t())
        assert (total == 6).all()
        dist.destroy_process_group()
        return bytes_to_host() - before

    copied, gpu, _ = in_job(train)
    assert (copied, gpu["path"]) == (0, "device")


@check
def ddp_on_one_worker_moves_nothing():
    def train(device):
        psvar.torch.init_process_group()
        plain = nn.Sequential(nn.Linear(40, 50), nn.BatchNorm1d(50), nn.Linear(50, 1)).to(device)
        ddp = nn.parallel.DistributedDataParallel(inner := copy.deepcopy(plain))
        with mock.patch("psvar.torch._c10d.tensors._Memory") as staged:
            for model in (plain, ddp):
                model(noise((4, 40), 0).to(device)).square().sum().backward()
        assert bits(p.grad for p in plain.parameters()) == bits(p.grad for p in inner.parameters())
        dist.destroy_process_group()
        return staged.call_count

    assert in_job(train, comm=MPI.COMM_SELF)[:2] == (0, None)


@check
def jax_arrays_take_the_same_path():
    jax = jax_for_the_device()

    def average(_):
        place = jax.devices("gpu" if KIND == "cuda" else "cpu")[0]
        leaves = [
            jax.device_put(noise(999, 0).numpy(), place).astype(t) for t in ("f4", "bfloat16")
        ]
        leaves += [jax.numpy.full(50, 0.1 * ME), jax.numpy.int32(ME)]
        means = [psvar.average(leaves, weight=1 + ME, wait=False).wait() for _ in range(2)][-1]
        assert [(m.weak_type, m.devices()) for m in means] == [(n == 2, {place}) for n in range(4)]
        return [(mean.dtype, np.asarray(mean).tobytes()) for mean in means]

    with mock.patch.object(devices, "_can_lend", lambda _: False):
        expected, no_gpu, _ = in_job(average)
    found, gpu, _ = in_job(average)
    assert (found, gpu["path"], no_gpu) == (expected, "device", None)

    devices._torch_for_jax.cache_clear()
    with mock.patch.dict(sys.modules, torch=None):
        found, no_gpu, warnings = in_job(average)
    devices._torch_for_jax.cache_clear()
    assert (found, no_gpu) == (expected, None)
    assert len(warnings) == 1 and "torch cannot be imported" in warnings[0]


@check
def no_view_of_a_jax_array_outlasts_the_call():
    """On a GPU, JAX refuses to donate an array while torch has it."""
    jax = jax_for_the_device()

    def average(_):
        views = []

        def lend(leaf, lend=torch.from_dlpack):
            views.append(StorageWeakRef((tensor := lend(leaf)).untyped_storage()))
            return tensor

        with mock.patch.object(torch, "from_dlpack", lend):
            for wait in (True, True, False, False, True):
                result = psvar.average(jax.numpy.ones(5000), wait=wait)
                assert views.pop().expired()
                assert ((result if wait else result.wait()) == 1).all()

    for settings in (LAYOUTS["one host"], LAYOUTS["two hosts"]):
        in_job(average, settings)


@check
def the_doctor_shows_the_card_and_the_path():
    def text_of_a_report():
        with mock.patch.object(workload, "_GPU_DRIVERS", ["/"]):
            gpu = in_job(lambda _: workload._gpu())[0]
        found = {"hostname": "node1", "exact": True, "gpu": gpu}
        report = Report("python", None, hosts=[HostReport("node1", reachable=True)])
        command._record(report, [collections.defaultdict(bool, found)])
        return as_text(report)

    assert re.search(rf"node1 +{KIND}.* device\n", text_of_a_report())
    with mock.patch.dict(os.environ, PSVAR_ON_DEVICE="0"):
        assert re.search(r"(?s) host\n.*host memory, as PSVAR_ON_DEVICE is off", text_of_a_report())


@check
def a_worker_that_fails_leaves_nobody_waiting():
    with on(KIND) as device, pytest.raises((psvar.Error, KeyError)) as caught, psvar.init():
        psvar.torch.share(model := Model(device))
        list(steps(model, range(3)))
        if ME == 1:
            psvar.average(tree(0, device), wait=False)
            raise KeyError("the user's own")
        list(steps(model, range(3)))
    assert "the user's own" in str(caught.value)


@check
def a_card_that_fails_leaves_nobody_waiting():
    with contextlib.ExitStack() as stack, pytest.raises((psvar.Error, KeyError)) as caught:
        device = stack.enter_context(on(KIND))
        with psvar.init(timeout=10):
            psvar.torch.share(model := Model(device))
            list(steps(model, range(3)))
            if ME == 1:  # after a kernel's assertion, every call of CUDA raises
                broken = mock.patch.object(TorchBackend, "drain", side_effect=RuntimeError("CUDA"))
                stack.enter_context(broken)
                raise KeyError("the user's own")
            list(steps(model, range(3)))
    assert "the user's own" in str(caught.value)
    rings._never_closed.clear()
    MPI.COMM_WORLD.Barrier()  # or a ring's owner may exit while it is open


if __name__ == "__main__":
    TorchBackend.free_bytes = lambda _: 0  # which keeps the rings small
    if KIND == "cpu":
        TorchBackend.empty, TorchBackend.export = empty_in_memfd, export_by_memfd
        TorchBackend.open, torch._foreach_copy_ = open_memfd, copy_to_one_dtype
    else:
        torch.cuda.set_device(ME % torch.cuda.device_count())
    for function in CHECKS:
        if function.__name__ in sys.argv[3:] or not sys.argv[3:]:
            outcome = "skipped"
            with contextlib.suppress(pytest.skip.Exception):
                function()
                outcome = "passed"
            if ME == 0:
                print(f"{outcome}: {function.__name__}", flush=True)
