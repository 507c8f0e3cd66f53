"""Multiverso's two tables of float32."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import psvar
from psvar.multiverso import _job, api

__all__ = ["ArrayTableHandler", "MatrixTableHandler", "TableHandler"]

_Floats = NDArray[np.float32]


class TableHandler:
    """The base of both tables."""


class ArrayTableHandler(TableHandler):
    """`size` numbers that start as zeros, or as the master's `init_value`.

    All workers create their tables in the same order, and wait for each other as they do.
    """

    __module__ = "psvar.multiverso"

    def __init__(self, size: int, init_value: ArrayLike | None = None) -> None:
        start = np.zeros(_job.positive_count(size, "size"), np.float32)
        if api.is_master_worker() and init_value is not None:
            start[...] = _floats(init_value, start.shape, "init_value")
        # It always moves whole, and a variable does that without a key for each number.
        self._variable = psvar.shared(start, _job.session().next_name())
        _job.barrier_at(self._variable.name)

    def get(self) -> _Floats:
        """A new array of the table's numbers."""
        return self._variable.pull().copy()

    def add(self, data: ArrayLike, sync: bool = False) -> None:
        """Adds `size` numbers. With `sync`, an async job's servers have them on return."""
        self._variable.push(_floats(data, self._variable.shape, "data"))
        _finish_add(sync)


class MatrixTableHandler(TableHandler):
    """Rows that live on the servers, and start as zeros or as the master's `init_value`.

    All workers create their tables in the same order, and wait for each other as they do.
    """

    __module__ = "psvar.multiverso"

    def __init__(self, num_row: int, num_col: int, init_value: ArrayLike | None = None) -> None:
        shape = _job.positive_count(num_row, "num_row"), _job.positive_count(num_col, "num_col")
        self._height, self._width = shape
        # The other workers must declare an array if the master does, but only its shape counts.
        start = np.broadcast_to(np.float32(0), shape)
        if api.is_master_worker() and init_value is not None:
            start = _floats(init_value, shape, "init_value")
        name = _job.session().next_name()
        has_start = _job.barrier_at(name, init_value is not None)
        self._table = psvar.table(name, shape, "float32", init=start if has_start else 0)

    def get(self, row_ids: Iterable[int] | None = None) -> _Floats:
        """A new 2-D array of these rows, in this order, or of all rows."""
        return self._table.pull(None if row_ids is None else _rows(row_ids))

    def add(
        self, data: ArrayLike, row_ids: Iterable[int] | None = None, sync: bool = False
    ) -> None:
        """Adds flat or 2-D data to these rows, or to all. A repeated row gets each of its parts.

        With `sync`, an async job's servers have the data on return.
        """
        rows = range(self._height) if row_ids is None else _rows(row_ids)
        self._table.push(rows, _floats(data, (len(rows), self._width), "data"))
        _finish_add(sync)


def _finish_add(sync: bool) -> None:
    # In a sync job, ending the step here would put this worker a round ahead of the others.
    if sync and not _job.session().is_sync:
        psvar.step()


def _rows(row_ids: Any) -> Any:
    """One-dimensional row ids. The table checks their values."""
    if isinstance(row_ids, range):
        return row_ids
    if isinstance(row_ids, Iterable) and not hasattr(row_ids, "__array__"):
        row_ids = list(row_ids)  # a set or a dict's keys
    try:
        return np.ravel(row_ids)
    except ValueError as error:
        raise psvar.UsageError(f"row_ids is not a list of integers: {error}") from None


def _floats(data: Any, shape: tuple[int, ...], what: str) -> _Floats:
    """Reads the data row by row, whatever its order in memory."""
    try:
        array = np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise psvar.UsageError(f"{what} is not an array of numbers: {error}") from None
    if not np.can_cast(array.dtype, np.float32, "same_kind"):
        raise psvar.UsageError(f"{what} has dtype {array.dtype}. Pass real numbers.")
    is_flat = array.squeeze().ndim <= 1
    has_other_rows = len(shape) == 2 and shape[0] > 1 and not is_flat and len(array) != shape[0]
    if array.size != math.prod(shape) or (array.size and has_other_rows):
        raise psvar.UsageError(
            f"{what} has shape {array.shape}, but must have shape {shape}, or be flat with "
            f"{math.prod(shape)} numbers."
        )
    return array.astype(np.float32, copy=False).reshape(shape)
