"""A rank's shards of the tables: sets them up, answers for them, and folds sync mode's steps."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from psvar._node.context import Context
from psvar._protocol.messages import ADD, GET, KEYS, SET, STAGE, Group, RowReply, RowRequest
from psvar._protocol.placement import Placed, numbers_in
from psvar._store.dtypes import Array
from psvar._store.table import StoredTable
from psvar._store.table_shards import FixedShard, OpenShard
from psvar._store.updates import Update
from psvar._transport.base import Buffer


class RowServer:
    def __init__(self, context: Context, floor: Callable[[], int]) -> None:
        self.tables: dict[int, StoredTable] = {}
        self.filling: deque[Iterator[None]] = deque()
        self._context = context
        self._floor = floor
        servers = context.layout.servers
        self.place = servers.index(context.rank) if context.rank in servers else None
        # By table and then by worker: the keys and weighted rows pushed in the open step.
        self._staged: dict[int, dict[int, tuple[Array, Array]]] = {}

    def add(self, placed: Placed, update: Update, on_filled: Callable[[], None]) -> None:
        context, servers = self._context, self._context.layout.servers
        table = StoredTable(placed.number, placed.spec, update, len(servers), context.options.fast)
        in_island = [place for place, rank in enumerate(servers) if rank in context.island]
        table.place_shards(context.store.allocator, in_island, self.place)
        self.tables[placed.number] = table
        if self.place is not None:
            self.filling.append(self._fill(table, self.place, on_filled))
            self.fill_some()

    def release(self) -> None:
        for table in self.tables.values():
            table.shards.clear()
        self.filling.clear()

    def fill_some(self) -> None:
        """A large shard is filled a block at a time, so that this rank goes on answering."""
        if next(self.filling[0], self) is self:
            self.filling.popleft()

    @staticmethod
    def _fill(table: StoredTable, place: int, on_filled: Callable[[], None]) -> Iterator[None]:
        if isinstance(shard := table.shards[place], FixedShard):
            yield from shard.fill()
        on_filled()

    def try_answer(self, worker: int, request: RowRequest, buffers: Sequence[Buffer]) -> bool:
        context = self._context
        if request.floor > self._floor():
            return False
        assert self.place is not None
        table = self.tables[request.table]
        shard = table.shards[self.place]
        if not shard.lock.try_take():
            return False
        arrays = [np.frombuffer(buffers[0], np.uint64)] if buffers else []
        if len(buffers) > 1:
            dtype = table.dtype if request.action == SET else table.update.sum_dtype
            arrays.append(np.frombuffer(buffers[1], dtype).reshape(-1, table.width))
        answer = self.act(worker, request.action, table, self.place, *arrays)
        shard.lock.release()
        context.send(worker, RowReply(), () if answer is None else [answer.reshape(-1)])
        return True

    def act(
        self, worker: int, action: int, table: StoredTable, place: int, *arrays: Array
    ) -> Array | None:
        """Carries out a request on a shard of this island, whose lock the caller holds."""
        shard = table.shards[place]
        if action == GET and len(arrays) == 1:
            return shard.read(*arrays)
        if action == GET:
            shard.read_into(*arrays)
        elif action == ADD:
            shard.apply(arrays[0], arrays[1], len(self._context.layout.workers))
        elif action == SET:
            shard.overwrite(*arrays)
        elif action == STAGE:
            self._staged.setdefault(table.number, {})[worker] = arrays[0], arrays[1]
        else:
            assert isinstance(shard, OpenShard)
            return shard.index.keys() if action == KEYS else np.array([shard.index.size], np.uint64)
        return None

    def fold(self, groups: Sequence[Group]) -> None:
        """Applies the step's staged rows, summed in the order of the workers."""
        if self.place is None:
            return
        for mask, weight in groups:
            for number in numbers_in(mask & self._context.directory.table_mask):
                table = self.tables[number]
                pushes = [push for _, push in sorted(self._staged.pop(number, {}).items())]
                if len(pushes) > 1:
                    route, totals = table.merge(pushes)
                    pushes = [(route.keys, totals)]
                nothing = np.empty(0, np.uint64), np.empty((0, table.width), table.dtype)
                keys, totals = pushes[0] if pushes else nothing
                table.shards[self.place].apply(keys, totals, weight)
