"""A worker's calls on tables. Arguments arrive checked: uint64 keys, and contiguous 2-D rows."""

import copy
import math
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.messages import ADD, RESTORE, SET
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.client import Fetch
from psvar._data.tables.layout import Columns, Keys
from psvar._data.tables.loans import Loan
from psvar._data.tables.parts import Part
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import Route, StoredTable
from psvar._engine.rank import Rank
from psvar._engine.worker import Worker
from psvar._protocol.calls import Block, Call, Operation
from psvar._protocol.messages import Filled
from psvar._protocol.specs import Spec

# For the regions of the group's other ranks: half of what Linux allows a process by default.
_MOST_MAPPINGS = 1 << 15

_NO_KEYS = np.empty(0, np.uint64)

_Keys = tuple[StoredTable, Keys]
Push = tuple[StoredTable, Array, Array]  # keys and their changes
# For each bundle: its fetch, and the places and sizes of the call's pulls that it holds.
Pulls = list[tuple[Fetch, list[int], list[int]]]


def _joined(keys: Sequence[Keys]) -> Keys:
    return keys[0] if len(keys) == 1 else np.concatenate(keys)


class TableWorker:
    def __init__(self, rank: Rank, worker: Worker) -> None:
        self._rank = rank
        self._worker = worker
        self._rows = rank.executor.rows
        self._is_sync = rank.options.mode == "sync"
        self._mappings_left = _MOST_MAPPINGS
        self.walked_keys: dict[Hashable, Array] = {}  # of blocks in `local`, for all tables
        self._walks: Counter[int] = Counter()  # by table: the loops over `local` under way, and
        self._deferred: dict[int, list[Operation[None]]] = {}  # the writes that await their end

    def declare(
        self, spec: Spec, blocks: Iterable[tuple[Keys, Array]] = ()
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

    def start_pulls(
        self, pulls: Sequence[_Keys], create: bool, columns: Columns = None, is_kept: bool = True
    ) -> Operation[Pulls]:
        """Only a lone pull may have `columns`, or a range of keys. See `StoredTable.route`.

        `is_kept`: whether the caller may change the keys before the pulls are finished.
        """
        create = yield from self._begin_pulls(pulls, create)
        started, fetches = [], []
        for bundle, places, sizes in self._bundled(pulls):
            like, keys = bundle.like, [pulls[place][1] for place in places]
            if not sizes and (dense := like.places_if_dense(keys[0], columns, True)) is not None:
                picks = dense.copy() if is_kept else dense, like.width_of(columns)
                fetch = Fetch(bundle, like.route(range(like.spec.shape[0])), picks)
            else:
                fetch = Fetch(bundle, like.route(_joined(keys), sizes, columns))
            fetches.append(fetch)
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

    def pull_many(
        self, pulls: Sequence[_Keys], create: bool = True, columns: Columns = None
    ) -> Operation[list[Array]]:
        started = yield from self.start_pulls(pulls, create, columns, is_kept=False)
        return (yield from self.finish_pulls(started))

    def borrow(
        self,
        pulls: Sequence[tuple[Bundle, Route]],
        create: bool,
        use: Callable[[int, Totals], Array],
    ) -> Operation[None]:
        """`use` gets each pull's place and distinct rows. It returns what it has made of them."""
        # Beside a frozen table, the others' pushes will make their rows.
        asked = [(table, _NO_KEYS) for bundle, _ in pulls for table in bundle.tables]
        create = yield from self._begin_pulls(asked, create)
        # In sync mode no row changes until this worker ends its step.
        in_place = self._is_sync and not self._rank.membership.is_observer(self._rank.number)
        loans = [Loan(bundle, route, in_place) for bundle, route in pulls]
        yield from self._rows.fetch(loans, create, self._min_clock())
        for place, loan in enumerate(loans):
            if loan.missing:
                yield Block(loan.is_done)
            self._worker.state.bytes_pulled += loan.nbytes
            made = use(place, loan.rows())
            self._rank.progress.note_read(loan.bundle.like.number, loan.route.keys, made)
        if any(loan.is_outdated() for loan in loans):
            yield from self.borrow(pulls, create, use)

    def ask_servers(self, table: StoredTable, action: int) -> Operation[list[Array]]:
        """Each server's answer to KEYS, CENSUS or DUMP. It counts as a pull."""
        yield from self._end_step_to_read(table)
        questions = [(table, place) for place in range(table.servers)]
        answers = yield from self._rows.ask_servers(questions, action, self._min_clock())
        summary = np.array([[len(answer), answer.sum()] for answer in answers])
        self._rank.progress.note_read(table.number, summary)
        return answers

    def ask_server(
        self, table: StoredTable, place: int, action: int, slots: range
    ) -> Operation[Array]:
        asking = self._rows.ask_servers([(table, place)], action, self._min_clock(), slots)
        return (yield from asking)[0]

    def tell_server(self, place: int, part: Part) -> Operation[None]:
        yield from self._rows.tell_server(place, part, self._min_clock())
        self._rank.progress.writes.count += 1
        yield Block(self._rows.is_idle)

    def replace_shard(self, table: StoredTable, place: int, words: Array) -> Operation[None]:
        """At once, with no barrier, but after this worker's pushes."""
        yield from self._end_step_to_read(table)
        yield from self.tell_server(place, Part(RESTORE, (table.number,), (), words))

    def push_many(self, pushes: Sequence[Push]) -> Operation[None]:
        yield from self.push_routed(self.routed(pushes))

    def routed(self, pushes: Sequence[Push]) -> list[tuple[Bundle, Route, Totals]]:
        """Those to one table count as one push."""
        writes = []
        for bundle, places, sizes in self._bundled(pushes):
            like, dtype = bundle.like, bundle.like.update.sum_dtype
            route = like.route(_joined([pushes[n][1] for n in places]), sizes)
            parts = [pushes[n][2].astype(dtype, copy=False) for n in places]
            writes.append((bundle, route, like.totals(route, parts)))
        return writes

    def push(
        self,
        table: StoredTable,
        keys: Keys,
        rows: Array,
        columns: Columns = None,
        rate: float | None = None,
    ) -> Operation[None]:
        rows = rows.astype(table.update.sum_dtype, copy=False)
        if (dense := table.places_if_dense(keys, columns, False)) is not None:
            keys, rows, columns = range(table.spec.shape[0]), table.spread(dense, rows), None
        if (route := table.route(keys, [], columns)).span:
            is_free = not (self._deferred or self._worker.has_pushed(table.number))
            room = table.outbox.lend(rows.shape, 1) if table.outbox and is_free else None
            totals = Totals((table.last_of([rows], route, room),))
        else:
            totals = table.totals(route, [rows])
        yield from self.push_routed([(self._rows.bundle((table.number,)), route, totals)], rate)

    def push_routed(
        self, writes: Iterable[tuple[Bundle, Route, Totals]], rate: float | None = None
    ) -> Operation[None]:
        at_once = []
        for bundle, route, totals in writes:
            like, numbers = bundle.like, bundle.numbers
            if self._deferred and not self._deferred.keys().isdisjoint(numbers):
                yield from self._defer_frozen(bundle, route, like.kernels.joined(totals), rate)
                continue
            nbytes = math.prod(route.shape(like)) * like.dtype.itemsize
            for number in numbers:
                self._worker.note_push(number, nbytes)
                nbytes = 0
            if self._is_sync:
                self._rows.held.push(bundle, route, totals, rate)
            else:
                if self._worker.state.has_new_task:
                    yield from self._worker.announce(1 << like.number)
                at_once.append((bundle, route, totals))
        if at_once:
            yield from self._rows.write(ADD, at_once, 0, rate)

    def put(
        self, table: StoredTable, keys: Keys, rows: Array, columns: Columns = None
    ) -> Operation[None]:
        if table.number in self._deferred:
            self.defer(table.number, self.put(table, copy.copy(keys), rows.copy(), columns))
            return
        route = table.route(keys, [], columns)
        rows = table.last_of([rows], route)
        self._worker.note_push(table.number, rows.nbytes, is_put=True)
        if self._is_sync:
            self._rows.held.put(table, route, rows)
        else:
            write = self._rows.bundle((table.number,)), route, Totals((rows,))
            yield from self._rows.write(SET, [write], 0)

    def delete(self, table: StoredTable, keys: Array) -> Operation[None]:
        """In every mode it waits for the step's end, and so comes after the step's pushes."""
        if table.number in self._deferred:
            self.defer(table.number, self.delete(table, keys.copy()))
            return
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

    def freeze(self, table: StoredTable) -> Operation[None]:
        """Until `thaw`, this worker's writes to it wait, and its pulls make no rows."""
        self._worker.refuse_open_local(1 << table.number)
        self._walks[table.number] += 1
        self._deferred.setdefault(table.number, [])
        yield from ()

    def defer(self, number: int, *writes: Operation[None]) -> None:
        """With none, it notes that the worker may write to a block."""
        self._worker.state.in_local |= 1 << number
        self._deferred[number] += writes

    def widest_frozen(self) -> int:
        return max(self._rank.store.tables[number].width for number in self._deferred)

    def thaw(self, table: StoredTable) -> list[Operation[None]]:
        """Returns the writes that are now due."""
        self._walks[table.number] -= 1
        if self._walks[table.number]:
            return []
        self._worker.state.in_local &= ~(1 << table.number)
        return self._deferred.pop(table.number)

    def _begin_pulls(self, pulls: Sequence[_Keys], create: bool) -> Operation[bool]:
        """Returns whether they are still to make rows."""
        self._rank.open_step.is_hurried = False  # this read would have ended the step anyway
        for table, _ in pulls:
            if self._worker.state.pushed or self._deferred:
                yield from self._end_step_to_read(table)
        create = create and not self._rank.membership.is_observer(self._rank.number)
        if create and self._deferred and any(table.number in self._deferred for table, _ in pulls):
            others = [pull for pull in pulls if pull[0].number not in self._deferred]
            yield from self.pull_many(others)  # which makes their rows
            return False
        return create

    def _end_step_to_read(self, table: StoredTable) -> Operation[None]:
        self._worker.refuse_open_local(1 << table.number)
        open_step = self._rank.open_step
        open_step.awaited = self._worker.state.pushed & open_step.tables
        open_step.is_ended |= bool(open_step.awaited) and self._worker.has_pushed(table.number)
        yield from self._worker.end_step_if_pushed(table.number)
        open_step.awaited = 0

    def _defer_frozen(
        self, bundle: Bundle, route: Route, rows: Array, rate: float | None
    ) -> Operation[None]:
        if len(bundle.tables) == 1:
            later = self.push_routed([(bundle, route, Totals((rows,)))], rate)
            self.defer(bundle.like.number, later)
            return
        for table, keys, own in bundle.split(route.sizes, route.keys, rows):
            totals = table.totals(its_route := table.route(keys), [own])
            yield from self.push_routed(
                [(self._rows.bundle((table.number,)), its_route, totals)], rate
            )

    def _set(self, table: StoredTable, keys: Keys, rows: Array) -> Operation[None]:
        values = Totals((table.last_of([rows], route := table.route(keys)),))
        write = self._rows.bundle((table.number,)), route, values
        # A rank that set rows directly would map all its group's shards as it streams a table in.
        yield from self._rows.write(SET, [write], self._min_clock(), by_server=True)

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
