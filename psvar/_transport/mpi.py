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
_KEPT_BYTES = 4 << 20
_TYPE_CODES = {kind: code for code, kind in enumerate(MESSAGE_TYPES)}
_FRAME_TAG, _PART_TAG = 0, 1
_ANY = MPI.ANY_SOURCE


def _parts(array: Array, is_remote: bool) -> list[Array]:
    """The sender and the receiver cut an array's bytes alike."""
    step = _EAGER_PART if is_remote and array.nbytes <= _LARGEST_CHUNK else _LARGEST_PART
    return [array[start : start + step] for start in range(0, array.nbytes, step)]


def _are_complete(requests: list[MPI.Request]) -> bool:
    while requests and requests[0].Test():
        del requests[0]
    return not requests


class MpiTransport(Transport):
    """Every message gets a receive of its own, so a peer that stops halfway blocks no other.

    On a crowded host, each MPI call that finds nothing may give the core away. So none is made
    between a message's arrival and its delivery.
    """

    def __init__(self, comm: MPI.Intracomm, is_remote: Sequence[bool]) -> None:
        # Freeing one large block makes glibc keep smaller ones for reuse. Otherwise it returns each
        # chunk's buffer to the kernel, and the page faults take a fifth of a step.
        np.empty(_KEPT_BYTES, np.uint8)
        self._comm = comm
        self._is_remote = is_remote
        self._status = MPI.Status()
        self._sends: list[MPI.Request] = []
        # By sender: the message whose arrays are arriving, and the frames that are not open yet.
        self._opened: dict[int, tuple[Delivery, list[MPI.Request]]] = {}
        self._queued: dict[int, deque[tuple[MPI.Request, bytearray]]] = {}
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
        for rank, (opened, parts) in self._opened.items():
            if _are_complete(parts):
                del self._opened[rank]
                self._received += 1
                return opened
        for rank, frames in self._queued.items():
            if rank not in self._opened and frames[0][0].Test():
                frame = frames.popleft()[1]
                if not frames:
                    del self._queued[rank]
                if delivery := self._open(rank, frame):
                    return delivery
                break
        probe, status = self._comm.Improbe, self._status
        # A probe that reads a frame from the network leaves it for the next one to find.
        while match := probe(_ANY, _FRAME_TAG, status) or probe(_ANY, _FRAME_TAG, status):
            rank, frame = status.source, bytearray(status.count)
            request = match.Irecv(frame)
            if rank in self._opened or rank in self._queued or not request.Test():
                self._queued.setdefault(rank, deque()).append((request, frame))
            elif delivery := self._open(rank, frame):
                return delivery
        return None

    def _open(self, rank: int, frame: bytearray) -> Delivery | None:
        """Returns the message, unless arrays that follow its frame are still to come."""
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
        delivery = rank, tuple.__new__(MESSAGE_TYPES[code], fields), buffers
        if receives and not _are_complete(receives):
            self._opened[rank] = delivery, receives
            return None
        self._received += 1
        return delivery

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
