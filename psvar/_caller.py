"""The door to a live job."""

import os
import threading
import weakref
from collections.abc import Callable

from psvar._errors import Error, UsageError
from psvar._runtime.member import Member


class OneCaller:
    """Lets one thread at a time into a live job. A second is refused rather than left to wait."""

    def __init__(self, member: Member) -> None:
        self.member: Member | None = member
        self.pending: Callable[[Member], None] | None = None  # the next call does it first
        self._lock = threading.Lock()
        self._runs_before = 0  # `member.runs.count` when the call under way began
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
                "psvar from one thread, or take turns with a lock. If you have no such thread, a "
                "signal handler or a rule has interrupted a call."
            )
        if self.member is None:  # another thread has just shut it down
            self._lock.release()
            self.live_member()
        self._runs_before = member.runs.count
        if self.pending:
            try:
                self.pending(member)
            except BaseException as error:
                if not member.is_healthy:
                    self.pending = None
                self.__exit__(None, error, None)
                raise
            self._runs_before = member.runs.count
        return member

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            if error is not None and not isinstance(error, Error):
                self._end_job_if_half_way(error)
        finally:
            self._lock.release()

    def _end_job_if_half_way(self, error: BaseException) -> None:
        """The call has acted, but may not have handed over its result or noted what is due."""
        member = self.member
        if member and member.is_healthy and member.runs.count != self._runs_before:
            member.interrupt(error)


_doors: weakref.WeakSet[OneCaller] = weakref.WeakSet()


def _mark_as_inherited() -> None:
    for door in _doors:
        door.is_inherited = True


os.register_at_fork(after_in_child=_mark_as_inherited)
