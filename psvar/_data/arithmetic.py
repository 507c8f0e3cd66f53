"""Array arithmetic on any strides, in place, with no temporary larger than a block."""

from collections.abc import Iterator

import numpy as np

from psvar._data import float_errors
from psvar._data.dtypes import Array, DType, as_real

EXTREMES: dict[str, np.ufunc] = {"min": np.minimum, "max": np.maximum}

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


def identity(dtype: DType, op: str) -> Array:
    """What changes no bit of a sum, a minimum or a maximum. For floats, zero would."""
    if op not in EXTREMES:
        return np.array(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0).astype(dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min, dtype)
    return np.array(op == "min" if dtype.kind == "b" else np.inf if op == "min" else -np.inf, dtype)


def write_change(out: Array, value: Array, last: Array) -> None:
    """out = value - last, and `out` may be `last`. An infinity that stayed is no change."""
    settings = float_errors.current()
    try:
        float_errors.raise_if_invalid()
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
    """value = new + (value - old). An infinity that has been replaced stays replaced."""
    for change, target, base, before in changes(value, old, value, new, old):
        if np.isfinite(change).all():
            np.add(base, change, target)
        else:
            is_replaced = ~np.isfinite(before) & (target == target) & (target != before)
            is_kept = ~np.isfinite(before) & ~is_replaced
            target[...] = np.where(is_replaced, target, np.where(is_kept, base, base + change))


def add(first: Array, second: Array, out: Array) -> Array:
    """numpy lets integers wrap. That raises FloatingPointError here."""
    if out.dtype.kind == "i":
        refuse_wrap(first, second)
    np.add(first, second, out, casting="unsafe")
    return out


def subtract(value: Array, last: Array, out: Array) -> None:
    """`write_change`, with the same for integers."""
    if out.dtype.kind == "i":
        for new, old in blocks(value, last):
            refuse_wrap(~new, old)  # whose sum is ~(new - old)
    write_change(out, value, last)


def refuse_wrap(first: Array, second: Array) -> None:
    """If their sum does not fit the dtype of the first."""
    limit = 1 << 8 * first.itemsize - 1
    if not first.size or largest(first) + largest(second) < limit:
        return
    total = np.add(first, second, dtype=np.int64)
    if (((first ^ total) & (second ^ total) < 0) | (total != total.astype(first.dtype))).any():
        raise FloatingPointError


def largest(integers: Array) -> int:
    """In magnitude."""
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0)))


def differ(a: Array, b: Array) -> bool:
    unequal = ((x, y) for x, y in blocks(a, b) if not (x == y).all())
    return any(((x != y) & ((x == x) | (y == y))).any() for x, y in unequal)


def is_finite(array: Array) -> bool:
    return all(np.isfinite(block).all() for (block,) in blocks(array))


def stage_beside_infinities(
    staged: Array, value: Array, last: Array, current: Array, is_first: bool
) -> None:
    """Stages a mean's change where the last pull or the shared value has one.

    Where the shared value is not finite, a reduction expects the worker's new value instead.
    """
    flat = (as_real(np.ravel(each)) for each in (staged, value.astype(staged.dtype), last, current))
    for out, new, old, shared in blocks(*flat):
        change = np.empty_like(old)
        write_change(change, new, old)
        is_lost = ~np.isfinite(shared)
        is_replaced = ~np.isfinite(old) & (new != old) & ((new == new) | (old == old))
        change[~np.isfinite(old) & ~is_replaced] = 0
        change[is_replaced] = (new - np.where(is_lost, 0, shared))[is_replaced]
        before = np.where(is_lost, shared, -np.zeros_like(shared)) if is_first else out
        out[...] = np.where(is_lost & is_replaced, change, before + change)


def apply_integer_mean(values: Array, total: Array, divisor: float, carry: Array) -> None:
    """Keeps `values` at the floor of the exact running mean, and the fraction in `carry`.

    Those of uint64 come as long doubles.
    """
    # `divmod` and `floor` of long doubles take many times as long as all of this.
    quotient = total / divisor
    quotient = np.trunc(quotient) if values.dtype.kind == "f" else quotient.astype(np.int64)
    carry += (total - quotient * total.dtype.type(divisor)) / divisor
    whole = np.floor(carry + _CARRY_TOLERANCE)
    if np.abs(whole).max(initial=0) > 2**32:  # the quotient has wrapped
        raise FloatingPointError
    carry -= whole
    carry[carry < _CARRY_TOLERANCE] = 0
    add(values, add(quotient, whole.astype(np.int64), quotient), values)
