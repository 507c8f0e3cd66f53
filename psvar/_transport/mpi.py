"""Messages over MPI. Importing this module loads the MPI library."""

import pickle
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from psvar._protocol.messages import MESSAGE_TYPES, Message
from psvar._store.dtypes import Array
from psvar._transport.base import Buffer, Delivery, Transport

# Up to this size an array is copied into its message's frame. A larger one follows it, uncopied.
_INLINE_BYTES = 16 << 10
# Open MPI counts a message's bytes in 32 bits.
_LARGEST_PART = 1 << 30
# Over TCP, a message above 64 KiB waits for its receiver's answer, which on a busy link queues
# behind data. So a chunk for another host goes in parts that need none.
_EAGER_PART = 63 << 10
_LARGEST_CHUNK = 512 << 10
_TYPE_CODES = {kind: code for code, kind in enumerate(MESSAGE_TYPES)}


class _Inbox:
    """Puts one sender's frames and the arrays that follow them together again."""

    def __init__(self) -> None:
        self.receives: deque[tuple[MPI.Request, Buffer]] = deque()
        self._message: Any = None
        self._buffers: list[Buffer] = []
        self._missing: list[int] = []  # for each part that is to come, its array's place
        self._parts: list[Buffer] = []

    def add(self, buffer: Buffer) -> tuple[Message, list[Buffer]] | None:
        if self._missing:
            place = self._missing.pop(0)
            self._parts.append(buffer)
            if self._missing[:1] != [place]:
                self._buffers[place] = np.concatenate(self._parts) if self._parts[1:] else buffer
                self._parts = []
        else:
            code, fields, self._buffers, self._missing = pickle.loads(buffer)
            self._message = tuple.__new__(MESSAGE_TYPES[code], fields)
        if self._missing:
            return None
        whole = self._message, self._buffers
        self._message, self._buffers = None, []
        return whole


class MpiTransport(Transport):
    """Every message gets a receive of its own, so a peer that stops halfway blocks no other."""

    def __init__(self, comm: MPI.Intracomm, is_remote: Sequence[bool]) -> None:
        self._comm = comm
        self._is_remote = is_remote
        self._status = MPI.Status()
        self._sends: list[MPI.Request] = []
        self._inboxes = [_Inbox() for _ in is_remote]
        self._receiving: dict[int, _Inbox] = {}
        self._sent_to = [0] * len(is_remote)
        self._received = 0
        self._closing: MPI.Request | None = None
        self._due = np.zeros(1, np.int64)

    def send(self, rank: int, message: Message, arrays: Sequence[Array] = ()) -> None:
        inline = [array.tobytes() if array.nbytes <= _INLINE_BYTES else None for array in arrays]
        places, parts = [], []
        for place, array in enumerate(arrays):
            is_cut = self._is_remote[rank] and array.nbytes <= _LARGEST_CHUNK
            step = _EAGER_PART if is_cut else _LARGEST_PART
            for start in range(0, array.nbytes, step) if inline[place] is None else ():
                places.append(place)
                parts.append(array.view(np.uint8)[start : start + step])
        frame = pickle.dumps((_TYPE_CODES[type(message)], tuple(message), inline, places), 5)
        nbytes = len(frame)
        self._sends.append(self._comm.Isend(frame, rank))
        for part in parts:
            nbytes += len(part)
            self._sends.append(self._comm.Isend(part, rank))
        self._sent_to[rank] += 1 + len(parts)
        self.messages_sent += 1
        if self._is_remote[rank]:
            self.network_bytes_sent += nbytes

    def poll(self) -> Sequence[Delivery]:
        if self._sends and MPI.Request.Testsome(self._sends):
            self._sends = [request for request in self._sends if request]
        status = self._status
        while (match := self._comm.Improbe(status=status)) is not None:
            rank, nbytes = status.source, status.count
            buffer: Buffer = bytearray(nbytes) if nbytes < 4096 else np.empty(nbytes, np.uint8)
            inbox = self._receiving[rank] = self._inboxes[rank]
            inbox.receives.append((match.Irecv(buffer), buffer))
            if self._is_remote[rank]:
                self.network_bytes_received += nbytes
        return self._collect() if self._receiving else ()

    def _collect(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        for rank, inbox in list(self._receiving.items()):
            receives = inbox.receives
            while receives and receives[0][0].Test():
                self._received += 1
                if whole := inbox.add(receives.popleft()[1]):
                    deliveries.append((rank, *whole))
            if not receives:
                del self._receiving[rank]
        return deliveries

    def is_sending(self) -> bool:
        return bool(self._sends)

    def try_close(self) -> bool:
        """Receives all that was ever sent here: a later job may get this communicator's id."""
        if self._closing is None:
            sent_to = np.array(self._sent_to, np.int64)
            self._closing = self._comm.Ireduce_scatter_block(sent_to, self._due)
        self.poll()
        if not self._closing.Test() or self._received < self._due[0] or self._sends:
            return False
        self._comm.Free()
        return True
