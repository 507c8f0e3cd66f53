"""An average whose leaves lie on the worker's GPU. A few that do not are brought there."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from psvar._api import devices
from psvar._api.values import flat_arrays, leaves
from psvar._data.device.operands import DeviceOperands, Operand
from psvar._data.tasks import Operands
from psvar._protocol.calls import ArraySpec, Leaf
from psvar._runtime.session import Session

if TYPE_CHECKING:
    from psvar._api.torch_backend import TorchBackend

# The dtype in which the host has each, as other workers may have their leaves there.
_ON_HOST = {"float16": "float16", "bfloat16": "float32", "float32": "float32", "float64": "float64"}


class _Part(NamedTuple):
    leaf: Any
    tensor: Any
    source: Any  # flat, like the target
    target: Any
    is_guest: bool = False  # whether `tensor` is a copy of a leaf that the device cannot reach


class DeviceLeaves:
    def __init__(
        self,
        backend: "TorchBackend",
        parts: dict[str, _Part],
        inplace: bool,
        device: DeviceOperands,
    ) -> None:
        self._backend, self._parts, self._inplace = backend, parts, inplace
        parts = dict(sorted(parts.items()))
        self.forms: tuple[Leaf, ...] = tuple(
            (path, tuple(part.tensor.shape), leaves.dtype_name(part.tensor.dtype))
            for path, part in parts.items()
        )
        self.specs = tuple(map(_spec, parts.values()))
        self.operands = Operands({}, {}, device)

    @classmethod
    def of(
        cls,
        session: Session,
        found: Mapping[str, Any],
        inplace: bool,
        wait: bool,
        is_mean: bool = True,
    ) -> "DeviceLeaves | None":
        """None unless the device can take the tree. The host then says what is wrong with it."""
        lent = {path: devices.as_tensor(session, leaf) for path, leaf in found.items()}
        tensors = {path: tensor for path, tensor in lent.items() if tensor is not None}
        places = {tensor.device for tensor in tensors.values()}
        others = {path: leaf for path, leaf in found.items() if path not in tensors}
        has_jax = not all(leaves.is_tensor(found[path]) for path in tensors)
        if len(places) != 1 or (inplace and (others or has_jax)):
            return None
        if (guests := _guests(others, tensors)) is None:
            return None
        for tensor in (tensors := tensors | guests).values():
            is_float = leaves.dtype_name(tensor.dtype) in _ON_HOST
            if (inplace or tensor.is_floating_point()) and not is_float:
                return None
        if not (backend := devices.backend_for(session, *places)):
            return None
        parts = {
            path: _part(found[path], tensors[path], inplace, wait)._replace(is_guest=path in guests)
            for path in found
        }
        if inplace:
            leaves.refuse_overlap(
                (path, part.source.data_ptr(), part.source.nbytes) for path, part in parts.items()
            )
        for part in parts.values() if not wait else ():
            backend.keep(part.target)
        operands = [Operand(parts[p].source, parts[p].target, is_mean) for p in sorted(parts)]
        ready = devices.mark_for_call(session, backend, wait)
        if has_jax and not wait:
            ready.event.synchronize()  # the copies are made, so JAX can have its arrays back
        rings = session.rank.executor.rings
        return cls(backend, parts, inplace, DeviceOperands(rings, operands, ready))

    def put(self, _found: list[Any]) -> Operands:
        return self.operands

    def get(self, _found: object, _operands: object, has_weight: bool) -> list[Any]:
        """In the order of the tree."""
        self._backend.hand_back()
        made, for_jax = {}, {}
        for path, (leaf, tensor, source, target, is_guest) in self._parts.items():
            made[path] = (target if has_weight else target.copy_(source)).view(tensor.shape)
            if is_guest:
                made[path] = leaves.like(leaf, leaves.read(made[path], path))
            elif self._inplace and target.data_ptr() != tensor.data_ptr():
                tensor.copy_(made[path])
            elif not leaves.is_tensor(leaf):
                for_jax[path] = made[path]
        made |= self._as_jax_arrays(for_jax) if for_jax else {}
        return list(made.values())

    def _as_jax_arrays(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """In JAX's own memory, as each library orders a reuse only behind its own kernels."""
        jax = sys.modules["jax"]
        self._backend.drain()  # as JAX may free the sources at once
        with self._backend.on_card():  # torch exports from no other
            lent = {path: jax.numpy.from_dlpack(tensor) for path, tensor in tensors.items()}
        copies = {path: array.copy() for path, array in lent.items()}
        for path, copy in copies.items():
            if (leaf := self._parts[path].leaf).weak_type:
                copies[path] = leaves.weakly_typed(leaf)(copy)
        jax.block_until_ready(copies)
        return copies


def _guests(others: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any] | None:
    """Copies on the card, unless it is cheaper to bring the tensors to the host."""
    nbytes = sum(getattr(leaf, "nbytes", 0) for leaf in others.values())
    if nbytes > sum(tensor.nbytes for tensor in tensors.values()):
        return None
    torch, guests = sys.modules["torch"], {}
    for path, leaf in others.items():
        array = flat_arrays.read(leaf, path)
        if array.dtype.char not in "?bBhHiIlLefd" or not array.dtype.isnative:
            return None
        dtype = leaf.dtype if leaves.is_tensor(leaf) else None
        place = next(iter(tensors.values())).device
        guests[path] = torch.from_numpy(np.array(array)).to(place, dtype, non_blocking=True)
    return guests


def _part(leaf: Any, tensor: Any, inplace: bool, wait: bool) -> _Part:
    source = (tensor if tensor.is_floating_point() else tensor.double()).contiguous().view(-1)
    if inplace or source.data_ptr() != tensor.data_ptr():
        return _Part(leaf, tensor, source, source)
    if not wait:  # the caller may change its tensor meanwhile, or donate its JAX array
        copy = source.clone()
        return _Part(leaf, copy.view(tensor.shape), copy, copy)
    return _Part(leaf, tensor, source, source.new_empty(len(source)))


def _spec(part: _Part) -> ArraySpec:
    name = leaves.dtype_name(part.source.dtype)
    return ArraySpec(len(part.source), _ON_HOST[name] if leaves.is_tensor(part.leaf) else name)
