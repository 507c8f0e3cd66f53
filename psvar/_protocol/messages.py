"""The control messages between ranks. `machine.py` has the table of their handlers.

Messages from one rank to another arrive in the order sent. "Up" and "down" follow the tree.
"""

import functools
import operator
from typing import Any, NamedTuple

from psvar._protocol.calls import ArraySpec, Call, Kind, Leaf, Path, Wait
from psvar._protocol.events import Proposal
from psvar._protocol.specs import Spec

# Variables that the same workers pushed in a step, and those workers' total weight. In any other
# exchange, -1 stands for all its arrays.
PushSet = tuple[int, float]
# One worker's share in a push set: its rank, the variables that it pushed, its weight, and whether
# it streams them from the user's arrays or has them in its send buffer.
Share = tuple[int, int, float, bool]


# Declarations


class Declare(NamedTuple):
    """Root to coordinator."""

    spec: Spec


class Declared(NamedTuple):
    """Down: the next variable of the directory."""

    spec: Spec


class Filled(NamedTuple):
    """To the coordinator: the root has sent the starting value, or a server has made its rows."""

    number: int


class Ready(NamedTuple):
    """Down: the variable may be read."""

    number: int


class Unfilled(NamedTuple):
    """Down: the root was lost before it had sent the starting value."""

    number: int


class SetRate(NamedTuple):
    """Down: a new learning rate."""

    mask: int
    rate: float


# Exchanges


class Veto(NamedTuple):
    """Between the leaders of groups: the vote on this exchange has failed."""

    exchange: int


class Expect(NamedTuple):
    """Worker to the dedicated server that leads its group: this call may be proposed again."""

    call: Proposal


class Offer(NamedTuple):
    """Up: the next call of this kind, of all workers below that are not absent."""

    kind: Kind
    call: Call = Call("step")
    present: int = 0  # those workers, with a bit for each rank
    push_sets: tuple[PushSet, ...] = ()
    arrays: tuple[ArraySpec, ...] = ()
    value: Any = None
    clock: int = 0  # the highest
    path: Path = Path.HOST
    streams: bool = True  # of the first of those workers, as are the next two
    speaker: int = 0  # its rank and its line, for an error
    site: str = ""
    after: int = 0  # the last decided exchange, which all ranks below have run


class Decision(NamedTuple):
    """Down: run this exchange. A step of no worker sends what compression has held back."""

    exchange: int
    offer: Offer
    shares: tuple[Share, ...] = ()  # of the receiver's group, if its leader sends this

    @property
    def moves_arrays(self) -> bool:
        return bool(self.offer.push_sets and not self.offer.call.refusal)

    @property
    def is_reduction(self) -> bool:
        return self.offer.kind is not Kind.BARRIER or self.moves_arrays


class Clock(NamedTuple):
    """Up, in stale mode: the lowest clock below, after so many barriers."""

    barriers: int
    clock: int


class MinClock(NamedTuple):
    """Down: that of the job."""

    lowest: Clock


# The end of the job


class ObserverLeft(NamedTuple):
    """To the coordinator."""


class WorkersLeft(NamedTuple):
    """Coordinator to the observers."""


class Shutdown(NamedTuple):
    """Down, once all have left. A rank that has frozen since can still be found and named."""


class ShutdownAck(NamedTuple):
    """Up: all ranks below have heard of the shutdown."""


class Finish(NamedTuple):
    """Down: the job is over."""


# Cuts


class Cut(NamedTuple):
    """Down: stop between two exchanges."""

    task: Any


class Part(NamedTuple):
    """Up: what each rank below has to say in this phase of a cut."""

    phase: str
    results: dict[int, Any]


class Results(NamedTuple):
    """Coordinator to the rank that has the folder: those of a stage of the work on files."""

    by_rank: dict[int, Any]


class Verdict(NamedTuple):
    """From there to the coordinator, and down."""

    value: Any


class WantSnapshot(NamedTuple):
    """Observer to coordinator, in sync mode."""

    mask: int


class Snapshot(NamedTuple):
    """The task of a `Cut`: copy these variables, each mask for its observer."""

    masks: tuple[tuple[int, int], ...]


class Position(NamedTuple):
    """Where a worker is at a cut."""

    worker: int
    clock: int
    is_inactive: bool  # in a barrier, or gone
    declared: int  # the variables that it knows to have their starting values


class BeginCheckpoint(NamedTuple):
    """Down: all stand at the cut, so work on the files."""

    positions: tuple[Position, ...]
    stop: bool

    @property
    def clock(self) -> int:
        """That of the slowest worker that is running, or the one that a barrier would set."""
        running = [each.clock for each in self.positions if not each.is_inactive]
        return min(running) if running else max(each.clock for each in self.positions)

    @property
    def declared(self) -> int:
        return functools.reduce(operator.or_, (each.declared for each in self.positions))


class Resume(NamedTuple):
    """Down: the job goes on, or ends with the status of a preemption."""

    ends_job: bool


# Resumable loops


class RequestStop(NamedTuple):
    """Up: a save is due that not all workers know of."""


class Ask(NamedTuple):
    """Down: stop at each gap between two passes, until the next save."""


class Reached(NamedTuple):
    """Up: the answer. This worker has gone by all gaps before the one after so many passes."""

    rank: int
    position: int


