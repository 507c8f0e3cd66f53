"""The current job of this process: joining it, and making sure that it ends."""

import contextlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from psvar._errors import Error, Preempted, UsageError
from psvar._job import Job
from psvar._node import options
from psvar._runtime import exits, startup
from psvar._runtime.member import Member
from psvar._transport import library


class Lifecycle:
    def __init__(self) -> None:
        self._job: Job | None = None
        self._member: Member | None = None
        self._joining = threading.Lock()
        self._hooks: set[str] = set()
        startup.guard_early()
        os.register_at_fork(after_in_child=self._forget_parent)

    @property
    def job(self) -> Job:
        if self._job is None:
            raise UsageError("there is no job yet. Call psvar.init() first.")
        return self._job

    def join(self, arguments: Mapping[str, Any], comm: Any, servers_exit: bool) -> Job | None:
        """Returns None on a dedicated server, once the job is over."""
        if not self._joining.acquire(blocking=False):
            raise UsageError("another thread is in psvar.init. Call it from one thread only.")
        try:
            member = self._member = self._connect(arguments, comm, servers_exit)
            self._job = Job(member) if member.is_worker else None
        finally:
            self._joining.release()
        if not member.is_worker:
            member.leave()
            member.raise_if_preempted()
        return self._job

    def shutdown(self) -> None:
        if self._job:
            self._job.shutdown()

    def _connect(self, arguments: Mapping[str, Any], comm: Any, servers_exit: bool) -> Member:
        use_mpi = startup.wants_mpi(comm)
        if "exit" not in self._hooks:
            self._hooks.add("exit")
            exits.at_exit(self._end)
        settings = options.resolve(arguments, os.environ)
        connection = None if use_mpi else startup.alone(settings)  # which may refuse the options
        self._make_way()
        connection = connection or startup.over_mpi(settings, comm, servers_exit)
        if use_mpi and "finalize" not in self._hooks:
            self._hooks.add("finalize")
            library.before_finalize(self._end)
        return Member(connection, settings)

    def _make_way(self) -> None:
        if self._member is None:
            return
        if self._job and self._job._is_live and self._member.layout.size > 1:
            raise UsageError("psvar.init was already called. Call psvar.shutdown() first.")
        with contextlib.suppress(Preempted):  # the program has got to its end, or goes on anyway
            self.shutdown()
        self._member.finish()
        if self._member.is_lost:
            raise Error("the last job stalled or was interrupted, so no new one can start.")
        if self._member.servers_exit:
            raise UsageError(
                "psvar.init cannot start another job: the dedicated servers of the last one have "
                "exited. Use psvar.run(main, ...), which keeps them for the next job."
            )

    def _end(self) -> None:
        """As the process or its MPI ends."""
        if self._member is None:
            return
        with contextlib.suppress(Preempted):  # the program has got to its end, or goes on anyway
            self.shutdown()
        self._member.finish()
        if self._member.is_lost:
            who = self._member.layout.describe(self._member.rank)
            exits.abort(
                1, f"psvar: {who} exits after a stall or an interrupted call. Ending the job."
            )

    def _forget_parent(self) -> None:
        """A forked child may still ask its parent's job for its ids, but must never end it."""
        self._member = None
        self._joining = threading.Lock()
