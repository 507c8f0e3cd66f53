"""The executor's inner loops, in numpy. The compiled core must give the bits that these give.

Arrays are flat and contiguous. A kernel that would make a NaN of infinities, or let a variable
wrap, raises FloatingPointError.
"""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from psvar._data import arithmetic, float_errors
from psvar._data.dtypes import Array, as_real

# One worker's part of a sum: an array, whether that holds values rather than changes, and a weight.
Term = tuple[Array, bool, float]


def add_changes(out: Array, terms: Sequence[Term], base: Array) -> Array:
    """`add_terms`, by the rules of variables for infinities."""
    settings = float_errors.current()
    try:
        float_errors.raise_if_invalid()
        if base.dtype.kind != "i":
            with contextlib.suppress(FloatingPointError):  # as for an infinity that has stayed
                return add_terms(out, terms, base)
        return add_terms(out, terms, base, arithmetic.subtract, arithmetic.add)
    finally:
        float_errors.restore(settings)


def add_terms(
    out: Array,
    terms: Sequence[Term],
    base: Array,
    subtract: Callable[..., object] = np.subtract,
    add: Callable[..., Array] = np.add,
) -> Array:
    """Adds weighted changes from left to right. A value's change is value - base.

    The result is `out`, or a lone term as it stands.
    """
    total = None
    for term, is_value, weight in terms:
        if is_value or weight != 1 or term.dtype != out.dtype:
            room = np.empty_like(out) if total is out else out  # if it is free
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


def add(values: Array, total: Array, divisor: float = 1) -> None:
    if divisor != 1:  # numpy divides a complex number through a reciprocal, which rounds twice
        np.divide(as_real(total), divisor, as_real(total := np.empty_like(total)))
    settings = float_errors.current()
    try:
        float_errors.raise_if_invalid()
        arithmetic.add(values, total, values)
    finally:
        float_errors.restore(settings)
