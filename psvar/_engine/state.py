"""What a rank knows of its own worker. The worker's calls write it."""

from collections import deque
from dataclasses import dataclass, field

from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine.device_copy import DeviceCopy
from psvar._engine.local_copy import LocalCopy, Selection
from psvar._protocol.calls import Call
from psvar._protocol.placement import numbers_in


@dataclass
class Average:
    """One that the worker has begun."""

    number: int  # how many came before it
    call: Call
    operands: Operands  # until it is decided
    present: int = 0  # how many workers
    has_weight: bool = True  # or else no worker counts in it, and it writes nothing
    refusal: str = ""  # of any worker


@dataclass
class WorkerState:
    """Sets of variables are masks.

    In sync mode the group's copy of a variable does not change while the worker runs, so it can
    serve as the record of the last pull. A private record is made only if a step is about to
    change the variable, and the worker will not pull it.
    """

    clock: int = 0
    steps: int = 0  # unlike the clock, not raised by a barrier
    bytes_pushed: int = 0
    bytes_pulled: int = 0
    pushed: int = 0  # in the open step, and
    put: int = 0  # those of them that it has overwritten, and
    only_put: int = 0  # done nothing else to
    declared: int = 0
    in_local: int = 0  # the tables whose writes wait for the end of a loop over `local`
    has_new_task: bool = False  # which would be handed out again, as if it had pushed nothing
    passes_begun: int = 0  # of its resumable loop, or 0 once it has no further gap
    version_waits: int = 0  # how many have begun
    # The calls begun on each channel of `Peers`. None if a side thread may make one.
    tallies: dict[str, int] | None = field(default_factory=dict)
    is_inactive: bool = False  # in a barrier, or gone
    is_leaving: bool = False  # then the job's failure is no reason to raise
    is_overlapping: bool = False  # whether a sync goes on while the worker computes
    copies: dict[int, LocalCopy] = field(default_factory=dict)
    on_device: dict[int, DeviceCopy] = field(default_factory=dict)
    step_operands: Operands = NO_OPERANDS  # for the step that it has ended
    operands: Operands = NO_OPERANDS  # for the collective call that it is in
    averages: deque[Average] = field(default_factory=deque)  # those still to be decided
    in_last_step: int = 0  # pushed in the step that it has ended last, and
    in_earlier_steps: int = 0  # in those before. Both count from its last stop in a loop.
    aliased: int = 0  # the group's copy is the record of their last pull
    to_pull: int = 0  # the call under way ends by pulling these
    missed_weight: int = 0  # the means whose step another call has ended since the last sync

    @property
    def weighed(self) -> int:
        """The pushes that a weight is for."""
        return self.pushed & ~self.only_put

    def among(self, mask: int) -> list[LocalCopy]:
        return [self.copies[number] for number in numbers_in(mask)]

    def count_step(self) -> None:
        self.clock += 1
        self.steps += 1
        self.in_earlier_steps |= self.in_last_step
        self.in_last_step, self.pushed = self.pushed, 0
        self.put = self.only_put = 0

    def count_sync(self, selection: Selection) -> None:
        self.pushed = selection.mask
        self.count_step()
        self.bytes_pushed += selection.nbytes
        self.bytes_pulled += selection.nbytes

    def write_back(self, mask: int = -1) -> None:
        """Before the host's arrays of these are read."""
        for each in self._on_device_among(mask):
            each.write_back()

    def unload(self, mask: int = -1) -> None:
        """Before they are written."""
        for each in self._on_device_among(mask):
            each.unload()

    def _on_device_among(self, mask: int) -> list[DeviceCopy]:
        """Of a copy of the dict, to which the user's thread may be adding."""
        return [each for number, each in self.on_device.copy().items() if mask >> number & 1]

    def before_step(self, mask: int) -> None:
        """A step is about to change the group's copy of these."""
        if self.on_device:
            self.unload(mask)
        if endangered := mask & self.aliased & ~self.to_pull:
            for copy in self.among(endangered):
                copy.pulled[...] = copy.shared
                copy.last = copy.pulled
            self.aliased &= ~endangered