class Stop(NamedTuple):
    """Up: this worker waits after so many passes."""

    rank: int
    position: int
    is_finished: bool
    is_new: bool  # whether no checkpoint has that position yet
    wait: Wait


class GoOn(NamedTuple):
    """Coordinator to a worker that has stopped: no save can be made before this position."""

    position: int
    is_over: bool  # whether the loop saves no more
    losses: int  # how many ranks were lost by then


class Quit(NamedTuple):
    """Up: a worker has broken out of its loop, after so many whole passes."""

    rank: int
    position: int


class EndLoop(NamedTuple):
    """Down: the last worker in the loop has broken out, so it saves no more."""


class BeginLoop(NamedTuple):
    """The task of a `Cut`."""

    request: Any


class LoopSave(NamedTuple):
    """The task of a `Cut`. It has an item for each worker."""

    positions: tuple[int, ...]
    are_finished: tuple[bool, ...]  # or have broken out

    @property
    def running(self) -> list[int]:
        """The positions of the others."""
        return [position for position, is_over in zip(*self, strict=True) if not is_over]

    @property
    def step(self) -> int:
        return min(self.running, default=max(self.positions))


# Published versions


class Claim(NamedTuple):
    """To the coordinator, before a rank's first version of a name."""

    name: str
    nbytes: int
    leaves: tuple[Leaf, ...] = ()
    structure: bytes = b""  # of the tree, as only the interface understands it
    site: str = ""


class Topic(NamedTuple):
    """Coordinator to all: the first claim of this name."""

    name: str
    publisher: int
    nbytes: int
    leaves: tuple[Leaf, ...]
    structure: bytes
    site: str


class Lookup(NamedTuple):
    """To the coordinator, from a reader that does not know a name."""


class LookedUp(NamedTuple):
    """The answer, which only says that no topic is on its way."""


class AskNewest(NamedTuple):
    """Reader to publisher."""

    name: str
    after: int


class Newest(NamedTuple):
    """Publisher to reader: the answer, or later the news of one more version."""

    name: str
    version: int
    is_answer: bool = False


class Closed(NamedTuple):
    """Publisher to all, as it leaves. Or its heir, once it is lost."""

    name: str
    version: int


class NoVersion(NamedTuple):
    """Coordinator to a reader: nobody is left to publish the name that it waits for."""

    serial: int  # of the reader's wait


# Tasks


class Trait(NamedTuple):
    """An attribute of the objects among a loop's items, with checksums of its values."""

    name: str
    in_order: int
    in_any_order: int


class Items(NamedTuple):
    """What all workers must agree on about a loop's items."""

    name: str
    length: int
    checksum: int
    traits: tuple[Trait, ...] = ()


class TakeTicket(NamedTuple):
    """Worker to coordinator."""

    loop: int  # how many the worker has begun
    items: Items
    site: str
    uncounted: int = 0  # how many of its last items would lose their effect with the worker
    ended: tuple[int, ...] = ()  # loops whose last barrier it has passed since its last request


class Pushing(NamedTuple):
    """Worker to coordinator, before changes of its items leave it. An empty ticket answers."""


class Ticket(NamedTuple):
    place: int | None  # of the item, if one was left
    doubtful: frozenset[int] = frozenset()  # items that a lost worker had begun to push


# The progress line


class AskPace(NamedTuple):
    """Coordinator to the workers."""


class Pace(NamedTuple):
    """The answer. The first three count from the job's start."""

    seconds: float
    steps: int
    waited: float
    site: str

    def since(self, earlier: "Pace") -> "Pace":
        seconds, steps = self.seconds - earlier.seconds, self.steps - earlier.steps
        return Pace(seconds, steps, self.waited - earlier.waited, self.site)


# Lost workers


class Lost(NamedTuple):
    """Up, from the parent of a rank that has died or from one that gives up, and then down."""

    rank: int
    had_left: bool = False


# Waits, warnings and failures


class Hurry(NamedTuple):
    """Worker to coordinator, and down: a read waits for the step that pushes these tables."""

    clock: int
    tables: int


class Waiting(NamedTuple):
    """Worker to coordinator, once a wait is no longer short."""

    wait: Wait


class Failure(NamedTuple):
    """To all: the job cannot go on."""

    error: str  # the name of the class to raise
    text: str
    speaker: int  # the rank that shows the error if nobody catches it
    spoils_values: bool = False  # then even a worker that only leaves must hear of it


class Notice(NamedTuple):
    """To the coordinator, which shows the first warning of each topic."""

    topic: str
    text: str


class Probe(NamedTuple):
    """From a worker that has waited long, to all: what are you doing?"""


class Status(NamedTuple):
    """The answer to a probe."""

    clock: int
    site: str
    idle: float  # seconds since this rank last made progress
    wait: Wait | None
    waited: float
    reports: int  # how often this wait has been reported as stuck
    left_behind: bool  # whether it has been reported that the others go on without this worker
    checkpoint: str = ""  # what it is doing for a checkpoint, if others may be waiting for that
    since_step: float = 0.0  # seconds since its worker ended a step, or passed a barrier
    doing: str = ""  # what its calls have done since, such as "pulls"


class Reported(NamedTuple):
    """To a worker: its wait was in a report, so that nobody repeats it too soon."""

    left_behind: bool
