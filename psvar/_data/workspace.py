"""The memory that all of a rank's reductions pass through. Only what they touch costs anything."""

from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.memory import private
from psvar._data.store import Store
from psvar._protocol.chunks import SPAN_ALIGNMENT

_BYTE = np.dtype(np.uint8)
HEADER_BYTES = 64  # before the data that follows the tree
_WIDEST_SUM = 4  # an int32's mean is summed in a long double


class Pipeline(NamedTuple):
    """By how many rounds each stage of a reduction follows the staging."""

    partial: int
    result: int
    copy: int


class Workspace:
    """A ring has a slot for each chunk of each round that can be under way, and one for the tree.

    Each worker of the group has a ring for what it contributes, and the group has one for the
    results of collective calls. On one host a ring is small enough to stay in the cache.
    """

    def __init__(self, store: Store) -> None:
        membership, cutter = store.membership, store.directory.cutter
        self.pipeline = Pipeline(1, 1, 2) if membership.is_one_group else Pipeline(0, 1, 2)
        self.depth = self.pipeline.copy + 1
        owners = {*membership.servers, *(membership.workers if membership.is_one_group else ())}
        self._place = {owner: place for place, owner in enumerate(sorted(owners))}
        self._chunk_bytes = max(cutter.chunk_bytes, SPAN_ALIGNMENT)
        self._tree_bytes = max(cutter.sizes.tree, SPAN_ALIGNMENT)
        nbytes = self._tree_bytes + self.depth * len(owners) * self._chunk_bytes
        workers = membership.group_workers(store.rank)
        skews = [3584, *(2048 + 64 * (place % 8) for place in range(len(workers)))]
        _, (self._results, *rings) = store.allocator.allocate([(nbytes, _BYTE, s) for s in skews])
        self._rings = dict(zip(workers, rings, strict=True))
        self._private: dict[tuple[object, ...], Array] = {}

    def release(self) -> None:
        self._rings.clear()
        self._private.clear()
        self._results = self._results[:0].copy()

    def slots(self, owner: int | None, round_: int) -> tuple[dict[int, Array], Array]:
        """For a chunk of `owner`, or of the tree: each worker's slot, and that of the result."""
        part = slice(self._tree_bytes)
        if owner is not None:
            place = round_ % self.depth * len(self._place) + self._place[owner]
            start = self._tree_bytes + place * self._chunk_bytes
            part = slice(start, start + self._chunk_bytes)
        return {rank: ring[part] for rank, ring in self._rings.items()}, self._results[part]

    def room(self, purpose: object, owner: int | None, round_: int) -> Array:
        """This rank's own bytes, enough for a sum of that chunk."""
        key = purpose, owner, round_ % self.depth
        if key not in self._private:
            nbytes = self._tree_bytes if owner is None else self._chunk_bytes
            self._private[key] = private(HEADER_BYTES + _WIDEST_SUM * nbytes, _BYTE, 512)
        return self._private[key]
