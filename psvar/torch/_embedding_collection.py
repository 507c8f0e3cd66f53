"""Many features, with one round trip forward and one backward."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import psvar
from psvar._adapting import wording
from psvar.torch._lookups import look_up, not_compiled
from psvar.torch._table_module import TableModule


def _arguments(given: Any) -> Any:
    """A DataLoader turns a tuple into a list."""
    are_several = isinstance(given, (tuple, list)) and given and isinstance(given[0], torch.Tensor)
    return given if are_several else [given]


class PlainCollection(nn.ModuleDict):  # type: ignore[misc]
    """What `unshard` makes of an `EmbeddingCollection`."""

    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: self[name](*_arguments(given)) for name, given in features.items()}


class EmbeddingCollection(nn.ModuleDict):  # type: ignore[misc]
    """A `ModuleDict` of `Embedding`s and `EmbeddingBag`s, which looks up all features at once.

    `modules` has one for each feature, and features may share one. Call it with a dict of some or
    all features, each with its ids or a tuple of its module's arguments. It returns a dict.

    >>> features = psvar.torch.EmbeddingCollection({
    ...     "user": psvar.torch.Embedding(None, 2, "users", optimizer=None, init=1),
    ...     "tags": psvar.torch.EmbeddingBag(None, 2, "tags", optimizer=None, init=3),
    ... })
    >>> features({"user": torch.tensor([7]), "tags": (torch.tensor([4, 5]), torch.tensor([0]))})
    {'user': tensor([[1., 1.]]), 'tags': tensor([[3., 3.]])}
    """

    __module__ = "psvar.torch"

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if not isinstance(module, TableModule):
            raise psvar.UsageError(
                f"the feature {name!r} has a {type(module).__qualname__} that is not over a "
                "table. Pass a psvar.torch.Embedding or psvar.torch.EmbeddingBag."
            )
        super().add_module(name, module)

    @not_compiled
    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if not isinstance(features, Mapping):
            raise psvar.UsageError(f"pass a dict of features, not a {type(features).__name__}.")
        lookups = []
        for name, given in features.items():
            if (module := self._modules.get(name)) is None:
                has = wording.names(list(self), like=str(name))
                raise psvar.UsageError(f"there is no feature {name!r}. The collection has {has}.")
            if len(arguments := _arguments(given)) > (most := module._most_inputs):
                raise psvar.UsageError(
                    f"the feature {name!r} has {len(arguments)} tensors, but its "
                    f"{type(module).__name__} takes at most {most}."
                )
            lookups.append(module._lookup(*arguments))
        return dict(zip(features, look_up(lookups), strict=True))
