"""A checkpoint as a mapping of names to arrays, with no job and no MPI."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from psvar._checkpoint import manifest, nodes, source, tensors
from psvar._checkpoint.manifest import KEYS, OPEN_TABLE, VALUES, Entry
from psvar._data.dtypes import Array, DType, check_key_dtype, dtype_named
from psvar._errors import CheckpointError, UsageError
from psvar._protocol import wording

PathLike = str | os.PathLike[str]


def checked_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise UsageError(f"path={path!r} is not valid. Pass the name of a folder.")
    return Path(os.path.expanduser(text)).absolute()


def read_checkpoint(path: PathLike) -> "Checkpoint":
    """Maps each name in a checkpoint to its array. Needs no job and no MPI.

    `path` is a checkpoint, or a folder of them for its newest.

    >>> W = psvar.shared(np.ones(2), "W")
    >>> psvar.save("best")
    >>> psvar.read_checkpoint("best")["W"]
    array([1., 1.])
    """
    folder = source.find(checked_path(path))
    files = source.Source(folder, source.read_manifest(folder))
    for number in range(len(files.manifest.files)):
        with files.shard(number) as reader:
            reader.check(files.manifest.files[number].header, "its header")
    return Checkpoint(files)


class Checkpoint(Mapping[str, Array]):
    """Made by `psvar.read_checkpoint`. An array is read, and checked, each time it is asked for.

    An open table's rows come in the order of `row_keys(name)`.

    >>> W = psvar.shared(np.ones(2), "W")
    >>> psvar.save("best", extra={"epoch": 3})
    >>> saved = psvar.read_checkpoint("best")
    >>> list(saved), saved.step, saved.extra
    (['W'], 0, {'epoch': 3})
    """

    __module__ = "psvar"

    def __init__(self, files: source.Source) -> None:
        self._source = files
        self._entries = {entry.name: entry for entry in files.manifest.entries}

    @property
    def step(self) -> int:
        """The step that `psvar.resume` would return, or the passes that a loop has done."""
        return self._source.manifest.step

    @property
    def worker_steps(self) -> tuple[int, ...]:
        """Each worker's clock, or its passes. Some may differ from `step`."""
        return self._source.manifest.worker_steps

    @property
    def extra(self) -> Any:
        """What was given to `psvar.save` as `extra`."""
        return nodes.plain(self._source.manifest.extra, self.__getitem__)

    @property
    def state(self) -> dict[str, Any]:
        """A resumable loop's `state`, read whole, as plain dicts, lists and numpy arrays."""
        loop = self._source.manifest.loop
        return {
            n: nodes.plain(v, self.__getitem__) for n, v in (loop.state if loop else {}).items()
        }

    def row_keys(self, name: str, dtype: DTypeLike = np.int64) -> Array:
        """The key of each row of the table `name`. They are sorted as int64.

        `dtype` is int64 or uint64.

        >>> E = psvar.table("E", (None,))
        >>> E.push([7, -3], [1, 1])
        >>> psvar.save("best")
        >>> psvar.read_checkpoint("best").row_keys("E")
        array([-3,  7])
        """
        entry = self._entry(name)
        if not entry.is_table:
            raise UsageError(f"{entry.label} is no table, and has no keys.")
        check_key_dtype(dtype)
        if entry.kind != OPEN_TABLE:
            return np.arange(entry.shape[0], dtype=dtype)
        return _in_order([self._keys(entry, piece) for piece in entry.pieces]).view(dtype)

    def __getitem__(self, name: str) -> Array:
        entry = self._entry(name)
        out = np.zeros(entry.shape, _dtype_of(entry))
        flat = out.reshape(math.prod(entry.shape) // entry.width, entry.width)
        if not entry.is_table:
            for piece in entry.pieces:
                with self._source.shard(piece.file) as reader:
                    part = flat[piece.start : piece.start + piece.size]
                    reader.check(piece.arrays[VALUES], entry.label, part)
            return out
        keys = [self._keys(entry, piece) for piece in entry.pieces]
        order = _in_order(keys) if entry.kind == OPEN_TABLE else None
        for piece, its in zip(entry.pieces, keys, strict=True):
            self._scatter(entry, piece, flat, its if order is None else order.searchsorted(its))
        return out

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        names = wording.some([repr(name) for name in self], 5) or "nothing"
        return f"<psvar checkpoint of step {self.step} at {self._source.folder}: {names}>"

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            has = wording.names(list(self), like=str(name))
            raise KeyError(f"{self._source.folder} has no {name!r}. It has {has}.")
        return self._entries[name]

    def _keys(self, entry: Entry, piece: manifest.Piece) -> Array:
        keys = np.empty(piece.size, np.uint64)
        with self._source.shard(piece.file) as reader:
            reader.check(piece.arrays[KEYS], entry.label, keys)
            reader.check_keys(entry, keys)
        return keys.view(np.int64)

    def _scatter(self, entry: Entry, piece: manifest.Piece, out: Array, rows: Array) -> None:
        """Blocks of the file need not end where rows do."""
        row_bytes, done, rest = entry.width * out.itemsize, 0, np.empty(0, np.uint8)
        target = tensors.raw(out).reshape(-1, row_bytes)
        with self._source.shard(piece.file) as reader:
            for block in reader.blocks(piece.arrays[VALUES], entry.label):
                rest = np.concatenate([rest, block])
                count = len(rest) // row_bytes
                target[rows[done : done + count]] = rest[: count * row_bytes].reshape(-1, row_bytes)
                done, rest = done + count, rest[count * row_bytes :]


def _in_order(keys: list[Array]) -> Array:
    return np.sort(np.concatenate([np.empty(0, np.int64), *keys]))


def _dtype_of(entry: Entry) -> DType:
    try:
        return dtype_named(entry.dtype)
    except ImportError:
        raise CheckpointError(f"{entry.label} is bfloat16: pip install ml_dtypes") from None
