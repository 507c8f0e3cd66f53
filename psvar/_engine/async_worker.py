"""A worker in stale (SSP) or async mode: pushes go to the shards at once, and pulls read them."""

import functools
from typing import Any

from psvar._data.dtypes import Array
from psvar._data.messages import ADD, GET
from psvar._data.transfers import Transfer
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._engine.rank import Rank
from psvar._engine.replay import AsyncReplay, Replay
from psvar._engine.worker import Worker
from psvar._protocol.calls import BARRIER, Block, Operation


class AsyncWorker(Worker):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._stale = rank.stale_clock
        self._staleness = rank.options.staleness or 0
        self._has_read = False  # whether a sync that does not wait could read as it pushed

    def push(self, copy: LocalCopy, delta: Array) -> Operation[None]:
        if self._transfers.busy >> copy.number & 1:
            yield from self._flush()
        yield from self.announce(1 << copy.number)
        self.note_push(copy.number, copy.value.nbytes)
        yield from self._write(ADD, copy, delta)

    def pull(self, selection: Selection) -> Operation[None]:
        if self.state.pushed & selection.mask:
            yield from self._end_step(0, selection)
        else:
            yield from self._get(selection, selection.arrays)
        selection.scatter()
        self._note_pull(selection)

    def end_step_if_pushed(self, number: int) -> Operation[None]:
        if not self.has_pushed(number):
            return
        if self._stale:
            yield from self._end_step(0, NO_VARIABLES)
            return
        # No clock needs the pushes confirmed, and each server has them before the pull.
        if self._rows.held:
            yield from self._rows.send_held(1, 0)
        if not self._rows.has_read():
            yield Block(self._rows.has_read)
        self._count_step()

    def sync(self, selection: Selection, weight: float | None, barrier: bool) -> Operation[None]:
        self.refuse_open_local()
        if self.state.has_new_task:
            yield from self.announce(0, selection)
        if self._transfers.busy & selection.mask:
            yield from self._flush()
        changed = self._open_push(selection)
        if barrier or changed is not selection:
            yield from self._transfer(ADD, changed, {})
        if barrier:
            yield from self.finish_averages()  # a wait must show no clock that the others lack
            self._count_step()
            yield from self.collective(BARRIER)
            yield from self._get(selection, selection.arrays)
        else:
            yield from self._end_step(ADD if changed is selection else 0, selection)
        selection.scatter()
        self.state.bytes_pulled += selection.nbytes

    def replay_of_sync(self, selection: Selection) -> Replay | None:
        always_waits = self._stale and not self._staleness
        if always_waits or selection.stand_ins or self._transfers.plan(selection.mask).remote:
            return None
        return AsyncReplay(self._rank, selection)

    def _start_overlap(self, selection: Selection, weight: float) -> Operation[None]:
        yield from self._settle()  # a clock vouches for all pushes before it
        changed, clock = self._open_push(selection), self.state.clock + 1
        self._has_read = changed is selection and self._may_read(clock)
        announcement = self._stale and functools.partial(self._stale.announce, clock)
        yield from self._transfer(ADD | GET * self._has_read, changed, {}, announcement)
        self._count_step()

    def resume_overlap(self) -> None:
        super().resume_overlap()
        self._has_read = True

    def _finish_overlap(self, selection: Selection) -> Operation[None]:
        yield from self._flush()
        if not self._has_read:
            yield self._wait_to_read()
            yield from self._get(selection, {})

    def _end_open_step(self) -> None:
        self._count_step()

    def _open_push(self, selection: Selection) -> Selection:
        """Returns what is to be pushed. An optimizer would run on a change of zero."""
        if unchanged := self.unchanged(selection):
            selection = Selection(self.state.among(selection.mask & ~unchanged))
        selection.gather()
        self.state.pushed |= selection.mask
        self.state.bytes_pushed += selection.nbytes
        return selection

    def _end_step(self, action: int, selection: Selection) -> Operation[None]:
        """Does `action`, ends the step and reads: in one round trip, if nobody is behind."""
        may_read = self._may_read(self.state.clock + 1)
        if action := action | GET if may_read else action:
            yield from self._transfer(action, selection, selection.arrays)
        if self._rows.held or not self._executor.is_idle:
            yield from self._settle()  # a clock vouches for the pushes before it
        self._count_step()
        if self._stale:
            self._rank.announce_clock()
        if not may_read:
            yield self._wait_to_read()
            yield from self._get(selection, selection.arrays)

    def _may_read(self, clock: int) -> bool:
        return not self._stale or self._stale.may_read(clock)

    def _wait_to_read(self) -> Block:
        clock, in_memory = self.state.clock, self._rank.membership.is_one_group
        return Block(
            lambda: self._may_read(clock), "step", clock - self._staleness, None, in_memory
        )

    def _transfer(
        self, action: int, selection: Selection, destinations: dict[int, Array], then: Any = None
    ) -> Operation[None]:
        transfer = Transfer(action, selection.mask, selection.arrays, destinations, True, then)
        return self._transfers.run(transfer)

    def _get(self, selection: Selection, destinations: dict[int, Array]) -> Operation[None]:
        yield from self._transfer(GET, selection, destinations)
        yield from self._flush()

    def _start_from(self, copy: LocalCopy) -> None:
        copy.pulled[...] = copy.value
