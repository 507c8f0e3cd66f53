"""Ends a step that a torch optimizer has left open, when another worker's read waits for it.

After an optimizer has pushed, the step stays open for the weight of a sync. If the loop has none,
the worker's next read ends it. But that worker may wait for the reader first, in an average or
outside psvar. So a reader whose wait grows long asks all to `Hurry`, and their ranks end the step
between their workers' calls, or within a wait that has nothing to do with steps.
"""

from collections.abc import Callable

from psvar._engine.state import WorkerState
from psvar._protocol.calls import POLL, Block, Operation, Result
from psvar._protocol.machine import Protocol

_SAFE_WAITS = "average", "declaration", "pass", "version", "version or timeout"


class OpenStep:
    end_if_pushed: Callable[[int], Operation[None]]  # the worker's

    def __init__(self, state: WorkerState, protocol: Protocol) -> None:
        self.tables = 0  # those whose pushes may be left open
        self.awaited = 0  # those of them in the step that this worker's read waits for
        self.is_held = False  # the worker is about to end the step, or to save what is in it
        self.is_hurried = False  # since the worker's last push, read or sync
        self.is_ended = False  # by a read or a `Hurry`, since the worker's last push or sync
        self.has_met_sync = False  # whether other workers synced more in that same step
        self.expects_sync = False  # whether the worker has synced since its loop began
        self._state = state
        self._protocol = protocol
        self._is_in_call = False  # and not in a safe wait
        self.ending: Operation[None] | None = None
        self._block = POLL

    @property
    def is_open(self) -> bool:
        return bool(self._state.pushed & self.tables)

    def can_advance(self) -> bool:
        protocol, state = self._protocol, self._state
        if protocol.failure:
            return False
        if self.ending:
            return self._block.ready()
        if self.is_held or self._is_in_call or protocol.cuts.current or not self.is_open:
            return False
        # A second optimizer may have yet to push the reader's other tables.
        return protocol.hurry.clock > state.clock and not protocol.hurry.tables & ~state.pushed

    def advance(self) -> None:
        if not self.ending:
            self.is_hurried = self.is_ended = True
            self.ending = self.end_if_pushed(self._state.pushed.bit_length() - 1)
        for block in self.ending:
            if block and not block.ready():
                self._block = block
                return
        self.ending, self._block = None, POLL

    def note_push(self) -> None:
        self.is_held = self.is_hurried = self.is_ended = self.has_met_sync = False

    def take_news(self) -> tuple[bool, bool, bool]:
        """For a sync."""
        news = self.is_hurried, self.is_ended, self.has_met_sync
        self.is_hurried = self.is_ended = self.has_met_sync = False
        return news

    def note_close(self, pushed: int, all_tables: int) -> None:
        if self.awaited or self.ending:
            by_syncs = pushed & (self.tables | ~all_tables)
            self.has_met_sync = bool(by_syncs & ~self._state.in_last_step)

    def end_for_save(self) -> Operation[None]:
        """As the next read would, or the saved rows would be a step behind the rest of a model."""
        if self.is_open and not self.expects_sync:
            self.awaited = self._state.pushed & self.tables
            self.is_ended = True
            yield from self.end_if_pushed(self.awaited.bit_length() - 1)
            self.awaited = 0

    def hold(self, pushes: Operation[None] | None = None) -> Operation[None]:
        """Until the worker's next push, or until a loop has taken note of what is in the step."""
        yield from pushes or ()
        self.is_held = True

    def beside(self, operation: Operation[Result]) -> Operation[Result]:
        """A call of the worker, which stands still while this rank ends the step."""
        try:
            while True:
                self._is_in_call = True
                while self.ending and not self._protocol.failure:
                    yield self._while_at(self._block)
                try:
                    block = next(operation)
                except StopIteration as stop:
                    result: Result = stop.value
                    return result
                self._is_in_call = not block or block.kind not in _SAFE_WAITS
                yield block
        finally:
            self._is_in_call = False
            operation.close()

    def _while_at(self, block: Block) -> Block:
        return block._replace(
            ready=lambda: self._block is not block or bool(self._protocol.failure), in_memory=False
        )
