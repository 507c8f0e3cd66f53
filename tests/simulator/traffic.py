"""Counts what one step of sync mode sends, on more hosts than a machine could run.

Thousands of workers cannot each hold a large model here, so the models and psvar's thresholds
are SCALE times smaller than they stand for, and an array's bytes count SCALE times.
"""

import math
import pickle
from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psvar._node.context import POLL, Block, Context, Operation
from psvar._node.node import Node
from psvar._node.options import Options
from psvar._protocol.layout import Layout
from psvar._protocol.messages import Message
from psvar._protocol.placement import Sizes, Spec
from psvar._runtime.member import make_worker
from psvar._store.dtypes import Array
from psvar._transport.base import Delivery, Transport
from psvar._worker.replica import Replica, select
from psvar._worker.worker import NO_VARIABLES
from simulator.memory import Island, SimulatedMemory
from simulator.rank import Surroundings
from simulator.scenario import make_layout
from simulator.violation import Violation

SCALE = 256
# The first travels with the steps' reports. The second is enough to be cut over 2,048 servers.
MODEL_BYTES = {"small": 64 << 10, "large": 32 << 20}


class Traffic(NamedTuple):
    """One step. Each count is of what is sent plus what is received, where that is most."""

    rank_messages: int
    rank_bytes: int
    host_bytes: int  # to and from other hosts


class _Post:
    """All letters on their way, and the counts of those sent so far."""

    def __init__(self, layout: Layout) -> None:
        self.inboxes: list[deque[Delivery]] = [deque() for _ in range(layout.size)]
        self.due: deque[int] = deque()  # the ranks that have letters
        self._host_of = layout.host_of
        self.forget_counts()

    def forget_counts(self) -> None:
        self._rank_messages: Counter[int] = Counter()
        self._rank_bytes: Counter[int] = Counter()
        self._host_bytes: Counter[str] = Counter()

    def busiest(self) -> Traffic:
        counts = self._rank_messages, self._rank_bytes, self._host_bytes
        return Traffic(*(max(count.values()) for count in counts))

    def send(self, sender: int, receiver: int, message: Message, arrays: Sequence[Array]) -> None:
        buffers = [bytearray(array.tobytes()) for array in arrays]
        nbytes = len(pickle.dumps(tuple(message))) + SCALE * sum(map(len, buffers))
        for rank in (sender, receiver):
            self._rank_messages[rank] += 1
            self._rank_bytes[rank] += nbytes
            if self._host_of[sender] != self._host_of[receiver]:
                self._host_bytes[self._host_of[rank]] += nbytes
        if not self.inboxes[receiver]:
            self.due.append(receiver)
        self.inboxes[receiver].append((sender, message, buffers))


class _Rank(Transport):
    """A node and its worker, with the transport that they use."""

    def __init__(self, number: int, layout: Layout, island: Island, post: _Post) -> None:
        self._number = number
        self._post = post
        options = Options(sizes=Sizes(*(size // SCALE for size in Sizes())), fast=False)
        context = Context(number, layout, options, self, SimulatedMemory(island, number))
        self._node = Node(context, self, Surroundings())
        self.worker = make_worker(self._node)
        self._block: Block | None = None
        self.replica: Replica | None = None
        self.call: Operation[None] | None = None

    def send(self, rank: int, message: Message, arrays: Sequence[Array] = ()) -> None:
        self._post.send(self._number, rank, message, arrays)

    def receive(self) -> Delivery | None:
        inbox = self._post.inboxes[self._number]
        return inbox.popleft() if inbox else None

    def advance(self) -> None:
        while self._node.poll():
            pass
        while self.call and (self._block or POLL).ready():
            try:
                self._block = next(self.call)
            except StopIteration:
                self.call = self._block = None

    def declare(self, spec: Spec) -> Operation[None]:
        """The others declare a step after the root, which saves each a fetch from every server."""
        worker = self.worker
        if worker.id != spec.root:
            yield from worker.sync(NO_VARIABLES, 1, barrier=False)
        self.replica = yield from worker.declare(spec, np.zeros(spec.shape, spec.dtype))
        if worker.id == spec.root:
            yield from worker.sync(select(self.replica), 1, barrier=False)

    def step(self, total: int) -> Operation[None]:
        assert self.replica
        self.replica.value += self._number + 1
        yield from self.worker.sync(select(self.replica), 1, barrier=False)
        if (self.replica.value != total).any():
            raise Violation(f"rank {self._number} has a wrong sum")


class Job:
    """Delivers each letter in the order sent, and checks nothing but the sums."""

    def __init__(self, hosts: int, per_host: int, sharing: bool = True) -> None:
        layout = make_layout([per_host] * hosts, [sharing] * hosts, None)
        islands = {members: Island() for members in layout.island}
        self.post = _Post(layout)
        self.ranks = [
            _Rank(number, layout, islands[members], self.post)
            for number, members in enumerate(layout.island)
        ]

    def run(self, calls: Sequence[Operation[None] | None]) -> None:
        for rank, call in zip(self.ranks, calls, strict=True):
            rank.call = call
        self.post.due.extend(range(len(self.ranks)))
        while self.post.due:
            self.ranks[self.post.due.popleft()].advance()
        if any(rank.call for rank in self.ranks):
            raise Violation("the job hangs")

    def declare(self, spec: Spec) -> None:
        self.run([rank.declare(spec) for rank in self.ranks])

    def step(self) -> None:
        self.run([rank.step(total=sum(range(len(self.ranks) + 1))) for rank in self.ranks])


def count_traffic(hosts: int, per_host: int, sharing: bool = True) -> dict[str, Traffic]:
    """For each of MODEL_BYTES, a step in which every worker changes all of that model."""
    job, traffic = Job(hosts, per_host, sharing), {}
    for name, nbytes in MODEL_BYTES.items():
        job.declare(Spec(name, (nbytes // SCALE // 4,), "float32", 4, "sum"))
        job.post.forget_counts()
        job.step()
        traffic[name] = job.post.busiest()
    return traffic


def bytes_against_level(by_hosts: dict[int, dict[str, Traffic]]) -> float:
    """The large model's bytes at a host, over the least that any all-reduce moves.

    That least is level: all of the model but the host's own share, twice out and twice in.
    """
    return max(
        traffic["large"].host_bytes / (4 * MODEL_BYTES["large"] * (hosts - 1) / hosts)
        for hosts, traffic in by_hosts.items()
    )


def messages_against_logarithm(by_hosts: dict[int, dict[str, Traffic]]) -> float:
    """How the small model's messages grow from the fewest hosts on, over how the logarithm does."""
    fewest, *others = sorted(by_hosts)
    start = by_hosts[fewest]["small"].rank_messages
    return max(
        by_hosts[hosts]["small"].rank_messages / start / math.log(hosts, fewest) for hosts in others
    )
