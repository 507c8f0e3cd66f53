"""Uses of `torch.distributed` on four ranks. Each returns what must be the same on any backend.

Nothing here knows psvar. A case takes the rank and a scratch folder.
"""

import datetime
import itertools
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

SIZE = 4
CASES = {}
NEWER_THAN_2_5 = set()  # those that torch 2.5 cannot run on gloo either


def case(function):
    CASES[function.__name__] = function
    return function


def newer_case(function):
    NEWER_THAN_2_5.add(function.__name__)
    return case(function)


def numbers(me, *shape, dtype=torch.float64):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(me)).to(dtype)


def empties(*shape, count=SIZE, dtype=torch.float64):
    return [torch.zeros(shape, dtype=dtype) for _ in range(count)]


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8)).double()


def train(model, seed, optimizer=None, steps=3):
    optimizer, losses = optimizer or torch.optim.Adam(model.parameters(), 0.01), []
    for step in range(steps):
        optimizer.zero_grad()
        losses.append(model(numbers(seed + 10 * step, 4, 8).requires_grad_()).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [float(loss.detach()) for loss in losses]


def groups(me):
    """The default group, one of three, and one of this rank alone."""
    three, alone = dist.new_group([0, 2, 3]), [dist.new_group([rank]) for rank in range(SIZE)]
    return [dist.group.WORLD, *[three] * (me != 1), alone[me]]


# The calls


@case
def reductions_of_each_op_and_dtype(me, _):
    by_dtype = {
        (torch.float16, torch.bfloat16, torch.float32, torch.float64): "SUM PRODUCT MIN MAX",
        (torch.uint8, torch.int8, torch.int32, torch.int64): "SUM PRODUCT MIN MAX BAND BOR BXOR",
        (torch.bool,): "MIN MAX",
        (torch.complex64,): "SUM",
    }
    results = []
    for group, (dtypes, names) in itertools.product(groups(me), by_dtype.items()):
        root, works = dist.get_global_rank(group, group.size() - 1), []
        for dtype, name in itertools.product(dtypes, names.split()):
            both = [numbers(me, 2, 5, dtype=dtype) for _ in "ab"]
            works.append(dist.all_reduce(both[0], getattr(ReduceOp, name), group, async_op=True))
            if not dtype.is_complex:
                dist.reduce(both[1], root, getattr(ReduceOp, name), group)
            results += both[: 1 + (me == root)]
        for work in works:
            work.wait()
    return results


@case
def every_collective_in_every_group_and_size(me, _):
    results = []
    for group, length in itertools.product(groups(me), (0, 1, 50_001)):
        size, root = group.size(), dist.get_global_rank(group, group.size() - 1)
        own, parts = numbers(me, length), list(numbers(me, size, length))
        outputs = empties(length, count=2)
        wholes, lists = empties(size * length, count=2), [empties(length, count=size) for _ in "ab"]
        dist.broadcast(copy := own.clone(), root, group)
        dist.all_reduce(total := own.clone(), group=group)
        dist.barrier(group)
        results += [copy, total]
        if length:  # gloo's fail without elements
            dist.all_gather(lists[0], own, group)
            dist.all_gather_into_tensor(wholes[0], own, group)
            dist.gather(own, lists[1] if me == root else None, root, group)
            dist.scatter(outputs[0], parts if me == root else None, root, group)
            dist.reduce_scatter_tensor(outputs[1], torch.cat(parts), group=group)
            dist.all_to_all_single(wholes[1], torch.cat(parts), group=group)
            results += [outputs, wholes, lists]
    return results


@case
def repeated_sums_with_a_late_rank(me, _):
    totals = [numbers(me + step, 5, dtype=torch.bfloat16) for step in range(12)]
    for step, total in enumerate(totals):
        time.sleep(0.01 * (step == 4 + me))
        dist.all_reduce(total)
    return totals


@case
def all_to_all_of_unequal_parts(me, _):
    sent, taken = [(me + rank) % 3 for rank in range(SIZE)], [(me + r) % 3 for r in range(SIZE)]
    output = torch.zeros(sum(taken), 2, dtype=torch.float64)
    dist.all_to_all_single(output, numbers(me, sum(sent), 2), taken, sent)
    return output


@newer_case
def all_to_all_and_reduce_scatter_of_lists(me, _):
    dist.all_to_all(outputs := empties(3), list(numbers(me, SIZE, 3)))
    dist.reduce_scatter(own := empties(3)[0], list(numbers(me, SIZE, 3)), ReduceOp.MAX)
    return outputs, own


@case
def tensors_in_place_or_of_unlike_shapes(me, _):
    whole = numbers(me, SIZE * 3)
    dist.all_gather_into_tensor(whole, whole.chunk(SIZE)[me])
    dist.reduce_scatter_tensor(part := (again := numbers(me, SIZE * 3)).chunk(SIZE)[me], again)
    dist.all_reduce(loss := torch.tensor(2.0) if me else torch.zeros(1))
    dist.broadcast(weight := nn.Parameter(numbers(me, 3)), 1)
    with torch.inference_mode():
        dist.all_reduce(half := numbers(me, 3, dtype=torch.bfloat16), async_op=True).wait()
    return whole, part, loss, weight.detach(), half.clone()


@case
def storage_stays_resizable(me, _):
    dist.all_reduce(total := numbers(me, 4))
    dist.all_gather(parts := empties(4), total)
    return [each.untyped_storage().resizable() for each in (total, *parts)]


@case
def sparse_sums(me, _):
    results = []
    for group in groups(me):
        dist.all_reduce(total := (numbers(me, 5, 2) * (me != 2)).to_sparse(1), group=group)
        results.append(total.to_dense())
    return results


@case
def overloads_of_the_group(me, _):
    group, own = dist.group.WORLD, [numbers(me, 3) for _ in range(6)]
    parts, scalar = [empties(3), empties(3), list(numbers(me, SIZE, 3))], torch.tensor(1.0)
    works = [
        group.allreduce(scalar),
        group.allreduce([own[0]], op=ReduceOp.MAX),
        group.allreduce(tensor=own[1], op=ReduceOp.MIN),
        group.broadcast(own[2], 1),
        group.reduce(own[3], root=2, op=ReduceOp.MAX),
        group.allgather(parts[0], own[4]),
        group.gather(parts[1] if me == 3 else [], own[4], 3) if NEWER else group.barrier(),
        group.scatter(own[5], parts[2] * (me == 0), 0) if NEWER else group.barrier(),
    ]
    assert all(work.wait() for work in works)
    return scalar, own[:3], own[3] * (me == 2), own[5], parts, group.size(), group.rank()


NEWER = torch.__version__ >= "2.6"


@case
def coalesced_calls(me, _):
    own, wholes = (
        [numbers(me, 2), numbers(me, 3)],
        empties(SIZE * 2, count=1) + empties(SIZE * 3)[:1],
    )
    dist.all_gather_coalesced(lists := [[x * 0 for x in own] for _ in range(SIZE)], own)
    dist.all_reduce_coalesced(totals := [each.clone() for each in own])
    with dist._coalescing_manager(async_ops=True) as manager:
        for whole, each in zip(wholes, own, strict=True):
            dist.all_gather_into_tensor(whole, each)
    manager.wait()
    with dist._coalescing_manager():
        for whole, each in zip(wholes, own, strict=True):
            dist.reduce_scatter_tensor(each, whole)
    return lists, totals, wholes, own


@case
def objects(me, _):
    dist.all_gather_object(everyones := [None] * SIZE, {"from": me, "text": "x" * me})
    dist.broadcast_object_list(names := [f"rank {me}"], 1)
    dist.gather_object(me, gathered := [None] * SIZE if me == 2 else None, 2)
    dist.scatter_object_list(own := [None], list("abcd") if me == 0 else None)
    (dist.recv_object_list if me % 2 else dist.send_object_list)(letter := [[me] * me], me ^ 1)
    return repr([everyones, names, gathered, own, letter])


@case
def messages(me, _):
    after, before, rooms = (me + 1) % SIZE, (me - 1) % SIZE, empties(70_000, count=5)
    works = [dist.isend(numbers(me + tag, 70_000), after, tag=tag) for tag in (3, 7)]
    senders = [dist.recv(rooms[0], before, tag=7), dist.recv(rooms[1], tag=3)]
    sending = dist.P2POp(dist.isend, numbers(me, 70_000), before)
    for work in works + dist.batch_isend_irecv([sending, dist.P2POp(dist.irecv, rooms[2], after)]):
        work.wait()
    group = dist.new_group([1, 3])
    if me == 1:
        dist.send(numbers(me, 9), 3, group)
    elif me == 3:
        senders.append(dist.recv(rooms[3], group=group))
    return rooms, senders


@case
def calls_go_on_while_nobody_waits(me, _):
    """Rank 0 makes no call until the others have their results, for which they need its data."""
    store, own = dist.distributed_c10d._get_default_store(), numbers(me, 300_000)
    works = [
        dist.all_reduce(total := own.clone(), async_op=True),
        dist.all_gather(parts := empties(300_000), own, async_op=True),
    ]
    heard = threading.Event()
    future = works[1].get_future().then(lambda done: heard.set() or len(done.value()))
    if me == 0:
        assert heard.wait(60)
        store.wait([f"done {rank}" for rank in range(1, SIZE)])
    for work in works:
        work.wait()
    store.set(f"done {me}", "")
    return total, parts, future.wait(), [work.is_completed() for work in works]


@case
def a_call_returns_before_the_others_have_made_it(me, _):
    token, own = torch.zeros(1), [numbers(me, 3) for _ in "ab"]
    if me:
        dist.recv(token, 0)
    works = [dist.all_reduce(own[0], async_op=True), dist.broadcast(own[1], 1, async_op=True)]
    early = me == 0 and [work.is_completed() for work in works]
    for rank in range(1, SIZE) if me == 0 else ():
        dist.send(token, rank)
    dist.barrier()  # which ends earlier calls
    return own, early


@case
def a_wait_for_one_call_moves_the_others(me, _):
    """The other ranks sum only once they have what rank 0 has not waited for."""
    own, time_for_rank_0 = [numbers(me, 300_000) for _ in "abc"], 0.2 * (me > 0)
    model = DistributedDataParallel(mlp())
    for total in (
        lambda: dist.all_reduce(own[1], async_op=True).wait(),
        lambda: model(numbers(me, 4, 8)).sum().backward(),
    ):
        time.sleep(time_for_rank_0)
        work = dist.broadcast(own[0], 0, async_op=True)
        if me:
            work.wait()
        total()
        work.wait()
    return own, model.module[0].weight.grad


@case
def a_side_thread_ends_the_main_threads_wait(me, _):
    group, x = dist.new_group(), numbers(me, 3)
    if me == 0:
        (timer := threading.Timer(0.8, dist.send, (numbers(9, 3), 1, group))).start()
        dist.recv(x, 1)
        timer.join()
    elif me == 1:
        dist.recv(x, 0, group)
        dist.send(x, 0)
    return x


@case
def monitored_barrier_names_who_is_late(me, _):
    dist.monitored_barrier()
    group, text = dist.new_group([0, 3]), ""
    if me == 0:
        try:
            dist.monitored_barrier(group, datetime.timedelta(seconds=0.2), wait_all_ranks=True)
        except RuntimeError as error:
            text = str(error)
    dist.barrier()
    return "Ranks 1 failed to pass monitoredBarrier" in text


@case
def the_store(me, _):
    store = dist.distributed_c10d._get_default_store()
    store.set(f"from {me}", b"\xff" * me)
    store.add("count", me)
    store.compare_set("first", "", "same")
    dist.barrier()
    try:
        store.wait(["never"], datetime.timedelta(seconds=0.05))
    except RuntimeError:
        values = [store.get(f"from {rank}") for rank in range(SIZE)]
    return repr([values, store.add("count", 0), store.get("first"), store.check(["never"])])


@case
def further_groups(me, _):
    local = dist.new_group([me % 2, me % 2 + 2], use_local_synchronization=True)
    on_gloo, (pair, _) = dist.new_group([1, 2, 3], backend="gloo"), dist.new_subgroups(2)
    totals = [numbers(me, 3) for _ in "abc"]
    for total, group in zip(totals, [pair, local, on_gloo][: 2 + (me > 0)], strict=False):
        dist.all_reduce(total, group=group)
    ranks = dist.get_process_group_ranks(pair)
    dist.destroy_process_group(pair)
    return totals, ranks, dist.group.WORLD.group_name


# What is built on them


@case
def differentiable_collectives(me, _):
    x = numbers(me, SIZE, 2).requires_grad_()
    results = [
        torch.cat(differentiable.all_gather(x * (me + 1))),
        differentiable.all_reduce(x * 2),
        differentiable.all_to_all_single(torch.empty_like(x), x * 3),
        differentiable.broadcast(x * 4, 1),
    ]
    return [(each.detach(), *torch.autograd.grad(each.square().sum(), x)) for each in results]


@case
def functional_collectives(me, _):
    x, group = numbers(me, SIZE, 2), dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", group),
        functional.all_gather_tensor(x, 0, group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        functional.broadcast(x, 2, group),
        *functional.all_reduce_coalesced([x, x + 1], "max", group),
        *functional.all_gather_into_tensor_coalesced([x, x + 1], group),
    ]
    ops, whole = torch.ops._c10d_functional, empties(SIZE * SIZE, 2)[0]
    ops.all_gather_into_tensor_out(x, SIZE, group.group_name, out=whole)  # as inductor does
    results.append(ops.wait_tensor(whole))
    dist.all_reduce(pending := functional.all_reduce(x, "sum", group))
    return [each + 0 for each in (*results, pending)]


@case
def compiled_collectives(me, _):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def total(x):
        dist.all_reduce(x := 2 * x)
        dist.all_gather_into_tensor(whole := x.new_empty(SIZE * 2), x + me, dist.group.WORLD)
        return whole + 1

    return total(numbers(me, 2))


@case
def compiled_ddp(me, _):
    model = DistributedDataParallel(mlp().append(nn.BatchNorm1d(8).double()))
    return train(torch.compile(model, backend="eager"), me)


@case
def ddp_with_reentrant_checkpoints(me, _):
    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](checkpoint(self[0], x, use_reentrant=True))

    return train(DistributedDataParallel(Net(*mlp()), bucket_cap_mb=0.0001), me)


