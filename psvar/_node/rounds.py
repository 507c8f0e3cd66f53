"""Closes the steps of sync mode: reports go up the tree, and the order to fold comes down."""

from collections.abc import Callable, Sequence

from psvar._node.clocks import Clocks
from psvar._node.context import Context
from psvar._node.fold import Fold
from psvar._node.pauses import Pauses
from psvar._node.row_server import RowServer
from psvar._node.tree_sum import TreeSum
from psvar._protocol.messages import Close, Closed, Folded, Push, Report
from psvar._protocol.steps import Round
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
        self._pushes: tuple[Push, ...] = ()  # on the leader: the island's, in its last report
        self._held_back = 0  # the variables of which compression may have held something back
        self._extra_rounds = 0  # those that sent it, and were no steps
        self._unfolded: set[int] = set()  # on the leader: the island's ranks that still fold
        self._to_go = 0  # on the others: their own share of the fold, and word of the rest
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
        if self._pauses.current or (report := self._round.take_report()) is None:
            return
        context, sums = self._context, []
        if self._leads:
            self._pushes = self._round.pushes()
            sums = self._tree.add_up(self._pushes, report.mask)
        if context.parent is not None:
            context.send(context.parent, report, sums)
        elif report.ended:
            self._pauses.before_close(self.announced + 1)
            self._tree.apply(report.groups)
            self._close(Close(report.mask, report.groups, ()))
        elif self._held_back:
            self._close(Close(self._held_back, ((self._held_back, 1.0),), (), is_step=False))
        else:
            self._on_settled()

    def release(self) -> None:
        self._tree.parts.cache_clear()

    def _on_report(self, child: int, report: Report, sums: Sequence[Buffer]) -> None:
        self._round.hear(child, report)
        if sums:
            self._tree.hear(child, report.mask, sums)
        self.try_report()

    def _on_close(self, _parent: int, close: Close, values: Sequence[Buffer]) -> None:
        if values:
            self._tree.mirror(close.mask, values)
        self._close(close)

    def _close(self, close: Close) -> None:
        context, (pushed, groups, pushes, is_step) = self._context, close
        self._round.begin()
        self.mirrored |= pushed
        if is_step:
            self._held_back |= pushed & context.directory.compressed_mask
        else:
            self._held_back = 0
            self._extra_rounds += 1
        needs_fold = pushed & ~context.directory.tree_mask
        if self._other_islands:
            values = self._tree.values(pushed)
            for child in self._other_islands:
                context.send(child, close, values)
        if self._leads:
            if needs_fold and is_step:
                pushes = self._pushes
                close = Close(pushed, groups, pushes)
            for member in self._members:
                context.send(member, close)
        if needs_fold:
            self._unfolded = set(context.island) if self._leads else set()
            self._to_go = 2
            if pushed & context.directory.table_mask:
                self._rows.fold(groups)
            self._fold.begin(groups, pushes, in_full=not is_step)
        else:
            self._finish()

    def _on_share_folded(self) -> None:
        self._context.post(self._leader, Folded())
        if not self._leads:
            self._count_down()

    def _on_folded(self, member: int, _message: Folded, _: object) -> None:
        """The last member to fold is told early, so that it need not wait for an answer."""
        self._unfolded.remove(member)
        if len(self._unfolded) == 1 and self._leader not in self._unfolded:
            self._context.send(min(self._unfolded), Closed())
        elif not self._unfolded:
            for other in self._members:
                if other != member:  # which has been told
                    self._context.send(other, Closed())
            self._finish()

    def _on_closed(self, _leader: int, _message: Closed, _: object) -> None:
        self._count_down()

    def _count_down(self) -> None:
        self._to_go -= 1
        if not self._to_go:
            self._finish()

    def _finish(self) -> None:
        self._round.finish()
        self.floor = self._round.closed - self._extra_rounds
        self.try_report()
