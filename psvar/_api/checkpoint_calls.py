"""A worker's `save`, `load` and `resume`: checks the arguments, and takes part."""

import json
import math
import numbers
from typing import Any

import numpy as np

from psvar._api import checks
from psvar._api.context import Context
from psvar._checkpoint.reader import checked_path
from psvar._checkpoint.requests import (
    LoadRequest,
    LoopRequest,
    Outcome,
    Request,
    ResumeRequest,
    SaveRequest,
)
from psvar._errors import CheckpointError, UsageError, echo_if
from psvar._protocol.calls import Call
from psvar._protocol.messages import BeginLoop
from psvar._runtime.options import is_integer

_DEEPEST_EXTRA = 100  # well within what pickle and json can recurse through


def save(context: Context, path: Any, extra: Any) -> None:
    take_part(context, "save", SaveRequest(checked_path(path), _as_json(extra)))


def load(context: Context, path: Any, strict: bool) -> Any:
    return take_part(context, "load", LoadRequest(checked_path(path), bool(strict))).extra


def resume_request(
    path: Any, every: Any, seconds: Any, keep: Any, strict: bool, background: bool
) -> ResumeRequest:
    if every is not None and not (is_integer(every) and every >= 1):
        raise UsageError(f"every={every!r} is not valid. Pass a whole number, 1 or more.")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise UsageError(f"seconds={seconds!r} is not valid. Pass a number above 0.")
    if not (is_integer(keep) and keep >= 1):
        raise UsageError(f"keep={keep!r} is not valid. Pass a number of checkpoints, 1 or more.")
    every, seconds = every and int(every), float(seconds or math.inf)
    return ResumeRequest(
        checked_path(path), bool(strict), every, seconds, int(keep), bool(background)
    )


def take_part(context: Context, kind: str, request: Request) -> Outcome:
    session, declared, call = context.session, context.declared, Call(kind)
    context.refuse_on_observer(kind)
    declared.before_push(everything := declared.select())
    if isinstance(request, SaveRequest):
        checks.warn_of_unsynced_changes(session, "saves")
    task = BeginLoop(request) if isinstance(request, LoopRequest) else request
    context.run(session.worker.checkpoint(call, task), kind)
    # The manager must not keep a loop's arrays.
    outcome, context.checkpoints.outcome = context.checkpoints.outcome, Outcome()
    if outcome.has_changed_values:
        context.run(session.worker.refetch(call), kind)
        for waiting in declared.waiting.values():
            waiting.drop()
        declared.after_pull(everything)
    if outcome.error:
        raise echo_if(session.worker.id != 0, CheckpointError(outcome.error))
    return outcome


def _depth(item: Any) -> int:
    depth, level = 0, [item]
    while level := [each for each in level if isinstance(each, list | dict)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def _as_json(extra: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray) and item.dtype.kind in "biufU":
            return item.astype(float).tolist() if item.dtype.kind == "f" else item.tolist()
        raise TypeError(f"it holds a {type(item).__name__}")

    try:
        if _depth(data := json.loads(json.dumps(extra, default=plain))) > _DEEPEST_EXTRA:
            raise ValueError(f"it is nested more than {_DEEPEST_EXTRA} deep")
        return data
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"extra cannot be saved as JSON: {error}. Pass numbers, strings, None, and lists or "
            "dicts of them."
        ) from None
