"""Turns what users push, put or assign into the contiguous 2-D rows that the engine takes."""

import contextlib
import math
import sys
from typing import Any

import numpy as np

from psvar._api import arguments
from psvar._api.context import Context
from psvar._api.tables import table_arguments
from psvar._api.tables.table_arguments import Named
from psvar._api.values import labels
from psvar._api.values.convertible import is_pandas
from psvar._api.variables import checks
from psvar._data.dtypes import Array, DType
from psvar._data.tables.table import StoredTable
from psvar._errors import UsageError


def change(
    context: Context, table: StoredTable, named: Named, delta: Any, grad: Any, is_default: bool
) -> Array:
    """What a push adds. `is_default`: whether the table's dtype is."""
    spec, dtype, shape = table.spec, table.working_dtype, named.shape
    if is_foreign := type(given := grad if delta is None else delta) is not np.ndarray:
        if is_sparse(delta) and table.update.extreme and math.prod(shape):
            raise UsageError(
                f"{spec.label} is no matrix, so the zeros of a sparse delta would be candidates. "
                "Push only the rows that have one."
            )
        delta, grad = (each.toarray() if is_sparse(each) else each for each in (delta, grad))
    if delta is not None and (is_foreign or delta.shape != shape):
        delta = _broadcast(delta, shape, "delta", table)
    fits = dtype if dtype == table.dtype else _dtype_of_change(delta, table.dtype)
    rows = _as_rows(arguments.change(delta, grad, shape, fits, spec), dtype, table, named)
    if is_default and table.update.extreme and delta.dtype.kind in "iu":  # labels, most likely
        table_arguments.refuse_rounding(delta, spec)
    if is_foreign:
        _check_labels(context, table, named, given)
    if context.session.options.check_finite and not table.update.extreme:
        checks.check_finite(context.session, spec, [rows])
    return rows


def new_values(
    context: Context, table: StoredTable, named: Named, x: Any, what: str, is_default: bool
) -> Array:
    array = _broadcast(x, named.shape, what, table)
    array = arguments.fitting(array, named.shape, table.dtype, what, table.spec.label)
    if is_default and array.dtype.kind in "iu":
        table_arguments.refuse_rounding(array, table.spec)
    _check_labels(context, table, named, x)
    return _as_rows(array, table.dtype, table, named)


def is_sparse(x: Any) -> bool:
    if type(x) is np.ndarray:
        return False
    return (sparse := sys.modules.get("scipy.sparse")) is not None and sparse.issparse(x)


def stored_elements(table: StoredTable, named: Named, matrix: Any) -> tuple[Named, Array]:
    """Those of a sparse matrix for a patch, and their values."""
    keys, columns, shape, _ = named
    if matrix.shape != shape or len(shape) != 2:
        label = table.spec.label
        raise UsageError(f"delta has shape {matrix.shape}, but {label} needs shape {shape}.")
    places, within, values = (entries := matrix.tocoo()).row, entries.col, entries.data
    if table.is_open:  # a row with no entry is made, and counts as pushed
        empty = np.flatnonzero(np.bincount(places, minlength=len(keys)) == 0)
        places, within = np.append(places, empty), np.append(within, empty * 0)
        nothing = table.identity if table.update.extreme else values.dtype.type()
        values = np.append(values, np.full(len(empty), nothing))
    within = within.astype(np.int64) if columns is None else np.array(columns)[within]
    return Named(np.asarray(keys)[places], within, values.shape, None), values


def _broadcast(x: Any, shape: tuple[int, ...], what: str, table: StoredTable) -> Array:
    """What does not broadcast is left for `arguments.fitting` to refuse."""
    array = arguments.as_array(x, f"{what} for {table.spec.label}")
    if not (array.size or math.prod(shape)):  # an empty list has no way to show its width
        return np.empty(shape, table.dtype)
    with contextlib.suppress(ValueError):
        return np.broadcast_to(array, shape)
    return array


def _dtype_of_change(delta: Array | None, dtype: DType) -> DType:
    """A short or unsigned integer may change by as much as its whole range, up or down."""
    if delta is None or delta.dtype.kind not in "iu" or not delta.size:
        return dtype
    is_beyond = max(int(delta.max()), -int(delta.min())) >> 8 * dtype.itemsize
    return dtype if is_beyond else delta.dtype


def _check_labels(context: Context, table: StoredTable, named: Named, x: Any) -> None:
    if is_pandas(x) and named.rows is not None:
        labels.check_rows(table.spec, named.keys if type(named.rows) is slice else named.rows, x)
    if named.columns is None:
        labels.check(context, table.spec, x)


def _as_rows(array: Array, dtype: DType, table: StoredTable, named: Named) -> Array:
    if array.dtype != dtype:
        if dtype == np.float16:
            checks.refuse_overflow(array, table.spec)
        with np.errstate(all="ignore"):
            array = array.astype(dtype, order="C")
    return np.ascontiguousarray(array).reshape(-1, table.width_of(named.columns))
