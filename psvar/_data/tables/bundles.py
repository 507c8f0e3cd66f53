"""Tables that are alike travel together: one array of keys and one of rows for each server."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.errors import DataError, undefined_sum
from psvar._data.messages import ADD
from psvar._data.tables import merging
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.marked_rows import MarkedRows
from psvar._data.tables.merging import Write
from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.parts import Part
from psvar._data.tables.row_kernels import EMPTY, Totals
from psvar._data.tables.shards import Shard
from psvar._data.tables.table import Route, StoredTable


def _owners(sizes: Sequence[Sequence[int]]) -> Array:
    """For each key, its table's place in the bundle. They are short, for numpy's radix sort."""
    places = np.arange(len(sizes[0]), dtype=np.min_scalar_type(len(sizes[0])))
    return np.tile(places, len(sizes)).repeat(np.ravel(sizes))


class Bundle:
    """Its tables have one `likeness`. Keys come table after table, and `sizes` counts them."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self.tables = tables
        self.like = tables[0]
        self.numbers = tuple(table.number for table in tables)
        self.has_schedule = any(callable(getattr(t.update.optimizer, "lr", 0)) for t in tables)
        self._has_policy = any(table.spec.has_policy for table in tables)
        self._shards: dict[int, BundledShards] = {}

    def split(
        self, sizes: Sequence[Sequence[int]], keys: Array, rows: Array
    ) -> Iterator[tuple[StoredTable, Array, Array]]:
        """Each table's keys and rows. `sizes` has a list for each server that they go to."""
        owners = _owners(sizes)
        for order, table in enumerate(self.tables):
            own = np.flatnonzero(owners == order)
            yield table, keys.take(own), rows.take(own, axis=0)

    def part(
        self,
        action: int,
        route: Route,
        place: int,
        totals: Totals | None = None,
        rate: float | None = None,
    ) -> Part:
        own, sizes, columns = route.parts[place], route.sizes[place], route.columns
        keys = self.like.shares(route.span)[place].slots if route.span else route.keys[own]
        if isinstance(columns, np.ndarray):
            start = sum(size for (size,) in route.sizes[:place])
            keys = route.keys[start : start + sizes[0]]
            columns = columns[own] - start * self.like.column_count
        return Part(action, self.numbers, sizes, keys, columns, totals, rate)

    def merge_for_shard(self, pushes: Sequence[Part], place: int) -> tuple[Part, Array | None]:
        """Sums the workers' pushes to one server, from first to last, for `BundledShards.apply`."""
        like = self.like
        if not pushes:
            nothing = Totals((np.empty((0, like.width), like.update.sum_dtype),))
            sizes = [0] * len(self.tables)
            return Part(ADD, self.numbers, sizes, np.empty(0, np.uint64), None, nothing), None
        if len(pushes) == 1:
            return pushes[0], None
        *_, keys, columns, _, _ = zip(*pushes, strict=True)
        rate = self._common_rate(pushes)
        are_ranges = all(isinstance(each, range) for each in keys)
        if are_ranges and len(set(keys)) == 1 and merging.are_alike(columns):
            total = like.sum_arrays([push.rows for push in pushes])
            return pushes[0]._replace(totals=Totals((total,)), rate=rate), None
        keys = tuple(like.ranges.rows_at(place, k) if isinstance(k, range) else k for k in keys)
        writes = [Write(k, push.columns, push.rows) for k, push in zip(keys, pushes, strict=True)]
        route, totals = self.merge([push.sizes for push in pushes], writes, 1)
        counts = None
        if self._has_policy and isinstance(route.columns, np.ndarray):
            distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
            counts = counts.take(distinct.searchsorted(route.keys))
        elif self._has_policy:
            counts = np.bincount(route.places)
        return self.part(ADD, route, 0, totals, rate), counts

    def _common_rate(self, pushes: Sequence[Part]) -> float | None:
        """A worker with no rows may have stopped its scheduler."""
        given = {push.rate for push in pushes if len(push.keys)}
        if len(given) <= 1:
            return next(iter(given), None)
        own: Any = self.like.update.rate
        low, *_, high = sorted(own if each is None else each for each in given)
        if not math.isclose(low, high):
            raise DataError(
                f"the workers have pushed to {self.like.spec.label} in one step with different "
                f"learning rates, {low:g} and {high:g}. Step each worker's scheduler alike, and "
                "give one that watches a loss the psvar.average of that."
            )
        return float(low)

    def merge(
        self, sizes: Sequence[Sequence[int]], pushes: Sequence[Write], servers: int
    ) -> tuple[Route, Totals]:
        """Their keys go through the tables several times, with a list of `sizes` for each."""
        like = self.like
        if len(self.tables) == 1:
            route, parts = merging.join(like, merging.widened_if_cheaper(like, pushes), servers)
            return route, like.totals(route, parts)
        keys, by_table = (
            np.concatenate([p.keys for p in pushes]),
            _owners(sizes).argsort(kind="stable"),
        )
        route = like.arrange(keys.take(by_table), servers, np.sum(sizes, axis=0).tolist())
        places = np.empty_like(route.places)
        places[by_table] = route.places
        route = route._replace(first=by_table.take(route.first), places=places)
        return route, like.totals(route, [push.rows for push in pushes])

    def at(self, place: int) -> "BundledShards":
        if (shards := self._shards.get(place)) is None:
            shards = self._shards[place] = BundledShards(self.tables, place)
        return shards


