"""An island's memory, with range locks that keep out the island's other ranks."""

import numpy as np


class Island:
    def __init__(self):
        self.regions = {}  # by offset
        self.locks = set()  # (rank, first byte, end)
        self.recent_locks = set()  # all that were held at some time during the current event

    def was_locked(self, rank, offset):
        return any(
            holder == rank and start <= offset < stop for holder, start, stop in self.recent_locks
        )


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

    def try_lock(self, offset, nbytes):
        island, end = self._island, offset + nbytes
        for holder, start, stop in island.locks:
            if holder != self._rank and start < end and offset < stop:
                return False
        island.locks.add((self._rank, offset, end))
        island.recent_locks.add((self._rank, offset, end))
        return True

    def unlock(self, offset, nbytes):
        self._island.locks.remove((self._rank, offset, offset + nbytes))

    def close(self):
        self._island.regions.clear()
