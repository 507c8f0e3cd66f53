"""Counts what one step of sync mode sends, on more hosts than a machine could run.

Thousands of workers cannot each hold a large model here, so the models and psvar's thresholds
are SCALE times smaller than they stand for, and an array's bytes count SCALE times.
"""

import math
import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.network import Delivery, Transport
from psvar._data.store import Store
from psvar._data.workspace import HEADER_BYTES
from psvar._engine.interfaces import Checkpoints
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._engine.rank import Rank
from psvar._protocol.calls import POLL, Block, Operation
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options, Sizes
from psvar._protocol.specs import Spec
from psvar._runtime.session import make_worker
from simulator.memory import Group, SimulatedMemory
from simulator.rank import Surroundings
from simulator.scenario import make_membership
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

    def __init__(self, membership: Membership) -> None:
        self.inboxes: list[deque[Delivery]] = [deque() for _ in range(membership.size)]
        self.data = defaultdict(deque)  # by sender, receiver and tag
        self.due: dict[int, None] = {}  # the ranks that may have something to do
        self.in_flight: list[tuple[tuple[int, int, int], Array]] = []  # until all ranks wait
        self._host_of = membership.host_of
        self.forget_counts()

    def forget_counts(self) -> None:
        self._rank_messages: Counter[int] = Counter()
        self._rank_bytes: Counter[int] = Counter()
        self._host_bytes: Counter[str] = Counter()
        self.delays = 0

    def deliver_data(self) -> bool:
        arriving, self.in_flight = self.in_flight, []
        for key, data in arriving:
            self.data[key].append(data)
            self.due[key[1]] = None
        self.delays += bool(arriving)
        return bool(arriving)

    def busiest(self) -> Traffic:
        counts = self._rank_messages, self._rank_bytes, self._host_bytes
        return Traffic(*(max(count.values()) for count in counts))

    def send(self, sender: int, receiver: int, message: object, arrays: Sequence[Array]) -> None:
        buffers = [bytearray(array.tobytes()) for array in arrays]
        self.count(
            sender, receiver, len(pickle.dumps(tuple(message))) + SCALE * sum(map(len, buffers))
        )
        self.inboxes[receiver].append((sender, message, buffers))

    def count(self, sender: int, receiver: int, nbytes: int) -> None:
        for rank in (sender, receiver):
            self._rank_messages[rank] += 1
            self._rank_bytes[rank] += nbytes
            if self._host_of[sender] != self._host_of[receiver]:
                self._host_bytes[self._host_of[rank]] += nbytes
        self.due[receiver] = None


class _Receive:
    def __init__(self, post: _Post, key: tuple[int, int, int], room: Array | None) -> None:
        self._post, self._key, self._room = post, key, room

    def is_done(self) -> bool:
        if self._room is not None and self._post.data[self._key]:
            data = self._post.data[self._key].popleft()
            self._room[: len(data)], self._room, self.length = data, None, len(data)
        return self._room is None


class _Memory(SimulatedMemory):
    def cells(self, offset, count):
        super().cells(offset, count)
        return self._group.cells, self._group.cells


class _Rank(Transport):
    """A rank and its worker, with the transport that they use."""

    def __init__(self, number: int, membership: Membership, group: Group, post: _Post) -> None:
        self._number = number
        self._post = post
        options = Options(sizes=Sizes(*(size // SCALE for size in Sizes())), fast=False)
        store = Store(number, membership, options, _Memory(group, number))
        self.rank = Rank(store, self, Surroundings(), Checkpoints(), store.allocator.memory)
        self.worker = make_worker(self.rank)
        self._block: Block | None = None
        self.copy: LocalCopy | None = None
        self.call: Operation[None] | None = None

    def send(self, rank: int, message: object, arrays: Sequence[Array] = ()) -> None:
        self._post.send(self._number, rank, message, arrays)

    def receive(self) -> Delivery | None:
        inbox = self._post.inboxes[self._number]
        return inbox.popleft() if inbox else None

    def send_data(self, rank: int, tag: int, data: Array, fills: bool) -> _Receive:
        header = 0 if tag else HEADER_BYTES
        self._post.count(self._number, rank, header + SCALE * (len(data) - header))
        self._post.in_flight.append(((self._number, rank, tag), data.copy()))
        return _Receive(self._post, (0, 0, 0), None)

    def receive_data(self, rank: int, tag: int, room: Array, fills: bool) -> _Receive:
        return _Receive(self._post, (rank, self._number, tag), room)

    def advance(self) -> bool:
        has_moved = False
        while self.rank.poll() or self._resume():
            has_moved = True
        return has_moved

    def _resume(self) -> bool:
        if is_due := self.call is not None and (self._block or POLL).ready():
            try:
                self._block = next(self.call)
            except StopIteration:
                self.call = self._block = None
        return is_due

    def declare(self, spec: Spec) -> Operation[None]:
        """The others declare a step after the root, which saves each a fetch from every server."""
        worker = self.worker
        if worker.id != spec.root:
            yield from worker.sync(NO_VARIABLES, 1, barrier=False)
        self.copy = yield from worker.declare(spec, np.zeros(spec.shape, spec.dtype))
        if worker.id == spec.root:
            yield from worker.sync(Selection([self.copy]), 1, barrier=False)

    def step(self, total: int) -> Operation[None]:
        assert self.copy
        self.copy.value += self._number + 1
        yield from self.worker.sync(Selection([self.copy]), 1, barrier=False)
        if (self.copy.value != total).any():
            raise Violation(f"rank {self._number} has a wrong sum")


class Job:
    """Delivers each letter in the order sent, and checks nothing but the sums."""

    def __init__(self, hosts: int, per_host: int, sharing: bool = True) -> None:
        membership = make_membership([per_host] * hosts, [sharing] * hosts, None)
        groups = {members: Group() for members in membership.group_of}
        self.post = _Post(membership)
        self.ranks = [
            _Rank(number, membership, groups[members], self.post)
            for number, members in enumerate(membership.group_of)
        ]

    def run(self, calls: Sequence[Operation[None] | None]) -> None:
        for rank, call in zip(self.ranks, calls, strict=True):
            rank.call = call and rank.rank.call(call)
        due = self.post.due
        due.update(dict.fromkeys(range(len(self.ranks))))
        while due or self.post.deliver_data():
            del due[number := next(iter(due))]
            if self.ranks[number].advance():  # its neighbours may be waiting for its stores
                due.update(dict.fromkeys(self.ranks[number].rank.store.group))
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


def count_delays(hosts: int) -> int:
    """Of a step of a small model."""
    job = Job(hosts, per_host=1)
    job.declare(Spec("small", (16,), "float32", 4, "sum"))
    job.post.forget_counts()
    job.step()
    return job.post.delays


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
