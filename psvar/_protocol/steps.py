"""How a step closes in sync mode (BSP).

Where all workers push the same variables, they agree by a vote (`votes.py`), and this file only
counts the step. In every other case:

1. A worker ends its step (`EndStep`), or becomes inactive: it enters a barrier or leaves.
2. A rank sends a `Report` up, once its own worker has stopped, its children have reported, and it
   is done with the last step's exchange.
3. If any worker ended the step, the coordinator sends `Close` down, which says what was pushed.
4. On `Close` each rank runs the exchange: a reduce-scatter, the update, and an all-gather.
5. When that is done, its group holds the step's result, and `min_clock` rises.

So while a step is reduced no worker reads, and while any worker reads no value changes.
"""

from collections.abc import Iterable, Sequence

from psvar._protocol import wording
from psvar._protocol.actions import ReduceStep
from psvar._protocol.events import EndStep
from psvar._protocol.messages import Close, Notice, Push, PushSet, Report
from psvar._protocol.outbox import Outbox
from psvar._protocol.placement import Directory, numbers_in
from psvar._protocol.quiesce import Quiescence
from psvar._protocol.votes import Votes

_NOTHING = Report(0, (), changed=0)


class Steps:
    def __init__(
        self, out: Outbox, directory: Directory, votes: Votes, quiescence: Quiescence
    ) -> None:
        self.min_clock = 0  # the steps whose result this rank's group holds
        self.announced = 0  # those, and the one being reduced
        self.held_back = 0  # the variables of which compression may have held something back
        self.mirrored = 0  # the variables that the group has whole, since a step moved them
        self.has_begun_on_device = False  # whether a part of the next step is done there
        self._out = out
        self._directory = directory
        self._votes = votes
        self._quiescence = quiescence
        self._group = out.membership.group_of[out.rank]
        self._only_serves = self._is_inactive = out.rank in out.membership.dedicated
        self._reports: dict[int, Report] = {}  # from its children, and from its own worker
        self._has_reported = False
        self._exchange: int | None = None  # the one under way

    @property
    def is_settled(self) -> bool:
        """On the coordinator: whether all workers are inactive, and all pushes applied."""
        return self._has_reported  # as it closes a step at once, if anybody has ended one

    @property
    def is_reducing(self) -> bool:
        return self._exchange is not None

    def on_end_step(self, rank: int, step: EndStep) -> None:
        push_sets = ((step.mask, step.weight),) if step.mask else ()
        changed = step.mask & ~step.unchanged
        self._reports[rank] = Report(1 << rank, push_sets, step.streams, changed)
        self._is_inactive |= step.then_waits

    def on_inactive(self) -> None:
        self._is_inactive = True

    def on_report(self, child: int, report: Report) -> None:
        self._reports[child] = report

    def report_if_due(self) -> None:
        out, reports = self._out, self._reports
        has_ended = out.rank in reports
        if self._has_reported or self._exchange or self._quiescence.current:
            return
        if not (has_ended or self._is_inactive) or not all(map(reports.__contains__, out.children)):
            return
        self._has_reported = True
        report = reports.get(out.rank, _NOTHING)
        # A worker that was lost after its report has left its pushes whole, in its send buffer.
        for child in out.membership.children[out.rank]:
            report = _merged(report, reports.get(child, _NOTHING))
        if out.parent is None:
            self._decide(report)
        else:
            out.send(out.parent, report)

    def _decide(self, report: Report) -> None:
        number = self._votes.number_for_decision
        if report.ended:
            self._warn_of_unchanged(union(report.push_sets) & ~report.changed)
            self.on_close(self._out.rank, Close(number, report.push_sets, (), report.ended))
        elif self.held_back:  # before a barrier ends, or the job does
            flush = Close(number, ((self.held_back, 1.0),), (), ended=0)
            self.on_close(self._out.rank, flush)

    def on_close(self, _parent: int, close: Close) -> None:
        out = self._out
        for leader in out.membership.child_leaders(out.rank):
            out.send(leader, close)
        if out.rank == self._group[0]:
            close = close._replace(pushes=self._pushes_of_group())
            for member in self._group[1:]:
                out.send(member, close)
        if close.is_step:
            self._announce(union(close.push_sets))
        else:
            self.mirrored |= self.held_back
            self.held_back = 0
        self._exchange = close.exchange
        self._reset_reports()
        self._votes.on_decision(close.exchange, EndStep)
        out.actions.append(ReduceStep(close))

    def on_exchange_done(self, exchange: int) -> None:
        if exchange == self._exchange:
            self._exchange, self.min_clock = None, self.announced

    def on_closed_by_vote(self, mask: int) -> None:
        """Any reports that were heard meanwhile are for the next step."""
        self._announce(mask)
        self.min_clock = self.announced

    def on_release(self, _clock: int) -> None:
        self._is_inactive = self._only_serves
        self._reset_reports()

    def _announce(self, pushed: int) -> None:
        self.announced += 1
        self.has_begun_on_device = False
        self.mirrored |= pushed
        self.held_back |= pushed & self._directory.compressed_mask

    def _reset_reports(self) -> None:
        self._has_reported = False
        self._reports.clear()

    def _pushes_of_group(self) -> tuple[Push, ...]:
        """In the order of the sum. A member has no children, so its report is its own."""
        reports = ((rank, self._reports.get(rank, _NOTHING)) for rank in self._group)
        return tuple((rank, *r.push_sets[0], r.streams) for rank, r in reports if r.push_sets)

    def _warn_of_unchanged(self, mask: int) -> None:
        if names := [self._directory.variables[number].spec.name for number in numbers_in(mask)]:
            self._out.to_self.append(
                Notice("unchanged", wording.unchanged(names, "no worker had changed"))
            )


def union(push_sets: Iterable[PushSet]) -> int:
    mask = 0
    for part, _ in push_sets:
        mask |= part
    return mask


def _merged(ours: Report, theirs: Report) -> Report:
    push_sets = _split_and_add(ours.push_sets, theirs.push_sets)
    return Report(ours.ended | theirs.ended, push_sets, ours.streams, ours.changed | theirs.changed)


def _split_and_add(ours: Sequence[PushSet], theirs: Sequence[PushSet]) -> tuple[PushSet, ...]:
    """Splits sets where the two sides differ, so that each worker pushed all or none of one."""
    our_mask, their_mask = union(ours), union(theirs)
    merged = [(a & b, u + v) for a, u in ours for b, v in theirs]
    merged += [(mask & ~their_mask, weight) for mask, weight in ours]
    merged += [(mask & ~our_mask, weight) for mask, weight in theirs]
    return tuple(push_set for push_set in merged if push_set[0])
