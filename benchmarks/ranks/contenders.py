"""The ways to share arrays that the benchmarks compare.

A contender is a context manager over the model's arrays. It yields the function to be timed,
which adds every rank's changes into every rank's arrays. On exit all ranks hold the totals.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
from cases import RPC_PEERS, STALENESS, Case
from mpi4py import MPI
from numpy.typing import NDArray

import psvar
from ranks.timing import WORLD, wait_yielding

Array = NDArray[np.float32]
Exchange = Callable[[], None]
Contender = Callable[[Case, list[Array]], contextlib.AbstractContextManager[Exchange]]


@contextlib.contextmanager
def with_psvar(case: Case, arrays: list[Array]) -> Iterator[Exchange]:
    # A job for each turn, so that no thread of psvar's runs while a peer is timed.
    with psvar.init(case.mode, staleness=STALENESS if case.mode == "stale" else None):
        for index, array in enumerate(arrays):
            psvar.shared(array, f"layer{index}")
        yield psvar.sync
        psvar.sync(barrier=True)


@contextlib.contextmanager
def by_hand(case: Case, arrays: list[Array], yielding: bool = False) -> Iterator[Exchange]:
    """Subtract, Allreduce, add: in place, in buffers that are allocated once."""
    buffers = [(array, array.copy(), np.empty_like(array)) for array in arrays]

    def exchange() -> None:
        for array, agreed, change in buffers:
            np.subtract(array, agreed, out=change)
            if yielding:
                wait_yielding(WORLD.Iallreduce(MPI.IN_PLACE, change))
            else:
                WORLD.Allreduce(MPI.IN_PLACE, change)
            agreed += change
            array[...] = agreed

    yield exchange


def fused(arrays: list[Array], change: Array, all_reduce: Callable[[], object]) -> Exchange:
    """By hand, with one call for all arrays. `all_reduce` sums `change` in place."""
    agreed = np.concatenate(arrays)
    cuts = np.cumsum([len(array) for array in arrays[:-1]], dtype=int)
    parts = list(zip(arrays, np.split(agreed, cuts), np.split(change, cuts), strict=True))

    def exchange() -> None:
        for array, its_agreed, its_change in parts:
            np.subtract(array, its_agreed, out=its_change)
        all_reduce()
        np.add(agreed, change, out=agreed)
        for array, its_agreed, _ in parts:
            array[...] = its_agreed

    return exchange


@contextlib.contextmanager
def by_hand_fused(case: Case, arrays: list[Array]) -> Iterator[Exchange]:
    change = np.concatenate(arrays)
    yield fused(arrays, change, lambda: WORLD.Allreduce(MPI.IN_PLACE, change))


def with_gloo(case: Case, arrays: list[Array]) -> contextlib.AbstractContextManager[Exchange]:
    from ranks.torch_contenders import gloo_fused  # Only these peers need torch.

    return gloo_fused(arrays)


def with_rpc(
    case: Case, arrays: list[Array], setting: str
) -> contextlib.AbstractContextManager[Exchange]:
    from ranks.torch_contenders import rpc_server

    return rpc_server(arrays, setting)


CONTENDERS: dict[str, Contender] = {
    "psvar": with_psvar,
    "by hand": by_hand,
    "by hand, yielding": functools.partial(by_hand, yielding=True),
    "by hand, fused": by_hand_fused,
    "gloo": with_gloo,
    **{setting: functools.partial(with_rpc, setting=setting) for setting in RPC_PEERS},
}
