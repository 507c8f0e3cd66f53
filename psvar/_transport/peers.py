"""MPI's non-blocking calls among some of the workers. Importing this module loads the library.

They only move bytes. MPI has no half floats, and its libraries round and overflow differently.
"""

import functools
import itertools
import pickle
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from psvar._data.dtypes import Array
from psvar._errors import UsageError
from psvar._transport import frames

Condition = Callable[[], bool]  # asking it moves the data

_LARGEST_PART = 1 << 30  # Open MPI counts a message's bytes in 32 bits
# A message is a header under its tag, and a body under a tag that the header names.
_EXCHANGE_TAG, _MEETING_TAG, _OBJECT_TAG, _BODY_TAGS = 0, 1, 2, range(4, 1 << 14)
_HEADER_TAGS = _BODY_TAGS.stop + 1


def _until(requests: list[MPI.Request]) -> Condition:
    return functools.partial(MPI.Request.Testall, requests)


def _parts(raw: Array) -> list[Array]:
    return [raw[start : start + _LARGEST_PART] for start in range(0, len(raw), _LARGEST_PART)]


class Communicator:
    """Arrays are flat, and of bytes."""

    def __init__(self, comm: MPI.Intracomm, is_healthy: Condition) -> None:
        self._comm, self._is_healthy = comm, is_healthy
        self._rank, size = comm.rank, comm.size
        # Each rank starts with another peer, so that they don't all fill one link.
        self._others = [(self._rank + step) % size for step in range(1, size)]
        self._body_tags = itertools.cycle(_BODY_TAGS)
        self._most_tags = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 0) - _HEADER_TAGS

    def __del__(self) -> None:
        """Only in a healthy job. A later communicator would get its id, and any stray messages."""
        if self._is_healthy():
            self._comm.free()

    @classmethod
    def copy_of(
        cls, comm: MPI.Intracomm, is_healthy: Condition
    ) -> Generator[Condition, None, "Communicator"]:
        copy, request = comm.Idup()
        yield request.Test
        return cls(copy, is_healthy)

    def among(self, ranks: Sequence[int]) -> Generator[Condition, None, "Communicator"]:
        """Called by these ranks alone. MPI would block, so they first wait for each other."""
        comm, (first, *others) = self._comm, ranks
        for sends in (self._rank != first, self._rank == first):
            peers = others if self._rank == first else [first]
            begin = comm.Isend if sends else comm.Irecv
            yield _until([begin(bytearray(), peer, _MEETING_TAG) for peer in peers])
        everyone = comm.Get_group()
        members = everyone.Incl(ranks)
        made = comm.Create_group(members, _MEETING_TAG)
        members.Free()
        everyone.Free()
        return Communicator(made, self._is_healthy)

    def add_up(self, total: Array) -> Condition:
        """In place."""
        return self._comm.Iallreduce(MPI.IN_PLACE, total).Test

    def broadcast(self, raw: Array, root: int) -> Condition:
        return _until([self._comm.Ibcast(part, root) for part in _parts(raw)])

    def exchange(self, sent: Mapping[int, Array], rooms: Mapping[int, Array]) -> Condition:
        """With the other ranks, as `Ialltoallw`. That would need a datatype for each array."""
        comm = self._comm
        return _until(
            [
                begin(part, rank, _EXCHANGE_TAG)
                for begin, arrays in ((comm.Irecv, rooms), (comm.Isend, sent))
                for rank in self._others
                if rank in arrays
                for part in _parts(arrays[rank])
            ]
        )

    def send(self, raw: Array, rank: int, tag: int) -> tuple[Condition, Condition]:
        """Returns when the receiver has come, and when it has the data."""
        comm, body_tag = self._comm, next(self._body_tags)
        header = comm.Issend(np.array([len(raw), body_tag]), rank, _HEADER_TAGS + tag)
        return header.Test, _until([comm.Isend(part, rank, body_tag) for part in _parts(raw)])

    def receive_header(self, rank: int | None, tag: int) -> Generator[Condition, None, list[int]]:
        """Returns the sender, the size, and the tag for `receive_body`."""
        comm, header, status, match = self._comm, np.zeros(2, int), MPI.Status(), None

        def has_come() -> bool:
            nonlocal match
            return bool(match := comm.Improbe(MPI.ANY_SOURCE, _HEADER_TAGS + tag, status))

        if rank is None:  # MPICH 5's Irecv from any source misses what has come from another host
            yield has_come
            assert match
            rank = status.source
            yield match.Irecv(header).Test
        else:
            yield comm.Irecv(header, rank, _HEADER_TAGS + tag).Test
        return [rank, *header.tolist()]

    def receive_body(self, raw: Array, rank: int, body_tag: int) -> Condition:
        return _until([self._comm.Irecv(part, rank, body_tag) for part in _parts(raw)])

    def post(self, value: Any, rank: int, is_reply: bool) -> Condition:
        return self._comm.Isend(pickle.dumps(value), rank, _OBJECT_TAG + is_reply).Test

    def take(self, is_reply: bool) -> tuple[int, Any] | None:
        """A small, plain value that was posted, with its sender."""
        status = MPI.Status()
        if not (match := self._comm.Improbe(MPI.ANY_SOURCE, _OBJECT_TAG + is_reply, status)):
            return None
        match.Recv(frame := bytearray(status.count))
        return status.source, frames.loads(frame)

    def check_tag(self, tag: int) -> None:
        """-1 is for psvar's own use."""
        if not -1 <= tag < self._most_tags:
            raise UsageError(f"tag={tag} is outside this MPI's range: 0 to {self._most_tags - 1}.")
