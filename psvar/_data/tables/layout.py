"""What all shards of a table have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array, dtype_named
from psvar._data.errors import undefined_sum
from psvar._data.tables import row_kernels
from psvar._data.tables.compiled_rows import CompiledRows
from psvar._data.tables.row_kernels import mix
from psvar._data.updates import Update, state_dtypes
from psvar._protocol.specs import Spec

_HALF = np.uint64(32)


class TableLayout:
    """Servers are named by their place in the job's list of servers."""

    def __init__(self, spec: Spec, update: Update, servers: int, core: Any) -> None:
        self.spec = spec
        self.update = update
        self.servers = servers
        self.dtype = dtype_named(spec.dtype)
        self.width = spec.width
        self.is_open = spec.open
        summed_as_is = update.sum_dtype == self.dtype
        self.only_adds = summed_as_is and not update.mean and update.optimizer is None
        self.kernels: Any = CompiledRows(core) if core else row_kernels
        # The width and dtype of a shard's arrays: values, state, row state and each row's count.
        kinds = [self.dtype, *state_dtypes(self.dtype, update.mean, spec.slots)]
        self.columns = [(self.width, kind) for kind in kinds]
        self.row_state_dtype = np.empty(0, update.sum_dtype).real.dtype
        self.columns += [(1, self.row_state_dtype)] * spec.row_slots
        self.columns += [(1, np.dtype(np.int64))] if update.optimizer else []
        self.row_bytes = sum(width * kind.itemsize for width, kind in self.columns)

    def sum_rows(self, parts: Sequence[Array], first: Array, places: Array) -> row_kernels.Totals:
        try:
            totals: row_kernels.Totals = self.kernels.sum_rows(parts, first, places)
        except FloatingPointError:
            raise undefined_sum(self.spec.label, self.spec.dtype) from None
        return totals

    def share_of(self, place: int) -> int | None:
        """Of `max_rows`."""
        most = self.spec.max_rows
        return most and most // self.servers + (place < most % self.servers)

    def rows_at(self, place: int, slots: Array) -> Array:
        """The rows that a fixed table's shard holds in these slots: `servers_of` in reverse."""
        count = np.uint64(self.servers)
        turns = (mix(slots) >> _HALF) % count
        rows: Array = slots * count + (np.uint64(place) + count - turns) % count
        return rows
