"""Times the stretches of an operation between its waits, and the user's code between operations."""

import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from psvar._protocol.calls import POLL, Operation, Result
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._runtime.interfaces import Label
from psvar._trace.gathering import Gathering
from psvar._trace.summary import Totals
from psvar._trace.timeline import COMPUTE, Activity, Slice, Timeline, slices_for_each

_LONGEST_SUBJECT = 120
# By call: what its work counts as at first, and once it has read. Any other is a "call".
_WORK = {"sync": ("push", "pull"), "push": ("push", "push"), "pull": ("pull", "pull")}
# A sync that has waited for one of these has nothing left to push.
_OTHER_WORKERS = ("step", "barrier")


class Tracer:
    def __init__(self, rank: int, membership: Membership, options: Options, greeting: Any) -> None:
        self._gathering = Gathering(rank, membership, options, greeting)
        self.finish = self._gathering.finish
        most_slices = slices_for_each(len(membership.workers)) if options.trace else 0
        self._timeline = Timeline(time.monotonic_ns(), most_slices)
        self._replay = 0, 0, 0.0  # its beginning, its step, and the seconds waited before it

    def follow(
        self, stats: Callable[[], Mapping[str, Any]] | None, waited: Callable[[], float]
    ) -> None:
        self._waited = waited
        if stats is None:
            self._timeline.present = Activity("serve")

        def own() -> tuple[Totals | None, list[Slice]]:
            spent, slices = self._timeline.until(time.monotonic_ns())
            return Totals.of(spent, stats()) if stats else None, slices

        self._gathering.follow(own)

    def observe(self, operation: Operation[Result], label: Label, step: int) -> Operation[Result]:
        """The same operation. Its time counts from now, as the driver may have to queue for it."""
        self._timeline.add(time.monotonic_ns(), COMPUTE, step)
        return self._follow(operation, label, step)

    def begin_replay(self, step: int) -> Callable[[Label, str], None]:
        self._replay = time.monotonic_ns(), step, self._waited()
        return self._end_replay

    def _end_replay(self, label: Label, cause: str) -> None:
        """Its sums and copies alternate with the waiting, and go to the last slice."""
        (began, step, waited), ended = self._replay, time.monotonic_ns()
        add, (first, last) = self._timeline.add, _phases(label)
        add(began, COMPUTE, step)
        if first is not last:
            add(began, first, step)
        if (idle := round(1e9 * (self._waited() - waited))) > 0:
            add(min(began + idle, ended), _waiting(first.subject, cause), step)
        add(ended, last, step)

    def _follow(self, operation: Operation[Result], label: Label, step: int) -> Operation[Result]:
        timeline, add, now = self._timeline, self._timeline.add, time.monotonic_ns
        waited, (first, last) = self._waited, _phases(label)
        work = timeline.present = first
        pushed_until = 0  # where the work was last interrupted, if it has not waited since
        is_one_pass = True
        try:
            while True:
                block = next(operation)
                is_one_pass = False
                if block is None or block is POLL:
                    yield block
                    pushed_until = now()
                    continue
                add(began := now(), work, step)
                pushed_until, waited_before = 0, waited()
                timeline.present = waiting = _waiting(work.subject, block.kind)
                try:
                    yield block
                finally:
                    # Sums and copies alternate with the waiting. They go to the next slice.
                    idle = min(round(1e9 * (waited() - waited_before)), now() - began)
                    add(began + max(idle, 0), waiting, step)
                    timeline.present = work
                if block.kind in _OTHER_WORKERS:
                    work = last
        except StopIteration as stop:
            result: Result = stop.value
            return result
        finally:
            operation.close()
            # A sync that never waits reads in its last stretch.
            if (is_one_pass or pushed_until) and work != last:
                add(pushed_until or now(), work, step)
            add(now(), last, step)
            timeline.present = COMPUTE


@functools.lru_cache(maxsize=1024)
def _waiting(subject: str, cause: str) -> Activity:
    return Activity("wait", subject, cause)


@functools.lru_cache(maxsize=1024)  # slices then share their activities
def _phases(label: Label) -> tuple[Activity, ...]:
    subject = label.subject[:_LONGEST_SUBJECT]
    if label.call in _WORK:
        return tuple(Activity(kind, subject) for kind in _WORK[label.call])
    return (Activity("call", f"{label.call} {subject}".strip()),) * 2
