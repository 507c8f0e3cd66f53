"""All that a shard holds, as one array of words. So one message reads it, or replaces it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from psvar._data.dtypes import Array, DType
from psvar._data.tables.layout import TableLayout
from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.shards import Shard

_INT, _KEY = np.dtype(np.int64), np.dtype(np.uint64)


class ShardState(NamedTuple):
    updates: int
    candidates: Array  # a row for each: its key, pushes and score
    keys: Array
    columns: list[Array]


def columns_of(table: TableLayout) -> list[tuple[int, DType]]:
    """The table's own, and then its rows' scores."""
    return table.columns + [(1, _INT)] * bool(table.spec.evict)


def empty(table: TableLayout, updates: int, candidates: int, rows: int) -> tuple[Array, ShardState]:
    """The words, and views of them to fill."""
    forms = _forms(table, candidates, rows)
    words = np.zeros(3 + sum(size for size, _, _ in forms), _KEY)
    words[:3] = updates, candidates, rows
    return words, unpack(table, words)


def unpack(table: TableLayout, words: Array) -> ShardState:
    (updates, candidates, rows), start, arrays = words[:3].tolist(), 3, []
    for size, shape, dtype in _forms(table, candidates, rows):
        flat = words[start : (start := start + size)].view(np.uint8)
        arrays.append(flat[: shape[0] * shape[1] * dtype.itemsize].view(dtype).reshape(shape))
    return ShardState(updates, arrays[0], arrays[1][:, 0], arrays[2:])


def dump(table: TableLayout, shard: Shard) -> Array:
    candidates = shard.candidates if isinstance(shard, OpenShard) else None
    words, state = empty(table, shard.updates, candidates.size if candidates else 0, shard.size)
    state.keys[...] = shard.keys()  # which also brings the arrays up to date
    for room, array in zip(state.columns, shard.arrays, strict=True):
        room[...] = array[: shard.size]
    if candidates:
        columns = (array[: candidates.size] for array in candidates.arrays)
        state.candidates[...] = np.column_stack([candidates.keys.view(_INT), *columns])
    return words


def restore(table: TableLayout, shard: Shard, words: Array) -> None:
    state = unpack(table, words)
    shard.clear(state.updates, keeps_state=True)
    if isinstance(shard, OpenShard):
        shard.restore_clock(state.updates)
        keys, counts, scores = state.candidates.T.copy()
        shard.restore_candidates(keys.view(_KEY), counts, scores)
    shard.restore(state.keys, dict(enumerate(state.columns)))


def _forms(
    table: TableLayout, candidates: int, rows: int
) -> Iterator[tuple[int, tuple[int, int], DType]]:
    """Each array's words, shape and dtype."""
    arrays = [
        (candidates, 3, _INT),
        (rows, 1, _KEY),
        *((rows, *each) for each in columns_of(table)),
    ]
    for count, width, dtype in arrays:
        yield -(-count * width * dtype.itemsize // 8), (count, width), dtype
