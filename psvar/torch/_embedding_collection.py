"""Many features, with one round trip forward and one backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import psvar
from psvar._adapting import wording
from psvar.torch._embedding import Embedding
from psvar.torch._embedding_bag import EmbeddingBag
from psvar.torch._lookups import look_up, not_compiled


def _arguments(given: Any) -> Any:
    """A DataLoader turns a tuple into a list."""
    are_several = isinstance(given, (tuple, list)) and given and isinstance(given[0], torch.Tensor)
    return given if are_several else [given]


def _can_fuse(module: nn.Module) -> bool:
    """A subclass's own forward pass, or a hook, needs a call."""
    is_ours = type(module).forward in (Embedding.forward, EmbeddingBag.forward)
    return is_ours and not (module._forward_hooks or module._forward_pre_hooks)


@not_compiled
def _fused(modules: Any, given: dict[str, Any]) -> dict[str, torch.Tensor]:
    lookups = [modules[name]._lookup(*arguments) for name, arguments in given.items()]
    return dict(zip(given, look_up(lookups), strict=True))


class EmbeddingCollection(nn.ModuleDict):  # type: ignore[misc]
    """A `ModuleDict` of `Embedding`s and `EmbeddingBag`s, which looks up all features at once.

    `modules` has one for each feature, and features may share one. Call it with a dict of some or
    all features, each with its ids or a tuple of its module's arguments. It returns a dict.
    The modules may be torch's own, which are looked up at once after `psvar.torch.shard`.

    >>> features = psvar.torch.EmbeddingCollection({
    ...     "user": psvar.torch.Embedding(None, 2, "users", optimizer=None, init=1),
    ...     "tags": psvar.torch.EmbeddingBag(None, 2, "tags", optimizer=None, init=3),
    ... })
    >>> features({"user": torch.tensor([7]), "tags": (torch.tensor([4, 5]), torch.tensor([0]))})
    {'user': tensor([[1., 1.]]), 'tags': tensor([[3., 3.]])}
    """

    __module__ = "psvar.torch"

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not isinstance(module, (Embedding, EmbeddingBag, nn.Embedding, nn.EmbeddingBag)):
            raise psvar.UsageError(
                f"the feature {name!r} has a {type(module).__qualname__} that is no embedding. "
                "Pass an Embedding or EmbeddingBag, of psvar.torch or of torch.nn."
            )
        super().add_module(name, module)

    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if not isinstance(features, Mapping):
            raise psvar.UsageError(f"pass a dict of features, not a {type(features).__name__}.")
        inputs = {name: _arguments(given) for name, given in features.items()}
        for name, arguments in inputs.items():
            if (module := self._modules.get(name)) is None:
                has = wording.names(list(self), like=str(name))
                raise psvar.UsageError(f"there is no feature {name!r}. The collection has {has}.")
            if _can_fuse(module) and len(arguments) > (most := module._most_inputs):
                raise psvar.UsageError(
                    f"the feature {name!r} has {len(arguments)} tensors, but its "
                    f"{type(module).__name__} takes at most {most}."
                )
        fused = {name: each for name, each in inputs.items() if _can_fuse(self[name])}
        found = _fused(self, fused) if fused else {}
        return {n: found[n] if n in found else self[n](*each) for n, each in inputs.items()}
