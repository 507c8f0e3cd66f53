"""Pools the bags of many features at once, and sums their gradients by key.

Everything is a bag: an `Embedding` has one id in each, and padding is left out. The compiled core
does the work for float32 on the CPU. Its twin here, on torch operations, serves any device and
dtype: it makes the ids distinct where they are, so that only distinct rows come and go.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import psvar
from psvar._adapting import batches, storage
from psvar.torch import _memory
from psvar.torch._memory import as_array


class Lookup(NamedTuple):
    """One feature's bags."""

    module: Any  # a TableModule
    ids: Tensor  # with one axis
    offsets: Tensor  # where each bag begins
    padding: int | None
    is_mean: bool = False
    end: Tensor | None = None  # the last offset, where the caller gives one
    finish: Callable[[Tensor], Tensor] | None = None  # makes the module's output of the bags'


@functools.lru_cache(maxsize=16)
def equal_offsets(count: int, size: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) * size


def bounds_of(lookups: Sequence[Lookup], device: torch.device) -> Tensor:
    """Where each bag begins among all ids, and the last one ends. It waits for the device once."""
    ends = [0, *itertools.accumulate(each.ids.numel() for each in lookups)]
    offsets = [each.offsets.to(device, torch.int64) for each in lookups]
    bounds = torch.cat(torch._foreach_add([*offsets, equal_offsets(1, 0, device)], ends))
    firsts = bounds[
        torch.tensor([0, *itertools.accumulate(map(Tensor.numel, offsets))], device=device)
    ]
    falls = (bounds[1:] < bounds[:-1]).sum()[None]
    given = [each for each in lookups if each.end is not None]
    found = torch.cat([firsts, falls, *(each.end.to(device) for each in given)])  # type: ignore[union-attr]
    if found.tolist() == [*ends, 0, *(each.ids.numel() for each in given)]:
        return bounds
    for each in lookups[:-1]:
        bounds_of([each], device)
    wrong = lookups[-1]
    raise psvar.UsageError(
        f"the bags of table {wrong.module.table.name!r} need offsets that begin at 0, never fall, "
        f"and {'do not pass' if wrong.end is None else 'end at'} the {len(wrong.ids)} ids."
    )


