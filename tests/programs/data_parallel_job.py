"""Checks gradient averaging and the process group on three workers, against one process and gloo.

Worker 0 prints a line for each check that has passed. The argument is a scratch folder.
"""

import contextlib
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import accelerate
import lightning
import pytest
import torch
import torch.distributed as dist
from data_parallel_trainers import with_accelerate, with_hugging_face, with_lightning
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import psvar.torch

SCRATCH = Path(sys.argv[1])
WORKERS = 3
CHECKS = []
# Kept, or a DDP object would end one while it holds the GIL, which gloo's threads may wait for.
GLOO_GROUPS = []


def check(function):
    CHECKS.append(function)
    return function


@contextlib.contextmanager
def group(backend):
    with mock.patch.dict(os.environ):
        psvar.torch.init_process_group(None if backend == "psvar" else backend)
        GLOO_GROUPS.extend([dist.group.WORLD] * (backend == "gloo"))
        try:
            yield
        finally:
            dist.destroy_process_group()


def on_both(train):
    results = []
    for backend in ("psvar", "gloo"):
        with group(backend):
            results.append(train())
    return results


class Net(nn.Module):
    """`rare` is used only for the id 0, and `unused` never."""

    def __init__(self, sparse=False, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(20, 4, sparse=sparse)
        self.layers = nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 3))
        self.rare, self.unused = nn.Linear(4, 3), nn.Linear(1, 1)
        self.to(dtype)

    def forward(self, ids):
        words = self.words(ids)
        scores = self.layers(words)
        return scores + self.rare(words) * (ids == 0)[:, None] if (ids == 0).any() else scores


def batches(steps=6):
    """For each step: two parts to accumulate, with four ids for each worker."""
    return torch.randint(20, (steps, 2, WORKERS, 4), generator=torch.Generator().manual_seed(1))


def train(model, part, after_backward=lambda: None, sparse=False, scaler=None):
    """AdamW with clipping, warm-up and accumulation. Sparse gradients get SparseAdam."""
    net = getattr(model, "module", model)
    dense = [each for each in net.parameters() if not (sparse and each is net.words.weight)]
    optimizers = [torch.optim.AdamW(dense, 0.01)]
    optimizers += [torch.optim.SparseAdam([net.words.weight], 0.01)] if sparse else []
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizers[0], 0.1, total_iters=3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, parts in enumerate(batches()):
        net.zero_grad()
        for number, ids in enumerate(each[part].flatten() for each in parts):
            with getattr(model, "no_sync" * (number == 0), contextlib.nullcontext)():
                overflows = scaler.is_enabled() and step == 2 and part in (1, slice(None))
                loss = cross_entropy(model(ids), ids % 3) * (torch.inf if overflows else 0.5)
                scaler.scale(loss).backward()
        after_backward()
        scaler.unscale_(optimizers[0])
        nn.utils.clip_grad_norm_(dense, 0.5)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        warm_up.step()
    return net.state_dict()


def assert_same_bits_everywhere(state):
    for other in psvar.allgather(state):
        assert_close(other, state, rtol=0, atol=0)


def averaged(me, sparse=False, dtype=torch.float64, scaler=None):
    model = Net(sparse, dtype)

    def average():
        psvar.torch.average_gradients(model)
        psvar.average({"loss": 0.5, "accuracy": torch.tensor(me)})  # as for logging

    assert_same_bits_everywhere(state := train(model, me, average, sparse, scaler))
    assert model.unused.weight.grad is None
    return state


def with_ddp(me, sparse=False, dtype=torch.float64, scaler=None, hook=None):
    model = DistributedDataParallel(
        Net(sparse, dtype), find_unused_parameters=True, bucket_cap_mb=0.004
    )
    if hook:
        model.register_comm_hook(None, hook)
    return train(model, me, sparse=sparse, scaler=scaler)


@check
def both_ways_train_as_one_process_and_as_gloo(me):
    for sparse in (False, True):
        alone = train(Net(sparse), slice(None), sparse=sparse)
        for state in (averaged(me, sparse), *on_both(lambda sparse=sparse: with_ddp(me, sparse))):
            assert_close(state, alone, rtol=0, atol=1e-10)


