"""Puts one rank's part of a reduction into a fixed order of tasks.

Rounds overlap as in a pipeline: a worker stages one while the sums of an earlier one travel, and
copies a still earlier one out. It stages a round only once it has copied out the one that last
used those slots, which bounds both the memory and the data on its way. Every task waits only for
tasks that come earlier in this order, on any rank, so no run can deadlock.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from psvar._data import tasks
from psvar._data.chunk_sums import ChunkSum
from psvar._data.leader_staging import StageDeposits
from psvar._data.tasks import Copy, Task
from psvar._data.tree_tasks import Listen, TreeLinks
from psvar._data.workspace import Pipeline


@dataclass
class Round:
    to_ring: list[Copy] = field(default_factory=list)
    deposits: list[tuple[int, Copy]] = field(default_factory=list)
    chunk_sums: list[ChunkSum] = field(default_factory=list)
    from_results: list[Copy] = field(default_factory=list)


@dataclass
class Schedule:
    rounds: list[Round]
    pipeline: Pipeline
    is_vote: bool
    is_worker: bool
    streams: bool
    reducers: list[int]  # the barrier's cells of the group's ranks that sum a chunk
    is_reducer: bool
    leader: list[int] | None  # its cell, where there are several groups: round 0 follows the tree
    links: TreeLinks | None  # on that leader
    on_tree: list[Task]  # that leader's tasks in round 0
    uses_tree: bool  # whether any array does
    server: list[int] | None  # its cell, if a dedicated one has the last word in a vote

    def tasks(self) -> Iterator[Task]:
        count, first = len(self.rounds), 1 if self.leader else 0
        if self.is_worker and (first or not self.streams):
            yield self._stage(0)
        if first:
            yield from self._stage_deposits(0)
            yield from self._tree_round()
        elif self.is_vote and not self.streams:
            yield from self._count_votes()
        for turn in range(first, count + self.pipeline.copy):
            partial, result, copy = (turn - lag for lag in self.pipeline)
            if turn < count:
                yield from self._begin(turn)
            if self.is_vote and self.streams and not first and partial == 0:
                yield from self._count_votes()
            if first <= partial < count:
                yield from self._partials(partial)
            if first <= result < count:
                yield from self._results(result)
                if not first:  # no result is still to come from another group
                    yield from self._post(result)
            if first <= copy < count:
                yield from self._finish(copy)
        if not self.streams:
            yield tasks.CopyOut([], count, self.reducers)
        if first and self.is_reducer:
            yield tasks.AwaitSends()
            if any(not chunk_sum.fills for each in self.rounds for chunk_sum in each.chunk_sums):
                yield tasks.AwaitSends(compressed=True)

    def _count_votes(self) -> Iterator[Task]:
        yield tasks.CountVotes()
        if self.server and self.is_worker:
            yield tasks.AwaitVerdict(self.server)

    def _stage(self, number: int) -> Task:
        """A worker that does not stream has all its rounds staged at once."""
        proposes = self.is_vote and number == 0
        if self.streams:
            return tasks.Stage(self.rounds[number].to_ring, number + 1, proposes, True)
        return tasks.Stage([], len(self.rounds), proposes, False)

    def _stage_deposits(self, number: int) -> Iterator[Task]:
        if copies := self.rounds[number].deposits:
            yield StageDeposits(copies)

    def _begin(self, number: int) -> Iterator[Task]:
        yield from self._stage_deposits(number)
        for chunk_sum in self.rounds[number].chunk_sums:
            if chunk_sum.route.children:
                yield tasks.Receive(chunk_sum, number, is_result=False)
        if self.streams:
            yield self._stage(number)

    def _partials(self, number: int) -> Iterator[Task]:
        for chunk_sum in self.rounds[number].chunk_sums:
            if chunk_sum.route.parent is not None:
                yield tasks.Sum(chunk_sum, number, is_final=False)
                yield tasks.Send(chunk_sum, number, is_result=False)
                yield tasks.Receive(chunk_sum, number, is_result=True)

    def _results(self, number: int) -> Iterator[Task]:
        for chunk_sum in self.rounds[number].chunk_sums:
            if chunk_sum.route.parent is None:
                if chunk_sum.peers:
                    yield tasks.AwaitReceives(chunk_sum, number, is_result=False)
                yield tasks.Sum(chunk_sum, number, is_final=True)
                if chunk_sum.peers:
                    yield tasks.Send(chunk_sum, number, is_result=True)

    def _finish(self, number: int) -> Iterator[Task]:
        for chunk_sum in self.rounds[number].chunk_sums:
            if chunk_sum.route.parent is not None:
                yield tasks.AwaitReceives(chunk_sum, number, is_result=True)
                yield from [tasks.Unpack(chunk_sum)] if chunk_sum.packed else ()
        if self.leader:
            yield from self._post(number)
        yield from self._copy_out(number)

    def _post(self, number: int) -> Iterator[Task]:
        if self.is_reducer:
            yield tasks.PostReduced(number + 1)

    def _copy_out(self, number: int) -> Iterator[Task]:
        if self.streams:
            reducers = self.reducers if number or not self.leader else self.leader
            yield tasks.CopyOut(self.rounds[number].from_results, number + 1, reducers)

    def _tree_round(self) -> Iterator[Task]:
        assert self.leader
        if self.is_vote:
            yield tasks.CountVotes()
        if self.links:
            yield Listen(self.links)
            yield from self.on_tree if self.is_vote or self.uses_tree else ()
        elif self.is_vote:
            yield tasks.AwaitVerdict(self.leader)
        yield from self._post(0)
        if self.uses_tree:
            yield from self._copy_out(0)
