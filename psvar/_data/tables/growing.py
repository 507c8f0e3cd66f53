"""Arrays that grow in place, in a rank's own memory or in a region of its group's."""

import contextlib
import math

import numpy as np

from psvar._data.dtypes import Array, DType
from psvar._data.memory import Memory
from psvar._data.tables.regions import HUGE_PAGE, Region

_WORTH_A_LOOK = 4 << 20
_MOST_SPARE_BYTES = 256 << 20
_MOST_REMAPPED_BYTES = 32 << 20  # an array that moves loses its huge pages, and more is a pause


class GrowingArray:
    """This one lies in the rank's own memory."""

    def __init__(self, memory: Memory, row_shape: tuple[int, ...], dtype: DType) -> None:
        self.array: Array = np.zeros((0, *row_shape), dtype)
        self.row_bytes = math.prod(row_shape) * dtype.itemsize
        self._memory = memory

    def follow(self, rows: int) -> None:
        """Takes over the length that another rank has given it."""

    def grow(self, rows: int) -> None:
        """The new rows are zeros. Raises MemoryError or OSError."""
        # Linux grants memory that it lacks, and then kills the process that touches it. Other
        # shards may be growing too, so some must be to spare.
        needed = (rows - len(self.array)) * self.row_bytes
        needed += min(self.array.nbytes // 8, _MOST_SPARE_BYTES)
        if needed >= _WORTH_A_LOOK and needed > self._memory.available():
            raise MemoryError
        self._extend(rows)

    def _extend(self, rows: int) -> None:
        shape = rows, *self.array.shape[1:]
        # A small step is made in place where the allocator can, as a copy would double the peak.
        if rows < 4 * len(self.array):
            with contextlib.suppress(ValueError):  # a user may have kept a block of `local`
                start = max(self.array.nbytes - _MOST_REMAPPED_BYTES, 0)
                self.array.resize(shape)
                self._memory.use_huge_pages(self.array, start, self.array.nbytes)
                return
        new = np.empty(shape, self.array.dtype)  # which gets huge pages
        new[: len(self.array)], new[len(self.array) :] = self.array, 0
        self.array = new


class SharedGrowingArray(GrowingArray):
    """Each rank maps it for itself, a little longer than it is, as a new mapping is costly."""

    def __init__(
        self, region: Region, offset: int, row_shape: tuple[int, ...], dtype: DType
    ) -> None:
        super().__init__(region.memory, row_shape, dtype)
        self._region = region
        self._offset = offset
        self._mapped = self.array

    def follow(self, rows: int) -> None:
        if rows > len(self._mapped):
            row_shape, dtype = self.array.shape[1:], self.array.dtype
            self.array = self._mapped = np.zeros((0, *row_shape), dtype)  # frees its addresses
            length = rows + rows // 8
            mapped = self._region.rows(self._offset, length, math.prod(row_shape), dtype)
            self._mapped = mapped.reshape(length, *row_shape)
        self.array = self._mapped[:rows]

    def _extend(self, rows: int) -> None:
        before = len(self.array)
        self.follow(rows)
        start = max(before * self.row_bytes - HUGE_PAGE + 1, 0)
        self._memory.use_huge_pages(self._mapped, start, self.array.nbytes)
        # Claims the room now, or the host's other shards would count on the same free memory.
        self.array[before:] = 0


class Space:
    """Makes a shard's arrays. With a region, all ranks that make the same ones share them."""

    def __init__(self, memory: Memory, region: Region | None, most_rows: int) -> None:
        self.most_rows = most_rows
        self.count = 0  # of its arrays
        self._memory = memory
        self._region = region
        self._end = 0

    def array(self, row_shape: tuple[int, ...], dtype: DType, times: int = 1) -> GrowingArray:
        """It can grow to so many `times` the most rows."""
        self.count += 1
        if self._region is None:
            return GrowingArray(self._memory, row_shape, dtype)
        made = SharedGrowingArray(self._region, self._end, row_shape, dtype)
        self._end += -(-made.row_bytes * times * self.most_rows // HUGE_PAGE) * HUGE_PAGE
        return made
