"""Checks psvar.torch on three workers. One job runs all checks, as importing torch takes seconds.

Worker 0 prints a line for each check that has passed. The argument is a scratch folder.
"""

import contextlib
import copy
import datetime
import functools
import io
import itertools
import os
import re
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch_trainers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import clip_grad_norm_  # before psvar has changed it
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import psvar.torch
from psvar._adapting import storage

ROOT = Path(__file__).resolve().parents[2]
SCRATCH = Path(sys.argv[1])
WORKERS = 3
CHECKS = []


def check(function=None, **options):
    """Registers a function that gets this worker's id, in a job with these options."""
    if function is None:
        return functools.partial(check, **options)
    CHECKS.append((function, options))
    return function


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 2), nn.Flatten(), nn.Linear(12, 5)
    )
    model[2].bias.requires_grad_(False)
    return model.to(torch.float64, memory_format=torch.channels_last)


def batch(step, size=12):
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(size, 2, 5, 5, dtype=torch.float64, generator=generator)
    return images, torch.randint(5, (size,), generator=generator)


def descend(model, optimizer, inputs, labels, part=slice(None), **options):
    optimizer.zero_grad()
    cross_entropy(model(inputs[part]), labels[part]).backward()
    optimizer.step(**options)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)


def assert_alike(model, expected):
    assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-12)


def assert_same_bits_everywhere(model):
    for name, tensor in model.state_dict().items():
        values = tensor.double().numpy()
        assert (psvar.broadcast(values, name=name) == values).all(), name


def train_on_thirds(model, me, after_step=lambda: None):
    optimizer = sgd(model)
    for step in range(6):
        descend(model, optimizer, *batch(step), slice(me, None, WORKERS))
        after_step()
    return model


def trained_on_whole_batches():
    model = network(seed=0)
    optimizer = sgd(model)
    for step in range(6):
        descend(model, optimizer, *batch(step))
    return model


@check
def workers_match_one_process_and_ddp(me):
    psvar.torch.share(model := network(seed=me))
    train_on_thirds(model, me, psvar.sync)
    assert_alike(model, trained_on_whole_batches())
    assert_same_bits_everywhere(model)

    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # the test cluster's own network
    store, limit = (SCRATCH / "store").as_uri(), datetime.timedelta(seconds=120)
    torch.distributed.init_process_group("gloo", store, limit, WORKERS, me)
    ddp = train_on_thirds(nn.parallel.DistributedDataParallel(network(seed=me)), me)
    assert_alike(model, ddp.module)
    # Or it would end the group while it holds the GIL, which gloo's threads may be waiting for.
    del ddp
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@check
def a_staged_model_matches_one_process(me):
    with mock.patch("psvar.torch._memory.is_on_host", return_value=me == 1):
        psvar.torch.share(model := network(seed=me))
    assert_alike(train_on_thirds(model, me, psvar.sync), trained_on_whole_batches())


@check
def uneven_batches_match_one_process(me):
    """Worker 0 has the most examples in a step, and worker 2 stops first."""
    parts, steps = [slice(0, 7), slice(7, 10), slice(10, 12)], [5, 4, 2]
    model, expected = network(seed=me), network(seed=0)
    optimizer = psvar.torch.LocalSGD(torch.optim.SGD(model.parameters(), 0.3), model, every=1)
    for step in range(steps[me]):
        descend(model, optimizer, *batch(step), parts[me], weight=parts[me].stop - parts[me].start)
    optimizer.flush()

    plain = torch.optim.SGD(expected.parameters(), 0.3)
    for step, size in enumerate([12, 12, 10, 10, 7]):
        descend(expected, plain, *batch(step), slice(size))
    assert_alike(model, expected)


@check
def awkward_tensors_are_merged(me):
    torch.manual_seed(me)
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    model.half_sized = nn.Parameter(torch.full((3,), 1.0 + me, dtype=torch.bfloat16))
    model.quantized = nn.Parameter(torch.full((3,), me, dtype=torch.int8), requires_grad=False)
    model.strided = nn.Parameter(torch.full((6,), float(me))[::6], requires_grad=False)
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("levels", torch.tensor([250], dtype=torch.uint8))
    model.register_buffer("flags", torch.tensor([me == 1]))
    psvar.torch.share(model, "net", reduce="sum", root=2)
    tied = model[0].weight.detach().clone()

    with torch.no_grad():
        model[2](torch.full((2, 4), 10.0 * me))
        model[0].weight += 1
        model.half_sized += me
        model.levels -= 10 * me
    psvar.sync()

    assert model[1].weight is model[0].weight
    assert_close(model[0].weight.detach(), tied + 3)
    assert model.half_sized.tolist() == [6, 6, 6]
    assert (model.quantized.tolist(), model.strided.tolist()) == ([2, 2, 2], [2])
    assert_close(model.mask, torch.full((3, 3), -torch.inf).triu(1))
    assert model.levels.tolist() == [240]
    assert model.flags.tolist() == [me == 1]
    assert_close(model[2].running_mean, torch.ones(4))  # averaged, whatever `reduce` says
    assert model[2].num_batches_tracked == 1


