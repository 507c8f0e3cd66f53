"""Packs any value into a short message and large parts, for `broadcast` and `allgather`."""

import contextlib
import importlib
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._api.values import leaves
from psvar._data.dtypes import Array, DType
from psvar._errors import UsageError

_SMALL = 4 << 10  # bytes, up to which a pickle or an array stays in the message
_PLAIN_DTYPES = {np.dtype(char) for char in "?bBhHiIlLefdFD"}


def pack(x: Any, detaches: bool = False) -> tuple[bytes, list[Array]]:
    """The message is a pickle of the parts' sizes, a few bytes, and a lone array's form."""
    lone = x
    if type(x) is not np.ndarray and leaves.is_tensor(x):
        x = x.detach() if detaches else x
        if _is_plain(x) and not x.requires_grad:
            with contextlib.suppress(TypeError):  # numpy lacks its dtype
                lone = x.numpy(force=True)
    if type(lone) is np.ndarray and (dtype := lone.dtype) in _PLAIN_DTYPES:
        form = dtype.char, lone.shape, lone is not x
        if lone.nbytes <= _SMALL:
            return pickle.dumps(((), bytearray(lone.data), form), 5), []
        return pickle.dumps(((lone.nbytes,), None, form), 5), [lone.ravel().view(np.uint8)]
    if type(x) in (bool, int, float):  # as making a pickler takes longer than their exchange
        return pickle.dumps(((), pickle.dumps(x), None), 5), []
    file, parts = io.BytesIO(), list[Array]()

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > _SMALL:
            parts.append(np.frombuffer(buffer.raw(), np.uint8))
        return not is_large

    try:
        _Pickler(file, 5, buffer_callback=is_kept_inside).dump(x)
    except Exception as error:  # a class's own methods may raise anything
        raise UsageError(
            f"x cannot be sent, as it does not pickle: {error}. Pass the data that it is made of."
        ) from None
    is_inside = is_kept_inside(pickle.PickleBuffer(file.getbuffer()))
    sizes = tuple(map(len, parts))
    return pickle.dumps((sizes, file.getvalue() if is_inside else None, None), 5), parts


def unpack(message: tuple[Any, ...], parts: Sequence[Array], sender: int) -> Any:
    """Takes the message as it unpickles. The result may keep the parts, which are writable."""
    _, data, form = message
    if form:
        dtype, shape, is_tensor = form
        array = np.ndarray(shape, dtype, parts[0] if parts else data)
        return importlib.import_module("torch").from_numpy(array) if is_tensor else array
    try:
        return pickle.loads(data or parts[-1].data, buffers=parts)
    except (AttributeError, ImportError) as error:
        raise UsageError(
            f"the value of worker {sender} cannot be rebuilt here: {error}. Define its class on "
            "every worker."
        ) from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, array: Any) -> Any:
        """Offers an array's bytes as one buffer, whatever its dtype and strides."""
        if leaves.is_tensor(array) and _is_plain(array):
            # torch would pickle all of the storage that a slice lies in.
            flat = array.detach().resolve_conj().resolve_neg().reshape(-1)
            raw = (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(
                sys.modules["torch"].uint8
            )
            return _rebuild_tensor, (raw.numpy(), array.dtype, array.shape, array.requires_grad)
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return NotImplemented
        raw = np.ravel(array).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # which is slow
        return _rebuild_array, (pickle.PickleBuffer(raw.data), dtype, array.shape)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is sys.modules["torch"].Tensor and leaves.is_dense(tensor)
    return bool(is_dense and tensor.is_cpu and tensor.numel() and not vars(tensor))


def _rebuild_array(raw: Any, dtype: DType | str, shape: tuple[int, ...]) -> Array:
    if not memoryview(raw).nbytes:
        return np.empty(shape, dtype)
    array = np.frombuffer(raw, dtype).reshape(shape)
    return array if array.flags.writeable else array.copy()


def _rebuild_tensor(raw: Array, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    return leaves.tensor_on(raw, dtype, shape).requires_grad_(requires_grad)
