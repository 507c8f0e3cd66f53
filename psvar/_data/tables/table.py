"""What one rank knows of a table: where each row lives, and the shards within its reach."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.memory import Allocator, Memory
from psvar._data.tables.layout import TableLayout
from psvar._data.tables.marked_rows import MARK
from psvar._data.tables.open_shard import HEADER_WORDS, OpenShard, Site
from psvar._data.tables.outbox import NOTE_WORDS, Outbox
from psvar._data.tables.regions import Region
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.shards import FixedShard, Shard
from psvar._data.updates import Update
from psvar._protocol.membership import Membership
from psvar._protocol.specs import Spec

_MAPPINGS_FOR_AN_ARRAY = 2  # its own, and the rest of the addresses that were reserved for it


def _allocate_words(allocator: Allocator, count: int, words: int) -> tuple[int, Array]:
    offset, (flat,) = allocator.allocate([(count * words, np.dtype(np.int64), 0)])
    return offset, flat.reshape(count, words)


class Route(NamedTuple):
    """The distinct keys of a call, sorted by server."""

    keys: Array
    first: Array  # for each key, its first row in the call
    places: Array  # for each row of the call, where its key stands in `keys`
    parts: list[slice]  # of `keys`, for each server
    sizes: list[tuple[int, ...]]  # for each server, how many of its keys each table has

    def without(self, places: Sequence[int]) -> "Route":
        """With no keys for these servers."""
        parts = list(self.parts)
        for place in places:
            parts[place] = slice(0, 0)
        return self._replace(parts=parts)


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
            self.outboxes[worker] = Outbox(region, own_notes, self.width, self.update.sum_dtype)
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
        spec = self.spec
        self.likeness = spec.open, spec.dtype, self.width, spec.reduce, frozenset(self.shards)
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
        rows = -(-self.spec.shape[0] // self.servers)
        columns = [*self.columns, MARK]
        one = [(1, np.dtype(np.int64), 0), *((rows * n, kind, 1024) for n, kind in columns)]
        offset, arrays = allocator.allocate(one * len(in_group)) if in_group else (0, [])
        for order, place in enumerate(in_group):
            updates, *flat = arrays[order * len(one) : (order + 1) * len(one)]
            shaped = [part.reshape(rows, n) for part, (n, _) in zip(flat, columns, strict=True)]
            memory = allocator.memory
            self.shards[place] = FixedShard(self, shaped, updates, place, memory, offset + order)

    def route(self, keys: Array, sizes: Sequence[int] = ()) -> Route:
        """With `sizes`, the keys are those of a bundle that begins with this table."""
        # A push usually names the rows of the pull before it.
        call = (keys.tobytes(), sizes) if keys.nbytes <= 1 << 22 else None
        if self._last and self._last[0] == call:
            return self._last[1]
        route = self.arrange(keys, self.servers, sizes)
        self._last = call and (call, route)
        return route

    def arrange(self, keys: Array, servers: int, sizes: Sequence[int]) -> Route:
        distinct, first, places, ends = self.kernels.arrange(keys, servers, self.is_open, sizes)
        tables, bounds = len(sizes) or 1, [0, *ends.tolist()]
        parts = list(map(slice, bounds[::tables], bounds[tables::tables]))
        counts = map(operator.sub, bounds[1:], bounds)
        by_server = list(zip(*[counts] * tables, strict=True))
        return Route(distinct, first, places, parts, by_server)

    def merge(
        self, pushes: Sequence[tuple[Array, Array]], sizes: Sequence[int] = ()
    ) -> tuple[Route, Totals]:
        """Sums the rows of (keys, rows) pairs by key, from first to last.

        The totals may refer to those rows, until `kernels.joined` has made an array of them.
        """
        keys, parts = zip(*pushes, strict=True)
        route = self.route(keys[0] if len(keys) == 1 else np.concatenate(keys), sizes)
        return route, self.sum_rows(parts, route.first, route.places)
