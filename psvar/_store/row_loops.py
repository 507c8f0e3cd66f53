"""The kernels of `row_kernels` as numba loops. Importing this module imports numba."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from psvar._store.dtypes import Array
from psvar._store.row_kernels import EMPTY

_numba = importlib.import_module("numba")


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return _numba.njit(cache=True)(function)
    except RuntimeError:  # no folder for the cache is writable
        return _numba.njit(function)


@_compiled
def distinct(keys: Array) -> tuple[Array, Array]:
    bits = 2
    while (1 << bits) < 2 * len(keys):
        bits += 1
    cells = np.full(1 << bits, EMPTY)
    found, places, count = np.empty_like(keys), np.empty(len(keys), np.intp), 0
    for position, key in enumerate(keys):
        folded = (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        cell = np.intp(folded >> np.uint64(64 - bits))
        while cells[cell] != EMPTY and found[cells[cell]] != key:
            cell = (cell + 1) & (len(cells) - 1)
        if cells[cell] == EMPTY:
            cells[cell], found[count] = count, key
            count += 1
        places[position] = cells[cell]
    return found[:count], places


@_compiled
def sum_rows(rows: Array, places: Array, count: int) -> Array:
    sums, seen = np.empty((count, rows.shape[1]), rows.dtype), np.zeros(count, np.bool_)
    for position, place in enumerate(places):
        if seen[place]:
            for column in range(rows.shape[1]):
                sums[place, column] += rows[position, column]
        else:
            seen[place] = True
            for column in range(rows.shape[1]):
                sums[place, column] = rows[position, column]
    return sums


@_compiled
def take_rows(table: Array, slots: Array, out: Array) -> None:
    for position, slot in enumerate(slots):
        for column in range(table.shape[1]):
            out[position, column] = table[slot, column]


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
