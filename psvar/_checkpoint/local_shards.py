"""One rank's part of a variable or table, in the terms of the checkpoint format."""

import abc
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import numpy as np

from psvar._checkpoint.manifest import (
    CANDIDATE_COLUMNS,
    COUNTS,
    KEYS,
    OPEN_TABLE,
    SCORES,
    SLOTS,
    TABLE,
    VALUES,
    VARIABLE,
    Entry,
)
from psvar._checkpoint.tensors import BLOCK_BYTES, Tensor
from psvar._data.dtypes import Array, dtype_named
from psvar._data.store import Store
from psvar._data.tables.keyed_rows import KeyedRows
from psvar._data.tables.marked_rows import MarkedRows
from psvar._data.tables.open_shard import OpenShard
from psvar._data.updates import state_dtypes
from psvar._protocol.chunks import Span
from psvar._protocol.placement import Placed, numbers_in
from psvar.optim import DelayCompensation


class LocalShard(abc.ABC):
    rows: "RowSet | None" = None
    candidates: "RowSet | None" = None

    def __init__(self, store: Store, placed: Placed, kind: str) -> None:
        spec = placed.spec
        self.number = placed.number
        self._update = store.updates.get(placed.number)
        rule = self._update and self._update.optimizer
        if isinstance(rule, DelayCompensation):  # which adds no state
            rule = rule.optimizer
        state = state_dtypes(dtype_named(spec.dtype), spec.reduce == "mean", spec.slots)
        self.entry = Entry(
            spec.name, kind, spec.shape, spec.dtype, tuple(each.name for each in state),
            optimizer=None if rule is None else type(rule).__name__,
            updates=0, lr=self._update.new_rate if self._update else None, pieces=(),
        )  # fmt: skip

    @property
    @abc.abstractmethod
    def updates(self) -> int: ...

    @abc.abstractmethod
    def _reset(self, updates: int, keeps_state: bool) -> None: ...

    @property
    def contents(self) -> "VariableShard | RowSet | None":
        """What this rank has of it. As an attribute, a cycle would keep the job's memory."""
        return self if isinstance(self, VariableShard) else self.rows

    def shares_state_with(self, saved: Entry) -> bool:
        rules = {(each.optimizer, each.state, each.row_state) for each in (saved, self.entry)}
        return len(rules) == 1

    def prepare_for(self, saved: Entry) -> None:
        """Restores all that is no array, and clears what the saved arrays will not overwrite."""
        with_state = self.shares_state_with(saved)
        if self._update:
            self._update.set_rate(saved.lr if with_state else None)
        self._reset(saved.updates if with_state else 0, with_state)


class VariableShard(LocalShard):
    def __init__(self, store: Store, placed: Placed) -> None:
        super().__init__(store, placed, VARIABLE)
        segment, self.origin, _ = placed.span
        # The rank that holds each range of the flat variable.
        self.ranges = {
            owner: range(start - self.origin, stop - self.origin)
            for owner, (_, start, stop) in placed.shards
        }
        own = self.ranges.get(store.rank, range(0))
        self.start, self.size = own.start, len(own)
        self.buffer = store.buffers[segment]
        self._chunks = cache(partial(store.directory.chunks, 1 << placed.number))
        self._rank = store.rank
        self._owed: dict[int, Array] = {}  # by a span's start: what other ranks have held back
        self._divisor = 1 if store.options.mode == "sync" else len(store.view.workers)

    def held_back(self) -> Iterator[tuple[int, int, Array]]:
        """The pushes that compression has left here: each owner, span's start, and change."""
        feedback = self.buffer.feedback
        if not (feedback and self.buffer.update_at(self.origin).is_linear):
            return
        for owner in self.ranges:
            for _, start, _ in self.spans(owner):
                if (change := feedback.unsent(start)) is not None:
                    yield owner, start, change

    def add_owed(self, start: int, change: Array) -> None:
        self._owed[start] = self._owed.get(start, 0) + change

    @property
    def updates(self) -> int:
        return self.buffer.updates_at(self.origin + self.start) if self.size else 0

    def part(self, role: str, start: int, stop: int) -> Array:
        arrays = dict(zip(self.entry.columns(), self.buffer.shard_arrays, strict=True))
        return arrays[role][self.origin + start : self.origin + stop]

    def tensors(self) -> dict[str, Tensor]:
        """By role."""
        return {
            role: Tensor(f"{self.number}.{role}", dtype, (self.size,), partial(self._blocks, role))
            for role, (dtype, _) in self.entry.columns().items()
        }

    def _blocks(self, role: str) -> Iterator[Array]:
        if role != VALUES or not (feedback := self.buffer.feedback):
            yield self.part(role, self.start, self.start + self.size)
            return
        # The values as a barrier would leave them, while the job's own stay as they are.
        for _, start, stop in self.spans(self._rank):
            values = feedback.exact(start, self.buffer.values[start:stop]).copy()
            if start in self._owed:
                update, done = self.buffer.update_at(start), self.updates
                update.apply(values, self._owed.pop(start), self._divisor, (), done + 1, done)
            yield values

    def spans(self, owner: int | None = None) -> list[Span]:
        """That server's, or else those of all."""
        owners = self.ranges if owner is None else [owner]
        return [span for each in owners for chunk in self._chunks().get(each, ()) for span in chunk]

    def _reset(self, updates: int, keeps_state: bool) -> None:
        for role in () if keeps_state else self.entry.columns().keys() - {VALUES}:
            self.part(role, self.start, self.start + self.size).fill(0)
        for _, start, _ in self.spans(self._rank):
            self.buffer.restart(start, updates)
        if feedback := self.buffer.feedback:
            for _, start, _ in self.spans():
                feedback.forget(start)


