"""The element types that variables can have, and the types that their sums are kept in."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psvar._errors import UsageError

Array = NDArray[Any]
DType = np.dtype[Any]

SUPPORTED = (
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int32", "int64"
)  # fmt: skip
OF_TABLES = (*SUPPORTED, "int8", "int16", "uint8", "uint16", "uint32", "uint64")


def dtype_named(name: str) -> DType:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches numpy the name
    return np.dtype(name)


def sum_dtype(dtype: DType, mean: bool) -> DType:
    """Half floats are summed as float32. An integer mean needs room for weights and 64 bits."""
    if dtype.name in ("float16", "bfloat16"):
        return np.dtype(np.float32)
    if mean and dtype.kind in "iu":
        return np.dtype(np.longdouble)
    return dtype


def check_key_dtype(dtype: object) -> None:
    if dtype not in (np.int64, np.uint64, "int64", "uint64", int):
        raise UsageError(f"dtype={dtype!r} cannot hold every key. Use int64 or uint64.")


def as_real(array: Array) -> Array:
    """A contiguous complex array as its real and imaginary parts in turn."""
    return array.view(array.real.dtype) if array.dtype.kind == "c" else array
