"""The transport of a job whose workers may die. It needs Open MPI's fault tolerance (ULFM).

Two facts shape it. A rank can crash in a rendezvous with a dead peer, so no message to or from a
worker is large enough to need one. And MPI may still touch the buffer of a failed request.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from psvar._data.dtypes import Array
from psvar._data.messages import Kill, Wrapped
from psvar._data.network import Delivery
from psvar._protocol.events import Died
from psvar._protocol.membership import Membership
from psvar._transport import frames, library, notices
from psvar._transport.mpi import MpiTransport

_EAGER_BYTES = 56_000
_failed_requests: list[Any] = []


class _Request:
    """With a dead peer, a send counts as done, and a receive never is."""

    def __init__(
        self, comm: "_Comm", peer: int, start: Callable[[], MPI.Request], sends: bool
    ) -> None:
        self._comm, self._peer, self._sends = comm, peer, sends
        self._request = None if sends and peer in comm.dead else comm.attempt(start)

    def Test(self, status: MPI.Status | None = None) -> bool:
        request = self._request
        if request is not None and self._peer not in self._comm.dead:
            is_done = self._comm.attempt(lambda: request.Test(status))
            if is_done is not None:
                return bool(is_done)
        self.abandon()
        return self._sends

    def Cancel(self) -> None:
        if self._request:
            self._request.Cancel()

    def abandon(self) -> None:
        if self._request:
            _failed_requests.append(self._request)
        self._request = None

    __del__ = abandon


class _Match:
    def __init__(self, comm: "_Comm", peer: int, match: MPI.Message) -> None:
        self.Irecv = lambda room: _Request(comm, peer, lambda: match.Irecv(room), sends=False)


class _Comm:
    """Stands in for the communicator, and notes a death where that would raise."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.dead: set[int] = set()
        self.untold: deque[int] = deque()
        self.handle = comm.handle
        self._comm = comm

    def attempt(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except MPI.Exception as error:
            if error.Get_error_class() not in (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING):
                raise
        self._comm.Ack_failed()
        failed, everyone = self._comm.Get_failed(), self._comm.Get_group()
        new = set(failed.Translate_ranks(None, everyone)) - self.dead
        self.dead |= new
        self.untold += sorted(new)
        return None

    def Isend(self, data: Any, rank: int, tag: int) -> _Request:
        return _Request(self, rank, lambda: self._comm.Isend(data, rank, tag), sends=True)

    def Irecv(self, room: Any, rank: int, tag: int) -> _Request:
        return _Request(self, rank, lambda: self._comm.Irecv(room, rank, tag), sends=False)

    def Improbe(self, source: int, tag: int, status: MPI.Status) -> _Match | None:
        match = self.attempt(lambda: self._comm.Improbe(source, tag, status))
        return _Match(self, status.source, match) if match else None


class SurvivingTransport(MpiTransport):
    _inline_bytes = 256

    def __init__(
        self,
        comm: MPI.Intracomm,
        is_remote: Sequence[bool],
        membership: Membership,
        pids: Sequence[int],
    ) -> None:
        self._rank, self._membership, self._pids = comm.rank, membership, pids
        self._guard = _Comm(comm)
        stand_in: Any = self._guard
        super().__init__(stand_in, is_remote)
        may_die = membership.script_ranks
        self._may_die = set(range(comm.size) if comm.rank in may_die else may_die)

    def kill(self, rank: int) -> None:
        if (leader := self._membership.neighbours_of[rank][0]) == self._rank:
            library.kill_with_children(self._pids[rank])
        else:
            self.send(leader, Kill(rank))

    def send(self, rank: int, message: Any, arrays: Sequence[Array] = ()) -> None:
        if len(pickled := self._writer.dumps(message)) > _EAGER_BYTES // 2:
            message, arrays = Wrapped(), [np.frombuffer(pickled, np.uint8), *arrays]
        super().send(rank, message, arrays)

    def receive(self) -> Delivery | None:
        delivery = None if self._guard.untold else super().receive()
        for rank in self._guard.dead.intersection(self._inboxes):
            del self._inboxes[rank]
        if delivery and type(delivery[1]) is Wrapped:
            sender, _, (pickled, *arrays) = delivery
            return sender, frames.loads(pickled), arrays
        if delivery and type(delivery[1]) is Kill:
            self.kill(delivery[1].rank)
            return self.receive()
        if not delivery and self._guard.untold:
            notices.send(notices.LOST, str(rank := self._guard.untold.popleft()))
            if self._membership.neighbours_of[rank][0] == self._rank:
                self.kill(rank)  # its children
            return rank, Died(), ()
        return delivery

    def _ended_sends(self) -> list[int]:
        return [place for place, request in enumerate(self._sends) if request.Test()]

    def _parts(self, raw: Array, rank: int) -> list[Array]:
        if rank not in self._may_die:
            return super()._parts(raw, rank)
        return [
            raw[start : start + _EAGER_BYTES] for start in range(0, len(raw) or 1, _EAGER_BYTES)
        ]

    def try_close(self) -> bool:
        """No collective call is safe. So the communicator stays, and no later job gets its id."""
        while self.receive():
            pass
        return not self.is_sending()
