"""Times the stretches of an operation between its waits, and the user's code between operations."""

import functools
import time
from collections.abc import Callable

from psvar._protocol.calls import POLL, Operation, Result
from psvar._runtime.interfaces import Label
from psvar._trace.labels import Phases, phases_of
from psvar._trace.timeline import COMPUTE, Activity, Timeline

# A sync that has waited for one of these has nothing left to push.
_OTHER_WORKERS = ("step", "barrier")


class Recorder:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.waited: Callable[[], float] = float
        self._replay = 0, 0, 0.0  # its beginning, its step, and the seconds waited before it

    def observe(self, operation: Operation[Result], label: Label, step: int) -> Operation[Result]:
        """The same operation. Its time counts from now, as the driver may have to queue for it."""
        self._timeline.add(time.monotonic_ns(), COMPUTE, step)
        return self._follow(operation, phases_of(label), step)

    def begin_replay(self, step: int) -> Callable[[Label, str], None]:
        self._replay = time.monotonic_ns(), step, self.waited()
        return self._end_replay

    def _end_replay(self, label: Label, cause: str) -> None:
        """Its sums and copies alternate with the waiting, and go to the last slice."""
        (began, step, waited), ended = self._replay, time.monotonic_ns()
        add, (first, last) = self._timeline.add, phases_of(label)
        add(began, COMPUTE, step)
        if first is not last:
            add(began, first, step)
        if (idle := round(1e9 * (self.waited() - waited))) > 0:
            add(min(began + idle, ended), _waiting(first.subject, cause), step)
        add(ended, last, step)

    def _follow(self, operation: Operation[Result], phases: Phases, step: int) -> Operation[Result]:
        timeline, add, now = self._timeline, self._timeline.add, time.monotonic_ns
        waited = self.waited
        work = timeline.present = phases.at_first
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
                    work = phases.at_last
        except StopIteration as stop:
            result: Result = stop.value
            return result
        finally:
            operation.close()
            # A sync that never waits reads in its last stretch.
            if (is_one_pass or pushed_until) and work != phases.at_last:
                add(pushed_until or now(), work, step)
            add(now(), phases.at_last, step)
            timeline.present = COMPUTE


@functools.lru_cache(maxsize=1024)
def _waiting(subject: str, cause: str) -> Activity:
    return Activity("wait", subject, cause)
