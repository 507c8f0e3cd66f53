"""The versions of one topic in a host's memory. One rank writes, and nobody waits for a reader.

A reader pins the slot that it reads. The writer takes a slot that is neither pinned nor the newest,
so there are at most two more in use than readers, however far any lags.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.memory import Allocator, Memory, skewed
from psvar._protocol.calls import Operation
from psvar._protocol.placement import PAGE

_NEWEST, _NEWEST_VERSION, _PINS = range(3)  # then a pin for each rank, and a version for each slot
_SKEW = 1024
_HUGE_PAGE = 2 << 20


class Slots:
    def __init__(
        self, allocator: Allocator, nbytes: int, neighbours: Sequence[int], rank: int, hosts: int
    ) -> None:
        """What was last sent to each other host may hold a slot too."""
        self.lent = Counter[int]()  # to sends, by the writer
        self._memory: Memory = allocator.memory
        self._nbytes = nbytes
        self._count = count = len(neighbours) + hosts + 2
        self._pin = _PINS + neighbours.index(rank)
        self._versions = _PINS + len(neighbours)
        self._stride = nbytes + PAGE + -(nbytes + PAGE) % _HUGE_PAGE
        cells = self._versions + count
        self._cells = allocator.pack(8 * cells).view(np.int64)
        # A job may have many small topics. A large one's slots are mapped as they are needed.
        is_small = nbytes + PAGE < _HUGE_PAGE
        self._packed = allocator.pack(count * (nbytes + PAGE)) if is_small else None
        self._start = 0 if is_small else allocator.reserve(count * self._stride)
        self._mapped: dict[int, Array] = {}

    @property
    def newest(self) -> int:
        """Its version, or 0."""
        return int(self._cells[_NEWEST_VERSION])

    @property
    def newest_slot(self) -> int:
        return int(self._cells[_NEWEST]) - 1

    def data(self, slot: int) -> Array:
        if slot not in self._mapped:
            room = self._nbytes + PAGE
            if self._packed is None:
                raw = self._memory.map(self._start + slot * self._stride, room)
            else:
                raw = self._packed[slot * room :]
            self._mapped[slot] = skewed(raw, self._nbytes, _SKEW)
        return self._mapped[slot]

    def take(self) -> int:
        """A slot to write to. A pin that comes after this look finds that slot out of date."""
        self._memory.fence()
        busy = {
            self.newest_slot,
            *(pin - 1 for pin in self._cells[_PINS : self._versions].tolist()),
        }
        slot = next(each for each in range(self._count) if each not in busy and not self.lent[each])
        if slot not in self._mapped:
            self._memory.use_huge_pages(self.data(slot), 0, self._nbytes)
        return slot

    def commit(self, slot: int, version: int) -> None:
        self._cells[self._versions + slot] = version
        self._memory.fence()
        self._cells[_NEWEST] = slot + 1
        self._memory.fence()
        self._cells[_NEWEST_VERSION] = version

    def finish_commit(self) -> int:
        """For a writer that may have died in one. Returns the newest version."""
        if (slot := self.newest_slot) >= 0:
            self._cells[_NEWEST_VERSION] = self._cells[self._versions + slot]
        return self.newest

    def read(self, copy_from: Callable[[Array], Operation[None]]) -> Operation[int]:
        """Of the newest version, which must exist. Returns its number."""
        try:
            slot = yield from self._pin_newest()
            yield from copy_from(self.data(slot))
            return int(self._cells[self._versions + slot])
        finally:
            self._memory.fence()
            self._cells[self._pin] = 0

    def _pin_newest(self) -> Operation[int]:
        slot = -1
        while True:
            self._memory.fence()
            if slot == (slot := self.newest_slot):
                self._memory.fence()
                return slot
            yield None
            self._cells[self._pin] = slot + 1
            yield None
