"""An island's memory, and its locks."""

import numpy as np

from psvar._store.region import Lock


class Island:
    def __init__(self):
        self.regions = {}  # by offset
        self.locks = set()  # (rank, key)
        self.recent_locks = set()  # all that were held at some time during the current event

    def was_locked(self, rank, key):
        return (rank, key) in self.recent_locks


class SimulatedLock(Lock):
    def __init__(self, island, rank, keys):
        self._island = island
        self.keys = frozenset(keys)
        self._held = {(rank, key) for key in self.keys}

    def try_take(self):
        if any(key in self.keys for _, key in self._island.locks):
            return False
        self._island.locks |= self._held
        self._island.recent_locks |= self._held
        return True

    def release(self):
        for each in self._held:
            self._island.locks.remove(each)


class SimulatedMemory:
    def __init__(self, island, rank):
        self._island = island
        self._rank = rank

    def map(self, offset, nbytes):
        regions = self._island.regions
        if offset not in regions:
            regions[offset] = np.zeros(nbytes, np.uint8)
        return regions[offset]

    def use_huge_pages(self, array, start, stop):
        pass

    def lock(self, keys):
        return SimulatedLock(self._island, self._rank, keys)

    def close(self):
        self._island.regions.clear()
