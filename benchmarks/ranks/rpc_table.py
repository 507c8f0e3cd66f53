"""The peer of tables: a parameter server on torch.distributed.rpc, laid out as psvar's is.

Each rank holds its share of the rows and reaches its own without a call. Remote work overlaps
local work, and a push is not awaited until the next pull.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from table_cases import WIDTH
from torch.distributed import rpc

from ranks.row_traffic import Array
from ranks.timing import WORLD
from ranks.torch_groups import rpc_barrier, rpc_group

_shard = torch.empty(0)
_adding = threading.Lock()


def _read(rows: torch.Tensor) -> torch.Tensor:
    return _shard.index_select(0, rows)


def _add(rows: torch.Tensor, delta: torch.Tensor) -> None:
    with _adding:
        _shard.index_add_(0, rows, delta)


class RpcTable:
    def __init__(self, rows: int) -> None:
        self._pushes: list[Any] = []
        _shard.resize_(-(-rows // WORLD.size), WIDTH).zero_()

    def pull(self, rows: Array) -> Array:
        self._await_pushes()
        (_, here, own), *remote = self._split(rows)
        calls = [(where, rpc.rpc_async(rank, _read, (slots,))) for rank, where, slots in remote]
        out = torch.empty(len(rows), WIDTH)
        out.index_copy_(0, here, _read(own))
        for where, call in calls:
            out.index_copy_(0, where, call.wait())
        return out.numpy()

    def push(self, rows: Array, delta: Array) -> None:
        (_, here, own), *remote = self._split(rows)
        change = torch.from_numpy(delta)
        for rank, where, slots in remote:
            self._pushes.append(rpc.rpc_async(rank, _add, (slots, change.index_select(0, where))))
        _add(own, change.index_select(0, here))

    def barrier(self) -> None:
        self._await_pushes()
        rpc_barrier()

    def _await_pushes(self) -> None:
        while self._pushes:
            self._pushes.pop().wait()

    def _split(self, rows: Array) -> list[tuple[int, torch.Tensor, torch.Tensor]]:
        """For each rank, this one first: where its rows stand in the call, and in its shard."""
        # Neighbours go to different ranks, or one would get all the frequent rows.
        slots, owners = divmod(rows, WORLD.size)
        parts = []
        for offset in range(WORLD.size):
            rank = (WORLD.rank + offset) % WORLD.size
            (where,) = (owners == rank).nonzero()
            parts.append((rank, torch.from_numpy(where), torch.from_numpy(slots[where])))
        return parts


@contextlib.contextmanager
def rpc_table(rows: int, setting: str) -> Iterator[RpcTable]:
    table = RpcTable(rows)
    with rpc_group(setting):
        yield table