@check
def all_skip_the_step_in_which_one_has_overflowed(me):
    scalers = [torch.amp.GradScaler("cpu") for _ in range(3)]
    alone = train(Net(dtype=torch.float32), slice(None), scaler=scalers[0])
    assert_close(averaged(me, dtype=torch.float32, scaler=scalers[1]), alone, rtol=0, atol=1e-4)
    with group("psvar"):
        state = with_ddp(me, dtype=torch.float32, scaler=scalers[2])
    assert_close(state, alone, rtol=0, atol=1e-4)
    assert {scaler.get_scale() for scaler in scalers} == {2.0**15}


@check
def bfloat16_and_a_hook_in_python_give_gloos_result_to_rounding(me):
    ours, theirs = on_both(lambda: with_ddp(me, dtype=torch.bfloat16))
    for state in (ours, averaged(me, dtype=torch.bfloat16)):
        for name, tensor in state.items():
            assert tensor.dtype == torch.bfloat16
            assert (tensor - theirs[name]).abs().mean() < 2e-3, name
    assert_close(*on_both(lambda: with_ddp(me, hook=default_hooks.allreduce_hook)))


@check
def unequal_numbers_of_batches_leave_all_with_one_model(me):
    model, alone = Net(), Net()
    optimizer, reference = (torch.optim.Adam(each.parameters()) for each in (model, alone))
    mine = [parts[0, me, : me + 1] for parts in batches(me + 1)]
    for step in range(psvar.allreduce(len(mine), "max")):
        optimizer.zero_grad()
        ids = mine[step] if step < len(mine) else []
        if len(ids):
            cross_entropy(model(ids), ids % 3).backward()
        psvar.torch.average_gradients(model, weight=len(ids))
        optimizer.step()
        joined = torch.cat([batches(w + 1)[step, 0, w, : w + 1] for w in range(step, WORKERS)])
        reference.zero_grad()
        cross_entropy(alone(joined), joined % 3).backward()
        reference.step()
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-10)


@check
def buckets_are_under_way_while_backward_runs(me):
    with group("psvar"):
        layers = nn.Sequential(*(nn.Linear(50, 50) for _ in range(4)))
        model = DistributedDataParallel(layers, bucket_cap_mb=0.005)
        rank, begun = psvar._current._context.session.rank, []

        def meet(_):
            """Worker 1 has begun no bucket by now, so the others have not waited for theirs."""
            begun.append(len(rank.worker.averages))
            if me != 1:
                psvar.worker_comm().send(None, 1)

        for step in range(3):  # DDP sets its buckets after the first
            loss = model(torch.ones(2, 50)).sum()
            if step == 2:
                layers[0].weight.register_hook(meet)
                for other in (0, 2) if me == 1 else ():
                    psvar.worker_comm().recv(source=other)
            loss.backward()
    assert me == 1 or begun[0] >= 2


@check
def the_sampler_join_buffers_and_a_static_graph_work_as_on_gloo(me):
    def uneven(static_graph):
        torch.manual_seed(me)  # DDP gives all the weights of rank 0
        net = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).double()
        model = DistributedDataParallel(net, static_graph=static_graph)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        data = TensorDataset(torch.linspace(0, 1, 96, dtype=torch.float64).view(-1, 2).sin())
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        with model.join(enable=not static_graph):
            for (x,) in itertools.islice(loader, 4 if static_graph else 2 + me):
                optimizer.zero_grad()
                (model(x) - x[:, :1]).square().mean().backward()
                optimizer.step()
        return net.state_dict()

    for static_graph in (False, True):
        assert_close(*on_both(lambda static_graph=static_graph: uneven(static_graph)))


@check
def psvars_own_calls_take_tensors(me):
    loss = torch.tensor(float(me), requires_grad=True) * 2
    half = torch.full((3,), me, dtype=torch.bfloat16)
    assert (psvar.allreduce(loss), psvar.broadcast(loss, 1)) == (6, 2)
    assert_close([psvar.allreduce(half), psvar.broadcast(half, 1)], [half * 0 + 3, half * 0 + 1])
    mean = psvar.average({"loss": loss, "half": half, "count": torch.tensor(me)})
    expected = {
        "loss": torch.tensor(2.0),
        "half": half * 0 + 1,
        "count": torch.tensor(1.0).double(),
    }
    assert_close(mean, expected)
    assert not mean["loss"].requires_grad
    assert psvar.average(half, inplace=True).tolist() == half.tolist() == [1] * 3
    assert_close(psvar.broadcast(Net().state_dict() if me == 0 else None), Net().state_dict())
    assert [len(each) for each in psvar.allgather(torch.ones(9999)[: 3000 * me])] == [0, 3000, 6000]


