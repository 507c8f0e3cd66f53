"""All that a rank has worked out for calls that may come again."""

from collections.abc import Hashable
from typing import Any, TypeVar

Kept = TypeVar("Kept")

_BYTES_OF_A_PART = 1 << 10  # of Python's objects, for a task, a leaf or a variable
_MOST_BYTES = 32 << 20


class PlanCache(dict[Hashable, Any]):
    """A key has all that its plan depends on, so no plan goes out of date.

    The cache starts afresh when it is full. It always has room for eight of its largest plans.
    """

    _bytes = _largest = 0

    def keep(self, key: Hashable, plan: Kept, parts: int, buffer_bytes: int = 0) -> Kept:
        nbytes = (parts + 1) * _BYTES_OF_A_PART + buffer_bytes
        self._largest = max(self._largest, nbytes)
        self._bytes += nbytes
        if self._bytes > _MOST_BYTES + 8 * self._largest:
            self.clear()
            self._bytes = nbytes
        self[key] = plan
        return plan