@check
def assign_spreads_a_loaded_and_unfrozen_model(me):
    shared = psvar.torch.share(model := network(seed=me), reduce="sum")
    if me == 1:
        model.load_state_dict(network(seed=7).state_dict())
    shared.assign(root=1)
    assert_alike(model, network(seed=7))

    start = model[2].bias.requires_grad_().detach().clone()
    shared.assign()
    with torch.no_grad():
        model[2].bias += me
    psvar.sync()
    assert_close(model[2].bias.detach(), start + 3)


def refused(text):
    return pytest.raises(psvar.UsageError, match=re.escape(text))


def assert_job_fails(main, text):
    """Those that have done no wrong get the text too. A new job follows."""
    with pytest.raises(psvar.Error, match=re.escape(text)):
        main()
        psvar.barrier()
    psvar.shutdown()
    psvar.init()


@check
def a_load_holds_if_all_workers_make_it_and_else_raises(me):
    psvar.torch.share(model := network(seed=me))
    for _ in range(2):
        model.load_state_dict(network(seed=7).state_dict())
        psvar.sync()
        assert_alike(model, network(seed=7))
    if me == 1:
        model.load_state_dict(network(seed=8).state_dict())
    assert_job_fails(psvar.sync, "To give all one worker's values, call assign()")


@check
def a_frozen_parameter_may_change_only_alike_on_all_workers(me):
    psvar.torch.share(model := network(seed=me))
    for _ in range(3 - me):  # as a teacher follows its student
        model[2].bias.lerp_(model[4].bias[:3].detach(), 0.1)
        psvar.sync()
    psvar.barrier()
    model[2].bias.add_(me**2)
    with refused("'2.bias' is frozen or new, and has changed since the model was shared, in diff"):
        psvar.sync()


@check
def adam_on_a_shared_model_is_refused_only_with_a_sync_after_each_step(me):
    def train(name, every, average=False, wrap=False, first=0):
        optimizer = torch.optim.AdamW((model := network(seed=0)).parameters())
        if wrap:
            optimizer = psvar.torch.LocalSGD(optimizer, model, every, name=name)
        else:
            shared = psvar.torch.share(model, name)
        for step in range(5 + 10 * first):
            model(batch(me)[0]).sum().backward()
            if average:
                psvar.torch.average_gradients(model)
            optimizer.step()
            if not wrap and step >= first and step % every == 0:
                shared.sync()

    with refused("use LocalSGD(optimizer, model, every=1)"):
        train("refused", every=1)
    with refused("use LocalSGD(optimizer, model, every=1)"):
        train("refused later", every=1, first=1)
    train("local steps", every=2, first=2)
    train("wrapped", every=1, wrap=True)
    train("averaged", every=1, average=True)
    psvar.sync()


@check
def gradients_of_different_models_are_not_averaged(me):
    model = network(seed=0)
    model[4].weight.detach()[-1, -1] += [-1, 0, 1][me]  # worker 1 has the mean
    with refused("models differ, as in '4.weight'"):
        psvar.torch.average_gradients(model)
    model.load_state_dict(psvar.broadcast(model.state_dict()))
    model[0].bias.detach().mul_(1 + 1e-7 * me)  # as by other hardware
    psvar.torch.average_gradients(model)


@check
def compressed_and_overlapped_syncs_lose_nothing(me):
    model = nn.BatchNorm1d(300)
    psvar.torch.share(model, reduce="sum", compress="sign")
    for _ in range(3):
        exchange = psvar.sync(wait=False)
        model.bias.detach().add_(torch.arange(300) * me)
        model.num_batches_tracked += 1
        exchange.wait()
    psvar.sync(barrier=True)
    assert_close(model.bias.detach(), torch.arange(300) * 9.0, rtol=0, atol=0.01)
    assert model.num_batches_tracked == 3


