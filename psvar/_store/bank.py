"""The arrays that one rank sees of each segment."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from psvar._protocol.placement import PAGE, Segment, Span
from psvar._store import kernels
from psvar._store.dtypes import Array, DType, dtype_named, sum_dtype

# A multiple of every platform's page size, as offsets of mappings must be.
_REGION_ALIGNMENT = 64 << 10


class Memory(Protocol):
    """An island's memory. Bytes start as zeros, and cost nothing until they are touched."""

    def map(self, offset: int, nbytes: int) -> Array: ...

    def try_lock(self, offset: int, nbytes: int) -> bool: ...

    def unlock(self, offset: int, nbytes: int) -> None: ...

    def close(self) -> None: ...


def _carve(raw: Array, start: int, skew: int, size: int, dtype: DType) -> Array:
    """An array that begins `skew` bytes into a page.

    A copy between arrays that begin within a few bytes of the same place in their pages runs
    up to 15 times slower, and numpy's large arrays begin 16 bytes in. So each kind of buffer
    keeps a place of its own.
    """
    start += (skew - raw.ctypes.data - start) % PAGE
    return raw[start : start + size * dtype.itemsize].view(dtype)


def _private(size: int, dtype: DType, skew: int) -> Array:
    return _carve(np.empty(size * dtype.itemsize + PAGE, np.uint8), 0, skew, size, dtype)


class Bank:
    """One segment.

    `values` is the island's copy. The parts that the island's servers hold are the shards. In
    sync mode the rest mirrors the other islands' shards, and otherwise it stays untouched.
    `stages` holds each of the island's workers' pushes until the step closes. `outgoing` is
    where this rank's worker writes its pushes, and `pulled` where it keeps what it last pulled.
    """

    def __init__(
        self, segment: Segment, memory: Memory, offset: int, stagers: Sequence[int], rank: int
    ) -> None:
        self.mean = segment.mean
        self.dtype = dtype = dtype_named(segment.dtype)
        self.sum_dtype = sum_dtype(dtype, self.mean)
        size = segment.capacity
        stride = size * dtype.itemsize + PAGE
        carries = self.mean and dtype.kind == "i"
        carry_start = stride * (1 + len(stagers))
        nbytes = carry_start + (8 * size + PAGE if carries else 0)
        self.offset = offset
        self.end = offset + nbytes + -nbytes % _REGION_ALIGNMENT

        raw = memory.map(offset, nbytes)
        self.values = _carve(raw, 0, 1024, size, dtype)
        self.stages = {
            stager: _carve(raw, stride * (1 + place), 2048 + 64 * (place % 8), size, dtype)
            for place, stager in enumerate(stagers)
        }
        self.carry = _carve(raw, carry_start, 0, size, np.dtype(np.float64)) if carries else None
        self.outgoing = self.stages[rank] if rank in self.stages else _private(size, dtype, 2048)
        self.pulled = _private(size, dtype, 3072)
        self.tree_sums = _private(size if segment.on_tree else 0, self.sum_dtype, 512)
        # Minus zero, unlike zero, changes no bit of any number that it is added to.
        self.nothing = -np.zeros((), self.sum_dtype)
        self._scratch = _private(0, self.sum_dtype, 512)

    def scratch(self, size: int) -> Array:
        """Room for a sum, until the next call."""
        if len(self._scratch) < size:
            self._scratch = _private(size, self.sum_dtype, 512)
        return self._scratch[:size]

    def weighted(self, rank: int, start: int, stop: int, weight: float) -> Array:
        """A worker's staged push as a term of the sum. Only a mean has weights."""
        staged = self.stages[rank][start:stop].astype(self.sum_dtype, copy=False)
        return staged * weight if self.mean and weight != 1 else staged

    def staged_sum(
        self, pushers: Sequence[tuple[int, float]], start: int, stop: int, out: Array
    ) -> Array:
        terms = (self.weighted(rank, start, stop, weight) for rank, weight in pushers)
        return kernels.add_up(terms, out)

    def apply(self, start: int, stop: int, total: Array, divisor: float) -> None:
        """Updates the values with the combined pushes. Only a mean is divided."""
        values = self.values[start:stop]
        total = total.astype(self.sum_dtype, copy=False)
        if not self.mean:
            kernels.apply_sum(values, total)
        elif self.carry is None:
            kernels.apply_mean(values, total, divisor)
        else:
            kernels.apply_integer_mean(values, total, divisor, self.carry[start:stop])

    def overwrite(self, start: int, stop: int, values: Array) -> None:
        self.values[start:stop] = values
        if self.carry is not None:
            self.carry[start:stop] = 0


class Store:
    """All banks of one rank. The ranks of an island lay them out alike in their memory."""

    def __init__(self, memory: Memory, stagers: Sequence[int], rank: int) -> None:
        self.banks: list[Bank] = []
        self._memory = memory
        self._stagers = stagers
        self._rank = rank

    def extend(self, segments: Sequence[Segment]) -> None:
        for segment in segments[len(self.banks) :]:
            offset = self.banks[-1].end if self.banks else 0
            self.banks.append(Bank(segment, self._memory, offset, self._stagers, self._rank))

    def release(self) -> None:
        """Gives the memory back now, rather than when the garbage collector next runs."""
        self.banks.clear()
        self._memory.close()

    def values(self, spans: Sequence[Span]) -> list[Array]:
        return [self.banks[segment].values[start:stop] for segment, start, stop in spans]

    def try_lock(self, spans: Sequence[Span]) -> bool:
        """Locks all spans or none, so that nobody ever waits while holding a lock.

        An element's lock is the byte at its index within its bank.
        """
        for held, (segment, start, stop) in enumerate(spans):
            if not self._memory.try_lock(self.banks[segment].offset + start, stop - start):
                self.unlock(spans[:held])
                return False
        return True

    def unlock(self, spans: Sequence[Span]) -> None:
        for segment, start, stop in spans:
            self._memory.unlock(self.banks[segment].offset + start, stop - start)

    def is_free(self, spans: Sequence[Span]) -> bool:
        free = self.try_lock(spans)
        if free:
            self.unlock(spans)
        return free
