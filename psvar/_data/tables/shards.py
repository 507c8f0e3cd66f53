"""One server's rows of a table, with their optimizer state."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psvar._data import arithmetic
from psvar._data.dtypes import Array
from psvar._data.errors import undefined_sum
from psvar._data.memory import Memory
from psvar._data.tables import starting_rows
from psvar._data.tables.layout import Cells, Columns, Keys, TableLayout, as_slice, cells_of
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.marked_rows import MarkedRows
from psvar._data.tables.row_kernels import EMPTY, Totals, row_blocks

_FILL_BYTES = 1 << 20


class Shard(abc.ABC):
    """Keys are distinct in every call."""

    def __init__(
        self, table: TableLayout, rows: MarkedRows, update_count: Array, lock: ShardLock
    ) -> None:
        self.lock = lock
        self.rows = rows
        self.arrays = rows.arrays  # they begin with the table's columns, and are read-only
        self.update_count = update_count  # one number, for the table's schedule
        self._table = table

    @property
    def _values(self) -> Array:
        return self.arrays[0]

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many rows it has."""

    @abc.abstractmethod
    def keys(self) -> Array:
        """Of each slot."""

    @abc.abstractmethod
    def restore(self, keys: Array, columns: Mapping[int, Array]) -> None: ...

    @abc.abstractmethod
    def slots_to_read(self, keys: Array, create: bool) -> tuple[Array, int]:
        """Each key's slot, or EMPTY if it has no row. Also how many are EMPTY."""

    def slots_to_update(self, keys: Array, pushes: Array | int) -> tuple[Array, int]:
        """The same, for one update of the table. `pushes` counts each key's workers."""
        return self.slots_to_read(keys, create=True)

    def _slots_to_overwrite(self, keys: Array, is_whole: bool) -> Array:
        """A new row needs its starting value, unless it is overwritten whole."""
        return self.slots_to_read(keys, create=True)[0]

    def _follow(self) -> None:  # noqa: B027
        """Before its slots are used, where another rank can have grown it."""

    @abc.abstractmethod
    def _clear_rows(self, keeps_state: bool) -> None: ...

    @property
    def updates(self) -> int:
        return int(self.update_count[0])

    def clear(self, updates: int, keeps_state: bool) -> None:
        """Before all rows are restored, with their state or without."""
        self.update_count[0] = updates
        self._clear_rows(keeps_state)

    def view(self, slots: range, writable: bool = False) -> Array:
        self._follow()
        chosen = as_slice(slots)
        return (self.rows.changing(chosen) if writable else self.arrays)[0][chosen]

    def read(self, keys: Keys, columns: Columns, create: bool) -> Array:
        """The result may be a view."""
        table = self._table
        slots: Any = slice(None)
        if isinstance(keys, range):
            rows = self.view(keys)
        elif columns is not None and not (found := self.slots_to_read(keys, create))[1]:
            rows, slots = self._values, found[0]
        else:
            rows, slots = np.empty((len(keys), table.width), table.dtype), np.arange(len(keys))
            self.read_into(keys, rows, slots, create)
        if columns is None:
            return rows
        cells = table.grid(rows)[cells_of(slots, columns, table)]
        return np.ascontiguousarray(cells).reshape(-1, table.width_of(columns))

    def read_into(self, keys: Array, out: Array, positions: Array, create: bool) -> None:
        slots, missing = self.slots_to_read(keys, create)
        if missing < len(keys):
            known = np.maximum(slots, 0) if missing else slots
            self._table.kernels.move_rows(self._values, known, out, positions)
        if missing:
            new = np.flatnonzero(slots == EMPTY)
            self.put_starting_rows(out, positions.take(new), keys.take(new))

    def put_starting_rows(self, target: Array, places: Array, keys: Array) -> None:
        for block in row_blocks(len(keys), target):
            rows = np.empty((len(keys[block]), target.shape[1]), target.dtype)
            starting_rows.fill(rows, keys[block], self._table.spec.init)
            self._table.kernels.put_rows(target, places[block], rows)

    def overwrite(self, keys: Keys, rows: Array, columns: Columns = None) -> None:
        """As in torch, an optimizer keeps its state. An integer mean loses its remainder."""
        table = self._table
        slots = keys if isinstance(keys, range) else self._slots_to_overwrite(keys, columns is None)
        cells, rows = self._kept(slots, columns, rows)
        values, *state = self._changing(cells)
        if columns is None and not isinstance(keys, range):
            table.kernels.put_rows(values, cells[0], rows)
        elif not np.may_share_memory(values, rows):  # as when they come from `view`
            table.grid(values)[cells] = table.grid(rows)
        for remainders in () if table.update.optimizer else state:
            table.grid(remainders)[cells] = 0

    def apply(
        self,
        keys: Keys,
        totals: Totals,
        divisor: float,
        pushes: Array | int = 1,
        columns: Columns = None,
    ) -> None:
        """One update of the table, even with no keys. An optimizer needs whole rows by key."""
        slots, missing = (
            (keys, 0) if isinstance(keys, range) else self.slots_to_update(keys, pushes)
        )
        try:
            if columns is not None or isinstance(slots, range):
                rows = self._table.kernels.joined(totals)
                self._update_cells(*self._kept(slots, columns, rows), divisor)
            elif missing:
                kept = np.flatnonzero(slots != EMPTY)
                self._update_slots(slots.take(kept), totals.cut(kept), divisor)
            else:
                self._update_slots(slots, totals, divisor)
        except FloatingPointError:
            raise undefined_sum(self._table.spec.label, self._table.spec.dtype) from None

    def _kept(self, slots: Keys, columns: Columns, rows: Array) -> tuple[Cells, Array]:
        """Where the rows go, and those of them whose keys have slots."""
        if isinstance(slots, range):
            self._follow()
            return cells_of(as_slice(slots), columns, self._table), rows
        slots, within = cells_of(slots, columns, self._table)
        if not (self._table.spec.has_policy and (slots == EMPTY).any()):
            return (slots, within), rows
        kept = np.flatnonzero(slots != EMPTY)
        return (slots[kept], within if isinstance(within, slice) else within[kept]), rows[kept]

    def _changing(self, cells: Cells) -> list[Array]:
        slots = cells[0] if isinstance(cells[0], slice) else cells[0].reshape(-1)
        return self.rows.changing(slots)[: len(self._table.columns)]

    def _update_cells(self, cells: Cells, rows: Array, divisor: float) -> None:
        table = self._table
        self.update_count[0] += 1
        grids = list(map(table.grid, self._changing(cells)))
        chosen = [grid[cells] for grid in grids]  # views of a slice, and else copies
        for total, *blocks in arithmetic.blocks(table.grid(rows), *chosen):
            if table.only_adds:
                table.kernels.add(blocks[0], total, blocks[0])
                continue
            values, *state = copies = [block.flatten() for block in blocks]
            table.apply(values, total.reshape(-1), divisor, state)
            for block, copy in zip(blocks, copies, strict=True):
                block[...] = copy.reshape(block.shape)
        for grid, each in zip(grids, chosen, strict=True):
            if not isinstance(cells[0], slice):
                grid[cells] = each

    def _update_slots(self, slots: Array, totals: Totals, divisor: float) -> None:
        table, done = self._table, self.updates
        self.update_count[0] = done + 1
        arrays = self.rows.changing(slots)
        if table.only_adds:
            table.kernels.add_rows(arrays[0], slots, totals)
            return
        arrays = arrays[: len(table.columns)]
        if len(slots) and (fused := table.update.fused):
            lr, divisor = table.update.rate_after(done), divisor if table.update.mean else 1
            if fused.takes(lr, divisor):
                fused.update_rows(arrays, slots, totals, divisor, lr)
                return
        for block in row_blocks(len(slots), totals.parts[0]):
            rows = table.kernels.joined(totals.cut(block))
            self._update(arrays, slots[block], rows, divisor, done)

    def _update(
        self, arrays: list[Array], slots: Array, totals: Array, divisor: float, done: int
    ) -> None:
        copies = [self._table.kernels.take_rows(array, slots) for array in arrays]
        values, *state = copies
        counts = None
        if self._table.update.optimizer:
            counts = state.pop()
            counts += self._table.update.optimizer._needs_count
        self._table.apply(values, totals, divisor, state, counts, done)
        for array, copy in zip(arrays, copies, strict=True):
            self._table.kernels.put_rows(array, slots, copy)


