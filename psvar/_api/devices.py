"""Tells which arrays lie on this worker's GPU, and starts the backend at the first of them."""

import sys
from typing import TYPE_CHECKING, Any

from psvar._api.values import leaves
from psvar._api.values.structure import is_jax_array
from psvar._runtime.session import Session

if TYPE_CHECKING:
    from psvar._api.torch_backend import TorchBackend

# As torch and JAX call it. Tests put "cpu" in both places.
TORCH_DEVICE, JAX_PLATFORM = "cuda", "gpu"


def as_tensor(leaf: Any) -> Any:
    """The leaf's own memory as a dense and real tensor on a GPU, or None."""
    torch = sys.modules.get("torch")
    if leaves.is_tensor(leaf):
        is_dense = leaf.device.type == TORCH_DEVICE and torch and leaf.layout == torch.strided
        return leaf.detach() if is_dense and not leaf.is_complex() else None
    if torch and is_jax_array(leaf) and _can_lend(leaf):
        return torch.from_dlpack(leaf)
    return None


def _can_lend(leaf: Any) -> bool:
    jax, torch = sys.modules["jax"], sys.modules["torch"]
    if isinstance(leaf, jax.core.Tracer) or leaf.weak_type or leaf.is_deleted():
        return False
    platforms = [device.platform for device in leaf.devices()]
    is_float = jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating) and leaf.dtype.itemsize > 1
    has_device = torch.get_device_module(TORCH_DEVICE).is_available()
    return platforms == [JAX_PLATFORM] and is_float and has_device


def backend_for(session: Session, device: Any) -> "TorchBackend | None":
    """None if the worker already uses another card, or may be lost."""
    from psvar._api.torch_backend import TorchBackend

    if session.membership.min_workers:  # no sum may rest on a worker's card
        return None
    rings = session.rank.executor.rings
    if not rings.is_in_use:
        rings.use(TorchBackend(device))
    backend = rings.backend
    return backend if isinstance(backend, TorchBackend) and backend.device == device else None


def mark_for_call(session: Session, backend: "TorchBackend", waits: bool) -> Any:
    """A call that waits sleeps here, where it wakes at once, and not later between polls."""
    ready = backend.mark_callers_work()
    if waits and session.membership.size > 1:
        ready.event.synchronize()
    return ready
