"""The kernels of `row_kernels`, by way of the compiled core."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.tables import row_kernels
from psvar._data.tables.row_kernels import Totals

_SUMMED_IN_C = "fdFDilq"  # by a dtype's character. Rows of any dtype are moved in C.
_MOST_KEYS = 2**32 - 2


class CompiledRows:
    joins_arrays = True

    def __init__(self, core: Any) -> None:
        self._core = core
        self.insert = core.insert_keys
        self.remove = core.remove_keys
        self.mark_rows = core.mark_rows

    def arrange(
        self, keys: Array, servers: int, is_open: bool, sizes: Sequence[int] = (), shift: int = 0
    ) -> tuple[Array, Array, Array, Array]:
        """A server's keys stay in the order of the call."""
        if (size := len(keys)) > _MOST_KEYS:
            return row_kernels.arrange(keys, servers, is_open, sizes, shift)
        of_tables = np.array(sizes or [size], np.int64)
        distinct, ends = np.empty(size, np.uint64), np.empty(servers * len(of_tables), np.int64)
        first, places = np.empty(size, np.int64), np.empty(size, np.int64)
        count = self._core.arrange(keys, of_tables, is_open, distinct, first, places, ends, shift)
        if 2 * count < size:  # a step may keep them
            return distinct[:count].copy(), first[:count].copy(), places, ends
        return distinct[:count], first[:count], places, ends

    def sum_rows(self, parts: Sequence[Array], first: Array, places: Array) -> Totals:
        """Only the rows of repeated keys are read. The others stay where they are."""
        like, repeats = parts[0], len(places) - len(first)
        if like.dtype.char not in _SUMMED_IN_C:
            return row_kernels.sum_rows(parts, first, places)
        if not repeats:
            return Totals(tuple(parts), first)
        sums = np.empty((min(repeats, len(first)), like.shape[1]), like.dtype)
        sources = np.empty(len(first), np.int64)
        self._core.sum_repeats(tuple(parts), first, places, sums, sources)
        return Totals((*parts, sums), sources)

    def joined(self, totals: Totals, out: Array | None = None) -> Array:
        if totals.sources is None:
            return row_kernels.joined(totals, out)
        if out is None:
            out = np.empty((len(totals.sources), totals.parts[0].shape[1]), totals.parts[0].dtype)
        self._core.copy_rows(out, None, *totals)
        return out

    def room_for_pull(self, first: Array, places: Array) -> tuple[int, Array]:
        """Here a key's row lands where the key first comes, and only repeats are copied."""
        return len(places), first

    def move_rows(self, table: Array, slots: Array, out: Array, positions: Array) -> None:
        self._core.copy_rows(out, positions, table, slots)

    def repeat_rows(self, rows: Array, first: Array, places: Array) -> Array:
        if len(first) < len(places):
            self._core.repeat_rows(rows, first, places)
        return rows

    def take_rows(self, table: Array, slots: Array) -> Array:
        return self.joined(Totals((table,), slots))

    def put_rows(self, table: Array, slots: Array, rows: Array) -> None:
        self._core.copy_rows(table, slots, rows, None)

    def add_rows(self, table: Array, slots: Array, totals: Totals) -> None:
        self._core.add_rows(table, slots, *totals)

    def add(self, first: Array, second: Array, out: Array) -> Array:
        """numpy needs four more passes to see whether an integer wraps."""
        if out.dtype.kind != "i" or not (out.size and out.flags.c_contiguous):
            return row_kernels.add(first, second, out)
        if out is not first:
            out[...] = first
        self._core.add_rows(out.reshape(1, -1), None, second.reshape(1, -1), None)
        return out

    def find(self, cells: Array, stored: Array, keys: Array) -> tuple[Array, int]:
        return self.find_in_tables([(cells, stored, len(keys))], keys)

    def find_in_tables(
        self, tables: list[tuple[Array, Array, int]], keys: Array
    ) -> tuple[Array, int]:
        slots = np.empty(len(keys), np.int64)
        return slots, self._core.find_keys(tables, keys, slots)
