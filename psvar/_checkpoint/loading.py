"""Every rank's part in a load. Each file has one reader, which hands its pieces to their owners.

All files are checked before the first value changes.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from psvar._checkpoint.io_group import IoGroup
from psvar._checkpoint.local_shards import LocalShard, TableShard, VariableShard
from psvar._checkpoint.manifest import (
    ARRAY,
    CANDIDATE_COLUMNS,
    KEYS,
    OPEN_TABLE,
    SCORES,
    TABLE,
    VALUES,
    Entry,
    Manifest,
    Piece,
    itemsize,
)
from psvar._checkpoint.source import ShardReader, Source, read_manifest
from psvar._checkpoint.tensors import BLOCK_BYTES
from psvar._data.dtypes import Array, dtype_named
from psvar._data.network import Buffer
from psvar._errors import CheckpointError
from psvar._protocol import wording

Misfits = Callable[[Manifest], Iterable[str]]


class Load:
    def __init__(
        self, io: IoGroup, servers: Sequence[int], shards: Mapping[str, LocalShard]
    ) -> None:
        self.has_changed_values = False
        self._io = io
        self._servers = servers
        self._shards = shards

    def run(self, path: Path, strict: bool, more_misfits: Misfits) -> Manifest:
        io = self._io
        io.task, io.serve = f"load the checkpoint at {path}", self.put
        source = Source(path, io.decide(lambda: self._fitting_manifest(path, strict, more_misfits)))
        own = self._share_out(source)
        io.stage(lambda: source.verify(own, io.serve_waiting))
        self.has_changed_values = True
        for entry in source.manifest.entries:
            if shard := self._shards.get(entry.name):
                shard.prepare_for(entry)
        io.stage()
        try:
            io.stage(lambda: self._restore(source, own))
        except CheckpointError as error:
            text = f"{error} It was whole a moment ago, and is now partly loaded: load again."
            raise CheckpointError(text) from None
        return source.manifest

    def _fitting_manifest(self, path: Path, strict: bool, more_misfits: Misfits) -> Manifest:
        manifest = read_manifest(path)
        for misfit in (*more_misfits(manifest), *_misfits(manifest, self._shards, strict)):
            raise CheckpointError(f"the checkpoint at {path} does not fit this job: {misfit}")
        return manifest

    def _share_out(self, source: Source) -> list[int]:
        """On the layout that saved them, each server reads its own. The leader has the rest."""
        io, servers, files = self._io, self._servers, source.manifest.files
        own = [n for n, file in enumerate(files) if servers[file.number % len(servers)] == io.rank]
        own = own if all(map(source.has, own)) else []
        unseen = io.stage(lambda: own, lambda seen: {*range(len(files))}.difference(*seen.values()))
        return sorted({*own, *unseen}) if io.leads else own

    def _restore(self, source: Source, numbers: Sequence[int]) -> None:
        for entry, piece, are_candidates in (each for n in numbers for each in source.pieces[n]):
            if not (shard := self._shards.get(entry.name)):
                continue
            roles = list(CANDIDATE_COLUMNS) if are_candidates else _roles(shard, entry)
            for reader, layer, counts in source.layers(entry, piece, self._io.serve_waiting):
                if isinstance(shard, TableShard):
                    self._restore_rows(reader, shard, entry, layer, counts, roles)
                elif isinstance(shard, VariableShard):
                    for role in roles:
                        self._restore_elements(reader, shard, piece, role)

    def _restore_elements(
        self, reader: ShardReader, shard: VariableShard, piece: Piece, role: str
    ) -> None:
        size = itemsize(shard.entry.columns()[role][0])
        step = self._io.chunk_bytes // size
        for owner, held in shard.ranges.items():
            end = min(held.stop, piece.start + piece.size)
            for start in range(max(held.start, piece.start), end, step):
                stop = min(start + step, end)
                offset = piece.arrays[role].offset + (start - piece.start) * size
                if owner == self._io.rank:
                    reader.read_into(offset, shard.part(role, start, stop))
                else:
                    reader.read_into(offset, data := np.empty((stop - start) * size, np.uint8))
                    self._io.ask(owner, (shard.entry.name, [role], start, stop), [data])

    def _restore_rows(
        self,
        reader: ShardReader,
        shard: TableShard,
        entry: Entry,
        piece: Piece,
        counts: Array | None,
        roles: list[str],
    ) -> None:
        columns, table = CANDIDATE_COLUMNS | entry.columns(), shard.table
        row_bytes = [itemsize(columns[role][0]) * columns[role][1] for role in roles]
        # Small enough to stay in the cache while it is sorted out.
        step = math.ceil(min(self._io.chunk_bytes, BLOCK_BYTES * table.servers) / sum(row_bytes))
        for start in range(0, piece.size, step):
            arrays = [np.empty((min(step, piece.size - start), n), np.uint8) for n in row_bytes]
            for role, array in zip(roles, arrays, strict=True):
                reader.read_into(piece.arrays[role].offset + start * array.shape[1], array)
            keys = arrays[roles.index(KEYS)].view(np.uint64).reshape(-1)
            reader.check_keys(entry, keys)
            places = table.servers_of(keys).view(np.int64)
            if counts is not None:
                places = np.where(counts[start : start + step], places, table.servers)
            for place in np.flatnonzero(np.bincount(places)[: table.servers]).tolist():
                rows = np.flatnonzero(places == place)
                theirs = [a if len(rows) == len(a) else a.take(rows, axis=0) for a in arrays]
                self._io.ask(self._servers[place], (entry.name, roles, 0, len(rows)), theirs)

    def put(self, _reader: int, request: Any, buffers: Sequence[Buffer]) -> None:
        name, roles, start, stop = request
        shard = self._shards[name]
        columns = CANDIDATE_COLUMNS | shard.entry.columns()
        arrays = {
            role: np.frombuffer(buffer, dtype_named(columns[role][0])).reshape(stop - start, -1)
            for role, buffer in zip(roles, buffers, strict=True)
        }
        if isinstance(shard, TableShard):
            shard.put(arrays)
        elif isinstance(shard, VariableShard):
            shard.part(roles[0], start, stop)[...] = arrays[roles[0]].reshape(-1)


def _roles(shard: LocalShard, saved: Entry) -> list[str]:
    fits = {VALUES: True, KEYS: True, SCORES: saved.evict == shard.entry.evict}
    return [role for role in saved.columns() if fits.get(role, shard.shares_state_with(saved))]


def _form(entry: Entry) -> str:
    shape = (None, *entry.shape[1:]) if entry.kind == OPEN_TABLE else entry.shape
    return f"{entry.kind} of shape {shape} and dtype {entry.dtype}"


def _rule(entry: Entry) -> str:
    if entry.optimizer is None:
        return "no optimizer"
    return (
        f"the optimizer {entry.optimizer} with {len(entry.state + entry.row_state)} state array(s)"
    )


def _misfits(manifest: Manifest, shards: Mapping[str, LocalShard], strict: bool) -> Iterator[str]:
    saved = {entry.name: entry for entry in manifest.entries if entry.kind != ARRAY}
    in_both = [(saved[name], shard) for name, shard in shards.items() if name in saved]
    for entry, shard in in_both:
        grown = entry._replace(shape=(*shard.entry.shape[:1], *entry.shape[1:]))
        has_grown = entry.kind == TABLE and _form(grown) == _form(shard.entry)
        has_grown = has_grown and entry.shape[0] < grown.shape[0]
        if _form(entry) != _form(shard.entry) and (strict or not has_grown):
            cure = ", or pass strict=False to load its rows into the first ones" * has_grown
            yield (
                f"{entry.name!r} was saved as {_form(entry)}, but is declared as "
                f"{_form(shard.entry)}. Declare it as it was saved{cure}."
            )
    if not strict:
        return
    sides = {
        "in the checkpoint but not declared": [name for name in saved if name not in shards],
        "declared but not in the checkpoint": [name for name in shards if name not in saved],
    }
    lone = [f"{side}: {wording.some(list(map(repr, n)), 8)}" for side, n in sides.items() if n]
    if lone:
        yield f"{'; '.join(lone)}. Declare the same names, or pass strict=False to skip these."
    for entry, shard in in_both:
        if shard.entry.optimizer and not shard.shares_state_with(entry):
            yield (
                f"{entry.label} was saved with {_rule(entry)}, but is declared with "
                f"{_rule(shard.entry)}. Pass strict=False to start its optimizer afresh."
            )
        if entry.evict and shard.entry.evict not in (None, entry.evict):
            yield (
                f"{entry.label} was saved with evict={entry.evict!r}, but is declared with "
                f"evict={shard.entry.evict!r}. Pass strict=False to start its scores afresh."
            )
