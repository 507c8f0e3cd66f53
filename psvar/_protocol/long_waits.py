"""Notices this rank's long waits, and asks the job about them.

Any rank may be the frozen one, so no rank is set aside for this. The first worker whose wait
grows long probes all ranks, and a rank that is being probed leaves the asking to the prober.
Dedicated servers probe too, for the case that no worker is left to wait for a silent one.
"""

import math
from collections.abc import Mapping

from psvar._protocol import wording
from psvar._protocol.actions import Blame, DescribeActivity, Warn
from psvar._protocol.calls import Wait
from psvar._protocol.events import Activity, SetTimeout, WaitBegan, WaitEnded
from psvar._protocol.messages import Failure, Probe, Reported, Status, Topic, Waiting
from psvar._protocol.outbox import Outbox
from psvar._protocol.stalls import Answers, Limits

_ANSWER_TIME = 1.0
SILENT_SECONDS = 8.0  # until it is worth asking whether a rank's process still runs


class Watch:
    def __init__(self, out: Outbox, limits: Limits, topics: Mapping[str, Topic]) -> None:
        self.wait: Wait | None = None
        self._out = out
        self._membership = out.membership
        self._limits = limits
        self._topics = topics
        self._only_serves = out.rank in out.membership.dedicated
        # Grows with the job, so that the coordinator hears of at most 1,000 waits a second.
        self._patience = max(0.1, out.membership.size / 1000)
        may_lose = out.membership.min_workers and limits.timeout < math.inf
        self._silence = min(limits.host_timeout, SILENT_SECONDS if may_lose else math.inf)
        self._interval = min(limits.warn_after, limits.timeout / 8, self._silence / 3)
        # Keeps a thousand workers that began to wait together from all probing at once.
        self._head_start = 0.03 * math.log2(out.rank + 1)
        self._since = 0.0
        self._told = False
        self._reports = 0
        self._left_behind = False
        self._has_probed = False
        self._cut_off: frozenset[str] = frozenset()
        self._frozen: set[int] = set()  # those that it has had killed
        self._losses, self._patient_until = 0, -math.inf
        self._next_probe = 0.0
        self._probed_at: float | None = None  # while this rank collects answers
        self._answers: dict[int, Status] = {}
        self._unanswered_since: dict[int, float] = {}

    def on_set_timeout(self, _own: int, event: SetTimeout) -> None:
        self._limits = self._limits._replace(timeout=event.seconds)
        self._interval = min(self._interval, event.seconds / 8)

    def on_wait_began(self, _own: int, event: WaitBegan) -> None:
        self.wait, self._since = event
        self._told, self._reports, self._left_behind = self._only_serves, 0, False
        self._has_probed = False
        self._next_probe = max(self._next_probe, self._since + self._interval + self._head_start)

    def on_wait_ended(self, _own: int, _event: WaitEnded) -> None:
        if self.wait and self.wait.kind == "peers" and self._told:  # no decision tells of its end
            self._out.send(self._membership.coordinator, Waiting(self.wait._replace(kind="serve")))
        self.wait = self._probed_at = None

    def on_tick(self, now: float, has_failed: bool) -> None:
        if self.wait is None:
            return
        if not self._told and now - self._since >= self._patience:
            self._told = True
            # News that this worker has left a failed job could reach the coordinator before the
            # failure does, and be taken for the cause.
            if not has_failed:
                self._out.send(self._membership.coordinator, Waiting(self.wait))
        elif self._probed_at is None:
            if now >= self._next_probe and self.wait.kind != "version or timeout":
                self._probe(now)
        elif (
            len(self._answers.keys() | self._out.lost) == self._membership.size
            or now - self._probed_at >= _ANSWER_TIME
        ):
            self._next_probe = self._probed_at + self._interval
            self._probed_at = None
            self._conclude(now)

    def on_probe(self, prober: int, _message: Probe) -> None:
        self._out.actions.append(DescribeActivity(prober))

    def on_activity(self, _own: int, activity: Activity) -> None:
        self._out.send(activity.prober, self._status(activity))
        if activity.prober != self._out.rank:
            self._leave_probing_to(activity.prober, activity.now)
        else:
            self._cut_off = activity.cut_off

    def on_status(self, rank: int, status: Status) -> None:
        self._answers[rank] = status
        self._unanswered_since.pop(rank, None)

    def on_reported(self, _prober: int, message: Reported) -> None:
        if message.left_behind:
            self._left_behind = True
        else:
            self._reports += 1

    def _status(self, activity: Activity) -> Status:
        ends_anyway = self.wait is not None and self.wait.kind == "version or timeout"
        wait = None if self._only_serves or ends_anyway else self.wait
        waited = activity.now - self._since if wait else 0.0
        if wait and wait.kind == "servers" and waited < min(self._interval, _ANSWER_TIME) / 2:
            wait, waited = None, 0.0  # one of the many short waits of a worker that is running
        # Traffic is progress only where this rank has nothing else to do.
        is_passive = wait or self._only_serves or activity.checkpoint
        traffic = activity.since_traffic if is_passive else math.inf
        return Status(
            activity.clock, activity.site, min(activity.since_work, traffic), wait, waited,
            self._reports, self._left_behind, activity.checkpoint,
            min(activity.since_step, traffic), activity.doing,
        )  # fmt: skip

    def _leave_probing_to(self, prober: int, now: float) -> None:
        self._unanswered_since.pop(prober, None)
        if prober in self._membership.dedicated and not self._only_serves:
            return
        if self._probed_at is None or prober < self._out.rank:
            self._probed_at = None
            self._next_probe = now + self._interval + 1.5 * _ANSWER_TIME + self._head_start

    def _probe(self, now: float) -> None:
        self._probed_at, self._answers = now, {}
        # A rank that misses the first probe is most likely why this wait began.
        since = now if self._has_probed or self._only_serves else now - self._interval
        self._has_probed = True
        for rank in range(self._membership.size):
            self._unanswered_since.setdefault(rank, since)
            self._out.send(rank, Probe())

    def _dispensable(self, silent: Mapping[int, float]) -> set[int]:
        """The ranks that have stalled the job, if it may lose them all."""
        frozen = {rank for rank, seconds in silent.items() if seconds > self._limits.timeout / 2}
        must_stay = frozen & (self._membership.dedicated | self._frozen)
        return frozen if self._membership.min_workers and not must_stay else set()

    def _conclude(self, now: float) -> None:
        out = self._out
        answers = {rank: each for rank, each in self._answers.items() if rank not in out.lost}
        silent = {
            rank: now - self._unanswered_since.get(rank, now)
            for rank in range(self._membership.size)
            if rank not in answers and rank not in out.lost
        }
        if self._only_serves:
            silent = {r: s for r, s in silent.items() if not self._membership.is_observer(r)}
            if not silent or any(status.wait for status in answers.values()):
                return
            waited = max(silent.values())
            answers[out.rank] = answers[out.rank]._replace(wait=self.wait, waited=waited)
        publishers = {name: topic.publisher for name, topic in self._topics.items()}
        verdict = Answers(self._membership, answers, silent, publishers).verdict(
            self._limits, self._cut_off
        )
        if len(out.lost) > self._losses:  # which may end the waits, however long they have been
            self._losses, self._patient_until = len(out.lost), now + self._limits.timeout
        if verdict and verdict.cut_off:
            out.actions.append(Blame(verdict.cut_off, "cut-off"))
        elif verdict and verdict.stalled and now < self._patient_until:
            return
        elif verdict and verdict.stalled and (frozen := self._dispensable(silent)):
            self._frozen |= frozen
            self._patient_until = now + self._limits.timeout
            who = wording.ranks(self._membership, frozen)
            out.actions.append(Warn(f"killing {who}: no answer, and the timeout is over."))
            out.actions.append(Blame(tuple(sorted(frozen)), "frozen"))
            return
        elif late := tuple(rank for rank in silent if silent[rank] >= self._silence):
            out.actions.append(Blame(late, "lost" if verdict and verdict.stalled else "silent"))
        if verdict and verdict.stalled:
            for rank in answers:
                out.send(rank, Failure("StallError", verdict.text, out.rank))
        elif verdict:
            out.actions.append(Warn(verdict.text))
            for rank in verdict.waiters:
                out.send(rank, Reported(verdict.left_behind))
