"""Sums the smallest variables on the way up the tree, so that they need no messages of their own.

The order is the same as in `fold`: an island's workers in turn, then each child's subtree.
"""

from collections.abc import Sequence

import numpy as np

from psvar._protocol.messages import Group, Push
from psvar._protocol.placement import Span
from psvar._protocol.steps import union
from psvar._runtime.context import Context
from psvar._store.dtypes import Array
from psvar._transport.base import Buffer


class TreeSum:
    """Works on island leaders. The sums stay in the banks until the step has closed."""

    def __init__(self, context: Context) -> None:
        self._directory = context.directory
        self._banks = context.store.banks
        self._children = context.children
        self._heard: dict[int, tuple[list[Span], Sequence[Buffer]]] = {}

    def spans(self, groups: Sequence[Group]) -> list[Span]:
        return self._spans(union(groups))

    def hear(self, child: int, groups: Sequence[Group], sums: Sequence[Buffer]) -> None:
        self._heard[child] = self.spans(groups), sums

    def add_up(self, pushes: Sequence[Push], groups: Sequence[Group]) -> list[Array]:
        banks = self._banks
        sums = []
        for segment, start, stop in self.spans(groups):
            sums.append(total := banks[segment].tree_sums[start:stop])
            total.fill(banks[segment].nothing)
        for rank, mask, weight in pushes:
            for segment, start, stop in self._spans(mask):
                bank = banks[segment]
                total = bank.tree_sums[start:stop]
                total += bank.weighted(rank, start, stop, weight)
        for child in self._children if self._heard else ():
            spans, buffers = self._heard.pop(child, ((), ()))
            for (segment, start, stop), buffer in zip(spans, buffers, strict=True):
                total = banks[segment].tree_sums[start:stop]
                total += np.frombuffer(buffer, total.dtype)
        return sums

    def apply(self, groups: Sequence[Group]) -> None:
        for mask, weight in groups:
            for segment, start, stop in self._spans(mask):
                bank = self._banks[segment]
                bank.apply(start, stop, bank.tree_sums[start:stop], weight)

    def _spans(self, mask: int) -> list[Span]:
        return self._directory.spans(mask & self._directory.tree_mask)
