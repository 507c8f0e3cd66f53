"""Turns a tree's leaves into numpy arrays and back: numbers, and numpy, torch and JAX arrays."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from psvar._api.values.convertible import check_convertible, is_pandas
from psvar._api.values.structure import imported_jax, is_jax_array, is_leaf, split_by_jax
from psvar._api.values.structure import is_tensor as is_tensor
from psvar._data.dtypes import Array, DType
from psvar._errors import UsageError


def is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout == sys.modules["torch"].strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested)


def is_array_or_number(node: Any) -> bool:
    """Also what only acts as an array, such as a shared variable."""
    acts_as_one = hasattr(type(node), "__array__")
    return is_tensor(node) or is_leaf(node) or (acts_as_one and not split_by_jax(node))


def is_python_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex) and not isinstance(leaf, np.generic)


@functools.cache
def dtype_name(dtype: Any) -> str:
    """Of numpy or torch. numpy works a name out anew each time, in microseconds."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def is_inexact(dtype: DType) -> bool:
    return dtype.kind in "fc" or dtype_name(dtype) == "bfloat16"


def read(leaf: Any, path: str) -> Array:
    """The leaf's own memory, where numpy can view it."""
    if not (of_torch := is_tensor(leaf)):
        if not is_jax_array(leaf):
            check_convertible(leaf, f"leaf {path!r}", keeps_labels=True)
        elif isinstance(leaf, imported_jax().core.Tracer):
            raise UsageError(
                f"leaf {path!r} is being traced, and has no value. Call psvar outside jit and grad."
            )
    try:
        array: Array = _of_tensor(leaf) if of_torch else np.asanyarray(leaf)
    except (TypeError, RuntimeError) as error:  # a random key, a donated array, a sparse tensor
        raise UsageError(f"leaf {path!r} cannot be read: {error}") from None
    return array


def read_numbers(leaf: Any, path: str) -> Array:
    array = np.asarray(read(leaf, path))
    if array.dtype.kind not in "biu" and not is_inexact(array.dtype):
        raise UsageError(f"leaf {path!r} has dtype {array.dtype}. Pass numbers, or leave it out.")
    return array


def _of_tensor(tensor: Any) -> Array:
    """numpy has no bfloat16, and float32 holds each of its values."""
    if dtype_name(tensor.dtype) == "bfloat16":
        tensor = tensor.detach().float()
    array: Array = tensor.numpy(force=True)
    return array


def tensor_on(raw: Array, dtype: Any, shape: Sequence[int]) -> Any:
    """A tensor of this torch dtype, in the memory of these bytes."""
    torch = sys.modules["torch"]
    if not raw.size:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(raw).view(dtype).view(shape)


def like(leaf: Any, array: Array) -> Any:
    """A leaf of the same kind and on the same device. It may keep the array."""
    if type(leaf) is np.ndarray:
        return array
    if is_tensor(leaf):
        tensor = sys.modules["torch"].from_numpy(array)
        if leaf.is_cpu and tensor.dtype is leaf.dtype:
            return tensor
        return tensor.to(leaf.device, leaf.dtype if leaf.is_floating_point() else None)
    if is_jax_array(leaf):
        _refuse_narrowing(array)
        values = (
            weakly_typed(leaf)(array) if leaf.weak_type and leaf.dtype == array.dtype else array
        )
        return imported_jax().device_put(values, leaf.sharding if leaf.committed else None)
    if is_python_number(leaf):
        return array.item()
    if is_pandas(leaf):
        return type(leaf)(array)
    return array[()] if isinstance(leaf, np.generic) else array


def _refuse_narrowing(array: Array) -> None:
    """JAX would let the integers wrap."""
    dtype = imported_jax().dtypes.canonicalize_dtype(array.dtype)
    if dtype.kind in "iu" and dtype != array.dtype and (array.astype(dtype) != array).any():
        raise UsageError(
            f"the result does not fit {dtype}, which is the widest integer that JAX has here. Pass "
            "np.asarray(x), or turn jax_enable_x64 on."
        )


def write(leaf: Any, array: Array) -> None:
    """To an ndarray or a tensor."""
    if is_tensor(leaf):
        leaf.detach().copy_(sys.modules["torch"].from_numpy(array))
    else:
        leaf[...] = array


def can_hold_mean(leaf: Any, array: Array) -> bool:
    return is_inexact(array.dtype) and (isinstance(leaf, np.ndarray) or is_tensor(leaf))


def lies_in(leaf: Any, array: Array) -> bool:
    """Whether an array that was made of this ndarray or tensor is its memory, and no copy."""
    if isinstance(leaf, np.ndarray):
        return array.base is leaf or np.may_share_memory(leaf, array)
    return bool(leaf.is_cpu and leaf.data_ptr() == array.ctypes.data)


def refuse_overlap(places: Iterable[tuple[str, int, int]]) -> None:
    """Takes paths, addresses and bytes. One leaf's mean would be taken for the other's input."""
    ordered = sorted((start, nbytes, path) for path, start, nbytes in places if nbytes)
    for (start, nbytes, path), (next_start, _, other) in itertools.pairwise(ordered):
        if next_start < start + nbytes:
            raise UsageError(
                f"leaves {path!r} and {other!r} share memory, so they cannot both be averaged in "
                "place. Leave one out."
            )


def start_copies(leaves: Iterable[Any]) -> None:
    """Before several are read: JAX then copies them to the host together."""
    for leaf in leaves if imported_jax() else ():
        if is_jax_array(leaf) and not isinstance(leaf, imported_jax().core.Tracer):
            with contextlib.suppress(TypeError, RuntimeError):  # which `read` explains
                leaf.copy_to_host_async()


def weakly_typed(leaf: Any) -> Callable[[Array], Any]:
    """What makes a JAX array with the weak type of this one."""
    return functools.partial(_with_type_of(), imported_jax().lax.full_like(leaf, 0, shape=()))


@functools.cache
def _with_type_of() -> Any:
    """JAX has no public cast to a weak type, but an array keeps its type when it is set."""
    jax = imported_jax()
    return jax.jit(lambda zero, array: jax.numpy.broadcast_to(zero, array.shape).at[...].set(array))
