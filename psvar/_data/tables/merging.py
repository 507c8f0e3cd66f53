"""Makes one write of several to a table, whichever rows and columns each has named.

Every way gives the bits that whole rows would, as `identity` changes no element.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.tables.layout import Columns, cells_of
from psvar._data.tables.table import Route, StoredTable

_COST_OF_AN_ELEMENT = 8  # of routing it by itself, against carrying it in a whole row


class Write(NamedTuple):
    keys: Array
    columns: Columns
    rows: Array


def are_alike(columns: Sequence[Columns]) -> bool:
    """Whether all name the same columns of each of their rows."""
    return not any(isinstance(each, np.ndarray) for each in columns) and len(set(columns)) == 1


def join(table: StoredTable, writes: Sequence[Write], servers: int) -> tuple[Route, list[Array]]:
    """One route for all, and the rows that it leads from."""
    keys, columns, rows = zip(*writes, strict=True)
    if are_alike(columns):
        route = table.arrange(np.concatenate(keys), servers, ())
        return route._replace(columns=columns[0]), list(rows)
    named = [elements(table, write) for write in writes]
    their_keys, their_columns = map(np.concatenate, zip(*named, strict=True))
    route = table.arrange_elements(their_keys, their_columns, servers)
    return route, [each.reshape(-1, table.inner) for each in rows]


def widened_if_cheaper(table: StoredTable, pushes: Sequence[Write]) -> Sequence[Write]:
    in_rows = sum(len(push.keys) for push in pushes) * table.width
    is_cheaper = in_rows <= _COST_OF_AN_ELEMENT * sum(push.rows.size for push in pushes)
    if not is_cheaper or are_alike([push.columns for push in pushes]):
        return pushes
    return [push if push.columns is None else _widened(table, push) for push in pushes]


def elements(table: StoredTable, write: Write) -> tuple[Array, Array]:
    """The key and the column of each."""
    if isinstance(write.columns, np.ndarray):
        places, columns = np.divmod(write.columns, table.column_count)
        return write.keys.take(places), columns
    columns = np.array(range(table.column_count) if write.columns is None else write.columns)
    return write.keys.repeat(len(columns)), np.tile(columns, len(write.keys))


def without_rows(table: StoredTable, write: Write, keys: Array) -> Write:
    is_kept = np.isin(write.keys, keys, invert=True)
    if not isinstance(write.columns, np.ndarray):
        return Write(write.keys[is_kept], write.columns, write.rows[is_kept])
    places = write.columns // table.column_count
    positions = write.columns - np.cumsum(~is_kept).take(places) * table.column_count
    return Write(write.keys[is_kept], positions[is_kept[places]], write.rows[is_kept[places]])


def cancelled(table: StoredTable, push: Write, put: Write) -> Write:
    """What is left of a push after a put. A whole row goes, or an optimizer would run on it."""
    if put.columns is None:
        return without_rows(table, push, put.keys)
    (our_keys, our_columns), (keys, columns) = elements(table, push), elements(table, put)
    places = np.unique(np.concatenate([our_keys, keys]), return_inverse=True)[1]
    codes = places * table.column_count + np.concatenate([our_columns, columns])
    is_put = np.isin(codes[: len(our_keys)], codes[len(our_keys) :])
    push.rows.reshape(-1, table.inner)[is_put] = table.identity
    return push


def _widened(table: StoredTable, push: Write) -> Write:
    rows = np.full((len(push.keys), table.width), table.identity, push.rows.dtype)
    table.grid(rows)[cells_of(np.arange(len(rows)), push.columns, table)] = table.grid(push.rows)
    return Write(push.keys, None, rows)
