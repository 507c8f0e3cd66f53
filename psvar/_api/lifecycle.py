"""The current job of this process: joining it, and making sure that it ends."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from psvar._api.context import Context
from psvar._api.job import Job
from psvar._checkpoint.manager import CheckpointManager
from psvar._data.store import Store
from psvar._errors import Error, Preempted, UsageError
from psvar._runtime import exits, locks, options, startup
from psvar._runtime.session import Session
from psvar._trace.tracer import Tracer
from psvar._transport import library


class _NoContext:
    def __get__(self, *_: object) -> Context:
        raise UsageError("there is no job yet. Call psvar.init() first.")


class _CurrentJob(Job):
    """Its methods are the functions of `psvar`. Each new job lends it its context."""

    __module__ = "psvar"
    _context: Any = _NoContext()

    def __init__(self) -> None:
        pass

    def __reduce__(self) -> str:
        """So that they pickle by name, as functions do."""
        return "_current"


class Lifecycle:
    def __init__(self) -> None:
        self.front: Job = _CurrentJob()
        self._job: Job | None = None
        self._session: Session | None = None
        self._joining = locks.new_lock()
        self._hooks: set[str] = set()
        startup.guard_early()
        os.register_at_fork(after_in_child=self._forget_parent)

    def live_job(self) -> Job | None:
        return self._job if self._job and self._job._context.is_live else None

    def join(self, arguments: Mapping[str, Any], servers_exit: bool) -> Job | None:
        """Returns None on a dedicated server, once the job is over."""
        if self._joining.locked():
            raise UsageError("another thread is in psvar.init. Call it from one thread only.")
        with self._joining:
            session, checkpoints = self._connect(arguments, servers_exit)
            job = Job(Context(session, checkpoints)) if session.runs_script else None
            self._session, self._job = session, job
            vars(self.front).clear()
            vars(self.front).update(vars(job) if job else {})
        if session.is_observer:  # the workers decide what comes of the signal
            checkpoints.listen_for_signal()
        if not session.runs_script:
            session.leave()
            session.raise_if_incomplete()
        return job

    def shutdown(self) -> None:
        if self._job:
            self._job.shutdown()

    def _connect(
        self, arguments: Mapping[str, Any], servers_exit: bool
    ) -> tuple[Session, CheckpointManager]:
        use_mpi = startup.wants_mpi(comm := arguments["comm"])
        if "exit" not in self._hooks:
            self._hooks.add("exit")
            exits.at_exit(self._end)
        settings = options.resolve(arguments, os.environ)
        connection = None if use_mpi else startup.alone(settings, Tracer)  # it may refuse
        self._make_way()
        connection = connection or startup.over_mpi(settings, comm, servers_exit, Tracer)
        if use_mpi and "finalize" not in self._hooks:
            self._hooks.add("finalize")
            library.before_finalize(self._end)
        store = Store(connection.rank, connection.membership, settings, connection.memory)
        checkpoints = CheckpointManager(store)
        return Session(connection, store, checkpoints), checkpoints

    def _make_way(self) -> None:
        if self._session is None:
            return
        if self.live_job() and self._session.membership.size > 1:
            raise UsageError("psvar.init was already called. Call psvar.shutdown() first.")
        with contextlib.suppress(Preempted):  # the program has got to its end, or goes on anyway
            self.shutdown()
        self._session.finish()
        if self._session.is_lost:
            raise Error("the last job stalled or was interrupted, so no new one can start.")
        if self._session.servers_exit:
            raise UsageError(
                "psvar.init cannot start another job: the dedicated servers of the last one have "
                "exited. Use psvar.run(main, ...), which keeps them for the next job."
            )

    def _end(self) -> None:
        """As the process or its MPI ends."""
        if self._session is None:
            return
        with contextlib.suppress(Preempted):  # the program has got to its end, or goes on anyway
            self.shutdown()
        self._session.finish()
        if self._session.is_lost:
            who = self._session.who
            exits.abort(1, f"psvar: {who} exits after a stall or an interrupted call.")

    def _forget_parent(self) -> None:
        """A forked child may still ask its parent's job for its ids, but must never end it."""
        self._session = None
        self._joining = locks.new_lock()
