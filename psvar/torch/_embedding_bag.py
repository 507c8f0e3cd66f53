"""Sums, means or maxima of bags of rows that live on the servers."""

from typing import Any

import torch
from torch import nn

import psvar
from psvar.optim import Optimizer
from psvar.torch._bags import Lookup, bounds_of, equal_offsets
from psvar.torch._lookups import look_up, not_compiled
from psvar.torch._table_module import TableModule


class EmbeddingBag(TableModule):
    """Like `nn.EmbeddingBag`, over a table. It takes offsets and per-sample weights as that does.

    Args:
        num_embeddings: The number of rows, or None for any 64-bit ids.
        embedding_dim: The width of a row.
        name: That of the table, which is the attribute `table`.
        optimizer: One of `psvar.optim`, which runs on the servers. With None the rows never change.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        include_last_offset: Whether the offsets end with the number of ids.
        options: Further ones of `psvar.torch.Embedding`. A `padding_idx` is left out of its bag.

    >>> tags = psvar.torch.EmbeddingBag(None, 1, "tags", optimizer=None, mode="sum", init=1)
    >>> tags(torch.tensor([7, 8, 9]), offsets=torch.tensor([0, 2, 2])).tolist()
    [[2.0], [0.0], [1.0]]
    """

    __module__ = "psvar.torch"
    _most_inputs = 3

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        name: str,
        *,
        optimizer: Optimizer | None,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise psvar.UsageError(f"mode={mode!r} is not known. Use 'sum', 'mean' or 'max'.")
        super().__init__(num_embeddings, embedding_dim, name, optimizer=optimizer, **options)
        self.mode, self.include_last_offset = mode, bool(include_last_offset)

    @not_compiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return look_up([self._lookup(input, offsets, per_sample_weights)])[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _lookup(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> Lookup:
        ids = self._ids(input)
        if problem := self._problem(ids.shape, offsets, per_sample_weights):
            raise psvar.UsageError(f"the bags of table {self.table.name!r} {problem}.")
        end = None
        if offsets is None:
            ids, offsets = ids.reshape(-1), equal_offsets(*ids.shape, ids.device)
        elif self.include_last_offset:
            offsets, end = offsets[:-1], offsets[-1:]
        bags = Lookup(self, ids, offsets, self.padding_idx, self.mode == "mean", end)
        if self.mode != "max" and per_sample_weights is None:
            return bags
        # These gradients depend on the rows. So torch pools them, from a row for each id.
        device = self._anchor.device
        starts, places = bounds_of([bags], device)[:-1], equal_offsets(len(ids), 1, device)
        weights = None if per_sample_weights is None else per_sample_weights.reshape(-1)

        def pool(rows: torch.Tensor) -> torch.Tensor:
            own, padding = places.clone(), None
            if self.padding_idx is not None:
                own.masked_fill_(ids.to(device) == self.padding_idx, padding := len(rows))
                rows = nn.functional.pad(rows, (0, 0, 0, 1))
            return nn.functional.embedding_bag(
                own, rows, starts, mode=self.mode, per_sample_weights=weights, padding_idx=padding
            )

        return Lookup(self, ids, places, self.padding_idx, finish=pool)

    def _problem(self, shape: tuple[int, ...], offsets: Any, weights: Any) -> str | None:
        if weights is not None and (self.mode != "sum" or getattr(weights, "shape", 0) != shape):
            return "take per_sample_weights only with mode='sum', as a tensor shaped like the ids"
        if len(shape) != 1 + (offsets is None):
            return "need ids with one axis and offsets, or ids with two axes and no offsets"
        if offsets is None:
            return None
        if getattr(offsets, "dtype", None) not in (torch.int32, torch.int64) or offsets.ndim != 1:
            return "need offsets that are a tensor of int64 or int32, with one axis"
        if self.include_last_offset and not len(offsets):
            return f"need offsets that end at the {shape[0]} ids"
        return None
