"""The tasks of a group's leader in the first round, which follows the tree and carries the vote.

Only this round is sent before a vote is decided, so only its data can belong to an exchange that
never runs. A header says which exchange, and which call, it is for.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from psvar._data import patches
from psvar._data.dtypes import Array
from psvar._data.network import Pending, Transport
from psvar._data.tasks import Run, Task
from psvar._data.workspace import HEADER_BYTES

TREE_TAG = 0
# The exchange, the call's signature, a total weight, the data's length, and that of its patch.
_HEADER = struct.Struct("=qqdqq")


class TreeLinks:
    """A receive stays posted when its vote is lost, and serves the next exchange."""

    def __init__(self, transport: Transport, rooms: dict[int, Array]) -> None:
        self.rooms: dict[int, Any] = rooms  # by sender
        self.receives: dict[int, Pending] = {}  # until their data is taken
        self.partials: list[Pending] = []  # those of a lost vote may still be on their way
        self._transport = transport

    def listen(self, sender: int) -> None:
        room = self.rooms[sender]
        self.receives[sender] = self._transport.receive_data(sender, TREE_TAG, room, False)

    def arrived(self) -> dict[int, int]:
        """The exchange that each sender's data is for."""
        done = [sender for sender, receive in self.receives.items() if receive.is_done()]
        return {sender: _HEADER.unpack_from(self.rooms[sender])[0] for sender in done}

    def stale(self, exchange: int) -> list[int]:
        return [sender for sender, number in self.arrived().items() if number < exchange]


@dataclass
class Listen(Task):
    """In every reduction. Or the data of lost votes would pile up, and slow MPI down."""

    links: TreeLinks

    def perform(self, run: Run) -> None:
        links = self.links
        for sender in [*links.stale(run.number), *sorted(links.rooms.keys() - links.receives)]:
            links.listen(sender)
        run.barrier.set_total_weight(run.barrier.group_weight(run.number))


@dataclass
class AwaitRoom(Task):
    """Until the partial sum may be written. Others may wait for this rank to drop stale data."""

    links: TreeLinks

    def is_ready(self, run: Run) -> bool:
        number = run.number
        return self._can_end(run) or run.barrier.is_vetoed(number) or bool(self.links.stale(number))

    def perform(self, run: Run) -> None:
        if self._can_end(run):
            self._end(run)
        elif stale := self.links.stale(run.number):
            self.links.listen(stale[0])
            run.position -= 1
        else:
            run.is_lost = True

    def _can_end(self, run: Run) -> bool:
        return all(send.is_done() for send in self.links.partials)

    def _end(self, run: Run) -> None:
        self.links.partials.clear()


@dataclass
class ReceiveFromTree(AwaitRoom):
    """Takes the senders' data, if all of it is for this call, and adds up their weights."""

    senders: Sequence[int]
    own_place: int  # of the weight so far, among theirs. With -1 they have counted it.

    def _can_end(self, run: Run) -> bool:
        arrived = self.links.arrived()
        return all(arrived.get(sender) == run.number for sender in self.senders)

    def _end(self, run: Run) -> None:
        weights, total = [], 0.0
        for sender in self.senders:
            del self.links.receives[sender]
            _, signature, weight, size, length = _HEADER.unpack_from(
                room := self.links.rooms[sender]
            )
            run.is_lost |= signature != run.signature
            weights.append(weight)
            if length:
                patches.expand(room[HEADER_BYTES:][:size], length)
        if self.own_place >= 0:
            weights.insert(self.own_place, run.barrier.total_weight(run.number))
        for weight in weights:  # `sum` rounds otherwise in some Pythons
            total += weight
        run.barrier.set_total_weight(total)


@dataclass
class SendOnTree(Task):
    """Sends the partial sum or the result, with the total weight that is known so far."""

    links: TreeLinks
    receivers: Sequence[int]
    room: Array  # for the header, and then the data
    size: int
    patch_room: Array  # the same, for a patch
    is_partial: bool

    def perform(self, run: Run) -> None:
        data, patch = self.room[HEADER_BYTES:][: self.size], self.patch_room[HEADER_BYTES:]
        length = patches.write(patch[: patches.LONGEST_IN_A_REDUCTION], data, None, None)
        sent: Any = (self.patch_room if length else self.room)[
            : HEADER_BYTES + (length or len(data))
        ]
        weight = run.barrier.total_weight(run.number)
        _HEADER.pack_into(sent, 0, run.number, run.signature, weight, self.size, length)
        sends = [run.transport.send_data(rank, TREE_TAG, sent, False) for rank in self.receivers]
        run.sends += sends
        self.links.partials += sends if self.is_partial else ()
