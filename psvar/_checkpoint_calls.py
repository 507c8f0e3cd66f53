"""A worker's `save`, `load` and `resume`: checks the arguments, and joins the job's pause."""

import json
import math
import numbers
from typing import Any

import numpy as np

from psvar import _guards
from psvar._checkpoint.reader import checked_path
from psvar._checkpoint.requests import LoadRequest, Outcome, Request, ResumeRequest, SaveRequest
from psvar._declared import Declared
from psvar._errors import CheckpointError, UsageError
from psvar._node.options import is_integer
from psvar._protocol.messages import Call
from psvar._runtime.member import Member


def save(member: Member, declared: Declared, path: Any, extra: Any) -> None:
    _take_part(member, declared, "save", SaveRequest(checked_path(path), _as_json(extra)))


def load(member: Member, declared: Declared, path: Any, strict: bool) -> Any:
    return _take_part(member, declared, "load", LoadRequest(checked_path(path), bool(strict))).extra


def resume(member: Member, declared: Declared, request: ResumeRequest) -> int:
    member.keeper.listen_for_signal()
    _take_part(member, declared, "resume", request)
    return member.keeper.first_step + member.worker.clock


def resume_request(path: Any, every: Any, seconds: Any, keep: Any, strict: bool) -> ResumeRequest:
    if every is not None and not (is_integer(every) and every >= 1):
        raise UsageError(f"every={every!r} is not valid. Pass a number of steps, 1 or more.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise UsageError(f"seconds={seconds!r} is not valid. Pass a number above 0.")
    if not (is_integer(keep) and keep >= 1):
        raise UsageError(f"keep={keep!r} is not valid. Pass a number of checkpoints, 1 or more.")
    every, seconds = every and int(every), float(seconds or math.inf)
    return ResumeRequest(checked_path(path), bool(strict), every, seconds, int(keep))


def _take_part(member: Member, declared: Declared, kind: str, request: Request) -> Outcome:
    worker, everything, call = member.worker, declared.select(), Call(kind)
    declared.before_push(everything)
    changed = _guards.with_local_changes(member)
    if isinstance(request, SaveRequest):
        _guards.warn_of_unsynced_changes(member, changed, "saves")
    member.run(worker.meet_for_chore(call, request, everything.mask & ~changed.mask))
    outcome = member.keeper.outcome
    if outcome.has_changed_values:
        member.run(worker.refetch(call))
        declared.after_pull(everything)
    if outcome.error:
        raise _failure(outcome.error, is_echo=worker.id != 0)
    return outcome


def _failure(text: str, is_echo: bool) -> CheckpointError:
    """Held by the frame that raises it, it would form a cycle that keeps the job's memory."""
    error = CheckpointError(text)
    error._echo = is_echo
    return error


def _as_json(extra: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray) and item.dtype.kind in "biufU":
            return item.astype(float).tolist() if item.dtype.kind == "f" else item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        return json.loads(json.dumps(extra, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"extra cannot be saved as JSON: {error}. Pass numbers, strings, None, and lists or "
            "dicts of them."
        ) from None