def assert_trains_as_on_gloo(trainer, me):
    runs = itertools.count()

    def run():
        folder = SCRATCH / f"{trainer.__name__}{next(runs)}"
        with mock.patch.object(torch, "save", wraps=torch.save) as save:
            return (*trainer(folder, Net(dtype=torch.float32).words), save.call_count)

    (losses, ids, saves), (their_losses, their_ids, their_saves) = on_both(run)
    assert len(losses) >= 4
    assert_close(losses, their_losses)
    assert (ids, saves) == (their_ids, their_saves)
    assert sorted(itertools.chain(*psvar.allgather(ids))) == list(range(24))
    assert psvar.allgather(saves)[0] > max(psvar.allgather(saves)[1:])

    start = Net(dtype=torch.float32).words.weight.detach()
    words = psvar.torch.Embedding(20, 4, "words", optimizer=psvar.optim.SGD(0.5), init=start)
    with group("psvar"):  # with SGD, its rows move as those of torch's own do
        assert_close(trainer(SCRATCH / f"{trainer.__name__} rows", words)[0], losses)


@check
def lightning_trains_as_on_gloo(me):
    assert_trains_as_on_gloo(with_lightning, me)


@check
def hugging_faces_trainer_trains_as_on_gloo(me):
    assert_trains_as_on_gloo(with_hugging_face, me)


@check
def accelerate_trains_as_on_gloo(me):
    assert_trains_as_on_gloo(with_accelerate, me)


@check
def frameworks_left_to_their_defaults_see_all_workers(me):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    rank_zero_only.rank = 0  # as its import has left it
    with group("psvar"):
        assert rank_zero_only(lambda: "ran")() == ("ran" if me == 0 else None)
        with pytest.raises(ValueError, match="does not match the world size"):
            lightning.Fabric(devices=1).launch()
        trainer = lightning.Trainer(strategy="auto", devices="auto", **quiet)
        for each in (trainer, lightning.Fabric()):
            assert (each.world_size, each.global_rank) == (WORKERS, me)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        assert accelerate.PartialState().num_processes == WORKERS
        assert accelerate.Accelerator().num_processes == WORKERS
        with mock.patch.multiple(torch.cuda, device_count=lambda: 1, is_available=lambda: True):
            devices = lightning.Trainer(**quiet).strategy.parallel_devices
        assert devices == [torch.device("cuda:0")] * WORKERS
        assert lightning.Trainer(devices=1, **quiet).world_size == 1
    assert lightning.Trainer(**quiet).world_size == 1


def assert_job_fails(main, error, match):
    psvar.shutdown()
    with psvar.init(), group("psvar"), pytest.raises(error, match=match):
        main()
        psvar.barrier()
    psvar.init()


@check
def a_skipped_call_or_another_shape_is_named_with_its_line(me):
    def skips_backward():
        model = DistributedDataParallel(nn.Linear(2, 1))
        loss = model(torch.ones(2)).sum()
        if me != 1:
            loss.backward()

    def has_another_shape():
        dist.all_reduce(torch.ones(2 + (me == 2)))

    def has_another_model():
        model = nn.Linear(2 + (me == 2), 1)
        model(torch.ones(model.in_features)).backward()
        psvar.torch.average_gradients(model)

    def runs_out_of_batches():
        for _ in range(1 + (me != 1)):
            (model := Net())(torch.tensor([1])).sum().backward()
            psvar.torch.average_gradients(model)

    line = r"data_parallel_job.py:\d+ in "
    assert_job_fails(runs_out_of_batches, psvar.DeadlockError, "weight=0")
    assert_job_fails(skips_backward, psvar.DeadlockError, f"(?s)worker 1 .*{line}skips_backward")
    assert_job_fails(has_another_shape, psvar.MismatchError, rf"\(3,\).*{line}has_another_shape")
    assert_job_fails(has_another_model, psvar.UsageError, "models differ, as in 'weight'")


if __name__ == "__main__":
    for function in CHECKS:
        if sys.argv[2:] and function.__name__ not in sys.argv[2:]:
            continue
        psvar.init()
        function(psvar.worker_id())
        psvar.barrier()
        if psvar.worker_id() == 0:
            print(f"passed: {function.__name__}", flush=True)
        psvar.shutdown()
