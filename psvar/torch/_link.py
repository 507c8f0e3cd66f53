"""Keeps one tensor of a model and the array of its variable alike."""

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import psvar
from psvar.torch import _memory
from psvar.torch._model_state import Entry, find, memory_of
from psvar.torch._staging import Staging


class Link:
    """The array is the tensor's own memory where that can be, and a staging buffer elsewhere.

    The tensor is looked up by name at each use, as the model may have moved or replaced it.
    """

    def __init__(
        self, model: nn.Module, entry: Entry, staging: Staging, before_load: Callable[[], None]
    ) -> None:
        self.names = entry.names
        self.before_load = before_load
        self.is_overwritten = False  # since the last pull, by something other than training
        self._model = model
        self._staging = staging
        self.tensor = tensor = entry.tensor  # as it was last looked up
        self._kind = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
        self._dtype = tensor.dtype
        if _memory.is_on_host(tensor) and _memory.SHARED_AS[tensor.dtype] == tensor.dtype:
            self.array = _memory.as_array(tensor)
            # The same memory in a storage of its own, which share_memory_() may swap out
            # without freeing what psvar writes to.
            for tied in map(self._find, self.names):
                tied.data = _memory.as_tensor(_memory.as_array(tied))
        else:
            buffer = _memory.host_buffer(tensor, _memory.SHARED_AS[tensor.dtype])
            self.array = _memory.as_array(buffer.copy_(tensor.detach()))
        self._host = _memory.as_tensor(self.array)
        self._load_hooks: list[RemovableHandle] = []
        self._watch_loads()

    def read(self) -> None:
        """Before psvar reads the array."""
        if not self._is_in_array(tensor := self.follow()):
            self._staging.copy(self._host, tensor)

    def write(self) -> None:
        """After psvar has written the array."""
        if self._is_in_array(tensor := self.follow()):
            # Autograd must refuse a backward pass whose forward pass saw the old values.
            torch.autograd.graph.increment_version(tensor)
        else:
            self._staging.copy(tensor, self._host)

    def _is_in_array(self, tensor: torch.Tensor) -> bool:
        return bool(
            tensor.data_ptr() == self._host.data_ptr() and tensor.stride() == self._host.stride()
        )

    def follow(self) -> torch.Tensor:
        """The tensor as it is now."""
        name, tensor = self.names[0], self._find(self.names[0])
        if tensor.shape != self._host.shape or tensor.dtype != self._dtype:
            raise psvar.UsageError(
                f"{name!r} was shared as {self._dtype} of shape {tuple(self._host.shape)}, but is "
                f"now {tensor.dtype} of shape {tuple(tensor.shape)}. Make that change before "
                f"sharing the model, or keep it local with exclude=[{name!r}]."
            )
        for other in self.names[1:]:
            if (tied := self._find(other)) is not tensor and memory_of(tied) != memory_of(tensor):
                raise psvar.UsageError(
                    f"{other!r} was shared as one with {name!r}, but is no longer tied to it. Tie "
                    "them again, or untie them before sharing the model."
                )
        if tensor is not self.tensor:
            self._adopt(tensor)
        return tensor

    def _find(self, name: str) -> torch.Tensor:
        tensor = find(self._model, name)
        if not isinstance(tensor, self._kind if name == self.names[0] else torch.Tensor):
            raise psvar.UsageError(
                f"{name!r} was shared, but has been removed from the model or is now computed. "
                "Prune, parametrize or rebuild the model before sharing it."
            )
        return tensor

    def _adopt(self, tensor: torch.Tensor) -> None:
        old, self.tensor = self.tensor, tensor
        if self._is_in_array(old) and not self._is_in_array(tensor):
            old.data = old.detach().clone()  # whoever still uses it must not see the pulls
        if self._kind is nn.Parameter:  # to replace a buffer is an ordinary way to update it
            self.is_overwritten = True
            self._watch_loads()

    def _watch_loads(self) -> None:
        while self._load_hooks:
            self._load_hooks.pop().remove()
        for name in self.names:
            parent, _, leaf = name.rpartition(".")
            owner: Any = find(self._model, parent) if parent else self._model
            self._load_hooks.append(owner.register_load_state_dict_pre_hook(_OnLoad(self, leaf)))


class _OnLoad:
    """A hook of load_state_dict, which a pickled or copied model does not take along."""

    __slots__ = ("_leaf", "_link")

    def __init__(self, link: Link, leaf: str) -> None:
        self._link, self._leaf = link, leaf

    def __call__(self, _: nn.Module, state: Container[str], prefix: str, *__: object) -> None:
        if prefix + self._leaf in state:
            self._link.before_load()
            self._link.is_overwritten = True

    def __reduce__(self) -> tuple[Callable[..., object], tuple[str, str]]:
        # "".format takes any arguments, does nothing, and loads where psvar is not installed.
        return getattr, ("", "format")
