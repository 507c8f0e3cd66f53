"""A worker's part in the saves of a resumable loop."""

from psvar._engine.rank import Rank
from psvar._protocol.calls import Block, Operation
from psvar._protocol.messages import LoopSave, Quit, RequestStop, Stop


class LoopWorker:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._protocol = rank.protocol
        self._passes = rank.protocol.passes

    @property
    def is_unfinished(self) -> bool:
        """Whether the worker is in a loop, or has just broken out of one."""
        return self._rank.worker.passes_begun > 0 or self._rank.quit is not None

    def must_stop(self, position: int, is_due: bool) -> bool:
        """After so many passes. It needs no turn with the rank, as most gaps end here."""
        passes = self._passes
        self._rank.worker.passes_begun = position + 1
        self._rank.progress.steps.count += 1
        is_wanted = (is_due or passes.is_asked) and position >= passes.stop_at
        return is_wanted or self._protocol.failure is not None

    def stop(self, position: int, is_finished: bool, is_new: bool, asks: bool) -> Operation[None]:
        """Until the save is done or put off. With `asks`, the others know of no reason to stop."""
        asks |= not (is_finished or self._rank.options.mode == "sync")  # where all keep their pace
        rank, passes, cuts = self._rank, self._passes, self._protocol.cuts

        def is_saving() -> bool:
            return bool(cuts.current and isinstance(cuts.current.task, LoopSave))

        # A cut would hold back an overlapped step, and the calls of those who have yet to end it.
        steps, clock = self._protocol.steps, rank.worker.clock
        if rank.options.mode == "sync" and steps.done < clock:
            yield Block(lambda: steps.done >= clock, "step", clock)
        block = Block(lambda: not passes.own_stop or is_saving(), "pass", position)
        rank.worker.in_last_step = rank.worker.in_earlier_steps = 0
        rank.open_step.is_held = False
        if is_finished:
            rank.worker.passes_begun = 0
        rank.tell(Stop(rank.number, position, is_finished, is_new, rank.describe_wait(block)))
        if asks and passes.own_stop and not is_saving():
            rank.tell(RequestStop())
        while passes.own_stop:
            yield block
            yield from self.sit_out_save()

    def applied_since_stop(self) -> int:
        """The variables and tables whose pushes the servers have taken in. At a cut."""
        state, is_sync = self._rank.worker, self._rank.options.mode == "sync"
        is_pending = is_sync and self._protocol.steps.done < state.clock
        return state.in_earlier_steps | (0 if is_pending else state.in_last_step)

    def sit_out_save(self) -> Operation[None]:
        """If it ends the job, the call must raise."""
        protocol, self._rank.open_step.is_held = self._protocol, False
        yield Block(lambda: not (protocol.cuts.current or protocol.failure), "checkpoint")

    def quit(self, position: int) -> None:
        """This may run in the garbage collector, and so on any thread."""
        rank = self._rank
        rank.worker.in_last_step = rank.worker.in_earlier_steps = 0
        rank.open_step.is_held = False
        rank.worker.passes_begun = 0
        rank.quit = Quit(rank.number, position), rank.now()
