"""Tensors as the bytes that MPI moves, and the arithmetic of reductions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import psvar
from psvar._adapting import Array

# torch's name, psvar's, and the function
_OPS = {
    "SUM": ("sum", torch.add), "AVG": ("mean", torch.add), "PRODUCT": ("product", torch.mul),
    "MIN": ("min", torch.minimum), "MAX": ("max", torch.maximum),
    "BAND": ("and", torch.bitwise_and), "BOR": ("or", torch.bitwise_or),
    "BXOR": ("xor", torch.bitwise_xor),
}  # fmt: skip
_FUNCTIONS = dict(_OPS.values())
_NAMES = {getattr(dist.ReduceOp, theirs).value: ours for theirs, (ours, _) in _OPS.items()}
_PLAIN = torch.Tensor, torch.nn.Parameter


class _Memory:
    """`Tensor.numpy` would leave the storage unresizable for good, and FSDP resizes it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, data = tensor, (tensor.data_ptr(), False)
        self.__array_interface__ = {"data": data, "shape": (tensor.nbytes,), "typestr": "|u1"}


class Staging:
    """The host memory of one call. A tensor's own is used where it can be."""

    def __init__(self) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def read(self, tensor: torch.Tensor) -> Array:
        return self.bytes_of(tensor, is_written=False)

    def room(self, tensor: torch.Tensor) -> Array:
        return self.bytes_of(tensor, is_read=False)

    def bytes_of(
        self, tensor: torch.Tensor, is_read: bool = True, is_written: bool = True, dtype: Any = None
    ) -> Array:
        if tensor.layout != torch.strided:
            raise psvar.UsageError("a sparse tensor can only be summed by all_reduce, as COO.")
        if not tensor.numel():
            return np.empty(0, np.uint8)
        is_lazy = type(tensor) not in _PLAIN or tensor.is_conj() or tensor.is_neg()
        if is_lazy or dtype or not (tensor.is_cpu and tensor.is_contiguous()):
            host = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
            if is_read:
                host.copy_(tensor.detach())
            elif tensor.is_cuda:  # the copy back may be on another stream
                torch.cuda.current_stream(tensor.device).synchronize()
            self._copies += [(tensor, host)] * is_written
            tensor = host
        elif not tensor.data_ptr():
            raise psvar.UsageError("the tensor has no memory: its storage has been freed.")
        return np.asarray(_Memory(tensor))

    def copy_back(self) -> None:
        for tensor, host in self._copies:
            with torch.inference_mode(tensor.is_inference()):  # this may be any thread
                tensor.detach().copy_(host)


def op_name(op: Any, dtype: torch.dtype) -> str:
    kind = getattr(op, "op", op)
    if not (name := _NAMES.get(kind.value)):
        raise psvar.UsageError(f"psvar's backend has no op {kind.name}. It has {', '.join(_OPS)}.")
    if (
        (name in ("and", "or", "xor") and (dtype.is_floating_point or dtype.is_complex))
        or (name in ("min", "max") and dtype.is_complex)
        or (name == "mean" and dtype == torch.bool)
    ):
        raise psvar.UsageError(f"the op {name!r} has no meaning for a tensor of {dtype}.")
    return name


def fold(raw: Array, others: Sequence[Array], op: str, dtype: torch.dtype) -> None:
    """Combines the others into `raw`. Half floats are rounded once."""
    if not (len(raw) and others):
        return
    total = result = torch.frombuffer(raw, dtype=dtype)
    if dtype in (torch.float16, torch.bfloat16) and (len(others) > 1 or op == "mean"):
        total = result.float()
    for other in others:
        _FUNCTIONS[op](total, torch.frombuffer(other, dtype=dtype), out=total)
    if op == "mean":
        is_inexact = dtype.is_floating_point or dtype.is_complex
        total.div_(len(others) + 1, rounding_mode=None if is_inexact else "trunc")
    if total is not result:
        result.copy_(total)
