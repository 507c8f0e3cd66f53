"""The inner loops of tables, in vectorised numpy. `compiled_rows` has the same in C.

Rows are 2-D and contiguous. Keys are uint64. Both versions add in one order, so they give the
same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data import arithmetic
from psvar._data.dtypes import Array
from psvar._protocol.range_map import turn

EMPTY = -1
joins_arrays = False  # whether a tuple of arrays may stand for a shard's one, laid end to end
add = arithmetic.add
_BLOCK_BYTES = 128 << 10
_HALF, _LOW_BITS = np.uint64(32), np.uint64(2**32 - 1)


class Totals(NamedTuple):
    """A row for each distinct key of a push. The compiled kernels leave rows where they lie."""

    parts: tuple[Array, ...]
    # Where each row is in the parts, laid end to end. With None, the one part has them in turn.
    sources: Array | None = None

    def cut(self, part: slice | Array) -> "Totals":
        if self.sources is None:
            return Totals((self.parts[0][part],))
        return Totals(self.parts, self.sources[part])


def row_blocks(count: int, like: Array) -> list[slice]:
    """Cuts rows into blocks that stay in the cache from one pass to the next."""
    step = max(_BLOCK_BYTES // (like.shape[1] * like.itemsize), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def mix(keys: Array) -> Array:
    """The finaliser of splitmix64: every bit of a key changes about half of the result's."""
    mixed: Array = keys + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def servers_of(keys: Array, count: np.uint64, is_open: bool, shift: int = 0) -> Array:
    """Each key's server, among `count`. For a fixed table it is `RangeMap` in reverse."""
    if is_open:
        return ((mix(keys) >> np.uint64(32)) * count) >> np.uint64(32)
    ranges = keys >> np.uint64(shift)
    turned = ranges + turn(ranges // count)
    places: Array = turned - turned // count * count  # faster than %
    return places


def slots_of(keys: Array, servers: int, shift: int) -> Array:
    """Where a fixed table's rows lie in their shards."""
    rows = keys.view(np.int64)
    if servers == 1:
        return rows
    run = servers << shift
    slots: Array = rows // run if run & (run - 1) else rows >> run.bit_length() - 1
    if shift:
        slots <<= shift
        slots |= rows & (1 << shift) - 1
    return slots


def arrange(
    keys: Array, servers: int, is_open: bool, sizes: Sequence[int] = (), shift: int = 0
) -> tuple[Array, Array, Array, Array]:
    """Returns the distinct keys, grouped by server; the position where each first comes; each
    position's place among them; and where each server's keys end.

    With `sizes`, the keys are those of several tables in turn. Each server's are then grouped by
    table, and each such group has an end.
    """
    if len(sizes) <= 1:
        return _arrange_one(keys, servers, is_open, shift)
    distinct, _, places, _ = _arrange_one(keys, servers, is_open, shift)
    owners = servers_of(keys, np.uint64(servers), is_open, shift).view(np.int64)
    groups = owners * len(sizes) + np.arange(len(sizes)).repeat(sizes)
    _, first, places = np.unique(groups * len(distinct) + places, True, True)
    ends = groups.take(first).searchsorted(np.arange(servers * len(sizes)), "right")
    return keys.take(first), first, places, ends


def _arrange_one(
    keys: Array, servers: int, is_open: bool, shift: int
) -> tuple[Array, Array, Array, Array]:
    count = np.uint64(servers)
    owners = servers_of(keys, count, is_open, shift) if servers > 1 else np.zeros_like(keys)
    # Mixing keeps keys apart, and its highest bits choose the server.
    order, is_stable = (
        (mix(keys).argsort(), False) if is_open else _fixed_order(keys, owners, servers)
    )
    ordered = keys.take(order)
    is_new = np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    starts = is_new.nonzero()[0]
    places = np.empty_like(order)
    is_new[:1] = False
    places[order] = is_new.cumsum()
    first = order.take(starts)
    if not is_stable and len(first) < len(keys):
        np.minimum.at(first, places, np.arange(len(keys)))
    ends = owners.take(first).searchsorted(np.arange(count, dtype=np.uint64), "right")
    return ordered.take(starts), first, places, ends


def _fixed_order(keys: Array, owners: Array, servers: int) -> tuple[Array, bool]:
    """The positions by server and key, and whether those of one key have kept their order."""
    span, bits = int(keys.max(initial=0)) + 1, len(keys).bit_length()
    codes = owners * np.uint64(span) + keys
    if (servers * span) << bits >= 2**64:
        return codes.argsort(), False
    # Sorting numbers that carry their positions is twice as fast as argsort.
    codes <<= np.uint64(bits)
    codes |= np.arange(len(keys), dtype=np.uint64)
    codes.sort()
    return (codes & np.uint64((1 << bits) - 1)).view(np.int64), True


def _in_pairs(rows: Array) -> Array:
    """Two floats add as one complex number does, with half as many indices."""
    is_even = rows.dtype.char in "fd" and rows.shape[1] % 2 == 0
    return rows.view(rows.dtype.char.upper()) if is_even else rows


def sum_rows(parts: Sequence[Array], first: Array, places: Array, by: Any = np.add) -> Totals:
    """Row i of the result is the sum, from first to last, of the rows whose place is i."""
    rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
    sums: Array = rows.take(first, axis=0)
    if len(first) < len(places):
        is_repeat = np.ones(len(places), bool)
        is_repeat[first] = False
        repeats = is_repeat.nonzero()[0]
        add_at(sums, places.take(repeats), rows.take(repeats, axis=0), by)
    return Totals((sums,))


def add_at(sums: Array, places: Array, rows: Array, by: Any) -> None:
    """`by.at`, which is several times faster on flat indices than on rows."""
    if by is np.add:
        sums, rows = _in_pairs(sums), _in_pairs(rows)
    if (width := rows.shape[1]) > 1:
        places = (places * width).repeat(width).reshape(rows.shape)
        places += np.arange(width)
    sums, places, rows = sums.reshape(-1), places.reshape(-1), rows.reshape(-1)
    if by is np.add and sums.dtype.kind == "i":
        limit = 1 << 8 * sums.itemsize - 1
        if arithmetic.largest(sums) + arithmetic.largest(rows) * len(rows) >= limit:
            wider = np.int64 if sums.itemsize < 8 else object
            np.add.at(exact := sums.astype(wider), places, rows.astype(wider))
            if not -limit <= exact.min() <= exact.max() < limit:
                raise FloatingPointError
    by.at(sums, places, rows)


def joined(totals: Totals, out: Array | None = None) -> Array:
    """As one array. Of the totals of `sum_rows`, it shares no memory with the rows summed."""
    (first, *_), sources = totals
    if sources is None:
        if out is not None:
            out[...] = first
        return first if out is None else out
    out = np.empty((len(sources), first.shape[1]), first.dtype) if out is None else out
    start = 0
    for part in totals.parts:
        own = np.flatnonzero((sources >= start) & (sources < start + len(part)))
        out[own] = part.take(sources[own] - start, axis=0)
        start += len(part)
    return out


def room_for_pull(first: Array, places: Array) -> tuple[int, Array]:
    """How many rows to gather a pull in, and where each distinct key's row goes. Here: in turn."""
    return len(first), np.arange(len(first))


def move_rows(table: Array, slots: Array, out: Array, positions: Array) -> None:
    """out[positions] = table[slots], for a run of the positions of `room_for_pull`."""
    table.take(slots, 0, out[positions[0] : positions[-1] + 1], "clip")  # "raise" would buffer


def repeat_rows(rows: Array, first: Array, places: Array) -> Array:
    """The gathered rows of a pull, in the order of the call."""
    return rows.take(places, axis=0)


def take_rows(table: Array, slots: Array) -> Array:
    return table.take(slots, axis=0)


def put_rows(table: Array, slots: Array, rows: Array) -> None:
    whole_row = np.dtype((np.void, table.shape[1] * table.itemsize))
    table.view(whole_row)[:, 0].put(slots, rows.view(whole_row))


def mark_rows(marks: Array, slots: Array) -> None:
    marks[:, 0][slots] = True


def add_rows(table: Array, slots: Array, totals: Totals) -> None:
    """The slots are distinct."""
    rows = joined(totals)
    for block in row_blocks(len(slots), table):
        sums = table.take(slots[block], axis=0)
        arithmetic.add(sums, rows[block], sums)
        put_rows(table, slots[block], sums)


def slots_in(cells: Array) -> Array:
    return (cells & _LOW_BITS).view(np.int64) - 1


def _cells_of(keys: Array, slots: Array) -> Array:
    # The low bits of the hash, as the high ones chose the server.
    cells: Array = mix(keys) << _HALF | (slots + 1).view(np.uint64)
    return cells


def _homes(cells: Array, entries: Array) -> Array:
    """The highest bit of a home counts only where the cell that it names exists already."""
    base = 1 << len(cells).bit_length() - 1
    homes: Array = (entries >> _HALF).view(np.int64) & 2 * base - 1
    homes[homes >= len(cells)] -= base
    return homes


def find(cells: Array, stored: Array, keys: Array) -> tuple[Array, int]:
    """Each key's slot or EMPTY, and how many are EMPTY. `stored` has each slot's key.

    A cell has 32 bits of its key's hash, and then its slot plus 1. A free one is 0.
    """
    slots = np.full(len(keys), EMPTY)
    asking, hashes = np.arange(len(keys)), mix(keys) << _HALF
    homes = _homes(cells, hashes)
    while len(asking):
        found = cells.take(homes)
        goes_on = found != 0
        alike = np.flatnonzero(goes_on & (found ^ hashes <= _LOW_BITS))
        hits = alike[stored.take(slots_in(found[alike])) == keys[asking[alike]]]
        slots[asking[hits]], goes_on[hits] = slots_in(found[hits]), False
        rest = np.flatnonzero(goes_on)
        asking, hashes, homes = asking[rest], hashes[rest], (homes[rest] + 1) % len(cells)
    return slots, int(np.count_nonzero(slots == EMPTY))


def find_in_tables(tables: list[tuple[Array, Array, int]], keys: Array) -> tuple[Array, int]:
    """`find` for several tables in turn. Each says how many of the keys are its own."""
    own = np.split(keys, np.cumsum([size for _, _, size in tables[:-1]], dtype=int))
    slots, missing = zip(*(find(*t[:2], k) for t, k in zip(tables, own, strict=True)), strict=True)
    return np.concatenate(slots), sum(missing)


def insert(cells: Array, keys: Array, slots: Array) -> None:
    """The keys are distinct and new."""
    _put(cells, _cells_of(keys, slots))


def _put(cells: Array, entries: Array) -> None:
    homes = _homes(cells, entries)
    while len(entries):
        # Of several that want one free cell, one gets it. The rest try the next.
        is_free = cells.take(homes) == 0
        cells[homes[is_free]] = entries[is_free]
        rest = np.flatnonzero(cells.take(homes) != entries)
        entries, homes = entries[rest], (homes[rest] + 1) % len(cells)


def remove(cells: Array, keys: Array, slots: Array) -> None:
    """The keys have these slots. Those behind them in a run are put in anew, to close the gaps."""
    entries = _cells_of(keys, slots)
    places = _homes(cells, entries)
    while len(wrong := np.flatnonzero(cells.take(places) != entries)):
        places[wrong] = (places[wrong] + 1) % len(cells)
    behind = [entries[:0]]
    while len(places):
        cells[places] = 0
        places = (places + 1) % len(cells)
        places = places[cells.take(places) != 0]
        behind.append(cells.take(places))
    _put(cells, np.concatenate(behind))
