"""What a worker holds until its step ends: its deletes, and in sync mode its pushes."""

from collections.abc import Callable, Iterator

from psvar._data.dtypes import Array
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import Route

_SLACK_BYTES = 16 << 20
_BYTES_FOR_A_PUSH = 1 << 10  # of Python objects


class Held:
    """No table is in two of its bundles. One that a push overlaps is split into its tables."""

    def __init__(self, bundle_of: Callable[[tuple[int, ...]], Bundle]) -> None:
        self.deleted: dict[int, list[Array]] = {}  # by table
        self._bundle_of = bundle_of
        self._pushes: dict[tuple[int, ...], list[tuple[Route, Array]]] = {}  # by bundle
        self._numbers_of: dict[int, tuple[int, ...]] = {}  # each table's bundle
        self._unmerged_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._pushes or self.deleted)

    def delete(self, number: int, keys: Array) -> None:
        self.deleted.setdefault(number, []).append(keys.copy())

    def push(self, bundle: Bundle, route: Route, totals: Totals) -> None:
        like, numbers = bundle.like, bundle.numbers
        if numbers not in self._pushes and not self._numbers_of.keys().isdisjoint(numbers):
            for others in {self._numbers_of.get(number, ()) for number in numbers}:
                if len(others) > 1:
                    for each in self._pushes.pop(others):
                        self._add_split(self._bundle_of(others), *each)
            self._add_split(bundle, route, like.kernels.joined(totals))
            return
        # Most steps have one push, which then is copied just once.
        is_first = numbers not in self._pushes
        room = like.outbox.lend(len(route.keys), len(numbers)) if like.outbox and is_first else None
        self._add(bundle, route, like.kernels.joined(totals, room))

    def pushes_to(self, number: int) -> list[tuple[Array, Array]]:
        """The keys and rows of one table."""
        numbers = self._numbers_of.get(number, ())
        return [
            (keys, own)
            for route, rows in self._pushes.get(numbers, ())
            for table, keys, own in self._bundle_of(numbers).split(route.sizes, route.keys, rows)
            if table.number == number
        ]

    def merged(self) -> Iterator[tuple[Bundle, Route, Array]]:
        for numbers, pushes in self._pushes.items():
            yield (bundle := self._bundle_of(numbers)), *_merged(bundle, pushes)

    def clear(self) -> None:
        for each in (self.deleted, self._pushes, self._numbers_of):
            each.clear()
        self._unmerged_bytes = 0

    def _add_split(self, bundle: Bundle, route: Route, rows: Array) -> None:
        for table, keys, own in bundle.split(route.sizes, route.keys, rows):
            its_route, totals = table.merge([(keys, own)])
            self._add(self._bundle_of((table.number,)), its_route, table.kernels.joined(totals))

    def _add(self, bundle: Bundle, route: Route, rows: Array) -> None:
        (pushes := self._pushes.setdefault(bundle.numbers, [])).append((route, rows))
        for number in bundle.numbers:
            self._numbers_of[number] = bundle.numbers
        # Merging now and then bounds a long step's memory, and keeps the order of each sum.
        self._unmerged_bytes += rows.nbytes + _BYTES_FOR_A_PUSH
        if self._unmerged_bytes > pushes[0][1].nbytes + _SLACK_BYTES:
            pushes[:] = [_merged(bundle, pushes)]
            self._unmerged_bytes = 0


def _merged(bundle: Bundle, pushes: list[tuple[Route, Array]]) -> tuple[Route, Array]:
    if len(pushes) == 1:
        return pushes[0]
    routes, parts = zip(*pushes, strict=True)
    sizes = [each for route in routes for each in route.sizes]
    route = bundle.route_of_runs(sizes, [route.keys for route in routes], bundle.like.servers)
    totals = bundle.like.sum_rows(parts, route.first, route.places)
    return route, bundle.like.kernels.joined(totals)
