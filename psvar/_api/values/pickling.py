"""Packs any value into flat arrays of bytes, for `broadcast` and `allgather`."""

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from psvar._data.dtypes import Array, DType
from psvar._errors import UsageError

# Up to this size, a value travels with the barrier's own messages.
SMALL = 4 << 10


def pack(x: Any) -> list[memoryview]:
    """The pickle, and then the bytes of each array that is not small."""
    structure, buffers = io.BytesIO(), list[pickle.PickleBuffer]()

    def is_kept_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes > SMALL:
            buffers.append(buffer)
        return not is_large

    try:
        _Pickler(structure, 5, buffer_callback=is_kept_inside).dump(x)
    except Exception as error:  # a class's own methods may raise anything
        raise UsageError(
            f"x cannot be sent, as it does not pickle: {error}. Pass the data that it is made of."
        ) from None
    return [structure.getbuffer(), *map(pickle.PickleBuffer.raw, buffers)]


def unpack(parts: Iterable[Any], sender: int) -> Any:
    """The result may keep the parts, which are writable."""
    structure, *buffers = parts
    try:
        return pickle.loads(structure, buffers=buffers)
    except (AttributeError, ImportError) as error:
        raise UsageError(
            f"the value of worker {sender} cannot be rebuilt here: {error}. Define its class on "
            "every worker."
        ) from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, array: Any) -> Any:
        """Offers an array's bytes as one buffer, whatever its dtype and strides."""
        torch = sys.modules.get("torch")
        if torch and type(array) is torch.Tensor and _is_plain(array, torch):
            # torch would pickle all of the storage that a slice lies in.
            flat = array.detach().resolve_conj().resolve_neg().reshape(-1)
            raw = (flat if flat.stride() == (1,) else flat.new_empty(len(flat)).copy_(flat)).view(
                torch.uint8
            )
            return _rebuild_tensor, (raw.numpy(), array.dtype, array.shape, array.requires_grad)
        if type(array) is not np.ndarray or array.dtype.hasobject:
            return NotImplemented
        raw = np.ravel(array).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)
        dtype = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype  # which is slow
        return _rebuild_array, (pickle.PickleBuffer(raw.data), dtype, array.shape)


def _is_plain(tensor: Any, torch: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return bool(is_dense and tensor.is_cpu and tensor.numel() and not vars(tensor))


def _rebuild_array(raw: Any, dtype: DType | str, shape: tuple[int, ...]) -> Array:
    if not memoryview(raw).nbytes:
        return np.empty(shape, dtype)
    array = np.frombuffer(raw, dtype).reshape(shape)
    return array if array.flags.writeable else array.copy()


def _rebuild_tensor(raw: Array, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    tensor = sys.modules["torch"].from_numpy(raw).view(dtype).reshape(shape)
    return tensor.requires_grad_(requires_grad)
