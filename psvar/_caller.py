"""The door to a live job."""

import os
import threading
import weakref
from collections.abc import Callable

from psvar._errors import UsageError
from psvar._runtime.member import Member


class OneCaller:
    """Lets one thread at a time into a live job. A second is refused rather than left to wait."""

    def __init__(self, member: Member) -> None:
        self.member: Member | None = member
        self.pending: Callable[[Member], None] | None = None  # what the next call must do first
        self._lock = threading.Lock()
        self.is_inherited = False  # whether this process is a fork of the worker
        _doors.add(self)

    @property
    def is_taken(self) -> bool:
        return self._lock.locked()

    def live_member(self) -> Member:
        if self.member is None:
            raise UsageError(
                "this job has been shut down. Its variables keep their last values, but its "
                "tables are gone: pull their rows before the end. To go on, call psvar.init()."
            )
        return self.member

    def __enter__(self) -> Member:
        if self.is_inherited:
            raise UsageError(
                "this process is a child of a worker, and no part of the job. Return the result "
                "to the worker, and call psvar there."
            )
        member = self.member or self.live_member()
        if not self._lock.acquire(False):
            raise UsageError(
                "another thread of this worker is in a psvar call. A worker has one clock: call "
                "psvar from one thread, or take turns with a lock."
            )
        if self.member is None:  # another thread has just shut it down
            self._lock.release()
            self.live_member()
        if self.pending:
            pending, self.pending = self.pending, None
            try:
                pending(member)
            except BaseException:
                self._lock.release()
                raise
        return member

    def __exit__(self, *_: object) -> None:
        self._lock.release()


_doors: weakref.WeakSet[OneCaller] = weakref.WeakSet()


def _mark_as_inherited() -> None:
    for door in _doors:
        door.is_inherited = True


os.register_at_fork(after_in_child=_mark_as_inherited)
