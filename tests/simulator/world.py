"""A whole simulated job: which events can happen next, and the checks after each one.

An event is ("run", rank), ("receive", rank, sender), ("retry", rank) or ("timer", rank).
"""

import contextlib
import gc
from unittest import mock

import numpy as np

from psvar._node import row_client
from psvar._store import row_kernels, table_shards
from simulator.memory import Island
from simulator.network import Network
from simulator.oracle import Oracle
from simulator.rank import Rank
from simulator.violation import Violation


@contextlib.contextmanager
def simulating():
    """Fills fresh arrays with one absurd pattern, so that even a stray read replays alike.

    It also lowers the tables' thresholds, so that a few rows take the paths of many.
    """
    empty = np.empty

    def poisoned(*args, **options):
        array = empty(*args, **options)
        array.reshape(-1).view(np.uint8).fill(0x7B)
        return array

    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)  # a world then dies young, which is much the cheapest
    try:
        with (
            mock.patch.object(np, "empty", poisoned),
            mock.patch.object(table_shards, "_FILL_BYTES", 16),
            mock.patch.object(row_kernels, "_BLOCK_BYTES", 32),
            mock.patch.object(row_client, "_SLACK_BYTES", 2500),
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)


class World:
    def __init__(self, scenario, expectations):
        self.layout = layout = scenario.layout()
        self.network = Network(layout.size)
        self.oracle = Oracle(scenario, expectations)
        islands, options = {ranks: Island() for ranks in layout.island}, scenario.options()
        self.ranks = [
            Rank(number, layout, options, self.network, islands[ranks], self.oracle)
            for number, ranks in enumerate(layout.island)
        ]
        self._own_events = [None] * layout.size
        self._has_board = scenario.mode == "sync" and len(islands) == 1

    def events(self):
        ranks = self.ranks
        events = [
            ("receive", to, sender) for sender, to in self.network.links if ranks[to].can_poll
        ]
        for number, own in enumerate(self._own_events):
            if own is None:
                own = self._own_events[number] = ranks[number].own_events()
            events += own
        return events

    def apply(self, event):
        """Returns False if the event came to nothing, because a rank did not take its letter."""
        rank = self.ranks[event[1]]
        island = rank.island
        held_before = island.locks.copy()
        island.recent_locks = island.locks.copy()
        outcome = getattr(rank, event[0])(*event[2:])

        self._own_events[rank.number] = None
        for number in rank.context.island:
            self.network.check_lent_arrays(number)
            if self._has_board:  # a neighbour may wait for a post
                self._own_events[number] = None
            if island.locks != held_before:
                self._own_events[number] = None
                neighbour = self.ranks[number]
                if neighbour.node.server.backlog and held_before - island.locks:
                    neighbour.should_retry = True
        if rank.can_poll and any(holder == rank.number for holder, _ in island.locks):
            raise Violation(f"rank {rank.number} waits or polls while it holds a lock")
        self.oracle.check_shards(rank.node, island)
        return outcome is not False

    def check_end(self):
        """Once nothing more can happen."""
        if not all(rank.is_done for rank in self.ranks):
            states = "\n".join(f"  {self.describe(rank.number)}" for rank in self.ranks)
            raise Violation(f"the job hangs in silence:\n{states}")
        self.oracle.check_end(self.raised())

    def raised(self):
        return [rank.user.raised for rank in self.ranks if rank.user]

    def describe(self, number):
        rank, worker = self.ranks[number], self.layout.worker_id.get(number)
        if worker is None or not self.oracle.begun[worker]:
            return f"rank {number}: {rank.doing()}"
        raised = f" raised {rank.user.raised}," if rank.user.raised else ""
        return f"rank {number}: {self.oracle.current_op(worker)}{raised} -> {rank.doing()}"

    def narrate(self, event, show):
        """Like `apply`, and passes `show` a line of the transcript."""
        kind, number = event[:2]
        if kind == "run":
            try:
                return self.apply(event)
            finally:
                show(self.describe(number))
        if kind == "receive":
            show(f"rank {number} <- rank {event[2]}: {self.network.links[event[2], number][0]}")
        else:
            show(f"rank {number}: {'time passes' if kind == 'timer' else 'polls again'}")
        return self.apply(event)
