"""Turns the answers to a probe into a verdict: nothing, a report, or a stall."""

from collections.abc import Mapping
from typing import NamedTuple

from psvar._protocol import wording
from psvar._protocol.layout import Layout
from psvar._protocol.messages import Status, Wait, WaitKind


class Limits(NamedTuple):
    """Seconds. Infinity stands for never."""

    warn_after: float
    timeout: float


class Verdict(NamedTuple):
    text: str
    waiters: list[int]
    stalled: bool = False
    left_behind: bool = False


class Survey:
    """The job at one moment: the ranks' answers, and how long the others have been silent."""

    def __init__(
        self, layout: Layout, answers: Mapping[int, Status], silent: Mapping[int, float]
    ) -> None:
        self._layout = layout
        self._answers = dict(sorted(answers.items()))
        self._silent = silent
        self._waits = {rank: status.wait for rank, status in self._answers.items() if status.wait}
        goals = {(wait.kind, wait.target): wait for wait in self._waits.values()}
        self._awaited = {goal: self._awaited_in(wait) for goal, wait in goals.items()}
        self._idle = {goal: self._idle_time(goal) for goal in goals}

    def verdict(self, limits: Limits) -> Verdict | None:
        stuck = {
            rank: min(self._answers[rank].waited, self._idle[wait.kind, wait.target])
            for rank, wait in self._waits.items()
        }
        if any(seconds >= limits.timeout for seconds in stuck.values()):
            return Verdict(
                f"the job has made no progress for {limits.timeout:g} s.\n{self._picture()}\n"
                "If it is only slow, raise timeout in psvar.init(), or set PSVAR_TIMEOUT.",
                list(stuck),
                stalled=True,
            )
        if any(
            seconds >= limits.warn_after * 2 ** self._answers[rank].reports
            for rank, seconds in stuck.items()
        ):
            ending = f"The job fails after {limits.timeout:g} s without progress."
            if limits.timeout == float("inf"):
                ending = "No timeout is set, so the job waits on."
            longest = max(self._answers[rank].waited for rank in stuck)
            text = f"still waiting after {longest:.0f} s.\n{self._picture()}\n{ending}"
            return Verdict(text, list(stuck))
        return self._left_behind(stuck, limits)

    def _left_behind(self, stuck: dict[int, float], limits: Limits) -> Verdict | None:
        """Said once for a barrier that is long in coming although the others make progress."""
        callers = [rank for rank, wait in self._waits.items() if wait.kind == "barrier"]
        if not callers or any(self._answers[rank].left_behind for rank in callers):
            return None
        first = max(callers, key=lambda rank: self._answers[rank].waited)
        if self._answers[first].waited < limits.warn_after or stuck[first] > limits.warn_after / 2:
            return None
        wait = self._waits[first]
        text = (
            f"{wording.ranks(self._layout, callers)}: {wording.goal(wait)} for "
            f"{self._answers[first].waited:.0f} s, at {wait.site}. The others are going on "
            "without it, and it returns when they all get there."
        )
        return Verdict(text, callers, left_behind=True)

    def _awaited_in(self, wait: Wait) -> list[int]:
        def is_awaited(rank: int) -> bool:
            doing = self._waits[rank].kind if rank in self._waits else None
            if wait.kind == "step":
                return doing not in ("barrier", "leave") and self._answers[rank].clock < wait.target
            if wait.kind == "declaration":
                return self._layout.worker_id[rank] == wait.target
            return wait.kind in ("barrier", "leave") and doing != wait.kind

        return [rank for rank in self._layout.workers if rank in self._answers and is_awaited(rank)]

    def _idle_time(self, goal: tuple[WaitKind, int]) -> float:
        """How long none of those awaited has moved, nor any that they wait for in turn.

        Any silent rank may be in the way too, as a server.
        """
        goals, awaited = [goal], []
        for reached in goals:
            awaited += self._awaited[reached]
            waits = (self._waits[rank] for rank in self._awaited[reached] if rank in self._waits)
            goals += {(wait.kind, wait.target) for wait in waits}.difference(goals)
        if not awaited and not self._silent:
            awaited = list(self._answers)  # only data is on its way
        idle = min((self._answers[rank].idle for rank in awaited), default=0.0)
        return max([idle, *self._silent.values()])

    def _picture(self) -> str:
        longest: dict[Wait, float] = {}
        for rank, wait in self._waits.items():
            longest[wait] = max(self._answers[rank].waited, longest.get(wait, 0.0))
        waiting = {
            rank: f"{wording.goal(wait)} for {longest[wait]:.0f} s, at {wait.site}"
            for rank, wait in self._waits.items()
        }
        causes = dict.fromkeys(
            sorted(self._silent),
            "does not answer (frozen, cut off, or in one long call that holds Python's GIL)",
        )
        running = {rank for ranks in self._awaited.values() for rank in ranks} - set(self._waits)
        for rank in sorted(running, key=lambda rank: (self._answers[rank].clock, rank)):
            causes[rank] = f"at step {self._answers[rank].clock}, now at {self._answers[rank].site}"
        causes |= {rank: status.chore for rank, status in self._answers.items() if status.chore}
        waited_for = wording.table(self._layout, causes) or (
            "  data between ranks that all answer: a large transfer, or a slow or broken link"
        )
        return f"Waited for:\n{waited_for}\nWaiting:\n{wording.table(self._layout, waiting)}"
