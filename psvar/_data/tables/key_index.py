"""Finds the slot of a key, with no Python object for each key and no pause as it grows.

The cells are a hash table with linear probing, and `row_kernels.find` says what they hold. It grows
by linear hashing: each new cell takes over half of the keys of one old cell. So it grows in place,
a few cells at a time, and is never rebuilt as a whole.
"""

from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.tables.growing import GrowingArray
from psvar._data.tables.row_kernels import slots_in

MOST_KEYS = 2**31  # as a cell has 32 bits of a hash
MOST_CELLS_FOR_A_KEY = 4
_LEAST_CELLS = 16
_MOST_SPARE_CELLS = 1 << 18


def _cells_for(keys: int) -> int:
    """They double while the keys go from a half to two thirds of the old ones."""
    base = 1 << max(2 * keys - 1, 1).bit_length() - 1
    return max(min(6 * keys - 2 * base, 2 * base), _LEAST_CELLS)


def _end_of_run(cells: Array, start: int) -> int:
    """The first free cell from here on, or the end."""
    while len(window := cells[start : start + 256]) and window.all():
        start += len(window)
    return start + (int(window.argmin()) if len(window) else 0)


class KeyIndex:
    def __init__(self, kernels: Any, cells: GrowingArray) -> None:
        self.cells = cells
        self._kernels = kernels

    def insert(self, keys: Array, slots: Array) -> None:
        self._kernels.insert(self.cells.array, keys, slots)

    def remove(self, keys: Array, slots: Array) -> None:
        self._kernels.remove(self.cells.array, keys, slots)

    def make_room(self, stored: Array, size: int) -> None:
        """For so many keys in all. `stored` has the key of each slot in use."""
        while (count := len(self.cells.array)) < (needed := _cells_for(size)):
            if not len(stored):
                self.cells.grow(needed)
                return
            base = 1 << count.bit_length() - 1
            wanted = min(max(needed, count + min(base // 8, _MOST_SPARE_CELLS)), 2 * base)
            # Keys at the start may have come round from the end, which is about to move.
            slots = np.concatenate([self._take(count - base, wanted - base), self._take(0, 0)])
            self.cells.grow(wanted)
            self.insert(stored.take(slots), slots)

    def _take(self, start: int, stop: int) -> Array:
        """Empties these cells and the rest of their last run. Returns the slots that they held."""
        cells = self.cells.array[start : _end_of_run(self.cells.array, stop)]
        slots = slots_in(cells[cells != 0])
        cells[...] = 0
        return slots