@check
def diloco_matches_its_definition(me):
    """Rounds of 3 steps. In the third, worker 0 takes 2 steps, worker 1 one, and worker 2 none."""
    rounds = [[3, 3, 3], [3, 3, 3], [2, 1, 0]]
    nesterov = {"lr": 0.7, "momentum": 0.9, "nesterov": True}
    model = network(seed=me)
    adam = torch.optim.AdamW(model.parameters(), 0.01)
    optimizer = psvar.torch.LocalSGD(adam, model, every=3, outer=psvar.optim.SGD(**nesterov))
    for step in range(sum(steps[me] for steps in rounds)):
        descend(model, optimizer, *batch(100 * me + step))
    optimizer.flush()
    optimizer.flush()

    expected = network(seed=0)
    outer = torch.optim.SGD(expected.parameters(), **nesterov)
    replicas = [copy.deepcopy(expected) for _ in range(WORKERS)]
    inner = [torch.optim.AdamW(replica.parameters(), 0.01) for replica in replicas]
    for number, steps in enumerate(rounds):
        for worker, replica in enumerate(replicas):
            replica.load_state_dict(expected.state_dict())
            for step in range(3 * number, 3 * number + steps[worker]):
                descend(replica, inner[worker], *batch(100 * worker + step))
        for name, parameter in expected.named_parameters():
            changes = [(parameter - each.get_parameter(name)).detach() for each in replicas]
            parameter.grad = sum(map(torch.mul, changes, steps)) / sum(steps)
        outer.step()
    assert_alike(model, expected)


@check
def steps_that_a_scaler_skips_shift_no_round(me):
    """Rounds of 3 steps, of which worker 1 loses one and worker 2 all of the first."""
    skipped = [(), (1,), (0, 1, 2, 4)]
    model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(1))})
    optimizer = psvar.torch.LocalSGD(torch.optim.SGD(model.parameters(), 1), model, every=3)
    scaler, seen = torch.amp.GradScaler("cpu"), []
    for step in range(7):
        optimizer.zero_grad()
        scaler.scale(model["x"].sum() * (torch.inf if step in skipped[me] else -3)).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(model["x"].item())
    optimizer.flush()
    assert [seen[2], seen[5], model["x"].item()] == [3 + 2 + 0, 5 + 3 + 3 + 2, 13 + 3]


@check
def a_short_last_round_counts_by_its_steps_beside_a_table(me):
    for reduce, expected in [("mean", (3 * 3 + 2 * 2 + 1 * 1) / 6), ("sum", 6.0)]:
        model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(1))})
        model.rows = psvar.torch.Embedding(1, 1, reduce, optimizer=psvar.optim.SGD(1), init=0)
        inner = torch.optim.SGD(model.parameters(), 1)
        optimizer = psvar.torch.LocalSGD(inner, model, every=3, name=reduce, reduce=reduce)
        for _ in range(3 - me):
            optimizer.zero_grad()
            (-model["x"] - model.rows(torch.tensor(0))).sum().backward()
            optimizer.step()
        time.sleep(0.1 * (me == 1))  # so that worker 0's read ends its step
        optimizer.flush()
        assert_close((model["x"].item(), model.rows.table.pull(0).item()), (expected, 3.0))


@check(mode="async")
def local_sgd_loses_no_step_without_lockstep(me):
    model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(2))})
    optimizer = psvar.torch.LocalSGD(torch.optim.SGD(model.parameters(), 1), model, every=3)
    for _ in range([8, 6, 1][me]):
        model["x"].grad = torch.full((2,), -3.0)
        optimizer.step()
    optimizer.flush()
    assert model["x"].tolist() == [15, 15]


@check
def an_embedding_matches_one_process(me):
    torch.manual_seed(0)
    rows = nn.Embedding(9, 4, padding_idx=0, dtype=torch.float64)
    expected = nn.Sequential(rows, nn.Flatten(), nn.Linear(8, 5, dtype=torch.float64))
    model = copy.deepcopy(expected)
    model[0] = psvar.torch.Embedding(
        9, 4, "rows", optimizer=psvar.optim.SGD(0.3), init=rows.weight, padding_idx=0,
        dtype=torch.float64,
    )  # fmt: skip
    psvar.torch.share(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.3) for each in (model, expected)]
    for _ in range(5):
        ids, labels = torch.randint(9, (10, 2)), torch.randint(5, (10,))
        descend(model, optimizers[0], ids, labels, slice(me, None, WORKERS))
        psvar.sync(weight=len(ids[me::WORKERS]))
        descend(expected, optimizers[1], ids, labels)
    assert_alike(model[2], expected[2])
    assert_close(model[0].table.pull(), rows.weight.detach().numpy(), rtol=0, atol=1e-12)


