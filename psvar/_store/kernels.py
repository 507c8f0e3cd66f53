"""Array arithmetic, in place, with no temporary larger than a block or a chunk."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from psvar._store import float_errors
from psvar._store.dtypes import Array, as_real

_BLOCK_BYTES = 128 << 10
# Closer than this to a whole number, a carried remainder is one: 1/3 + 1/3 + 1/3 makes 1.
_CARRY_TOLERANCE = 1e-9


def blocks(*arrays: Array) -> Iterator[tuple[Array, ...]]:
    """Cuts arrays of one shape, with any strides, into matching views that fit the cache."""
    first = arrays[0]
    if first.nbytes <= _BLOCK_BYTES:
        yield arrays
    elif (rows := _BLOCK_BYTES * len(first) // first.nbytes) == 0:
        for row in zip(*arrays, strict=True):
            yield from blocks(*row)
    else:
        for start in range(0, len(first), rows):
            yield tuple(array[start : start + rows] for array in arrays)


def write_change(out: Array, value: Array, last: Array) -> None:
    """out = value - last, and `out` may be `last`. An infinity that stayed is no change."""
    settings = float_errors.raise_if_invalid()
    try:
        np.subtract(value, last, out)
    except FloatingPointError:
        _forgive_infinities(out, value)
    finally:
        float_errors.restore(settings)


def write_changes(work: Iterable[tuple[Array, Array, Array]]) -> None:
    """`write_change` for each, at less cost."""
    settings = float_errors.raise_if_invalid()
    try:
        for out, value, last in work:
            try:
                np.subtract(value, last, out)
            except FloatingPointError:
                _forgive_infinities(out, value)
    finally:
        float_errors.restore(settings)


def _forgive_infinities(out: Array, value: Array) -> None:
    if out.dtype.kind == "c":
        _forgive_infinities(out.real, value.real)
        _forgive_infinities(out.imag, value.imag)
        return
    with np.errstate(all="ignore"):
        for change, new in blocks(out, value):
            change[np.isnan(change) & np.isinf(new)] = 0


def changes(value: Array, last: Array, *beside: Array) -> Iterator[tuple[Array, ...]]:
    """Yields value - last block by block, each with the matching blocks of `beside`."""
    for new, old, *others in blocks(value, last, *beside):
        change = np.empty_like(old)
        write_change(change, new, old)
        yield change, *others


def rebase(value: Array, old: Array, new: Array) -> None:
    """value = new + (value - old)"""
    for change, target, base in changes(value, old, value, new):
        np.add(base, change, target)


def add_delta(out: Array, delta: Array) -> None:
    """Rounds the delta to the variable's type first, as a push that stands alone does."""
    for total, part in blocks(out, delta):
        total += part.astype(total.dtype, copy=False)


def differ(a: Array, b: Array) -> bool:
    unequal = ((x, y) for x, y in blocks(a, b) if not (x == y).all())
    return any(((x != y) & ((x == x) | (y == y))).any() for x, y in unequal)


def add_up(terms: Iterable[Array], out: Array) -> Array:
    """Adds the terms from left to right. The result is `out`, or the term if there is one only."""
    remaining = iter(terms)
    total = next(remaining)
    for term in remaining:
        total = np.add(total, term, out)
    return total


def apply_sum(values: Array, total: Array) -> None:
    np.add(values, total, values, casting="unsafe")


def apply_mean(values: Array, total: Array, divisor: float) -> None:
    # numpy divides a complex number through a reciprocal, which rounds twice.
    values, total = as_real(values), as_real(total)
    apply_sum(values, total if divisor == 1 else total / divisor)


def apply_integer_mean(values: Array, total: Array, divisor: float, carry: Array) -> None:
    """Keeps `values` at the floor of the exact running mean, and the fraction in `carry`."""
    quotient: Any
    quotient, remainder = np.divmod(total, divisor)
    carry += remainder / divisor
    whole = np.floor(carry + _CARRY_TOLERANCE)
    carry -= whole
    carry[carry < _CARRY_TOLERANCE] = 0
    values += (quotient + whole).astype(values.dtype)
