"""A saved table's rows, each as bytes: all at once, by key, or in blocks.

A piece of a fixed table has its rows in the order of their keys, unless it has patches.
"""

import contextlib
import functools
import heapq
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from psvar._checkpoint.manifest import (
    KEYS,
    TABLE,
    VALUES,
    DamagedError,
    Entry,
    Piece,
    Stretch,
    itemsize,
)
from psvar._checkpoint.reader import Reader
from psvar._checkpoint.source import ShardReader
from psvar._data.dtypes import Array
from psvar._data.tables.row_kernels import put_rows

_SORT_BYTES = 8 << 20  # of rows and keys. Merging takes about ten times as much.
_NEAR_BYTES = 64 << 10  # rows within so much are read together
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

Rows = tuple[Array, Array]  # keys as int64, and their rows
Run = Callable[[int], Iterator[Rows]]  # in the order of their keys, in blocks of so many


def all_keys(reader: Reader, entry: Entry) -> Array:
    """In the order of the files."""
    keys, start = np.empty(entry.shape[0], np.int64), 0
    for block in reader.blocks(entry, KEYS):
        keys[start : (start := start + len(block))] = block.view(np.int64)[:, 0]
    return keys


def read_all(reader: Reader, entry: Entry) -> Array:
    """In the order of the keys."""
    places = keys = all_keys(reader, entry)
    if entry.kind != TABLE:
        places[_argsort(keys)] = np.arange(len(keys))
    elif len(keys) and not 0 <= keys.min() <= keys.max() < len(keys):
        raise _bad_row(reader, entry)
    out, start = np.zeros((len(keys), _row_bytes(entry)), np.uint8), 0
    for block in reader.blocks(entry):
        put_rows(out, places[start : start + len(block)], block)
        start += len(block)
    return out


def _argsort(keys: Array) -> Array:
    """Faster than numpy's: it sorts numbers made of a key's high bits and its position."""
    bits = len(keys).bit_length()
    packed = (keys - keys.min(initial=2**63 - 1)).view(np.uint64)
    packed >>= np.uint64(max(int(packed.max(initial=0)).bit_length() + bits - 64, 0))
    packed <<= np.uint64(bits)
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    is_tied = np.zeros(len(keys), bool)
    is_tied[1:] = (packed[1:] ^ packed[:-1]) < np.uint64(1 << bits)
    is_tied[:-1] |= is_tied[1:]
    packed &= np.uint64((1 << bits) - 1)
    order: Array = packed.view(np.int64)
    tied = order[is_tied]
    order[is_tied] = tied[keys.take(tied).argsort()]
    return order


def look_up(reader: Reader, entry: Entry, keys: Array) -> tuple[Array, Array]:
    """For sorted, distinct uint64 keys: their rows, and which of them the table lacks."""
    reader.check_once(entry)
    out = np.empty((len(keys), _row_bytes(entry)), np.uint8)
    is_missing = np.ones(len(keys), bool)
    # A filter by hash spares nearly all of the table's keys the search.
    shift = np.uint64(64 - min(len(keys).bit_length() + 6, 25))
    may_be_wanted = np.zeros(1 << 64 - int(shift), bool)
    may_be_wanted[keys * _MULTIPLIER >> shift] = True
    for shard, layer, counts in (
        each for p in entry.pieces for each in reader.source.layers(entry, p)
    ):
        start = 0
        for block in shard.blocks(layer.arrays[KEYS], entry.label):
            stored = block.view(np.uint64)
            slots = np.flatnonzero(may_be_wanted[(stored * _MULTIPLIER >> shift).view(np.int64)])
            slots = slots if counts is None else slots[counts[start + slots]]
            places = keys.searchsorted(stored[slots]).clip(max=len(keys) - 1)
            is_wanted = keys[places] == stored[slots]
            _read_rows(
                shard, layer.arrays[VALUES], start + slots[is_wanted], out, places[is_wanted]
            )
            is_missing[places[is_wanted]] = False
            start += len(stored)
    if entry.kind == TABLE and is_missing.any():
        raise _bad_row(reader, entry)
    return out, is_missing


