"""What a rank needs from the parts around it."""

from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from psvar._data.network import Buffer
from psvar._protocol.messages import BeginCheckpoint


class Surroundings(Protocol):
    def now(self) -> float: ...

    def site(self) -> str:
        """Where the user's code is."""

    def seconds_waited(self) -> float:
        """In the user's calls, so far."""

    def cut_off_hosts(self) -> frozenset[str]:
        """Those to which the network fails to deliver what this rank has sent."""

    def blame(self, ranks: Sequence[int], cause: str) -> None:
        """See the action `Blame`."""

    def warn(self, text: str) -> None: ...


class Checkpoints:
    """The work on files at a cut. As it stands, it does none."""

    first_step = 0  # the step that clock 0 stands for
    held_back = 0  # the variables for which a load has just restored what compression held back
    ends_job = False  # whether the task that is done was a save for a signal

    def __init__(self) -> None:
        self.outbox: deque[Any] = deque()  # arguments for `Rank.post`

    @property
    def stop_is_wanted(self) -> bool:
        """Whether the job is to end after the next save of its loop."""
        return False

    @property
    def doing(self) -> str:
        """For reports, while this rank is busy with files."""
        return ""

    @property
    def is_writing(self) -> bool:
        """Whether the last save goes on behind the training."""
        return False

    def end_loop(self) -> None:
        """It saves no more."""

    def forget(self, rank: int) -> None:
        """It is lost."""

    def start(self, task: object, begin: BeginCheckpoint) -> None:
        pass

    def on_message(self, sender: int, message: Any, buffers: Sequence[Buffer]) -> None:
        """A `Note`, the `Results` of a stage, or its `Verdict`."""

    def poll(self) -> bool:
        """Returns whether the task has made progress."""
        return False

    def is_done(self) -> bool:
        return True

    def close(self) -> None:
        pass
