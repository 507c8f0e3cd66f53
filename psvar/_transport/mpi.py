"""Messages and data over MPI. Importing this module loads the MPI library."""

import ctypes
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from psvar._data import messages as data_messages
from psvar._data.dtypes import Array
from psvar._data.network import Arriving, Delivery, Pending, Transport
from psvar._protocol import messages as control_messages
from psvar._transport import frames

# Open MPI counts a message's bytes in 32 bits.
_LARGEST_PART = 1 << 30
# Over TCP, a message above 64 KiB waits for its receiver's answer, which on a busy link queues
# behind data. So a chunk for another host goes in parts that need none.
_EAGER_PART = 63 << 10
_LARGEST_CHUNK = 512 << 10
# Each poll looks through all unfinished sends, so further ones to a slow rank wait their turn.
_MOST_SENDS_TO_A_RANK = 64
# These go first, so that a rank which works through a backlog is not taken for frozen.
_URGENT = control_messages.Probe, control_messages.Status

_MESSAGE_TYPES: list[Any] = [
    kind
    for module in (control_messages, data_messages)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
]
_TYPE_CODES = {kind: code for code, kind in enumerate(_MESSAGE_TYPES)}
_FRAME_TAG, _PART_TAG, _FIRST_DATA_TAG = 0, 1, 2
_COMPILED_CALLS = "Isend", "Irecv", "Test", "Get_count", "Cancel"
_ANY = MPI.ANY_SOURCE
_FRAMES, _DATA = 0, 1  # what is counted, so that closing can wait for all of it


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


class _Requests:
    """Data on its way, in parts."""

    def __init__(self, requests: list[MPI.Request], unfinished: set["_Requests"]) -> None:
        self.requests = requests
        self._unfinished = unfinished
        unfinished.add(self)  # which keeps the buffers, if the executor gives up

    def is_done(self) -> bool:
        requests = self.requests
        while requests:
            if not requests[0].Test():
                return False
            del requests[0]
        self._unfinished.discard(self)
        return True


class _Arriving(_Requests):
    """A receive in parts, which ends with the first that is not full.

    With `fills` all are posted at once, and else each when the last has come.
    """

    def __init__(
        self, transport: "MpiTransport", rank: int, tag: int, room: Array, fills: bool
    ) -> None:
        self._transport, self._rank, self._tag, self._room = transport, rank, tag, room
        self._step = 0 if fills else transport.open_step(rank)
        parts = transport._parts(room, rank) if fills else [room[: self._step]]
        self._full = len(parts[0])
        self.length = 0
        super().__init__([transport.post(rank, tag, part) for part in parts], transport.receives)

    def is_done(self) -> bool:
        requests, transport = self.requests, self._transport
        while requests:
            if not requests[0].Test(transport.status):
                return False
            del requests[0]
            if transport.status.Is_cancelled():
                transport._received[_DATA] -= 1
                continue
            transport.count_received(self._rank, nbytes := transport.status.count)
            self.length += nbytes
            for request in requests if nbytes < self._full else ():
                request.Cancel()
            if self._step and nbytes == self._step:
                part = self._room[self.length :][:nbytes]
                requests.append(transport.post(self._rank, self._tag, part))
        return super().is_done()


