"""Everything that ranks say to each other. Arrays travel beside a message, not in it.

Messages from one rank to another arrive in the order sent. "Up" and "down" follow the tree.
"""

import functools
import operator
from typing import Any, Literal, NamedTuple, get_args

from psvar._protocol.placement import Span, Spec

# Variables that the same workers pushed in a step, and those workers' total weight.
Group = tuple[int, float]
# One worker's part in a step: its rank, the variables that it pushed, and its weight.
Push = tuple[int, int, float]

# What a request asks for. ADD | GET adds and then reads, in one round trip.
ADD, SET, GET = 1, 2, 4
# For tables only: keep rows until the step closes; list the keys; count them.
STAGE, KEYS, SIZE = 8, 16, 32
# With ADD: send what compression has held back too, and hold nothing back.
IN_FULL = 64


class Call(NamedTuple):
    """A collective call. Workers meet only in equal ones."""

    kind: str  # barrier, allreduce, broadcast, assign, set_learning_rate, save, load or resume
    name: str = ""
    op: str = ""
    root: int | None = None
    shape: tuple[int, ...] | None = None  # of the array in an allreduce
    dtype: str = ""
    rate: float | None = None
    mask: int = 0  # the variables whose rate is set

    def __str__(self) -> str:
        details = [f"name={self.name!r}"] if self.name else []
        details += [f"op={self.op!r}"] if self.op else []
        details += [f"root={self.root}"] if self.root is not None else []
        details += [f"shape={self.shape}, dtype={self.dtype}"] if self.dtype else []
        details += [f"lr={self.rate}"] if self.rate is not None else []
        return f"{self.kind}({', '.join(details)})"


WaitKind = Literal["step", "barrier", "declaration", "leave", "servers", "serve", "checkpoint"]


class Wait(NamedTuple):
    """What a worker is blocked on."""

    kind: WaitKind
    # step: the clock that all must reach. barrier: how many came before. declaration: the root.
    target: int
    subject: Call | str | None  # the barrier's call, or the variable's name
    clock: int
    site: str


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


class SetRate(NamedTuple):
    """Worker 0 to coordinator, and then down: a new learning rate."""

    mask: int
    rate: float


class Report(NamedTuple):
    """Up, in sync mode: all workers below have stopped. Arrays: their sums of tree variables."""

    ended: bool  # whether any of them ended the step; the rest wait in a barrier or have left
    mask: int  # the variables of all groups
    groups: tuple[Group, ...]


class Close(NamedTuple):
    """Down: fold the step. Arrays, between islands: the new values of tree variables."""

    mask: int
    groups: tuple[Group, ...]
    pushes: tuple[Push, ...]  # of the receiver's island, if its leader sends this
    is_step: bool = True  # or else it only sends what compression has held back


class Partial(NamedTuple):
    """Relay to server. Arrays: an island's sum for its next parcel, none if it pushed none."""


class Values(NamedTuple):
    """Server to relay. Arrays: the new values of the oldest parcel not yet answered."""


class Folded(NamedTuple):
    """To the island's leader: this rank has done its share of the step."""


class Closed(NamedTuple):
    """From the island's leader: all its other ranks have done their share of the step."""


class Clock(NamedTuple):
    """Up, in stale mode: the lowest clock below."""

    clock: int


class Floor(NamedTuple):
    """Down: the lowest clock of the job."""

    clock: int


class Request(NamedTuple):
    """Worker to server. Arrays: what to add or set, then the last pull for delay compensation."""

    action: int
    spans: tuple[Span, ...]
    version: int  # of the directory, which the server must have before it can act


class Reply(NamedTuple):
    """Server to worker, for its oldest request. Arrays: what was read."""


class RowRequest(NamedTuple):
    """Worker to server, about a table. Arrays: distinct keys, and the rows to write."""

    table: int
    action: int
    version: int
    floor: int  # the steps that the server must have closed first


class RowReply(NamedTuple):
    """Server to worker, for its oldest request about a table. Array: what was read."""


class Arrive(NamedTuple):
    """Up: all workers below are in this call. It carries their data as `value` or as arrays."""

    call: Call
    clock: int  # the highest
    value: Any


class Release(NamedTuple):
    """Down: the call is over, with this result, and all clocks are level."""

    clock: int
    value: Any


class Depart(NamedTuple):
    """Up: all workers below have left."""


class LastCall(NamedTuple):
    """Down, once all have left. A rank that has frozen since can still be found and named."""


class Present(NamedTuple):
    """Up: all ranks below have answered the last call."""


class Finish(NamedTuple):
    """Down: the job is over."""


class WantPause(NamedTuple):
    """Up: hold the shards still for this chore, or for a periodic save if there is none."""

    chore: Any
    periodic: int  # how many periodic pauses the sender knows of


class Pause(NamedTuple):
    """Down: change no shard from now on, or in sync mode from this step's result on."""

    chore: Any
    floor: int


class Standing(NamedTuple):
    """Where a worker is in a pause."""

    worker: int
    clock: int
    is_parked: bool
    declared: int  # the variables that it knows to have their starting values


class Still(NamedTuple):
    """Up: no worker below has anything under way, or will start anything."""

    standings: tuple[Standing, ...]
    stop: bool  # whether a rank below has been told to save and exit


class Cut(NamedTuple):
    """Down: all are still, so begin the chore."""

    standings: tuple[Standing, ...]
    stop: bool

    @property
    def clock(self) -> int:
        """That of the slowest worker that is running, or the one that a barrier would set."""
        running = [each.clock for each in self.standings if not each.is_parked]
        return min(running) if running else max(each.clock for each in self.standings)

    @property
    def declared(self) -> int:
        return functools.reduce(operator.or_, (each.declared for each in self.standings))


class Note(NamedTuple):
    """Between the ranks of a chore, with or without arrays."""

    kind: str
    content: Any


class Done(NamedTuple):
    """Up: all ranks below have done the chore."""


class Resume(NamedTuple):
    """Down: the pause is over."""


class Waiting(NamedTuple):
    """Worker to coordinator, once a wait is no longer short."""

    wait: Wait


class Failure(NamedTuple):
    """To all: the job cannot go on."""

    error: str  # the name of the class to raise
    text: str
    speaker: int  # the rank that shows the error if nobody catches it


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
    chore: str = ""  # what it is doing for a checkpoint, if others may be waiting for that


class Reported(NamedTuple):
    """To a worker: its wait was in a report, so that nobody repeats it too soon."""

    left_behind: bool


WatchMessage = Waiting | Failure | Probe | Status | Reported
Message = (
    Declare | Declared | Filled | Ready | SetRate
    | Report | Close | Partial | Values | Folded | Closed
    | Clock | Floor | Request | Reply | RowRequest | RowReply
    | Arrive | Release | Depart | LastCall | Present | Finish
    | WantPause | Pause | Still | Cut | Note | Done | Resume
    | WatchMessage
)  # fmt: skip
MESSAGE_TYPES: tuple[Any, ...] = get_args(Message)
