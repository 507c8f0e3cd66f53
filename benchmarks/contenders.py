"""The ways to share arrays that the benchmarks compare.

A contender is a context manager over the model's arrays. It yields the function to be timed,
which adds every rank's changes into every rank's arrays. On exit all ranks hold the totals.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

import numpy as np
from cases import Case
from mpi4py import MPI
from numpy.typing import NDArray

import psvar

Array = NDArray[np.float32]
Exchange = Callable[[], None]
Contender = Callable[[Case, list[Array]], contextlib.AbstractContextManager[Exchange]]


def wait_yielding(request: MPI.Request) -> None:
    while not request.Test():
        os.sched_yield()


@contextlib.contextmanager
def with_psvar(case: Case, arrays: list[Array]) -> Iterator[Exchange]:
    # A job for each turn, so that no thread of psvar's runs while a peer is timed.
    with psvar.init(case.mode):
        for index, array in enumerate(arrays):
            psvar.shared(array, f"layer{index}")
        yield psvar.sync
        psvar.sync(barrier=True)


@contextlib.contextmanager
def by_hand(case: Case, arrays: list[Array], yielding: bool = False) -> Iterator[Exchange]:
    """Subtract, Allreduce, add: in place, in buffers that are allocated once."""
    world = MPI.COMM_WORLD
    buffers = [(array, array.copy(), np.empty_like(array)) for array in arrays]

    def exchange() -> None:
        for array, agreed, change in buffers:
            np.subtract(array, agreed, out=change)
            if yielding:
                wait_yielding(world.Iallreduce(MPI.IN_PLACE, change))
            else:
                world.Allreduce(MPI.IN_PLACE, change)
            agreed += change
            array[...] = agreed

    yield exchange


CONTENDERS: dict[str, Contender] = {
    "psvar": with_psvar,
    "by hand": by_hand,
    "by hand, yielding": functools.partial(by_hand, yielding=True),
}
