"""The job's clocks in async and stale mode. Sync mode's are in `rounds`."""

from psvar._node.context import Context
from psvar._protocol.messages import Clock, Floor
from psvar._protocol.steps import PARKED, Floors


class Clocks:
    """What all modes offer. As it stands it serves async mode, where nobody waits for a clock."""

    floor = PARKED  # a pull may count on all pushes of the steps before this

    @property
    def announced(self) -> int:
        """On the coordinator: the floor that all ranks have been, or will be, told of."""
        return self.floor

    @property
    def settled(self) -> bool:
        """On the coordinator, once all workers are parked: whether all pushes are applied."""
        return True

    def advance(self, clock: int) -> None:
        """This rank's worker has reached `clock`, and the servers have applied its pushes."""

    def level(self, clock: int) -> None:
        """A barrier has ended: all workers run again, from `clock`."""

    def release(self) -> None:
        """Lets go of the job's memory."""


class StaleClocks(Clocks):
    def __init__(self, context: Context) -> None:
        self.floor = 0
        self._context = context
        self._floors = Floors(context.layout, context.rank)
        context.handle({Clock: self._on_clock, Floor: self._on_floor})

    def advance(self, clock: int) -> None:
        self._on_clock(self._context.rank, Clock(clock), ())

    def level(self, clock: int) -> None:
        self._floors.level(clock)
        self.floor = clock

    def _on_clock(self, speaker: int, message: Clock, _: object) -> None:
        lowest = self._floors.advance(speaker, message.clock)
        if lowest is None:
            return
        if self._context.parent is not None:
            self._context.send(self._context.parent, Clock(lowest))
        elif lowest != PARKED:
            self._on_floor(speaker, Floor(lowest), ())

    def _on_floor(self, _sender: int, message: Floor, _: object) -> None:
        self._context.send_down(message)
        self.floor = message.clock
