"""The tasks of a plan. Each says whether it can run now, and then runs without waiting.

This is the reference. `_native/` runs them in C, to the same effect.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from psvar._data.barrier import REDUCED, STAGED, Barrier, Contribution
from psvar._data.chunk_sums import ChunkSum, Inputs
from psvar._data.dtypes import Array
from psvar._data.network import Buffer, Pending, Transport
from psvar._data.pieces import Arrays

# A place in shared memory, and the part of one of the caller's arrays that it stands for.
Copy = tuple[Array, int, slice]

_SENDS_KEPT = 16  # before a task looks for those that have ended


@dataclass(slots=True, eq=False)
class Operands:
    """What this rank's worker brings. It has no arrays if its pushes are in its send buffer."""

    sources: Arrays
    destinations: Arrays
    device: Any = None  # its DeviceOperands, for which those two are room on the host
    are_lasting: bool = False  # whether they serve call after call, so that a plan may keep them


NO_OPERANDS = Operands({}, {}, are_lasting=True)


@dataclass(slots=True)
class Run:
    """The state of one run of a plan."""

    transport: Transport
    barrier: Barrier
    number: int
    signature: int
    operands: Operands
    weight: float = 1.0
    # For each push set. A vote leaves them to be read from the barrier.
    contributions: Sequence[Sequence[Contribution]] | None = None
    weights: Sequence[float] | None = None
    position: int = 0  # of the next task
    is_over: bool = False
    is_lost: bool = False  # the vote
    is_prelude: bool = False  # to another run of the same exchange
    deposits: dict[int, dict[int, Buffer]] = field(default_factory=dict)  # by worker and number
    lost_workers: int = 0  # with a bit for each rank whose rows count in no step any more
    sends: deque[Pending] = field(default_factory=deque)

    def inputs(self) -> Inputs:
        if self.contributions is None:
            self.contributions = [self.barrier.proposals(self.number, self.signature) or ()]
        weights = self.weights or [self.barrier.total_weight(self.number)]
        return Inputs(self.contributions, weights, self.operands.sources)


class Task:
    def is_ready(self, run: Run) -> bool:
        return True

    def perform(self, run: Run) -> None:
        pass


# In shared memory


@dataclass
class Stage(Task):
    """Copies chunks to this worker's ring, and posts that it has staged so many rounds."""

    copies: list[Copy]
    rounds: int
    proposes: bool
    streams: bool

    def perform(self, run: Run) -> None:
        sources = run.operands.sources
        for slot, number, part in self.copies:
            if number in sources:
                slot[...] = sources[number][part]
        if self.proposes:
            run.barrier.propose(run.number, run.signature, run.weight, self.streams)
        run.barrier.post(STAGED, run.number, self.rounds)


class CountVotes(Task):
    """Compares the proposals of the group's workers."""

    def is_ready(self, run: Run) -> bool:
        return run.barrier.have_staged(run.number, 1) or run.barrier.is_vetoed(run.number)

    def perform(self, run: Run) -> None:
        barrier = run.barrier
        parts = barrier.have_staged(run.number, 1) and barrier.proposals(run.number, run.signature)
        run.contributions, run.is_lost = [parts or ()], not parts


@dataclass
class AwaitVerdict(Task):
    """Until the group's leader has heard that the other groups agree."""

    leader: list[int]

    def is_ready(self, run: Run) -> bool:
        barrier = run.barrier
        return barrier.have_reached(self.leader, run.number, 1) or barrier.is_vetoed(run.number)

    def perform(self, run: Run) -> None:
        run.is_lost = not run.barrier.have_reached(self.leader, run.number, 1)


@dataclass
class Sum(Task):
    """Makes a chunk's partial sum or, where it is final, its result."""

    chunk_sum: ChunkSum
    round: int
    is_final: bool

    def is_ready(self, run: Run) -> bool:
        return run.barrier.have_staged(run.number, self.round + 1)

    def perform(self, run: Run) -> None:
        (self.chunk_sum.make_result if self.is_final else self.chunk_sum.make_partial)(run.inputs())


@dataclass
class Unpack(Task):
    chunk_sum: ChunkSum

    def perform(self, run: Run) -> None:
        self.chunk_sum.take_result()


@dataclass
class PostReduced(Task):
    rounds: int

    def perform(self, run: Run) -> None:
        run.barrier.post(REDUCED, run.number, self.rounds)


@dataclass
class CopyOut(Task):
    """Once the group has the results of so many rounds."""

    copies: list[Copy]
    rounds: int
    reducers: list[int]  # their cells of the barrier

    def is_ready(self, run: Run) -> bool:
        return run.barrier.have_reached(self.reducers, run.number, self.rounds)

    def perform(self, run: Run) -> None:
        destinations = run.operands.destinations
        for result, number, part in self.copies:
            if number in destinations:
                destinations[number][part] = result


# Between groups


@dataclass
class OnNetwork(Task):
    chunk_sum: ChunkSum
    round: int
    is_result: bool  # or else a partial sum

    @property
    def chunk_tag(self) -> int:
        return 2 + self.is_result + 2 * (self.round % 32)

    def tag(self, run: Run) -> int:
        """Names the exchange and the chunk, among all that can be under way between two ranks."""
        return self.chunk_tag + 64 * (run.number % 128)


class Receive(OnNetwork):
    """Posts the receives ahead of their data."""

    def perform(self, run: Run) -> None:
        chunk_sum, receive, tag = self.chunk_sum, run.transport.receive_data, self.tag(run)
        chunk_sum.awaited = [
            receive(r, tag, room, chunk_sum.fills) for r, room in chunk_sum.rooms()
        ]


class Send(OnNetwork):
    def perform(self, run: Run) -> None:
        while len(run.sends) > _SENDS_KEPT and run.sends[0].is_done():
            run.sends.popleft()
        send, tag, fills = run.transport.send_data, self.tag(run), self.chunk_sum.fills
        run.sends += [send(rank, tag, data, fills) for rank, data in self.chunk_sum.messages()]


class AwaitReceives(OnNetwork):
    def is_ready(self, run: Run) -> bool:
        is_staged = run.barrier.have_staged(run.number, self.round + 1)
        return _are_done(self.chunk_sum.awaited) and is_staged

    def perform(self, run: Run) -> None:
        self.chunk_sum.take_patches()


@dataclass
class AwaitSends(Task):
    """A large send moves only while its rank polls, and the next exchange reuses its memory."""

    compressed: bool = False  # whether it is there for those, which only Python sends

    def is_ready(self, run: Run) -> bool:
        return _are_done(run.sends)


def _are_done(pending: Any) -> bool:
    for each in pending:  # noqa: SIM110
        if not each.is_done():
            return False
    return True
