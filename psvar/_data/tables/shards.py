"""One server's rows of a table, with their optimizer state."""

import abc
from collections.abc import Iterator, Mapping

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.errors import undefined_sum
from psvar._data.memory import Memory
from psvar._data.tables import starting_rows
from psvar._data.tables.layout import TableLayout
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.marked_rows import MarkedRows
from psvar._data.tables.row_kernels import EMPTY, Totals, row_blocks, slots_of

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
    def _state(self) -> list[Array]:
        return self.arrays[1 : len(self._table.columns) - bool(self._table.update.optimizer)]

    def _reset_state(self, slots: Array) -> None:
        self._table.update.reset(self.rows.changing(slots)[1 : 1 + len(self._state)], slots)

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """How many rows it has."""

    @abc.abstractmethod
    def dump(self, column: int | None, most: int) -> Iterator[Array]:
        """One of the table's columns, or the keys for None, in blocks of up to `most` rows."""

    @abc.abstractmethod
    def restore(self, keys: Array, columns: Mapping[int, Array]) -> None: ...

    @abc.abstractmethod
    def slots_to_read(self, keys: Array, create: bool) -> tuple[Array, int]:
        """Each key's slot, or EMPTY if it has no row. Also how many are EMPTY."""

    @abc.abstractmethod
    def slots_to_update(self, keys: Array, pushes: Array | int) -> tuple[Array, int]:
        """The same, for one update of the table. `pushes` counts each key's workers."""

    @abc.abstractmethod
    def overwrite(self, keys: Array, rows: Array) -> None: ...

    @abc.abstractmethod
    def _clear_rows(self, keeps_state: bool) -> None: ...

    @property
    def updates(self) -> int:
        return int(self.update_count[0])

    def clear(self, updates: int, keeps_state: bool) -> None:
        """Before all rows are restored, with their state or without."""
        self.update_count[0] = updates
        self._clear_rows(keeps_state)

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

    def apply(self, keys: Array, totals: Totals, divisor: float, pushes: Array | int = 1) -> None:
        """One update of the table, even with no keys."""
        slots, missing = self.slots_to_update(keys, pushes)
        if missing:
            kept = np.flatnonzero(slots != EMPTY)
            slots, totals = slots.take(kept), totals.cut(kept)
        try:
            self._update_slots(slots, totals, divisor)
        except FloatingPointError:
            raise undefined_sum(self._table.spec.label, self._table.spec.dtype) from None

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
            counts += 1
        self._table.update.apply(values, totals, divisor, state, counts, done)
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
        """The table's last run of rows may be too short to reach this server."""
        slots = len(self._values)
        last = self._keys(max(slots - 1, 0), slots)
        return slots - int((last >= self._table.spec.shape[0]).sum())

    def dump(self, column: int | None, most: int) -> Iterator[Array]:
        for start in range(0, size := self.size, most):
            stop = min(start + most, size)
            yield self._keys(start, stop) if column is None else self.arrays[column][start:stop]

    def restore(self, keys: Array, columns: Mapping[int, Array]) -> None:
        arrays = self.rows.changing(slots := self._slots(keys))
        for column, rows in columns.items():
            self._table.kernels.put_rows(arrays[column], slots, rows)

    def slots_to_read(self, keys: Array, create: bool) -> tuple[Array, int]:
        return self._slots(keys), 0

    def slots_to_update(self, keys: Array, pushes: Array | int) -> tuple[Array, int]:
        return self._slots(keys), 0

    def overwrite(self, keys: Array, rows: Array) -> None:
        self.restore(keys, {0: rows})
        self._reset_state(self._slots(keys))

    def _clear_rows(self, keeps_state: bool) -> None:
        for array in () if keeps_state else self.rows.changing(slice(None))[1:]:
            array.fill(0)

    def _keys(self, start: int, stop: int) -> Array:
        return self._table.rows_at(self._place, np.arange(start, stop, dtype=np.uint64))

    def fill(self) -> Iterator[None]:
        """Writes the starting values, pausing between blocks. Claims the state's memory too."""
        table = self._table
        step = max(_FILL_BYTES // (table.width * table.dtype.itemsize), 1)
        for start in range(0, len(self._values), step):
            if start:
                yield
            block = slice(start, min(start + step, len(self._values)))
            for array in (arrays := self.rows.changing(block)):
                row_bytes = array.shape[1] * array.itemsize
                self._memory.use_huge_pages(array, start * row_bytes, block.stop * row_bytes)
            if table.spec.init[0] != "array":  # which worker 0 may be writing already
                keys = self._keys(start, block.stop)
                starting_rows.fill(arrays[0][block], keys, table.spec.init)
            for array in arrays[1:]:
                array[block] = 0

    def _slots(self, keys: Array) -> Array:
        return slots_of(keys, self._table.servers)
