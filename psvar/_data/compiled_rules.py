"""Runs the built-in optimizers in the compiled core, in one pass over values and state."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data.dtypes import Array, DType

# Beside a number that float32 cannot hold, numpy 1 computes in float64.
_LARGEST_SETTING = 1e18


class RuleKind(enum.IntEnum):
    SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM, ADAMW, ROW_ADAGRAD, FTRL = range(8)


class CompiledRule(NamedTuple):
    """An optimizer, as `_native/optimizers.c` takes it."""

    kind: RuleKind
    weight_decay: float
    settings: tuple[float, ...]
    # Adam's two factors, from the counts and the rate. numpy's powers and C's differ in their bits.
    corrections: Callable[[Any, float], tuple[Any, Any]] | None = None


class FusedRule:
    def __init__(self, core: Any, rule: CompiledRule, dtype: DType, counts: bool) -> None:
        self._counts = counts
        self._core = core
        self._numbers = (rule.kind, rule.weight_decay, *rule.settings, 0, 0, 0)[:6]
        self._corrections = rule.corrections
        self.joins_arrays = rule.corrections is None  # whether a tuple may stand for an array
        self._real = np.empty(0, dtype).real.dtype

    @classmethod
    def of(cls, core: Any, optimizer: Any, dtype: DType) -> "FusedRule | None":
        rule: CompiledRule | None = getattr(optimizer, "_compiled_rule", None)
        if core and rule and dtype.char in "fdFD" and cls.takes(rule.weight_decay, *rule.settings):
            return cls(core, rule, dtype, optimizer._needs_count)
        return None

    @staticmethod
    def takes(*numbers: float) -> bool:
        """The rate of a rule that has none is NaN."""
        return not any(abs(number) >= _LARGEST_SETTING for number in numbers)

    def update_piece(
        self, arrays: Sequence[Array], total: Array, divisor: float, count: int, lr: float
    ) -> None:
        """`arrays` are the flat values and state of a piece of a variable."""
        rows = tuple(array[None] for array in arrays)
        factors = self._corrections and np.array([self._corrections(count, lr)], self._real)
        self._core.update_rows(
            self._numbers, lr, divisor, rows, None, None, total[None], None, factors
        )

    def update_rows(
        self,
        arrays: Sequence[Any],
        slots: Array,
        totals: tuple[Any, Array | None],
        divisor: float,
        lr: float,
    ) -> None:
        """`arrays` are a shard's values, state and counts. `totals` are (rows, which of them)."""
        *rows, counts = arrays
        factors = None
        if self._corrections:
            pair = self._corrections(counts.take(slots, axis=0) + 1, lr)
            factors = np.concatenate(pair, axis=1, dtype=self._real)
        counted = counts if self._counts else None
        self._core.update_rows(
            self._numbers, lr, divisor, tuple(rows), counted, slots, *totals, factors
        )
