"""Lets the ranks work through a task together, each in a thread that may block on files.

The stages are the "files" phase of a cut (`_protocol/cuts.py`). Within one, a rank answers the
others' requests whenever it waits, and has at most one request of its own under way.
"""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from psvar._checkpoint import tensors
from psvar._checkpoint.manifest import DamagedError
from psvar._data.dtypes import Array
from psvar._data.messages import Note
from psvar._data.network import Buffer
from psvar._errors import CheckpointError
from psvar._protocol.cuts import keeper
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Part, Results, Verdict

Server = Callable[[int, Any, Sequence[Buffer]], None]  # asker, request, arrays

_BYTES_IN_FLIGHT = 64 << 20  # when all ranks send to one


class Dismissed(BaseException):
    """The job has ended in the middle of a task."""


class IoGroup:
    def __init__(self, rank: int, membership: Membership, outbox: deque[Any]) -> None:
        self.rank = rank
        self.leader = keeper(membership)
        self.leads = self.rank == self.leader
        self.chunk_bytes = min(max(_BYTES_IN_FLIGHT // membership.size, 64 << 10), 8 << 20)
        self.serve: Server = lambda *_: None
        self.task = ""  # such as "save the checkpoint at /some/path"
        self.is_waiting = False
        self._membership = membership
        self.has_moved = False
        self._inbox: queue.SimpleQueue[tuple[int, Any, Sequence[Buffer]]] = queue.SimpleQueue()
        self._outbox = outbox  # which the thread that drives the rank empties
        self.lost: set[int] = set()  # as far as the task's thread has read

    def deliver(self, sender: int, message: Any, buffers: Sequence[Buffer] = ()) -> None:
        self._inbox.put((sender, message, buffers))

    def dismiss(self) -> None:
        self.serve = _refuse  # the last one holds the job's arrays
        self.deliver(self.rank, Note("dismissed", None))

    def stage(
        self,
        work: Callable[[], Any] = lambda: None,
        conclude: Callable[[dict[int, Any]], Any] = lambda _: None,
    ) -> Any:
        """All ranks do `work`, and get what the leader concludes from their results by rank.

        A lost rank has no result. If either fails on any rank, all raise CheckpointError.
        """
        self._outbox.append((self.rank, Part("files", {self.rank: self._attempt(work)})))
        while not isinstance(message := self._receive(), Verdict):
            if isinstance(message, Results):
                results = dict(sorted(message.by_rank.items()))
                errors = [each for each in results.values() if isinstance(each, _Failed)]
                value = errors[0] if errors else self._attempt(partial(conclude, results))
                self._outbox.append((self._membership.coordinator, Verdict(value)))
        return _unless_failed(message.value)

    def decide(self, work: Callable[[], Any]) -> Any:
        """The leader does `work`, and all get its result."""
        return self.stage(conclude=lambda _: work())

    def ask(self, rank: int, request: Any, arrays: Sequence[Array] = ()) -> None:
        """Returns once that rank has carried out the request."""
        if rank == self.rank:
            self.serve(rank, request, [tensors.raw(array) for array in arrays])
            return
        self._outbox.append((rank, Note("request", request), list(map(tensors.raw, arrays))))
        while rank not in self.lost:
            if (note := self._receive()).kind == "answer":
                _unless_failed(note.content)
                return

    def serve_waiting(self) -> None:
        """Between two blocks of long work."""
        self.has_moved = True
        while not self._inbox.empty():
            self._receive()

    def _receive(self) -> Any:
        self.is_waiting = True
        sender, message, buffers = self._inbox.get()
        self.is_waiting = False
        match message:
            case Note("dismissed"):
                raise Dismissed
            case Note("lost"):
                self.lost.add(sender)
            case Note("request", request):
                answer = self._attempt(lambda: self.serve(sender, request, buffers))
                self._outbox.append((sender, Note("answer", answer)))
        return message

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except CheckpointError as error:
            return _Failed(type(error) is not CheckpointError, str(error))
        except OSError as error:
            who = self._membership.describe(self.rank)
            where = f" ({error.filename})" if error.filename else ""
            return _Failed(False, f"{who} cannot {self.task}: {error.strerror or error}{where}.")


def _refuse(*_: object) -> None:
    raise Dismissed


class _Failed(NamedTuple):
    is_damage: bool
    text: str


def _unless_failed(result: Any) -> Any:
    if isinstance(result, _Failed):
        raise (DamagedError if result.is_damage else CheckpointError)(result.text)
    return result
