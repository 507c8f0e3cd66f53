"""The forward and backward pass of any number of table modules, with one pull and one push."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import psvar
from psvar._adapting import batches, storage
from psvar.torch import _hooks, _recomputation
from psvar.torch._bags import Bags, Lookup
from psvar.torch._waiting_gradients import WaitingGradients, hand_out, send

Method = TypeVar("Method")

# torch.compile would trace into psvar, and take its numpy calls for tensor operations.
not_compiled: Callable[[Method], Method] = torch.compiler.disable


def look_up(lookups: Sequence[Lookup]) -> list[Tensor]:
    _hooks.install()
    anchors = [each.module._anchor for each in lookups]
    alike: dict[Hashable, dict[psvar.Table, list[int]]] = {}
    for place, (each, anchor) in enumerate(zip(lookups, anchors, strict=True)):
        table, output = each.module.table, (anchor.device, anchor.dtype, anchor.requires_grad)
        kind = batches.likeness(table), output, each.is_mean
        alike.setdefault(kind, {}).setdefault(table, []).append(place)
    places = [[place for its in tables.values() for place in its] for tables in alike.values()]
    groups = [Bags([lookups[place] for place in its]) for its in places]
    # Where only some modules train, their pushes make the rows.
    trains = torch.is_grad_enabled() and all(anchor.requires_grad for anchor in anchors)
    pooled = _pooled(groups, trains and all(each.module.training for each in lookups))
    order = [place for its in places for place in its]
    outputs = _Outputs.apply(groups, pooled, *(anchors[place] for place in order))
    found = dict(zip(order, outputs, strict=True))
    return [
        each.finish(found[place]) if each.finish else found[place]
        for place, each in enumerate(lookups)
    ]


def _pooled(groups: list[Bags], create: bool) -> list[Tensor]:
    regions = _recomputation.running_regions()
    rows = {bags: _recomputation.recall(bags.keys, regions) for bags in groups}
    reads = {bags: bags.reading(bool(regions)) for bags in groups if rows[bags] is None}
    if reads:
        _read([read for read, _ in reads.values()], create)
    pooled = []
    for bags, known in rows.items():
        read, out = reads.get(bags, (None, known))
        _recomputation.remember(bags.keys, out, regions)
        pooled.append(out if read and read.bounds is not None else bags.pooled(out))
    return pooled


def _read(reads: list[batches.Read], create: bool) -> None:
    if not _recomputation.is_in_backward():
        _hooks.Backward.is_scaled = False  # which an exception in that pass would have left set
    elif pushed := [t for each in reads for t in each.keys.tables if storage.is_pushed(t)]:
        raise psvar.UsageError(
            f"table {pushed[0].name!r} is asked during a backward pass for ids that no "
            "checkpointed forward pass has looked up. That would end its step, and see newer rows. "
            "Let the checkpointed function pick the same ids each time, or look them up outside it."
        )
    batches.read(reads[0].keys.tables[0], reads, create)


class _Outputs(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, groups: list[Bags], pooled: list[Tensor], *anchors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.groups = groups
        ctx.set_materialize_grads(False)  # an output that the loss ignores pushes nothing
        # Views of one tensor could not be changed in place.
        splits = map(torch.unsafe_split_with_sizes, pooled, (bags.counts for bags in groups))
        outputs = [each for split in splits for each in split]
        pairs = zip(outputs, anchors, strict=True)
        ctx.mark_non_differentiable(*(out for out, anchor in pairs if not anchor.requires_grad))
        return tuple(outputs)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        left = iter(gradients)
        due: dict[WaitingGradients, None] = {}
        for bags in ctx.groups:
            own = [next(left) for _ in bags.modules]
            are_used = [
                gradient is not None and module._waiting.anchor.requires_grad
                for module, gradient in zip(bags.modules, own, strict=True)
            ]
            if any(are_used):
                used = bags.for_gradients(are_used)
                changes = used.changes(
                    [g for g, is_used in zip(own, are_used, strict=True) if is_used]
                )
                tables = dict.fromkeys(module._waiting for module in used.modules)
                hand_out(list(tables), used.keys, changes, _hooks.Backward.is_scaled)
                due |= tables
        send([each for each in due if each.update == "backward"])
        return (None,) * (2 + len(gradients))
