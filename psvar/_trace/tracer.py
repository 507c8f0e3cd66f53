"""Follows one rank through a job, and hands in what it saw."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._trace.gathering import Gathering, prepare_gathering
from psvar._trace.recorder import Recorder
from psvar._trace.summary import Totals
from psvar._trace.timeline import Activity, Slice, Timeline, slices_for_each


def make_tracer(
    rank: int, membership: Membership, options: Options, handshake: Any
) -> "Tracer | None":
    if gathering := prepare_gathering(rank, membership, options, handshake):
        return Tracer(gathering, slices_for_each(len(membership.workers)) if options.trace else 0)
    return None


class Tracer:
    def __init__(self, gathering: Gathering, most_slices: int) -> None:
        self._gathering = gathering
        self._timeline = Timeline(time.monotonic_ns(), most_slices)
        self._recorder = recorder = Recorder(self._timeline)
        self.observe, self.begin_replay = recorder.observe, recorder.begin_replay
        self.finish = gathering.finish

    def follow(
        self, stats: Callable[[], Mapping[str, Any]] | None, waited: Callable[[], float]
    ) -> None:
        self._recorder.waited = waited
        if stats is None:
            self._timeline.present = Activity("serve")

        def own() -> tuple[Totals | None, list[Slice]]:
            spent, slices = self._timeline.until(time.monotonic_ns())
            return Totals.of(spent, stats()) if stats else None, slices

        self._gathering.follow(own)
