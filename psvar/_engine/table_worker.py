"""A worker's calls on tables. Arguments arrive checked: uint64 keys, and contiguous 2-D rows."""

import zlib
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.messages import ADD, SET
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.client import Fetch
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import StoredTable
from psvar._engine.rank import Rank
from psvar._engine.worker import Worker
from psvar._protocol.calls import Block, Call, Operation
from psvar._protocol.messages import Filled
from psvar._protocol.specs import Spec

# For the regions of the group's other ranks: half of what Linux allows a process by default.
_MOST_MAPPINGS = 1 << 15

_Keys = tuple[StoredTable, Array]
Push = tuple[StoredTable, Array, Array]  # keys and their changes
# For each bundle: its fetch, and the places and sizes of the call's pulls that it holds.
Pulls = list[tuple[Fetch, list[int], list[int]]]


class TableWorker:
    def __init__(self, rank: Rank, worker: Worker) -> None:
        self._rank = rank
        self._worker = worker
        self._rows = rank.executor.rows
        self._is_sync = rank.options.mode == "sync"
        self._mappings_left = _MOST_MAPPINGS

    def declare(
        self, spec: Spec, blocks: Iterable[tuple[Array, Array]] = ()
    ) -> Operation[StoredTable]:
        """`blocks` are the (keys, rows) of a table that starts from an array."""
        rank = self._rank
        number = (placed := (yield from self._worker.agree(spec))).number
        table = rank.store.tables[number]
        if spec.root == self._worker.id and not (
            rank.membership.min_workers and spec.starts_by_rule
        ):
            for keys, rows in blocks:
                yield from self._set(table, keys, rows)
                rank.progress.writes.count += 1
            yield Block(self._rows.is_idle)
            rank.post(rank.membership.coordinator, Filled(number))
        yield from self._worker.await_filling(placed)
        if rank.membership.min_workers:  # it might keep a lock, so it uses messages
            table.shards.clear()
            self._mappings_left = -1
        self._mappings_left -= table.join_group(self._mappings_left)
        self._worker.note_declared(number)
        return table

    def start_pulls(self, pulls: Sequence[_Keys], create: bool) -> Operation[Pulls]:
        self._rank.open_step.is_hurried = False  # this read would have ended the step anyway
        for table, _ in pulls if self._worker.state.pushed else ():
            yield from self._end_step_to_read(table)
        create = create and not self._rank.membership.is_observer(self._rank.number)
        started, fetches = [], []
        for bundle, places, sizes in self._bundled(pulls):
            keys = [pulls[place][1] for place in places]
            route = bundle.like.route(keys[0] if len(keys) == 1 else np.concatenate(keys), sizes)
            fetches.append(fetch := Fetch(bundle, route))
            started.append((fetch, places, list(map(len, keys))))
            self._worker.state.bytes_pulled += fetch.nbytes
        yield from self._rows.fetch(fetches, create, self._min_clock())
        return started

    def finish_pulls(self, pulls: Pulls) -> Operation[list[Array]]:
        pulled = {}
        for fetch, places, sizes in pulls:
            if fetch.missing:
                yield Block(fetch.is_done)
            number, rows = fetch.bundle.like.number, fetch.rows()
            self._rank.progress.note_read(number, fetch.route.keys, rows)
            if len(pulls) == len(places) == 1:
                return [rows]
            start = 0
            for place, size in zip(places, sizes, strict=True):
                pulled[place] = rows[start : (start := start + size)]
        return [pulled[place] for place in range(len(pulled))]

    def pull_many(self, pulls: Sequence[_Keys], create: bool = True) -> Operation[list[Array]]:
        return (yield from self.finish_pulls((yield from self.start_pulls(pulls, create))))

    def ask_servers(self, table: StoredTable, action: int) -> Operation[list[Array]]:
        """Each server's answer to KEYS, CENSUS or DUMP. It counts as a pull."""
        yield from self._end_step_to_read(table)
        questions = [(table, place) for place in range(table.servers)]
        answers = yield from self._rows.ask_servers(questions, action, self._min_clock())
        summary = np.array([[len(answer), answer.sum()] for answer in answers])
        self._rank.progress.note_read(table.number, summary)
        return answers

    def replace_shard(self, table: StoredTable, place: int, words: Array) -> Operation[None]:
        """At once, with no barrier, but after this worker's pushes."""
        yield from self._end_step_to_read(table)
        yield from self._rows.replace_shard(table, place, words, self._min_clock())
        self._rank.progress.writes.count += 1
        yield Block(self._rows.is_idle)

    def push_many(self, pushes: Sequence[Push]) -> Operation[None]:
        """Those to one table count as one push."""
        writes = []
        for bundle, places, sizes in self._bundled(pushes):
            like, dtype = bundle.like, bundle.like.update.sum_dtype
            own = [(pushes[n][1], pushes[n][2].astype(dtype, copy=False)) for n in places]
            route, totals = like.merge(own, sizes)
            nbytes = len(route.keys) * like.width * like.dtype.itemsize
            for number in bundle.numbers:
                self._worker.note_push(number, nbytes)
                nbytes = 0
            if self._is_sync:
                self._rows.held.push(bundle, route, totals)
            else:
                writes.append((bundle, route, totals))
        if writes:
            yield from self._rows.write(ADD, writes, 0)

    def delete(self, table: StoredTable, keys: Array) -> Operation[None]:
        """In every mode it waits for the step's end, and so comes after the step's pushes."""
        self._worker.note_push(table.number, 0)
        self._rows.held.delete(table.number, keys)
        yield from ()

    def assign(
        self, table: StoredTable, keys: Array | None, rows: Array | None, root: int
    ) -> Operation[None]:
        """Only the root has `rows`."""
        call = Call("assign", table.spec.name, root=root)
        write = None if keys is None or rows is None else self._set(table, keys, rows)
        checksum = zlib.crc32(np.unique(keys).data) if keys is not None and len(keys) else None
        return self._worker.set_by_root(call, write, checksum)

    def _end_step_to_read(self, table: StoredTable) -> Operation[None]:
        open_step = self._rank.open_step
        open_step.awaited = self._worker.state.pushed & open_step.tables
        open_step.is_ended |= bool(open_step.awaited) and self._worker.has_pushed(table.number)
        yield from self._worker.end_step_if_pushed(table.number)
        open_step.awaited = 0

    def _set(self, table: StoredTable, keys: Array, rows: Array) -> Operation[None]:
        route = table.route(keys)
        last = np.zeros(len(route.keys), np.intp)  # of a repeated row, the last value counts
        np.maximum.at(last, route.places, np.arange(len(keys)))
        values = Totals((rows.take(last, axis=0),))
        write = self._rows.bundle((table.number,)), route, values
        yield from self._rows.write(SET, [write], self._min_clock())

    def _bundled(self, calls: Sequence[_Keys | Push]) -> list[tuple[Bundle, list[int], list[int]]]:
        """Each bundle, the places of its calls table by table, and how many keys each table has."""
        if len(calls) == 1:
            return [(self._rows.bundle((calls[0][0].number,)), [0], [])]
        alike: dict[Hashable, dict[int, list[int]]] = {}
        sizes = dict.fromkeys([call[0].number for call in calls], 0)
        for place, (table, keys, *_) in enumerate(calls):
            by_table = alike.setdefault(table.likeness, {})
            by_table.setdefault(table.number, []).append(place)
            sizes[table.number] += len(keys)
        return [
            (
                self._rows.bundle(tuple(by_table)),
                [place for its in by_table.values() for place in its],
                [sizes[number] for number in by_table],
            )
            for by_table in alike.values()
        ]

    def _min_clock(self) -> int:
        """In sync mode another group may still be reducing the step that this one has closed."""
        return self._worker.state.clock if self._is_sync else 0
