"""Follows one rank through a job, and hands in what it saw."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from psvar._node.context import Operation, Result
from psvar._runtime.driver import pause
from psvar._trace.gathering import Gathering
from psvar._trace.recorder import Recorder
from psvar._trace.summary import Totals
from psvar._trace.timeline import Activity, Timeline, slices_for_each

if TYPE_CHECKING:
    from psvar._runtime.member import Member


class Tracer:
    def __init__(self, member: "Member", gathering: Gathering) -> None:
        self._member = member
        self._gathering = gathering
        self._drive = member.run
        most = slices_for_each(len(member.layout.workers)) if member.options.trace else 0
        self._timeline = Timeline(time.monotonic_ns(), most)
        self._recorder = Recorder(self._timeline, lambda: member.worker.steps)
        self._is_recording = member.is_worker
        self._thread: threading.Thread | None = None

    def run(self, operation: Operation[Result]) -> Result:
        return self._drive(self._recorder.observe(operation) if self._is_recording else operation)

    def finish_in_background(self, is_over: Callable[[], bool]) -> None:
        """For a worker that has left without waiting. The others must not wait for its script."""

        def hand_in_at_the_end() -> None:
            began = time.monotonic()
            while not is_over():
                pause(time.monotonic() - began)
            self._hand_in()

        self._is_recording = False
        self._thread = threading.Thread(target=hand_in_at_the_end, name="psvar-trace", daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Once the job is over."""
        if self._thread:
            self._thread.join()
        else:
            self._hand_in()

    def _hand_in(self) -> None:
        member, timeline = self._member, self._timeline
        if not member.is_worker:
            timeline.add(time.monotonic_ns(), Activity("serve"), 0)
        totals = Totals.of(timeline.spent, member.stats()) if member.is_worker else None
        self._gathering.finish(totals, timeline.take_slices(), member.has_failed)
