"""Puts the times of hosts whose clocks differ on one axis."""

import time
from typing import NamedTuple

from psvar._trace.wire import Wire

_ROUND_TRIPS = 12
# Over less than this, a reading's error would outweigh the drift.
_DRIFT_SHOWS_AFTER = 10 * 10**9


class Reading(NamedTuple):
    """The same moment on two clocks, in nanoseconds."""

    theirs: int
    ours: int
    error: int  # at most


SAME_CLOCK = Reading(0, 0, 0)


def read_clock_of(wire: Wire, rank: int) -> Reading:
    """That rank must call `show_clock_to`. The quickest round trip leaves the least doubt."""
    readings = []
    for _ in range(_ROUND_TRIPS):
        asked = time.monotonic_ns()
        wire.send(rank, None)
        theirs = wire.receive(rank)
        half = (time.monotonic_ns() - asked) // 2
        readings.append(Reading(theirs, asked + half, half))
    return min(readings, key=lambda reading: reading.error)


def show_clock_to(wire: Wire, rank: int) -> None:
    for _ in range(_ROUND_TRIPS):
        wire.receive(rank)
        wire.send(rank, time.monotonic_ns())


class Axis(NamedTuple):
    """Turns a host's nanoseconds into the microseconds since the job began."""

    anchor: int  # a time on that host's clock
    since_start: int  # the same moment, in the job
    rate: float

    @classmethod
    def through(cls, first: Reading, last: Reading, start: int) -> "Axis":
        span = last.theirs - first.theirs
        if span >= _DRIFT_SHOWS_AFTER:
            return cls(first.theirs, first.ours - start, (last.ours - first.ours) / span)
        best = min(first, last, key=lambda reading: reading.error)
        return cls(best.theirs, best.ours - start, 1.0)

    def microseconds(self, nanoseconds: int) -> int:
        return max(self.since_start + round((nanoseconds - self.anchor) * self.rate), 0) // 1000
