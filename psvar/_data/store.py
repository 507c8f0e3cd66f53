"""All variables and tables of one rank."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from psvar import _native
from psvar._data.buffers import FlatBuffer
from psvar._data.errors import DataError, undefined_sum
from psvar._data.memory import Allocator, Lock, Memory
from psvar._data.plan_cache import PlanCache
from psvar._data.registry import Registry
from psvar._data.tables.layout import working_dtype
from psvar._data.tables.table import StoredTable
from psvar._data.updates import Update
from psvar._protocol import wording
from psvar._protocol.chunks import Chunk, Span
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.placement import Directory, Placed, numbers_in
from psvar._protocol.view import View


class Store:
    def __init__(self, rank: int, membership: Membership, options: Options, memory: Memory) -> None:
        self.rank = rank
        self.membership = membership
        self.options = options
        self.group = membership.group_of[rank]
        self.view = View(membership)  # outside sync mode, a mean divides by its workers
        self.directory = Directory(membership, options)
        self.plans = PlanCache()
        self.core: Any = _native.load() if options.fast else None
        self.registry = Registry(alone=membership.size == 1)
        self.allocator = Allocator(memory)
        self.buffers: list[FlatBuffer] = []
        self.tables: dict[int, StoredTable] = {}
        self.updates: dict[int, Update] = {}  # of tables, and of variables with an optimizer
        self.nonlinear_mask = 0  # those whose optimizer cannot take a change in parts
        self.lock_for = functools.lru_cache(maxsize=1024)(self._lock_for)

    def add(self, placed: Placed) -> None:
        """Makes room for what the directory has just placed."""
        try:
            self._add(placed)
        except (OSError, MemoryError) as error:
            raise DataError(
                f"{self.membership.describe(self.rank)} cannot make room for {placed.spec.label} "
                f"of {wording.size(placed.spec.nbytes)}: {error}. Raise that limit (ulimit -n or "
                "-v, vm.max_map_count), use more hosts, or declare fewer and larger arrays."
            ) from None

    def set_rate(self, mask: int, rate: float) -> None:
        for number in numbers_in(mask):
            self.updates[number].set_rate(rate)

    def undefined_sum_in(self, spans: Iterable[Span]) -> DataError:
        """Names the variables of these spans that are not finite, or else all of them."""
        suspects: list[str] = []
        finite: list[str] = []
        dtype = ""
        for segment, start, stop in spans:
            values = self.buffers[segment].values[start:stop]
            dtype = values.dtype.name
            for number, _, part in self.directory.segments[segment].extents.within(start, stop):
                label = self.directory.variables[number].spec.label
                (finite if np.isfinite(values[part]).all() else suspects).append(label)
        return undefined_sum(wording.some(suspects or finite, 3), dtype)

    def release(self) -> None:
        """Gives the memory back now, rather than when the garbage collector next runs."""
        for table in self.tables.values():
            table.release()
        self.buffers.clear()
        self.plans.clear()
        self.lock_for.cache_clear()
        self.allocator.memory.close()

    def _add(self, placed: Placed) -> None:
        membership, spec = self.membership, placed.spec
        senders = membership.group_workers(self.rank) if self.options.mode == "sync" else []
        if not spec.is_table and placed.span[0] == len(self.buffers):
            segment = self.directory.segments[placed.span[0]]
            self.buffers.append(FlatBuffer(segment, self.allocator, senders, self.rank, self.core))
        if spec.optimizer is None and not spec.is_table:
            return
        optimizer = self.registry.build(spec.optimizer)
        update = Update(working_dtype(spec), spec.reduce, optimizer, self.core)
        self.updates[placed.number] = update
        self.nonlinear_mask |= (not update.is_linear) << placed.number
        if not spec.is_table:
            self.buffers[placed.span[0]].use(update, placed.span[1])
            return
        table = StoredTable(placed.number, spec, update, len(membership.servers), self.core)
        table.place_shards(self.allocator, membership, self.rank)
        if self.options.mode == "sync":
            table.place_outboxes(self.allocator, membership, self.rank)
        self.tables[placed.number] = table

    def _lock_for(self, spans: Chunk) -> Lock:
        keys = (self.buffers[segment].lock_keys(start, stop) for segment, start, stop in spans)
        return self.allocator.memory.lock(itertools.chain.from_iterable(keys))
