"""Cuts a call's arrays into buckets: the parts that pass through a device's ring at a time."""

from collections.abc import Sequence
from typing import NamedTuple

from psvar._data.dtypes import dtype_named, sum_dtype
from psvar._protocol.calls import ArraySpec
from psvar._protocol.chunks import Extents


class Bucket(NamedTuple):
    dtype: str
    itemsize: int
    start: int  # among the arrays of this dtype, laid end to end
    stop: int
    parts: list[tuple[int, slice, slice]]  # an array's number, and the range in it and in this


def as_sums(arrays: Sequence[ArraySpec]) -> tuple[ArraySpec, ...]:
    """A group's sum of half floats travels as float32."""
    names = {name: sum_dtype(dtype_named(name), False).name for name in {a.dtype for a in arrays}}
    return tuple(ArraySpec(each.size, names[each.dtype]) for each in arrays)


def end_to_end(arrays: Sequence[ArraySpec]) -> dict[tuple[str, int | None], Extents]:
    """By dtype and giver."""
    by_kind: dict[tuple[str, int | None], Extents] = {}
    for number, (size, dtype, giver) in enumerate(arrays):
        extents = by_kind.setdefault((dtype, giver), Extents())
        start = extents.stops[-1] if extents.stops else 0
        extents.add(number, start, start + size)
    return by_kind


def cut(arrays: Sequence[ArraySpec], nbytes: int) -> list[Bucket]:
    buckets = []
    for (dtype, _), extents in end_to_end(arrays).items():
        itemsize, end = dtype_named(dtype).itemsize, extents.stops[-1]
        for start in range(0, end, nbytes // itemsize):
            stop = min(start + nbytes // itemsize, end)
            buckets.append(Bucket(dtype, itemsize, start, stop, list(extents.within(start, stop))))
    return buckets