class BundledShards:
    """One server's shard of each table. The caller holds the lock."""

    def __init__(self, tables: Sequence[StoredTable], place: int) -> None:
        self._tables = tables
        self._like = like = tables[0]
        self._shards = [table.shards[place] for table in tables]
        self._open_shards = [shard for shard in self._shards if isinstance(shard, OpenShard)]
        self._has_policy = any(table.spec.has_policy for table in tables)
        self.lock = ShardLock.joined([shard.lock for shard in self._shards])
        # The compiled kernels take several arrays as one, which saves their calls for each table.
        self._are_one = like.kernels.joins_arrays
        self._have_one_rule = len({table.spec.optimizer for table in tables}) == 1
        self._update_counts = tuple(shard.update_count[None] for shard in self._shards)
        self._ones = Totals((np.ones((len(tables), 1), np.int64),))

    def read_into(
        self, sizes: Sequence[int], keys: Array, out: Array, positions: Array, create: bool
    ) -> None:
        if len(self._shards) == 1:
            self._shards[0].read_into(keys, out, positions, create)
            return
        if not self._are_one:
            for shard, part in self._parts(sizes):
                shard.read_into(keys[part], out, positions[part], create)
            return
        parts, sources = self.rows_at(sizes, keys, self.slots_to_read(sizes, keys, create))
        self._like.kernels.move_rows(parts, sources, out, positions)

    def slots_to_read(self, sizes: Sequence[int], keys: Array, create: bool) -> Array:
        """Each key's slot in its own shard, or EMPTY."""
        if not self._like.is_open:
            return self._like.slots_of(keys)
        indexes = list(map(OpenShard.index_for, self._open_shards, sizes))
        found: tuple[Array, int] = self._like.kernels.find_in_tables(indexes, keys)
        slots, missing = found
        for shard, new in self._missing(sizes, slots) if missing and create else ():
            slots[new] = shard.slots_to_read(keys[new], create)[0]
        return slots

    def loads(self) -> list[int]:
        """It changes when keys get other slots outside a step. It needs no lock."""
        return [shard.loads for shard in self._open_shards]

    def rows_at(self, sizes: Sequence[int], keys: Array, slots: Array) -> tuple[Any, Array]:
        """Arrays that hold the rows of those slots, and where, if they are laid end to end."""
        parts, sources = self._values(), self._joined(sizes, slots)
        if not self._like.is_open or slots.min(initial=0) != EMPTY:
            return parts, sources
        for shard, new in self._missing(sizes, slots):
            starting_rows = np.empty((len(new), self._like.width), self._like.dtype)
            shard.put_starting_rows(starting_rows, places := np.arange(len(new)), keys[new])
            sources[new], parts = places + sum(map(len, parts)), (*parts, starting_rows)
        return parts, sources

    def apply(self, push: Part, divisor: float, pushes: Array | None = None) -> None:
        """One update of each table. `pushes` counts each key's workers, where that matters."""
        _, _, sizes, keys, columns, totals, rate = push
        like, update = self._like, self._like.update
        assert totals
        for table in self._tables:
            table.update.pushed_rate = rate
        if len(self._shards) == 1:
            self._shards[0].apply(keys, totals, divisor, 1 if pushes is None else pushes, columns)
            return
        assert not isinstance(keys, range)
        if not (self._are_one and self._can_update_as_one(divisor if update.mean else 1)):
            for shard, part in self._parts(sizes):
                shard.apply(keys[part], totals.cut(part), divisor, _cut(pushes, part))
            return
        if self._has_policy:
            parts = self._parts(sizes)
            slots = np.concatenate(
                [s.slots_to_update(keys[p], _cut(pushes, p))[0] for s, p in parts]
            )
            kept = np.flatnonzero(slots != EMPTY)
            slots, totals = self._joined(sizes, slots)[kept], totals.cut(kept)
        else:
            slots = self._joined(sizes, self.slots_to_read(sizes, keys, create=True))
        arrays = self._changing(slots)
        if update.fused:
            divisor, lr = divisor if update.mean else 1, update.rate_after(0)
            update.fused.update_rows(arrays, slots, totals, divisor, lr)
        else:
            try:
                like.kernels.add_rows(arrays[0], slots, totals)
            except FloatingPointError:
                label = f"{like.spec.label}, or one that was pushed with it,"
                raise undefined_sum(label, like.spec.dtype) from None
        like.kernels.add_rows(self._update_counts, None, self._ones)

    def _can_update_as_one(self, divisor: float) -> bool:
        fused, rate = self._like.update.fused, self._like.update.rate
        if not (self._have_one_rule and fused and fused.joins_arrays):
            return self._have_one_rule and self._like.only_adds
        are_alike = all(table.update.rate == rate for table in self._tables)  # a call may set it
        lr = self._like.update.rate_after(0) if not callable(rate) else np.inf
        return are_alike and fused.takes(lr, divisor)

    def _parts(self, sizes: Sequence[int]) -> Iterator[tuple[Shard, slice]]:
        start = 0
        for shard, size in zip(self._shards, sizes, strict=True):
            yield shard, slice(start, start := start + size)

    def _missing(self, sizes: Sequence[int], slots: Array) -> Iterator[tuple[Shard, Array]]:
        """The shards that lack some of their keys, and where those stand."""
        new = np.flatnonzero(slots == EMPTY)
        ends = [0, *new.searchsorted(list(itertools.accumulate(sizes))).tolist()]
        for shard, (start, stop) in zip(self._shards, itertools.pairwise(ends), strict=True):
            if start < stop:
                yield shard, new[start:stop]

    def _joined(self, sizes: Sequence[int], slots: Array) -> Array:
        """The slots in the shards laid end to end."""
        starts = np.array([0, *itertools.accumulate(map(len, self._values()[:-1]))])
        joined: Array = slots + starts.repeat(sizes)
        return joined

    def _changing(self, slots: Array) -> list[tuple[Array, ...]]:
        """Each of the table's columns, for writing to these slots."""
        columns = MarkedRows.changing_together([shard.rows for shard in self._shards], slots)
        return columns[: len(self._like.columns)]

    def _values(self) -> tuple[Array, ...]:
        return tuple([shard.arrays[0] for shard in self._shards])


def _cut(pushes: Array | None, part: slice) -> Array | int:
    return 1 if pushes is None else pushes[part]
