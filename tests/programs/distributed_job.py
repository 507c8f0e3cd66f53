"""Runs each of `distributed_cases.py` on psvar's backend and on gloo, and then psvar's own checks.

It needs four workers. Worker 0 prints a line for each that has passed. The arguments are a scratch
folder and, if not all are wanted, names.
"""

import contextlib
import datetime
import gc
import logging.handlers
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from distributed_cases import CASES, NEWER, NEWER_THAN_2_5, SIZE, empties, mlp, numbers, train
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import psvar.torch

SCRATCH, WANTED = Path(sys.argv[1]), sys.argv[2:]
CHECKS = {}
LINE = r"distributed_job.py:\d+ in "
# Kept, or a DDP object would end one while it holds the GIL, which gloo's threads may wait for.
GLOO_GROUPS = []


def check(function):
    CHECKS[function.__name__] = function
    return function


@contextlib.contextmanager
def started(backend=None, **options):
    psvar.torch.init_process_group(backend, **options)
    try:
        yield
    finally:
        GLOO_GROUPS.extend(dist.distributed_c10d._world.pg_map if backend else ())
        dist.destroy_process_group()


def compare_with_gloo(name, me):
    results = []
    for backend in (None, "gloo"):
        torch._dynamo.reset()
        with started(backend):
            assert dist.get_backend() == (backend or "psvar")
            results.append(tree_leaves(CASES[name](me, SCRATCH / f"{name} {backend}")))
            psvar.barrier()
    assert results[0]
    for ours, theirs in zip(*results, strict=True):
        if isinstance(ours, torch.Tensor | float):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)
        else:
            assert ours == theirs


@check
def what_gloo_lacks_works_too(me):
    with started():
        for group in (None, dist.new_group()):
            grid, count = torch.full((3, 2), float(me)), torch.tensor(-me)
            dist.all_reduce(grid[:, 0], dist.ReduceOp.AVG, group)
            dist.all_reduce(count, dist.ReduceOp.AVG, group)
            assert (grid.tolist(), count) == ([[1.5, me]] * 3, -1)
            dist.all_reduce(large := torch.tensor([60000.0]).half(), dist.ReduceOp.AVG, group)
            assert large == 60000
        dist.reduce_scatter(own := torch.empty(me), [torch.ones(n) for n in range(SIZE)])
        assert own.tolist() == [SIZE] * me
        dist.all_gather(parts := [torch.empty(n) for n in range(SIZE)], own)
        assert torch.cat(parts).tolist() == [SIZE] * 6
        with dist._coalescing_manager(device=torch.device("cpu")):
            dist.isend(torch.full((2, 2), float(me)).t(), (me + 1) % SIZE)
            dist.irecv(grid[:2, :].t(), (me - 1) % SIZE)
        assert grid[:2].tolist() == [[(me - 1) % SIZE] * 2] * 2
    assert psvar.stats()["steps"] == 0


@check
def calls_in_callbacks_keep_their_order(me):
    """PowerSGD's do. Neither a slow rank nor one that has joined may change the model."""

    def trained(delay):
        model = DistributedDataParallel(mlp(64), bucket_cap_mb=0.001)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        delays = iter([0, 0, 0, delay * (me == 1), 0])
        model.module[0].weight.register_hook(lambda _: time.sleep(next(delays)))
        with model.join():
            train(model, me, steps=5 - (me == 0))
        return model.state_dict()

    with started():
        torch.testing.assert_close(trained(1.2), trained(0), rtol=0, atol=0)


@check
def no_two_calls_that_differ_pass_for_the_same(me):
    """In a pair, the check has the fewest terms, which cancel most easily."""
    with started():
        pair, first = dist.new_subgroups(2)[0], me - me % 2
        for size in range(1, 60):
            with pytest.raises(psvar.MismatchError, match="join"):
                dist.barrier(pair) if me % 2 else dist.broadcast(torch.ones(size), first, pair)
            own, sizes = torch.ones(1 + size), [size, 1] if me % 2 else [1, size]
            room = torch.ones(size + 2 * (me % 2))
            with pytest.raises(psvar.MismatchError):
                taken = [size + 1, 1] if me % 2 else [1, size - 1]
                dist.all_to_all_single(room, own, taken, sizes, pair)


