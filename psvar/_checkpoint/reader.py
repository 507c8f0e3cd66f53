"""Reads a checkpoint's arrays with no job and no MPI, also while a job saves there."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psvar._checkpoint import source, tensors
from psvar._checkpoint.manifest import VALUES, Entry, Piece, is_listed, itemsize
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._errors import CheckpointError, UsageError
from psvar._protocol import wording

PathLike = str | os.PathLike[str]

_SAME_FAILURES = 4


def checked_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"path={path!r} is not valid. Pass the name of a folder.")
    return Path(os.path.expanduser(text)).absolute()


def open_newest(path: PathLike) -> "Reader":
    """A job may remove what is being opened, so only a failure that repeats is one."""
    folder, failures = checked_path(path), []
    while True:
        try:
            newest = source.find(folder)
            return Reader(source.Source(newest, source.read_manifest(newest)))
        except CheckpointError as error:
            failures.append(str(error))
            if failures[-_SAME_FAILURES:] == [str(error)] * _SAME_FAILURES:
                raise


def dtype_of(entry: Entry) -> DType:
    try:
        return dtype_named(entry.dtype)
    except ImportError:
        raise CheckpointError(f"{entry.label} is bfloat16: pip install ml_dtypes") from None


class Reader:
    def __init__(self, files: source.Source) -> None:
        files.hold_files()
        self.source, self.manifest = files, files.manifest
        self._entries = {entry.name: entry for entry in self.manifest.entries}
        self.listed = {name: entry for name, entry in self._entries.items() if is_listed(entry)}
        self._checked: set[str] = set()

    @property
    def state(self) -> dict[str, Any]:
        """The node of each entry."""
        return self.manifest.loop.state if self.manifest.loop else {}

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            has = wording.names(list(self.listed), like=str(name))
            raise KeyError(f"{self.source.folder} has no {name!r}. It has {has}.")
        return self._entries[name]

    def rows(self, entry: Entry, piece: Piece, role: str, count: int = 0) -> Iterator[Array]:
        """At most so many at a time, as bytes. Each block overwrites the last."""
        dtype, width = entry.columns()[role]
        nbytes = width * itemsize(dtype)
        size = nbytes * (count or tensors.BLOCK_BYTES // nbytes or 1)
        for shard, layer, counts in self.source.layers(entry, piece):
            start = 0
            for block in shard.blocks(layer.arrays[role], entry.label, size=size):
                rows = block.reshape(-1, nbytes)
                if counts is not None:
                    rows = rows.compress(counts[start : (start := start + len(rows))], axis=0)
                if len(rows):
                    yield rows

    def blocks(self, entry: Entry, role: str = VALUES) -> Iterator[Array]:
        """In the order of the files, which for a table is not that of its keys."""
        for piece in entry.pieces:
            yield from self.rows(entry, piece, role)

    def array(self, name: str) -> Array:
        """Any but a table."""
        entry = self.entry(name)
        flat = np.empty(math.prod(entry.shape), dtype_of(entry))
        for piece in entry.pieces:
            with self.source.shard(piece.file) as shard:
                shard.check(piece.arrays[VALUES], entry.label, flat[piece.start :][: piece.size])
        return flat.reshape(entry.shape)

    def check_once(self, entry: Entry) -> None:
        """Before reading some of its values, as a checksum covers a whole piece."""
        if entry.name not in self._checked:
            for _ in self.blocks(entry):
                pass
            self._checked.add(entry.name)
