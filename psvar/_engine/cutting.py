"""A rank's part in a cut: when it can stand there, and the copies or files that it then makes."""

from typing import TYPE_CHECKING

from psvar._data.errors import DataError
from psvar._protocol import actions
from psvar._protocol.calls import Block, Operation
from psvar._protocol.events import HeldBack
from psvar._protocol.messages import BeginLoop, Part, Position, Snapshot

if TYPE_CHECKING:
    from psvar._engine.rank import Rank


class Cutting:
    def __init__(self, rank: "Rank") -> None:
        self.has_shards = False  # whether the checkpoint's thread does
        self._rank = rank
        self._protocol = rank.protocol
        self._cuts = rank.protocol.cuts
        self._is_last = False  # whether no worker may be left to wait for the files

    def sit_out(self) -> Operation[None]:
        """For a call of the worker. One that has an open step goes first, for a while."""
        protocol, cuts, worker = self._protocol, self._cuts, self._rank.worker

        def is_over() -> bool:
            # If the checkpoint ends the job, the call must raise, unless it only leaves.
            return worker.is_leaving if protocol.failure else not cuts.current

        while cuts.current and (not worker.pushed or cuts.is_overdue):
            yield Block(is_over, "checkpoint")
            if protocol.failure:
                return

    def can_stand(self) -> bool:
        rank, protocol, cuts = self._rank, self._protocol, self._cuts
        if cuts.current is None or cuts.is_standing or protocol.votes.proposal:
            return False
        if isinstance(cuts.current.task, Snapshot):
            return not (protocol.failure or protocol.exchanges.is_stepping)
        has_open_step = rank.worker.pushed and not (cuts.is_overdue or protocol.passes.own_stop)
        is_behind = protocol.steps.done < cuts.current.min_clock
        # One that did not wait may be writing to an entry of the loop.
        is_averaging = protocol.passes.own_stop and protocol.exchanges.running
        is_busy = is_averaging or rank.checkpoints.is_writing or not rank.executor.is_idle
        return not (has_open_step or is_behind or is_busy)

    def poll(self) -> bool:
        """Returns whether anything has moved."""
        rank, checkpoints = self._rank, self._rank.checkpoints
        if self.can_stand():
            rank.tell(Part("stand", {rank.number: self._stand()}))
            return True
        try:
            has_moved = checkpoints.poll()
            is_done = self.has_shards and checkpoints.is_done()
        except DataError as error:  # a loaded table has outgrown its memory
            self.has_shards = False
            rank.fail_for(error)
            return True
        while checkpoints.outbox:
            has_moved = True
            rank.post(*checkpoints.outbox.popleft())
        if not is_done or (self._is_last and checkpoints.is_writing):
            return has_moved
        self.has_shards = False
        held_back, checkpoints.held_back = checkpoints.held_back, 0
        if rank.options.mode == "sync":
            rank.tell(HeldBack(held_back))
        elif rank.number in rank.membership.worker_id:
            rank.executor.transfers.held_back |= held_back & ~rank.store.nonlinear_mask
        rank.tell(Part("leave", {rank.number: checkpoints.ends_job}))
        return True

    def _stand(self) -> tuple[Position | None, bool] | None:
        rank, protocol, worker = self._rank, self._protocol, self._rank.worker
        assert self._cuts.current
        if isinstance(task := self._cuts.current.task, Snapshot):
            # With part of the next step done on the devices, the observer must ask again.
            clock = None if protocol.exchanges.has_begun_on_device else protocol.steps.done
            for _, mask in task.masks if clock is not None else ():
                worker.write_back(mask)
            rank.executor.shard_copies.send(task.masks, clock)
            return None
        worker.write_back()
        position = None
        if (own := rank.membership.worker_id.get(rank.number)) is not None:
            clock = max(worker.clock, protocol.exchanges.clock)  # a barrier may just have ended
            position = Position(own, clock, worker.is_inactive, worker.declared)
        return position, rank.checkpoints.stop_is_wanted

    def run(self, action: actions.RunCheckpoint) -> None:
        worker, self.has_shards = self._rank.worker, True
        are_inactive = all(each.is_inactive for each in action.begin.positions)
        self._is_last = are_inactive and worker.is_leaving
        if isinstance(action.task, BeginLoop):
            worker.passes_begun = 0
        self._rank.checkpoints.start(*action)
