"""The kernels of `row_kernels` as numba loops. Importing this module imports numba."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from psvar._store.dtypes import Array
from psvar._store.row_kernels import EMPTY, mix, servers_of

_numba = importlib.import_module("numba")
for _shared in (mix, servers_of):  # they work on one key as on an array
    importlib.import_module("numba.extending").register_jitable(_shared)


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return _numba.njit(cache=True)(function)
    except RuntimeError:  # no folder for the cache is writable
        return _numba.njit(function)


@_compiled
def _first_positions(keys: Array) -> Array:
    """For each position, the first one with the same key."""
    bits = 2
    while (1 << bits) < 4 * len(keys):
        bits += 1
    cells, earliest = np.full(1 << bits, EMPTY), np.empty(len(keys), np.intp)
    for position in range(len(keys)):
        cell = np.intp(mix(keys[position]) >> np.uint64(64 - bits))
        while cells[cell] != EMPTY and keys[cells[cell]] != keys[position]:
            cell = (cell + 1) & (len(cells) - 1)
        if cells[cell] == EMPTY:
            cells[cell] = position
        earliest[position] = cells[cell]
    return earliest


@_compiled
def arrange(keys: Array, servers: int, is_open: bool) -> tuple[Array, Array, Array, Array]:
    earliest = _first_positions(keys)
    places, ends = np.empty(len(keys), np.intp), np.zeros(servers + 1, np.intp)
    for position in range(len(keys)):
        if earliest[position] == position:
            places[position] = servers_of(keys[position], np.uint64(servers), is_open)
            ends[places[position] + 1] += 1
    ends = np.cumsum(ends)  # for now, where each server's keys begin
    distinct, first = np.empty(ends[-1], np.uint64), np.empty(ends[-1], np.intp)
    for position in range(len(keys)):
        if earliest[position] == position:
            server = places[position]
            places[position] = place = ends[server]
            distinct[place], first[place] = keys[position], position
            ends[server] += 1
        else:
            places[position] = places[earliest[position]]
    return distinct, first, places, ends[:-1]


@_compiled
def sum_rows(rows: Array, first: Array, places: Array) -> Array:
    sums = np.empty((len(first), rows.shape[1]), rows.dtype)
    for position, place in enumerate(places):
        if first[place] == position:
            for column in range(rows.shape[1]):
                sums[place, column] = rows[position, column]
        else:
            for column in range(rows.shape[1]):
                sums[place, column] += rows[position, column]
    return sums


@_compiled
def repeat_rows(rows: Array, first: Array, places: Array) -> None:
    for position, place in enumerate(places):
        if first[place] != position:
            source, target = rows[first[place]], rows[position]
            for column in range(len(source)):
                target[column] = source[column]


@_compiled
def move_rows(table: Array, slots: Array, out: Array, positions: Array) -> None:
    for index, slot in enumerate(slots):
        source, target = table[slot], out[positions[index]]
        for column in range(len(source)):
            target[column] = source[column]


@_compiled
def put_rows(table: Array, slots: Array, rows: Array) -> None:
    for position, slot in enumerate(slots):
        for column in range(table.shape[1]):
            table[slot, column] = rows[position, column]


@_compiled
def add_rows(table: Array, slots: Array, rows: Array) -> None:
    for position, slot in enumerate(slots):
        for column in range(table.shape[1]):
            table[slot, column] += rows[position, column]


@_compiled
def find(cells: Array, keys: Array, homes: Array) -> Array:
    slots = np.empty(len(keys), np.intp)
    for position, key in enumerate(keys):
        cell = homes[position]
        while cells[cell, 1] != EMPTY and cells[cell, 0] != np.int64(key):
            cell = (cell + 1) & (len(cells) - 1)
        slots[position] = cells[cell, 1]
    return slots
