"""Holds the shards unchanged at a consistent cut, while all ranks save or load a checkpoint.

The coordinator begins it, after a barrier or between the passes of a loop. `Quiesce` goes down,
`Quiesced` up, `BeginCheckpoint` down, `CheckpointDone` up and `Resume` down. A rank that has
confirmed runs no call of its worker until then (`Rank.call`).
"""

from psvar._protocol.actions import RunCheckpoint
from psvar._protocol.messages import (
    BeginCheckpoint,
    CheckpointDone,
    LoopSave,
    Position,
    Quiesce,
    Quiesced,
    Resume,
)
from psvar._protocol.outbox import Gather, Outbox

# How long a checkpoint waits for a worker's open step. After that it cuts between two calls.
GRACE_SECONDS = 5.0


class Quiescence:
    def __init__(self, out: Outbox) -> None:
        self.current: Quiesce | None = None
        self.is_confirmed = False  # whether this rank has promised to change nothing
        self.is_overdue = False
        self.is_on_signal = False  # whether a rank had one when the last task began
        self.tasks_done = 0  # how many saves and loads that a call waits for have ended
        self._out = out
        self._overdue_at: float | None = None
        self._confirmed: Gather[Quiesced] = Gather([out.rank, *out.children])
        self._done: Gather[CheckpointDone] = Gather([out.rank, *out.children])
        self._is_closed = False

    def begin(self, task: object, min_clock: int) -> None:
        """On the coordinator, while no other task is under way."""
        if not self._is_closed:
            self.on_quiesce(self._out.rank, Quiesce(task, min_clock))

    def on_quiesce(self, _parent: int, message: Quiesce) -> None:
        self._out.send_down(message)
        self.current = message

    def on_quiesced(self, sender: int, message: Quiesced) -> None:
        self.is_confirmed |= sender == self._out.rank
        self._confirmed.add(sender, message)
        self._pass_on()

    def drop(self, rank: int) -> None:
        self._confirmed.drop(rank)
        self._done.drop(rank)
        self._pass_on()

    def _pass_on(self) -> None:
        if self._done.complete:
            ends_job = any(each.ends_job for each in self._done.take())
            self._out.send_up(CheckpointDone(ends_job), Resume(ends_job))
        if self._confirmed.complete:
            heard = self._confirmed.take()
            positions = tuple(sorted(each for some in heard for each in some.positions))
            stop = any(each.stop for each in heard)
            self._out.send_up(
                Quiesced(positions, stop), BeginCheckpoint(self._of_all(positions), stop)
            )

    def on_begin(self, _parent: int, begin: BeginCheckpoint) -> None:
        assert self.current is not None
        self._out.send_down(begin)
        self.is_on_signal = begin.stop
        self._out.actions.append(RunCheckpoint(self.current.task, begin))

    def on_done(self, sender: int, message: CheckpointDone) -> None:
        self._done.add(sender, message)
        self._pass_on()

    def on_resume(self, message: Resume) -> None:
        assert self.current is not None
        self._out.send_down(message)
        self.tasks_done += not isinstance(self.current.task, LoopSave)
        self.current = self._overdue_at = None
        self.is_confirmed = self.is_overdue = False

    def on_tick(self, now: float) -> None:
        if self.current:
            self._overdue_at = self._overdue_at or now + GRACE_SECONDS
            self.is_overdue = now >= self._overdue_at

    def close(self) -> None:
        """The job is ending."""
        self._is_closed = True

    def _of_all(self, positions: tuple[Position, ...]) -> tuple[Position, ...]:
        """A lost worker counts as one that waits for the slowest of the others."""
        if self._out.parent is not None:
            return positions
        known, clock = (
            {each.worker: each for each in positions},
            min((each.clock for each in positions), default=0),
        )
        workers = range(len(self._out.membership.workers))
        return tuple(known.get(worker) or Position(worker, clock, True, 0) for worker in workers)
