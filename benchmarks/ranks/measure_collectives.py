"""The ranks' side of collectives.py. Both backends take turns in one job."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import DeviceMesh

import psvar.torch
from ranks.timing import WORLD, in_turns, mean_seconds, medians, slowest

IS_QUICK = "--quick" in sys.argv
SIZES = {"1 KiB": 1 << 10} | ({} if IS_QUICK else {"16 MiB": 16 << 20})
TURNS, SECONDS_OF_A_TURN = (1, 0.0) if IS_QUICK else (7, 0.04)

Work = Callable[[], object]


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


def sharded_step(group: Any) -> Work:
    """Four layers of 4 MiB, and 32 samples on each rank."""
    width, mesh = 16 if IS_QUICK else 1024, DeviceMesh.from_group(group, "cpu")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def compare(contenders: dict[str, Work]) -> dict[str, float]:
    def seconds(name: str, rounds: int) -> float:
        return slowest(mean_seconds(rounds, time.time, contenders[name]))

    rounds = {name: 3 + int(SECONDS_OF_A_TURN / seconds(name, 3)) for name in contenders}
    return medians(in_turns(contenders, TURNS, lambda name: seconds(name, rounds[name])))


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # of the older names, which all versions have
    psvar.torch.init_process_group()
    groups = {"psvar": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    results = {"barrier": compare({n: lambda g=g: dist.barrier(g) for n, g in groups.items()})}
    for size, nbytes in SIZES.items():
        of_group = {name: calls(group, nbytes) for name, group in groups.items()}
        for call in of_group["psvar"]:
            results[f"{call}, {size}"] = compare({name: of_group[name][call] for name in groups})
    results["fully_shard step"] = compare({name: sharded_step(g) for name, g in groups.items()})
    dist.destroy_process_group()
    if WORLD.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
