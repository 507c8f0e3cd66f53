"""Calls on several tables, with one request to each server."""

from collections.abc import Iterable, Iterator
from typing import Any

from psvar._api.context import Context
from psvar._api.tables.table import Table
from psvar._data.dtypes import Array
from psvar._errors import UsageError
from psvar._protocol import wording


def pull(context: Context, pairs: Iterable[Any], create: bool) -> list[Array]:
    asked = [(table, *table._keys(rows)) for table, rows in _checked(context, pairs, "rows")]
    context.refuse_split_update()
    operation = context.session.tables.pull_many(
        [(t._stored, keys) for t, keys, _ in asked], create
    )
    pulled = context.run(operation, "pull", subject(each[0] for each in asked))
    return [rows.reshape(shape) for rows, (_, _, shape) in zip(pulled, asked, strict=True)]


def push(context: Context, triples: Iterable[Any], grad: bool) -> None:
    """All are checked before the first is sent."""
    if not isinstance(grad, bool):
        raise UsageError("grad is True or False here. The gradients go in the triples.")
    given = list(_checked(context, triples, "rows", "values"))
    pushes = [
        table._change(rows, *((None, values) if grad else (values, None)))
        for table, rows, values in given
    ]
    operation = context.session.tables.push_many(pushes)
    context.run(operation, "push", subject(each[0] for each in given))


def _checked(context: Context, items: Iterable[Any], *fields: str) -> Iterator[Any]:
    form = f"(table, {', '.join(fields)})"
    if not isinstance(items, Iterable):
        raise UsageError(f"a {type(items).__name__} is no list of {form}.")
    for place, item in enumerate(items):
        is_whole = isinstance(item, tuple | list) and len(item) == 1 + len(fields)
        if not (is_whole and isinstance(item[0], Table)):
            raise UsageError(
                f"item {place} is not {form}, with a table from psvar.table. Pass a list of those."
            )
        if item[0]._context is not context:
            raise UsageError(f"{item[0].name!r} belongs to a job that has ended. Declare it again.")
        yield item


def subject(tables: Iterable[Table]) -> str:
    return wording.some([table.name for table in tables], 5)
