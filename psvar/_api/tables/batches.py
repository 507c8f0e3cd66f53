"""For the embeddings of an adapter: reads and pushes whose keys are arranged once for both."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from psvar._api.context import Context, exclusive
from psvar._api.tables.many_tables import subject
from psvar._api.tables.table import Table
from psvar._data.dtypes import Array
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import Route
from psvar._engine.table_worker import Push
from psvar._protocol.calls import Operation


class Keys(NamedTuple):
    """The distinct ones of some tables that are alike."""

    tables: Sequence[Table]
    bundle: Bundle
    route: Route

    def identity(self) -> Hashable:
        return self.bundle.numbers, tuple(self.route.sizes), self.route.keys.tobytes()

    def places_of(self, order: int) -> Array:
        """Where the route has the keys of that one of the tables."""
        runs = zip(self.route.parts, self.route.sizes, strict=True)
        starts = [(part.start + sum(sizes[:order]), sizes[order]) for part, sizes in runs]
        return np.concatenate([np.arange(start, start + size) for start, size in starts])


def likeness(table: Table) -> Hashable:
    return table._context, table._stored.likeness


def route(tables: Sequence[Table], ids: Array, sizes: list[int]) -> Keys:
    """`ids` are int64, and so many are of each table in turn."""
    rows, keys = tables[0]._context.session.rank.executor.rows, ids.view(np.uint64)
    bundle = rows.bundle(tuple([table._stored.number for table in tables]))
    if not bundle.like.is_open and len(keys):
        start = 0
        if keys.max() >= min(table._spec.shape[0] for table in tables):
            for table, size in zip(tables, sizes, strict=True):
                table._keys(ids[start : (start := start + size)])  # which may refuse them
    return Keys(tables, bundle, bundle.like.arrange(keys, bundle.like.servers, sizes))


class Read(NamedTuple):
    keys: Keys
    out: Array  # gets the distinct rows, or with `bounds` the sums or means of those bags
    bounds: Array | None = None
    is_mean: bool = False


@exclusive
def read(table: Table, reads: Sequence[Read], create: bool) -> None:
    """One pull, for any `table` of the job."""
    context, session = table._context, table._context.session

    def use(place: int, rows: Totals) -> Array:
        (_, bundle, route), out, bounds, is_mean = reads[place]
        if bounds is None:
            bundle.like.kernels.joined(rows, out)
        else:
            session.rank.store.core.pool_bags(
                *rows, out, route.first, route.places, bounds, is_mean
            )
        return out

    context.refuse_split_update()
    operation = session.tables.borrow([each.keys[1:] for each in reads], create, use)
    context.run(operation, "pull", subject(reads[0].keys.tables))


class Batch:
    """Minus the gradients of some keys. Those on a device come to the host only when they leave."""

    def __init__(self, keys: Keys, changes: Callable[[], Array]) -> None:
        self.keys, self.changes = keys, functools.cache(changes)


class Gradient(NamedTuple):
    table: Table
    rows: Batch | tuple[Array, Array]  # its share of a batch, or else keys and their gradients
    rate: float | None  # in place of the table's own
    factor: float = 1  # for a batch

    @property
    def has_rows(self) -> bool:
        return len(self.places() if isinstance(self.rows, Batch) else self.rows[0]) > 0

    def places(self) -> Array:
        assert isinstance(self.rows, Batch)
        return self.rows.keys.places_of(self.rows.keys.tables.index(self.table))


def pushing(context: Context, gradients: Sequence[Gradient]) -> Operation[None]:
    """All are checked before it returns. A batch that leaves whole is sent as it is."""
    tables, checks_values = context.session.tables, context.session.options.check_finite
    shares = Counter(each[1:] for each in gradients if isinstance(each.rows, Batch))
    by_rate: dict[float | None, tuple[dict[Batch, float], list[Push]]] = {}
    for each in gradients:
        table, rows, rate, factor = each
        whole, others = by_rate.setdefault(rate, ({}, []))
        needs_check = checks_values or not table._spec.optimizer
        if not isinstance(rows, Batch):
            others.append(table._change(rows[0], None, rows[1]))
        elif shares[each[1:]] == len(rows.keys.tables) and not needs_check:
            whole[rows] = factor
        else:
            keys, changes = rows.keys.route.keys[places := each.places()], rows.changes()[places]
            others.append(table._change(keys, None, changes * -factor))

    def operation() -> Operation[None]:
        for rate, (whole, others) in by_rate.items():
            writes = [*map(_write, whole, whole.values()), *tables.routed(others)]
            yield from tables.push_routed(writes, rate)

    return operation()


@exclusive
def push(table: Table, gradients: Sequence[Gradient]) -> None:
    """For any `table` of the job."""
    operation = pushing(table._context, gradients)
    table._context.run(operation, "push", subject(each.table for each in gradients))


def _write(batch: Batch, factor: float) -> tuple[Bundle, Route, Totals]:
    _, bundle, route = batch.keys
    changes = batch.changes().astype(bundle.like.update.sum_dtype, copy=False)
    if factor != 1:
        changes *= factor
    return bundle, route, Totals((changes,))
