"""A cut: all ranks act at the same point between two exchanges.

The coordinator sends `Cut` down, and decides no step or barrier until the cut is over. Its task is
an observer's snapshot, or work on a checkpoint. Either way the ranks go through phases, in each of
which every rank has one `Part`, and those are merged on their way up:

- "stand": the rank has stopped there. For a snapshot it has copied its shards, and goes on at once.
  Otherwise it runs no call of its worker from here on, and `BeginCheckpoint` comes down.
- "files", any number of times: it has done a stage of the work. The rank that has the folder gets
  all `Results`, and its `Verdict` comes down. Those of a background save go on after the cut.
- "leave": it needs the shards no longer, and `Resume` comes down.
"""

from typing import Any

from psvar._protocol.actions import RunCheckpoint, TellCheckpoint
from psvar._protocol.membership import Membership
from psvar._protocol.messages import (
    BeginCheckpoint,
    Cut,
    LoopSave,
    Part,
    Position,
    Results,
    Resume,
    Snapshot,
    Verdict,
    WantSnapshot,
)
from psvar._protocol.outbox import Outbox

# How long a checkpoint waits for a worker's open step. After that it cuts between two calls.
GRACE_SECONDS = 5.0


def keeper(membership: Membership) -> int:
    """The rank that has a checkpoint's folder: worker 0, unless that may be lost."""
    return membership.coordinator if membership.min_workers else membership.workers[0]


class Cuts:
    def __init__(self, out: Outbox) -> None:
        self.current: Cut | None = None  # that this rank is to stop at, or stands at
        self.is_standing = False  # whether it has promised to change nothing
        self.is_overdue = False
        self.is_under_way = False  # on the coordinator
        self.is_on_signal = False  # whether a rank had one when the last checkpoint began
        self.tasks_done = 0  # how many saves and loads that a call waits for have ended
        self._out = out
        self._overdue_at: float | None = None
        self._work: RunCheckpoint | None = None  # until this rank can begin it
        self._parts: dict[str, dict[int, Part]] = {}  # by phase and sender
        self._wanted: dict[int, int] = {}  # the variables that each observer asks for
        self._is_closed = False

    # On the coordinator

    def begin(self, task: object) -> None:
        """While no other cut is under way."""
        if not self._is_closed or isinstance(task, Snapshot):
            self.is_under_way = True
            self._out.to_self.append(Cut(task))

    def on_want(self, observer: int, want: WantSnapshot) -> None:
        self._wanted[observer] = want.mask

    def begin_snapshot_if_wanted(self) -> None:
        """While no values are being assigned, and after all else that has waited for a cut."""
        if self._wanted and not self.is_under_way:
            self.begin(Snapshot(tuple(self._wanted.items())))
            self._wanted.clear()

    def close(self) -> None:
        """The job is ending, and only its observers may go on."""
        self._is_closed = True

    def _conclude(self, phase: str, results: dict[int, Any]) -> None:
        out = self._out
        if phase == "files":
            out.send(keeper(out.membership), Results(results))
        elif phase == "leave":
            out.to_self.append(Resume(any(results.values())))
        elif self.current is None:  # a snapshot's, which it has left behind
            self.is_under_way = False
        else:
            known = {each.worker: each for each, _ in results.values() if each}
            # A lost worker counts as one that waits for the slowest of the others.
            clock = min((each.clock for each in known.values()), default=0)
            workers = range(len(out.membership.workers))
            positions = tuple(known.get(each) or Position(each, clock, True, 0) for each in workers)
            out.to_self.append(BeginCheckpoint(positions, any(s for _, s in results.values())))

    # On every rank

    def on_cut(self, _parent: int, cut: Cut) -> None:
        self._out.send_down(cut)
        self.current = cut

    def on_part(self, sender: int, part: Part) -> None:
        self._parts.setdefault(part.phase, {})[sender] = part
        if sender == self._out.rank and part.phase == "stand":
            assert self.current is not None
            self.is_standing = True
            if isinstance(self.current.task, Snapshot):
                self._go_on()

    def pass_on(self, is_exchanging: bool) -> None:
        """An average, which may be decided after all stand, changes an entry of the checkpoint."""
        out = self._out
        if self._work and not is_exchanging:
            out.actions.append(self._work)
            self._work = None
        for phase, parts in list(self._parts.items()):
            if all(map(parts.__contains__, senders := (out.rank, *out.children))):
                del self._parts[phase]
                results = dict(each for rank in senders for each in parts[rank].results.items())
                if out.parent is None:
                    self._conclude(phase, results)
                else:
                    out.send(out.parent, Part(phase, results))

    def on_begin(self, _parent: int, begin: BeginCheckpoint) -> None:
        assert self.current is not None
        self._out.send_down(begin)
        self.is_on_signal = begin.stop
        self._work = RunCheckpoint(self.current.task, begin)

    def on_results(self, _coordinator: int, results: Results) -> None:
        self._out.actions.append(TellCheckpoint(results))

    def on_verdict(self, _sender: int, verdict: Verdict) -> None:
        self._out.send_down(verdict)
        self._out.actions.append(TellCheckpoint(verdict))

    def on_resume(self, message: Resume) -> None:
        assert self.current is not None
        self._out.send_down(message)
        self.tasks_done += not isinstance(self.current.task, LoopSave)
        self.is_under_way = False
        self._go_on()

    def on_tick(self, now: float) -> None:
        if self.current:
            self._overdue_at = self._overdue_at or now + GRACE_SECONDS
            self.is_overdue = now >= self._overdue_at

    def _go_on(self) -> None:
        self.current = self._overdue_at = None
        self.is_standing = self.is_overdue = False
