"""Messages over MPI. Importing this module loads the MPI library."""

import pickle
from collections import deque
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI

from psvar._protocol.messages import MESSAGE_TYPES, Message
from psvar._store.dtypes import Array
from psvar._transport.base import Delivery, Transport

# Up to this size an array is copied into its message's frame. A larger one follows it, uncopied.
_INLINE_BYTES = 16 << 10
# Open MPI counts a message's bytes in 32 bits.
_LARGEST_PART = 1 << 30
# Over TCP, a message above 64 KiB waits for its receiver's answer, which on a busy link queues
# behind data. So a chunk for another host goes in parts that need none.
_EAGER_PART = 63 << 10
_LARGEST_CHUNK = 512 << 10
_TYPE_CODES = {kind: code for code, kind in enumerate(MESSAGE_TYPES)}
_FRAME_TAG, _PART_TAG = 0, 1
_ANY = MPI.ANY_SOURCE


def _parts(raw: Array, is_remote: bool) -> list[Array]:
    """The sender and the receiver cut a flat array of bytes alike."""
    step = _EAGER_PART if is_remote and len(raw) <= _LARGEST_CHUNK else _LARGEST_PART
    return [raw[start : start + step] for start in range(0, len(raw), step)]


def _keep_freed_buffers() -> None:
    """Once glibc has freed one large block, it keeps smaller ones for reuse.

    Before, it returns each chunk's buffer to the kernel, and page faults take a fifth of a step.
    """
    np.empty(4 << 20, np.uint8)


class _Inbox:
    """One sender's messages that have begun to arrive, the oldest first."""

    def __init__(self) -> None:
        self.opened: deque[tuple[Delivery, list[MPI.Request]]] = deque()  # with their parts
        self.frames: deque[tuple[MPI.Request, bytearray]] = deque()


class MpiTransport(Transport):
    """Every message gets a receive of its own, so a peer that stops halfway blocks no other.

    On a crowded host, each MPI call that finds nothing may give the core away. So none is made
    between a message's arrival and its delivery.
    """

    def __init__(self, comm: MPI.Intracomm, is_remote: Sequence[bool]) -> None:
        _keep_freed_buffers()
        self._comm = comm
        self._is_remote = is_remote
        self._status = MPI.Status()
        self._sends: list[MPI.Request] = []
        self._inboxes: dict[int, _Inbox] = {}  # none is empty, and the last served comes last
        self._sent_to = [0] * len(is_remote)
        self._received = 0
        self._closing: MPI.Request | None = None
        self._due = np.zeros(1, np.int64)

    def send(self, rank: int, message: Message, arrays: Sequence[Array] = ()) -> None:
        contents: list[bytes | int] = []  # for each array: its bytes, or how many follow
        parts = []
        for array in arrays:
            if array.nbytes <= _INLINE_BYTES:
                contents.append(array.tobytes())
            else:
                contents.append(array.nbytes)
                parts += _parts(array.view(np.uint8), self._is_remote[rank])
        frame = pickle.dumps((_TYPE_CODES[type(message)], tuple(message), contents), 5)
        self._sends.append(self._comm.Isend(frame, rank, _FRAME_TAG))
        for part in parts:
            self._sends.append(self._comm.Isend(part, rank, _PART_TAG))
        self._sent_to[rank] += 1
        self.messages_sent += 1
        if self._is_remote[rank]:
            self.network_bytes_sent += len(frame) + sum(map(len, parts))

    def receive(self) -> Delivery | None:
        if self._sends:
            self.is_sending()
        for rank in self._inboxes:
            if delivery := self._advance(rank):
                return delivery
        probe, status = self._comm.Improbe, self._status
        # A probe that reads a frame from the network leaves it for the next one to find.
        while match := probe(_ANY, _FRAME_TAG, status) or probe(_ANY, _FRAME_TAG, status):
            rank, frame = status.source, bytearray(status.count)
            request = match.Irecv(frame)
            if rank not in self._inboxes and request.Test():
                delivery, parts = self._open(rank, frame)
                if not parts:  # as for most messages
                    self._received += 1
                    return delivery
                self._inboxes[rank] = _Inbox()
                self._inboxes[rank].opened.append((delivery, parts))
            else:
                self._inboxes.setdefault(rank, _Inbox()).frames.append((request, frame))
            if delivery := self._advance(rank):
                return delivery
        return None

    def _advance(self, rank: int) -> Delivery | None:
        """Returns this sender's oldest message if it is whole."""
        inbox = self._inboxes[rank]
        while inbox.frames and inbox.frames[0][0].Test():
            inbox.opened.append(self._open(rank, inbox.frames.popleft()[1]))
        if not inbox.opened:
            return None
        delivery, parts = inbox.opened[0]
        while parts:
            if not parts[0].Test():
                return None
            del parts[0]
        inbox.opened.popleft()
        del self._inboxes[rank]
        if inbox.opened or inbox.frames:
            self._inboxes[rank] = inbox
        self._received += 1
        return delivery

    def _open(self, rank: int, frame: bytearray) -> tuple[Delivery, list[MPI.Request]]:
        """Begins to receive the arrays that follow this frame."""
        code, fields, buffers = pickle.loads(frame)
        receives, nbytes = [], len(frame)
        for place, content in enumerate(buffers):
            if type(content) is int:
                nbytes += content
                buffers[place] = np.empty(content, np.uint8)
                for part in _parts(buffers[place], self._is_remote[rank]):
                    receives.append(self._comm.Irecv(part, rank, _PART_TAG))
        if self._is_remote[rank]:
            self.network_bytes_received += nbytes
        return (rank, tuple.__new__(MESSAGE_TYPES[code], fields), buffers), receives

    def is_sending(self) -> bool:
        if self._sends and MPI.Request.Testsome(self._sends):
            self._sends = list(filter(None, self._sends))
        return bool(self._sends)

    def try_close(self) -> bool:
        """Receives all that was ever sent here: a later job may get this communicator's id."""
        if self._closing is None:
            sent_to = np.array(self._sent_to, np.int64)
            self._closing = self._comm.Ireduce_scatter_block(sent_to, self._due)
        while self.receive():
            pass
        if not self._closing.Test() or self._received < self._due[0] or self._sends:
            return False
        self._comm.Free()
        return True
