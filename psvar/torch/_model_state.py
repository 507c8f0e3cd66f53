"""Lists the tensors of a model that can be shared, with tied ones together."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import nn

import psvar
from psvar.torch._memory import SHARED_AS


@dataclass
class Entry:
    """A tensor under all its names. The first one names its variable."""

    names: list[str]
    tensor: torch.Tensor
    is_parameter: bool
    is_trained: bool = False

    @property
    def is_frozen(self) -> bool:
        return self.is_parameter and not self.is_trained


def find(model: nn.Module, name: str) -> object:
    """What a dotted name stands for now, or None."""
    try:
        return attrgetter(name)(model)
    except AttributeError:
        return None


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors over the same elements, such as a matrix and its transpose."""
    layout = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(layout)


class ModelState:
    def __init__(self, model: nn.Module, exclude: str | Iterable[str]) -> None:
        self._model = model
        names = list(exclude) if isinstance(exclude, list | tuple | set) else [exclude]
        for name in names:
            parent, _, leaf = name.rpartition(".") if isinstance(name, str) else ("", "", "")
            if not hasattr(find(model, parent) if parent else model, leaf):
                raise psvar.UsageError(
                    f"exclude holds {name!r}, which names no parameter, buffer or submodule of "
                    "the model. Pass a list of names as in model.state_dict()."
                )
        self._excluded = tuple(f"{name}." for name in names)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        """Each name and tensor that does not stay local, and whether it is a parameter."""
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        for name, tensor in *parameters.items(), *self._model.named_buffers(remove_duplicate=False):
            is_parameter = name in parameters
            if f"{name}.".startswith(self._excluded):
                continue
            if nn.parameter.is_lazy(tensor) or (
                tensor.numel() and (is_parameter or tensor.dtype != torch.bool)
            ):
                yield name, tensor, is_parameter

    def is_persistent(self, buffer: str) -> bool:
        parent, _, leaf = buffer.rpartition(".")
        return leaf not in self._model.get_submodule(parent)._non_persistent_buffers_set

    def entries(self) -> list[Entry]:
        found: dict[Hashable, Entry] = {}
        for name, tensor, is_parameter in self.tensors():
            if problem := _obstacle(tensor, is_parameter):
                raise psvar.UsageError(
                    f"{name!r} {problem}, or keep it local with exclude=[{name!r}]."
                )
            entry = found.setdefault(memory_of(tensor), Entry([], tensor, is_parameter))
            entry.names.append(name)
            entry.is_trained |= is_parameter and tensor.requires_grad
        return list(found.values())


def _obstacle(tensor: torch.Tensor, is_parameter: bool) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is lazy, and has no shape yet. Run a batch through the model first"
    if tensor.is_meta:
        return "is on the meta device, and has no values. Give it some first"
    if tensor.layout != torch.strided:
        return f"has layout {tensor.layout}, which cannot be shared. Make it dense"
    if any(
        step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        return "is expanded, so its elements cannot be written one by one. Clone it"
    if tensor.dtype not in SHARED_AS and (tensor.requires_grad or not is_parameter):
        return f"has dtype {tensor.dtype}, which cannot be shared. Convert it"
    return None