@case
def ddp_with_join_and_unused_parameters(me, _):
    results = []
    for divides in (True, False):
        model = DistributedDataParallel(mlp(), find_unused_parameters=True)
        with model.join(divide_by_initial_world_size=divides):
            results.append(train(model, me, torch.optim.SGD(model.parameters(), 0.1), 1 + me))
    return results, model.state_dict()


@case
def ddp_with_hooks_in_python(me, _):
    def waits(_state, bucket):
        future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        future.wait()
        return future.then(lambda done: done.value()[0])

    def waits_in_torch(_state, bucket):
        future = default_hooks.allreduce_hook(None, bucket)
        torch.futures.wait_all([future])
        return future

    results = []
    for hook in (default_hooks.allreduce_hook, waits, waits_in_torch):
        model = DistributedDataParallel(mlp(), bucket_cap_mb=0.0001)
        model.register_comm_hook(None, hook)
        results.append((train(model, me), model.state_dict()))
    return results


@case
def ddp_on_a_subgroup_with_a_sharded_optimizer(me, _):
    pair, _ = dist.new_subgroups(2)
    model = DistributedDataParallel(mlp(), process_group=pair, static_graph=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, pair, lr=0.01)
    return train(model, me, optimizer)


@newer_case
def fsdp(me, _):
    model = FullyShardedDataParallel(mlp(7), device_id=torch.device("cpu"))
    return train(model, me), model.state_dict()


