"""Joins the ranks of one host into torch.distributed's groups, over loopback."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator

import torch
from cases import RPC_PEERS
from torch import distributed
from torch.distributed import rpc

from ranks.timing import WORLD

warnings.filterwarnings("ignore", "You are using a Backend")  # torch's RPC does, in each group


@contextlib.contextmanager
def _rendezvous() -> Iterator[str]:
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        yield f"file://{WORLD.bcast(folder)}/rendezvous"
        WORLD.Barrier()


@contextlib.contextmanager
def gloo_group() -> Iterator[None]:
    with _rendezvous() as address:
        distributed.init_process_group("gloo", address, rank=WORLD.rank, world_size=WORLD.size)
        yield
        distributed.destroy_process_group()


@contextlib.contextmanager
def rpc_group(setting: str) -> Iterator[None]:
    with _rendezvous() as address:
        options = rpc.TensorPipeRpcBackendOptions(
            init_method=address,
            num_worker_threads=4,
            _transports=RPC_PEERS[setting],
            _channels=["cma", "basic"],
        )
        rpc.init_rpc(
            str(WORLD.rank), rank=WORLD.rank, world_size=WORLD.size, rpc_backend_options=options
        )
        yield
        rpc.shutdown()


def rpc_barrier() -> None:
    rpc.api._barrier([str(rank) for rank in range(WORLD.size)])