@check
def bad_arguments_are_refused_and_the_group_goes_on(me):
    with pytest.raises(psvar.UsageError, match="Leave both options out"):
        psvar.torch.init_process_group(rank=me, world_size=SIZE + 1)
    with started(rank=me, world_size=SIZE, init_method="env://"):
        x, freed = torch.ones(3), torch.ones(3)
        freed.untyped_storage().resize_(0)
        for text, call in {
            "no meaning": lambda: dist.all_reduce(x, dist.ReduceOp.BOR),
            "no rank of a group": lambda: dist.group.WORLD.broadcast(x, SIZE),
            "a list of 4 tensors": lambda: dist.all_gather([x], x),
            "4 times 3 elements": lambda: dist.all_gather_into_tensor(x, x),
            "cannot split 3 rows": lambda: dist.all_to_all_single(x, x),
            "outside this MPI's range": lambda: dist.isend(x, me ^ 1, tag=-5),
            "has been freed": lambda: dist.group.WORLD.broadcast(freed, 0),
        }.items():
            with pytest.raises(RuntimeError, match=text):
                call()
        for text, call in {
            r"shape=\(2,\)": lambda: dist.broadcast(torch.ones(3 - (me == 2)), 0),
            "root=1": lambda: dist.broadcast(x, me % 2),
            "dist.barrier": lambda: dist.broadcast(x, 0) if me else dist.barrier(),
            "sends the bytes {0: 32": lambda: dist.all_gather(empties(3 + me), numbers(0, 3 + me)),
        }.items():
            with pytest.raises(
                psvar.MismatchError, match=rf"(?s)worker 0 .*{LINE}\S+ \(inside \S+c10d.py.*{text}"
            ):
                call()
        if me == 0:
            with pytest.raises(psvar.MismatchError, match=r"sent 12 bytes, but .* room for 8"):
                dist.recv(torch.ones(2), 1)
            with pytest.raises(RuntimeError, match="timed out"):
                (late := dist.irecv(x, 1)).wait(datetime.timedelta(seconds=0.05))
        elif me == 1:
            dist.send(x, 0)
        dist.barrier()
        if me < 2:
            (dist.isend(x * 5, 0) if me else late).wait()
        assert x.tolist() == [1 if me else 5] * 3


@check
def only_the_bytes_that_must_move_do(me):
    def sent_over_the_link():
        psvar.barrier()
        lines = Path("/proc/net/dev").read_text().splitlines()
        count = next(int(line.split()[9]) for line in lines if "eth0:" in line)
        psvar.barrier()
        return count

    with started():
        own, whole = torch.ones(1 << 18), torch.ones(SIZE << 18)
        for call in (dist.all_gather_into_tensor, dist.reduce_scatter_tensor):
            before = sent_over_the_link()
            call(*((whole, own) if call is dist.all_gather_into_tensor else (own, whole)))
            # Each of a host's two ranks has a part for each of the other's.
            assert 2 * own.nbytes <= sent_over_the_link() - before < 4.4 * own.nbytes


def assert_job_fails(main, error, match, **options):
    psvar.shutdown()
    with pytest.raises(error, match=match), psvar.init(**options), started():
        main()
        psvar.barrier()
    psvar.init()