@check
def a_worker_that_skips_a_feature_counts_in_its_mean(me):
    rows = psvar.torch.Embedding(None, 1, "rows", optimizer=psvar.optim.SGD(1), init=0)
    if me == 1:
        rows(torch.tensor([5])).sum().backward()
    psvar.sync(weight=1 + me)
    assert_close(rows.table.pull(5).item(), -2 / 6)

    optimizer = torch.optim.SGD(rows.parameters())
    for _ in range(2):
        if me == 1:
            rows(torch.tensor([6])).sum().backward()
        optimizer.step()
    assert_close(rows.table.pull(6).item(), -2 / 3)

    psvar.step()
    if me == 1:  # the others have come to their loop's end
        rows(torch.tensor([7])).sum().backward()
        psvar.step()
    psvar.sync(barrier=True)
    assert rows.table.pull(7) == -1


@check
def a_sharded_model_trains_as_one_process(me):
    """Worker 2 has no examples in some steps, and only worker 0 uses the tags."""
    sgd, adam = torch.optim.SGD, torch.optim.SparseAdam
    for rule, clips in [(sgd, True), (torch.optim.Adagrad, False), (adam, False)]:
        trained = []
        for is_sharded in (True, False):
            torch.manual_seed(0)
            bags = [nn.EmbeddingBag(300, 4, sparse=rule is adam) for _ in "ab"]
            model = nn.ModuleList([*bags, nn.Linear(4, 1)])
            optimizer = rule(model[:2].parameters(), 0.1, **({} if rule is sgd else {"eps": 0.01}))
            head = sgd(model[2].parameters(), 0.1)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            if is_sharded:
                psvar.torch.shard(model, optimizer, rule.__name__)
            for step, sizes in enumerate([(3, 1, 2), (2, 3, 0), (2, 2, 2), (2, 1, 0)]):
                parts = (torch.randint(20, (sum(sizes), 3)) * 15).split(sizes)
                own = [me] if is_sharded else range(WORKERS)
                model.zero_grad()
                for worker in (each for each in own if sizes[each]):
                    tags = model[1](parts[0]) if worker == 0 and step != 1 else 0
                    loss = model[2](model[0](parts[worker]) + tags).sin().sum()
                    (loss / sum(sizes[each] for each in own)).backward()
                if is_sharded:
                    psvar.torch.average_gradients(model, weight=sizes[me])
                if clips:
                    assert clip_grad_norm_(model.parameters(), 0.1) > 0.1
                for each in (optimizer, head, schedule):
                    each.step()
            trained.append(psvar.torch.unshard(model).state_dict())
        assert_close(*trained)


@check
def a_norm_of_sharded_rows_is_that_of_all_workers_or_raises(me):
    model = nn.Sequential(nn.Embedding(9, 1), nn.Identity())
    psvar.torch.shard(model, optimizer := torch.optim.SGD(model.parameters(), 1))
    (weight,), before = model.parameters(), model[0].table.pull()
    (scaler := torch.amp.GradScaler("cpu", 4)).scale(model(torch.tensor(me)).sum()).backward()
    assert weight.grad.norm() == 4
    psvar.torch.average_gradients(model)
    scaler.unscale_(optimizer)
    weight.grad = weight.grad * 6
    weight.grad.data = weight.grad.data / 2
    for norm in (torch.nn.utils.get_total_norm, lambda each: each.data.pow(2).sum()):
        with pytest.raises(psvar.UsageError, match="average_gradients on the table's own module"):
            norm(weight.grad)
    psvar.torch.average_gradients(model[0])
    assert_close(weight.grad.norm(), torch.tensor(3**0.5))
    scaler.step(optimizer)
    assert np.allclose((before - model[0].table.pull())[:4, 0], [1, 1, 1, 0])


@check(mode="async")
def each_push_of_a_collection_carries_its_own_rate(me):
    rule = psvar.optim.SGD(1)
    features = psvar.torch.EmbeddingCollection(
        {
            n: psvar.torch.EmbeddingBag(None, 2, n, optimizer=rule, init=0, reduce="sum")
            for n in "ab"
        }
    )
    optimizer, ids = torch.optim.SGD(features.parameters(), 1), torch.arange(40).view(-1, 1)
    optimizer.param_groups[0]["lr"] = 10**me
    sum(each.sum() for each in features({"a": ids, "b": ids[:9]}).values()).backward()
    optimizer.step()
    psvar.barrier()
    pooled = features.eval()({"a": ids.view(1, -1), "b": ids[:18].view(1, -1)})
    assert [each[0, 0] for each in pooled.values()] == [-111, -55.5]


