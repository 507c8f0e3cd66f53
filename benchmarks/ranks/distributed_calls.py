"""`torch.distributed` for calls.py: each call on psvar's backend and on gloo."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import DeviceMesh

import psvar.torch
from ranks.timing import WORLD, Cases, Work


def calls(group: Any, nbytes: int) -> dict[str, Work]:
    """`nbytes` is the size of the whole tensor, of which a rank may have a part."""
    whole, other = torch.zeros(nbytes // 4), torch.zeros(nbytes // 4)
    parts, me = list(whole.chunk(WORLD.size)), WORLD.rank
    own, at_root = parts[me].clone(), parts if me == 0 else None

    def there_and_back() -> None:
        for call in (dist.recv, dist.send) if me else (dist.send, dist.recv):
            call(whole, 1 - me, group)

    return {
        "all_reduce": lambda: dist.all_reduce(whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "all_gather": lambda: dist.all_gather(parts, own, group),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(whole, own, group),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(own, whole, group=group),
        "gather": lambda: dist.gather(own, at_root, 0, group),
        "scatter": lambda: dist.scatter(own, at_root, 0, group),
        "all_to_all_single": lambda: dist.all_to_all_single(other, whole, group=group),
        "send and recv": there_and_back,
    }


def sharded_step(group: Any, width: int) -> Work:
    """Four layers, and 32 samples on each rank."""
    mesh = DeviceMesh.from_group(group, "cpu")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def cases(is_quick: bool) -> Cases:
    warnings.simplefilter("ignore", FutureWarning)  # of the older names, which all versions have
    psvar.torch.init_process_group()
    ours, gloo = dist.group.WORLD, dist.new_group(backend="gloo")
    width = 16 if is_quick else 1024
    found: Cases = {
        "dist barrier": (lambda: dist.barrier(ours), lambda: dist.barrier(gloo)),
        "dist fully_shard step": (sharded_step(ours, width), sharded_step(gloo, width)),
    }
    for size, nbytes in ({"1 KiB": 1 << 10} | ({} if is_quick else {"16 MiB": 16 << 20})).items():
        theirs = calls(gloo, nbytes)
        found |= {f"dist {n}, {size}": (work, theirs[n]) for n, work in calls(ours, nbytes).items()}
    return found


def groups(_family: str, is_quick: bool) -> Iterator[Callable[[], Cases]]:
    yield functools.partial(cases, is_quick)
    dist.destroy_process_group()
