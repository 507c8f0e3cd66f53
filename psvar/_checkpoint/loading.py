"""Every rank's part in a load. Each file has one reader, which hands its pieces to their owners.

All files are checked before the first value changes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from psvar._checkpoint.crew import Crew
from psvar._checkpoint.holdings import Holding, TableHolding, VariableHolding
from psvar._checkpoint.manifest import KEYS, OPEN_TABLE, VALUES, Entry, Manifest, Piece, itemsize
from psvar._checkpoint.source import ShardReader, Source, read_manifest
from psvar._errors import CheckpointError
from psvar._protocol import wording
from psvar._store.dtypes import dtype_named
from psvar._store.row_kernels import servers_of
from psvar._transport.base import Buffer


class Load:
    def __init__(self, crew: Crew, servers: Sequence[int], holdings: Mapping[str, Holding]) -> None:
        self.has_changed_values = False
        self._crew = crew
        self._servers = servers
        self._holdings = holdings

    def run(self, path: Path, strict: bool) -> Manifest:
        crew = self._crew
        crew.task, crew.serve = f"load the checkpoint at {path}", self._put
        source = Source(path, crew.decide(lambda: self._fitting_manifest(path, strict)))
        own = self._share_out(source)
        crew.stage(lambda: source.verify(own, crew.breathe))
        self.has_changed_values = True
        for entry in source.manifest.entries:
            if holding := self._holdings.get(entry.name):
                holding.prepare_for(entry)
        crew.stage()
        try:
            crew.stage(lambda: self._restore(source, own))
        except CheckpointError as error:
            text = f"{error} It was whole a moment ago, and is now partly loaded: load again."
            raise CheckpointError(text) from None
        return source.manifest

    def _fitting_manifest(self, path: Path, strict: bool) -> Manifest:
        manifest = read_manifest(path)
        if misfit := next(_misfits(manifest, self._holdings, strict), None):
            raise CheckpointError(f"the checkpoint at {path} does not fit this job: {misfit}")
        return manifest

    def _share_out(self, source: Source) -> list[int]:
        """On the layout that saved them, each server gets its own file. The leader has the rest."""
        crew, servers, numbers = self._crew, self._servers, range(len(source.manifest.files))
        own = [n for n in numbers if servers[n % len(servers)] == crew.rank and source.has(n)]
        unseen = crew.stage(lambda: own, lambda seen: set(numbers).difference(*seen))
        return sorted({*own, *unseen}) if crew.leads else own

    def _restore(self, source: Source, numbers: Sequence[int]) -> None:
        for number in numbers:
            with source.shard(number, self._crew.breathe) as reader:
                for entry, piece in source.pieces[number]:
                    holding = self._holdings.get(entry.name)
                    if isinstance(holding, VariableHolding):
                        for role in _roles(holding, entry):
                            self._restore_elements(reader, holding, piece, role)
                    elif isinstance(holding, TableHolding):
                        self._restore_rows(reader, holding, entry, piece)

    def _restore_elements(
        self, reader: ShardReader, holding: VariableHolding, piece: Piece, role: str
    ) -> None:
        size = itemsize(holding.entry.columns()[role][0])
        step = self._crew.parcel_bytes // size
        for owner, held in holding.ranges.items():
            end = min(held.stop, piece.start + piece.size)
            for start in range(max(held.start, piece.start), end, step):
                stop = min(start + step, end)
                offset = piece.arrays[role].offset + (start - piece.start) * size
                if owner == self._crew.rank:
                    reader.read_into(offset, holding.part(role, start, stop))
                else:
                    reader.read_into(offset, data := np.empty((stop - start) * size, np.uint8))
                    self._crew.ask(owner, (holding.entry.name, [role], start, stop), [data])

    def _restore_rows(
        self, reader: ShardReader, holding: TableHolding, entry: Entry, piece: Piece
    ) -> None:
        roles, columns, table = _roles(holding, entry), entry.columns(), holding.table
        row_bytes = [itemsize(columns[role][0]) * columns[role][1] for role in roles]
        step = math.ceil(self._crew.parcel_bytes / sum(row_bytes))
        for start in range(0, piece.size, step):
            arrays = [np.empty((min(step, piece.size - start), n), np.uint8) for n in row_bytes]
            for role, array in zip(roles, arrays, strict=True):
                reader.read_into(piece.arrays[role].offset + start * array.shape[1], array)
            keys = arrays[roles.index(KEYS)].view(np.uint64).reshape(-1)
            reader.check_keys(entry, keys)
            places = servers_of(keys, np.uint64(table.servers), table.is_open).view(np.int64)
            for place in np.flatnonzero(np.bincount(places)).tolist():
                rows = np.flatnonzero(places == place)
                theirs = [a if len(rows) == len(a) else a.take(rows, axis=0) for a in arrays]
                self._crew.ask(self._servers[place], (entry.name, roles, 0, len(rows)), theirs)

    def _put(self, _reader: int, request: Any, buffers: Sequence[Buffer]) -> None:
        name, roles, start, stop = request
        holding = self._holdings[name]
        columns = holding.entry.columns()
        arrays = {
            role: np.frombuffer(buffer, dtype_named(columns[role][0])).reshape(stop - start, -1)
            for role, buffer in zip(roles, buffers, strict=True)
        }
        if isinstance(holding, TableHolding):
            holding.put(arrays)
        elif isinstance(holding, VariableHolding):
            holding.part(roles[0], start, stop)[...] = arrays[roles[0]].reshape(-1)


def _roles(holding: Holding, saved: Entry) -> list[str]:
    with_state = holding.shares_state_with(saved)
    return [role for role in saved.columns() if with_state or role in (VALUES, KEYS)]


def _form(entry: Entry) -> str:
    shape = (None, *entry.shape[1:]) if entry.kind == OPEN_TABLE else entry.shape
    return f"{entry.kind} of shape {shape} and dtype {entry.dtype}"


def _rule(entry: Entry) -> str:
    if entry.optimizer is None:
        return "no optimizer"
    return f"the optimizer {entry.optimizer} with {len(entry.state)} state array(s)"


def _misfits(manifest: Manifest, holdings: Mapping[str, Holding], strict: bool) -> Iterator[str]:
    saved = {entry.name: entry for entry in manifest.entries}
    in_both = [(saved[name], holding) for name, holding in holdings.items() if name in saved]
    for entry, holding in in_both:
        if _form(entry) != _form(holding.entry):
            yield (
                f"{entry.name!r} was saved as {_form(entry)}, but is declared as "
                f"{_form(holding.entry)}. Declare it as it was saved."
            )
    if not strict:
        return
    sides = {
        "in the checkpoint but not declared": [name for name in saved if name not in holdings],
        "declared but not in the checkpoint": [name for name in holdings if name not in saved],
    }
    lone = [f"{side}: {wording.some(list(map(repr, n)), 8)}" for side, n in sides.items() if n]
    if lone:
        yield f"{'; '.join(lone)}. Declare the same names, or pass strict=False to skip these."
    for entry, holding in in_both:
        if holding.entry.optimizer and not holding.shares_state_with(entry):
            yield (
                f"{entry.label} was saved with {_rule(entry)}, but is declared with "
                f"{_rule(holding.entry)}. Pass strict=False to start its optimizer afresh."
            )
