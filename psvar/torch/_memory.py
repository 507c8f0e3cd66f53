"""Brings tensors, on any device, within reach of numpy."""

import numpy as np
import torch

import psvar
from psvar._adapting import Array as Array
from psvar._adapting import dtype_named

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# The dtype of a variable for each dtype of a tensor. psvar has no narrow integers.
SHARED_AS = {
    **{dtype: dtype for dtype in (*FLOATS, torch.complex64, torch.complex128, torch.int64)},
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), torch.int32),
}


def device() -> torch.device:
    """This worker's GPU, which it also makes the current one, or the CPU on a host without any.

    The workers of a host take its GPUs in turn, so several may get the same.

    >>> model = torch.nn.Linear(3, 1).to(psvar.torch.device())
    """
    place = psvar.local_id()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    chosen = torch.device("cuda", place % torch.cuda.device_count())
    torch.cuda.set_device(chosen)
    return chosen


def is_on_host(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cpu)


def as_array(tensor: torch.Tensor) -> Array:
    """The memory of a CPU tensor."""
    if tensor.dtype != torch.bfloat16:
        return np.asarray(tensor.detach().numpy())
    try:
        bfloat16 = dtype_named("bfloat16")
    except ImportError:
        raise psvar.UsageError("bfloat16 tensors need ml_dtypes: pip install ml_dtypes") from None
    array: Array = tensor.detach().view(torch.int16).numpy().view(bfloat16)
    return array


def as_tensor(array: Array) -> torch.Tensor:
    """The memory of an array."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def host_buffer(like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Room for a copy of `like`, pinned if that is on a GPU."""
    # A tensor that is made in inference mode could not be written outside it.
    with torch.inference_mode(False):
        return torch.empty_like(like, dtype=dtype, device="cpu", pin_memory=like.is_cuda)
