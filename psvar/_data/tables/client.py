"""A worker's way to the rows of tables: at most one request to each server for each call."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.locking import each_under_lock
from psvar._data.messages import (
    ADD,
    CENSUS,
    DELETE,
    GET,
    LOCATE,
    PEEK,
    SET,
    STAGE,
    RowReply,
    RowRequest,
)
from psvar._data.network import Buffer
from psvar._data.store import Store
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.held import Held
from psvar._data.tables.last_reads import LastReads
from psvar._data.tables.layout import Keys
from psvar._data.tables.loans import Loan
from psvar._data.tables.parts import Part, decoded, encoded
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.server import RowServer
from psvar._data.tables.table import Route, StoredTable
from psvar._protocol.calls import Block, Operation
from psvar._protocol.chunks import WINDOW

_NO_KEYS = np.empty(0, np.uint64)


class _Order(NamedTuple):
    """A part, and the way to its server."""

    part: Part
    bundle: Bundle
    place: int
    is_direct: bool  # or else it goes in a message
    on_answer: Callable[[Array], None] | None = None
    into: tuple[Array, Array] | None = None  # a direct read needs no answer: an array, and places


class Fetch:
    """A bundle's pull under way. Each distinct key's row is gathered in `out`, then repeated."""

    def __init__(
        self, bundle: Bundle, route: Route, picks: tuple[Array, int] | None = None
    ) -> None:
        """`picks` are the places and the width of what is wanted of a span."""
        self._picks = picks
        self.bundle, self.route, table = bundle, route, bundle.like
        self.missing = 0
        count, width = route.shape(table)
        self.nbytes = count * width * table.dtype.itemsize
        if not route.span:
            count, self.positions = table.kernels.room_for_pull(route.first, route.places)
        self.out = np.empty((count, width), table.dtype)
        self._kernels = table.kernels

    def is_done(self) -> bool:
        return not self.missing

    def receive(self, place: int, rows: Array) -> None:
        if span := self.route.span:
            self.bundle.like.shares(span)[place].put(self.out, rows, self._kernels)
        else:
            self._kernels.put_rows(self.out, self.positions[self.route.parts[place]], rows)
        self.missing -= 1

    def rows(self) -> Array:
        if self._picks:
            return self.out.reshape(-1, self._picks[1]).take(self._picks[0], axis=0)
        if self.route.span:
            return self.out
        rows: Array = self._kernels.repeat_rows(self.out, self.route.first, self.route.places)
        return rows


class RowClient:
    def __init__(self, store: Store, server: RowServer) -> None:
        self.held = Held(server.bundle)
        self.bundle = server.bundle
        self._store = store
        self._server = server
        self._awaited: dict[int, deque[list[_Order]]] = {}  # those of each request with an answer
        self._last_reads = LastReads(store.membership.size)
        self._requests = 0
        self._reads = 0
        self._is_running = False

    def is_idle(self) -> bool:
        return not (self._requests or self._is_running)

    def has_read(self) -> bool:
        return not self._reads

    def fetch(
        self, fetches: Iterable[Fetch | Loan], create: bool, min_clock: int
    ) -> Operation[None]:
        orders, action = [], GET if create else GET | PEEK
        for fetch in fetches:
            bundle, route = fetch.bundle, fetch.route
            for place, own in enumerate(route.parts):
                if own.start == own.stop:
                    continue
                part, is_direct = bundle.part(action, route, place), place in bundle.like.shards
                if isinstance(fetch, Loan) and is_direct and fetch.in_place:
                    part = part._replace(action=action | LOCATE)
                if (
                    isinstance(fetch, Fetch)
                    and is_direct
                    and route.columns is None
                    and not route.span
                ):
                    into = fetch.out, fetch.positions[own]
                    orders.append(_Order(part, bundle, place, True, None, into))
                else:
                    fetch.missing += 1
                    receive = functools.partial(fetch.receive, place)
                    orders.append(_Order(part, bundle, place, is_direct, receive))
        return self._run(orders, min_clock)

    def write(
        self,
        action: int,
        writes: Iterable[tuple[Bundle, Route, Totals]],
        min_clock: int,
        rate: float | None = None,
        by_server: bool = False,
    ) -> Operation[None]:
        """The totals match the route. Without `sources`, they are kept and not copied."""
        orders = [o for each in writes for o in self._orders(action, *each, rate, by_server)]
        return self._run(orders, min_clock)

    def ask_servers(
        self,
        questions: Sequence[tuple[StoredTable, int]],
        action: int,
        min_clock: int,
        keys: Keys = _NO_KEYS,
    ) -> Operation[list[Array]]:
        """The answers of these tables' servers. A range of slots limits a GET or KEYS."""
        answers: dict[int, Array] = {}
        is_small = action == CENSUS or isinstance(keys, range)  # to map a shard for
        orders = [
            _Order(
                Part(action, (table.number,), (), keys), self.bundle((table.number,)), place,
                place in table.shards if is_small else self._is_own(place),
                functools.partial(answers.__setitem__, number),
            )
            for number, (table, place) in enumerate(questions)
        ]  # fmt: skip
        yield from self._run(orders, min_clock)
        yield Block(lambda: len(answers) == len(orders))
        return [answers[number] for number in range(len(orders))]

    def tell_server(self, place: int, part: Part, min_clock: int) -> Operation[None]:
        """It keeps the part's arrays until `is_idle`."""
        bundle = self.bundle(part.numbers)
        is_direct = place in bundle.like.shards if part.totals else self._is_own(place)
        return self._run([_Order(part, bundle, place, is_direct)], min_clock)

    def send_held(self, weight: float, min_clock: int) -> Operation[None]:
        orders: list[_Order] = []
        stages = STAGE if self._store.options.mode == "sync" else 0
        for bundle, route, rows in self.held.puts():
            orders += self._orders(STAGE | SET, bundle, route, Totals((rows,)))
        for bundle, route, rows in self.held.pushes():
            like, rate = bundle.like, self.held.rates.get(bundle.like.number)
            if like.update.mean and not weight:
                continue
            if like.update.mean and weight != 1:
                rows *= weight
            shares = [
                (bundle.part(STAGE | ADD, route, place, None, rate), route.parts[place])
                for place in like.in_group
            ]
            posted = like.in_group if like.outbox and like.outbox.post(rows, shares) else ()
            if len(posted) < like.servers:
                its = self._orders(STAGE | ADD, bundle, route, Totals((rows,)), rate)
                orders += [order for order in its if order.place not in posted]
        for number, keys in self.held.deleted.items():
            bundle = self.bundle((number,))
            orders += self._orders(stages | DELETE, bundle, bundle.like.route(np.concatenate(keys)))
        self.held.clear()
        return self._run(orders, min_clock)

    def _orders(
        self,
        action: int,
        bundle: Bundle,
        route: Route,
        totals: Totals | None = None,
        rate: float | None = None,
        by_server: bool = False,
    ) -> list[_Order]:
        like, orders = bundle.like, []
        # Each server counts the updates for a schedule, so it must know of a step with only puts.
        to_all = action in (ADD, STAGE | SET) and bundle.has_schedule
        # The shards' clocks must keep pace, as a load on another layout compares their scores.
        to_all |= bool(action & SET) and like.spec.evict == "lru"
        by_server |= bool(action & STAGE)  # what awaits the step's end does so in its own memory
        for place, own in enumerate(route.parts):
            if to_all or own.start < own.stop:
                is_direct = self._is_own(place) if by_server else place in like.shards
                part = bundle.part(action, route, place, totals and totals.cut(own), rate)
                orders.append(_Order(part, bundle, place, is_direct))
        return orders

    def _is_own(self, place: int) -> bool:
        return self._store.membership.servers[place] == self._store.rank

    def _run(self, orders: list[_Order], min_clock: int) -> Operation[None]:
        direct = []
        by_place: dict[int, list[_Order]] = {}
        self._is_running = True
        # Each worker starts with another server, so that they seldom meet at a lock.
        turn, servers = self._store.rank + 1, self._store.membership.servers
        for order in sorted(orders, key=lambda order: (order.place - turn) % len(servers)):
            if order.is_direct:
                direct.append((order.bundle.at(order.place).lock, order))
            else:
                by_place.setdefault(order.place, []).append(order)
        for place, its in by_place.items():
            yield from self._send(servers[place], its, min_clock)
        yield from each_under_lock(direct, self._act, 1 if self._requests else len(direct))
        self._is_running = False

    def _act(self, order: _Order) -> None:
        part, bundle, place, _, on_answer, into = order
        answer = self._server.act(self._store.rank, bundle, place, part, into)
        if on_answer and answer is not None:
            on_answer(answer)

    def _send(self, server: int, orders: list[_Order], min_clock: int) -> Operation[None]:
        awaited = self._awaited.setdefault(server, deque())
        if len(awaited) >= WINDOW:
            yield Block(lambda: len(awaited) < WINDOW)
        awaited.append(reads := [order for order in orders if order.on_answer])
        self._requests += 1
        self._reads += bool(reads)
        headers, arrays, is_far = [], [], self._server.is_on_other_host(server)
        for part, bundle, *_ in orders:
            header, own = part.pack(like := bundle.like)
            headers.append(header)
            arrays += own
            if part.totals:
                arrays.append(encoded(like.kernels.joined(part.totals), like, is_far))
        request = RowRequest(tuple(headers), self._store.directory.version, min_clock)
        self._server.send(server, request, arrays, orders[0].part.action)

    def on_reply(self, server: int, _reply: RowReply, buffers: Sequence[Buffer]) -> None:
        reads = self._awaited[server].popleft()
        self._requests -= 1
        self._reads -= bool(reads)
        for (part, bundle, _, _, on_answer, _), buffer in zip(reads, buffers, strict=True):
            assert on_answer
            if not part.action & GET:
                on_answer(np.frombuffer(buffer, np.uint64))
            elif self._server.is_on_other_host(server):
                on_answer(self._last_reads.decode(server, part, buffer, bundle.like))
            else:
                on_answer(decoded(buffer, part, bundle.like))

    def release(self) -> None:
        self.held.clear()  # which may lie in an outbox
        self._last_reads.clear()
