"""The peer of tables: a parameter server on torch.distributed.rpc, laid out as psvar's is.

Each rank holds its share of the rows and reaches its own without a call. Remote work overlaps
local work, and a push is not awaited until the next pull.
"""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import torch
from mpi4py import MPI
from row_traffic import Array
from table_cases import WIDTH
from torch.distributed import rpc

WORLD = MPI.COMM_WORLD
# TensorPipe's transports and channels. Which is faster depends on the number of cores.
SETTINGS = {
    "torch rpc, tcp": (["uv"], ["cma", "basic"]),
    "torch rpc, shm": (["shm", "uv"], ["cma", "basic"]),
}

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
        rpc.api._barrier([str(rank) for rank in range(WORLD.size)])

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
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    table = RpcTable(rows)
    transports, channels = SETTINGS[setting]
    with tempfile.TemporaryDirectory() as folder:
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{WORLD.bcast(folder)}/rendezvous",
            num_worker_threads=4,
            _transports=transports,
            _channels=channels,
        )
        rpc.init_rpc(
            str(WORLD.rank), rank=WORLD.rank, world_size=WORLD.size, rpc_backend_options=options
        )
        yield table
        rpc.shutdown()
        WORLD.Barrier()
