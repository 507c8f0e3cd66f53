"""Checks what users pass, and says what to pass instead."""

import math
import numbers
from typing import Any

import numpy as np

from psvar._api.values.convertible import check_convertible
from psvar._api.variables import checks
from psvar._data.arithmetic import EXTREMES
from psvar._data.dtypes import SUPPORTED, Array, DType
from psvar._data.registry import Registry
from psvar._errors import UsageError
from psvar._protocol.specs import Spec
from psvar._runtime import sites
from psvar._runtime.options import is_integer
from psvar.optim import DelayCompensation, Optimizer


def as_array(x: Any, what: str) -> Array:
    check_convertible(x, what)
    try:
        return np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"{what} is not an array of numbers: {error}") from None


def starting_value(value: Any, name: str) -> Array:
    """The array itself if pulls can write into it, or else a copy."""
    if isinstance(value, dict):
        raise UsageError(f"the value of {name!r} is a dict. Declare it with psvar.share.")
    array = as_array(value, f"the value of {name!r}")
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


def fitting(x: Any, shape: tuple[int, ...], dtype: DType, what: str, label: str) -> Array:
    """`x` as an array that has this shape, and can be cast to this dtype."""
    array = as_array(x, f"{what} for {label}")
    if array.shape != shape:
        if not isinstance(x, np.ndarray) and array.size == math.prod(shape) == 0:
            return np.empty(shape, dtype)  # an empty list has no way to show its width
        raise UsageError(
            f"{what} has shape {array.shape}, but {label} needs shape {shape}. Give it that shape."
        )
    if array.dtype == dtype or not array.size:
        return array
    source = np.dtype(np.float32) if array.dtype.name == "bfloat16" else array.dtype
    if not (np.can_cast(source, dtype, "same_kind") or source.kind + dtype.kind == "iu"):
        raise UsageError(
            f"{what} has dtype {array.dtype}, which does not fit {label} of dtype {dtype}. "
            "Convert it with .astype(), or declare another dtype."
        )
    if dtype.kind in "iu" and not np.can_cast(source, dtype):
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise UsageError(
                f"{what} holds numbers beyond the range of {label}, whose dtype is {dtype}. "
                "Declare a wider dtype."
            )
    return array


def change(delta: Any, grad: Any, shape: tuple[int, ...], dtype: DType, spec: Spec) -> Array:
    """What a push adds: the delta, or minus the gradient."""
    if (delta is None) == (grad is None):
        raise UsageError(f"a push to {spec.label} takes either delta or grad=.")
    if type(delta) is np.ndarray and delta.shape == shape and delta.dtype == dtype:
        return delta
    if grad is None:
        return fitting(delta, shape, dtype, "delta", spec.label)
    if spec.optimizer is None:
        raise UsageError(
            f"grad= needs an optimizer, and {spec.label} has none. Declare it with one, such as "
            "optimizer=psvar.optim.SGD(0.1), or push the change itself."
        )
    array = fitting(grad, shape, dtype, "grad", spec.label)
    if dtype == np.float16 != array.dtype:
        checks.refuse_overflow(array, spec)
    with np.errstate(all="ignore"):
        negated: Array = np.negative(array, np.empty(shape, dtype), dtype=dtype, casting="unsafe")
    return negated


def reduce(value: Any) -> str:
    if not isinstance(value, str) or value not in ("sum", "mean", *EXTREMES):
        raise UsageError(f"reduce={value!r} is not known. Use 'sum', 'mean', 'min' or 'max'.")
    return str(value)


def with_optimizer(spec: Spec, optimizer: Any, registry: Registry) -> Spec:
    if spec.reduce in EXTREMES and spec.dtype.startswith("complex"):
        raise UsageError(f"reduce={spec.reduce!r} needs real numbers, but {spec.label} is complex.")
    if optimizer is None:
        return spec
    if spec.reduce in EXTREMES:
        raise UsageError(f"{spec.label} has reduce={spec.reduce!r}, which takes no optimizer.")
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"optimizer={optimizer!r} is not a psvar optimizer. Pass an instance, such as "
            "psvar.optim.SGD(0.1)."
        )
    if "int" in spec.dtype:
        raise UsageError(f"an optimizer needs a float dtype, but {spec.label} is {spec.dtype}.")
    if spec.is_table and isinstance(optimizer, DelayCompensation):
        raise UsageError(f"DelayCompensation is for variables. Give {spec.label} its inner rule.")
    for field, count in ("slots", optimizer.slots), ("row_slots", optimizer.row_slots):
        if not is_integer(count) or count < 0:
            raise UsageError(f"{field}={count!r} is not valid. Give a count, 0 or more.")
    if optimizer.row_slots and not spec.is_table:
        raise UsageError(
            f"{type(optimizer).__name__} keeps state for each row, and {spec.label} has no rows. "
            "Declare it with psvar.table, or use a rule that works element by element."
        )
    description, lr = registry.describe(optimizer), getattr(optimizer, "lr", None)
    if not (lr is None or callable(lr) or isinstance(lr, numbers.Real)):
        raise UsageError(f"lr={lr!r} is not valid. Give a number or a schedule.")
    slots, row_slots = int(optimizer.slots), int(optimizer.row_slots)
    return spec._replace(optimizer=description, slots=slots, row_slots=row_slots)


def as_float(number: Any, what: str) -> float:
    try:
        return float(number)
    except OverflowError:
        raise UsageError(f"{what} is an integer beyond the range of floats.") from None


def rate(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= as_float(value, "lr") < math.inf:
        raise UsageError(f"lr={value!r} is not valid. Pass a finite number, 0 or more.")
    return float(value)


def name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"name={value!r} is not valid. Pass a string that is not empty.")
    return str(value)


def call_name(value: Any) -> str:
    """For a guarded method of the job."""
    return sites.caller_name(4) if value is None else name(value)


def root(value: Any, workers: int) -> int:
    if not (type(value) is int or is_integer(value)) or not 0 <= value < workers:
        raise UsageError(f"root={value!r} is not a worker. Pass an id from 0 to {workers - 1}.")
    return int(value)


def weight(value: Any) -> float:
    # Weighted changes are summed in float32, which a weight far from 1 would push out of range.
    if (type(value) is int or type(value) is float) and 1e-12 <= value <= 1e12:
        return float(value)
    if not isinstance(value, numbers.Real) or not (
        value == 0 or 1e-12 <= as_float(value, "weight") <= 1e12
    ):
        raise UsageError(
            f"weight={value!r} is not valid. Pass 0, or a number from 1e-12 to 1e12, such as the "
            "size of this worker's batch."
        )
    return float(value)
