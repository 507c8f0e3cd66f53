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
    LOCATE,
    PEEK,
    RESTORE,
    SET,
    STAGE,
    RowReply,
    RowRequest,
)
from psvar._data.network import Buffer, Transport
from psvar._data.store import Store
from psvar._data.tables import merging, shard_state
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.last_reads import LastReads
from psvar._data.tables.locks import ShardLock
from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.parts import Part, unpack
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
        self._staged: list[tuple[int, Part]] = []  # what the workers have sent in the open step
        self._last_reads = LastReads(store.membership.size)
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
        self._last_reads.clear()

    def try_answer(self, worker: int, request: RowRequest, buffers: Sequence[Buffer]) -> bool:
        assert self.place is not None
        if not (lock := self._lock(tuple(part[1] for part in request.parts))).try_take():
            return False
        given, answers = iter(buffers), []
        try:
            for header in request.parts:
                like = (bundle := self.bundle(header[1])).like
                answer = self.act(worker, bundle, self.place, part := unpack(header, given, like))
                if answer is None:
                    continue
                if part.action & GET and self.is_on_other_host(worker):
                    answer = self._last_reads.encode(worker, part, answer, like)
                is_view = not answer.flags.writeable  # of the shard
                answers.append(answer.flatten() if is_view else answer.reshape(-1))
        except MemoryError:
            raise self._out_of_memory(like, self.place) from None
        finally:
            lock.release()
        self.send(worker, RowReply(), answers, part.action)
        return True

    def is_on_other_host(self, rank: int) -> bool:
        host_of = self._store.membership.host_of
        return host_of[rank] != host_of[self._store.rank]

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
        bundle: Bundle,
        place: int,
        part: Part,
        into: tuple[Array, Array] | None = None,
    ) -> Array | None:
        """Carries out a part on shards of this group, whose lock the caller holds.

        A GET has an answer, which may be a view, unless it says where its whole rows go.
        """
        table, (action, _, sizes, keys, columns, totals, _) = bundle.like, part
        shard = table.shards[place]
        if action & STAGE:
            joined = totals and Totals((table.kernels.joined(totals),))
            self._staged.append((worker, part._replace(totals=joined)))
        elif action == ADD:
            bundle.at(place).apply(part, len(self._store.view.workers))
        elif action == SET:
            shard.overwrite(keys, table.kernels.joined(totals), columns)
        elif action & LOCATE:
            return bundle.at(place).slots_to_read(sizes, np.asarray(keys), not action & PEEK)
        elif action & GET and not into and len(sizes) <= 1:
            return shard.read(keys, columns, action == GET)
        elif action & GET:
            assert not isinstance(keys, range)
            out, places = into or (np.empty(part.shape(table), table.dtype), np.arange(len(keys)))
            bundle.at(place).read_into(sizes, keys, out, places, action == GET)
            return None if into else out
        elif action == DUMP:
            return shard_state.dump(table, shard)
        elif action == KEYS:
            return _open(shard).keys(keys if isinstance(keys, range) else None)
        elif action == CENSUS:
            return np.array(_open(shard).census(), np.uint64)
        elif action == RESTORE:
            shard_state.restore(table, shard, np.asarray(keys))
        else:
            _open(shard).delete(np.asarray(keys))
        return None

    def discard_step_of(self, workers: int) -> None:
        """Those that were lost before they ended it, with a bit for each rank."""
        self._staged = [each for each in self._staged if not workers >> each[0] & 1]

    def apply_step(self, masks: Sequence[int], weights: Sequence[float]) -> None:
        """For these sets of tables: the deletes, the puts, and the sum of the pushes.

        Each goes in the order of the workers.
        """
        place = self.place
        assert place is not None
        weight_of = {n: w for mask, w in zip(masks, weights, strict=True) for n in numbers_in(mask)}
        staged, self._staged = self._staged, []
        for number in weight_of:
            staged += self._posted(self._store.tables[number], place)
        parts = [part for _, part in sorted(staged, key=lambda each: each[0])]
        for numbers, its in self._by_bundle(parts, weight_of).items():
            bundle = self.bundle(numbers)
            try:
                _apply(bundle, place, its, weight_of[numbers[0]])
            except MemoryError:
                raise self._out_of_memory(bundle.like, place) from None

    def _by_bundle(
        self, parts: Sequence[Part], weight_of: Mapping[int, float]
    ) -> dict[tuple[int, ...], list[Part]]:
        """Each table is in one. A bundle stays whole only if the step treats its tables alike."""
        whole = {part.numbers for part in parts if len(part.numbers) > 1}
        if whole:
            uses = Counter(itertools.chain(*{part.numbers for part in parts}))
            kinds = {number: (uses[number], weight) for number, weight in weight_of.items()}
            whole = {b for b in whole if all(kinds[n] == (1, weight_of[b[0]]) for n in b)}
        found: dict[tuple[int, ...], list[Part]] = {numbers: [] for numbers in sorted(whole)}
        for number in weight_of.keys() - itertools.chain(*whole):
            found[number,] = []
        for part in parts:
            if part.numbers in found:
                found[part.numbers].append(part)
                continue
            split = self.bundle(part.numbers).split([part.sizes], np.asarray(part.keys), part.rows)
            for table, keys, rows in split:
                own = Part(part.action, (table.number,), [len(keys)], keys, None, Totals((rows,)))
                found[table.number,].append(own._replace(rate=part.rate))
        return found

    def _out_of_memory(self, table: StoredTable, place: int) -> DataError:
        who, rows = self._store.membership.describe(self._store.rank), table.shards[place].size
        return DataError(
            f"{who} has no memory left to serve {table.spec.label}, of which it holds {rows:,} "
            f"rows in {wording.size(rows * table.row_bytes)}. Pull and push fewer rows at a time, "
            "use more hosts, or raise ulimit -v."
        )

    def _posted(self, table: StoredTable, place: int) -> list[tuple[int, Part]]:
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


def _apply(bundle: Bundle, place: int, parts: list[Part], weight: float) -> None:
    table, shard = bundle.like, bundle.like.shards[place]
    if deleted := [part.keys for part in parts if part.action & DELETE]:
        # A row that is deleted anyway must evict no other.
        _open(shard).delete(keys := np.unique(np.concatenate(deleted)))
        parts = [_without(table, part, keys) for part in parts if part.totals]
    pushes = [part for part in parts if part.action & ADD]
    for put in parts if len(pushes) < len(parts) else ():
        if put.action & SET:
            shard.overwrite(put.keys, put.rows, put.columns)
    if weight or pushes or not parts:  # a step of nothing but puts is no update
        push, counts = bundle.merge_for_shard(pushes, place)
        bundle.at(place).apply(push, weight, counts)


def _without(table: StoredTable, part: Part, deleted: Array) -> Part:
    write = merging.Write(np.asarray(part.keys), part.columns, part.rows)
    keys, columns, rows = merging.without_rows(table, write, deleted)
    return part._replace(sizes=[len(keys)], keys=keys, columns=columns, totals=Totals((rows,)))


def _open(shard: Shard) -> OpenShard:
    assert isinstance(shard, OpenShard)
    return shard
