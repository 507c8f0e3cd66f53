"""One server's rows of an open table: makes, admits, evicts and deletes them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.errors import DataError
from psvar._data.memory import Memory
from psvar._data.tables.growing import Space
from psvar._data.tables.keyed_rows import ROWS_WORDS, KeyedRows, ScoredRows
from psvar._data.tables.layout import TableLayout, as_slice
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.regions import REGION_BYTES, Region
from psvar._data.tables.row_kernels import EMPTY
from psvar._data.tables.shards import Shard
from psvar._protocol import wording

# A shard's header. The clock counts updates and assignments. No load sets it back behind a score.
_IS_READY, _IS_CHANGING, _UPDATES, _CLOCK, _ADMITTED, _DROPPED, _EVICTED, _LOADS, _ROWS = range(9)
_CANDIDATES = _ROWS + ROWS_WORDS
HEADER_WORDS = 32  # whole cache lines
_LEAST_CANDIDATES = 1 << 10
_OTHER_BYTES_FOR_A_ROW = 256  # more than the keys, indexes, scores and queues take
_COUNT = 1, np.dtype(np.int64)


class Site(NamedTuple):
    """Where a shard lies in its group's memory. Any of the group's workers can change it there."""

    region: Region
    header: Array
    lock_key: int

    @property
    def is_used(self) -> bool:
        return bool(self.header[_IS_READY])


class Census(NamedTuple):
    rows: int = 0
    bytes: int = 0
    admitted: int = 0
    dropped: int = 0
    evicted: int = 0


class OpenShard(Shard):
    """With no site, it lies in its server's own memory."""

    rows: KeyedRows

    def __init__(self, table: TableLayout, place: int, memory: Memory, site: Site | None) -> None:
        self._header = header = site.header if site else np.zeros(HEADER_WORDS, np.int64)
        self._site = site
        self._has_policy = table.spec.has_policy
        spec, kernels, share = table.spec, table.kernels, table.share_of(place)
        most_rows = REGION_BYTES // 2 // (table.row_bytes + _OTHER_BYTES_FOR_A_ROW)
        space = Space(memory, site.region if site else None, most_rows)
        own = kernels, space, header[_ROWS:_CANDIDATES], table.columns
        self.rows = ScoredRows(*own, share) if share else KeyedRows(*own)
        # Keys that are not yet admitted, each with its count. The oldest are forgotten first.
        self.candidates: ScoredRows | None = None
        if spec.min_count > 1:
            most, words = share and max(share, _LEAST_CANDIDATES), header[_CANDIDATES:][:ROWS_WORDS]
            self.candidates = ScoredRows(kernels, space, words, [_COUNT], most)
        self.array_count = space.count
        self._sets = [self.rows, *filter(None, [self.candidates])]
        keys, marks = ([site.lock_key], [header[_IS_CHANGING:]]) if site else ([], [])
        lock = ShardLock(memory, keys, marks)
        super().__init__(table, self.rows, header[_UPDATES : _UPDATES + 1], lock)
        if not header[_IS_READY]:  # this is its server
            for each in self._sets:
                each.start()
            header[_IS_READY] = True

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def loads(self) -> int:
        return int(self._header[_LOADS])

    def census(self) -> Census:
        """It needs no lock."""
        counts = self._header[_ADMITTED : _EVICTED + 1].tolist()
        return Census(self.size, sum(each.nbytes for each in self._sets), *counts)

    def keys(self, slots: range | None = None) -> Array:
        self._follow()
        return self.rows.keys[slice(None) if slots is None else as_slice(slots)].copy()

    # Pulls and pushes

    def slots_to_read(self, keys: Array, create: bool) -> tuple[Array, int]:
        slots, missing = self._find(self.rows, keys)
        if missing and create and not self._has_policy:
            self._make(keys, slots, 0)
            return slots, 0
        return slots, missing

    def slots_to_update(self, keys: Array, pushes: Array | int) -> tuple[Array, int]:
        if not self._has_policy:
            return self.slots_to_read(keys, create=True)
        slots, _ = self._find(self.rows, keys)
        self._header[_CLOCK] += 1
        self._admit(keys, slots, pushes)
        return slots, int(np.count_nonzero(slots == EMPTY))

    def index_for(self, size: int) -> tuple[Array, Array, int]:
        self._follow()
        return self.rows.index_for(size)

    def _slots_to_overwrite(self, keys: Array, is_whole: bool) -> Array:
        """A key that is assigned needs no earlier pushes."""
        slots, _ = self._find(self.rows, keys)
        self._header[_CLOCK] += 1
        self._remove(self.candidates, keys)
        self._make(keys, slots, self._rescore(slots, 1), starts=not is_whole)
        return slots

    def delete(self, keys: Array) -> None:
        for each in self._sets:
            self._remove(each, keys)

    # Checkpoints

    def restore(self, keys: Array, columns: Mapping[int, Array]) -> None:
        """The scores are the column after the table's own. Without them, all rows tie."""
        slots, _ = self._find(self.rows, keys)
        scores = columns[last][:, 0] if (last := len(self._table.columns)) in columns else 0
        if self._table.spec.evict == "lru":
            self._keep_clock_ahead(scores)
        self._make(keys, slots, scores, starts=False)
        self._put_kept(slots, {place: rows for place, rows in columns.items() if place < last})

    def restore_candidates(self, keys: Array, counts: Array, scores: Array) -> None:
        if self.candidates:
            self._keep_clock_ahead(scores)
            self._count(keys, counts, scores)

    def restore_clock(self, clock: int) -> None:
        """So that the shards' scores stay comparable, for a later load on another layout."""
        self._header[_CLOCK] = clock

    def reserve(self, rows: int) -> None:
        """Before a load of about so many."""
        try:
            self.rows.reserve(rows)
        except (MemoryError, OSError):
            raise self._out_of_memory() from None

    def _clear_rows(self, keeps_state: bool) -> None:
        self._header[_LOADS] += 1
        self._follow()
        for each in self._sets:
            each.clear()

    def _keep_clock_ahead(self, scores: Array | int) -> None:
        self._header[_CLOCK] = np.max(scores, initial=self._header[_CLOCK])

    # Changes to the set of keys. `slots` are those of `keys`, and are kept up to date.

    def _admit(self, keys: Array, slots: Array, pushes: Array | int) -> None:
        if not self.candidates:
            self._make(keys, slots, self._rescore(slots, pushes))
            return
        new, pushes = np.flatnonzero(slots == EMPTY), np.broadcast_to(pushes, len(keys)).copy()
        counts = self._count(keys.take(new), pushes.take(new), int(self._header[_CLOCK]))
        is_early = counts < self._table.spec.min_count
        self._header[_DROPPED] += pushes[new[is_early]].sum()
        pushes[new] = counts
        self._make(keys, slots, self._rescore(slots, pushes), new[~is_early])

    def _count(self, keys: Array, pushes: Array, scores: Array | int) -> Array:
        """Returns the counts of these keys with their pushes, and keeps those that are too low."""
        assert self.candidates
        candidates, (slots, _) = self.candidates, self._find(self.candidates, keys)
        is_known, counts = slots != EMPTY, pushes.copy()
        counts[is_known] += candidates.arrays[0][slots[is_known], 0]
        # A load has one score for each key, and admits none.
        stays = (counts < self._table.spec.min_count) | (not isinstance(scores, int))
        known, new = np.flatnonzero(is_known & stays), np.flatnonzero(~is_known & stays)
        self._header[_IS_CHANGING] = True
        try:
            candidates.changing(slots[known])[0][slots[known], 0] = counts[known]
            candidates.rescore(slots[known], _of(scores, known))
            if len(admitted := slots[is_known & ~stays]):
                candidates.remove(admitted)
            entered, _ = candidates.enter(keys[new], _of(scores, new))
        except (MemoryError, OSError):
            raise self._out_of_memory() from None
        new, entered = new[entered != EMPTY], entered[entered != EMPTY]
        candidates.changing(entered)[0][entered, 0] = counts[new]
        self._header[_IS_CHANGING] = False
        return counts

    def _rescore(self, slots: Array, pushes: Array | int) -> Array | int:
        """Scores the rows that exist. Returns the scores for those keys that have none."""
        if not isinstance(rows := self.rows, ScoredRows):
            return 0
        known = np.flatnonzero(slots != EMPTY)
        theirs = slots.take(known)
        if self._table.spec.evict == "lfu":
            rows.rescore(theirs, rows.scores.take(theirs) + _of(pushes, known))
            return pushes
        rows.rescore(theirs, clock := int(self._header[_CLOCK]))
        return clock

    def _make(
        self,
        keys: Array,
        slots: Array,
        scores: Array | int,
        new: Array | None = None,
        starts: bool = True,
    ) -> None:
        """Makes rows for the keys at the places `new`, or else for all that have none."""
        new = np.flatnonzero(slots == EMPTY) if new is None else new
        if not len(new):
            return
        rows, entering, evicted = self.rows, keys.take(new), 0
        self._header[_IS_CHANGING] = True
        try:
            if isinstance(rows, ScoredRows):
                made, evicted = rows.enter(entering, _of(scores, new))
            else:
                made = rows.append(entering)
        except (MemoryError, OSError):
            raise self._out_of_memory() from None
        slots[new] = made
        if evicted:
            slots[rows.keys.take(slots) != keys] = EMPTY  # a row of this very call may have gone
            made, entering = made[made != EMPTY], entering[made != EMPTY]
        values, *others = rows.changing(made)[: len(self._table.columns)]
        if starts:
            self.put_starting_rows(values, made, entering)
        for array in others:
            array[made] = 0
        self._header[_ADMITTED] += len(new)
        self._header[_EVICTED] += evicted
        self._header[_IS_CHANGING] = False

    def _remove(self, rows: KeyedRows | None, keys: Array) -> None:
        if rows:
            slots, _ = self._find(rows, keys)
            self._header[_IS_CHANGING] = True
            rows.remove(slots[slots != EMPTY])
            self._header[_IS_CHANGING] = False

    def _put_kept(self, slots: Array, columns: Mapping[int, Array]) -> None:
        kept = slots != EMPTY if (slots == EMPTY).any() else slice(None)
        arrays = self.rows.changing(slots[kept])
        for column, rows in columns.items():
            self._table.kernels.put_rows(arrays[column], slots[kept], rows[kept])

    def _find(self, rows: KeyedRows, keys: Array) -> tuple[Array, int]:
        self._follow()
        return rows.find(keys)

    def _follow(self) -> None:
        try:
            for each in self._sets:
                each.follow()
        except OSError:
            raise self._out_of_memory() from None

    def _out_of_memory(self) -> DataError:
        limits = " or vm.max_map_count, as each worker maps all shards of its host"
        return DataError(
            f"the open {self._table.spec.label} cannot grow: one server's shard has "
            f"{self.size:,} rows in {wording.size(self.census().bytes)}, and its memory has run "
            "out. Use more hosts or a narrower table, or bound it with max_rows. If the host has "
            f"memory left, raise ulimit -v{limits if self._site else ''}."
        )


def _of(numbers: Array | int, places: Array) -> Array | int:
    """One number stands for all keys."""
    return numbers if isinstance(numbers, int) else numbers.take(places)
