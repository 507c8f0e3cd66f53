"""Checks what users pass, and says what to pass instead."""

import bisect
import math
import numbers
from typing import Any

import numpy as np

from psvar._errors import UsageError
from psvar._runtime.options import is_integer
from psvar._store.dtypes import SUPPORTED, Array


def _as_array(x: Any, what: str) -> Array:
    if isinstance(x, np.ma.MaskedArray):
        raise UsageError(f"{what} is a masked array, whose mask would be lost. Pass x.filled().")
    try:
        return np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{what} is not an array of numbers: {error}") from None


def starting_value(value: Any, name: str) -> Array:
    """The array itself if pulls can write into it, or else a copy."""
    array = _as_array(value, f"the value of {name!r}")
    if array.dtype.name not in SUPPORTED:
        raise UsageError(
            f"the value of {name!r} has dtype {array.dtype}, which cannot be shared. Convert it "
            f"with .astype() to one of {', '.join(SUPPORTED)}."
        )
    repeats = any(
        step == 0 and size > 1 for step, size in zip(array.strides, array.shape, strict=True)
    )
    if isinstance(value, np.ndarray) and array.flags.writeable and not (repeats and array.size):
        return value
    return array.copy()


def fitting(x: Any, value: Array, what: str, name: str) -> Array:
    """`x` as an array that has the variable's shape and can be cast to its dtype."""
    array = _as_array(x, f"{what} for {name!r}")
    if array.shape != value.shape:
        raise UsageError(
            f"{what} has shape {array.shape}, but variable {name!r} has shape {value.shape}. "
            "Reshape it, or widen it with np.broadcast_to."
        )
    if array.dtype == value.dtype or not array.size:
        return array
    source = np.dtype(np.float32) if array.dtype.name == "bfloat16" else array.dtype
    if not np.can_cast(source, value.dtype, "same_kind"):
        raise UsageError(
            f"{what} has dtype {array.dtype}, which does not fit variable {name!r} of dtype "
            f"{value.dtype}. Convert it with .astype(), or declare the variable with another dtype."
        )
    if value.dtype.kind == "i" and not np.can_cast(source, value.dtype):
        limits = np.iinfo(value.dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise UsageError(
                f"{what} holds numbers beyond the range of variable {name!r}, whose dtype is "
                f"{value.dtype}. Declare the variable with a wider dtype."
            )
    return array


def name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"name={value!r} is not valid. Pass a string that is not empty.")
    return str(value)


def root(value: Any, workers: int) -> int:
    if not is_integer(value) or not 0 <= value < workers:
        raise UsageError(f"root={value!r} is not a worker. Pass an id from 0 to {workers - 1}.")
    return int(value)


def weight(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise UsageError(
            f"weight={value!r} is not valid. Pass a finite number, 0 or more, such as the size "
            "of this worker's batch."
        )
    return float(value)


class Claims:
    """The memory of the declared variables, sorted by address to find an overlap quickly."""

    def __init__(self) -> None:
        # Stretches of addresses that do not overlap. Interleaved arrays share a stretch.
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._arrays: list[list[tuple[str, Array]]] = []

    def check(self, array: Array, name: str) -> None:
        _, _, near = self._locate(array)
        for other_name, other in (claim for claims in self._arrays[near] for claim in claims):
            if np.shares_memory(array, other):
                raise UsageError(
                    f"the value of {name!r} uses the same memory as variable {other_name!r}, so "
                    "its changes would count twice. Share it once, or pass a copy."
                )

    def add(self, array: Array, name: str) -> None:
        start, end, near = self._locate(array)
        self._starts[near] = [min([start, *self._starts[near]])]
        self._ends[near] = [max([end, *self._ends[near]])]
        earlier = [claim for claims in self._arrays[near] for claim in claims]
        self._arrays[near] = [[*earlier, (name, array)]]

    def _locate(self, array: Array) -> tuple[int, int, slice]:
        reach = [
            step * max(size - 1, 0) for step, size in zip(array.strides, array.shape, strict=True)
        ]
        start = array.ctypes.data + sum(part for part in reach if part < 0)
        end = array.ctypes.data + sum(part for part in reach if part > 0) + array.itemsize
        first = bisect.bisect_right(self._ends, start)
        return start, end, slice(first, bisect.bisect_left(self._starts, end))
