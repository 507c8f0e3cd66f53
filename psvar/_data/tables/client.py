"""A worker's way to the rows of tables: at most one request to each server for each call."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.locking import each_under_lock
from psvar._data.messages import (
    ADD,
    CENSUS,
    DELETE,
    GET,
    PEEK,
    RESTORE,
    SET,
    STAGE,
    RowReply,
    RowRequest,
)
from psvar._data.network import Buffer
from psvar._data.store import Store
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.held import Held
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.server import RowServer
from psvar._data.tables.table import Route, StoredTable
from psvar._protocol.calls import Block, Operation
from psvar._protocol.chunks import WINDOW

_OnAnswer = Callable[[Buffer], None]

_NO_KEYS = np.empty(0, np.uint64)


class _Part(NamedTuple):
    """What one server is to do with one bundle."""

    action: int
    bundle: Bundle
    place: int
    sizes: Sequence[int]
    arrays: Sequence[Any]  # the keys come first
    is_direct: bool  # or else it goes in a message
    on_answer: _OnAnswer | None = None


class Fetch:
    """A bundle's pull under way. Each distinct key's row is gathered in `out`, then repeated."""

    def __init__(self, bundle: Bundle, route: Route) -> None:
        self.bundle, self.route, table = bundle, route, bundle.like
        self.missing = 0
        rows, self.positions = table.kernels.room_for_pull(route.first, route.places)
        self.out = np.empty((rows, table.width), table.dtype)
        self.nbytes = len(route.keys) * table.width * table.dtype.itemsize
        self._kernels = table.kernels

    def is_done(self) -> bool:
        return not self.missing

    def receive(self, part: slice, buffer: Buffer) -> None:
        rows = np.frombuffer(buffer, self.out.dtype).reshape(-1, self.out.shape[1])
        self._kernels.put_rows(self.out, self.positions[part], rows)
        self.missing -= 1

    def rows(self) -> Array:
        rows: Array = self._kernels.repeat_rows(self.out, self.route.first, self.route.places)
        return rows


class RowClient:
    def __init__(self, store: Store, server: RowServer) -> None:
        self.held = Held(server.bundle)
        self.bundle = server.bundle
        self._store = store
        self._server = server
        self._awaited: dict[int, deque[list[_OnAnswer]]] = {}
        self._requests = 0
        self._reads = 0
        self._is_running = False

    def is_idle(self) -> bool:
        return not (self._requests or self._is_running)

    def has_read(self) -> bool:
        return not self._reads

    def fetch(self, fetches: Iterable[Fetch], create: bool, min_clock: int) -> Operation[None]:
        parts, action = [], GET if create else GET | PEEK
        for fetch in fetches:
            bundle, route = fetch.bundle, fetch.route
            for place, part in enumerate(route.parts):
                if part.start == part.stop:
                    continue
                arrays, on_answer = [route.keys[part]], None
                if is_direct := place in bundle.like.shards:
                    arrays += fetch.out, fetch.positions[part]
                else:
                    fetch.missing += 1
                    on_answer = functools.partial(fetch.receive, part)
                sizes = route.sizes[place]
                parts.append(_Part(action, bundle, place, sizes, arrays, is_direct, on_answer))
        return self._run(parts, min_clock)

    def write(
        self, action: int, writes: Iterable[tuple[Bundle, Route, Totals]], min_clock: int
    ) -> Operation[None]:
        """The totals match the route's keys. Without `sources`, they are kept and not copied."""
        return self._run([p for each in writes for p in self._parts(action, *each)], min_clock)

    def ask_servers(
        self, questions: Sequence[tuple[StoredTable, int]], action: int, min_clock: int
    ) -> Operation[list[Array]]:
        """The answers to KEYS, CENSUS or DUMP, for these tables and servers."""
        answers: dict[int, Buffer] = {}
        parts = [
            _Part(
                action, self.bundle((table.number,)), place, (), [_NO_KEYS],
                place in table.shards if action == CENSUS else self._is_own(place),
                functools.partial(answers.__setitem__, order),
            )
            for order, (table, place) in enumerate(questions)
        ]  # fmt: skip
        yield from self._run(parts, min_clock)
        yield Block(lambda: len(answers) == len(parts))
        return [np.frombuffer(answers[order], np.uint64) for order in range(len(parts))]

    def replace_shard(
        self, table: StoredTable, place: int, words: Array, min_clock: int
    ) -> Operation[None]:
        part = _Part(RESTORE, self.bundle((table.number,)), place, (), [words], self._is_own(place))
        return self._run([part], min_clock)

    def send_held(self, weight: float, min_clock: int) -> Operation[None]:
        parts: list[_Part] = []
        for bundle, route, rows in self.held.merged():
            like = bundle.like
            if like.update.mean and not weight:
                continue
            if like.update.mean and weight != 1:
                rows *= weight
            shares = [(route.parts[place], route.sizes[place]) for place in like.in_group]
            if like.outbox and like.outbox.post(bundle.numbers, route.keys, rows, shares):
                route = route.without(like.in_group)
            parts += self._parts(STAGE, bundle, route, Totals((rows,)))
        for number, keys in self.held.deleted.items():
            bundle = self.bundle((number,))
            parts += self._parts(DELETE, bundle, bundle.like.route(np.concatenate(keys)))
        self.held.clear()
        return self._run(parts, min_clock)

    def _parts(
        self, action: int, bundle: Bundle, route: Route, rows: Totals | None = None
    ) -> list[_Part]:
        like, parts = bundle.like, []
        # Each server counts the updates for a schedule, so it must hear of all.
        to_all = action == ADD and bundle.has_schedule
        # The shards' clocks must keep pace, as a load on another layout compares their scores.
        to_all |= action == SET and like.spec.evict == "lru"
        # What awaits the step's end does so in its server's own memory. And a rank that set rows
        # directly would map all of its group's shards as it streams a table in.
        needs_server = action == SET or self._store.options.mode == "sync"
        for place, part in enumerate(route.parts):
            if to_all or part.start < part.stop:
                is_direct = self._is_own(place) if needs_server else place in like.shards
                arrays: list[Any] = [route.keys[part]]
                if rows:
                    own = rows.cut(part)
                    arrays.append(own if is_direct else like.kernels.joined(own))
                parts.append(_Part(action, bundle, place, route.sizes[place], arrays, is_direct))
        return parts

    def _is_own(self, place: int) -> bool:
        return self._store.membership.servers[place] == self._store.rank

    def _run(self, parts: list[_Part], min_clock: int) -> Operation[None]:
        direct = []
        by_place: dict[int, list[_Part]] = {}
        self._is_running = True
        # Each worker starts with another server, so that they seldom meet at a lock.
        turn = self._store.rank % (len(parts) or 1)
        for part in parts[turn:] + parts[:turn]:
            if part.is_direct:
                direct.append((part.bundle.at(part.place).lock, part))
            else:
                by_place.setdefault(part.place, []).append(part)
        for place, its in by_place.items():
            yield from self._send(self._store.membership.servers[place], its, min_clock)
        yield from each_under_lock(direct, self._act, 1 if self._requests else len(direct))
        self._is_running = False

    def _act(self, part: _Part) -> None:
        action, bundle, place, sizes, arrays, _, on_answer = part
        answer = self._server.act(self._store.rank, action, bundle, place, sizes, *arrays)
        if on_answer:
            on_answer(answer)

    def _send(self, server: int, parts: list[_Part], min_clock: int) -> Operation[None]:
        awaited = self._awaited.setdefault(server, deque())
        if len(awaited) >= WINDOW:
            yield Block(lambda: len(awaited) < WINDOW)
        awaited.append(on_answers := [part.on_answer for part in parts if part.on_answer])
        self._requests += 1
        self._reads += bool(on_answers)
        asked = tuple((part.action, part.bundle.numbers, part.sizes) for part in parts)
        request = RowRequest(asked, self._store.directory.version, min_clock)
        arrays = [array.reshape(-1) for part in parts for array in part.arrays]
        self._server.send(server, request, arrays, parts[0].action)

    def on_reply(self, server: int, _reply: RowReply, buffers: Sequence[Buffer]) -> None:
        on_answers = self._awaited[server].popleft()
        self._requests -= 1
        self._reads -= bool(on_answers)
        for on_answer, buffer in zip(on_answers, buffers, strict=True):
            on_answer(buffer)
