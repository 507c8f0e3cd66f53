"""A whole simulated job: which events can happen next, and the checks after each one.

An event is ("run", rank), ("receive", rank, sender, lane), ("reduce", rank), ("store", rank),
("kernel", rank), ("vote", rank), ("retry", rank), ("timer", rank) or ("die", rank).
"""

import contextlib
import functools
import gc
from unittest import mock

import numpy as np

from psvar._data.tables import (
    eviction,
    held,
    key_index,
    keyed_rows,
    outbox,
    regions,
    row_kernels,
    shards,
)
from psvar._engine import rank as engine
from psvar._engine import table_worker
from simulator.memory import Group
from simulator.network import Network
from simulator.oracle import Oracle
from simulator.rank import Process
from simulator.violation import Violation


@contextlib.contextmanager
def simulating():
    """Fills fresh arrays with one absurd pattern, so that even a stray read replays alike.

    It also lowers the tables' thresholds, so that a few rows take the paths of many: shards and
    indexes grow, a push overflows its outbox, and a group runs out of regions or mappings.
    """

    def poisoned(empty):
        @functools.wraps(empty)
        def make(*args, **options):
            array = empty(*args, **options)
            array.ravel("K").view(np.uint8).fill(0x7B)
            return array

        return make

    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)  # a world then dies young, which is much the cheapest
    try:
        with (
            mock.patch.object(np, "empty", poisoned(np.empty)),
            mock.patch.object(np, "empty_like", poisoned(np.empty_like)),
            mock.patch.object(shards, "_FILL_BYTES", 16),
            mock.patch.object(keyed_rows, "_spare_rows", lambda rows: rows // 2),
            mock.patch.object(eviction, "_SCAN_BLOCK", 2),
            mock.patch.object(key_index, "_LEAST_CELLS", 2),
            mock.patch.object(outbox, "_MOST_BYTES", 80),
            mock.patch.object(regions, "_END", regions._FIRST + 10 * regions.REGION_BYTES),
            mock.patch.object(table_worker, "_MOST_MAPPINGS", 30),
            mock.patch.object(row_kernels, "_BLOCK_BYTES", 32),
            mock.patch.object(held, "_SLACK_BYTES", 2500),
            mock.patch.object(engine, "_TASKS_IN_A_POLL", 0),  # each task is an event
            np.errstate(all="ignore"),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)


class World:
    def __init__(self, scenario, oracle=None):
        self.membership = membership = scenario.membership()
        self.network = Network()
        self.oracle = oracle or Oracle(scenario)
        groups, options = {ranks: Group() for ranks in membership.group_of}, scenario.options()
        hosts = {ranks: Group() for ranks in membership.neighbours_of}
        self.ranks = [
            Process(
                number, membership, options, self.network, groups[ranks], hosts[near], self.oracle
            )
            for number, (ranks, near) in enumerate(
                zip(membership.group_of, membership.neighbours_of, strict=True)
            )
        ]
        self._neighbours = [[self.ranks[n] for n in near] for near in membership.neighbours_of]
        self._own_events = [[] for _ in self.ranks]
        self._unsure = set(self.ranks)  # whose own events may have changed

    def events(self):
        ranks, own_events = self.ranks, self._own_events
        while self._unsure:
            rank = self._unsure.pop()
            own_events[rank.number] = rank.own_events()
        events = [
            ("receive", to, sender, lane)
            for sender, to, lane in self.network.links
            if ranks[to].can_receive(lane)
        ]
        for own in own_events:
            events += own
        assert events or not any(rank.own_events() for rank in ranks), "`apply` misses a cause"
        return events

    def apply(self, event):
        """Returns False if the event came to nothing, because a rank did not take its letter."""
        rank = self.ranks[event[1]]
        group, neighbours = rank.group, self._neighbours[event[1]]
        held_before = group.locks
        group.recent_locks = held_before
        outcome = getattr(rank, event[0])(*event[2:])

        # Others wait only for a counter, a lock, or a version in the host's memory.
        has_locked = group.locks is not held_before
        if rank.cells.unseen or has_locked or rank.host.regions:
            self._unsure.update(neighbours)
        self._unsure.add(rank)
        if rank.cells.unseen:
            rank.cells.end_event()
        for neighbour in neighbours:
            if neighbour.transport.lent:
                neighbour.transport.check_lent_arrays()
            if has_locked and neighbour.rank.executor.server.backlog and held_before - group.locks:
                neighbour.should_retry = True
        if group.locks and rank.can_poll and any(who == rank.number for who, _ in group.locks):
            raise Violation(f"rank {rank.number} waits or polls while it holds a lock")
        self.oracle.check_shards(rank.rank.store, group)
        self.oracle.guesses.judged += 1
        return outcome is not False

    def check_end(self):
        """Once nothing more can happen."""
        if not all(rank.is_done for rank in self.ranks):
            states = "\n".join(f"  {self.describe(rank.number)}" for rank in self.ranks)
            raise Violation(f"the job hangs in silence:\n{states}")
        has_failed = any(each.rank.protocol.failure for each in self.ranks if not each.is_dead)
        self.oracle.check_end(self.raised(), has_failed)

    def check_without_observers(self):
        """Once nothing more can happen, unless an observer moves."""
        for worker, number in enumerate(self.membership.workers):
            if not (self.ranks[number].is_dead or self.ranks[number].rank.worker.is_leaving):
                raise Violation(
                    f"frozen observers hold worker {worker} back: {self.describe(number)}"
                )

    def raised(self):
        return [rank.user.raised for rank in self.ranks if rank.user]

    def describe(self, number):
        rank, worker = self.ranks[number], self.membership.worker_id.get(number)
        if self.membership.is_observer(number):
            return f"rank {number}: {rank.user.current_op} -> {rank.doing()}"
        if worker is None or not self.oracle.begun[worker]:
            return f"rank {number}: {rank.doing()}"
        raised = f" raised {rank.user.raised}," if rank.user.raised else ""
        return f"rank {number}: {self.oracle.current_op(worker)}{raised} -> {rank.doing()}"

    def narrate(self, event, show):
        """Like `apply`, and passes `show` a line of the transcript."""
        kind, number = event[:2]
        if kind in ("run", "die"):
            try:
                return self.apply(event)
            finally:
                show(self.describe(number))
        if kind == "receive":
            letter = self.network.links[event[2], number, event[3]][0]
            show(f"rank {number} <- rank {event[2]}: {letter}")
        elif kind == "store":
            show(f"rank {number}: its store {self.ranks[number].cells.unseen[0]} shows")
        elif kind == "kernel":
            show(f"rank {number}: a kernel runs")
        elif kind == "vote":
            show(f"rank {number}: it looks at its group's proposals")
        elif kind == "reduce":
            rank = self.ranks[number]
            _, run = rank.rank.executor.reductions[0]
            show(f"rank {number}: {rank.next_task()}, in exchange {run.number}")
        else:
            show(f"rank {number}: {'time passes' if kind == 'timer' else 'polls again'}")
        return self.apply(event)
