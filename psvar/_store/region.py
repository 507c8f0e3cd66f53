"""Arrays in an island's memory, and in a rank's own."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from psvar._protocol.placement import PAGE
from psvar._store.dtypes import Array, DType

# A multiple of every platform's page size, as offsets of mappings must be.
_ALIGNMENT = 64 << 10

# An array's number of elements, its dtype, and how many bytes into a page it begins.
#
# A copy between arrays that begin within a few bytes of the same place in their pages runs up
# to 15 times slower, and numpy's large arrays begin 16 bytes in. So each kind of buffer keeps a
# place of its own.
Layout = tuple[int, DType, int]


class Lock:
    """Never held across a wait, nor taken twice. As it stands it guards what no others reach."""

    def try_take(self) -> bool:
        return True

    def release(self) -> None:
        pass

    def is_free(self) -> bool:
        if was_free := self.try_take():
            self.release()
        return was_free


class Memory(Protocol):
    """An island's memory. Bytes start as zeros, and cost nothing until they are touched."""

    def map(self, offset: int, nbytes: int) -> Array: ...

    def use_huge_pages(self, array: Array, start: int, stop: int) -> None:
        """A hint, before these bytes of a mapped array are first written."""

    def lock(self, keys: Iterable[int]) -> Lock:
        """It takes all of these keys or none. A region's keys count up from its offset."""

    def close(self) -> None: ...


def _room(layout: Layout) -> int:
    return layout[0] * layout[1].itemsize + PAGE


def _carve(raw: Array, start: int, layout: Layout) -> Array:
    size, dtype, skew = layout
    start += (skew - raw.ctypes.data - start) % PAGE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def private(size: int, dtype: DType, skew: int) -> Array:
    return _carve(np.empty(_room((size, dtype, skew)), np.uint8), 0, (size, dtype, skew))


class Allocator:
    """An island's ranks make the same requests in the same order, and so get the same bytes."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._end = 0

    def allocate(self, layouts: Sequence[Layout]) -> tuple[int, list[Array]]:
        """Returns the offset of the region, and its arrays."""
        offset, nbytes = self._end, sum(map(_room, layouts))
        self._end += nbytes + -nbytes % _ALIGNMENT
        raw, start, arrays = self.memory.map(offset, nbytes), 0, []
        for layout in layouts:
            arrays.append(_carve(raw, start, layout))
            start += _room(layout)
        return offset, arrays
