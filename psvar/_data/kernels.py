"""The executor's inner loops, in numpy. Any other backend must give the bits that these give.

Arrays are flat and contiguous. A kernel that would make a NaN of infinities, or let an int32 wrap,
raises FloatingPointError.
"""

from collections.abc import Callable, Sequence

import numpy as np

from psvar._data import float_errors
from psvar._data.arithmetic import add, write_change
from psvar._data.dtypes import Array, DType, as_real
from psvar._data.memory import private

# One worker's part of a sum: an array, whether that holds values rather than changes, and a weight.
Term = tuple[Array, bool, float]


class Kernels:
    name = "numpy"

    def __init__(self) -> None:
        self._scratch = np.empty(0, np.uint8)
        self._views: dict[tuple[int, DType], Array] = {}

    def is_finite(self, values: Array) -> bool:
        return bool(np.isfinite(values, self._room(len(values), np.dtype(bool))).all())

    def add_changes(self, out: Array, terms: Sequence[Term], base: Array) -> Array:
        """Adds weighted changes from left to right. A value's change is value - base.

        The result is `out`, or a lone term as it stands.
        """
        settings = float_errors.current()
        try:
            float_errors.raise_if_invalid()
            try:
                return self._add_terms(out, terms, base, np.subtract)
            except FloatingPointError:  # as for an infinity that has stayed, which is no change
                return self._add_terms(out, terms, base, _careful_subtract)
        finally:
            float_errors.restore(settings)

    def add_weighted(self, out: Array, terms: Sequence[Term]) -> Array:
        """`add_changes` for terms that are no values, by the plain rules for infinities."""
        return self._add_terms(out, terms, out, np.subtract)

    def add(self, total: Array, term: Array) -> None:
        settings = float_errors.current()
        try:
            float_errors.raise_if_invalid()
            add(total, term, total)
        finally:
            float_errors.restore(settings)

    def add_mean(self, values: Array, total: Array, divisor: float) -> None:
        if divisor != 1:
            # numpy divides a complex number through a reciprocal, which rounds twice.
            mean = self._room(len(total), total.dtype)
            np.divide(as_real(total), divisor, as_real(mean))
            total = mean
        self.add(values, total)

    def _add_terms(
        self, out: Array, terms: Sequence[Term], base: Array, subtract: Callable[..., object]
    ) -> Array:
        total = None
        for term, is_value, weight in terms:
            if is_value or weight != 1 or term.dtype != out.dtype:
                room = self._room(len(out), out.dtype) if total is out else out  # if it is free
                if term.dtype != out.dtype:  # a change is rounded to the variable's type first
                    if is_value:
                        subtract(term, base, term := np.empty_like(term))
                    room[...], term = term, room
                elif is_value:
                    subtract(term, base, term := room)
                if weight != 1:
                    np.multiply(as_real(term), weight, as_real(term := room))
            total = term if total is None else add(total, term, out)
        assert total is not None
        return total

    def _room(self, size: int, dtype: DType) -> Array:
        """Valid until the next call."""
        if (view := self._views.get((size, dtype))) is None:
            if len(self._scratch) < size * dtype.itemsize or len(self._views) > 1024:
                nbytes = max(size * dtype.itemsize, len(self._scratch))
                self._scratch, self._views = private(nbytes, np.dtype(np.uint8), 2560), {}
            view = self._views[size, dtype] = self._scratch[: size * dtype.itemsize].view(dtype)
        return view


def _careful_subtract(value: Array, base: Array, out: Array) -> None:
    write_change(out, value, base)
