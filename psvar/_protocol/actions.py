"""What the protocol asks of its rank. `_engine/rank.py` carries them out, in order."""

from typing import Any, Literal, NamedTuple

from psvar._protocol.events import Proposal
from psvar._protocol.messages import BeginCheckpoint, Decision, Topic
from psvar._protocol.placement import Placed
from psvar._protocol.view import View


class Send(NamedTuple):
    rank: int
    message: Any


class Allocate(NamedTuple):
    """Make room for a new variable or table."""

    placed: Placed


class ChangeRate(NamedTuple):
    mask: int
    rate: float


class Propose(NamedTuple):
    """Start this exchange, and let it go on only if all workers make the same call."""

    exchange: int
    call: Proposal


class PostVeto(NamedTuple):
    """Tell the group, through shared memory, that the vote on this exchange has failed."""

    exchange: int


class RunExchange(NamedTuple):
    decision: Decision


class CountAverage(NamedTuple):
    """The worker's oldest one has won its vote."""


class RunCheckpoint(NamedTuple):
    task: Any
    begin: BeginCheckpoint


class TellCheckpoint(NamedTuple):
    """Pass this on to the work on files."""

    message: Any


class DescribePasses(NamedTuple):
    """Answer with `Reached`, if the worker is in a loop."""


class MakeRoom(NamedTuple):
    topic: Topic


class Inherit(NamedTuple):
    """This topic's publisher is lost. Tell all of its last version, which is on this host."""

    name: str


class FetchFrom(NamedTuple):
    name: str
    heir: int


class ChangeView(NamedTuple):
    """This rank is lost: wait for nothing of it."""

    view: View
    lost: int


class DescribePace(NamedTuple):
    """Send the coordinator a `Pace`."""


class DescribeActivity(NamedTuple):
    """Answer with the event `Activity`."""

    prober: int


class Blame(NamedTuple):
    """Tell those who could end these ranks that they have not answered for too long."""

    ranks: tuple[int, ...]
    cause: Literal["cut-off", "silent", "frozen", "lost"]


class Warn(NamedTuple):
    text: str


class Abort(NamedTuple):
    """The job has failed: drop all exchanges, and leave the user's arrays alone."""
