"""Holds the shards still at a consistent cut, while every rank does a chore such as a save.

A wish for a pause goes up the tree, so that it overtakes no report, barrier or departure. Then
Pause goes down, Still up, Cut down, Done up and Resume down.
"""

import math
from collections import deque
from collections.abc import Callable

from psvar._node.context import Context
from psvar._node.roll_call import RollCall
from psvar._protocol.messages import Cut, Done, Pause, Resume, Standing, Still, WantPause

# How long a pause waits for a worker's open step. After that it cuts between two of its calls.
GRACE_SECONDS = 5.0


class Chores:
    """What is done in pauses. As it stands, no pause is ever due."""

    @property
    def stop_is_wanted(self) -> bool:
        """Whether the job is to end after the next periodic pause."""
        return False

    @property
    def doing(self) -> str:
        """For reports, while this rank is busy with files."""
        return ""

    def is_due(self, clock: int) -> bool:
        return False

    def start(self, chore: object, cut: Cut) -> None:
        """A chore of None is the periodic one."""

    def poll(self) -> bool:
        """Returns whether the chore has made progress."""
        return False

    def is_done(self) -> bool:
        return True

    def finish(self) -> bool:
        """All ranks are done. Returns whether the job ends here."""
        return False

    def close(self) -> None:
        pass


class Pauses:
    def __init__(
        self,
        context: Context,
        floor: Callable[[], int],
        now: Callable[[], float],
        on_resume: Callable[[bool], None],
    ) -> None:
        self.chores = Chores()
        self.current: Pause | None = None
        self.asked_for = 0  # how many pauses with a chore of their own have ended
        self.is_overdue = False
        # The worker's standing, or None while it is not still.
        self.standing: Callable[[], Standing | None] | None = None
        self._context = context
        self._floor = floor
        self._now = now
        self._on_resume = on_resume
        self._in_rounds = context.options.mode == "sync"
        self._periodic = 0  # how many periodic pauses have begun
        self.has_wish = False  # for the next of them
        self._queue: deque[object] = deque()
        self._overdue_at = math.inf
        self._stills: dict[int, Still] = {}
        self._is_working = False
        self._done = RollCall(context, Done(), self._on_resume_message)
        self._is_closed = False
        context.handle(
            {
                WantPause: self._on_want,
                Pause: self._on_pause,
                Still: self._on_still,
                Cut: self._on_cut,
                Resume: self._on_resume_message,
            }
        )

    @property
    def is_still(self) -> bool:
        """Whether this rank has promised to change nothing."""
        return self._context.rank in self._stills

    def ask_for(self, chore: object) -> None:
        self._on_want(self._context.rank, WantPause(chore, self._periodic), ())

    def on_step(self, clock: int) -> None:
        if self.current is None and self.chores.is_due(clock):
            self.ask_for(None)

    def before_close(self, floor: int) -> None:
        """On the coordinator in sync mode, where a periodic pause follows the step's result."""
        if self.has_wish and not self._is_closed:
            self._on_pause(self._context.rank, Pause(None, floor), ())

    def close(self) -> None:
        """The job is ending."""
        self._is_closed = True

    def tick(self) -> None:
        if self.current:
            self.is_overdue = self._now() >= self._overdue_at
        elif self.chores.stop_is_wanted:
            self.ask_for(None)

    def poll(self) -> bool:
        """During a pause. Returns whether anything has happened."""
        if still := self._due_still():
            self._on_still(self._context.rank, still, ())
            return True
        if not self._is_working:
            return False
        has_moved = self.chores.poll()
        if self.chores.is_done():
            self._is_working = False
            self._done.answer()
            return True
        return has_moved

    def _due_still(self) -> Still | None:
        """This rank's promise, if now is the moment for it."""
        if self.current is None or self.is_still or self._floor() < self.current.floor:
            return None
        standing = self.standing() if self.standing else None
        if self.standing and not standing:
            return None
        return Still((standing,) if standing else (), self.chores.stop_is_wanted)

    def _on_want(self, _sender: int, want: WantPause, _: object) -> None:
        if want.chore is None:
            if self.has_wish or want.periodic < self._periodic:
                return  # that pause is coming, or has begun
            self.has_wish = True
        if self._context.parent is not None:
            self._context.send(self._context.parent, want)
        elif want.chore is not None or not self._in_rounds:
            self._queue.append(want.chore)
            self._begin_next()

    def _begin_next(self) -> None:
        if self._queue and self.current is None and not self._is_closed:
            self._on_pause(self._context.rank, Pause(self._queue.popleft(), 0), ())

    def _on_pause(self, _parent: int, pause: Pause, _: object) -> None:
        self._context.send_down(pause)
        self.current, self._overdue_at = pause, self._now() + GRACE_SECONDS
        if pause.chore is None:
            self._periodic += 1
            self.has_wish = False

    def _on_still(self, speaker: int, still: Still, _: object) -> None:
        context, stills = self._context, self._stills
        stills[speaker] = still
        if len(stills) <= len(context.children):
            return
        standings = tuple(sorted(each for heard in stills.values() for each in heard.standings))
        stop = any(heard.stop for heard in stills.values())
        if context.parent is None:
            self._on_cut(speaker, Cut(standings, stop), ())
        else:
            context.send(context.parent, Still(standings, stop))

    def _on_cut(self, _parent: int, cut: Cut, _: object) -> None:
        assert self.current is not None
        self._context.send_down(cut)
        self._is_working = True
        self.chores.start(self.current.chore, cut)

    def _on_resume_message(self, *_delivery: object) -> None:
        assert self.current is not None
        self._context.send_down(Resume())
        self.asked_for += self.current.chore is not None
        self.current, self.is_overdue = None, False
        self._stills.clear()
        if must_stop := self.chores.finish():
            self.close()
        self._begin_next()
        self._on_resume(must_stop)
