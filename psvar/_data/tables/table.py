"""What one rank knows of a table: where each row lives, and the shards within its reach."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.errors import undefined_sum
from psvar._data.memory import Allocator, Memory
from psvar._data.tables import row_kernels
from psvar._data.tables.layout import Columns, Keys, TableLayout
from psvar._data.tables.marked_rows import MARK
from psvar._data.tables.open_shard import HEADER_WORDS, OpenShard, Site
from psvar._data.tables.outbox import NOTE_WORDS, Outbox
from psvar._data.tables.ranges import Ranges, Share
from psvar._data.tables.regions import Region
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.shards import FixedShard, Shard
from psvar._data.updates import Update
from psvar._protocol.membership import Membership
from psvar._protocol.specs import Spec

_MAPPINGS_FOR_AN_ARRAY = 2  # its own, and the rest of the addresses that were reserved for it
_NO_KEYS = np.empty(0, np.uint64)
_MANY_KEYS, _NARROW = 1 << 13, 4
# Routing a key takes as long as moving so much of a table, within a host and to another.
_BYTES_FOR_A_KEY, _FAR_BYTES_FOR_A_KEY = 96, 32
_LARGEST_KEPT_BLOCK = 31 << 20


def _allocate_words(allocator: Allocator, count: int, words: int) -> tuple[int, Array]:
    offset, (flat,) = allocator.allocate([(count * words, np.dtype(np.int64), 0)])
    return offset, flat.reshape(count, words)


class Route(NamedTuple):
    """The distinct keys of a call, sorted by server. Each has a row, unless elements have."""

    keys: Array
    first: Array  # for each key, its first row in the call
    places: Array  # for each row of the call, where its key stands in `keys`
    parts: list[slice]  # of the rows, for each server
    sizes: list[tuple[int, ...]]  # for each server, how many of its keys each table has
    columns: Columns = None
    span: range | None = None  # a slice of a fixed table needs no keys, `first` or `places`

    def shape(self, table: TableLayout) -> tuple[int, int]:
        return len(self.span or self.first), table.width_of(self.columns)


@functools.lru_cache(maxsize=16)
def _shares(ranges: Ranges, span: range) -> list[Share]:
    return [ranges.share(place, span) for place in range(ranges.servers)]


class StoredTable(TableLayout):
    def __init__(self, number: int, spec: Spec, update: Update, servers: int, core: Any) -> None:
        super().__init__(spec, update, servers, core)
        self.number = number
        self.shards: dict[int, Shard] = {}
        self.in_group: Sequence[int] = ()  # the servers
        self.outboxes: dict[int, Outbox] = {}  # of the group's workers, by rank
        self.outbox: Outbox | None = None  # this rank's own, if it can use one
        self.likeness: Hashable = None  # equal for tables that can travel in one bundle
        self._last: tuple[tuple[bytes, Sequence[int]], Route] | None = None
        self._open_shards: dict[int, Site] = {}  # of the group's others

    def place_shards(self, allocator: Allocator, membership: Membership, rank: int) -> None:
        """All ranks of a group do this alike."""
        group, memory = membership.group_of[rank], allocator.memory
        self.in_group = [
            place for place, server in enumerate(membership.servers) if server in group
        ]
        if not self.is_open:
            self._place_fixed(allocator)
            return
        if len(group) > 1 and self.in_group:
            offset, headers = _allocate_words(allocator, len(self.in_group), HEADER_WORDS)
            for order, place in enumerate(self.in_group):
                region = self._regions(memory, group, membership.servers[place])[0]
                self._open_shards[place] = Site(region, headers[order], offset + order)
        if (own := membership.server_id.get(rank)) is not None:
            site = self._open_shards.pop(own, None)
            site = site if site and site.region.is_usable() else None
            self.shards[own] = OpenShard(self, own, memory, site)

    def place_outboxes(self, allocator: Allocator, membership: Membership, rank: int) -> None:
        """In sync mode, after the shards."""
        group, workers = membership.group_of[rank], membership.group_workers(rank)
        if len(group) == 1 or not (workers and self.in_group):
            return
        _, notes = _allocate_words(allocator, len(workers), NOTE_WORDS * len(self.in_group))
        for worker, own_notes in zip(workers, notes, strict=True):
            region = self._regions(allocator.memory, group, worker)[1]
            self.outboxes[worker] = Outbox(region, own_notes, self)
            if worker == rank and region.is_usable():
                self.outbox = self.outboxes[worker]

    def join_group(self, most_mappings: int) -> int:
        """On a worker, once the table is ready and so each server has chosen where its shard lies.

        Returns how many mappings that can take. With too few, this worker uses messages.
        """
        others = {
            place: OpenShard(self, place, site.region.memory, site)
            for place, site in self._open_shards.items()
            if site.is_used
        }
        self._open_shards.clear()
        arrays = sum(shard.array_count for shard in others.values()) + len(self.outboxes)
        if (mappings := _MAPPINGS_FOR_AN_ARRAY * arrays) > most_mappings:
            self.outbox, mappings = None, 0
        else:
            self.shards |= others
        kind = self.is_open, self.dtype, self.width, self.spec.reduce, self.ranges
        self.likeness = *kind, frozenset(self.shards)
        return mappings

    def release(self) -> None:
        self.shards.clear()
        self.outboxes.clear()
        self._open_shards.clear()
        self.outbox = None

    def _regions(self, memory: Memory, group: Sequence[int], rank: int) -> tuple[Region, Region]:
        """For this rank's shard, and for its outbox."""
        number = 2 * (self.number * len(group) + group.index(rank))
        return Region(memory, number), Region(memory, number + 1)

    def _place_fixed(self, allocator: Allocator) -> None:
        in_group = self.in_group
        rows = self.ranges.slots_for(self.spec.shape[0])
        columns = [*self.columns, MARK]
        one = [(1, np.dtype(np.int64), 0), *((rows * n, kind, 1024) for n, kind in columns)]
        offset, arrays = allocator.allocate(one * len(in_group)) if in_group else (0, [])
        for order, place in enumerate(in_group):
            updates, *flat = arrays[order * len(one) : (order + 1) * len(one)]
            shaped = [part.reshape(rows, n) for part, (n, _) in zip(flat, columns, strict=True)]
            memory = allocator.memory
            self.shards[place] = FixedShard(self, shaped, updates, place, memory, offset + order)

    def route(self, keys: Keys, sizes: Sequence[int] = (), columns: Columns = None) -> Route:
        """With `sizes`, the keys are those of a bundle that begins with this table.

        A range of keys has a step of 1, and is not empty. An array of columns has one for each key.
        """
        if isinstance(keys, range):
            counts = [len(share.slots) for share in self.shares(keys)]
            parts = _cut_at(list(itertools.accumulate(counts)))
            return Route(_NO_KEYS, _NO_KEYS, _NO_KEYS, parts, list(zip(counts)), columns, keys)
        if isinstance(columns, np.ndarray):
            return self.arrange_elements(keys, columns, self.servers)
        if columns is not None:
            return self.route(keys)._replace(columns=columns)
        # A push usually names the rows of the pull before it.
        call = (keys.tobytes(), sizes) if keys.nbytes <= 1 << 22 else None
        if self._last and self._last[0] == call:
            return self._last[1]
        route = self.arrange(keys, self.servers, sizes)
        self._last = call and (call, route)
        return route

    def arrange(self, keys: Array, servers: int, sizes: Sequence[int]) -> Route:
        kind = self.is_open, sizes, self.ranges.shift
        distinct, first, places, ends = self.kernels.arrange(keys, servers, *kind)
        tables, bounds = len(sizes) or 1, [0, *ends.tolist()]
        parts = list(map(slice, bounds[::tables], bounds[tables::tables]))
        counts = map(operator.sub, bounds[1:], bounds)
        by_server = list(zip(*[counts] * tables, strict=True))
        return Route(distinct, first, places, parts, by_server)

    def arrange_elements(self, keys: Array, columns: Array, servers: int) -> Route:
        rows = self.arrange(keys, servers, ())
        codes = (rows.places * self.column_count + columns).view(np.uint64)
        codes, first, places, _ = row_kernels.arrange(codes, 1, False)  # which sorts them
        positions = codes.view(np.int64)
        ends = positions.searchsorted([part.stop * self.column_count for part in rows.parts])
        return Route(rows.keys, first, places, _cut_at(ends.tolist()), rows.sizes, positions)

    def places_if_dense(self, keys: Keys, columns: Columns, is_read: bool) -> Array | None:
        """Where a call's rows or elements lie in the table, if that is best moved whole.

        It is for many single numbers, as finding the distinct ones takes longer than that.
        """
        if len(keys) < _MANY_KEYS or isinstance(keys, range) or isinstance(columns, range):
            return None
        if (
            self.is_open
            or self.width_of(columns) > _NARROW
            or (self.spec.optimizer and not is_read)
        ):
            return None
        # What a push leaves alone hardly crosses a network, as it is encoded.
        is_far = is_read and len(self.shards) < self.servers
        if self.spec.nbytes > len(keys) * (_FAR_BYTES_FOR_A_KEY if is_far else _BYTES_FOR_A_KEY):
            return None
        # Once glibc has freed such a block it keeps smaller ones. Page faults took half of a call.
        np.empty(min(4 * self.spec.nbytes, _LARGEST_KEPT_BLOCK), np.uint8)
        rows = keys.view(np.int64)
        return rows if columns is None else rows * self.column_count + columns

    def spread(self, places: Array, rows: Array) -> Array:
        """A push to all rows, which has the bits of the one to these places."""
        whole = np.full((self.spec.shape[0], self.width), self.identity, rows.dtype)
        try:
            add = self.update.extreme or np.add
            row_kernels.add_at(whole.reshape(-1, rows.shape[1]), places, rows, add)
        except FloatingPointError:
            raise undefined_sum(self.spec.label, self.spec.dtype) from None
        return whole

    def shares(self, span: range) -> list[Share]:
        return _shares(self.ranges, span)

    def keys_of(self, route: Route) -> Array:
        if not route.span:
            return route.keys
        shares = enumerate(self.shares(route.span))
        return np.concatenate([self.ranges.rows_at(place, share.slots) for place, share in shares])

    def totals(self, route: Route, parts: Sequence[Array]) -> Totals:
        """Combines the rows of a call with no span by key, from first to last.

        The totals may refer to those rows, until `kernels.joined` has made an array of them.
        """
        if extreme := self.update.extreme:
            return row_kernels.sum_rows(parts, route.first, route.places, extreme)
        try:
            totals: Totals = self.kernels.sum_rows(parts, route.first, route.places)
        except FloatingPointError:
            raise undefined_sum(self.spec.label, self.spec.dtype) from None
        return totals

    def last_of(self, parts: Sequence[Array], route: Route, room: Array | None = None) -> Array:
        """The rows of a call in the route's order, in other memory. Of repeats, the last counts."""
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if route.span:
            dealt = np.empty_like(rows) if room is None else room
            for share, part in zip(self.shares(route.span), route.parts, strict=True):
                share.take(rows, dealt[part])
            return dealt
        last = np.empty(len(route.first), np.intp)
        last[route.places] = np.arange(len(rows))
        return rows.take(last, axis=0)


def _cut_at(ends: list[int]) -> list[slice]:
    return list(map(slice, [0, *ends], ends))
