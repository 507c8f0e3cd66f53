"""Checksums by which workers compare the items of a `tasks` loop.

Data must be equal. Any other object may hold what is its process's own, such as a generator or a
file, so each of its attributes is a trait with checksums of its own, which the coordinator weighs.
"""

import argparse
import array
import contextlib
import dataclasses
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Set
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from psvar._api.values import leaves
from psvar._errors import UsageError
from psvar._protocol.messages import Trait

_DEEPEST = 8
_PLAIN = int, float, complex, str, bytes, range, PurePath, np.generic
# That of an item's data, and those of the attributes of its objects, by their names.
_Sums = tuple[int, dict[str, int]]


def of(items: Any) -> tuple[int, tuple[Trait, ...]]:
    """The checksum of the data, and the traits in which these items differ from each other."""
    walk = _Walk()
    if not (isinstance(items, list | tuple | deque) or getattr(items, "dtype", None) == np.object_):
        return walk.sums(items, _DEEPEST)[0], ()
    found = [walk.sums(item, _DEEPEST) for item in items]
    columns = defaultdict(list)
    for _, attributes in found:
        for name, checksum in attributes.items():
            columns[name].append(checksum)
    traits = (
        Trait(name, _joined(column), _joined(sorted(column)))
        for name, column in sorted(columns.items())
        if len(set(column)) > 1
    )
    return _joined(data for data, _ in found), tuple(traits)


class _Walk:
    def __init__(self) -> None:
        # Many items may hold one large array. Each is kept, so that its id is not used again.
        self._seen: dict[tuple[int, int], tuple[Any, _Sums]] = {}

    def sums(self, item: Any, depth: int) -> _Sums:
        if isinstance(item, _PLAIN):
            return zlib.crc32(
                b"%x" % int(item)
                if isinstance(item, int | np.integer)
                else ascii(str(item)).encode()
            ), {}
        if (key := (id(item), depth)) not in self._seen:
            self._seen[key] = item, self._of_new(item, depth)
        return self._seen[key][1]

    def _of_new(self, item: Any, depth: int) -> _Sums:
        if leaves.is_tensor(item):
            with contextlib.suppress(UsageError):  # a sparse one counts as any object
                item = leaves.read(item, "items")
        if isinstance(item, np.ndarray) and not item.dtype.hasobject:
            return zlib.crc32(item.tobytes()), {}
        kind = zlib.crc32(ascii(type(item).__name__).encode())
        if not depth:
            return kind, {}
        if (parts := _parts_of_data(item)) is None:
            named = ((name, self.sums(part, depth - 1)) for name, part in _attributes(item).items())
            return kind, {name: _joined([data, *rest.values()]) for name, (data, rest) in named}
        found = [self.sums(part, depth - 1) for part in parts]
        if isinstance(item, Mapping | Set | SimpleNamespace | argparse.Namespace):
            found.sort(key=lambda sums: (sums[0], sorted(sums[1].items())))
        attributes: dict[str, int] = {}
        for name, checksum in (pair for _, some in found for pair in some.items()):
            attributes[name] = _joined([attributes.get(name, 0), checksum])
        return _joined(data for data, _ in found), attributes


def _parts_of_data(item: Any) -> Iterable[Any] | None:
    if isinstance(item, list | tuple | deque | Set):
        return item
    if isinstance(item, np.ndarray):
        return item.flat
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name) for field in dataclasses.fields(item) if field.compare]
    if isinstance(item, SimpleNamespace | argparse.Namespace):
        return vars(item).items()
    return item.items() if isinstance(item, Mapping) else None


def _attributes(item: Any) -> dict[str, Any]:
    """What pickle would take of it. A function or a class has only its name."""
    try:
        if name := getattr(item, "__qualname__", None):
            cells = [cell.cell_contents for cell in getattr(item, "__closure__", None) or ()]
            return {"name": name, "variables": (cells, getattr(item, "__defaults__", None))}
        arguments, state = [*item.__reduce_ex__(2), None][1:3]
    except Exception:  # a class's own methods may raise anything
        arguments, state = (), getattr(item, "__dict__", None)
    if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):  # with __slots__
        state = (state[0] if isinstance(state[0], dict) else {}) | state[1]
    attributes = state if isinstance(state, dict) else {"state": state}
    return {str(name): part for name, part in attributes.items()} | {"arguments": arguments}


def _joined(checksums: Iterable[int]) -> int:
    return zlib.crc32(array.array("I", checksums))
