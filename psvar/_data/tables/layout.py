"""What all shards of a table have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data import arithmetic
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.errors import undefined_sum
from psvar._data.tables import row_kernels
from psvar._data.tables.compiled_rows import CompiledRows
from psvar._data.tables.ranges import Ranges
from psvar._data.updates import Update, state_dtypes
from psvar._protocol.specs import Spec

Keys = Array | range
# Along a row's first axis: all, the same for each row, or single elements. Those are given by
# their positions among all columns of the rows that are named, laid end to end.
Columns = None | range | Array
Cells = tuple[Any, Any]  # an index into `TableLayout.grid`

# A change may be negative, and a sum must not wrap on its way.
_WIDER = dict.fromkeys(["int8", "int16", "uint8", "uint16"], "int32")
_WIDER |= {"uint32": "int64", "uint64": "longdouble"}


def working_dtype(spec: Spec) -> DType:
    """What a table's updates are worked out in."""
    is_summed = spec.reduce in ("sum", "mean")
    return dtype_named(_WIDER.get(spec.dtype, spec.dtype) if is_summed else spec.dtype)


def as_slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop if numbers.stop >= 0 else None, numbers.step)


def cells_of(slots: Array | slice, columns: Columns, table: "TableLayout") -> Cells:
    if isinstance(columns, np.ndarray):
        assert isinstance(slots, np.ndarray)
        places, columns = np.divmod(columns[:, None], table.column_count)
        return slots.take(places), columns
    return slots, slice(None) if columns is None else as_slice(columns)


class TableLayout:
    """Servers are named by their place in the job's list of servers."""

    def __init__(self, spec: Spec, update: Update, servers: int, core: Any) -> None:
        self.spec = spec
        self.update = update
        self.servers = servers
        self.dtype = dtype_named(spec.dtype)
        self.working_dtype = working_dtype(spec)
        self.core = core
        self.width = spec.width
        self.column_count = (*spec.shape, 1)[1]
        self.inner = self.width // self.column_count  # the numbers in one column of a row
        self.ranges = Ranges.of(spec.shape[0], servers)
        self.is_open = spec.open
        summed_as_is = update.sum_dtype == self.dtype
        self.only_adds = summed_as_is and spec.reduce == "sum" and update.optimizer is None
        self.identity = arithmetic.identity(update.sum_dtype, spec.reduce)
        self.kernels: Any = CompiledRows(core) if core else row_kernels
        # The width and dtype of a shard's arrays: values, state, row state and each row's count.
        kinds = [self.dtype, *state_dtypes(self.dtype, update.mean, spec.slots)]
        self.columns = [(self.width, kind) for kind in kinds]
        self.row_state_dtype = np.empty(0, update.sum_dtype).real.dtype
        self.columns += [(1, self.row_state_dtype)] * spec.row_slots
        self.columns += [(1, np.dtype(np.int64))] if update.optimizer else []
        self.row_bytes = sum(width * kind.itemsize for width, kind in self.columns)

    def width_of(self, columns: Columns) -> int:
        if columns is None:
            return self.width
        return self.inner * (len(columns) if isinstance(columns, range) else 1)

    def grid(self, rows: Array) -> Array:
        """A view with an axis for the columns."""
        return rows.reshape(len(rows), rows.shape[1] // self.inner, self.inner)

    def servers_of(self, keys: Array) -> Array:
        return row_kernels.servers_of(
            keys, np.uint64(self.servers), self.is_open, self.ranges.shift
        )

    def slots_of(self, keys: Array) -> Array:
        """In a fixed table."""
        return row_kernels.slots_of(keys, self.servers, self.ranges.shift)

    def sum_arrays(self, parts: Sequence[Array]) -> Array:
        """Of several pushes to the same rows. For "min" and "max", their extremes."""
        total, combine = np.empty_like(parts[0]), self.update.extreme or self.kernels.add
        try:
            for out, first, *others in arithmetic.blocks(total, *parts):
                for other in others:
                    first = combine(first, other, out=out)
        except FloatingPointError:
            raise undefined_sum(self.spec.label, self.spec.dtype) from None
        return total

    def apply(self, values: Array, total: Array, *arguments: Any) -> None:
        """`Update.apply`. It raises FloatingPointError where an integer would wrap."""
        if self.working_dtype == self.dtype:
            self.update.apply(values, total, *arguments)
            return
        self.update.apply(wide := values.astype(self.working_dtype), total, *arguments)
        limits = np.iinfo(self.dtype)
        if wide.size and not limits.min <= int(wide.min()) <= int(wide.max()) <= limits.max:
            raise FloatingPointError
        values[...] = wide

    def share_of(self, place: int) -> int | None:
        """Of `max_rows`."""
        most = self.spec.max_rows
        return most and most // self.servers + (place < most % self.servers)
