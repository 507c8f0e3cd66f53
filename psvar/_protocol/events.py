"""What a rank tells its own protocol, beside the messages that arrive."""

from typing import NamedTuple

from psvar._protocol.calls import ArraySpec, Call, Path, Wait


class EndStep(NamedTuple):
    """In sync mode: the worker has ended its step."""

    mask: int
    weight: float
    streams: bool = False
    then_waits: bool = False  # whether it goes straight into a barrier, or leaves
    unchanged: int = 0  # the variables with an optimizer that it syncs, but has not changed
    is_idle: bool = False  # whether it only closes its loop, and has nothing for any mean
    unweighted: int = 0  # where it has changes that its weight does not reach
    put: int = 0  # the tables that it has overwritten, and counts in no mean of

    @property
    def is_plain(self) -> bool:
        """Whether the coordinator has nothing to compare, if all workers end their steps so."""
        has_lost_weight = self.unweighted and self.weight != 1
        return not (self.then_waits or self.unchanged or self.put or has_lost_weight)


class Enter(NamedTuple):
    """The worker waits in a collective call."""

    call: Call
    clock: int
    value: object = None
    arrays: tuple[ArraySpec, ...] = ()


class Contribute(NamedTuple):
    """The worker has begun an average."""

    call: Call
    arrays: tuple[ArraySpec, ...]
    weight: float = 1.0
    site: str = ""
    path: Path | None = None  # the best for its arrays, if they lie on a device


class Agree(NamedTuple):
    """The worker asks whether all make this call now. If not, nothing comes of it."""

    call: Call
    arrays: tuple[ArraySpec, ...] = ()
    weight: float = 1.0


Proposal = EndStep | Enter | Contribute | Agree


class Leave(NamedTuple):
    """The worker has left the job."""


class Submit(NamedTuple):
    """One of the five above, which is put to a vote if that can save asking the coordinator."""

    call: Proposal | Leave


class HeldBack(NamedTuple):
    """A load has restored what compression had held back of these variables."""

    mask: int


class Died(NamedTuple):
    """From the transport, with the dead rank as its sender."""


class VoteLost(NamedTuple):
    exchange: int


class ExchangeDone(NamedTuple):
    exchange: int


class WaitBegan(NamedTuple):
    wait: Wait
    since: float


class WaitEnded(NamedTuple):
    pass


class SetTimeout(NamedTuple):
    """As a script does through torch's process group."""

    seconds: float


class Tick(NamedTuple):
    now: float


class Activity(NamedTuple):
    """What this rank is doing, for the answer to a probe. Times are in seconds."""

    prober: int
    now: float
    clock: int
    site: str
    since_step: float
    since_work: float  # a step, a push, a declaration or a read of something new
    since_traffic: float
    doing: str
    checkpoint: str
    cut_off: frozenset[str] = frozenset()  # the hosts to which the prober's data does not get
