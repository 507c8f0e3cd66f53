"""What all objects of one job share, and the guard that lets one call at a time into it."""

import functools
import os
import weakref
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, Concatenate, NoReturn, ParamSpec, Protocol, TypeVar, cast

from psvar._api.declared import Declared
from psvar._api.variables import checks
from psvar._api.variables.idle_syncs import IdleSyncs
from psvar._checkpoint.manager import CheckpointManager
from psvar._data.plan_cache import PlanCache
from psvar._engine.local_copy import Selection
from psvar._engine.local_walk import LocalWalk
from psvar._errors import Error, UsageError
from psvar._protocol.calls import Operation, Result
from psvar._runtime.interfaces import Label
from psvar._runtime.locks import new_lock
from psvar._runtime.session import Session

Arguments = ParamSpec("Arguments")
Zipped = weakref.WeakKeyDictionary[Generator[Any, None, None], LocalWalk]

TOO_LARGE = MemoryError, OverflowError
_CALLS_OF_OBSERVERS = "declare", "pull", "publish", "latest", "constant", "workers_left"


class _Ended:
    """Stands for an attribute that a context has only until its job ends."""

    def __get__(self, *_: object) -> NoReturn:
        raise UsageError(
            "this job has been shut down. Its variables keep their last values, but its "
            "tables are gone: pull their rows before the end. To go on, call psvar.init()."
        )


class Context:
    session: Session = cast(Any, _Ended())
    checkpoints: CheckpointManager = cast(Any, _Ended())

    def __init__(self, session: Session, checkpoints: CheckpointManager) -> None:
        self.lock = new_lock()
        self.is_inherited = False  # whether this process is a fork of the worker
        self.session, self.checkpoints = session, checkpoints
        self.plans = session.rank.store.plans
        self.declared = Declared(self.plans)
        self.overlap: Selection | None = None  # of a sync that has yet to be merged
        self.merges = 0
        self.finished_loops: dict[Path, int] = {}  # how many items each has had
        self.rebound: list[str] = []  # variables whose names the script has given to plain arrays
        self.split: checks.Split | None = None
        # The loops over `local` that have begun since any was first asked for a block.
        self.zipped = Zipped()
        self.idle_syncs = IdleSyncs(session)
        _contexts.add(self)

    @property
    def is_live(self) -> bool:
        return "session" in vars(self) and not self.is_inherited

    def run(self, operation: Operation[Result], call: str, subject: str = "") -> Result:
        """For any call but a sync."""
        session = self.session
        if session.is_observer and call not in _CALLS_OF_OBSERVERS:
            self.refuse_on_observer(call)
        if call == "push" and not session.rank.worker.pushed:
            self.declared.refuse_changed_optimizer()
        return session.run(operation, Label(call, subject))

    def refuse_split_update(self) -> None:
        if split := self.split:
            self.split = None
            checks.refuse_split_update(self.session, split)

    def refuse_on_observer(self, call: str) -> None:
        if self.session.is_observer:
            raise UsageError(
                f"{self.session.who} cannot call {call}: observers only read and publish. Leave it "
                "to the workers, under `if not psvar.is_observer():`."
            )

    def merge_overlap(self) -> None:
        """Ends the sync that runs beside the user's code. If a hook refuses, it stays due."""
        session, selection = self.session, self.overlap
        assert selection is not None
        try:
            self.declared.before_push(selection)
            session.run(session.worker.finish_sync(selection), Label("pull", selection.names))
        except BaseException:
            self.overlap = self.overlap if session.is_healthy else None
            raise
        self.overlap = None
        self.declared.after_pull(selection)
        self.merges += 1

    def end(self) -> Session:
        """Variables outlive the job, and must not keep its memory alive."""
        session = self.session
        del self.session, self.checkpoints
        self.plans.clear()
        self.plans = PlanCache()
        self.overlap, self.declared = None, Declared(self.plans)
        return session


class OfJob(Protocol):
    _context: Context


Owner = TypeVar("Owner", bound=OfJob)
Method = Callable[Concatenate[Owner, Arguments], Result]


def exclusive(method: Method[Owner, Arguments, Result]) -> Method[Owner, Arguments, Result]:
    """Makes a method a call of the job. It runs alone, after any overlapping sync is merged."""
    return _guarded(method, merges=True)


def beside_overlap(method: Method[Owner, Arguments, Result]) -> Method[Owner, Arguments, Result]:
    """The same for a call that touches no shared value. An overlapping sync goes on."""
    return _guarded(method, merges=False)


def _guarded(
    method: Method[Owner, Arguments, Result], merges: bool
) -> Method[Owner, Arguments, Result]:
    """A second thread is refused rather than left to wait.

    The lock is taken by `with`, which no interrupt can get between.
    """

    @functools.wraps(method)
    def call(owner: Owner, /, *args: Arguments.args, **options: Arguments.kwargs) -> Result:
        context = owner._context
        if context.is_inherited or context.lock.locked():
            _refuse_second_caller(context)
        with context.lock:
            session = context.session
            progress = session.rank.progress
            calls = progress.calls
            try:
                if merges and context.overlap is not None:
                    context.merge_overlap()
                    calls = progress.calls
                return method(owner, *args, **options)
            except Error:
                raise
            except BaseException as error:
                # The call has acted, but may not have handed over its result or noted what is due.
                if progress.calls != calls and session.is_healthy and context.is_live:
                    session.interrupt(error)
                elif isinstance(error, TOO_LARGE) and session.is_healthy:
                    raise too_large(error) from error
                raise

    return call


def too_large(error: BaseException) -> UsageError:
    return UsageError(f"a size or a number in this call is too large: {str(error) or 'no memory'}")


def _refuse_second_caller(context: Context) -> None:
    if context.is_inherited:
        raise UsageError(
            "this process is a child of a worker, and no part of the job. Return the result "
            "to the worker, and call psvar there."
        )
    raise UsageError(
        "another thread of this worker is in a psvar call. A worker has one clock: call psvar "
        "from one thread, or take turns with a lock. If you have no such thread, a signal handler "
        "or a rule has called psvar from within a call."
    )


_contexts: weakref.WeakSet[Context] = weakref.WeakSet()


def _mark_as_inherited() -> None:
    for context in _contexts:
        context.is_inherited = True


os.register_at_fork(after_in_child=_mark_as_inherited)
