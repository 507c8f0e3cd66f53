"""A worker in stale or async mode: pushes go to the shards at once, and pulls read them."""

import functools

import numpy as np

from psvar._node.context import POLL, Block, Operation
from psvar._node.node import Node
from psvar._protocol.messages import ADD, GET, Call
from psvar._protocol.steps import PARKED
from psvar._store import kernels
from psvar._store.dtypes import Array
from psvar._worker import in_place
from psvar._worker.replica import OPERANDS, Replica, Selection, select
from psvar._worker.worker import BARRIER, NO_VARIABLES, Worker


class LooseWorker(Worker):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._clocks = node.clocks
        self._staleness = node.context.options.staleness or 0
        self._plan = functools.lru_cache(maxsize=64)(self._plan_in_place)
        self._is_half_way = False  # through a sync in place
        self._has_read = False  # whether a sync that does not wait could read as it pushed

    def push(self, replica: Replica, delta: Array) -> Operation[None]:
        bit = 1 << replica.number
        if self._shards.busy & bit:
            yield from self._flush()
        yield from self.sit_out_pause()
        replica.outgoing[...] = delta
        self.note_push(replica.number, replica.value.nbytes)
        yield from self._shards.transfer(ADD, bit)

    def pull(self, selection: Selection) -> Operation[None]:
        if self._pushed & selection.mask:
            yield from self._end_step(0, selection)
        else:
            yield from self._get(selection)
        self._hand_over(selection)

    def end_step_if_pushed(self, number: int) -> Operation[None]:
        if not self.has_pushed(number):
            return
        if self._node.context.options.mode == "stale":
            yield from self._end_step(0, NO_VARIABLES)
            return
        # No clock needs the pushes confirmed, and each server has them before the pull.
        if not self._rows.has_read():
            yield Block(self._rows.has_read)
        self._count_step()

    def sync(self, selection: Selection, weight: float, barrier: bool) -> Operation[None]:
        may_read = self._clocks.floor > self.clock - self._staleness
        is_routine = may_read and self.has_seen_change and not barrier
        if not (is_routine and (chunks := self._plan(selection.mask))):
            yield from self._sync_in_stages(selection, barrier)
            return
        if self._pauses.current:
            yield from self.sit_out_pause()
        self._pushed |= selection.mask
        # Any error from here on ends the job, so nothing needs undoing. The loop stands here
        # because one more generator would add a tenth to the shortest syncs.
        self._is_half_way = True
        for value, pulled, shard, lock, apply, then_poll in chunks:
            kernels.write_change(pulled, value, pulled)
            if not lock.try_take():
                yield from in_place.take(lock)
            yield None
            if apply:
                apply()
                pulled[...] = shard
            else:
                shard[...] = np.add(shard, pulled, pulled)
            lock.release()
            value[...] = pulled
            if then_poll:
                yield POLL
        self._is_half_way = False
        self.bytes_pushed += selection.nbytes
        self.bytes_pulled += selection.nbytes
        if not (self._shards.is_idle() and self._rows.is_idle()):
            yield Block(self._is_idle)  # a clock vouches for the pushes before it
        self._count_step()
        self._clocks.advance(self.clock)
        if self._pauses.current:
            yield from self.sit_out_pause()

    def release(self) -> None:
        super().release()
        self._plan.cache_clear()

    def _plan_in_place(self, mask: int) -> list[in_place.Chunk]:
        return in_place.plan(self._node.context, self._among(mask), mask)

    def _sync_in_stages(self, selection: Selection, barrier: bool) -> Operation[None]:
        if not self.has_seen_change:
            self._look_for_change(selection)
        yield from self._stage_changes(selection)
        if barrier:
            yield from self._shards.transfer(ADD, selection.mask)
            self._count_step()
            yield from self.meet(BARRIER)
            yield from self._get(selection)
        else:
            yield from self._end_step(ADD, selection)
        if not self.has_seen_change:
            self._look_for_change(selection)
        self._hand_over(selection)

    def _is_idle(self) -> bool:
        return not self._is_half_way and super()._is_idle()

    def _stage_changes(self, selection: Selection) -> Operation[None]:
        if self._shards.busy & selection.mask:
            yield from self._flush()
        if self._pauses.current:
            yield from self.sit_out_pause()
        self._pushed |= selection.mask
        kernels.write_changes(map(OPERANDS, selection.replicas))
        self.bytes_pushed += selection.nbytes

    def _start_exchange(self, selection: Selection, weight: float) -> Operation[None]:
        yield from self._flush()  # a clock vouches for all pushes before it
        yield from self._stage_changes(selection)
        clock = self.clock + 1
        self._has_read = self._clocks.floor >= clock - self._staleness
        announce = functools.partial(self._clocks.advance, clock)
        yield from self._shards.transfer(ADD | GET * self._has_read, selection.mask, announce)
        self._count_step()

    def _finish_exchange(self, selection: Selection) -> Operation[None]:
        yield from self._flush()
        if not self._has_read:
            yield self._wait_for_floor(self.clock - self._staleness)
            yield from self._get(selection)

    def refetch(self, call: Call) -> Operation[None]:
        yield from self.pull(select(*self.replicas.values()))
        yield from self.meet(call)  # nobody pushes before all have read

    def _end_step(self, action: int, selection: Selection) -> Operation[None]:
        """Does `action`, ends the step and reads: in one round trip, if nobody is behind."""
        needed = self.clock + 1 - self._staleness
        may_read = self._clocks.floor >= needed
        if action := action | GET if may_read else action:
            yield from self._shards.transfer(action, selection.mask)
        yield from self._flush()  # a clock vouches for the pushes before it
        self._count_step()
        self._clocks.advance(self.clock)
        if not may_read:
            yield self._wait_for_floor(needed)
            yield from self._get(selection)
        if self._pauses.current:
            yield from self.sit_out_pause()

    def _get(self, selection: Selection) -> Operation[None]:
        yield from self._shards.transfer(GET, selection.mask)
        yield from self._flush()

    def _park(self, for_good: bool = False) -> None:
        if self._pushed:
            self._count_step()
        self._clocks.advance(PARKED)

    def _start_from(self, replica: Replica) -> None:
        replica.pulled[...] = replica.value

    def _fetch(self, replica: Replica) -> Operation[None]:
        yield from self.pull(select(replica))
