"""A rank's part in a cut: when it can stand there, and the copies or files that it then makes."""

from collections.abc import Callable

from psvar._data.executor import Executor
from psvar._data.store import Store
from psvar._engine.interfaces import Checkpoints
from psvar._engine.state import WorkerState
from psvar._protocol import actions
from psvar._protocol.calls import Block, Operation
from psvar._protocol.events import HeldBack
from psvar._protocol.machine import Protocol
from psvar._protocol.messages import BeginLoop, Part, Position, Snapshot


class Cutting:
    def __init__(
        self,
        protocol: Protocol,
        store: Store,
        executor: Executor,
        worker: WorkerState,
        checkpoints: Checkpoints,
    ) -> None:
        self.has_shards = False  # whether the checkpoint's thread does
        self._protocol, self._cuts = protocol, protocol.cuts
        self._store, self._executor = store, executor
        self._worker, self._checkpoints = worker, checkpoints
        self._is_last = False  # whether no worker may be left to wait for the files

    def sit_out(self) -> Operation[None]:
        """For a call of the worker. One that has an open step goes first, for a while."""
        protocol, cuts, worker = self._protocol, self._cuts, self._worker

        def is_over() -> bool:
            # If the checkpoint ends the job, the call must raise, unless it only leaves.
            return worker.is_leaving if protocol.failure else not cuts.current

        while cuts.current and (not worker.pushed or cuts.is_overdue):
            yield Block(is_over, "checkpoint")
            if protocol.failure:
                return

    def can_stand(self) -> bool:
        protocol, cuts = self._protocol, self._cuts
        if cuts.current is None or cuts.is_standing or protocol.votes.proposal:
            return False
        if protocol.exchanges.is_stepping:  # a server may lag behind the workers that have stopped
            return False
        if isinstance(cuts.current.task, Snapshot):
            return not protocol.failure
        has_open_step = self._worker.pushed and not (cuts.is_overdue or protocol.passes.own_stop)
        is_busy = self._checkpoints.is_writing or not self._executor.is_idle
        return not (has_open_step or is_busy)

    def poll(self, post: Callable[..., None]) -> bool:
        """With `Rank.post`. Returns whether anything has moved."""
        store, checkpoints, own = self._store, self._checkpoints, self._store.rank
        if self.can_stand():
            post(own, Part("stand", {own: self._stand()}))
            return True
        has_moved = checkpoints.poll()
        is_done = self.has_shards and checkpoints.is_done()
        while checkpoints.outbox:
            has_moved = True
            post(*checkpoints.outbox.popleft())
        if not is_done or (self._is_last and checkpoints.is_writing):
            return has_moved
        self.has_shards = False
        held_back, checkpoints.held_back = checkpoints.held_back, 0
        if store.options.mode == "sync":
            post(own, HeldBack(held_back))
        elif own in store.membership.worker_id:
            self._executor.transfers.held_back |= held_back & ~store.nonlinear_mask
        post(own, Part("leave", {own: checkpoints.ends_job}))
        return True

    def _stand(self) -> tuple[Position | None, bool] | None:
        protocol, worker = self._protocol, self._worker
        assert self._cuts.current
        if isinstance(task := self._cuts.current.task, Snapshot):
            # With part of the next step done on the devices, the observer must ask again.
            clock = None if protocol.exchanges.has_begun_on_device else protocol.steps.done
            for _, mask in task.masks if clock is not None else ():
                worker.write_back(mask)
            self._executor.shard_copies.send(task.masks, clock)
            return None
        worker.write_back()
        position = None
        if (own := self._store.membership.worker_id.get(self._store.rank)) is not None:
            clock = max(worker.clock, protocol.exchanges.clock)  # a barrier may just have ended
            position = Position(own, clock, worker.is_inactive, worker.declared)
        return position, self._checkpoints.stop_is_wanted

    def run(self, action: actions.RunCheckpoint) -> None:
        worker, self.has_shards = self._worker, True
        are_inactive = all(each.is_inactive for each in action.begin.positions)
        self._is_last = are_inactive and worker.is_leaving
        if isinstance(action.task, BeginLoop):
            worker.passes_begun = 0
        self._checkpoints.start(*action)
