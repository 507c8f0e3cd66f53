"""Closes a step of sync mode with no messages, where all ranks are workers that share memory.

Each worker posts on a board what it has pushed. If all have pushed the same variables, each folds
its shards and posts that it has. If any one differs, waits in a barrier or has left, all see that,
and close the step by messages. No post is replaced before all have acted on it.
"""

import functools
import platform
from typing import Any

import numpy as np

from psvar._node.context import Block, Context, Operation
from psvar._protocol.placement import Span
from psvar._protocol.steps import PARKED

# A worker's cells. Its step is written after what that describes.
_STEP, _CODE, _WEIGHT, _PARKED_UNTIL, _FOLDED = range(5)
_CELLS = 16  # two cache lines, so that no two workers write to one
_BY_MESSAGES = 0
# Python has no memory fence, and only these processors show writes in the order made.
_KEEPS_ORDER = platform.machine() in ("x86_64", "AMD64")


def is_possible(context: Context) -> bool:
    layout = context.layout
    return len(context.island) == layout.size and not layout.dedicated and _KEEPS_ORDER


def _spans_to_fold(context: Context, mask: int) -> list[Span]:
    """The same as in a step by messages, as each span has its own count of updates."""
    directory = context.directory
    parcels = directory.parcels(mask & ~directory.tree_mask).get(context.rank, ())
    leads = context.rank == context.layout.coordinator
    on_tree = directory.spans(mask & directory.tree_mask) if leads else []
    return [*on_tree, *(span for parcel in parcels for span in parcel.spans)]


class Board:
    def __init__(self, context: Context) -> None:
        size = context.layout.size
        _, (board,) = context.store.allocator.allocate([(size * _CELLS, np.dtype("q"), 0)])
        self._cells = board.data
        self._weights: Any = board.view(np.float64).data
        self._context = context
        self._own = context.rank * _CELLS
        self._others = [rank * _CELLS for rank in range(size) if rank != context.rank]
        self._step = self._code = self._barriers = 0
        self._share = functools.lru_cache(maxsize=64)(functools.partial(_spans_to_fold, context))

    def stand_aside(self, step: int) -> None:
        self._cells[self._own + _CODE] = _BY_MESSAGES
        self._cells[self._own + _STEP] = step

    def park(self, barriers: int | None) -> None:
        """Until that many barriers have ended, or for good."""
        self._cells[self._own + _PARKED_UNTIL] = PARKED if barriers is None else barriers

    def try_close(self, step: int, mask: int, weight: float, barriers: int) -> Operation[bool]:
        """`barriers` is how many this worker has passed."""
        cells, own = self._cells, self._own
        self._step, self._barriers = step, barriers
        self._weights[own + _WEIGHT] = weight
        cells[own + _CODE] = self._code = self._code_of(mask)
        cells[own + _STEP] = step
        if self._code == _BY_MESSAGES:
            return False
        if (verdict := self._verdict()) is None:
            yield Block(self._has_verdict, "step", step, in_memory=True)
            verdict = self._verdict()
        if not verdict:
            return False
        if spans := self._share(mask):
            self._fold(spans)
        cells[own + _FOLDED] = step
        if not self._have_all_folded():
            yield Block(self._have_all_folded, in_memory=True)
        return True

    def _code_of(self, mask: int) -> int:
        """A number that fits a cell and stands for these variables alone, if there is one."""
        if mask & self._context.directory.table_mask:
            return _BY_MESSAGES
        if not mask & (mask + 1):  # the first so many
            return -1 - mask.bit_length()
        return mask if mask <= PARKED else _BY_MESSAGES

    def _verdict(self) -> bool | None:
        cells = self._cells
        verdict: bool | None = True
        for other in self._others:
            if cells[other + _PARKED_UNTIL] > self._barriers:
                return False
            if cells[other + _STEP] != self._step:
                verdict = None
            elif cells[other + _CODE] != self._code:
                return False
        return verdict

    def _has_verdict(self) -> bool:
        return self._verdict() is not None

    def _have_all_folded(self) -> bool:
        for other in self._others:  # noqa: SIM110
            if self._cells[other + _FOLDED] < self._step:
                return False
        return True

    def _fold(self, spans: list[Span]) -> None:
        banks, weights = self._context.store.banks, self._weights[_WEIGHT::_CELLS].tolist()
        pushers, total = list(enumerate(weights)), 0.0
        for weight in weights:  # `sum` rounds otherwise in some Pythons
            total += weight
        for segment, start, stop in spans:
            bank = banks[segment]
            sums = bank.staged_sum(pushers, start, stop, bank.scratch(stop - start))
            bank.apply(start, stop, sums, total)
            bank.write_back(start, stop)
