"""A worker's walk through its share of a table's rows, between barriers."""

import functools
import itertools
from collections import deque
from collections.abc import Generator
from typing import Any

from psvar._data.dtypes import Array
from psvar._data.messages import CENSUS, GET, KEYS, SET
from psvar._data.tables.parts import Part
from psvar._data.tables.ranges import Ranges
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import StoredTable
from psvar._engine.rank import Rank
from psvar._engine.table_worker import TableWorker
from psvar._errors import Error, callers_own
from psvar._protocol.calls import Call, Operation, Result

_BLOCK_ELEMENTS = 1 << 22
_ROWS_FOR_KEPT_KEYS = 16  # in bytes. Working keys out takes a tenth of a pass over their rows.
_KEYS_ALWAYS_KEPT = 1 << 21  # of narrow rows, for which it takes longer than a dot product
# It names no table, as workers may end the walks of a `zip` in different orders.
MEETING = Call("local")

_Slots = tuple[int, range]  # of one server
# Whoever runs these sends back each one's result. Barriers stand apart, for their replays.
Stages = Generator[Operation[Any] | Call, Any, Result]


@functools.lru_cache(maxsize=16)
def _sizes(ranges: Ranges, rows: int) -> list[int]:
    return [ranges.slots_below(place, rows) for place in range(ranges.servers)]


class LocalWalk:
    """The table stands still meanwhile, so its slots name its rows, and no lock is needed."""

    def __init__(self, rank: Rank, tables: TableWorker, table: StoredTable, writes: bool) -> None:
        self._rank = rank
        self._tables = tables
        self._table = table
        self._writes = writes
        self._shares: dict[int, list[_Slots]] = {}  # by rank, until a barrier finds them done
        self._left: deque[_Slots] = deque()  # those that this worker has yet to visit
        self._lent: tuple[_Slots, Array] | None = None  # to be written back

    @property
    def has_blocks(self) -> bool:
        return bool(self._left)

    def begin(self) -> Stages[None]:
        table, membership = self._table, self._rank.membership
        present = yield from self._meet()
        yield self._tables.freeze(table)
        if table.is_open:
            sizes = [int(each[0]) for each in (yield self._tables.ask_servers(table, CENSUS))]
        else:
            sizes = _sizes(table.ranges, table.spec.shape[0])
        host_of = membership.host_of
        serving = {host_of[server] for server in membership.servers}
        for place, (server, size) in enumerate(zip(membership.servers, sizes, strict=True)):
            near = [
                w for w in present if host_of[w] == host_of[server] or host_of[w] not in serving
            ]
            takers = [server] if server in present else near or present
            cuts = (size * part // len(takers) for part in range(len(takers) + 1))
            for taker, ends in zip(takers, itertools.pairwise(cuts), strict=True):
                self._shares.setdefault(taker, []).append((place, range(*ends)))
        self._take_share()

    def advance(self, stops: bool = False) -> Stages[tuple[Array, Array] | None]:
        """The next keys and rows, or None once all workers are done."""
        if self._lent:
            yield self._write_back(*self._lent)
        while stops or not self._left:
            present = yield from self._meet()
            if (lost := sorted(self._shares.keys() - present)) and not self._writes:
                left, self._shares = self._shares, {}
                for taker, rank in zip(itertools.cycle(present), lost):
                    self._shares.setdefault(taker, []).extend(left[rank])
                self._take_share()
                continue
            if writes := self._tables.thaw(self._table):
                yield (block for write in writes for block in write)
            yield from self._meet()
            if lost:
                who, label = self._rank.membership.describe(lost[0]), self._table.spec.label
                text = f"{who} was lost in local(write=True), and may have left rows of {label}"
                raise callers_own(Error(f"{text} unchanged. Set them again, or load a checkpoint."))
            return None
        # All walks under way cut alike, so that a `zip` pairs tables of different widths.
        step = max(_BLOCK_ELEMENTS // self._tables.widest_frozen(), 1)
        place, slots = self._left.popleft()
        if len(slots) > step:
            self._left.appendleft((place, slots[step:]))
        block: tuple[Array, Array] = yield self._read((place, slots[:step]))
        return block

    def _meet(self) -> Stages[list[int]]:
        present = (yield MEETING).present
        return [rank for rank in self._rank.membership.workers if present >> rank & 1]

    def _take_share(self) -> None:
        self._left.extend(each for each in self._shares.get(self._rank.number, ()) if each[1])

    def _read(self, block: _Slots) -> Operation[tuple[Array, Array]]:
        table, (place, slots), kept = self._table, block, self._tables.walked_keys
        keys: Array | None
        if place in table.shards:
            rows = table.shards[place].view(slots, self._writes)
        else:
            rows = yield from self._tables.ask_server(table, place, GET, slots)
            rows = rows if rows.flags.writeable else rows.copy()
        if table.is_open:
            keys = yield from self._tables.ask_server(table, place, KEYS, slots)
        elif (keys := kept.get((table.ranges, block))) is None:
            keys = table.ranges.rows_at(place, slots)
            is_wide = rows.nbytes >= _ROWS_FOR_KEPT_KEYS * keys.nbytes
            if is_wide or sum(map(len, kept.values())) + len(keys) <= _KEYS_ALWAYS_KEPT:
                kept[table.ranges, block] = keys
        keys.flags.writeable = False
        if self._writes:
            self._lent = block, rows
            self._tables.defer(table.number)
        self._rank.progress.writes.count += 1  # each block is progress, which no checksum need show
        return keys, rows

    def _write_back(self, block: _Slots, rows: Array) -> Operation[None]:
        (place, slots), self._lent = block, None
        part = Part(SET, (self._table.number,), (), slots, None, Totals((rows,)))
        return self._tables.tell_server(place, part)
