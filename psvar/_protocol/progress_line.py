"""The line that says how a running job is doing. The coordinator asks the workers for it."""

from psvar._protocol.actions import DescribePace, Warn
from psvar._protocol.messages import AskPace, Pace
from psvar._protocol.outbox import Outbox

_ANSWER_SECONDS = 1.0


class Survey:
    def __init__(self, out: Outbox, interval: float) -> None:
        self._out = out
        self._interval = interval
        self._began: float | None = None
        self._asked_at = 0.0
        self._is_open = False
        self._answers: dict[int, Pace] = {}
        self._earlier = dict.fromkeys(out.membership.workers, Pace(0.0, 0, 0.0, ""))
        self._unanswered: set[int] = set()  # so that questions don't pile up for a frozen worker

    def on_tick(self, now: float, tickets: int) -> None:
        """On the coordinator."""
        if self._began is None:
            self._began = self._asked_at = now
        waited = now - self._asked_at
        self._unanswered -= self._out.lost
        self._is_open &= bool(self._answers or self._unanswered)
        if self._is_open and (
            not self._unanswered or waited >= min(_ANSWER_SECONDS, self._interval)
        ):
            self._is_open = False
            self._out.actions.append(Warn(self._line(self._asked_at - self._began, tickets)))
            self._earlier |= self._answers
        if waited >= self._interval:
            self._asked_at, self._is_open, self._answers = now, True, {}
            for rank in sorted(set(self._out.view.workers) - self._unanswered):
                self._unanswered.add(rank)
                self._out.send(rank, AskPace())

    def on_ask(self, _coordinator: int, _message: AskPace) -> None:
        self._out.actions.append(DescribePace())

    def on_pace(self, worker: int, pace: Pace) -> None:
        self._answers[worker] = pace
        self._unanswered.discard(worker)

    def _line(self, seconds: float, tickets: int) -> str:
        since = {rank: pace.since(self._earlier[rank]) for rank, pace in self._answers.items()}
        describe, total = self._out.membership.describe, sum(p.seconds for p in since.values()) or 1
        parts = [f"step {max(pace.steps for pace in (self._earlier | self._answers).values()):,}"]
        parts.append(f"{sum(pace.steps for pace in since.values()) / total:,.1f} steps/s")
        parts += [f"{tickets:,} tasks"] if tickets else []
        parts.append(f"{min(sum(pace.waited for pace in since.values()) / total, 1):.0%} waiting")
        if self._unanswered:
            slowest = f"{describe(min(self._unanswered))}, which does not answer"
        else:
            rank = max(
                since, key=lambda r: (since[r].seconds - since[r].waited) / (since[r].steps + 1)
            )
            slowest = f"{describe(rank)}, at {since[rank].site}"
        return f"{seconds:.0f} s, {', '.join(parts)}. Slowest: {slowest}"
