"""The shared-memory barrier: counters by which the ranks of a group follow each other's progress.

A counter only rises. It names an exchange and a number of its rounds, and is stored after the
data that it vouches for.
"""

from collections.abc import Callable, Iterable
from typing import Any

from psvar._data.memory import Allocator
from psvar._protocol.membership import Membership

ROUND_BITS = 24
# A rank's cells. A proposal has two places, used in turn, as a rank can be one vote ahead.
STAGED, REDUCED, VETOED, TOTAL_WEIGHT, PROPOSAL = range(5)
ON_DEVICE, OPENED, CLOCK, PAUSED = range(8, 12)
CELLS = 16  # two cache lines, so that no two ranks write to one

# A worker's part in a sum: its rank, its weight, and whether its data comes through the ring.
Contribution = tuple[int, float, bool]


class Barrier:
    def __init__(self, rank: int, membership: Membership, allocator: Allocator) -> None:
        group, memory = membership.group_of[rank], allocator.memory
        self._ints, self._floats = memory.cells(
            allocator.reserve(8 * CELLS * len(group)), CELLS * len(group)
        )
        self._fence = memory.fence if memory.needs_fence else None
        self._cells_of = {member: place * CELLS for place, member in enumerate(group)}
        self._own = self._cells_of[rank]
        self._is_whole_job = membership.is_one_group
        self._workers = [(each, self._cells_of[each]) for each in membership.group_workers(rank)]
        self._staged = [cells + STAGED for _, cells in self._workers]
        self._vetoes = [cells + VETOED for cells in self._cells_of.values()]

    def release(self) -> None:
        self._ints = self._floats = None

    def describe(self, address: Callable[[Any], int]) -> tuple[int, int, int, list[int], bool]:
        """For the compiled core."""
        size = len(self._cells_of)
        return address(self._ints), size, self._own, self._staged, self._is_whole_job

    def reduced_cells(self, ranks: Iterable[int]) -> list[int]:
        return [self._cells_of[rank] + REDUCED for rank in ranks]

    def post(self, cell: int, exchange: int, rounds: int) -> None:
        if self._fence:
            self._fence()
        self._ints[self._own + cell] = (exchange << ROUND_BITS) + rounds

    def excuse(self, worker: int) -> None:
        """For a dead worker of the group, by its leader: from now on it has staged every round."""
        self._ints[self._cells_of[worker] + STAGED] = 1 << 62
        self._ints[self._cells_of[worker] + PAUSED] = 1 << 62

    def post_clock(self, clock: int) -> None:
        if self._fence:
            self._fence()
        self._ints[self._own + CLOCK] = clock

    def post_pause(self, barriers: int) -> None:
        """The worker's clock holds nobody back who has passed only so many."""
        if self._fence:
            self._fence()
        self._ints[self._own + PAUSED] = barriers + 1

    def lowest_clock(self, barriers: int, lowest: int) -> int:
        """Of the group's workers, if any is below `lowest`."""
        ints = self._ints
        for _, cells in self._workers:
            if ints[cells + PAUSED] <= barriers and (clock := ints[cells + CLOCK]) < lowest:
                lowest = clock
        if self._fence:
            self._fence()
        return lowest

    def have_staged(self, exchange: int, rounds: int) -> bool:
        return self.have_reached(self._staged, exchange, rounds)

    def have_ended_turns(self, exchange: int, turns: int) -> bool:
        return self.have_reached([cells + ON_DEVICE for _, cells in self._workers], exchange, turns)

    def have_opened(self, exchange: int, outcome: int) -> bool:
        return self.have_reached([cells + OPENED for _, cells in self._workers], exchange, outcome)

    def have_reached(self, cells: list[int], exchange: int, rounds: int) -> bool:
        ints, count = self._ints, (exchange << ROUND_BITS) + rounds
        for cell in cells:
            if ints[cell] < count:
                return False
        if self._fence:
            self._fence()
        return True

    def propose(self, exchange: int, signature: int, weight: float, streams: bool) -> None:
        """Counts once this rank has posted its first round as staged."""
        place = self._own + PROPOSAL + 2 * (exchange & 1)
        self._ints[place] = signature << 1 | streams
        self._floats[place + 1] = weight

    def proposals(self, exchange: int, signature: int) -> list[Contribution] | None:
        """Those of the group's workers, in the order of the sum, or None if any one differs."""
        found, place = [], PROPOSAL + 2 * (exchange & 1)
        for rank, cells in self._workers:
            proposal = self._ints[cells + place]
            if proposal >> 1 != signature:
                return None
            found.append((rank, self._floats[cells + place + 1], bool(proposal & 1)))
        return found

    def first_proposal(self, exchange: int) -> tuple[int, int]:
        """The signature of the group's first worker, and its clock in stale mode."""
        cells = self._workers[0][1]
        return self._ints[cells + PROPOSAL + 2 * (exchange & 1)] >> 1, self._ints[cells + CLOCK]

    def veto(self, exchange: int) -> None:
        self._ints[self._own + VETOED] = exchange

    def is_vetoed(self, exchange: int) -> bool:
        return exchange in map(self._ints.__getitem__, self._vetoes)

    def set_total_weight(self, weight: float) -> None:
        """On the leader, before it posts the first round as reduced."""
        self._floats[self._own + TOTAL_WEIGHT] = weight

    def group_weight(self, exchange: int) -> float:
        total, place = 0.0, PROPOSAL + 2 * (exchange & 1) + 1
        for _, cells in self._workers:  # `sum` rounds otherwise in some Pythons
            total += self._floats[cells + place]
        return total

    def total_weight(self, exchange: int) -> float:
        """Of all workers, once the vote is won."""
        return self.group_weight(exchange) if self._is_whole_job else self._floats[TOTAL_WEIGHT]
