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

from psvar._protocol.actions import ReduceStep
from psvar._protocol.cuts import Cuts
from psvar._protocol.events import EndStep
from psvar._protocol.messages import Close, Failure, Push, PushSet, Report, Unweighted
from psvar._protocol.outbox import Outbox
from psvar._protocol.placement import Directory, numbers_in
from psvar._protocol.votes import Votes

_NOTHING = Report(0, (), changed=0)


class Steps:
    def __init__(self, out: Outbox, directory: Directory, votes: Votes, cuts: Cuts) -> None:
        self.min_clock = 0  # the steps whose result this rank's group holds
        self.announced = 0  # those, and the one being reduced
        self.held_back = 0  # the variables of which compression may have held something back
        self.has_begun_on_device = False  # whether a part of the next step is done there
        self._out = out
        self._directory = directory
        self._votes = votes
        self._cuts = cuts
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
        busy_sets = _within(push_sets, ~self._directory.mean_mask if step.is_idle else -1)
        put_sets = ((step.put, 0.0),) if step.put else ()
        self._reports[rank] = Report(
            1 << rank,
            push_sets + put_sets,
            step.streams,
            changed=step.mask & ~step.unchanged | step.put,
            busy_sets=busy_sets + put_sets,
            goes_on=not step.then_waits,
            unweighted=((step.weight, rank, step.unweighted),) if step.unweighted else (),
        )
        self._is_inactive |= step.then_waits

    def on_inactive(self) -> None:
        self._is_inactive = True

    def on_report(self, child: int, report: Report) -> None:
        self._reports[child] = report

    def report_if_due(self) -> None:
        out, reports = self._out, self._reports
        has_ended = out.rank in reports
        if self._has_reported or self._exchange or self._cuts.is_under_way:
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
        if len({weight for weight, _, _ in report.unweighted}) > 1:
            self._out.send_to_all(self._lost_weights(*report.unweighted))
        elif report.ended:
            # An optimizer leaves alone what nobody has changed, as torch does without a gradient.
            sets = _within(report.busy_sets if report.goes_on else report.push_sets, report.changed)
            self.on_close(self._out.rank, Close(number, sets, (), report.ended, report.goes_on))
        elif self.held_back:  # before a barrier ends, or the job does
            flush = Close(number, ((self.held_back, 1.0),), (), ended=0)
            self.on_close(self._out.rank, flush)

    def on_close(self, _parent: int, close: Close) -> None:
        out = self._out
        for leader in out.membership.child_leaders(out.rank):
            out.send(leader, close)
        if out.rank == self._group[0]:
            close = close._replace(pushes=self._pushes_of_group(close.skips_idle))
            for member in self._group[1:]:
                out.send(member, close)
        if close.is_step:
            self._announce(union(close.push_sets))
        else:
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
        self.held_back |= pushed & self._directory.compressed_mask

    def _reset_reports(self) -> None:
        self._has_reported = False
        self._reports.clear()

    def _pushes_of_group(self, skips_idle: bool) -> tuple[Push, ...]:
        """In the order of the sum. A member has no children, so its report is its own."""
        reports = ((rank, self._reports.get(rank, _NOTHING)) for rank in self._group)
        return tuple(
            (rank, *push_set, report.streams)
            for rank, report in reports
            for push_set in (report.busy_sets if skips_idle else report.push_sets)
        )

    def _lost_weights(self, low: Unweighted, high: Unweighted) -> Failure:
        spec = self._directory.variables[next(numbers_in(low[2] & high[2] or high[2]))].spec
        sides = (f"{self._out.membership.describe(r)} weight={w:g}" for w, r, _ in (low, high))
        cause = "has reduce='sum', which takes no weight. Declare it with reduce='mean'."
        if spec.reduce == "mean":
            cause = (
                "was pushed in a step that a collective call or a pull had already ended, with "
                "equal weights. Move that call behind the sync, or log with psvar.average."
            )
        text = f"this sync has on {' and on '.join(sides)}, but {spec.label} {cause}"
        return Failure("Error", text, high[1], spoils_values=True)


def union(push_sets: Iterable[PushSet]) -> int:
    mask = 0
    for part, _ in push_sets:
        mask |= part
    return mask


def _within(push_sets: Iterable[PushSet], mask: int) -> tuple[PushSet, ...]:
    return tuple((part & mask, weight) for part, weight in push_sets if part & mask)


def _merged(ours: Report, theirs: Report) -> Report:
    unweighted = sorted(ours.unweighted + theirs.unweighted)
    return Report(
        ours.ended | theirs.ended,
        _split_and_add(ours.push_sets, theirs.push_sets),
        ours.streams,
        ours.changed | theirs.changed,
        _split_and_add(ours.busy_sets, theirs.busy_sets),
        ours.goes_on or theirs.goes_on,
        (*unweighted[:1], *unweighted[1:][-1:]),
    )


def _split_and_add(ours: Sequence[PushSet], theirs: Sequence[PushSet]) -> tuple[PushSet, ...]:
    """Splits sets where the two sides differ, so that each worker pushed all or none of one."""
    our_mask, their_mask = union(ours), union(theirs)
    merged = [(a & b, u + v) for a, u in ours for b, v in theirs]
    merged += [(mask & ~their_mask, weight) for mask, weight in ours]
    merged += [(mask & ~our_mask, weight) for mask, weight in theirs]
    return tuple(push_set for push_set in merged if push_set[0])
