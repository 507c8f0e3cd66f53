"""Finds the variable, if any, whose memory a new one would overlap."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._errors import UsageError

_Claim = tuple[str, Array]


class _Footprint(NamedTuple):
    """An array lies in runs of `width` bytes, one in each `period`. With no gaps that is 0."""

    start: int
    end: int
    period: int
    width: int

    def modulo(self, period: int) -> list[tuple[int, int]]:
        """The places that it may take within such a period."""
        width = self.width if period == self.period else self.end - self.start
        if not period:
            return [(self.start, self.end)]
        first = self.start % period
        return [(first, first + width), (first - period, first + width - period)]


class _Ranges:
    """Sorted ranges that do not overlap. Claims whose own ranges do overlap share one."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._claims: list[list[_Claim]] = []

    def near(self, start: int, end: int) -> Iterator[_Claim]:
        return (claim for claims in self._claims[self._find(start, end)] for claim in claims)

    def add(self, start: int, end: int, claim: _Claim) -> None:
        met = self._find(start, end)
        self._claims[met] = [[*self.near(start, end), claim]]
        self._starts[met] = [min([start, *self._starts[met]])]
        self._ends[met] = [max([end, *self._ends[met]])]

    def _find(self, start: int, end: int) -> slice:
        return slice(bisect.bisect_right(self._ends, start), bisect.bisect_left(self._starts, end))


class Claims:
    """The columns of a matrix span the same addresses, so they go by their place in a row."""

    def __init__(self) -> None:
        self._by_period: dict[int, _Ranges] = {}
        self._bounds: dict[int, tuple[int, int]] = {}  # the addresses of each period's claims

    def check(self, array: Array, name: str) -> None:
        own = _footprint(array)
        for period, (lowest, highest) in self._bounds.items():
            places = own.modulo(period) if lowest < own.end and own.start < highest else []
            for other_name, other in (c for p in places for c in self._by_period[period].near(*p)):
                if np.shares_memory(array, other):
                    raise UsageError(
                        f"the value of {name!r} uses the same memory as variable {other_name!r}, "
                        "so its changes would count twice. Share it once, or pass a copy."
                    )

    def add(self, array: Array, name: str) -> None:
        own = _footprint(array)
        lowest, highest = self._bounds.get(own.period, own[:2])
        self._bounds[own.period] = min(lowest, own.start), max(highest, own.end)
        for place in own.modulo(own.period):
            self._by_period.setdefault(own.period, _Ranges()).add(*place, (name, array))


def _footprint(array: Array) -> _Footprint:
    axes = [
        (step, step * (size - 1))
        for step, size in zip(array.strides, array.shape, strict=True)
        if size > 1
    ]
    start = array.ctypes.data + sum(reach for _, reach in axes if reach < 0)
    length = sum(abs(reach) for _, reach in axes) + array.itemsize
    period, reach = max(((abs(step), abs(reach)) for step, reach in axes), default=(0, 0))
    return _Footprint(start, start + length, period * (length - reach < period), length - reach)
