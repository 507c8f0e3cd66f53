"""When a step closes (sync mode), and how far the slowest worker is (stale mode)."""

import sys
from collections.abc import Iterable, Sequence

from psvar._protocol.layout import Layout
from psvar._protocol.messages import Group, Push, Report

# The clock of a worker that waits in a barrier or has left: it holds nobody back.
PARKED = sys.maxsize

_NOTHING = Report(False, 0, ())


def merge_groups(ours: Sequence[Group], theirs: Sequence[Group]) -> tuple[Group, ...]:
    """Splits groups where the two sides differ, so that each worker pushed all or none of one."""
    our_mask, their_mask = union(ours), union(theirs)
    merged = [(a & b, u + v) for a, u in ours for b, v in theirs]
    merged += [(mask & ~their_mask, weight) for mask, weight in ours]
    merged += [(mask & ~our_mask, weight) for mask, weight in theirs]
    return tuple(group for group in merged if group[0])


def union(groups: Iterable[Group]) -> int:
    mask = 0
    for part, _ in groups:
        mask |= part
    return mask


class Round:
    """One rank's part in closing the open step.

    A rank reports once in a round: when its worker has stopped, its children have reported,
    and its island has finished with the round before. So while a step is folded no worker
    runs, and while any worker runs no value changes.
    """

    def __init__(self, layout: Layout, rank: int) -> None:
        self.closed = 0  # steps whose result this island holds
        self.begun = 0  # steps whose folding has begun
        self.reported = False
        self._rank = rank
        self._children = layout.children[rank]
        self._island = layout.island[rank]
        self._only_serves = rank in layout.dedicated
        self._parked = self._only_serves
        self._own: Report | None = None
        self._heard: dict[int, Report] = {}

    def end_step(self, mask: int, weight: float) -> None:
        self._own = Report(True, mask, ((mask, weight),) if mask else ())

    def park(self) -> None:
        self._parked = True

    def hear(self, child: int, report: Report) -> None:
        self._heard[child] = report

    def take_report(self) -> Report | None:
        """The report of this rank's subtree, if this is the moment for it."""
        if len(self._heard) < len(self._children) or self.reported or self.begun > self.closed:
            return None
        if self._own is None and not self._parked:
            return None
        self.reported = True
        if not self._children:
            return self._own or _NOTHING
        ended, mask, groups = self._own or _NOTHING
        for child in self._children:
            they_ended, their_mask, theirs = self._heard[child]
            ended |= they_ended
            if mask == their_mask and len(groups) == len(theirs) == 1:
                groups = ((mask, groups[0][1] + theirs[0][1]),)
            else:
                groups = merge_groups(groups, theirs)
                mask |= their_mask
        return Report(ended, mask, groups)

    def pushes(self) -> tuple[Push, ...]:
        """On an island's leader: what its workers pushed, in the order of the sum."""
        pushes = []
        for rank in self._island:
            report = self._own if rank == self._rank else self._heard[rank]
            if report and report.groups:
                pushes.append((rank, *report.groups[0]))
        return tuple(pushes)

    def begin(self) -> None:
        self.begun += 1
        self._own = None
        self._next_round()

    def finish(self) -> None:
        self.closed += 1

    def skip(self) -> None:
        """A step has closed with no reports. Any that were heard are for the next."""
        self.begun += 1
        self.closed += 1

    def release(self) -> None:
        self._parked = self._only_serves
        self._next_round()

    def _next_round(self) -> None:
        self.reported = False
        self._heard.clear()


class Floors:
    """The lowest clock among the workers of one rank's subtree."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self._clocks = dict.fromkeys(layout.speakers(rank), 0)
        self._lowest = 0

    def advance(self, speaker: int, clock: int) -> int | None:
        """Returns the subtree's lowest clock if that has risen."""
        self._clocks[speaker] = clock
        lowest = min(self._clocks.values())
        if lowest == self._lowest:
            return None
        self._lowest = lowest
        return lowest

    def level(self, clock: int) -> None:
        self._clocks = dict.fromkeys(self._clocks, clock)
        self._lowest = clock
