"""A rank's shards of the tables: fills them, answers for them, and applies sync mode's steps."""

import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.errors import DataError
from psvar._data.memory import Lock
from psvar._data.messages import (
    ADD,
    CENSUS,
    DELETE,
    DUMP,
    GET,
    KEYS,
    RESTORE,
    SET,
    STAGE,
    RowReply,
    RowRequest,
)
from psvar._data.network import Buffer, Transport
from psvar._data.store import Store
from psvar._data.tables import shard_state
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.outbox import Staged
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.shards import FixedShard, Shard
from psvar._data.tables.table import StoredTable
from psvar._protocol import wording
from psvar._protocol.messages import Filled
from psvar._protocol.placement import numbers_in


class RowServer:
    def __init__(self, store: Store, transport: Transport, outcomes: list[Any]) -> None:
        self.filling: deque[Iterator[None]] = deque()
        self.place = store.membership.server_id.get(store.rank)
        self.census_messages = self.census_bytes = 0
        self._store = store
        self._transport = transport
        self._outcomes = outcomes
        self._staged: list[tuple[int, Staged]] = []  # the open step's weighted rows, by worker
        self._doomed: dict[int, list[tuple[int, Array]]] = {}  # by table: its deleted keys, alike
        self.bundle = functools.lru_cache(maxsize=1024)(self._bundle)
        self._lock = functools.lru_cache(maxsize=1024)(self._lock_for)

    def fill(self, table: StoredTable) -> None:
        if self.place is not None:
            self.filling.append(self._fill(table, self.place))
            self.fill_some()

    def fill_some(self) -> None:
        """A large shard is filled a block at a time, so that this rank goes on answering."""
        if next(self.filling[0], self) is self:
            self.filling.popleft()

    def _fill(self, table: StoredTable, place: int) -> Iterator[None]:
        if isinstance(shard := table.shards[place], FixedShard):
            yield from shard.fill()
        self._outcomes.append((self._store.membership.coordinator, Filled(table.number)))

    def _bundle(self, numbers: tuple[int, ...]) -> Bundle:
        return Bundle([self._store.tables[number] for number in numbers])

    def _lock_for(self, bundles: tuple[tuple[int, ...], ...]) -> Lock:
        assert self.place is not None
        return ShardLock.joined([self.bundle(each).at(self.place).lock for each in bundles])

    def release(self) -> None:
        self.bundle.cache_clear()
        self._lock.cache_clear()

    def try_answer(self, worker: int, request: RowRequest, buffers: Sequence[Buffer]) -> bool:
        assert self.place is not None
        if not (lock := self._lock(tuple(part[1] for part in request.parts))).try_take():
            return False
        given, answers = iter(buffers), []
        try:
            for action, numbers, sizes in request.parts:
                like = (bundle := self.bundle(numbers)).like
                arrays: list[Any] = [np.frombuffer(next(given), np.uint64)]
                if action & (ADD | SET | STAGE):
                    dtype = like.dtype if action == SET else like.update.sum_dtype
                    rows = np.frombuffer(next(given), dtype).reshape(-1, like.width)
                    arrays.append(Totals((rows,)))
                answer = self.act(worker, action, bundle, self.place, sizes, *arrays)
                answers += [] if answer is None else [answer.reshape(-1)]
        except MemoryError:
            raise self._out_of_memory(like, self.place) from None
        finally:
            lock.release()
        self.send(worker, RowReply(), answers, action)
        return True

    def send(self, rank: int, message: Any, arrays: Sequence[Array], action: int) -> None:
        """A request or a reply. Asking for stats must not change the traffic that they show."""
        before = self._transport.counters() if action == CENSUS else None
        self._transport.send(rank, message, arrays)
        if before:
            after = self._transport.counters()
            self.census_messages += after[0] - before[0]
            self.census_bytes += after[1] - before[1]

    def act(
        self,
        worker: int,
        action: int,
        bundle: Bundle,
        place: int,
        sizes: Sequence[int],
        keys: Array,
        *arrays: Any,
    ) -> Array | None:
        """Carries out a request on shards of this group, whose lock the caller holds.

        A GET has an answer, unless it says where its rows go. Only a GET, ADD or STAGE names
        several tables.
        """
        table, shards = bundle.like, bundle.at(place)
        if action & GET:
            if arrays:
                shards.read_into(sizes, keys, arrays[0], arrays[1], action == GET)
                return None
            out = np.empty((len(keys), table.width), table.dtype)
            shards.read_into(sizes, keys, out, np.arange(len(keys)), action == GET)
            return out
        if action == ADD:
            shards.apply(sizes, keys, arrays[0], self._store.live_workers)
        elif action == SET:
            table.shards[place].overwrite(keys, table.kernels.joined(arrays[0]))
        elif action == STAGE:
            rows = table.kernels.joined(arrays[0])
            self._staged.append((worker, Staged(bundle.numbers, sizes, keys, rows)))
        elif action == DUMP:
            return shard_state.dump(table, table.shards[place])
        elif action == RESTORE:
            shard_state.restore(table, table.shards[place], keys)
        elif action == DELETE and self._store.options.mode == "sync":
            self._doomed.setdefault(table.number, []).append((worker, keys))
        else:
            shard = table.shards[place]
            assert isinstance(shard, OpenShard)
            if action != DELETE:
                return shard.keys() if action == KEYS else np.array(shard.census(), np.uint64)
            shard.delete(keys)
        return None

    def discard_step_of(self, workers: int) -> None:
        """Those that were lost before they ended it, with a bit for each rank."""
        lists: list[list[Any]] = [self._staged, *self._doomed.values()]
        for sent in lists:
            sent[:] = [each for each in sent if not workers >> each[0] & 1]

    def apply_step(self, masks: Sequence[int], weights: Sequence[float]) -> None:
        """Applies the staged rows of these sets of tables, summed in the order of the workers."""
        assert self.place is not None
        weight_of = {n: w for mask, w in zip(masks, weights, strict=True) for n in numbers_in(mask)}
        staged, self._staged = self._staged, []
        for number in weight_of:
            staged += self._posted(self._store.tables[number], self.place)
        pushes = [push for _, push in sorted(staged, key=lambda each: each[0])]
        for numbers, its in self._by_bundle(pushes, weight_of).items():
            bundle = self.bundle(numbers)
            try:
                if doomed := [keys for _, keys in self._doomed.pop(numbers[0], ())]:
                    its = _delete(bundle.like.shards[self.place], np.concatenate(doomed), its)
                sizes, keys, totals, counts = bundle.merge_for_shard(its)
                bundle.at(self.place).apply(sizes, keys, totals, weight_of[numbers[0]], counts)
            except MemoryError:
                raise self._out_of_memory(bundle.like, self.place) from None

    def _by_bundle(
        self, pushes: Sequence[Staged], weight_of: Mapping[int, float]
    ) -> dict[tuple[int, ...], list[Staged]]:
        """Each table is in one. A bundle stays whole only if the step treats its tables alike."""
        whole = {push.numbers for push in pushes if len(push.numbers) > 1}
        if whole:
            uses = Counter(itertools.chain(self._doomed, *{push.numbers for push in pushes}))
            kinds = {number: (uses[number], weight) for number, weight in weight_of.items()}
            whole = {b for b in whole if all(kinds[n] == (1, weight_of[b[0]]) for n in b)}
        found: dict[tuple[int, ...], list[Staged]] = {numbers: [] for numbers in sorted(whole)}
        for number in weight_of.keys() - itertools.chain(*whole):
            found[number,] = []
        for push in pushes:
            if push.numbers in found:
                found[push.numbers].append(push)
                continue
            for table, keys, rows in self.bundle(push.numbers).split([push.sizes], *push[2:]):
                found[table.number,].append(Staged((table.number,), [len(keys)], keys, rows))
        return found

    def _out_of_memory(self, table: StoredTable, place: int) -> DataError:
        who, rows = self._store.membership.describe(self._store.rank), table.shards[place].size
        return DataError(
            f"{who} has no memory left to serve {table.spec.label}, of which it holds {rows:,} "
            f"rows in {wording.size(rows * table.row_bytes)}. Pull and push fewer rows at a time, "
            "use more hosts, or raise ulimit -v."
        )

    def _posted(self, table: StoredTable, place: int) -> list[tuple[int, Staged]]:
        """What the group's workers have left in their outboxes, by worker."""
        order = table.in_group.index(place)
        try:
            return [
                (rank, push) for rank, box in table.outboxes.items() if (push := box.take(order))
            ]
        except OSError as error:
            who = self._store.membership.describe(self._store.rank)
            raise DataError(
                f"{who} cannot map the rows pushed to {table.spec.label}: {error}. Raise that "
                "limit (ulimit -v, vm.max_map_count)."
            ) from None


def _delete(shard: Shard, doomed: Array, pushes: Sequence[Staged]) -> list[Staged]:
    """Returns the pushes to other keys. So a row that is deleted anyway evicts no other."""
    assert isinstance(shard, OpenShard)
    shard.delete(np.unique(doomed))
    kept = [np.flatnonzero(np.isin(push.keys, doomed, invert=True)) for push in pushes]
    return [
        Staged(push.numbers, [len(each)], push.keys[each], push.rows[each])
        for push, each in zip(pushes, kept, strict=True)
    ]
