"""The arrays that one rank sees of each segment."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._protocol.placement import Segment, Span
from psvar._store import kernels
from psvar._store.codecs import codec_for
from psvar._store.dtypes import Array, DType, dtype_named, sum_dtype
from psvar._store.feedback import Feedback
from psvar._store.region import Allocator, Lock, Memory, private
from psvar._store.updates import Update, state_dtypes


class Bank:
    """One segment.

    `values` is the island's copy. The parts that the island's servers hold are the shards. In
    sync mode the rest mirrors the other islands' shards, and otherwise it stays untouched.
    `stages` holds each of the island's workers' pushes until the step closes. `outgoing` is
    where this rank's worker writes its pushes, and `pulled` where it keeps what it last pulled.
    During a sync, `unstaged` has the chunks of the user's arrays that stand in for its stage, by
    their first element. They are parts of large variables, which are always cut alike.
    """

    def __init__(
        self, segment: Segment, allocator: Allocator, stagers: Sequence[int], rank: int
    ) -> None:
        self.mean = segment.mean
        self.dtype = dtype = dtype_named(segment.dtype)
        self.sum_dtype = sum_dtype(dtype, self.mean)
        size = segment.capacity
        self._optimized = segment.slots is not None
        self._is_plain = not self._optimized and dtype == self.sum_dtype
        self.adds = self._is_plain and not self.mean  # a change as it stands
        codec = codec_for(segment.compress)
        self.feedback = Feedback(codec) if codec else None
        # A span's count of updates stands at its first element, so most pages stay untouched.
        # So does the mark that all islands have its values, which lets a change stand for them.
        self.offset, (self.values, self._counts, self.is_published, *arrays) = allocator.allocate(
            [
                (size, dtype, 1024),
                (size if self._optimized else 0, np.dtype(np.int64), 0),
                (size if codec else 0, np.dtype(np.bool_), 0),
                *((size, dtype, 2048 + 64 * (place % 8)) for place in range(len(stagers))),
                *((size, kind, 1536) for kind in state_dtypes(dtype, self.mean, segment.slots)),
            ]
        )
        self.stages = dict(zip(stagers, arrays, strict=False))
        self._state = arrays[len(stagers) :]
        self.outgoing = self.stages[rank] if rank in self.stages else private(size, dtype, 2048)
        self.pulled = private(size, dtype, 3072)
        self.tree_sums = private(size if segment.on_tree else 0, self.sum_dtype, 512)
        # Minus zero, unlike zero, changes no bit of any number that it is added to.
        self.nothing = -np.zeros((), self.sum_dtype)
        self.unstaged: dict[int, Array] = {}
        self._zones = segment.zones
        self._rank = rank
        self._scratch = [np.empty(0, self.sum_dtype)] * 2
        self._starts = [0]
        self._updates = [Update(dtype, self.mean)]

    def use(self, update: Update, start: int) -> None:
        """Sets the update of the variable that begins at `start`, which is the last so far."""
        self._starts.append(start)
        self._updates.append(update)

    def update_at(self, start: int) -> Update:
        return self._updates[bisect.bisect_right(self._starts, start) - 1]

    def lock_keys(self, start: int, stop: int) -> list[int]:
        """One for each zone that these elements lie in."""
        first, end = bisect.bisect_right(self._zones, start), bisect.bisect_left(self._zones, stop)
        return [self.offset + zone for zone in self._zones[first - 1 : end]]

    @property
    def shard_arrays(self) -> list[Array]:
        """The values, and then the state kept beside them."""
        return [self.values, *self._state]

    def updates_at(self, start: int) -> int:
        return int(self._counts[start]) if self._optimized else 0

    def restart(self, start: int, updates: int) -> None:
        """Sets a span's records, as its values are about to be loaded."""
        self._counts[start : start + 1] = updates
        self.is_published[start : start + 1] = False

    def received(self, buffer: Any, size: int, dtype: DType) -> Array:
        """A change that another rank has sent."""
        if self.feedback:
            return self.feedback.codec.decode(buffer, size, dtype)
        return np.frombuffer(buffer, dtype)

    def scratch(self, size: int, place: int = 0) -> Array:
        """Room for a sum, until the next call for the same place."""
        if len(self._scratch[place]) < size:
            self._scratch[place] = private(size, self.sum_dtype, 512 + 2048 * place)
        return self._scratch[place][:size]

    def weighted(self, rank: int, start: int, stop: int, weight: float) -> Array:
        """A worker's staged push as a term of the sum. Only a mean has weights."""
        staged = self.stages[rank][start:stop].astype(self.sum_dtype, copy=False)
        return staged * weight if self.mean and weight != 1 else staged

    def staged_sum(
        self, pushers: Sequence[tuple[int, float]], start: int, stop: int, out: Array
    ) -> Array:
        """Adds the pushes from left to right. The result is `out`, or a lone push as it stands."""
        own, total = self.unstaged.get(start), None
        for rank, weight in pushers:
            if own is not None and rank == self._rank:
                term = self.scratch(stop - start, 1) if total is out else out  # if it is free
                kernels.write_change(term, own, self.values[start:stop])
                if self.mean and weight != 1:
                    term *= weight
            else:
                term = self.weighted(rank, start, stop, weight)
            total = term if total is None else np.add(total, term, out)
        assert total is not None
        return total

    def mirror(self, start: int, stop: int, buffer: Any) -> None:
        """Takes the new values of a span that another island holds."""
        if self.feedback:
            self.feedback.follow(self.values[start:stop], buffer)
        else:
            self.values[start:stop] = np.frombuffer(buffer, self.dtype)
            self.write_back(start, stop)

    def write_back(self, start: int, stop: int) -> None:
        """This span has its new values, and so has the user's array where it stood in."""
        if start in self.unstaged:
            self.unstaged[start][...] = self.values[start:stop]

    def apply(
        self, start: int, stop: int, total: Array, divisor: float, counts: bool = True
    ) -> None:
        """Updates the values with the combined pushes. The rest of earlier ones does not count."""
        values = self.values[start:stop]
        if self.adds or (self._is_plain and divisor == 1):
            values += total
            return
        state = [array[start:stop] for array in self._state] if self._state else ()
        if self._optimized:
            done = int(self._counts[start])
            self._counts[start] = done + counts
            self.update_at(start).apply(values, total, divisor, state, done + 1, done)
        else:
            self._updates[0].apply(values, total, divisor, state)

    def overwrite(self, start: int, stop: int, values: Array) -> None:
        self.values[start:stop] = values
        self.is_published[start : start + 1] = False
        self.update_at(start).reset(self._state, slice(start, stop))


class Store:
    """All banks of one rank."""

    def __init__(self, memory: Memory, stagers: Sequence[int], rank: int) -> None:
        self.banks: list[Bank] = []
        self.allocator = Allocator(memory)
        self.lock_for = functools.lru_cache(maxsize=1024)(self._lock_for)
        self._memory = memory
        self._stagers = stagers
        self._rank = rank

    def extend(self, segments: Sequence[Segment]) -> None:
        for segment in segments[len(self.banks) :]:
            self.banks.append(Bank(segment, self.allocator, self._stagers, self._rank))

    def release(self) -> None:
        """Gives the memory back now, rather than when the garbage collector next runs."""
        self.banks.clear()
        self.lock_for.cache_clear()
        self._memory.close()

    def values(self, spans: Sequence[Span]) -> list[Array]:
        return [self.banks[segment].values[start:stop] for segment, start, stop in spans]

    def _lock_for(self, spans: tuple[Span, ...]) -> Lock:
        keys = (self.banks[segment].lock_keys(start, stop) for segment, start, stop in spans)
        return self._memory.lock(itertools.chain.from_iterable(keys))
