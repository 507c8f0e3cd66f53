"""What a worker holds until its step ends: its deletes, and in sync mode its pushes and puts."""

import itertools
from collections.abc import Callable, Iterator

from psvar._data.dtypes import Array
from psvar._data.tables import merging
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.merging import Write
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import Route, StoredTable

_SLACK_BYTES = 16 << 20
_BYTES_FOR_A_PUSH = 1 << 10  # of Python objects

_Routed = tuple[Route, Array]


class Held:
    """No table is in two of its bundles. One that a push overlaps is split into its tables."""

    def __init__(self, bundle_of: Callable[[tuple[int, ...]], Bundle]) -> None:
        self.deleted: dict[int, list[Array]] = {}  # by table
        self.rates: dict[int, float | None] = {}  # by table: that of its last push
        self._bundle_of = bundle_of
        self._pushes: dict[tuple[int, ...], list[_Routed]] = {}  # by bundle
        self._puts: dict[int, list[_Routed]] = {}  # by table
        self._numbers_of: dict[int, tuple[int, ...]] = {}  # each table's bundle
        self._unmerged_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._pushes or self._puts or self.deleted)

    def delete(self, number: int, keys: Array) -> None:
        self.deleted.setdefault(number, []).append(keys.copy())

    def push(self, bundle: Bundle, route: Route, totals: Totals, rate: float | None = None) -> None:
        like, numbers = bundle.like, bundle.numbers
        if rate is not None:
            self.rates |= dict.fromkeys(numbers, rate)
        is_first = numbers not in self._pushes
        if is_first and not self._numbers_of.keys().isdisjoint(numbers):
            for number in numbers:
                self._unbundle(number)
            if len(numbers) > 1:
                self._add_split(bundle, route, like.kernels.joined(totals))
                return
            is_first = False
        # Most steps have one push, which then is copied just once.
        room = (
            like.outbox.lend(route.shape(like), len(numbers)) if like.outbox and is_first else None
        )
        self._add(bundle, route, like.kernels.joined(totals, room))

    def put(self, table: StoredTable, route: Route, rows: Array) -> None:
        self._unbundle(table.number)
        if pushes := self._pushes.get((table.number,)):
            push = _listed(table, *_merged(self._bundle_of((table.number,)), pushes))
            left = merging.cancelled(table, push, _listed(table, route, rows))
            its_route, parts = merging.join(table, [left], table.servers)
            pushes[:] = [(its_route, table.last_of(parts, its_route))]
        (puts := self._puts.setdefault(table.number, [])).append((route, rows))
        if self._is_due(puts):
            puts[:] = _last_puts(table, puts)

    def writes_to(self, table: StoredTable) -> tuple[list[Write], list[Write]]:
        """Its puts, and its pushes."""
        puts = [_listed(table, *each) for each in self._puts.get(table.number, ())]
        pushes = self._pushes.get(numbers := self._numbers_of.get(table.number, ()), ())
        if len(numbers) <= 1:
            return puts, [_listed(table, *each) for each in pushes]
        return puts, [
            Write(keys, None, own)
            for route, rows in pushes
            for each, keys, own in self._bundle_of(numbers).split(route.sizes, route.keys, rows)
            if each is table
        ]

    def pushes(self) -> Iterator[tuple[Bundle, Route, Array]]:
        for numbers, pushes in self._pushes.items():
            yield (bundle := self._bundle_of(numbers)), *_merged(bundle, pushes)

    def puts(self) -> Iterator[tuple[Bundle, Route, Array]]:
        for number, puts in self._puts.items():
            bundle = self._bundle_of((number,))
            yield from ((bundle, *each) for each in _last_puts(bundle.like, puts))

    def clear(self) -> None:
        for each in (self.deleted, self.rates, self._pushes, self._puts, self._numbers_of):
            each.clear()
        self._unmerged_bytes = 0

    def _unbundle(self, number: int) -> None:
        if len(numbers := self._numbers_of.get(number, ())) > 1:
            for each in self._pushes.pop(numbers):
                self._add_split(self._bundle_of(numbers), *each)

    def _add_split(self, bundle: Bundle, route: Route, rows: Array) -> None:
        for table, keys, own in bundle.split(route.sizes, route.keys, rows):
            its_rows = table.kernels.joined(table.totals(its_route := table.route(keys), [own]))
            self._add(self._bundle_of((table.number,)), its_route, its_rows)

    def _add(self, bundle: Bundle, route: Route, rows: Array) -> None:
        (pushes := self._pushes.setdefault(bundle.numbers, [])).append((route, rows))
        for number in bundle.numbers:
            self._numbers_of[number] = bundle.numbers
        if self._is_due(pushes):
            pushes[:] = [_merged(bundle, pushes)]

    def _is_due(self, writes: list[_Routed]) -> bool:
        """Merging now and then bounds a long step's memory, and keeps the order of each sum."""
        self._unmerged_bytes += writes[-1][1].nbytes + _BYTES_FOR_A_PUSH
        if is_due := self._unmerged_bytes > writes[0][1].nbytes + _SLACK_BYTES:
            self._unmerged_bytes = 0
        return is_due


def _listed(table: StoredTable, route: Route, rows: Array) -> Write:
    return Write(table.keys_of(route), route.columns, rows)


def _merged(bundle: Bundle, pushes: list[_Routed]) -> _Routed:
    if len(pushes) == 1:
        return pushes[0]
    like, (routes, parts) = bundle.like, zip(*pushes, strict=True)
    spans = {route.span for route in routes}
    if len(spans) == 1 and None not in spans and merging.are_alike([r.columns for r in routes]):
        return routes[0], like.sum_arrays(parts)
    sizes = [each for route in routes for each in route.sizes]
    route, totals = bundle.merge(sizes, [_listed(like, *each) for each in pushes], like.servers)
    return route, like.kernels.joined(totals)


def _last_puts(table: StoredTable, puts: list[_Routed]) -> Iterator[_Routed]:
    """Neighbours that name the same columns become one."""
    for _, alike in itertools.groupby(puts, lambda put: put[0].columns):
        if len(run := list(alike)) > 1:
            route, parts = merging.join(table, [_listed(table, *put) for put in run], table.servers)
            run = [(route, table.last_of(parts, route))]
        yield run[0]
