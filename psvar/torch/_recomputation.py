"""Gives a forward pass that activation checkpointing repeats the rows that it saw the first time.

A second pull would end the step in the middle of the backward pass, and outside sync mode it would
also see other workers' pushes. So each checkpointed region remembers its lookups. torch has no
interface that tells which region is running, but the call stack holds an object for each. That
object is the same in both passes and dies with the region's graph, and so do the rows.
"""

import sys
import weakref
from collections.abc import Hashable
from types import FrameType

import torch
import torch.utils.checkpoint

from psvar._adapting import batches

_METHODS = ("forward", "backward")
_TORCH_CHECKPOINT = vars(torch.utils.checkpoint)

_rows: weakref.WeakKeyDictionary[object, dict[Hashable, torch.Tensor]] = weakref.WeakKeyDictionary()


def recall(keys: batches.Keys, regions: list[object]) -> torch.Tensor | None:
    """The rows that one of these regions has seen for these keys."""
    found = (_rows.get(region, {}).get(keys.identity()) for region in regions)
    return next((rows for rows in found if rows is not None), None)


def remember(keys: batches.Keys, rows: torch.Tensor, regions: list[object]) -> None:
    for region in regions:
        _rows.setdefault(region, {})[keys.identity()] = rows


def running_regions() -> list[object]:
    """The regions around the caller, the innermost first, out to the one that is being repeated."""
    regions, is_repeated = [], False
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_repeated:
        if frame.f_code.co_name in _METHODS or frame.f_globals is _TORCH_CHECKPOINT:
            region, is_repeated = _region_of(frame)
            if region is not None:
                regions.append(region)
        frame = frame.f_back
    return regions


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _region_of(frame: FrameType) -> tuple[object, bool]:
    # Reading f_locals keeps a frame's old tensors alive, so the code is looked at first.
    code = frame.f_code
    if code.co_name in _METHODS and code.co_varnames[:1] == ("ctx",):
        # A reentrant checkpoint, torch's or another library's, is an autograd.Function.
        ctx = frame.f_locals.get("ctx")
        if isinstance(ctx, torch.autograd.function.FunctionCtx):
            return ctx, code.co_name == "backward"
    elif frame.f_globals is _TORCH_CHECKPOINT:
        if code.co_name == "unpack_hook":
            return frame.f_locals.get("frame"), True
        if "gen" in code.co_varnames:  # the generator that sets up a non-reentrant checkpoint
            setup = getattr(frame.f_locals.get("gen"), "gi_frame", None)
            return setup and setup.f_locals.get("new_frame"), False
    return None, False
