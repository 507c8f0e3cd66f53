"""The one kind of request about tables: what one server is to do with some rows.

A message, an outbox and a server's open step all hold these.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data import patches
from psvar._data.dtypes import Array
from psvar._data.messages import ADD, SET
from psvar._data.network import Buffer
from psvar._data.tables.layout import Columns, Keys, TableLayout
from psvar._data.tables.row_kernels import Totals

_ELEMENTS = "elements"
LEAST_ENCODED_BYTES = 32 << 10  # less crosses a network in about the time of its latency


class Part(NamedTuple):
    action: int
    numbers: tuple[int, ...]  # of a bundle's tables. Only whole rows by key may have several.
    sizes: Sequence[int]  # how many of the keys each has
    keys: Keys  # distinct, or a range of the shard's slots
    columns: Columns = None
    totals: Totals | None = None  # to write: a row for each key, or for each element
    rate: float | None = None  # which replaces the optimizer's own

    @property
    def rows(self) -> Array:
        """Once the totals are one array."""
        assert self.totals and self.totals.sources is None
        return self.totals.parts[0]

    def shape(self, table: TableLayout) -> tuple[int, int]:
        """Of what it reads or writes."""
        named = self.columns if isinstance(self.columns, np.ndarray) else self.keys
        return len(named), table.width_of(self.columns)

    def pack(self, table: TableLayout) -> tuple[tuple[Any, ...], list[Array]]:
        """Plain values and flat arrays, which the rows must follow."""
        arrays: list[Array] = []
        slots = columns = None
        if isinstance(self.keys, range):
            slots = self.keys.start, self.keys.stop
        else:
            arrays.append(self.keys.astype(_key_dtype(table, self.sizes), copy=False))
        if isinstance(self.columns, range):
            columns = self.columns.start, self.columns.stop, self.columns.step
        elif self.columns is not None:
            arrays.append(self.columns.astype(_position_dtype(table, self.keys)))
        form = _ELEMENTS if isinstance(self.columns, np.ndarray) else columns
        return (self.action, self.numbers, self.sizes, slots, form, self.rate), arrays


def unpack(header: Sequence[Any], buffers: Iterator[Buffer], table: TableLayout) -> Part:
    action, numbers, sizes, slots, form, rate = header
    keys: Keys = range(*slots) if slots else _widened(next(buffers), _key_dtype(table, sizes))
    if form == _ELEMENTS:
        columns: Columns = _widened(next(buffers), _position_dtype(table, keys)).view(np.int64)
    else:
        columns = form and range(*form)
    part = Part(action, numbers, sizes, keys, columns, None, rate)
    if not action & (ADD | SET):
        return part
    return part._replace(totals=Totals((decoded(next(buffers), part, table),)))


def encoded(rows: Array, table: TableLayout, crosses_network: bool) -> Array:
    flat = rows.reshape(-1)
    may_pay = crosses_network and flat.nbytes >= LEAST_ENCODED_BYTES
    return patches.encode(flat, table.core) if may_pay else flat


def decoded(buffer: Buffer, part: Part, table: TableLayout) -> Array:
    count, width = part.shape(table)
    dtype = table.update.sum_dtype if part.action & ADD else table.dtype
    return patches.decode(buffer, count * width, dtype, table.core).reshape(count, width)


def _key_dtype(table: TableLayout, sizes: Sequence[int]) -> Any:
    """With no sizes they are a shard's state. A bundle's other tables may be longer."""
    is_short = len(sizes) == 1 and not table.is_open and table.spec.shape[0] <= 2**32
    return np.uint32 if is_short else np.uint64


def _position_dtype(table: TableLayout, keys: Keys) -> Any:
    return np.min_scalar_type(len(keys) * table.column_count)


def _widened(buffer: Buffer, dtype: Any) -> Array:
    return np.frombuffer(buffer, dtype).astype(np.uint64, copy=False)
