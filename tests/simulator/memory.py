"""A group's memory, and its locks."""

import math
from collections import deque

import numpy as np

from psvar._data.barrier import CELLS, ON_DEVICE, OPENED, REDUCED, STAGED
from psvar._data.memory import Lock
from psvar._data.tables.regions import _FIRST as _FIRST_REGION
from simulator.violation import Violation

_MOST_GROWN_BYTES = 512
_COUNTERS = STAGED, REDUCED, ON_DEVICE, OPENED
_EXCUSED = 1 << 62  # a leader's store for a dead worker, which vouches for nothing


class Group:
    def __init__(self):
        self.regions = {}  # by offset
        self.cells = []  # of the barrier
        self.exported = {}  # the rings on the devices, by rank
        self.locks = frozenset()  # (rank, key)
        self.recent_locks = frozenset()  # all that were held at some time during the current event

    def contents(self):
        return [region.tobytes() for region in self.regions.values()]

    def was_locked(self, rank, key):
        return (rank, key) in self.recent_locks


class SimulatedLock(Lock):
    def __init__(self, group, rank, keys):
        self._group = group
        self.keys = frozenset(keys)
        self._held = {(rank, key) for key in self.keys}

    def try_take(self):
        if any(key in self.keys for _, key in self._group.locks):
            return False
        self._group.locks |= self._held
        self._group.recent_locks |= self._held
        return True

    def release(self):
        assert self._held <= self._group.locks
        self._group.locks -= self._held


class Cells:
    """One rank's view of the barrier. The other ranks see its stores one at a time, in order.

    Data shows at once. So a write after a counter is looked for, as no rank could see it come late.
    """

    def __init__(self, group, rank):
        self.unseen = deque()
        self.is_watched = False  # whether any other rank reads them
        self._group = group
        self._rank = rank
        self._vouched_for = None  # the group's memory at this event's first store to a counter

    def __getitem__(self, place):
        if self.unseen:
            for where, value in reversed(self.unseen):
                if where == place:
                    return value
        return self._group.cells[place]

    def __setitem__(self, place, value):
        self.unseen.append((place, value))
        is_counter = place % CELLS in _COUNTERS and value < _EXCUSED
        if is_counter and self.is_watched and self._vouched_for is None:
            self._vouched_for = self._group.contents()

    def end_event(self):
        """Shows the oldest store."""
        before, self._vouched_for = self._vouched_for, None
        # A region that has been mapped since holds nothing that a counter could stand for.
        if before is not None and before != self._group.contents()[: len(before)]:
            raise Violation(f"rank {self._rank} wrote data after the store that vouches for it")
        place, value = self.unseen.popleft()
        self._group.cells[place] = value


class SimulatedMemory:
    needs_fence = False

    def __init__(self, group, rank):
        self._group = group
        self._rank = rank
        self.barrier = Cells(group, rank)

    def cells(self, offset, count):
        self._group.cells[:] = self._group.cells or [0] * count
        return self.barrier, self.barrier

    def fence(self):
        pass

    def available(self):
        return math.inf

    def map(self, offset, nbytes):
        regions = self._group.regions
        if offset not in regions:
            grows = offset >= _FIRST_REGION
            regions[offset] = np.zeros(_MOST_GROWN_BYTES if grows else nbytes, np.uint8)
        assert nbytes <= len(regions[offset])
        return regions[offset][:nbytes]  # as a mapping, it keeps its length when others grow

    def use_huge_pages(self, array, start, stop):
        pass

    def lock(self, keys):
        return SimulatedLock(self._group, self._rank, keys)

    def close(self):
        self._group.regions.clear()