@check
def deadlocks_are_named_with_their_lines(me):
    x = torch.ones(2)

    def skips_a_call():
        if me != 1:
            dist.broadcast(x, 0)

    def makes_another_call():
        dist.all_reduce(x) if me else dist.barrier()

    def crosses_groups():
        groups = [dist.new_group([0, 1]) for _ in "ab"]
        for group in groups[:: 1 - 2 * me] if me < 2 else ():
            dist.barrier(group)

    def both_send():
        dist.send(x, me ^ 1)

    def skips_a_group():
        if me != 1:
            dist.new_group([0, 1, 2])

    for main in (skips_a_call, makes_another_call, crosses_groups, both_send, skips_a_group):
        pattern = f"(?s)can never return.*{LINE}{main.__name__}"
        assert_job_fails(main, psvar.DeadlockError, pattern)
        gc.collect()  # a later job must not get what was left on the groups' communicators


@check
def long_waits_are_reported_on_any_backend(me):
    psvar.shutdown()
    logging.getLogger("psvar").addHandler(log := logging.handlers.BufferingHandler(99))
    psvar.init(warn_after=0.5)

    def is_reported(call):
        """Worker 2 is late until a report has come."""
        store, key = dist.distributed_c10d._get_default_store(), f"reported {call.__name__}"
        log.emit = lambda record: texts.append(record.getMessage()) or notify(texts[-1])
        texts, flag = [], SCRATCH / f"{dist.get_backend()} {key}"

        def notify(text):
            if "worker 2" in text.partition("Waiting:")[0] and f"in {call.__name__}" in text:
                flag.touch()

        deadline = time.monotonic() + 60
        while me == 2 and not flag.exists():
            assert time.monotonic() < deadline, call.__name__
            time.sleep(0.05)
        call(store)
        psvar.barrier()

    def in_a_call(_):
        dist.barrier()

    def in_the_store(store):
        store.set("key", "") if me == 2 else store.get("key")

    def in_a_future(_):
        future = dist.barrier(async_op=True).get_future()
        future.then(lambda _: None).wait()

    def in_a_functional_call(_):
        functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD) + 1

    on_psvar, on_gloo = (in_a_call, in_the_store, in_a_future), (in_a_call, in_a_functional_call)
    for backend, calls in ((None, on_psvar), ("gloo", on_gloo)):
        with started(backend):
            for call in calls:
                is_reported(call)
    psvar.shutdown()
    psvar.init()


@check
def the_scripts_timeout_is_the_jobs(me):
    psvar.shutdown()
    with psvar.init(timeout=1.5), started(timeout=datetime.timedelta(hours=1)):
        hasty = dist.new_group([0, 1], datetime.timedelta(seconds=0.2))
        if me == 1:
            with pytest.raises(psvar.Error, match=r"timed out after 0\.2 s"):
                dist.barrier(hasty)
        time.sleep(3 * (me == 0))
        dist.barrier()
        if me == 0:
            dist.barrier(hasty, async_op=True)
    psvar.init()


@check
def a_later_job_on_gloo_finds_nothing_of_an_earlier_one(me):
    for _ in range(2):
        psvar.shutdown()
        with started("gloo"):
            store = dist.distributed_c10d._get_default_store()
            assert not store.check([f"left by {me}"])
            store.set(f"left by {me}", "")
            dist.barrier()


@check
def tables_work_beside_gloo(me):
    with started("gloo"):
        table = psvar.table("rows", (SIZE, 2))
        table.push([me], torch.ones(1, 2).numpy())
        psvar.step()
        dist.all_reduce(total := torch.from_numpy(table.pull()))
    assert total.tolist() == [[SIZE] * 2] * SIZE


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    psvar.init()
    # The checks go first: a case may leave a thread behind, beside which no deadlock is certain.
    for name in WANTED or [*CHECKS, *CASES]:
        began, me = time.monotonic(), psvar.worker_id()
        if name in CHECKS:
            CHECKS[name](me)
        elif NEWER or name not in NEWER_THAN_2_5:
            compare_with_gloo(name, me)
        else:
            print(f"skipped: {name}", flush=True)
            continue
        psvar.barrier()
        if me == 0:
            print(f"passed: {name} in {time.monotonic() - began:.1f} s", flush=True)
