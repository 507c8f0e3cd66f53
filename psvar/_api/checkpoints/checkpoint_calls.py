"""A worker's `save` and `load`, and its part in any task of the checkpoints."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from psvar._api.checkpoints.entries import Entries
from psvar._api.checkpoints.storable import decoded, section
from psvar._api.context import Context
from psvar._api.refusals import refusing_on_all
from psvar._checkpoint.loop_state import EXTRA_PREFIX, Snapshot
from psvar._checkpoint.reader import checked_path
from psvar._checkpoint.requests import LoadRequest, LoopRequest, Outcome, SaveRequest
from psvar._errors import UsageError, echo_if
from psvar._protocol import wording
from psvar._protocol.calls import Call
from psvar._runtime.options import is_integer

_DEFAULT_SECONDS = 600


def save(context: Context, path: Any, extra: Any, state: Any, local: Any) -> None:
    checkpoints = context.checkpoints
    with refusing_on_all(context, "save", ""):
        request = SaveRequest(checked_path(path))
        checkpoints.snapshot = _snapshot(context, extra, Entries(state, local))
    try:
        take_part(context, Call("save"), request)
    finally:
        checkpoints.snapshot = None


def _snapshot(context: Context, extra: Any, entries: Entries) -> Snapshot:
    declared = context.declared
    declared.before_push(declared.select())
    if names := [repr(name) for name, copy in declared.copies.items() if copy.has_changed]:
        raise UsageError(
            f"the save would leave out local changes that were never synced, to "
            f"{wording.some(names, 5)}. Call psvar.sync() first, or pull() to discard them."
        )
    entries.check(context, has_loaded=False)
    sections = entries.sections(context.session.worker.id)
    return Snapshot(sections | {"extra": section(EXTRA_PREFIX, {"extra": extra})})


def load(context: Context, path: Any, state: Any, local: Any, strict: bool) -> Any:
    with refusing_on_all(context, "load", ""):
        entries = Entries(state, local)
        entries.values()  # which refuses what cannot be restored
        request = _load_request(path, entries, strict)
    outcome = take_part(context, Call("load"), request)
    assert outcome.manifest
    restore_entries(context, entries, outcome)
    return decoded({"extra": outcome.manifest.extra}, outcome.arrays)["extra"]


def _load_request(path: Any, entries: Entries, strict: bool) -> LoadRequest:
    state, local = map(tuple, entries.given.values())
    return LoadRequest(checked_path(path), bool(strict), state, local)


def loop_request(
    path: Any, entries: Entries, strict: bool, every: Any, seconds: Any, keep: Any, background: bool
) -> LoopRequest:
    if every is not None and not (is_integer(every) and every >= 1):
        raise UsageError(f"every={every!r} is not valid. Pass a whole number, 1 or more.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds > 0):  # type: ignore[operator]
        raise UsageError(f"seconds={seconds!r} is not valid. Pass a number above 0.")
    if not (is_integer(keep) and keep >= 1):
        raise UsageError(f"keep={keep!r} is not valid. Pass a number of checkpoints, 1 or more.")
    seconds = float(min(seconds or (math.inf if every else _DEFAULT_SECONDS), 1e300))
    load = _load_request(path, entries, strict)
    return LoopRequest(load, every and int(every), seconds, int(keep), bool(background))


def take_part(context: Context, call: Call, task: object) -> Outcome:
    session, declared = context.session, context.declared
    declared.before_push(everything := declared.select())
    context.run(session.worker.checkpoint(call, task), call.kind)
    # The manager must not keep the entries' arrays.
    outcome, context.checkpoints.outcome = context.checkpoints.outcome, Outcome()
    if outcome.has_changed_values:
        context.run(session.worker.refetch(call), call.kind)
        for waiting in declared.waiting.values():
            waiting.drop()
        declared.after_pull(everything)
    if outcome.error:
        try:
            raise echo_if(session.worker.id != 0, outcome.error)
        finally:
            del outcome  # or the error's traceback would hold the error, and the job's memory
    return outcome


def restore_entries(
    context: Context, entries: Entries, outcome: Outcome, then: Callable[[], None] | None = None
) -> None:
    """The shared values come after the entries, as a model may be both."""
    saved, session, everything = outcome.manifest, context.session, context.declared.select()
    assert saved
    is_alike = len(saved.worker_steps) == len(session.membership.workers)
    if then or any(entries.given.values()):
        try:
            entries.restore(saved, session.worker.id if is_alike else None, outcome)
        finally:
            for copy in everything.copies:
                copy.value[...] = copy.last
            if then:
                then()
            context.declared.after_pull(everything)
    entries.check(context, has_loaded=True)