class Bags:
    """Those of features whose tables and outputs are alike. A table's features are adjacent."""

    def __init__(self, lookups: Sequence[Lookup]) -> None:
        self.modules = [each.module for each in lookups]
        self.counts = [each.offsets.numel() for each in lookups]
        self._like, self._is_mean = self.modules[0]._anchor, lookups[0].is_mean
        self._paddings = [each.padding for each in lookups]
        device, table = self._like.device, self.modules[0].table
        self._bounds = bounds_of(lookups, device)
        # A copy, as the caller may reuse its tensors before the backward pass.
        self._ids = torch.cat([each.ids.to(device) for each in lookups]).long()
        self._sizes = [each.ids.numel() for each in lookups]
        if any(padding is not None for padding in self._paddings):
            self._drop_padding()
        sizes: dict[psvar.Table, int] = {}
        for module, size in zip(self.modules, self._sizes, strict=True):
            sizes[module.table] = sizes.get(module.table, 0) + size
        if core := storage.core(table):
            core.use_threads(torch.get_num_threads())
        is_plain = self._like.dtype == torch.float32 and table.dtype == np.float32
        self._core = core if is_plain and _memory.is_on_host(self._like) else None
        given = self._ids, list(sizes.values())
        ids, counts, places = (*given, ...) if self._core else _distinct(*given)
        self.keys = batches.route(list(sizes), ids.cpu().numpy(), counts)
        self._places = torch.from_numpy(self.keys.route.places).to(device)[places]

    def reading(self, keeps_rows: bool) -> tuple[batches.Read, Tensor]:
        """What to read, and where to: the pooled bags, or else the distinct rows."""
        if self._core and not keeps_rows:
            out = self._empty(sum(self.counts))
            return batches.Read(self.keys, out.numpy(), self._bounds.numpy(), self._is_mean), out
        dtype, is_pinned = self.modules[0]._waiting.dtype, self._like.is_cuda
        shape = len(self.keys.route.keys), self.modules[0].embedding_dim
        out = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
        return batches.Read(self.keys, as_array(out)), out

    def pooled(self, rows: Tensor) -> Tensor:
        """From the distinct rows."""
        # torch keeps pinned memory from being reused before its copy has ended.
        rows = rows.to(self._like.device, non_blocking=self._like.is_cuda).to(self._like.dtype)
        return self._averaged(_sums(rows, self._places, self._bounds[:-1]))

    def for_gradients(self, are_used: Sequence[bool]) -> "Bags":
        """Only these features, and no padding."""
        if all(are_used) and self._paddings == [each.padding_idx for each in self.modules]:
            return self
        pairs = zip(self._ids.split(self._sizes), self._bounds[:-1].split(self.counts), strict=True)
        lookups = [
            Lookup(module, ids, bounds - bounds[:1], module.padding_idx, self._is_mean)
            for module, (ids, bounds) in zip(self.modules, pairs, strict=True)
        ]
        return Bags(list(itertools.compress(lookups, are_used)))

    def changes(self, gradients: Sequence[Tensor]) -> Tensor:
        """Minus the gradient of each distinct row, from those of the features' bags."""
        if self._core:
            out = self._empty(len(self.keys.route.keys))
            parts = [
                (g if g.stride(1) == 1 else g.contiguous()).numpy(force=True) for g in gradients
            ]
            bags = self.keys.route.first, self.keys.route.places, self._bounds.numpy()
            self._core.spread_bags(out.numpy(), None, tuple(parts), *bags, self._is_mean)
            return out
        # Each key is a bag of gradients. Unlike atomic additions, that sums in a fixed order.
        negated = self._averaged(torch.cat([each.detach() for each in gradients]).neg_())
        places, order = self._places.sort(stable=True)
        owners = torch.searchsorted(self._bounds, order, right=True) - 1
        keys = torch.arange(len(self.keys.route.keys), device=places.device)
        return _sums(negated, owners, torch.searchsorted(places, keys))

    def _empty(self, rows: int) -> Tensor:
        return torch.empty(rows, self.modules[0].embedding_dim, dtype=torch.float32, device="cpu")

    def _averaged(self, sums: Tensor) -> Tensor:
        return sums.div_(self._bounds.diff().clamp_(min=1)[:, None]) if self._is_mean else sums

    def _drop_padding(self) -> None:
        is_real = torch.ones_like(self._ids, dtype=torch.bool)
        parts = zip(self._ids.split(self._sizes), is_real.split(self._sizes), strict=True)
        for (ids, out), padding in zip(parts, self._paddings, strict=True):
            if padding is not None:
                torch.ne(ids, padding, out=out)
        before = nn.functional.pad(is_real.cumsum(0), (1, 0))
        self._ids, self._bounds = self._ids[is_real], before[self._bounds]
        self._sizes = before[[0, *itertools.accumulate(self._sizes)]].diff().tolist()


def _distinct(ids: Tensor, sizes: list[int]) -> tuple[Tensor, list[int], Tensor]:
    """Each table's distinct ids, how many those are, and each id's place among them all."""
    keys, places = torch.unique(ids, return_inverse=True)
    if len(sizes) == 1:
        return keys, [len(keys)], places
    span, counts = max(len(keys), 1), torch.tensor(sizes, device=ids.device)
    owners = torch.repeat_interleave(counts, output_size=len(ids))
    pairs, places = torch.unique(owners * span + places, return_inverse=True)
    ends = torch.searchsorted(pairs, torch.arange(len(sizes) + 1, device=ids.device) * span)
    return keys[pairs % span], ends.diff().tolist(), places


def _sums(rows: Tensor, places: Tensor, offsets: Tensor) -> Tensor:
    if not len(places):
        return rows.new_zeros(len(offsets), rows.shape[1])
    return nn.functional.embedding_bag(places, rows, offsets, mode="sum").to(rows.dtype)
