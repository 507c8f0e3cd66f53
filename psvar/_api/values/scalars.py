"""Lets a replay take a number, or a flat dict of them, as arrays."""

from typing import Any

import numpy as np

from psvar._data.tasks import Operands
from psvar._engine.replay import Replay

KINDS = float, int, np.float64, np.float32  # those that float64 holds, but for large integers


def signature(tree: Any) -> object:
    """What a replay of its numbers depends on. Any other tree has one that none is made for."""
    return (*tree, *map(type, tree.values())) if type(tree) is dict else type(tree)


def are_all(tree: Any) -> bool:
    if type(tree) is not dict:
        return type(tree) in KINDS
    return bool(tree) and all(type(k) is str and type(v) in KINDS for k, v in tree.items())


class Numbers:
    """They lie in the order of their keys, as the leaves of any tree do."""

    replay: Replay
    operands: Operands

    def __init__(self, tree: Any, gives_floats: bool) -> None:
        self._keys = list(tree) if type(tree) is dict else None
        order = sorted(self._keys or [""])
        self._places = [order.index(key) for key in self._keys or [""]]
        self.given = [type(tree[key] if self._keys else tree) for key in order]
        self._kinds = [float if gives_floats and kind is int else kind for kind in self.given]
        self.source, self.result = np.zeros((2, len(order)))
        self._source, self._result = self.source.data, self.result.data

    def put(self, tree: Any, limit: float) -> bool:
        """Returns False for an integer of that size or more."""
        if self._keys is None:
            if type(tree) is int and not -limit < tree < limit:
                return False
            self._source[0] = tree
            return True
        for place, number in zip(self._places, tree.values(), strict=True):
            if type(number) is int and not -limit < number < limit:
                return False
            self._source[place] = number
        return True

    def get(self) -> Any:
        kinds, result = self._kinds, self._result
        if self._keys is None:
            return kinds[0](result[0])
        return {
            key: kinds[at](result[at]) for key, at in zip(self._keys, self._places, strict=True)
        }
