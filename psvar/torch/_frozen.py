"""Frozen parameters, which are sent once and are no variables."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import psvar
from psvar.torch._memory import Array
from psvar.torch._model_state import Entry, memory_of


def send(entries: Iterable[Entry], prefix: str, root: int) -> None:
    """Copies them from worker `root` to all, in barriers. An observer keeps its own."""
    for entry in () if psvar.is_observer() else entries:
        tensor, is_root = entry.tensor.detach(), psvar.worker_id() == root
        # Calls match by name, so this one also compares the workers' shapes.
        call = f"frozen {prefix}{entry.names[0]}, {tensor.dtype} of shape {tuple(tensor.shape)}"
        received: Any = psvar.broadcast(_bytes(tensor) if is_root else None, root, name=call)
        if not is_root:
            tensor.copy_(torch.from_numpy(received).view(tensor.dtype).view(tensor.shape))


class Frozen:
    """A record of the tensors that no variable covers, at a time when all workers had the same."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.checksum = 0  # of all, in which a tied tensor counts once
        self.checksums: dict[str, int] = {}
        self._marks = {name: _mark(tensor) for name, tensor in tensors.items()}
        by_memory = {}
        for name, tensor in tensors.items():
            if (memory := memory_of(tensor)) not in by_memory:
                by_memory[memory] = zlib.crc32(raw := _bytes(tensor).data)
                self.checksum = zlib.crc32(raw, self.checksum)
            self.checksums[name] = by_memory[memory]

    def written(self, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """Those that are new, or that torch has written since they were last marked."""
        return [name for name, tensor in tensors.items() if self._marks.get(name) != _mark(tensor)]

    def mark(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._marks |= {name: _mark(tensor) for name, tensor in tensors.items()}


def _mark(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _bytes(tensor: torch.Tensor) -> Array:
    packed = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    array: Array = packed.view(-1).view(torch.uint8).numpy()
    return array
