"""Arrays in a group's memory, and in a rank's own."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from psvar._data.dtypes import Array, DType
from psvar._protocol.placement import PAGE

# A multiple of every platform's page size, as offsets of mappings must be.
_ALIGNMENT = 64 << 10
_CACHE_LINE = 64
_LARGEST_SLAB = 256 << 20

# An array's number of elements, its dtype, and how many bytes into a page it begins.
#
# A copy between arrays that begin within a few bytes of the same place in their pages runs up
# to 15 times slower, and numpy's large arrays begin 16 bytes in. So each kind of buffer keeps a
# place of its own.
Placement = tuple[int, DType, int]


class Lock:
    """Never held across a wait, nor taken twice. As it stands it guards what no others reach."""

    addresses: Sequence[int] = ()  # of its POSIX spin locks, for the compiled core

    def try_take(self) -> bool:
        return True

    def release(self) -> None:
        pass

    def is_free(self) -> bool:
        if was_free := self.try_take():
            self.release()
        return was_free


class Memory(Protocol):
    """A group's memory. Bytes start as zeros, and cost nothing until they are touched."""

    needs_fence: bool

    def map(self, offset: int, nbytes: int) -> Array: ...

    def cells(self, offset: int, count: int) -> tuple[Any, Any]:
        """Counters of 8 bytes, which other ranks read at any time: as integers, and as floats."""

    def fence(self) -> None:
        """Orders this rank's earlier accesses before its later ones, if `needs_fence`."""

    def available(self) -> float:
        """The bytes that this process can still get."""

    def use_huge_pages(self, array: Array, start: int, stop: int) -> None:
        """A hint, before these bytes of a mapped array are first written."""

    def lock(self, keys: Iterable[int]) -> Lock:
        """It takes all of these keys or none. A region's keys count up from its offset."""

    def close(self) -> None: ...


def _room(placement: Placement) -> int:
    return placement[0] * placement[1].itemsize + PAGE


def _carve(raw: Array, start: int, placement: Placement) -> Array:
    size, dtype, skew = placement
    start += (skew - raw.ctypes.data - start) % PAGE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def skewed(raw: Array, nbytes: int, skew: int) -> Array:
    """`raw` has a page more."""
    return _carve(raw, 0, (nbytes, raw.dtype, skew))


def private(size: int, dtype: DType, skew: int) -> Array:
    return _carve(np.empty(_room((size, dtype, skew)), np.uint8), 0, (size, dtype, skew))


class Allocator:
    """A group's ranks make the same requests in the same order, and so get the same bytes."""

    def __init__(self, memory: Memory, start: int = 0) -> None:
        self.memory = memory
        self._end = start
        self._slab = np.empty(0, np.uint8)  # what is left of the last
        self._packed = 0

    def reserve(self, nbytes: int) -> int:
        """Returns the offset."""
        offset = self._end
        self._end += nbytes + -nbytes % _ALIGNMENT
        return offset

    def pack(self, nbytes: int) -> Array:
        """A piece of a larger mapping, as Linux allows a process only 65,530 of those."""
        nbytes += -nbytes % _CACHE_LINE
        if len(self._slab) < nbytes:
            size = max(nbytes, min(self._packed, _LARGEST_SLAB))
            self._slab = self.memory.map(self.reserve(size), size)
        piece, self._slab = self._slab[:nbytes], self._slab[nbytes:]
        self._packed += nbytes
        return piece

    def allocate(self, placements: Sequence[Placement]) -> tuple[int, list[Array]]:
        """Returns the offset of the region, and its arrays."""
        offset = self.reserve(nbytes := sum(map(_room, placements)))
        raw, start, arrays = self.memory.map(offset, nbytes), 0, []
        for placement in placements:
            arrays.append(_carve(raw, start, placement))
            start += _room(placement)
        return offset, arrays