@check
def averaged_rows_are_clipped_as_in_one_process(me):
    """Worker 2 has no examples in steps 1 and 3."""
    torch.manual_seed(0)
    plain = nn.Embedding(9, 4, dtype=torch.float64)
    expected = nn.Sequential(plain, nn.Flatten(), nn.Linear(8, 5, dtype=torch.float64))
    keys, model = (
        torch.tensor([-(2**63), -1, 0, 1, 2**32, 2**53 + 1, 2**63 - 1, 7, 8]),
        copy.deepcopy(expected),
    )
    model[0] = psvar.torch.Embedding(
        None, 4, "rows", optimizer=psvar.optim.SGD(0.3), update="step", dtype=torch.float64,
        max_rows=99, evict="lfu",
    )  # fmt: skip
    model[0].table.assign(keys, plain.weight.detach())
    optimizers = [torch.optim.SGD(each.parameters(), 0.3) for each in (model, expected)]
    pushes = 9

    def descend_clipped(model, optimizer, ids, labels, weight=None):
        optimizer.zero_grad()
        if len(ids):
            cross_entropy(model(ids), labels).backward()
        if weight is not None:
            psvar.torch.average_gradients(model, weight=weight)
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()

    for step, sizes in enumerate([(3, 1, 2), (2, 3, 0), (1, 1, 4), (2, 1, 0)]):
        ids, labels = torch.randint(9, (sum(sizes), 2)), torch.randint(5, (sum(sizes),))
        pushes += sum(len(each.unique()) for each in ids.split(sizes))
        own = keys[ids.split(sizes)[me]], labels.split(sizes)[me]
        descend_clipped(model, optimizers[0], *own, weight=sizes[me])
        if step == 0:
            with refused("have already averaged the gradients"):
                psvar.sync(weight=2)
        psvar.step()
        descend_clipped(expected, optimizers[1], ids, labels)
    psvar.barrier()
    assert_alike(model[2], expected[2])
    assert_close(model[0].table.pull(keys), plain.weight.detach().numpy(), rtol=0, atol=1e-12)
    shard = model[0].table._stored.shards[me]
    assert psvar.allreduce(int(shard.rows.scores.sum())) == pushes, "a worker pushes its own ids"


@check
def rows_keep_their_ids_if_a_worker_drops_out_within_the_average(me):
    """As one does that is lost. Worker 2 has told how many rows it has, but not which."""
    rows = psvar.torch.Embedding(
        None, 1, "rows", optimizer=psvar.optim.SGD(1), init=0, update="step"
    )
    if me == 2:
        counts = np.array([[0, 0], [0, 0], [1, 2]], float)
        storage.average(counts, 1, "rows' gradients, to average or clip")
    else:
        rows(torch.tensor([10, 20 + me])).sum().backward()
        psvar.torch.average_gradients(rows)
        psvar.step()
    psvar.barrier()
    assert rows.table.pull([10, 20, 21, 22]).ravel().tolist() == [-1, -0.5, -0.5, 0]


@contextlib.contextmanager
def process_group():
    with mock.patch.dict(os.environ):
        psvar.torch.init_process_group()
        yield
        torch.distributed.destroy_process_group()


