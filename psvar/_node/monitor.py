"""Explains long waits, and fails the job when they cannot or do not end."""

from collections.abc import Callable
from typing import Protocol

from psvar import _errors
from psvar._node.clocks import Clocks
from psvar._node.context import Block, Context
from psvar._node.meetings import Meetings
from psvar._node.pauses import Pauses
from psvar._protocol.deadlock import Decided, diagnose
from psvar._protocol.messages import Failure, Probe, Reported, Status, Wait, Waiting
from psvar._protocol.stalls import Limits
from psvar._protocol.watch import Watch

# How long the coordinator collects news of waits before it judges them, so that an error's
# table has all workers that got stuck together.
_COLLECT_SECONDS = 0.15
_PREEMPTION = Failure("Preempted", "", -1)


class Surroundings(Protocol):
    """What the monitor needs from the process that it runs in."""

    def now(self) -> float: ...

    def site(self) -> str:
        """Where the user's code is."""

    def warn(self, text: str) -> None: ...


class _Activity:
    """A counter for the hot path. When it last moved is noted only when somebody looks."""

    def __init__(self, now: float) -> None:
        self.count = 0
        self._seen = 0
        self._moved_at = now

    def idle(self, now: float) -> float:
        if self.count != self._seen:
            self._seen, self._moved_at = self.count, now
        return now - self._moved_at


class Monitor:
    def __init__(
        self,
        context: Context,
        clocks: Clocks,
        meetings: Meetings,
        pauses: Pauses,
        surroundings: Surroundings,
    ) -> None:
        self.failure: Failure | None = None
        self.calls = _Activity(surroundings.now())
        self.traffic = _Activity(surroundings.now())
        self.clock: Callable[[], int] = int  # the worker's, where this rank has one
        self._context = context
        self._clocks = clocks
        self._meetings = meetings
        self._pauses = pauses
        self._surroundings = surroundings
        limits = Limits(context.options.warn_after, context.options.timeout)
        self._watch = Watch(context.layout, context.rank, limits)
        self._told: dict[int, Wait] = {}
        self._judge_at: float | None = None
        context.handle(
            {
                Waiting: self._on_waiting,
                Failure: self._on_failure,
                Probe: self._on_probe,
                Status: self._on_status,
                Reported: self._on_reported,
            }
        )

    @property
    def stalled(self) -> bool:
        return self.failure is not None and self.failure.error == "StallError"

    @property
    def is_preempted(self) -> bool:
        return self.failure is _PREEMPTION

    def error(self, leaving: bool) -> BaseException | None:
        """What a call must raise. Leaving works in a failed job, unless a rank is stuck."""
        if self.failure is None or (leaving and not self.stalled):
            return None
        if self.is_preempted:
            return _errors.Preempted(_errors.PREEMPTED_STATUS)
        error: _errors.Error = getattr(_errors, self.failure.error)(self.failure.text)
        error._echo = self.failure.speaker != self._context.rank
        return error

    def preempt(self) -> None:
        """Every rank does this by itself, at the end of the job's last pause."""
        self._on_failure(self._context.rank, _PREEMPTION, ())

    def fail_job(self, failure: Failure) -> None:
        for rank in range(self._context.layout.size):
            self._context.post(rank, failure)

    def begin_wait(self, block: Block, since: float) -> None:
        site = self._surroundings.site()
        self._watch.begin(Wait(block.kind, block.target, block.subject, self.clock(), site), since)

    def end_wait(self) -> None:
        self._watch.end()

    def tick(self) -> None:
        now = self._surroundings.now()
        self.calls.idle(now)
        self.traffic.idle(now)
        for action in self._watch.tick(now, self._status):
            if isinstance(action, str):
                self._surroundings.warn(action)
            # News that this worker has left a failed job could reach the coordinator before the
            # failure does, and be taken for the cause.
            elif not (self.failure and isinstance(action[1], Waiting)):
                self._context.post(*action)
        if self._judge_at is not None and now >= self._judge_at:
            self._judge_at = None
            self._judge()

    def _judge(self) -> None:
        context = self._context
        decided = Decided(
            self._clocks.announced, self._meetings.released, context.directory.by_name
        )
        if not self.failure and (failure := diagnose(context.layout, self._told, decided)):
            self.fail_job(failure)

    def _status(self) -> Status:
        now = self._surroundings.now()
        idle = self.calls.idle(now)
        only_serves = self._context.rank in self._context.layout.dedicated
        if self._watch.wait or only_serves or self._pauses.current:
            idle = min(idle, self.traffic.idle(now))
        status = self._watch.status(now, self.clock(), self._surroundings.site(), idle)
        return status._replace(chore=self._pauses.chores.doing)

    def _on_waiting(self, rank: int, message: Waiting, _: object) -> None:
        self._told[rank] = message.wait
        if self._judge_at is None:
            self._judge_at = self._surroundings.now() + _COLLECT_SECONDS

    def _on_failure(self, _sender: int, failure: Failure, _: object) -> None:
        if self.failure is None or (failure.error == "StallError" and not self.stalled):
            self.failure = failure
            self._pauses.close()
            self._meetings.fail()

    def _on_probe(self, prober: int, _probe: Probe, _: object) -> None:
        self._watch.on_probe(prober, self._surroundings.now())
        self._context.send(prober, self._status())

    def _on_status(self, rank: int, status: Status, _: object) -> None:
        self._watch.on_status(rank, status)

    def _on_reported(self, _prober: int, message: Reported, _: object) -> None:
        self._watch.on_reported(message)
