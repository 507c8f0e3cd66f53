"""The worst MPI that the standard allows: a send buffers nothing and ends with its receive."""

import copy
from collections import Counter, deque
from typing import Any, NamedTuple

import numpy as np

from psvar._data.messages import Reply, Request, RowReply, RowRequest, Sending
from psvar._data.network import DATA_TAGS, Transport
from psvar._protocol.chunks import WINDOW
from simulator.violation import Violation

# Messages keep their order between two ranks, and so does data, but either may overtake the other.
MESSAGES, DATA, DEATHS = LANES = "messages", "data", "deaths"
_ANSWERS = {Reply: Request, RowReply: RowRequest}


class Data(NamedTuple):
    tag: int


class Received(NamedTuple):
    """Ends the oldest send with this tag."""

    tag: int


class Letter(NamedTuple):
    message: Any
    arrays: Any  # the sender's sends of them, which end as the letter is received
    contents: tuple[bytes, ...]  # what the arrays held when they were sent

    def __str__(self):
        carried = f" with {sum(map(len, self.contents))} bytes" if self.contents else ""
        return f"{self.message!r}{carried}"


class Network:
    def __init__(self):
        self.links = {}  # by (sender, receiver, lane); none is empty

    def post(self, sender, receiver, message, arrays, lane=MESSAGES):
        if getattr(message, "value", None) is not None:  # the only field that could change
            message = copy.deepcopy(message)
        letter = Letter(message, arrays, tuple([each.content for each in arrays]))
        self.links.setdefault((sender, receiver, lane), deque()).append(letter)

    def post_data(self, sender, receiver, message, *contents):
        self.links.setdefault((sender, receiver, DATA), deque()).append(
            Letter(message, (), contents)
        )

    def take(self, sender, receiver, lane):
        link = self.links[sender, receiver, lane]
        letter = link.popleft()
        if not link:
            del self.links[sender, receiver, lane]
        for each in letter.arrays:
            each.end()
        return letter


class _Pending:
    """A send or receive. MPI has its array until it ends."""

    def __init__(self, array, fills=False):
        self.array, self.fills = array, fills

    def is_done(self):
        return self.array is None

    def end(self):
        self.array = self.content = None


class Lent(list):
    """A rank's sends, each with its receiver and what it is part of. Only the checks read it."""


class SimulatedTransport(Transport):
    def __init__(self, network, rank):
        self.offered = None  # the sender and lane whose oldest message the next poll may receive
        self.lent = Lent()
        self._network = network
        self._rank = rank
        self._unanswered = Counter()
        self._versions_sent = set()
        # Each by (rank, tag), and none is empty.
        self._sends, self._receives, self._unexpected = {}, {}, {}

    def send(self, rank, message, arrays=()):
        if type(message) in _ANSWERS.values():
            self._count_question(type(message).__name__, rank)
        if type(message) is Sending:  # which goes to one rank of each host
            if (rank, message) in self._versions_sent:
                raise Violation(f"{message} crosses the network to rank {rank} twice")
            self._versions_sent.add((rank, message))
        self._network.post(
            self._rank, rank, message, [self._lend(a, rank, message) for a in arrays]
        )

    def receive(self):
        if self.offered is None:
            return None
        (sender, lane), self.offered = self.offered, None
        letter = self._network.take(sender, self._rank, lane)
        if question := _ANSWERS.get(type(letter.message)):
            self._count_answer(question.__name__, sender)
        return sender, letter.message, list(map(bytearray, letter.contents))

    def send_data(self, rank, tag, data, fills):
        if tag and not tag % 2:  # a partial sum outside the tree
            self._count_question("partial", rank)
        self._sends.setdefault((rank, tag), deque()).append(
            pending := self._lend(data, rank, Data(tag))
        )
        self._network.post_data(self._rank, rank, Data(tag), pending.content)
        return pending

    def receive_data(self, rank, tag, room, fills):
        room.fill(0x7B)  # MPI may write to it from now on
        self._receives.setdefault((rank, tag), deque()).append(pending := _Pending(room, fills))
        self._match(rank, tag)
        return pending

    def deliver_data(self, sender):
        letter = self._network.take(sender, self._rank, DATA)
        key = sender, letter.message.tag
        if type(letter.message) is Received:
            _pop(self._sends, key).end()
        else:
            self._unexpected.setdefault(key, deque()).extend(letter.contents)
            self._match(*key)

    def is_sending(self):
        return any(link[::2] == (self._rank, MESSAGES) for link in self._network.links)

    def check_lent_arrays(self):
        self.lent[:] = [each for each in self.lent if each[0].array is not None]
        for send, rank, what in self.lent:
            if send.array.tobytes() != send.content:
                raise Violation(
                    f"an array changed while rank {self._rank} was sending it to rank {rank}, "
                    f"in {what!r}"
                )

    def _lend(self, array, rank, what):
        send = _Pending(array)
        send.content = array.tobytes()
        self.lent.append((send, rank, what))
        return send

    def _match(self, sender, tag):
        if (key := (sender, tag)) not in self._receives or key not in self._unexpected:
            return
        receive, content = _pop(self._receives, key), _pop(self._unexpected, key)
        if len(content) > len(receive.array) or (
            receive.fills and len(receive.array) // 2 + 1 < len(content) < len(receive.array)
        ):
            raise Violation(f"rank {self._rank} got {len(content)} bytes for {len(receive.array)}")
        receive.array[: len(content)] = np.frombuffer(content, np.uint8)
        receive.length = len(content)
        receive.end()
        self._network.post_data(self._rank, sender, Received(tag))
        if tag % 2 and tag < DATA_TAGS - 1:
            self._count_answer("partial", sender)

    def _count_answer(self, kind, rank):
        self._unanswered[kind, rank] -= 1
        if self._unanswered[kind, rank] <= 0:  # or equal states would differ
            del self._unanswered[kind, rank]

    def _count_question(self, kind, rank):
        self._unanswered[kind, rank] += 1
        if self._unanswered[kind, rank] > WINDOW:
            raise Violation(
                f"rank {self._rank} has more than {WINDOW} unanswered chunks at rank {rank}"
            )


def _pop(queues, key):
    item = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return item
