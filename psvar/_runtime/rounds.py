"""Closes the steps of sync mode: reports go up the tree, and the order to fold comes down."""

from collections.abc import Callable, Sequence

from psvar._protocol.messages import Close, Closed, Folded, Group, Push, Report
from psvar._protocol.steps import Round, union
from psvar._runtime.clocks import Clocks
from psvar._runtime.context import Context
from psvar._runtime.fold import Fold
from psvar._runtime.pauses import Pauses
from psvar._runtime.row_server import RowServer
from psvar._runtime.tree_sum import TreeSum
from psvar._transport.base import Buffer


class Rounds(Clocks):
    def __init__(
        self, context: Context, rows: RowServer, pauses: Pauses, on_settled: Callable[[], None]
    ) -> None:
        self.floor = 0
        self.mirrored = 0  # the variables that the island's copy has whole, since a step moved them
        self._context = context
        self._rows = rows
        self._pauses = pauses
        self._on_settled = on_settled
        self._round = Round(context.layout, context.rank)
        self._tree = TreeSum(context)
        self._fold = Fold(context, self._on_share_folded)
        self._leader, *self._members = context.island
        self._leads = self._leader == context.rank
        self._other_islands = [child for child in context.children if child not in context.island]
        self._held_back = 0  # the variables of which compression may have held something back
        self._extra_rounds = 0  # those that sent it, and were no steps
        self._unfolded = 0  # on the leader: ranks of the island that are still folding
        context.handle(
            {
                Report: self._on_report,
                Close: self._on_close,
                Folded: self._on_folded,
                Closed: self._on_closed,
            }
        )

    @property
    def announced(self) -> int:
        return self._round.begun - self._extra_rounds

    @property
    def folds(self) -> int:
        """How often the island's copy may have changed."""
        return self._round.closed

    @property
    def settled(self) -> bool:
        # The coordinator closes a step at once, unless nobody has ended it.
        return self._round.reported

    def end_step(self, mask: int, weight: float, park: bool) -> None:
        self._round.end_step(mask, weight)
        if park:
            self._round.park()
        self.try_report()

    def park(self) -> None:
        self._round.park()
        self.try_report()

    def count_closed(self) -> None:
        """The workers have closed a step among themselves."""
        self._round.skip()
        self.floor += 1

    def level(self, clock: int) -> None:
        self._round.release()
        self.try_report()

    def try_report(self) -> None:
        report = None if self._pauses.current else self._round.take_report()
        if report is None:
            return
        context = self._context
        sums = self._tree.add_up(self._round.pushes(), report.groups) if self._leads else []
        if context.parent is not None:
            context.send(context.parent, report, sums)
        elif report.ended:
            self._pauses.before_close(self.announced + 1)
            self._tree.apply(report.groups)
            self._close(report.groups, self._round.pushes())
        elif self._held_back:
            self._close(((self._held_back, 1.0),), (), is_step=False)
        else:
            self._on_settled()

    def _on_report(self, child: int, report: Report, sums: Sequence[Buffer]) -> None:
        self._round.hear(child, report)
        if sums:
            self._tree.hear(child, report.groups, sums)
        self.try_report()

    def _on_close(self, _parent: int, close: Close, values: Sequence[Buffer]) -> None:
        if values:
            self._context.mirror(self._tree.spans(close.groups), values)
        self._close(
            close.groups, self._round.pushes() if self._leads else close.pushes, close.is_step
        )

    def _close(
        self, groups: tuple[Group, ...], pushes: tuple[Push, ...], is_step: bool = True
    ) -> None:
        context = self._context
        self._round.begin()
        pushed = union(groups)
        self.mirrored |= pushed
        if is_step:
            self._held_back |= pushed & context.directory.compressed_mask
        else:
            self._held_back = 0
            self._extra_rounds += 1
        needs_fold = pushed & ~context.directory.tree_mask
        if self._leads:
            for member in self._members:
                context.send(member, Close(groups, pushes if needs_fold else (), is_step))
            if self._other_islands:
                values = context.store.values(self._tree.spans(groups))
                for child in self._other_islands:
                    context.send(child, Close(groups, (), is_step), values)
        if needs_fold:
            self._unfolded = len(context.island)
            if pushed & context.directory.table_mask:
                self._rows.fold(groups)
            self._fold.begin(groups, pushes, in_full=not is_step)
        else:
            self._finish()

    def _on_share_folded(self) -> None:
        self._context.post(self._leader, Folded())

    def _on_folded(self, _member: int, _message: Folded, _: object) -> None:
        self._unfolded -= 1
        if not self._unfolded:
            for member in self._members:
                self._context.send(member, Closed())
            self._finish()

    def _on_closed(self, _leader: int, _message: Closed, _: object) -> None:
        self._finish()

    def _finish(self) -> None:
        self._round.finish()
        self.floor = self._round.closed - self._extra_rounds
        self.try_report()
