"""How a worker's call, and what it waits for, are described to other ranks."""

import enum
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

Result = TypeVar("Result")


class ArraySpec(NamedTuple):
    """One of the flat arrays that a collective call moves."""

    size: int
    dtype: str
    giver: int | None = None  # the one worker that brings it, if it is only copied


class Kind(enum.IntEnum):
    """Of an exchange."""

    STEP = 0
    AVERAGE = 1  # or a sum of torch's process group
    BARRIER = 2  # or any other collective call


class Path(enum.IntEnum):
    """Where a group sums an average. It takes the lowest that any worker offers."""

    HOST = 0
    UNCHECKED = 1  # on the host, after a check of the devices
    DEVICE = 2


Leaf = tuple[str, tuple[int, ...], str]  # its path, shape and dtype


class Call(NamedTuple):
    """A collective call."""

    kind: str  # the public function's name
    name: str = ""
    op: str = ""
    root: int | None = None
    shape: tuple[int, ...] | None = None  # of the array in an allreduce
    dtype: str = ""
    rate: float | None = None
    mask: int = 0  # the variables whose rate is set
    leaves: tuple[Leaf, ...] = ()  # of a tree, in the order of their paths
    refusal: str = ""  # why a worker cannot make it. It then raises on all.
    is_optional: bool = False  # an average whose arrays an absent worker does not need

    @property
    def needs_all(self) -> bool:
        """Whether it cannot go on without a worker that waits in a barrier or has left.

        Such a worker may miss a logged number. With arrays, its model would fall behind.
        """
        has_arrays = any(shape for _, shape, _ in self.leaves)
        return self.kind != "average" or (has_arrays and not self.is_optional)

    def meets(self, other: "Call") -> bool:
        if self.refusal or other.refusal:  # whose arguments could not be read
            return (self.kind, self.name) == (other.kind, other.name)
        return self == other

    def __str__(self) -> str:
        details = [f"name={self.name!r}"] if self.name else []
        details += [f"op={self.op!r}"] if self.op and self.kind != "average" else []
        details += [f"root={self.root}"] if self.root is not None else []
        details += [f"shape={self.shape}"] if self.dtype and self.shape is not None else []
        details += [f"dtype={self.dtype}"] if self.dtype else []
        details += [f"lr={self.rate}"] if self.rate is not None else []
        return f"{self.kind}({', '.join(details)})"


def clash(calls: Iterable[Call]) -> tuple[Call, Call] | None:
    """The first two that do not meet."""
    pairs = itertools.combinations(dict.fromkeys(calls), 2)
    return next(((first, second) for first, second in pairs if not first.meets(second)), None)


def joint(calls: Sequence[Call]) -> Call:
    """What stands for calls that meet."""
    fullest = max(calls, key=lambda call: len(call.leaves))
    return next((fullest._replace(refusal=c.refusal) for c in calls if c.refusal), fullest)


class Errand(NamedTuple):
    """The value of a collective call on a checkpoint. The lowest worker's counts."""

    worker: int
    task: object


BARRIER = Call("barrier")
LEAVE = Call("leave")

WaitKind = Literal[
    "step", "barrier", "average", "pass", "declaration", "leave", "servers", "serve", "checkpoint",
    "version", "version or timeout", "peers",
]  # fmt: skip


class Peers(NamedTuple):
    """The subject of a wait for other workers that goes past the protocol, as torch's do."""

    call: str
    ranks: tuple[int, ...]
    # Each of them must begin more calls on this channel than the wait's target. Without one, the
    # wait may end otherwise, or holds up only a side thread.
    channel: str = ""

    def __str__(self) -> str:
        return self.call


class Wait(NamedTuple):
    """What a worker is blocked on."""

    kind: WaitKind
    # step: the clock that all must reach. barrier, average: how many came before it.
    # pass: how many are done. declaration: the root. version: the one that is too old.
    target: int
    subject: Call | Peers | str | None  # the call, or the name of a variable or topic
    clock: int
    site: str
    barriers: int = 0  # how many this worker has passed
    averages: int = 0  # how many it has begun or missed
    published: tuple[tuple[str, int], ...] = ()  # its topics, with their newest versions
    serial: int = 0  # of a wait for a version
    tallies: tuple[tuple[str, int], ...] | None = None  # the calls begun on each channel, if known
    is_left_open: bool = False  # whether its rank would end its step on a `Hurry`


class Block(NamedTuple):
    """What an operation must wait for. `ready` may be asked any number of times."""

    ready: Callable[[], bool]
    kind: WaitKind = "servers"
    target: int = 0
    subject: Call | Peers | str | None = None
    in_memory: bool = False  # whether it ends by a write to shared memory, not by a message


# A break in long work, for moving messages along.
POLL = Block(lambda: True)

# A call of a worker, run by the driver or the simulator. It yields None where another process
# could get between two accesses to shared memory; only the simulator makes use of that.
Operation = Generator[Block | None, None, Result]
