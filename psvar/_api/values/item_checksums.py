"""Checksums by which workers compare the items of a `tasks` loop.

Data must be equal. Any other object may hold what is its process's own, such as a generator or a
file, so each of its attributes is a trait with checksums of its own, which the coordinator weighs.
"""

import array
import contextlib
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import numpy as np

from psvar._api.values import leaves
from psvar._api.values.structure import Path, Split, fold, split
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
        return walk.sums(items)[0], ()
    found = [walk.sums(item) for item in items]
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

    def sums(self, item: Any) -> _Sums:
        return fold(item, self._split, self._sums)

    def _split(self, item: Any, path: Path) -> Split | None:
        if isinstance(item, _PLAIN) or len(path) == _DEEPEST or (id(item), len(path)) in self._seen:
            return None
        if isinstance(item, np.ndarray):
            return Split("list", range(item.size), item.flat) if item.dtype.hasobject else None
        if leaves.is_tensor(item) and leaves.is_dense(item):
            return None
        if not (parts := split(item)):
            return Split("object", attributes := _attributes(item), attributes.values())
        if parts.kind in ("dict", "mapping"):  # whose keys count too, and in any order
            return Split("set", parts.keys, zip(parts.keys, parts.children, strict=True))
        return parts

    def _sums(self, item: Any, path: Path, parts: Split | None, found: list[_Sums]) -> _Sums:
        if isinstance(item, _PLAIN):
            text = hex(int(item)) if isinstance(item, (int, np.integer)) else ascii(str(item))
            return zlib.crc32(text.encode()), {}
        if (key := (id(item), len(path))) not in self._seen:
            self._seen[key] = item, _of_new(item, parts, found)
        return self._seen[key][1]


def _of_new(item: Any, parts: Split | None, found: list[_Sums]) -> _Sums:
    if leaves.is_tensor(item) and not parts:
        with contextlib.suppress(UsageError):
            item = leaves.read(item, "items")
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return zlib.crc32(item.tobytes()), {}
    if not parts or parts.kind == "object":
        named = zip(parts.keys if parts else (), found, strict=True)
        traits = {name: _joined([data, *rest.values()]) for name, (data, rest) in named}
        return zlib.crc32(ascii(type(item).__name__).encode()), traits
    if parts.kind.endswith("set"):
        found.sort(key=lambda sums: (sums[0], sorted(sums[1].items())))
    attributes: dict[str, int] = {}
    for name, checksum in (pair for _, some in found for pair in some.items()):
        attributes[name] = _joined([attributes.get(name, 0), checksum])
    return _joined(data for data, _ in found), attributes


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
