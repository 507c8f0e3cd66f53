"""Rows that are found by their keys. They fill the first slots of their arrays, with no gaps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array, DType
from psvar._data.tables.eviction import QUEUE_WORDS, EvictionQueue
from psvar._data.tables.growing import Space
from psvar._data.tables.key_index import MOST_CELLS_FOR_A_KEY, MOST_KEYS, KeyIndex
from psvar._data.tables.marked_rows import MARK, MarkedRows
from psvar._data.tables.row_kernels import EMPTY

_SIZE, _ROOM, _CELLS, _QUEUE = range(4)
ROWS_WORDS = _QUEUE + QUEUE_WORDS
_MOST_SPARE_BYTES = 16 << 20  # claiming more at once would be a pause
_KEY, _SCORE = np.dtype(np.uint64), np.dtype(np.int64)

Columns = Sequence[tuple[int, DType]]  # the width and dtype of each


def _spare_rows(rows: int) -> int:
    return rows // 8 + 16


class KeyedRows(MarkedRows):
    """All that ranks must agree on is in the arrays and the header. Keys are distinct in a call."""

    def __init__(self, kernels: Any, space: Space, header: Array, columns: Columns) -> None:
        super().__init__(kernels)
        self.capacity = self._most_rows = min(space.most_rows, MOST_KEYS)
        self._header = header
        self._their_lengths = header[_ROOM : _CELLS + 1]
        self._index = KeyIndex(kernels, space.array((), _KEY, MOST_CELLS_FOR_A_KEY))
        self._keys = space.array((), _KEY)
        self._columns = [space.array((width,), dtype) for width, dtype in (MARK, *columns)]
        self._row_bytes = _KEY.itemsize + sum(column.row_bytes for column in self._columns)
        self._note_lengths()

    @property
    def size(self) -> int:
        return int(self._header[_SIZE])

    @property
    def nbytes(self) -> int:
        return int(self._header[_ROOM]) * self._row_bytes + int(self._header[_CELLS]) * 8

    @property
    def keys(self) -> Array:
        """Of each slot."""
        return self._keys.array[: self.size]

    def start(self) -> None:
        """On its server, before the first use."""
        self._make_room(0)

    def reserve(self, size: int) -> None:
        """While it is empty, the index grows with no key to move."""
        self._make_room(min(size, self.capacity))

    def follow(self) -> None:
        """Before any use, as another rank may have grown the arrays."""
        if (lengths := self._their_lengths.tolist()) != self._lengths:
            self._let_go()
            for column in (self._keys, *self._columns):
                column.follow(lengths[0])
            self._index.cells.follow(lengths[1])
            self._note_lengths()

    def find(self, keys: Array) -> tuple[Array, int]:
        """Each key's slot or EMPTY, and how many are EMPTY."""
        slots, missing = self._kernels.find(self._index.cells.array, self._keys.array, keys)
        return slots, missing

    def index_for(self, size: int) -> tuple[Array, Array, int]:
        """What `find_in_tables` takes, to find so many keys."""
        return self._index.cells.array, self._keys.array, size

    def append(self, keys: Array) -> Array:
        """Returns the slots of these new keys. Their columns may hold anything."""
        start, size = self.size, self.size + len(keys)
        self._make_room(size)
        self._keys.array[start:size], self.marks[start:size] = keys, True
        self._index.insert(keys, slots := np.arange(start, size))
        self._header[_SIZE] = size
        return slots

    def remove(self, slots: Array) -> Array:
        """The last rows fill the gaps. Returns the slots that they have moved to."""
        keys, size = self._keys.array, self.size - len(slots)
        stays = np.ones(len(slots), bool)
        stays[slots[slots >= size] - size] = False
        gaps, last = slots[slots < size], size + np.flatnonzero(stays)
        self._index.remove(keys.take(slots), slots)
        self._index.remove(moved := keys.take(last), last)
        self._index.insert(moved, gaps)
        keys[gaps] = moved
        for array in self.changing(gaps):
            self._kernels.put_rows(array, gaps, self._kernels.take_rows(array, last))
        self._header[_SIZE] = size
        return gaps

    def clear(self) -> None:
        """The arrays keep their room, for the rows that are about to be restored."""
        self._index.cells.array.fill(0)
        self._header[_SIZE] = 0

    def _make_room(self, size: int) -> None:
        if size > self._most_rows:
            raise MemoryError
        if size > self._lengths[0]:
            spare = min(_spare_rows(size), _MOST_SPARE_BYTES // self._row_bytes)
            self._let_go()
            for column in (self._keys, *self._columns):
                column.grow(min(size + spare, self.capacity))
        self._index.make_room(self.keys, size)
        self._note_lengths()
        self._their_lengths[...] = self._lengths

    def _let_go(self) -> None:
        """No view may outlast an array that moves."""
        self.hold(np.zeros((0, 1), bool), ())

    def _note_lengths(self) -> None:
        """The room and the cells, as this rank has them."""
        if not self.arrays:
            self.hold(self._columns[0].array, [column.array for column in self._columns[1:]])
        self._lengths = [len(self._keys.array), len(self._index.cells.array)]


class ScoredRows(KeyedRows):
    """Holds at most `capacity` rows: those with the highest scores, which are the last column."""

    def __init__(
        self, kernels: Any, space: Space, header: Array, columns: Columns, capacity: int | None
    ) -> None:
        super().__init__(kernels, space, header, [*columns, (1, _SCORE)])
        self.capacity = min(capacity or self.capacity, self.capacity)
        self._queue = EvictionQueue(space, header[_QUEUE:])

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._queue.nbytes

    @property
    def scores(self) -> Array:
        return self.arrays[-1][: self.size, 0]

    def rescore(self, slots: Array, scores: Array | int) -> None:
        """No score may fall."""
        self.changing(slots)[-1][slots, 0] = scores
        self._queue.note(self.scores, self.keys, slots, scores)

    def enter(self, keys: Array, scores: Array | int) -> tuple[Array, int]:
        """Gives new keys the slots that are free, and then those of the lowest rows.

        Returns their slots, with EMPTY for a key that is itself among the lowest, and how many
        keys have had to go.
        """
        free = min(self.capacity - self.size, len(keys))
        if free == len(keys):
            self.rescore(slots := self.append(keys), scores)
            return slots, 0
        excess = len(keys) - free
        taken, winners = self._queue.lowest(self.scores, self.keys, excess, scores, keys)
        entering = keys[winners]
        self._index.remove(self.keys.take(taken), taken)
        self._index.insert(entering[: len(taken)], taken)
        self.keys[taken] = entering[: len(taken)]
        if free:
            taken = np.concatenate([taken, self.append(entering[len(taken) :])])
        self.rescore(taken, scores if isinstance(scores, int) else scores[winners])
        slots = np.full(len(keys), EMPTY)
        slots[winners] = taken
        return slots, excess

    def remove(self, slots: Array) -> Array:
        moved = super().remove(slots)
        self._queue.note(self.scores, self.keys, moved, self.scores.take(moved))
        return moved

    def clear(self) -> None:
        super().clear()
        self._queue.clear()