def _read_rows(
    shard: ShardReader, values: Stretch, slots: Array, out: Array, places: Array
) -> None:
    row_bytes = out.shape[1]
    starts = np.unique(slots * row_bytes // _NEAR_BYTES, return_index=True)[1].tolist()
    for start, end in itertools.pairwise([*starts, len(slots)]):
        first, last = int(slots[start]), int(slots[end - 1])
        span = np.empty((last + 1 - first, row_bytes), np.uint8)
        shard.read_into(values.offset + first * row_bytes, span)
        out[places[start:end]] = span[slots[start:end] - first]


def in_order(reader: Reader, entry: Entry, role: str, scratch: Path) -> Iterator[Rows]:
    """The keys with that column, in sorted blocks. Unsorted pieces take their room in `scratch`."""
    most = _SORT_BYTES // (16 + (8 if role == KEYS else _row_bytes(entry))) or 1

    def blocks(piece: Piece, count: int) -> Iterator[Rows]:
        keys, rows = (reader.rows(entry, piece, each, count) for each in (KEYS, role))
        return zip((block.view(np.int64)[:, 0] for block in keys), rows, strict=True)

    with contextlib.ExitStack() as stack:
        runs: list[Run] = [functools.partial(blocks, piece) for piece in entry.pieces]
        if entry.kind != TABLE or any(piece.patches for piece in entry.pieces):
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            runs = [_spill(file, *block) for run in runs for block in run(most)]
        done = 0
        for keys, rows in _merged(runs, most):
            start, done = done, done + len(keys)
            if entry.kind == TABLE and not np.array_equal(keys, np.arange(start, done)):
                raise _bad_row(reader, entry)
            yield keys, rows


def _spill(file: IO[bytes], keys: Array, rows: Array) -> Run:
    order, size, row_bytes, origin = _argsort(keys), len(keys), rows.shape[1], file.tell()
    file.writelines(each.take(order, axis=0).data for each in (keys, rows))

    def run(step: int) -> Iterator[Rows]:
        for start in range(0, size, step):
            count = min(step, size - start)
            file.seek(origin + 8 * start)
            keys = np.frombuffer(file.read(8 * count), np.int64)
            file.seek(origin + 8 * size + row_bytes * start)
            yield keys, np.frombuffer(file.read(row_bytes * count), np.uint8).reshape(count, -1)

    return run


def _merged(runs: list[Run], most: int) -> Iterator[Rows]:
    """It always reads on in the run that is furthest behind. All rows before that one are final."""
    step = most // max(len(runs), 1) or 1
    streams = [run(step) for run in runs]
    reached = [(-(2**63) - 1, number) for number in range(len(runs))]
    pool: list[Rows] = []
    pooled = 0
    while reached:
        _, number = heapq.heappop(reached)
        if block := next(streams[number], None):
            heapq.heappush(reached, (int(block[0][-1]), number))
            pool.append((block[0].copy(), block[1].copy()))
            pooled += len(block[0])
        if pooled >= 2 * step * len(runs) or (pooled and not reached):
            keys, rows = map(np.concatenate, zip(*pool, strict=True))
            pool.clear()
            order = _argsort(keys)
            count = int((keys <= reached[0][0]).sum()) if reached else pooled
            pool.append((keys.take(order[count:]), rows.take(order[count:], axis=0)))
            pooled -= count
            yield keys.take(order[:count]), rows.take(order[:count], axis=0)


def _row_bytes(entry: Entry) -> int:
    return entry.width * itemsize(entry.dtype)


def _bad_row(reader: Reader, entry: Entry) -> DamagedError:
    return DamagedError(f"{reader.source.folder} has been altered: {entry.label} has a bad row.")