class MpiTransport(Transport):
    """Every message gets a receive of its own, so a peer that stops halfway blocks no other.

    On a crowded host, each MPI call that finds nothing may give the core away. So none is made
    between a message's arrival and its delivery.
    """

    # Up to this size an array is copied into its message's frame. A larger one follows, uncopied.
    _inline_bytes = 16 << 10

    def __init__(self, comm: MPI.Intracomm, is_remote: Sequence[bool]) -> None:
        _keep_freed_buffers()
        self.status = MPI.Status()
        self.receives: set[_Requests] = set()
        self.messages_sent = self.network_bytes_sent = self.network_bytes_received = 0
        self._comm = comm
        self._writer = frames.Writer()
        self._compiled: Any = None
        self._is_remote = is_remote
        self._sends: list[MPI.Request] = []
        self._receivers: list[int] = []  # of each send
        self._sending_to = [0] * len(is_remote)
        self._unsent: dict[int, deque[tuple[Any, int]]] = {}  # bytes and tags, by rank
        self._data_sends: set[_Requests] = set()
        self._inboxes: dict[int, _Inbox] = {}  # none is empty, and the last served comes last
        self._sent_to = [[0, 0] for _ in is_remote]
        self._received = [0, 0]  # a receive of data counts once it is posted
        self._closing: MPI.Request | None = None
        # mpi4py does not keep the buffers of a reduction alive.
        self._all_sent, self._due = np.zeros((len(is_remote), 2), np.int64), np.zeros(2, np.int64)

    # Messages

    def send(self, rank: int, message: Any, arrays: Sequence[Array] = ()) -> None:
        contents: list[bytes | int] = []  # for each array: its bytes, or how many follow
        parts = []
        for array in arrays:
            if array.nbytes <= self._inline_bytes:
                contents.append(array.tobytes())
            else:
                contents.append(array.nbytes)
                parts += self._parts(array.view(np.uint8), rank)
        frame = self._writer.dumps((_TYPE_CODES[type(message)], tuple(message), contents))
        self._send(rank, frame, _FRAME_TAG, is_urgent=type(message) in _URGENT)
        for part in parts:
            self._send(rank, part, _PART_TAG)
        self._sent_to[rank][_FRAMES] += 1
        self.messages_sent += 1
        if self._is_remote[rank]:
            self.network_bytes_sent += len(frame) + sum(map(len, parts))

    def receive(self) -> Delivery | None:
        if self._sends:
            self.is_sending()
        for rank in self._inboxes:
            if delivery := self._advance(rank):
                return delivery
        probe, status = self._comm.Improbe, self.status
        # A probe that reads a frame from the network leaves it for the next one to find.
        while match := probe(_ANY, _FRAME_TAG, status) or probe(_ANY, _FRAME_TAG, status):
            rank, frame = status.source, bytearray(status.count)
            request = match.Irecv(frame)
            if rank not in self._inboxes and request.Test():
                delivery, parts = self._open(rank, frame)
                if not parts:  # as for most messages
                    self._received[_FRAMES] += 1
                    return delivery
                self._inboxes[rank] = _Inbox()
                self._inboxes[rank].opened.append((delivery, parts))
            else:
                self._inboxes.setdefault(rank, _Inbox()).frames.append((request, frame))
            if delivery := self._advance(rank):
                return delivery
        return None

    def is_sending(self) -> bool:
        if self._sends and (ended := self._ended_sends()):
            freed, is_left = [self._receivers[place] for place in ended], [True] * len(self._sends)
            for place in ended:
                is_left[place] = False
            self._receivers = list(itertools.compress(self._receivers, is_left))
            self._sends = list(itertools.compress(self._sends, is_left))
            for rank in freed:
                self._sending_to[rank] -= 1
                if waiting := self._unsent.get(rank):
                    self._send(rank, *waiting.popleft(), is_urgent=True)
                    self.backlog_sent += 1
        return bool(self._sends)

    def is_sending_to(self, ranks: Iterable[int]) -> bool:
        return any(map(self._sending_to.__getitem__, ranks))

    def _ended_sends(self) -> list[int]:
        return MPI.Request.Testsome(self._sends) or []

    def _parts(self, raw: Array, rank: int) -> list[Array]:
        """The sender and the receiver cut a flat array of bytes alike."""
        is_eager = self._is_remote[rank] and len(raw) <= _LARGEST_CHUNK
        if len(raw) <= (step := _EAGER_PART if is_eager else _LARGEST_PART):
            return [raw]
        return [raw[start : start + step] for start in range(0, len(raw), step)]

    def _send(self, rank: int, data: Any, tag: int, is_urgent: bool = False) -> None:
        is_full = self._sending_to[rank] >= _MOST_SENDS_TO_A_RANK or self._unsent.get(rank)
        if is_full and not is_urgent:
            self._unsent.setdefault(rank, deque()).append((data, tag))
            return
        self._sends.append(self._comm.Isend(data, rank, tag))
        self._receivers.append(rank)
        self._sending_to[rank] += 1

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
        self._received[_FRAMES] += 1
        return delivery

    def _open(self, rank: int, frame: bytearray) -> tuple[Delivery, list[MPI.Request]]:
        """Begins to receive the arrays that follow this frame."""
        code, fields, buffers = frames.loads(frame)
        receives, nbytes = [], len(frame)
        for place, content in enumerate(buffers):
            if type(content) is int:
                nbytes += content
                buffers[place] = np.empty(content, np.uint8)
                for part in self._parts(buffers[place], rank):
                    receives.append(self._comm.Irecv(part, rank, _PART_TAG))
        self.count_received(rank, nbytes)
        return (rank, tuple.__new__(_MESSAGE_TYPES[code], fields), buffers), receives

    # Data

    def send_data(self, rank: int, tag: int, data: Array, fills: bool) -> Pending:
        if fills:
            parts = self._parts(data, rank)
        elif len(data) < (step := self.open_step(rank)):
            parts = [data]
        else:  # the last part is not full, though it may be empty
            parts = [data[start : start + step] for start in range(0, len(data) + 1, step)]
        self._sent_to[rank][_DATA] += len(parts)
        self.messages_sent += 1
        if self._is_remote[rank]:
            self.network_bytes_sent += len(data)
        send, tag = self._comm.Isend, tag + _FIRST_DATA_TAG
        return _Requests([send(part, rank, tag) for part in parts], self._data_sends)

    def receive_data(self, rank: int, tag: int, room: Array, fills: bool) -> Arriving:
        return _Arriving(self, rank, tag, room, fills)

    def compiled(self, core: Any) -> Any:
        library = ctypes.CDLL(MPI.__file__)
        functions = [getattr(library, f"MPI_{name}", None) for name in _COMPILED_CALLS]
        if all(functions):
            addresses = (ctypes.cast(each, ctypes.c_void_p).value for each in functions)  # type: ignore[arg-type]
            handles = self._comm.handle, MPI.BYTE.handle, MPI._sizeof(MPI.Comm) > 4
            limits = _EAGER_PART, _LARGEST_CHUNK
            self._compiled = core.Network(*addresses, *handles, self._is_remote, *limits)
        return self._compiled

    def counters(self) -> tuple[int, int, int]:
        messages, sent, received = self._compiled.counters() if self._compiled else (0, 0, 0)
        return (
            messages + self.messages_sent,
            sent + self.network_bytes_sent,
            received + self.network_bytes_received,
        )

    def open_step(self, rank: int) -> int:
        return _EAGER_PART if self._is_remote[rank] else _LARGEST_PART

    def post(self, rank: int, tag: int, room: Array) -> MPI.Request:
        self._received[_DATA] += 1
        return self._comm.Irecv(room, rank, tag + _FIRST_DATA_TAG)

    def count_received(self, rank: int, nbytes: int) -> None:
        if self._is_remote[rank]:
            self.network_bytes_received += nbytes

    # The end

    def try_close(self) -> bool:
        """Receives all that was ever sent here: a later job may get this communicator's id."""
        if self._closing is None:
            self._take_over_compiled()
            self._all_sent[:] = self._sent_to
            self._closing = self._comm.Ireduce_scatter_block(self._all_sent, self._due)
            for request in (request for each in self.receives for request in each.requests):
                request.Cancel()
        while self.receive():
            pass
        has_ended = self._end_receives()
        if not self._closing.Test() or self._received[_FRAMES] < self._due[_FRAMES]:
            return False
        while match := self._comm.Improbe(status=self.status):  # data that nobody waits for
            self._received[_DATA] += 1
            _Requests([match.Irecv(bytearray(self.status.count))], self.receives)
            has_ended = False
        is_sent = all(send.is_done() for send in list(self._data_sends)) and not self._sends
        if not (has_ended and is_sent and self._received[_DATA] == self._due[_DATA]):
            return False
        self._comm.Free()
        return True

    def _take_over_compiled(self) -> None:
        sent_to, posted, left = self._compiled.hand_over() if self._compiled else ([], 0, [])
        for rank, count in enumerate(sent_to):
            self._sent_to[rank][_DATA] += count
        self._received[_DATA] += posted
        for handle, is_send in left:
            request = MPI.Request.fromhandle(handle)
            _Requests([request], self._data_sends if is_send else self.receives)

    def _end_receives(self) -> bool:
        for each in list(self.receives):
            while each.requests and each.requests[0].Test(self.status):
                self._received[_DATA] -= self.status.Is_cancelled()
                del each.requests[0]
            if not each.requests:
                self.receives.remove(each)
        return not self.receives
