"""Turns the answers to a probe into a verdict: nothing, a report, or a stall."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from psvar._protocol import wording
from psvar._protocol.calls import Peers, Wait, WaitKind
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Status

Goal = tuple[WaitKind, int, object]


def _goal(wait: Wait) -> Goal:
    return wait.kind, wait.target, wait.subject if wait.kind in ("version", "peers") else None


class Limits(NamedTuple):
    """Seconds. Infinity stands for never."""

    warn_after: float
    timeout: float
    host_timeout: float = math.inf


class Verdict(NamedTuple):
    text: str
    waiters: list[int]
    stalled: bool = False
    left_behind: bool = False
    cut_off: tuple[int, ...] = ()  # a rank of each such host


class Answers:
    """The job at one moment: the ranks' answers, and how long the others have been silent."""

    def __init__(
        self,
        membership: Membership,
        answers: Mapping[int, Status],
        silent: Mapping[int, float],
        publishers: Mapping[str, int] = {},
    ) -> None:
        self._membership = membership
        self._answers = dict(sorted(answers.items()))
        self._publishers = publishers
        self._waits = {rank: status.wait for rank, status in self._answers.items() if status.wait}
        self._drop_waits_among_observers()
        goals = {_goal(wait): wait for wait in self._waits.values()}
        everyone = {goal: self._awaited_in(wait) for goal, wait in goals.items()}
        self._awaited = {
            goal: [r for r in ranks if r in answers] for goal, ranks in everyone.items()
        }
        # Nothing but these waits needs an observer.
        needed = {rank for ranks in everyone.values() for rank in ranks}
        self._silent = {
            r: s for r, s in silent.items() if r in needed or not membership.is_observer(r)
        }
        self._blocking = {goal: self._in_the_way_of(goal) for goal in goals}

    def verdict(self, limits: Limits, cut_off: Collection[str] = ()) -> Verdict | None:
        """A wait is reported if those awaited end no step, and fails if they do nothing new."""
        stuck = self._seconds_without(lambda status: max(status.since_step, status.idle))
        idle = self._seconds_without(lambda status: status.idle)
        if hosts := self._silent_hosts(cut_off, limits.host_timeout):
            text = (
                f"no rank on {wording.some(list(hosts), 4)} has answered for "
                f"{limits.host_timeout:g} s, and the network delivers nothing there. It is down, "
                f"or cut off.\n{self._picture()}"
            )
            return Verdict(text, list(stuck), stalled=True, cut_off=tuple(hosts.values()))
        if any(seconds >= limits.timeout for seconds in idle.values()):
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
            ending = "No timeout is set, so the job waits on."
            if (left := limits.timeout - max(idle.values())) < math.inf:
                ending = f"The job fails only if the next {math.ceil(left)} s bring no progress."
            if host := next(iter(self._silent_hosts(cut_off, 0)), None):
                ending = f"The job fails once {host} is cut off for {limits.host_timeout:g} s."
            longest = max(self._answers[rank].waited for rank in stuck)
            text = f"still waiting after {longest:.0f} s.\n{self._picture()}\n{ending}"
            return Verdict(text, list(stuck))
        return self._left_behind(stuck, limits)

    def _silent_hosts(self, cut_off: Collection[str], seconds: float) -> dict[str, int]:
        """Each with one of its ranks."""
        host_of = self._membership.host_of
        hosts = set(cut_off).difference(host_of[rank] for rank in self._answers)
        silent = (rank for rank, since in self._silent.items() if since >= seconds)
        return {host_of[rank]: rank for rank in silent if host_of[rank] in hosts}

    def _left_behind(self, stuck: dict[int, float], limits: Limits) -> Verdict | None:
        """Said once for a wait that is long although those awaited go on with their steps."""
        unreported = [
            rank
            for rank, wait in self._waits.items()
            if wait.kind in ("barrier", "declaration", "pass")
            and not self._answers[rank].left_behind
        ]
        if not unreported:
            return None
        first = max(unreported, key=lambda rank: self._answers[rank].waited)
        callers = [rank for rank, wait in self._waits.items() if wait[:3] == self._waits[first][:3]]
        if len(set(callers) - set(unreported)):
            return None
        if self._answers[first].waited < limits.warn_after or stuck[first] > limits.warn_after / 2:
            return None
        wait = self._waits[first]
        text = (
            f"{wording.ranks(self._membership, callers)}: {wording.goal(wait)} for "
            f"{self._answers[first].waited:.0f} s, at {wait.site}. The others are going on "
            "without it, and it returns when they get there."
        )
        return Verdict(text, callers, left_behind=True)

    def _drop_waits_among_observers(self) -> None:
        """They must not end a job whose workers go on, and need no observer."""
        membership, waits = self._membership, self._waits
        kinds = {waits[rank].kind if rank in waits else None for rank in membership.workers}
        if "version" in kinds or kinds == {"leave"}:
            return
        for rank in membership.observers:
            is_reading = rank in waits and waits[rank].kind == "version"
            if (
                is_reading
                and self._publishers.get(str(waits[rank].subject)) in membership.observers
            ):
                del waits[rank]

    def _awaited_in(self, wait: Wait) -> list[int]:
        membership = self._membership
        if isinstance(wait.subject, Peers):
            there = {rank for rank, each in self._waits.items() if _goal(each) == _goal(wait)}
            return [rank for rank in wait.subject.ranks if rank not in there]
        if wait.kind == "version" and wait.subject in self._publishers:
            return [self._publishers[str(wait.subject)]]
        if wait.kind == "version":
            kinds = {rank: each.kind for rank, each in self._waits.items()}
            return [r for r in membership.script_ranks if kinds.get(r) not in ("version", "leave")]

        def is_awaited(rank: int) -> bool:
            doing = self._waits[rank].kind if rank in self._waits else None
            if wait.kind == "step":
                return doing not in ("barrier", "leave") and self._answers[rank].clock < wait.target
            if wait.kind == "average":
                return doing not in ("average", "barrier", "leave")
            if wait.kind == "declaration":
                return self._membership.worker_id[rank] == wait.target
            return wait.kind in ("barrier", "leave", "pass") and doing != wait.kind

        awaited = [
            rank for rank in membership.workers if rank in self._answers and is_awaited(rank)
        ]
        if wait.kind == "leave" and not awaited:
            return list(filter(is_awaited, membership.observers))
        return awaited

    def _seconds_without(self, progress: Callable[[Status], float]) -> dict[int, float]:
        """For each wait: how long none of the ranks in its way has made that kind of progress."""
        # Any silent rank may be in the way too, as a server.
        silence = max(self._silent.values(), default=0.0)
        still = {
            goal: max(min((progress(self._answers[rank]) for rank in ranks), default=0.0), silence)
            for goal, ranks in self._blocking.items()
        }
        return {
            rank: min(self._answers[rank].waited, still[_goal(wait)])
            for rank, wait in self._waits.items()
        }

    def _in_the_way_of(self, goal: Goal) -> list[int]:
        """Those awaited, and any that they wait for in turn."""
        goals, awaited = [goal], []
        for reached in goals:
            awaited += self._awaited[reached]
            waits = (self._waits[rank] for rank in self._awaited[reached] if rank in self._waits)
            goals += set(map(_goal, waits)).difference(goals)
        if not awaited and not self._silent:
            return list(self._answers)  # only data is on its way
        return awaited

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
            "does not answer (frozen, cut off, or in one long call that holds Python's GIL, as "
            "mpi4py's first allreduce on a new communicator does unless MPI4PY_RC_FAST_REDUCE=0)",
        )
        running = {rank for ranks in self._awaited.values() for rank in ranks} - set(self._waits)
        for rank in sorted(running, key=lambda rank: (self._answers[rank].clock, rank)):
            status = self._answers[rank]
            doing = f"; it {status.doing} but ends no step" if status.doing else ""
            causes[rank] = f"at step {status.clock}, now at {status.site}{doing}"
        causes |= {rank: each.checkpoint for rank, each in self._answers.items() if each.checkpoint}
        otherwise = "data between ranks that all answer: a large transfer, or a slow or broken link"
        if any(kind == "peers" for kind, _, _ in self._awaited):
            otherwise = f"each other, if their calls differ. Or {otherwise}"
        waited_for = wording.table(self._membership, causes) or f"  {otherwise}"
        return f"Waited for:\n{waited_for}\nWaiting:\n{wording.table(self._membership, waiting)}"
