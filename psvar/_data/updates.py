"""How the combined pushes change the values, for variables and tables alike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data import arithmetic, kernels
from psvar._data.compiled_rules import FusedRule
from psvar._data.dtypes import Array, DType, as_real, sum_dtype


def state_dtypes(dtype: DType, mean: bool, slots: int | None) -> list[DType]:
    """The arrays kept beside the values: an optimizer's `slots`, or an integer mean's remainder."""
    if slots is not None:
        return [sum_dtype(dtype, mean)] * slots
    return [np.dtype(np.float64)] if mean and dtype.kind in "iu" else []


class Update:
    def __init__(self, dtype: DType, reduce: str, optimizer: Any = None, core: Any = None) -> None:
        self.mean = reduce == "mean"
        self.extreme = arithmetic.EXTREMES.get(reduce)
        self.optimizer = optimizer
        self.sum_dtype = dtype if self.extreme else sum_dtype(dtype, self.mean)
        self.rate = getattr(optimizer, "lr", None)  # a number, a schedule, or None
        self.new_rate: float | None = None  # where one has replaced the declared rate
        self.pushed_rate: float | None = None  # that of a table's update under way, if it has one
        self.compensation: float = getattr(optimizer, "_compensation", 0)
        self.fused = FusedRule.of(core, optimizer, dtype)

    @property
    def is_linear(self) -> bool:
        """Whether a change may be applied in parts. Any other rule must see it once, and whole."""
        return self.optimizer is None or bool(getattr(self.optimizer, "_is_linear", False))

    def set_rate(self, rate: float | None) -> None:
        """None goes back to the declared one."""
        self.new_rate = rate
        self.rate = getattr(self.optimizer, "lr", None) if rate is None else rate

    def rate_after(self, updates: int) -> float:
        if self.pushed_rate is not None:
            return self.pushed_rate
        rate = self.rate(updates) if callable(self.rate) else self.rate
        return math.nan if rate is None else float(rate)

    def apply(
        self,
        values: Array,
        total: Array,
        divisor: float,
        state: Sequence[Array],
        count: Any = 0,
        earlier_updates: int = 0,
    ) -> None:
        """Only a mean is divided. `count` includes this update; schedules see the earlier ones."""
        total = total.astype(self.sum_dtype, copy=False)
        if self.optimizer is not None:
            lr, divisor = self.rate_after(earlier_updates), divisor if self.mean else 1
            if self.fused and values.ndim == 1 and self.fused.takes(lr, divisor):
                self.fused.update_piece([values, *state], total, divisor, count, lr)
                return
            working = values.astype(self.sum_dtype, copy=False)
            state = [as_real(array) for array in state]
            self.optimizer.update(as_real(working), as_real(total) / -divisor, state, count, lr)
            if working is not values:
                values[...] = working
        elif self.extreme:
            self.extreme(values, total, out=values)
        elif self.mean and state:
            arithmetic.apply_integer_mean(values, total, divisor, state[0])
        else:
            kernels.add(values.reshape(-1), total.reshape(-1), divisor if self.mean else 1)

    def compensated(self, change: Array, values: Array, pulled: Array) -> Array:
        """Corrects a change, which is minus a gradient, for how far the values have moved since."""
        change = change.astype(self.sum_dtype)
        drift = as_real(np.empty_like(change))
        arithmetic.write_change(drift, as_real(values), as_real(pulled))
        real = as_real(change)
        real -= self.compensation * real * real * drift
        return change