class TableShard(LocalShard):
    def __init__(self, store: Store, placed: Placed) -> None:
        super().__init__(store, placed, OPEN_TABLE if placed.spec.open else TABLE)
        self.table = store.tables[placed.number]
        place = store.membership.server_id.get(store.rank)
        self._shard = None if place is None else self.table.shards[place]
        spec = placed.spec
        row_state = (self.table.row_state_dtype.name,) * spec.row_slots
        self.entry = self.entry._replace(row_state=row_state, evict=spec.evict, init=spec.init)
        columns, shard = self.entry.columns(), self._shard
        self._columns = {role: place for place, role in enumerate(columns)}
        if isinstance(shard, OpenShard):
            self.rows = RowSet.of_keys(str(self.number), columns, shard.rows)
            if waiting := shard.candidates:
                name = f"{self.number}.candidates"
                self.candidates = RowSet.of_keys(name, CANDIDATE_COLUMNS, waiting)
        elif shard and place is not None:
            keys = partial(self.table.ranges.rows_in, place)
            self.rows = RowSet(str(self.number), columns, shard.rows, lambda: shard.size, keys)

    @property
    def updates(self) -> int:
        return self._shard.updates if self._shard else 0

    def prepare_for(self, saved: Entry) -> None:
        super().prepare_for(saved)
        if isinstance(self._shard, OpenShard):
            self._shard.restore_clock(saved.updates)
            self._shard.reserve(saved.shape[0] // self.table.servers)

    def put(self, arrays: Mapping[str, Array]) -> None:
        """Rows, or with no values, candidates."""
        assert self._shard is not None
        if VALUES in arrays:
            columns = {self._columns[role]: rows for role, rows in arrays.items() if role != KEYS}
            self._shard.restore(arrays[KEYS].reshape(-1), columns)
        elif isinstance(self._shard, OpenShard):
            self._shard.restore_candidates(*(arrays[role][:, 0] for role in (KEYS, COUNTS, SCORES)))

    def _reset(self, updates: int, keeps_state: bool) -> None:
        if self._shard:
            self._shard.clear(updates, keeps_state)


class RowSet:
    """A shard's rows, or its keys that are not yet admitted."""

    start = 0

    def __init__(
        self,
        name: str,
        columns: Mapping[str, tuple[str, int]],
        rows: MarkedRows,
        count: Callable[[], int],  # which a load may change
        keys_at: Callable[[Array], Array],
    ) -> None:
        self._name, self._columns, self._rows = name, columns, rows
        self._count, self._keys_at = count, keys_at

    @property
    def size(self) -> int:
        return self._count()

    @classmethod
    def of_keys(
        cls, name: str, columns: Mapping[str, tuple[str, int]], rows: KeyedRows
    ) -> "RowSet":
        return cls(name, columns, rows, lambda: rows.size, lambda slots: rows.keys[slots])

    def take_changed(self) -> Array:
        self._rows.follow()
        return self._rows.take_changed(self.size)

    def tensors(self, slots: Array | None = None) -> dict[str, Tensor]:
        """By role: all rows, or a patch of those at these slots."""
        size = self.size if slots is None else len(slots)
        found = {
            role: Tensor(
                f"{self._name}.{role}",
                dtype,
                (size,) if width == 1 else (size, width),
                partial(self._blocks, None if role == KEYS else place, width, slots),
            )
            for place, (role, (dtype, width)) in enumerate(self._columns.items())
        }
        if slots is not None:
            found[SLOTS] = Tensor(f"{self._name}.{SLOTS}", "int64", (size,), [slots].copy)
        return found

    def _blocks(self, column: int | None, width: int, slots: Array | None) -> Iterator[Array]:
        self._rows.follow()
        size, step = self.size if slots is None else len(slots), BLOCK_BYTES // (8 * width) or 1
        for start in range(0, size, step):
            block = slice(start, min(start + step, size))
            if column is None:
                yield self._keys_at(np.arange(start, block.stop) if slots is None else slots[block])
            elif slots is None:
                yield self._rows.arrays[column][block]
            else:
                yield self._rows.take(column, slots[block])


def names_with_nan(shards: Mapping[str, LocalShard]) -> set[str]:
    held = ((name, shard.contents) for name, shard in shards.items())
    return {name for name, part in held if part and part.tensors()[VALUES].has_nan()}


def local_shards(store: Store, mask: int) -> dict[str, LocalShard]:
    """By name, in the order of declaration."""
    chosen = (store.directory.variables[number] for number in numbers_in(mask))
    return {
        placed.spec.name: (TableShard if placed.spec.is_table else VariableShard)(store, placed)
        for placed in chosen
    }