class FixedShard(Shard):
    """Lies in the group's memory, under one lock."""

    def __init__(
        self,
        table: TableLayout,
        arrays: list[Array],
        update_count: Array,
        place: int,
        memory: Memory,
        lock_key: int,
    ) -> None:
        """The last of the `arrays` has the marks."""
        super().__init__(
            table, MarkedRows(table.kernels), update_count, ShardLock(memory, [lock_key])
        )
        self.rows.hold(arrays[-1], arrays[:-1])
        self._memory = memory
        self._place = place

    @property
    def size(self) -> int:
        return self._table.ranges.slots_below(self._place, self._table.spec.shape[0])

    def keys(self) -> Array:
        return self._table.ranges.rows_at(self._place, range(self.size))

    def restore(self, keys: Array, columns: Mapping[int, Array]) -> None:
        arrays = self.rows.changing(slots := self._table.slots_of(keys))
        for column, rows in columns.items():
            self._table.kernels.put_rows(arrays[column], slots, rows)

    def slots_to_read(self, keys: Array, create: bool) -> tuple[Array, int]:
        return self._table.slots_of(keys), 0

    def _clear_rows(self, keeps_state: bool) -> None:
        for array in () if keeps_state else self.rows.changing(slice(None))[1:]:
            array.fill(0)

    def fill(self) -> Iterator[None]:
        """Writes the starting values, pausing between blocks. Claims the state's memory too."""
        table = self._table
        step = max(_FILL_BYTES // (table.width * table.dtype.itemsize), 1)
        for start in range(0, len(self._values), step):
            if start:
                yield
            block = slice(start, min(start + step, len(self._values)))
            for array in (arrays := self.rows.changing(slice(0))):
                row_bytes = array.shape[1] * array.itemsize
                self._memory.use_huge_pages(array, start * row_bytes, block.stop * row_bytes)
            if table.spec.init[0] != "array":  # which worker 0 may be writing already
                keys = table.ranges.rows_at(self._place, range(start, block.stop))
                starting_rows.fill(arrays[0][block], keys, table.spec.init)
            for array in arrays[1:]:
                array[block] = 0
