"""Names an operation from its function and its arguments, so that none has to name itself."""

import functools
import inspect
import weakref
from typing import Any, NamedTuple

from psvar._node.context import Operation
from psvar._node.row_client import Fetch
from psvar._protocol.messages import Call
from psvar._protocol.placement import Spec
from psvar._trace.timeline import Activity
from psvar._worker.replica import Selection

_NAMES_SHOWN = 4
_LONGEST_SUBJECT = 120
# By function: what its work counts as at first, and once it has read. Any other is a "call".
_WORK = {
    "sync": ("push", "pull"),
    **dict.fromkeys(("push", "start_sync"), ("push", "push")),
    **dict.fromkeys(
        ("pull", "start_pull", "finish_pull", "finish_sync", "survey"), ("pull", "pull")
    ),
}
_PUBLIC_NAMES = {"leave": "shutdown", "depart": "shutdown"}


class Label(NamedTuple):
    at_first: Activity
    at_last: Activity


class Labels:
    def __init__(self) -> None:
        self._prefetched: weakref.WeakKeyDictionary[Fetch, str] = weakref.WeakKeyDictionary()

    def of(self, operation: Operation[Any]) -> Label:
        """The operation must not have started: its locals are then its arguments."""
        function, subject = getattr(operation, "__name__", "call"), ""
        for argument in inspect.getgeneratorlocals(operation).values():
            if isinstance(argument, Call):
                return _label(argument.kind, argument.name)
            subject = subject or self._name_of(argument)
        return _label(function, subject)

    def note_result(self, label: Label, result: object) -> None:
        if isinstance(result, Fetch):
            self._prefetched[result] = label.at_first.subject

    def _name_of(self, argument: object) -> str:
        if isinstance(argument, Selection):
            names = ", ".join([each.spec.name for each in argument.replicas[:_NAMES_SHOWN]])
            more = len(argument.replicas) - _NAMES_SHOWN
            return f"{names} and {more} more" if more > 0 else names
        if isinstance(argument, Fetch):
            return self._prefetched.get(argument, "")
        spec = getattr(argument, "spec", argument)
        return spec.name if isinstance(spec, Spec) else ""


@functools.lru_cache(maxsize=1024)  # slices then share their activities
def _label(function: str, subject: str) -> Label:
    subject = subject[:_LONGEST_SUBJECT]
    if function in _WORK:
        return Label(*(Activity(kind, subject) for kind in _WORK[function]))
    call = Activity("call", f"{_PUBLIC_NAMES.get(function, function)} {subject}".strip())
    return Label(call, call)
