"""The worst MPI that the standard allows: a send buffers nothing and ends with its receive."""

import copy
from collections import Counter, deque
from typing import Any, NamedTuple

from psvar._protocol.messages import Partial, Reply, Report, Request, RowReply, RowRequest, Values
from psvar._protocol.placement import WINDOW
from psvar._transport.base import Transport
from simulator.violation import Violation

_ANSWERS = {Reply: Request, RowReply: RowRequest, Values: Partial}


class Letter(NamedTuple):
    message: Any
    arrays: Any  # still the sender's, until they are received
    contents: tuple[bytes, ...]  # what the arrays held when they were sent

    def __str__(self):
        carried = f" with {sum(map(len, self.contents))} bytes" if self.contents else ""
        return f"{self.message!r}{carried}"


class Network:
    """Keeps order between each pair of ranks, and no other."""

    def __init__(self, size):
        self.links = {}  # by (sender, receiver); none is empty
        self.lent = [0] * size  # how many of each rank's letters on their way have arrays

    def post(self, sender, receiver, message, arrays):
        if getattr(message, "value", None) is not None:  # the only field that could change
            message = copy.deepcopy(message)
        letter = Letter(message, list(arrays), tuple([array.tobytes() for array in arrays]))
        link = self.links.setdefault((sender, receiver), deque())
        if type(message) is Report and any(type(other.message) is Report for other in link):
            raise Violation(f"rank {sender} has two reports on their way")
        link.append(letter)
        self.lent[sender] += bool(arrays)

    def take(self, sender, receiver):
        link = self.links[sender, receiver]
        letter = link.popleft()
        if not link:
            del self.links[sender, receiver]
        self.lent[sender] -= bool(letter.arrays)
        return sender, letter.message, [bytearray(a.tobytes()) for a in letter.arrays]

    def check_lent_arrays(self, rank):
        if not self.lent[rank]:
            return
        for (sender, receiver), link in self.links.items():
            for letter in link if sender == rank else ():
                for array, content in zip(letter.arrays, letter.contents, strict=True):
                    if array.tobytes() != content:
                        raise Violation(
                            f"an array changed while rank {sender} was sending it to rank "
                            f"{receiver}, in {letter}"
                        )


class SimulatedTransport(Transport):
    def __init__(self, network, rank):
        self.offered = None  # the sender whose oldest letter the next poll may receive
        self._network = network
        self._rank = rank
        self._unanswered = Counter()

    def send(self, rank, message, arrays=()):
        kind = type(message)
        if kind in _ANSWERS.values():
            self._unanswered[kind, rank] += 1
            if self._unanswered[kind, rank] > WINDOW:
                raise Violation(
                    f"rank {self._rank} has more than {WINDOW} unanswered parcels at rank {rank}"
                )
        self._network.post(self._rank, rank, message, arrays)

    def receive(self):
        if self.offered is None:
            return None
        delivery, self.offered = self._network.take(self.offered, self._rank), None
        sender, message, _ = delivery
        if question := _ANSWERS.get(type(message)):
            self._unanswered[question, sender] -= 1
        return delivery

    def is_sending(self):
        return any(sender == self._rank for sender, _ in self._network.links)
