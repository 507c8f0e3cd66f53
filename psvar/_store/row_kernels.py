"""The inner loops of tables, in vectorised numpy. `row_loops` has the same as numba loops.

Rows are 2-D and contiguous. Keys are uint64. Both versions add in one order, so they give the
same bits.
"""

import numpy as np

from psvar._store.dtypes import Array

EMPTY = -1


def mix(keys: Array) -> Array:
    """The finaliser of splitmix64: every bit of a key changes about half of the result's."""
    mixed: Array = keys + np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def distinct(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in any order, and each key's place among them."""
    order = np.argsort(keys)
    ordered = keys[order]
    is_new = np.ones(len(keys), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    places = np.empty(len(keys), np.intp)
    places[order] = np.cumsum(is_new) - 1
    return ordered[is_new], places


def sum_rows(rows: Array, places: Array, count: int) -> Array:
    """Row i of the result is the sum, from first to last, of the rows whose place is i."""
    positions = np.arange(len(places))
    first = np.full(count, len(places))
    np.minimum.at(first, places, positions)
    sums: Array = rows.take(first, axis=0)
    if count < len(places):
        repeats = np.flatnonzero(first[places] != positions)
        width = rows.shape[1]
        # `at` is several times faster on flat indices than on rows.
        flat = places[repeats, None] * width + np.arange(width)
        np.add.at(sums.reshape(-1), flat.reshape(-1), rows.take(repeats, axis=0).reshape(-1))
    return sums


def take_rows(table: Array, slots: Array, out: Array) -> None:
    table.take(slots, axis=0, out=out, mode="clip")  # "raise" would go through a buffer


def put_rows(table: Array, slots: Array, rows: Array) -> None:
    whole_row = np.dtype((np.void, table.shape[1] * table.itemsize))
    table.view(whole_row)[:, 0].put(slots, rows.view(whole_row))


def add_rows(table: Array, slots: Array, rows: Array) -> None:
    """The slots are distinct."""
    sums = table.take(slots, axis=0)
    sums += rows
    put_rows(table, slots, sums)


def find(cells: Array, keys: Array, homes: Array) -> Array:
    """Each key's slot or EMPTY, in a hash table of (key, slot) cells with linear probing."""
    slots = np.full(len(keys), EMPTY)
    asking = np.arange(len(keys))
    keys = keys.view(np.int64)
    while len(asking):
        found = cells.take(homes, axis=0)
        is_hit = found[:, 0] == keys
        slots[asking[is_hit]] = found[is_hit, 1]
        goes_on = np.flatnonzero(~is_hit & (found[:, 1] != EMPTY))
        asking, keys, homes = asking[goes_on], keys[goes_on], (homes[goes_on] + 1) % len(cells)
    return slots
