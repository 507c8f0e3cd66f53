"""The data of `allreduce` and `broadcast`: checked, packed, combined and unpacked."""

import copy
import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._errors import UsageError
from psvar._protocol.messages import Call
from psvar._store.dtypes import Array, DType, dtype_named, refuse_mask, sum_dtype

_ARRAY_OPS = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}
_NUMBER_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "min": lambda a, b: a if a != a or a <= b else b,  # a NaN wins, as in numpy
    "max": lambda a, b: a if a != a or a >= b else b,
}


class Payload(NamedTuple):
    value: Any = None
    parts: Sequence[Array] = ()  # an array's bytes, unless it has none


NOTHING = Payload()


def _bytes_of(array: Array) -> list[Array]:
    return [array.reshape(-1).view(np.uint8)] if array.nbytes else []


def _array_from(parts: Sequence[Array], dtype: DType, shape: tuple[int, ...]) -> Array:
    """A copy, as the bytes may still be on their way to other ranks."""
    return parts[0].view(dtype).reshape(shape).copy() if parts else np.empty(shape, dtype)


def _working_dtype(dtype: DType, op: str) -> DType:
    if op in ("min", "max"):
        return dtype
    if dtype.kind in "biu" and op == "mean":
        return np.dtype(np.float64)
    if dtype.kind in "biu" and dtype.itemsize < 4:
        return np.dtype(np.int64)
    return sum_dtype(dtype, mean=False)


def pack_allreduce(x: Any, op: str, name: str) -> tuple[Call, Payload]:
    if not isinstance(op, str) or op not in _ARRAY_OPS:
        raise UsageError(f"op={op!r} is not known. Use 'sum', 'mean', 'min' or 'max'.")
    refuse_mask(x, "x")
    x = x.item() if isinstance(x, np.generic) else x
    is_number = isinstance(x, numbers.Complex)
    try:
        array = np.asarray(0 if isinstance(x, int) else x)  # a Python int may outgrow int64
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"x must be a number or an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise UsageError(f"x must be a number or an array of numbers, not {type(x).__name__}.")
    if array.dtype.kind == "c" and op in ("min", "max"):
        raise UsageError(f"op={op!r} has no meaning for a complex x. Reduce abs(x) instead.")
    if is_number:
        # A subclass could not be unpickled on a rank that has not defined it.
        plain: Any = int if isinstance(x, int) else complex if array.dtype.kind == "c" else float
        return Call("allreduce", name, op), Payload(x if type(x) is bool else plain(x))
    call = Call("allreduce", name, op, shape=array.shape, dtype=array.dtype.name)
    working = array.astype(_working_dtype(dtype_named(call.dtype), op), order="C")
    return call, Payload(None, _bytes_of(working))


def unpack_allreduce(call: Call, result: Payload, workers: int) -> Any:
    if call.shape is None:
        return result.value / workers if call.op == "mean" else result.value
    dtype = dtype_named(call.dtype)
    array = _array_from(result.parts, _working_dtype(dtype, call.op), call.shape)
    if call.op == "mean":
        array /= workers
    return array if dtype.kind in "biu" else array.astype(dtype, copy=False)


def pack_broadcast(x: Any) -> Payload:
    refuse_mask(x, "x")
    if not isinstance(x, np.generic) and hasattr(x, "__array__"):
        x = np.array(np.asarray(x), order="C")
    _check_plain(x)
    if isinstance(x, np.ndarray):
        return Payload(("array", x.dtype, x.shape), _bytes_of(x))
    return Payload(("data", copy.deepcopy(x)))


def unpack_broadcast(result: Payload) -> Any:
    kind, *details = result.value
    return _array_from(result.parts, *details) if kind == "array" else details[0]


def _check_plain(x: Any) -> None:
    if type(x) in (list, tuple, dict):
        for item in x.items() if isinstance(x, dict) else x:
            _check_plain(item)
    elif type(x) not in (type(None), bool, int, float, complex, str, bytes) and (
        not (type(x) is np.ndarray or isinstance(x, np.generic)) or x.dtype.hasobject
    ):
        raise UsageError(
            f"x holds a {type(x).__name__}, which broadcast cannot carry. Pass numbers, strings, "
            "None, arrays, or plain lists, tuples and dicts of them."
        )


def combine(call: Call, payloads: Sequence[Payload]) -> Payload:
    """Joins the payloads of a rank's worker and children, in that order."""
    if call.kind != "allreduce":
        return next((payload for payload in payloads if payload.value is not None), NOTHING)
    if call.shape is None:
        return Payload(functools.reduce(_NUMBER_OPS[call.op], (each.value for each in payloads)))
    dtype = _working_dtype(dtype_named(call.dtype), call.op)
    parts = [
        functools.reduce(_ARRAY_OPS[call.op], (term.view(dtype) for term in terms)).view(np.uint8)
        for terms in zip(*(payload.parts for payload in payloads), strict=True)
    ]
    return Payload(None, parts)
