"""The contenders on torch.distributed. contenders.py says what a contender does."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import torch
from cases import KiB
from torch import distributed
from torch.distributed import rpc

from ranks.contenders import Array, Exchange, fused
from ranks.timing import WORLD
from ranks.torch_groups import gloo_group, rpc_barrier, rpc_group

WHOLE_BYTES = 64 * KiB  # As in psvar, an array up to this size has one server.

_shard = torch.empty(0)
_adding = threading.Lock()


@contextlib.contextmanager
def gloo_fused(arrays: list[Array]) -> Iterator[Exchange]:
    tensor = torch.from_numpy(change := np.concatenate(arrays))
    with gloo_group():
        yield fused(arrays, change, lambda: distributed.all_reduce(tensor))


def _add_and_read(change: torch.Tensor) -> torch.Tensor:
    """The answer is not copied. It may show a part of a later push, as psvar's pulls may."""
    with _adding:
        return _shard.add_(change)


@contextlib.contextmanager
def rpc_server(arrays: list[Array], setting: str) -> Iterator[Exchange]:
    """Sharded as psvar is. A round is one call to each other server, and none to its own."""
    (array,) = arrays
    servers = WORLD.size if array.nbytes > WHOLE_BYTES else 1
    values = np.array_split(array, servers)
    pulled = [part.copy() for part in values]
    # Each has storage of its own, because a call would carry all of a view's.
    changes = [torch.from_numpy(np.empty_like(part)) for part in values]
    is_server = WORLD.rank < servers
    remote = [rank for rank in range(servers) if rank != WORLD.rank]
    if is_server:
        _shard.set_(torch.from_numpy(values[WORLD.rank].copy()))

    def change_for(rank: int) -> torch.Tensor:
        np.subtract(values[rank], pulled[rank], out=changes[rank].numpy())
        return changes[rank]

    def exchange() -> None:
        calls = [rpc.rpc_async(rank, _add_and_read, (change_for(rank),)) for rank in remote]
        if is_server:
            pulled[WORLD.rank][...] = _add_and_read(change_for(WORLD.rank)).numpy()
            values[WORLD.rank][...] = pulled[WORLD.rank]
        for rank, call in zip(remote, calls, strict=True):
            values[rank][...] = pulled[rank] = call.wait().numpy()

    with rpc_group(setting):
        yield exchange
        rpc_barrier()
        exchange()
