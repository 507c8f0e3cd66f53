"""A checkpoint as a mapping of names to arrays, with no job and no MPI."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar._api.tables import table_arguments
from psvar._checkpoint import nodes, table_rows
from psvar._checkpoint.manifest import OPEN_TABLE, Entry, itemsize
from psvar._checkpoint.reader import PathLike, Reader, dtype_of, open_newest
from psvar._data.dtypes import Array, check_key_dtype
from psvar._data.tables import starting_rows
from psvar._errors import CheckpointError, UsageError
from psvar._protocol import wording
from psvar._protocol.specs import Spec


def read_checkpoint(path: PathLike) -> "Checkpoint":
    """Maps each name in a checkpoint to its array. Needs no job and no MPI.

    `path` is a checkpoint, or a folder of them for its newest. The result keeps the files open, so
    it stays readable while a job saves there.

    >>> W = psvar.shared(np.ones(2), "W")
    >>> psvar.save("best")
    >>> psvar.read_checkpoint("best")["W"]
    array([1., 1.])
    """
    return Checkpoint(open_newest(path))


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

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def step(self) -> int:
        """The iterations that a loop has done, or the job's clock at a `psvar.save`."""
        return self._reader.manifest.step

    @property
    def worker_steps(self) -> tuple[int, ...]:
        """The same for each worker. Some may differ from `step`."""
        return self._reader.manifest.worker_steps

    @property
    def extra(self) -> Any:
        """What was given to `psvar.save` as `extra`."""
        return nodes.plain(self._reader.manifest.extra, self.__getitem__)

    @property
    def state(self) -> dict[str, Any]:
        """The saved `state`, read whole, as plain dicts, lists and numpy arrays."""
        return {name: nodes.plain(n, self.__getitem__) for name, n in self._reader.state.items()}

    def row_keys(self, name: str, dtype: DTypeLike = np.int64) -> Array:
        """The key of each row of the table `name`. They are sorted as int64.

        `dtype` is int64 or uint64.

        >>> E = psvar.table("E", (None,))
        >>> E.push([7, -3], [1, 1])
        >>> psvar.save("best")
        >>> psvar.read_checkpoint("best").row_keys("E")
        array([-3,  7])
        """
        entry = self._table(name)
        check_key_dtype(dtype)
        if entry.kind != OPEN_TABLE:
            return np.arange(entry.shape[0], dtype=dtype)
        keys = table_rows.all_keys(self._reader, entry)
        keys.sort()
        return keys.view(dtype)

    def pull(self, name: str, rows: ArrayLike) -> Array:
        """These `rows` of the table `name`, in memory that does not grow with the table.

        A key that an open table lacks reads as its starting value, as in the job. Each call goes
        through the table's keys, so ask for many rows at once. The first also checks its values.

        >>> E = psvar.table("E", (None,))
        >>> E.push([7, -3], [1, 2])
        >>> psvar.save("best")
        >>> psvar.read_checkpoint("best").pull("E", [-3, 7, -3])
        array([2., 1., 2.], dtype=float32)
        """
        entry = self._table(name)
        spec = Spec(name, entry.shape, entry.dtype, itemsize(entry.dtype), "sum", is_table=True)
        given = table_arguments.keys(rows, spec._replace(open=entry.kind == OPEN_TABLE))
        keys, places = np.unique(given.reshape(-1), return_inverse=True)
        found, is_missing = table_rows.look_up(self._reader, entry, keys)
        values = found.view(dtype_of(entry))
        if is_missing.any():
            values[is_missing] = _starting_rows(entry, keys[is_missing])
        return values[places].reshape(given.shape + entry.shape[1:])

    def __getitem__(self, name: str) -> Array:
        if not (entry := self._reader.entry(name)).is_table:
            return self._reader.array(name)
        dtype = dtype_of(entry)
        return table_rows.read_all(self._reader, entry).view(dtype).reshape(entry.shape)

    def __contains__(self, name: object) -> bool:
        return name in self._reader.listed

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.listed)

    def __len__(self) -> int:
        return len(self._reader.listed)

    def __repr__(self) -> str:
        names = wording.some([repr(name) for name in self], 5) or "nothing"
        return f"<psvar checkpoint of step {self.step} at {self._reader.source.folder}: {names}>"

    def _table(self, name: str) -> Entry:
        if not (entry := self._reader.entry(name)).is_table:
            raise UsageError(f"{entry.label} is no table, and has no keys. Read it as [{name!r}].")
        return entry


def _starting_rows(entry: Entry, keys: Array) -> Array:
    if not entry.init:
        raise CheckpointError(
            f"{entry.label} has no key {keys.view(np.int64)[0]}, and a checkpoint of psvar 0.3 or "
            "earlier does not say how rows start. Pull only those in row_keys, or load it in a job "
            "and save it again."
        )
    rows = np.empty((len(keys), entry.width), dtype_of(entry))
    starting_rows.fill(rows, keys, entry.init)
    return rows
