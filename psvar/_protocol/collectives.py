"""The points that all workers pass together: collective calls, and the end of the job."""

import functools
import math
from collections.abc import Callable
from typing import Any

from psvar._protocol.actions import DropDeposits, RunCollective
from psvar._protocol.averages import Averages
from psvar._protocol.calls import Call, Errand, clash, joint
from psvar._protocol.clocks import Clocks
from psvar._protocol.cuts import Cuts
from psvar._protocol.events import Enter
from psvar._protocol.messages import (
    Arrive,
    Depart,
    Finish,
    Release,
    SetRate,
    Shutdown,
    ShutdownAck,
    WorkersLeft,
)
from psvar._protocol.outbox import Gather, Outbox
from psvar._protocol.steps import Steps
from psvar._protocol.votes import Votes


def _add(a: Any, b: Any) -> Any:
    try:
        return a + b
    except OverflowError:  # an int beyond all floats has met one
        return math.inf if (a if isinstance(a, int) else b) > 0 else -math.inf


NUMBER_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": _add,
    "mean": _add,
    "min": lambda a, b: a if a != a or a <= b else b,  # a NaN wins, as in numpy
    "max": lambda a, b: a if a != a or a >= b else b,
}


class Collectives:
    def __init__(
        self,
        out: Outbox,
        clocks: Steps | Clocks,
        averages: Averages,
        votes: Votes,
        cuts: Cuts,
    ) -> None:
        self.passed = 0  # how many calls all workers have arrived at
        self.clock = 0  # that of all workers after the last of them
        self.value: Any = None  # its result, apart from arrays
        self.refusal = ""  # or why it has none
        self.present = sum(1 << rank for rank in out.membership.workers)  # who took part in it
        self.exchange = 0  # the one that then has to move its arrays, if any
        self.is_assigning = False  # between the two barriers of an `assign`
        self.have_workers_left = False  # on the coordinator and the observers
        self.is_finished = False
        self._out = out
        self._clocks = clocks
        self._averages = averages
        self._votes = votes
        self._owes_ack = False
        self._cuts = cuts
        branches = out.membership.worker_branches(out.rank)
        self._arrivals: Gather[Arrive] = Gather(branches)
        self._departures: Gather[Depart] = Gather(branches)
        self._acks: Gather[ShutdownAck] = Gather([out.rank, *out.children, *out.observers])
        self._observers_left: Gather[Depart] = Gather([out.rank, *out.observers])

    def on_enter(self, rank: int, event: Enter) -> None:
        self._clocks.on_inactive()
        call, clock, value, arrays, ballot = event
        self.on_arrive(rank, Arrive(call, clock, value, () if ballot else arrays, 1 << rank))

    def on_arrive(self, child: int, message: Arrive) -> None:
        self._arrivals.add(child, message)
        self._averages.on_absent(child)

    def on_leave(self, rank: int, has_failed: bool) -> None:
        """In a failed job its pushes may be lost, so no other worker's wait for them may end."""
        if self._out.membership.is_observer(rank):
            self._out.send(self._out.membership.coordinator, Depart(has_failed))
            return
        if not has_failed:
            self._clocks.on_inactive()
        self.on_depart(rank, Depart(has_failed))

    def on_depart(self, child: int, message: Depart) -> None:
        if child in self._out.observers:
            self._observers_left.add(child, message)
            return
        self._departures.add(child, message)
        if not message.has_failed:
            self._averages.on_absent(child)

    def drop(self, rank: int, branches: list[int]) -> None:
        for gather in (self._arrivals, self._departures):
            gather.drop(*branches)
        self._observers_left.drop(rank)
        self._acks.drop(rank)
        self._pass_on_acks()
        out = self._out
        if (
            out.parent is None
            and out.lost.issuperset(out.membership.workers)
            and not self.have_workers_left
        ):
            out.to_self.append(WorkersLeft())

    def pass_on(self, has_failed: bool) -> None:
        """The coordinator first lets the last step or checkpoint end, which a failure may not."""
        out = self._out
        may_pass = out.parent is not None or (
            self._clocks.is_settled and not self._cuts.is_under_way
        )
        if may_pass and self._arrivals.complete:
            # Callers that differ will tell the coordinator of their waits, and it names both sides.
            if arrive := _combined(self._arrivals.take()):
                if isinstance(self._clocks, Steps):  # a lost worker may have been ahead of all
                    arrive = arrive._replace(clock=max(arrive.clock, self._clocks.announced))
                out.send_up(arrive, Release(self._votes.number_for_decision, *arrive))
        elif (may_pass or has_failed) and self._departures.complete:
            below = [each.has_failed for each in self._departures.take()]
            out.send_up(Depart(has_failed or any(below)), WorkersLeft())
        if self._observers_left.complete:
            self._observers_left.take()
            out.to_self.append(Shutdown())
        # A rank whose worker was absent may still be running the last average.
        if self._owes_ack and (has_failed or not self._averages.is_running):
            self._owes_ack = False
            self.on_shutdown_ack(out.rank, ShutdownAck())

    def on_release(self, _parent: int, release: Release) -> None:
        self._out.send_down(release)
        self._clocks.on_release(release.clock)
        self._averages.on_release()
        self.is_assigning ^= release.call.kind == "assign" and not release.call.refusal
        self._votes.on_decision(release.exchange, Enter)
        self.on_passed(release.clock, release.value, release.call.refusal)
        self.present = release.present
        if self._out.parent is None:
            self._follow_up(release.call, release.value)
        if release.arrays:
            self.exchange = release.exchange
            self._out.actions.append(RunCollective(release))
        elif release.call.refusal:
            self._out.actions.append(DropDeposits())

    def _follow_up(self, call: Call, value: Any) -> None:
        """What the coordinator does for all, as any one worker might be lost."""
        if call.rate is not None and not call.refusal:
            self._out.to_self.append(SetRate(call.mask, call.rate))
        elif isinstance(value, Errand):
            self._cuts.begin(value.task)

    def on_passed(self, clock: int, value: object = None, refusal: str = "") -> None:
        self.passed += 1
        self.clock, self.value, self.refusal = clock, value, refusal

    def on_workers_left(self, _coordinator: int, message: WorkersLeft) -> None:
        self.have_workers_left = True
        self._cuts.close()
        for observer in self._out.observers:
            self._out.send(observer, message)
        if self._out.parent is None:
            self._observers_left.add(self._out.rank, Depart())

    def on_shutdown(self, _parent: int, message: Shutdown) -> None:
        self._cuts.close()
        self._out.send_down_to_all(message)
        self._owes_ack = True

    def on_shutdown_ack(self, sender: int, message: ShutdownAck) -> None:
        self._acks.add(sender, message)
        self._pass_on_acks()

    def _pass_on_acks(self) -> None:
        if self._acks.complete:
            self._acks.take()
            self._out.send_up(ShutdownAck(), Finish())

    def on_finish(self, _parent: int, message: Finish) -> None:
        self._out.send_down_to_all(message)
        self.is_finished = True


def _combined(arrivals: list[Arrive]) -> Arrive | None:
    """Joins those of a rank's worker and children, in that order, if they are of one call."""
    calls, clocks, values, arrays, present = zip(*arrivals, strict=True)
    if clash(calls):
        return None
    if (call := joint(calls)).refusal:
        return Arrive(call, max(clocks), present=sum(present))
    given = [value for value in values if value is not None]
    value = functools.reduce(functools.partial(_joined, call), given) if given else None
    return Arrive(call, max(clocks), value, max(arrays, key=len), sum(present))


def _joined(call: Call, first: Any, second: Any) -> Any:
    if isinstance(first, Errand):
        return first if first.worker < second.worker else second
    if isinstance(first, dict):  # by worker
        return first | second
    return tuple(map(NUMBER_OPS[call.op], first, second)) if call.op else first
