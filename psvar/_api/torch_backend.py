"""A device's kernels, as torch operations on a stream of their own. Importing this loads torch."""

import contextlib
import functools
import inspect
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from psvar._data.device.backend import DeviceArrays, Refused
from psvar._data.dtypes import Array
from psvar._runtime.locks import new_lock


class Mark(NamedTuple):
    event: Any

    def is_done(self) -> bool:
        return bool(self.event.query())


class TorchBackend:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock: Any = new_lock()
        self.card = f"{device} {torch.cuda.get_device_name(device)}" if self._is_cuda else "cpu"
        self._runtime = torch.get_device_module(device)
        self._stream = _own_stream(device)

    @property
    def _is_cuda(self) -> bool:
        return bool(self.device.type == "cuda")

    def on_card(self) -> contextlib.AbstractContextManager[object]:
        """Makes it the thread's current one."""
        return torch.cuda.device(self.device) if self._is_cuda else contextlib.nullcontext()

    @contextlib.contextmanager
    def _on_stream(self, inference: bool) -> Iterator[None]:
        # A new thread is on card 0. To leave the stream would switch back, and set that card up.
        with self.on_card(), self._runtime.stream(self._stream), torch.inference_mode(inference):
            yield

    # On the user's stream

    def mark_callers_work(self) -> Mark:
        return self._mark(self._runtime.current_stream(self.device))

    def hand_back(self) -> None:
        """The user's later work follows all kernels that have been launched."""
        self._runtime.current_stream(self.device).wait_stream(self._stream)

    def keep(self, tensor: Tensor) -> None:
        """If the user lets it go, torch must not reuse its memory before the kernels have ended."""
        if self._is_cuda:
            tensor.record_stream(self._stream)

    # Memory

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self.device)[0]) if self._is_cuda else 0

    def empty(self, size: int, dtype: str) -> Tensor:
        with self._on_stream(inference=False):
            return torch.empty(size, dtype=getattr(torch, dtype), device=self.device)

    def view(self, raw: Tensor, dtype: str) -> Tensor:
        return raw.view(getattr(torch, dtype))

    def pinned(self, nbytes: int) -> Array:
        """torch keeps it for the next call."""
        room = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)
        return np.asarray(room.numpy())

    def export(self, array: Tensor) -> bytes:
        try:
            with self.launching():
                return pickle.dumps(reduce_tensor(array))
        except RuntimeError as error:
            raise Refused(str(error).partition("\n")[0]) from None

    def open(self, handle: Any) -> Tensor:
        """On this worker's own card, whose kernels then reach another's memory or are refused."""
        rebuild, values = pickle.loads(handle)
        named = inspect.signature(rebuild).bind(*values).arguments
        try:
            with self._on_stream(inference=False):
                return rebuild(**named | {"storage_device": self.device.index})
        except RuntimeError as error:
            with contextlib.suppress(RuntimeError):  # or the owner would warn at its exit
                counter = named["ref_counter_handle"], named["ref_counter_offset"]
                torch.UntypedStorage._release_ipc_counter_cuda(*counter)
            raise Refused(str(error).partition("\n")[0]) from None

    # Kernels

    def launching(self) -> contextlib.AbstractContextManager[None]:
        """Inference mode may write to any tensor, whichever thread launches."""
        return self._on_stream(inference=True)

    def copy(self, targets: DeviceArrays, sources: DeviceArrays) -> None:
        # In older torch, CUDA's kernel writes every target as if it had the first one's dtype.
        alike: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for target, source in zip(targets, sources, strict=True):
            some_targets, their_sources = alike.setdefault((target.dtype, source.dtype), ([], []))
            some_targets.append(target)
            their_sources.append(source)
        for lists in alike.values():
            torch._foreach_copy_(*lists)

    def add(self, targets: DeviceArrays, terms: DeviceArrays) -> None:
        torch._foreach_add_(targets, terms)

    def subtract(self, targets: DeviceArrays, values: DeviceArrays, bases: DeviceArrays) -> None:
        if all(value.dtype == targets[0].dtype for value in values):
            torch._foreach_copy_(targets, values)
            torch._foreach_sub_(targets, bases)
        else:
            self.copy(targets, torch._foreach_sub(values, bases))

    def multiply(self, target: Tensor, factor: float) -> None:
        target.mul_(factor)

    def divide(self, target: Tensor, divisor: float) -> None:
        # Given a number, CUDA would multiply by its reciprocal.
        target.div_(target.new_full((), divisor))

    def download(self, target: Array, source: Tensor) -> None:
        _bytes_of(target).copy_(source.view(torch.uint8), non_blocking=True)

    def upload(self, target: Tensor, source: Array) -> None:
        target.view(torch.uint8).copy_(_bytes_of(source), non_blocking=True)

    def check_finite(self, arrays: DeviceArrays) -> Callable[[], bool]:
        largest = torch.stack(torch._foreach_norm(arrays, float("inf")))
        answer, mark = largest.isfinite().all().to("cpu", non_blocking=True), self.mark()

        def wait() -> bool:
            mark.event.synchronize()
            return bool(answer)

        return wait

    def mark(self) -> Mark:
        return self._mark(self._stream)

    def follow(self, mark: Any) -> None:
        mark.event.wait(self._stream)

    def drain(self) -> None:
        self.mark().event.synchronize()

    def _mark(self, stream: Any) -> Mark:
        event = self._runtime.Event()
        event.record(stream)
        return Mark(event)


@functools.cache
def _own_stream(device: torch.device) -> Any:
    """One for all jobs of a process, as torch reuses freed memory only on the same stream."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _bytes_of(array: Array) -> Tensor:
    return torch.from_numpy(array.view(np.uint8))
