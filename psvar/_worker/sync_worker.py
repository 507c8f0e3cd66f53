"""A worker in sync mode: pushes wait in its stage, and pulls read its island's copy."""

import functools

from psvar._node.context import Operation
from psvar._node.node import Node
from psvar._node.rounds import Rounds
from psvar._protocol.messages import GET, Call
from psvar._store import kernels
from psvar._store.dtypes import Array
from psvar._worker.board import Board, is_possible
from psvar._worker.own_share import OwnShare
from psvar._worker.replica import OPERANDS, Replica, Selection, select
from psvar._worker.worker import BARRIER, NO_VARIABLES, Worker


class SyncWorker(Worker):
    """The island's copy stands still while this worker runs, so it can serve as the record of
    the last pull. A private record is made only before a wait that will not end in a pull.
    """

    def __init__(self, node: Node, rounds: Rounds) -> None:
        super().__init__(node)
        self._rounds = rounds
        self._board = Board(node.context) if is_possible(node.context) else None
        self._held_here = 0  # the variables whose shards all lie in this island
        self._borrowed = 0  # the variables whose record of the last pull is the island's copy
        self._own_share = functools.lru_cache(maxsize=64)(self._plan_own_share)

    def push(self, replica: Replica, delta: Array) -> Operation[None]:
        bit = 1 << replica.number
        if self._shards.busy & bit:
            yield from self._flush()
        if self._pushed & bit:
            kernels.add_delta(replica.outgoing, delta)
        else:
            replica.outgoing[...] = delta
        self.note_push(replica.number, replica.value.nbytes)

    def pull(self, selection: Selection) -> Operation[None]:
        if self._pushed & selection.mask:
            yield from self._end_step_for_pull(selection)
        self._read(selection)

    def end_step_if_pushed(self, number: int) -> Operation[None]:
        if self.has_pushed(number):
            yield from self._end_step_for_pull(NO_VARIABLES)

    def sync(self, selection: Selection, weight: float, barrier: bool) -> Operation[None]:
        if not self.has_seen_change:
            self._look_for_change(selection)
        if self._rows.held or not self._is_idle():
            yield from self._settle(weight)
        is_routine = self.has_seen_change and weight and not barrier
        if is_routine and not selection.mask & (self._pushed | ~self._borrowed):
            share = self._own_share(selection.mask)
            share.begin()
            self._note_staged(selection)
            try:
                yield None
                yield from self._close_step(weight, selection)
            except BaseException:
                share.abandon()
                raise
            share.finish()
            self.bytes_pulled += selection.nbytes
        else:
            yield from self._sync_through_stage(selection, weight, barrier)
        if self._pauses.current:
            yield from self.sit_out_pause()

    def release(self) -> None:
        super().release()
        self._board = None
        self._own_share.cache_clear()

    def _sync_through_stage(
        self, selection: Selection, weight: float, barrier: bool
    ) -> Operation[None]:
        self._stage_changes(selection)
        yield None
        if barrier:
            self._end_step(weight, selection, park=True)
            yield from self._arrive(BARRIER)
        else:
            yield from self._close_step(weight, selection)
        self._borrow(selection)
        if not self.has_seen_change:
            self._look_for_change(selection)
        self._hand_over(selection)

    def _plan_own_share(self, mask: int) -> OwnShare:
        return OwnShare(self._node.context, self._among(mask))

    def _start_exchange(self, selection: Selection, weight: float) -> Operation[None]:
        yield from self._settle(weight)
        self._stage_changes(selection)
        yield None
        self._end_step(weight, selection, park=False)

    def _finish_exchange(self, selection: Selection) -> Operation[None]:
        yield self._wait_for_floor(self.clock)
        self._borrow(selection)

    def refetch(self, call: Call) -> Operation[None]:
        self._rounds.mirrored = 0
        for replica in self.replicas.values():
            if not self._is_in_island(replica):
                replica.last = replica.pulled
                self._borrowed &= ~(1 << replica.number)
        everything = select(*self.replicas.values())
        yield from self._shards.transfer(GET, everything.mask & ~self._held_here)
        yield from self._flush()
        self._read(everything)

    def _meet_sparingly(self, call: Call, unchanged: int) -> Operation[None]:
        """An unchanged array is its own record of the last pull, so it is copied only if needed."""
        spared, folds = self._borrowed & unchanged, self._rounds.folds
        self._borrowed &= ~spared
        yield from self.meet(call)
        if self._rounds.folds == folds:
            self._borrowed |= spared
            return
        for replica in self._among(spared):
            replica.pulled[...] = replica.value
            replica.last = replica.pulled

    def _end_step_for_pull(self, selection: Selection) -> Operation[None]:
        yield from self._settle()
        yield from self._close_step(1.0, selection)
        yield from self.sit_out_pause()

    def _stage_changes(self, selection: Selection) -> None:
        fresh = selection.replicas
        if pushed_before := selection.mask & self._pushed:
            fresh = self._among(selection.mask & ~pushed_before)
            for replica in self._among(pushed_before):
                for change, staged in kernels.changes(
                    replica.value, replica.last, replica.outgoing
                ):
                    staged += change
        kernels.write_changes(map(OPERANDS, fresh))
        self._note_staged(selection)

    def _note_staged(self, selection: Selection) -> None:
        self._pushed |= selection.mask
        self.bytes_pushed += selection.nbytes

    def _close_step(self, weight: float, to_pull: Selection) -> Operation[None]:
        """Ends the step, and waits for its result."""
        pushed, board = self._leave_step(weight, to_pull), self._board
        if board and self._pauses.has_wish:
            board.stand_aside(self.clock)
        elif board:
            barriers = self._node.meetings.released
            if (yield from board.try_close(self.clock, pushed, weight, barriers)):
                self._rounds.count_closed()
                return
        self._rounds.end_step(pushed, weight, park=False)
        yield self._wait_for_floor(self.clock)

    def _end_step(self, weight: float, to_pull: Selection, park: bool) -> None:
        pushed = self._leave_step(weight, to_pull)
        if self._board and park:
            self._board.park(self._node.meetings.released + 1)
        elif self._board:
            self._board.stand_aside(self.clock)
        self._rounds.end_step(pushed, weight, park)

    def _leave_step(self, weight: float, to_pull: Selection) -> int:
        """Returns the variables that count as pushed in it."""
        self._make_private(self._borrowed & ~to_pull.mask)
        pushed = self._pushed if weight else self._pushed & ~self._node.context.directory.mean_mask
        self._count_step()
        return pushed

    def _before_waiting(self) -> None:
        self._make_private(self._borrowed)

    def _park(self, for_good: bool = False) -> None:
        if self._board:
            self._board.park(None if for_good else self._node.meetings.released + 1)
        if pushed := self._pushed:
            self._count_step()
            self._rounds.end_step(pushed, 1.0, park=True)
        else:
            self._rounds.park()

    def _make_private(self, mask: int) -> None:
        if mask:
            for replica in self._among(mask):
                replica.pulled[...] = replica.shared
                replica.last = replica.pulled
            self._borrowed &= ~mask

    def _read(self, selection: Selection) -> None:
        self._borrow(selection)
        self._hand_over(selection)

    def _borrow(self, selection: Selection) -> None:
        """A variable that the island lacks has not moved since it was fetched."""
        in_island = self._rounds.mirrored | self._held_here
        if to_borrow := selection.mask & in_island & ~self._borrowed:
            for replica in self._among(to_borrow):
                replica.last = replica.shared
            self._borrowed |= to_borrow

    def _is_in_island(self, replica: Replica) -> bool:
        context, bit = self._node.context, 1 << replica.number
        shards = context.directory.variables[replica.number].shards
        if all(owner in context.island for owner, _ in shards):
            self._held_here |= bit
        return bool((self._rounds.mirrored | self._held_here) & bit)

    def _start_from(self, replica: Replica) -> None:
        if self._is_in_island(replica):
            replica.last = replica.shared
            self._borrowed |= 1 << replica.number
        else:
            replica.pulled[...] = replica.value

    def _fetch(self, replica: Replica) -> Operation[None]:
        if not self._is_in_island(replica):
            yield from self._shards.transfer(GET, 1 << replica.number)
            yield from self._flush()
        self._read(select(replica))

    def _fetch_assigned(self, replica: Replica, call: Call) -> Operation[None]:
        # No third meeting: no push takes effect before this worker has ended the step.
        self._rounds.mirrored &= ~(1 << replica.number)
        yield from self._fetch(replica)
