"""Tells which arrays lie on this worker's GPU, and starts the backend at the first of them."""

import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

from psvar._api.values import leaves
from psvar._api.values.structure import is_jax_array
from psvar._runtime.process import warn
from psvar._runtime.session import Session

if TYPE_CHECKING:
    from psvar._api.torch_backend import TorchBackend

# As torch and JAX call it. Tests put "cpu" in both places.
TORCH_DEVICE, JAX_PLATFORM = "cuda", "gpu"
_FREE_MEMORY_FOR_RINGS = 1 / 32


def as_tensor(session: Session, leaf: Any) -> Any:
    """The leaf's own memory as a dense and real tensor on a GPU, or None."""
    if leaves.is_tensor(leaf):
        is_dense = leaf.device.type == TORCH_DEVICE and leaves.is_dense(leaf)
        return leaf.detach() if is_dense and not leaf.is_complex() else None
    is_wanted = session.options.on_device and not session.membership.min_workers
    if not (is_wanted and is_jax_array(leaf) and _can_lend(leaf)):
        return None
    torch = _torch_for_jax(session.rank.number == session.membership.workers[0])
    return torch and torch.from_dlpack(leaf)


def _can_lend(leaf: Any) -> bool:
    jax = sys.modules["jax"]
    if isinstance(leaf, jax.core.Tracer) or leaf.is_deleted():
        return False
    is_float = jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating) and leaf.dtype.itemsize > 1
    return is_float and [device.platform for device in leaf.devices()] == [JAX_PLATFORM]


@functools.cache
def _torch_for_jax(warns: bool) -> Any:
    """JAX cannot let another process reach its memory, so torch runs the kernels."""
    try:
        torch = importlib.import_module("torch")
        if torch.get_device_module(TORCH_DEVICE).is_available():
            return torch
        cause = f"torch {torch.__version__} cannot use the card"
    except (ImportError, OSError) as error:  # as when JAX has loaded other CUDA libraries
        cause = f"torch cannot be imported ({error})"
    if warns:
        warn(
            f"JAX's GPU arrays are averaged in host memory, which is slower, as {cause}. Install "
            "torch for JAX's version of CUDA, or set PSVAR_ON_DEVICE=0."
        )
    return None


def backend_for(session: Session, device: Any) -> "TorchBackend | None":
    """None if the worker already uses another card, or may be lost."""
    from psvar._api.torch_backend import TorchBackend

    if session.membership.min_workers:  # no sum may rest on a worker's card
        return None
    rings = session.rank.executor.rings
    if not rings.is_in_use:
        new = TorchBackend(device)
        rings.use(new, int(new.free_bytes() * _FREE_MEMORY_FOR_RINGS))
    backend = rings.backend
    return backend if isinstance(backend, TorchBackend) and backend.device == device else None


def mark_for_call(session: Session, backend: "TorchBackend", waits: bool) -> Any:
    """A call that waits sleeps here, where it wakes at once, and not later between polls."""
    ready = backend.mark_callers_work()
    if waits and session.membership.size > 1:
        ready.event.synchronize()
    return ready
