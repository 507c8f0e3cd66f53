"""Sums the smallest variables on the way up the tree, so that they need no messages of their own.

The order is the same as in `fold`: an island's workers in turn, then each child's subtree.
"""

import functools
from collections.abc import Sequence

import numpy as np

from psvar._node.context import Context
from psvar._protocol.messages import Group, Push
from psvar._store.bank import Bank
from psvar._store.dtypes import Array
from psvar._transport.base import Buffer

# A bank, the first element of a span and its end, the span's sum, and its values.
_Part = tuple[Bank, int, int, Array, Array]


class TreeSum:
    """Works on island leaders. The sums stay in the banks until the step has closed."""

    def __init__(self, context: Context) -> None:
        self.parts = functools.lru_cache(maxsize=64)(self._parts)
        self._directory = context.directory
        self._banks = context.store.banks
        self._children = context.children
        self._heard: dict[int, tuple[int, Sequence[Buffer]]] = {}

    def hear(self, child: int, mask: int, sums: Sequence[Buffer]) -> None:
        self._heard[child] = mask, sums

    def add_up(self, pushes: Sequence[Push], mask: int) -> list[Array]:
        sums = []
        for bank, _, _, total, _ in self.parts(mask):
            sums.append(total)
            total.fill(bank.nothing)
        for rank, pushed, weight in pushes if sums else ():
            for bank, start, stop, total, _ in self.parts(pushed):
                total += bank.weighted(rank, start, stop, weight)
        for child in self._children:
            if child in self._heard:
                pushed, buffers = self._heard.pop(child)
                for place, (_, _, _, total, _) in enumerate(self.parts(pushed)):
                    total += np.frombuffer(buffers[place], total.dtype)
        return sums

    def apply(self, groups: Sequence[Group]) -> None:
        for mask, weight in groups:
            for bank, start, stop, total, _ in self.parts(mask):
                bank.apply(start, stop, total, weight)

    def values(self, mask: int) -> list[Array]:
        return [part[-1] for part in self.parts(mask)]

    def mirror(self, mask: int, buffers: Sequence[Buffer]) -> None:
        for place, (_, _, _, _, values) in enumerate(self.parts(mask)):
            values[...] = np.frombuffer(buffers[place], values.dtype)

    def _parts(self, mask: int) -> list[_Part]:
        parts = []
        for segment, start, stop in self._directory.spans(mask & self._directory.tree_mask):
            bank = self._banks[segment]
            parts.append((bank, start, stop, bank.tree_sums[start:stop], bank.values[start:stop]))
        return parts