def tagger(name=None, **options):
    """With a `name`, its rows are a table. They follow Adagrad, as the rest is to."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(8, 5))
    if name:
        rule = psvar.optim.Adagrad(0.3, initial_accumulator_value=0.01)
        model[0] = psvar.torch.Embedding(
            9, 4, name, optimizer=rule, init=model[0].weight, **options
        )
    return model


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), 0.3, initial_accumulator_value=0.01)


def assert_same_function(model, expected):
    ids = torch.arange(9).repeat(2, 1).T
    assert_close(model(ids), expected(ids), rtol=0, atol=1e-5)


EXAMPLES = torch.randint(9, (72, 2), generator=torch.Generator().manual_seed(0))


def train_tagger(model, part, clip, after_backward=lambda: None):
    """Two accumulated parts in a step. In the second step only worker 1's rows overflow."""
    optimizer, scaler = adagrad(model), torch.amp.GradScaler("cpu")
    for step, halves in enumerate(EXAMPLES.view(6, 2, 6, 2)):
        optimizer.zero_grad()
        for ids in halves:
            loss = cross_entropy(model(ids[part]), ids[part, 0] % 5)
            if step == 1 and part.start in (None, 1):
                loss = loss + 1e38 * getattr(model, "module", model)[0](ids[0]).sum()
            scaler.scale(loss).backward()
        after_backward()
        scaler.unscale_(optimizer)
        clip(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    return model


@check
def rows_are_clipped_scaled_and_accumulated_as_in_one_process(me):
    own = slice(me, None, WORKERS)
    for clip in (clip_grad_norm_, nn.utils.clip_grad_value_):
        expected, model = train_tagger(tagger(), slice(None), clip), tagger(clip.__name__)
        train_tagger(model, own, clip, functools.partial(psvar.torch.average_gradients, model[2]))
        assert_same_function(model, expected)
    with process_group():
        model = tagger("under DDP")
        train_tagger(nn.parallel.DistributedDataParallel(model), own, clip)
        assert_same_function(model, expected)


@check
def a_table_alone_is_clipped_with_the_rows_of_those_that_still_train(me):
    for reduce, first_norm in [("mean", 5.0), ("sum", 15.0)]:
        rule = psvar.optim.SGD(1)
        rows = psvar.torch.Embedding(2, 1, reduce, optimizer=rule, init=0, reduce=reduce)
        for step in range([3, 1, 1][me]):
            (rows(torch.tensor(me % 2)) * [6, 12, 3][me]).sum().backward()
            norm = clip_grad_norm_(rows.parameters(), 0.6 if step else 1)
            assert_close(norm.item(), 6.0 if step else first_norm)
            psvar.step()
        psvar.barrier()
        assert_close(rows.table.pull().ravel().tolist(), [-1.8, -0.8], rtol=0, atol=1e-5)


@check
def a_shared_model_is_clipped_on_each_worker_with_its_own_rows(me):
    psvar.torch.share(model := tagger("rows"))
    plain, ids = tagger(), EXAMPLES[me : 2 * me + 1]
    norms = []
    for each in (model, plain):
        each(ids).sum().backward()
        norms.append(clip_grad_norm_(each.parameters(), 0.05))
    assert_close(*norms)
    psvar.sync(weight=len(ids))


@check
def rows_may_be_scaled_by_hand_under_ddp_only_by_one_factor(me):
    with process_group():
        ddp = nn.parallel.DistributedDataParallel(model := tagger("rows"))
        optimizer = adagrad(model)
        for factor, outcome in [
            (0.5, contextlib.nullcontext()),
            (me**2 + 1, refused("drift apart")),
        ]:
            ddp(EXAMPLES[me : me + 2]).sum().backward()
            for parameter in model.parameters():
                parameter.grad *= factor
            with outcome:
                optimizer.step()


def evaluate_on_one_worker(me, wait_for_all):
    model, expected = tagger("rows"), tagger()
    optimizers = adagrad(model), adagrad(expected)
    for step, ids in enumerate(EXAMPLES.view(12, 6, 2)[:3]):
        for each, optimizer, part in zip(
            (model, expected), optimizers, (ids[me::3], ids), strict=True
        ):
            optimizer.zero_grad()
            cross_entropy(each(part), part[:, 0] % 5).backward()
            if each is model:
                psvar.torch.average_gradients(model[2])
            optimizer.step()
        if me == step:
            assert_same_function(model, expected)
        wait_for_all()


@check
def one_worker_evaluates_while_the_others_wait_in_a_process_group(me):
    with process_group():
        evaluate_on_one_worker(me, torch.distributed.barrier)
    if me != 2:  # which was the last to read
        with refused("comes too late for the rows"):
            psvar.sync(weight=2)


@check
def the_weight_of_a_heads_average_holds_for_the_rows(me):
    for syncs, limit in [(False, None), (True, None), (True, 0.05)]:
        model, expected = tagger(f"{syncs} {limit}"), tagger()
        for each, ids in ((model, EXAMPLES[:6].split([1, 2, 3])[me]), (expected, EXAMPLES[:6])):
            cross_entropy(each(ids), ids[:, 0] % 5).backward()
            if each is model:
                psvar.torch.average_gradients(model[2], weight=len(ids))
            if limit:
                clip_grad_norm_(each.parameters(), limit)
            adagrad(each).step()
            if syncs and each is model:
                psvar.sync(weight=len(ids))
        assert_same_function(model, expected)
        model.requires_grad_(False)


@check
def a_read_before_the_sync_on_one_worker_is_right_or_raises(me):
    """The others come to their sync before its `Hurry`, or long after."""

    def train(model, sync, pause):
        optimizer = torch.optim.SGD(model.parameters(), 1)
        for step in range(2):
            optimizer.zero_grad()
            ((me + step) * (model.rows(torch.tensor(0)) + model["x"])).sum().backward()
            optimizer.step()
            if step == 0 and me == 0:
                time.sleep(0.2 - pause)
                model.rows(torch.tensor(0))
            elif step == 0:
                time.sleep(pause)
            sync()
            if step == 0:
                psvar.average(0)
        assert model.rows.table.pull(0) == -3
        model.requires_grad_(False)

    def make(name):
        model = nn.ParameterDict({"x": nn.Parameter(torch.zeros(1))})
        model.rows = psvar.torch.Embedding(1, 1, name, optimizer=psvar.optim.SGD(1), init=0)
        return model

    for pause in (0, 0.2):
        train(make(f"alone {pause}"), psvar.step, pause)
    psvar.torch.share(model := make("shared"))
    optimizer = torch.optim.SGD(model.parameters(), 1)
    (model.rows(torch.tensor(0)) + model["x"]).sum().backward()
    optimizer.step()
    if me == 0:
        time.sleep(0.5)
        model.rows(torch.tensor(0))
    with refused("Evaluate after the sync") if me == 0 else contextlib.nullcontext():
        psvar.sync()
    psvar.sync(barrier=True)


@check
def equal_weights_may_follow_a_read_by_all(me):
    rows = psvar.torch.Embedding(1, 1, "rows", optimizer=psvar.optim.SGD(1), init=0)
    rows(torch.tensor(0)).sum().backward()
    torch.optim.SGD(rows.parameters()).step()
    time.sleep(0.1 * (me == 1))  # so that the others' reads end its step
    assert rows(torch.tensor(0)) == -1
    psvar.sync(weight=32)


@check(mode="stale", staleness=0)
def one_worker_evaluates_while_the_others_wait_outside_psvar(me):
    rows = psvar.torch.Embedding(1, 1, "rows", optimizer=psvar.optim.SGD(1), init=0)
    rows(torch.tensor(0)).sum().backward()
    torch.optim.SGD(rows.parameters()).step()
    if me == 0:
        assert_close(rows(torch.tensor(0)).item(), -1.0)
        (SCRATCH / "evaluated").touch()
    while not (SCRATCH / "evaluated").exists():
        time.sleep(0.01)


@check
def a_loop_saves_and_resumes_while_one_worker_evaluates(me):
    def train(last):
        rows = psvar.torch.Embedding(1, 1, "rows", optimizer=psvar.optim.SGD(1), init=0)
        optimizer = torch.optim.SGD(rows.parameters())
        for step in psvar.resumable(range(last), SCRATCH / "evaluating", every=1):
            (3 * me * rows(torch.tensor(0))).sum().backward()
            optimizer.step()
            if me == 0:
                assert rows(torch.tensor(0)) == -3 * (step + 1)
        psvar.barrier()
        assert rows.table.pull(0) == -3 * last

    train(2)
    psvar.shutdown()
    psvar.init()
    train(4)


@check
def one_worker_evaluates_after_a_loop_has_ended_or_was_left(me):
    rows = psvar.torch.Embedding(1, 1, "rows", optimizer=psvar.optim.SGD(1), init=0)
    optimizer = torch.optim.SGD(rows.parameters())
    for done, breaks in enumerate([False, True], start=1):
        for _ in psvar.resumable(range(1), SCRATCH / f"breaks {breaks}"):
            rows(torch.tensor(0)).sum().backward()
            optimizer.step()
            if breaks:
                break
        if me == 0:
            assert rows(torch.tensor(0)) == -done
        psvar.average(0)


def read_and_set_rows_alone(me):
    options = {"optimizer": psvar.optim.Adam(0.1), "min_count": 2, "max_rows": 300}
    rows = psvar.torch.Embedding(None, 3, "rows", **options)
    optimizer = torch.optim.SGD(rows.parameters())

    def train():
        rows(torch.arange(-20, 20 + 5 * me) * 2**33).square().sum().backward()
        optimizer.step()
        psvar.barrier()

    train()
    state = rows.state_dict() if me == 2 else None
    psvar.barrier()
    train()
    later = rows.state_dict()
    state = psvar.broadcast(state, root=2)
    assert (len(state["keys"]), len(state["candidates"]), len(later["keys"])) == (45, 5, 50)
    for loaders in [(1,), range(WORKERS)]:
        if me in loaders:
            rows.load_state_dict(state)
        psvar.barrier()
        assert_close(rows.state_dict(), state, rtol=0, atol=0)
        psvar.barrier()
        train()
    return rows.state_dict(), later


@check
def one_worker_or_all_read_and_set_the_rows(me):
    assert_close(*read_and_set_rows_alone(me), rtol=0, atol=0)


@check(mode="async")
def one_worker_or_all_read_and_set_the_rows_in_async_mode(me):
    found, expected = read_and_set_rows_alone(me)
    assert torch.equal(found["Adam.counts"], expected["Adam.counts"])


def assert_trainer_matches_one_process_and_resumes(train):
    expected, optimizer = (model := tagger()), adagrad(model)
    for ids in EXAMPLES.view(6, 12, 2):
        optimizer.zero_grad()
        cross_entropy(expected(ids), ids[:, 0] % 5).backward()
        assert clip_grad_norm_(expected.parameters(), 0.05) > 0.05
        optimizer.step()
    for persistent in (True, False):
        folder = SCRATCH / f"{train.__name__} {persistent}"
        for steps in (3, 6):
            psvar.shutdown()
            psvar.init()
            with process_group():
                model = tagger("rows", persistent=persistent)
                train(model, adagrad(model), EXAMPLES, folder, steps, resumes=steps == 6)
        assert_same_function(model, expected)


@check
def lightning_matches_one_process_and_resumes(_):
    assert_trainer_matches_one_process_and_resumes(torch_trainers.with_lightning)


@check
def hugging_faces_trainer_matches_one_process_and_resumes(_):
    assert_trainer_matches_one_process_and_resumes(torch_trainers.with_hugging_face)


def compare_checkpointed_embeddings(me):
    """Worker 0's gradient is in the table before the others repeat their forward passes."""
    torch.manual_seed(0)
    plain = nn.Embedding(9, 4, dtype=torch.float64)
    ours = psvar.torch.Embedding(
        9, 4, "rows", optimizer=psvar.optim.SGD(0.01), init=plain.weight, reduce="sum",
        dtype=torch.float64, update="backward",
    )  # fmt: skip

    def forward(rows, worker, run=lambda _, function, x: function(x)):
        def inner(x):
            return (rows(torch.tensor([worker, 4, 8])) * x).sin()

        def outer(x):
            return run(1, inner, x * rows(torch.tensor([4, 5, 4]))).tanh()

        x = torch.full((3, 4), 1.0 + worker, dtype=torch.float64, requires_grad=True)
        return x, run(0, outer, run(0, outer, x)).sum()

    for styles in itertools.product([False, True], repeat=2):

        def run(depth, function, x, styles=styles):
            return checkpoint(function, x, use_reentrant=styles[depth])

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
            x, loss = forward(ours, me, run)
        for turn in range(WORKERS):
            psvar.barrier()
            if turn == me:
                steps = psvar.stats()["steps"]
                loss.backward()
                assert psvar.stats()["steps"] == steps
        psvar.barrier()

        expected = [forward(plain, worker) for worker in range(WORKERS)]
        sum(loss for _, loss in expected).backward()
        plain.weight.detach().sub_(0.01 * plain.weight.grad)
        plain.zero_grad()
        assert_close(x.grad, expected[me][0].grad, rtol=0, atol=1e-10)
        assert_close(ours.table.pull(), plain.weight.detach().numpy(), rtol=0, atol=1e-10)


@check
def a_checkpointed_embedding_matches_one_process(me):
    compare_checkpointed_embeddings(me)


@check(mode="stale", staleness=1)
def a_checkpointed_embedding_matches_one_process_in_stale_mode(me):
    compare_checkpointed_embeddings(me)


@check(mode="async")
def a_checkpointed_embedding_matches_one_process_in_async_mode(me):
    compare_checkpointed_embeddings(me)


@check
def workers_take_their_hosts_gpus_in_turn(me):
    assert psvar.local_id() == [0, 1, 0][me]
    for cards, expected in [(2, [0, 1, 0]), (1, [0, 0, 0])]:
        fakes = {"is_available": lambda: True, "device_count": mock.Mock(return_value=cards)}
        with mock.patch.multiple(torch.cuda, set_device=(chosen := mock.Mock()), **fakes):
            assert psvar.torch.device() == torch.device("cuda", expected[me])
        chosen.assert_called_once_with(torch.device("cuda", expected[me]))


def run_diloco_example(*arguments):
    """In the open job. Returns its bytes pushed, its bytes between hosts, and its loss."""
    import torch_diloco

    sizes = ["--steps", "50", "--layers", "1", "--head-width", "4", "--batch", "6", "--lr", "0.02"]
    text = ROOT / "docs" / "internals" / "protocol.md"
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as printed:
        torch_diloco.main(torch_diloco.parse([str(text), *sizes, *arguments]))
    report = psvar.broadcast(printed.detach().getvalue().decode())
    found = re.search(r"(\S+) bytes pushed, (\S+) sent.*\n.* loss (\S+)", report)
    return [float(number.replace(",", "")) for number in found.groups()]


@check
def the_diloco_example_learns_on_a_fiftieth_of_the_bytes(_):
    rare = run_diloco_example()
    psvar.shutdown()
    psvar.init()
    frequent = run_diloco_example("--every", "1", "--average")
    assert frequent[0] == 50 * rare[0]
    assert 40 < frequent[1] / rare[1] < 55
    assert max(rare[2], frequent[2]) < 3.7  # guessing among about 90 characters gives 4.5


def run_check(function):
    assert psvar.stats()["hosts"] == 2
    function(psvar.worker_id())
    psvar.barrier()
    if psvar.worker_id() == 0:
        print(f"passed: {function.__name__}", flush=True)
    psvar.shutdown()


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "examples" / "diloco"))
    for function, options in CHECKS:
        psvar.init(**options)
        run_check(function)
