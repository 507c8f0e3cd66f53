"""Notices long waits, and asks the job about them. The time is passed in.

Any rank may be the frozen one, so no rank is set aside for this. The first worker whose wait
grows long probes all ranks, and a rank that is being probed leaves the asking to the prober.
Dedicated servers probe too, for the case that no worker is left to wait for a silent one.
"""

import math
from collections.abc import Callable

from psvar._protocol.layout import Layout
from psvar._protocol.messages import Failure, Probe, Reported, Status, Wait, Waiting, WatchMessage
from psvar._protocol.stalls import Limits, Survey

# A message and the rank to send it to, or a report to show.
Action = tuple[int, WatchMessage] | str

_ANSWER_TIME = 1.0


class Watch:
    def __init__(self, layout: Layout, rank: int, limits: Limits) -> None:
        self._layout = layout
        self._rank = rank
        self._limits = limits
        self._only_serves = rank in layout.dedicated
        # Grows with the job, so that the coordinator hears of at most 1,000 waits a second.
        self._patience = max(0.1, layout.size / 1000)
        self._interval = min(limits.warn_after, limits.timeout / 8)
        # Keeps a thousand workers that began to wait together from all probing at once.
        self._head_start = 0.03 * math.log2(rank + 1)

        self.wait: Wait | None = None
        self._since = 0.0
        self._told = False
        self._reports = 0
        self._left_behind = False

        self._has_probed = False
        self._next_probe = 0.0
        self._probed_at: float | None = None  # while this rank collects answers
        self._answers: dict[int, Status] = {}
        self._unanswered_since: dict[int, float] = {}

    def begin(self, wait: Wait, now: float) -> None:
        self.wait, self._since = wait, now
        self._told, self._reports, self._left_behind = self._only_serves, 0, False
        self._has_probed = False
        self._next_probe = max(self._next_probe, now + self._interval + self._head_start)

    def end(self) -> None:
        self.wait = self._probed_at = None

    def status(self, now: float, clock: int, site: str, idle: float) -> Status:
        wait = None if self._only_serves else self.wait
        waited = now - self._since if wait else 0.0
        return Status(clock, site, idle, wait, waited, self._reports, self._left_behind)

    def tick(self, now: float, own_status: Callable[[], Status]) -> list[Action]:
        if self.wait is None:
            return []
        if not self._told and now - self._since >= self._patience:
            self._told = True
            return [(self._layout.coordinator, Waiting(self.wait))]
        if self._probed_at is None:
            return self._probe(now) if now >= self._next_probe else []
        if len(self._answers) == self._layout.size - 1 or now - self._probed_at >= _ANSWER_TIME:
            self._next_probe = self._probed_at + self._interval
            self._probed_at = None
            return self._conclude(now, self._answers | {self._rank: own_status()})
        return []

    def on_probe(self, prober: int, now: float) -> None:
        self._unanswered_since.pop(prober, None)
        if prober in self._layout.dedicated and not self._only_serves:
            return
        if self._probed_at is None or prober < self._rank:
            self._probed_at = None
            self._next_probe = now + self._interval + 1.5 * _ANSWER_TIME + self._head_start

    def on_status(self, rank: int, status: Status) -> None:
        self._answers[rank] = status
        self._unanswered_since.pop(rank, None)

    def on_reported(self, message: Reported) -> None:
        if message.left_behind:
            self._left_behind = True
        else:
            self._reports += 1

    def _probe(self, now: float) -> list[Action]:
        self._probed_at, self._answers = now, {}
        others = [rank for rank in range(self._layout.size) if rank != self._rank]
        # A rank that misses the first probe is most likely why this wait began.
        since = now if self._has_probed or self._only_serves else now - self._interval
        self._has_probed = True
        for rank in others:
            self._unanswered_since.setdefault(rank, since)
        return [(rank, Probe()) for rank in others]

    def _conclude(self, now: float, answers: dict[int, Status]) -> list[Action]:
        silent = {
            rank: now - self._unanswered_since.get(rank, now)
            for rank in range(self._layout.size)
            if rank not in answers
        }
        if self._only_serves:
            if not silent or any(status.wait for status in answers.values()):
                return []
            own = answers[self._rank]
            answers[self._rank] = own._replace(wait=self.wait, waited=max(silent.values()))
        verdict = Survey(self._layout, answers, silent).verdict(self._limits)
        if verdict is None:
            return []
        if verdict.stalled:
            failure = Failure("StallError", verdict.text, self._rank)
            return [(rank, failure) for rank in answers]
        return [verdict.text, *((rank, Reported(verdict.left_behind)) for rank in verdict.waiters)]
