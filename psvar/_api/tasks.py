"""`tasks`: hands the items of a sequence out to the workers, one at a time."""

import argparse
import contextlib
import dataclasses
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from psvar._api import arguments, leaves
from psvar._api.context import Context, beside_overlap
from psvar._errors import UsageError
from psvar._protocol.messages import Items
from psvar._runtime import sites
from psvar._runtime.options import is_integer

_DEEPEST = 8


class TaskLoop(Iterator[Any]):
    def __init__(self, context: Context, items: Any, name: str | None) -> None:
        context.refuse_on_observer("tasks")
        self._context = context
        self._items = _as_sequence(items)
        self._name = "" if name is None else arguments.name(name)
        self._has_ended = False
        label = f"name={self._name!r}" if self._name else ""
        agreed = Items(label, len(self._items), _checksum(self._items, 0, _DEEPEST))
        self._request = context.session.tasks.begin(agreed, sites.caller())

    def __next__(self) -> Any:
        if self._has_ended or (place := self._take()) is None:
            self._has_ended = True
            raise StopIteration
        return self._items[place]

    @beside_overlap
    def _take(self) -> int | None:
        context, tasks = self._context, self._context.session.tasks
        if context.overlap and context.session.membership.min_workers:
            if (place := context.run(tasks.ask(self._request), "tasks", self._name)) is not None:
                return place
            context.merge_overlap()  # for the barrier that ends the loop
        return context.run(tasks.take(self._request), "tasks", self._name)


def _as_sequence(items: Any) -> Any:
    if is_integer(items) and items >= 0:
        return range(items)
    has_places = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    # What has keys takes a place for a label, as a dict or a pandas Series does.
    if not has_places or hasattr(items, "keys") or getattr(items, "ndim", 1) == 0:
        raise UsageError(
            f"tasks takes a count or a sequence, not {items!r:.60}. Pass a list that has the same "
            "order on every worker, as sorted() gives."
        )
    return items


def _checksum(item: Any, start: int, depth: int) -> int:
    """Of all that reads alike in every process. Any other object counts by its class."""
    if leaves.is_tensor(item):
        with contextlib.suppress(UsageError):  # a sparse one counts by its class
            item = leaves.read(item, "items")
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return zlib.crc32(item.tobytes(), start)
    if isinstance(item, np.ndarray):
        item = list(item.flat)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        item = [getattr(item, field.name) for field in dataclasses.fields(item) if field.compare]
    elif isinstance(item, SimpleNamespace | argparse.Namespace):
        item = vars(item)
    if isinstance(item, Mapping) and depth:
        return zlib.crc32(
            str(sum(_checksum(pair, 0, depth) for pair in item.items())).encode(), start
        )
    if isinstance(item, list | tuple | deque) and depth:
        for part in item:
            start = _checksum(part, start, depth - 1)
        return start
    is_plain = isinstance(item, int | float | complex | str | bytes | range | PurePath | np.generic)
    return zlib.crc32(f"{item if is_plain else type(item).__name__!a},".encode(), start)
