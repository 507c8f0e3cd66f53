"""The collective calls that set up a job. Importing this module loads the MPI library."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from psvar._errors import UsageError


def check_communicator(comm: object) -> None:
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise UsageError(
            f"comm={comm!r} is not usable. Pass an mpi4py intracommunicator that this rank "
            "belongs to, or leave comm out to use all ranks."
        )


def world_ranks(comm: MPI.Intracomm) -> list[int]:
    group, world = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    try:
        return group.Translate_ranks(None, world)
    finally:
        group.Free()
        world.Free()


def _prepared(comm: MPI.Intracomm) -> MPI.Intracomm:
    """mpi4py copies a communicator at its first lower-case reduction, and holds the GIL meanwhile.

    Later that would silence the service thread, for which the other ranks may be waiting.
    """
    comm.allreduce(0)
    return comm


class Handshake:
    """Makes psvar's own copy of the communicator, and works on it.

    `while_waiting` gets the seconds that a call has taken so far, and may raise to give up.
    """

    def __init__(self, comm: MPI.Intracomm, while_waiting: Callable[[float], None]) -> None:
        self.prepare_original = functools.partial(_prepared, comm)
        self._while_waiting = while_waiting
        self.comm, request = comm.Idup()
        self._wait(request)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)

    def exchange(self, facts: Any) -> list[Any]:
        """Every rank's facts. JSON, which any version of psvar can read."""
        text = json.dumps(facts).encode()
        sizes = np.empty(self.comm.size, np.int64)
        self._wait(self.comm.Iallgather(np.array([len(text)], np.int64), sizes))
        width = int(sizes.max())
        texts = bytearray(width * self.comm.size)
        self._wait(self.comm.Iallgather(text.ljust(width), texts))
        return [json.loads(texts[start : start + width]) for start in range(0, len(texts), width)]

    def communicator_of(self, ranks: list[int]) -> MPI.Intracomm | None:
        if len(ranks) == self.comm.size:
            comm, request = self.comm.Idup()
            self._wait(request)
            return _prepared(comm)
        # MPI has no non-blocking split. All ranks have just answered, so this one is short.
        member = self.comm.rank in ranks
        split = self.comm.Split(0 if member else MPI.UNDEFINED, self.comm.rank)
        return _prepared(MPI.Intracomm(split)) if member else None

    def _wait(self, request: MPI.Request) -> None:
        began = time.monotonic()
        while not request.Test():
            self._while_waiting(time.monotonic() - began)
