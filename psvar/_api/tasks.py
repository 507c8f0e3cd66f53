"""`tasks`: hands the items of a sequence out to the workers, one at a time."""

import sys
from collections.abc import Iterator
from typing import Any

from psvar._api import arguments
from psvar._api.context import Context, beside_overlap
from psvar._api.values import item_checksums
from psvar._errors import UsageError
from psvar._protocol.messages import Items
from psvar._runtime import sites
from psvar._runtime.options import is_integer


class TaskLoop(Iterator[Any]):
    def __init__(self, context: Context, items: Any, name: str | None) -> None:
        context.refuse_on_observer("tasks")
        self._context = context
        self._items = _as_sequence(items)
        self._name = "" if name is None else arguments.name(name)
        self._has_ended = False
        label = f"name={self._name!r}" if self._name else ""
        agreed = Items(label, len(self._items), *item_checksums.of(self._items))
        hides_changes = bool(context.declared.hooks or context.declared.waiting)
        self._request = context.session.tasks.begin(agreed, sites.caller(), hides_changes)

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
    items = range(items) if is_integer(items) and items >= 0 else items
    if isinstance(items, range) and items[sys.maxsize :]:
        raise UsageError(f"tasks takes at most {sys.maxsize} items. Let each stand for many.")
    has_places = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    # What has keys takes a place for a label, as a dict or a pandas Series does.
    if not has_places or hasattr(items, "keys") or getattr(items, "ndim", 1) == 0:
        raise UsageError(
            f"tasks takes a count or a sequence, not {items!r:.60}. Pass a list that has the same "
            "order on every worker, as sorted() gives."
        )
    return items