@newer_case
def fully_shard_in_one_and_two_dimensions(me, _):
    results = []
    for shape, names in (((SIZE,), None), ((2, 2), ("replicas", "shards"))):
        model, mesh = mlp(7), init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        results += [train(model, me), model[0].weight.full_tensor().detach()]
    return results


@case
def dtensors_and_tensor_parallelism(me, _):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    x = distribute_tensor(numbers(me, 5, 6), mesh, [Shard(0), Shard(1)])
    moved = x.redistribute(mesh, [Shard(1), Replicate()]).to_local()
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(), mesh["model"], plan)
    return moved + 0, (x @ x.t()).full_tensor() + 0, train(model, me // 2)


@case
def distributed_checkpoints(me, folder):
    mesh, results = init_device_mesh("cpu", (SIZE,)), []
    state = {"w": distribute_tensor(numbers(0, 6, 8), mesh, [Shard(0)]), "b": numbers(1, 2)}
    dcp.save(state, checkpoint_id=folder / "now")
    saving = dcp.async_save(state, checkpoint_id=folder / "later", process_group=dist.new_group())
    losses = train(DistributedDataParallel(mlp()), me)
    saving.result()
    dcp.async_save(state, checkpoint_id=folder / "default").result()
    for name in ("now", "later", "default"):
        other = {"w": distribute_tensor(numbers(5, 6, 8), mesh, [Shard(1)]), "b": numbers(5, 2)}
        dcp.load(other, checkpoint_id=folder / name)
        results += [other["w"].full_tensor() + 0, other["b"]]
    return results, losses
