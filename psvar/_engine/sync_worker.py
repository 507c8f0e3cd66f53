"""A worker in sync mode (BSP): pushes wait for the step's end, and pulls read the group's copy."""

import numpy as np

from psvar._data import arithmetic
from psvar._data.dtypes import Array, as_real
from psvar._data.errors import undefined_sum
from psvar._data.messages import GET
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._data.transfers import Transfer
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._engine.rank import Rank
from psvar._engine.replay import Replay, VoteReplay
from psvar._engine.worker import Worker
from psvar._protocol.calls import BARRIER, Block, Operation
from psvar._protocol.events import EndStep, Submit


class SyncWorker(Worker):
    def __init__(self, rank: Rank) -> None:
        super().__init__(rank)
        self._forgiven = 0  # the means that have missed a sync's weight before

    def push(self, copy: LocalCopy, delta: Array) -> Operation[None]:
        self.state.write_back(1 << copy.number)
        if self._transfers.busy >> copy.number & 1:
            yield from self._flush()
        if self.has_pushed(copy.number):
            copy.buffer.join(copy.outgoing, delta, copy.spec.label)
        else:
            copy.outgoing[...] = delta
            if copy.buffer.replaces_infinities and not arithmetic.is_finite(now := copy.shared):
                buffered, shared = as_real(copy.outgoing.reshape(-1)), as_real(now.reshape(-1))
                np.add(buffered, shared, buffered, where=~np.isfinite(shared))  # its new value
        self.note_push(copy.number, copy.value.nbytes)

    def pull(self, selection: Selection) -> Operation[None]:
        self.state.write_back(selection.mask)
        if self.state.pushed & selection.mask:
            yield from self._settle()
            yield from self._close_step(self._step_without_sync(), selection)
        self._read(selection)
        self._note_pull(selection)

    def end_step_if_pushed(self, number: int) -> Operation[None]:
        if self.has_pushed(number):
            yield from self._settle()
            yield from self._close_step(self._step_without_sync(), NO_VARIABLES)

    def sync(self, selection: Selection, weight: float | None, barrier: bool) -> Operation[None]:
        self.refuse_open_local()
        state, step = self.state, self._step_of(selection, weight, barrier)
        if state.has_new_task:
            yield from self.announce(state.weighed, selection)
        if self._rows.held or not self._executor.is_idle:
            yield from self._settle(step.weight)
        # The reducers can work out the changes themselves, if those count from the group's copy.
        has_other_pushes = state.pushed & ~self._directory.table_mask
        may_stream = step.weight and not (barrier or self._rank.membership.min_workers)
        if may_stream and not (has_other_pushes or selection.mask & ~state.aliased):
            yield from self._stream(step, selection)
            return
        self._buffer_changes(selection)
        if barrier:
            yield from self.finish_averages()
            self._end_step(step, selection)
            yield from self._arrive(BARRIER)
        else:
            yield from self._close_step(step, selection)
        self._read(selection)
        state.bytes_pushed += selection.nbytes
        state.bytes_pulled += selection.nbytes

    def replay_of_sync(self, selection: Selection) -> Replay | None:
        def usual(_: Operands, weight: float) -> Operation[None]:
            """The arrays may hold a part of the result, so they don't say what has changed."""
            step = EndStep(0, weight, unweighted=self.unweighted_sum(selection, False))
            return self._stream(step, selection)

        step = EndStep(selection.mask, 1.0, streams=True)
        is_possible = self._protocol.is_for_vote(step) and not selection.stand_ins
        return VoteReplay(self._rank, step, usual, selection) if is_possible else None

    def _stream(self, step: EndStep, selection: Selection) -> Operation[None]:
        selection.gather()
        self.state.pushed |= selection.mask
        yield from self._close_step(step, selection, selection.operands)
        selection.scatter()
        self.state.bytes_pushed += selection.nbytes
        self.state.bytes_pulled += selection.nbytes

    def _start_overlap(self, selection: Selection, weight: float) -> Operation[None]:
        step = self._step_of(selection, weight, barrier=False)
        yield from self._settle(weight)
        self._buffer_changes(selection)
        self.state.bytes_pushed += selection.nbytes
        self._end_step(step, selection)

    def _finish_overlap(self, selection: Selection) -> Operation[None]:
        yield self._wait_for_clock(self.state.clock)
        self._alias(selection)

    def _end_open_step(self) -> None:
        self._end_step(self._step_without_sync(then_waits=True), NO_VARIABLES)

    def _step_of(self, selection: Selection, weight: float | None, barrier: bool) -> EndStep:
        """How a sync ends the step, apart from what it pushes."""
        state, means = self.state, self._directory.mean_mask
        missed, state.missed_weight = state.missed_weight, 0
        is_idle = barrier and weight is None and not self._has_change(selection, means)
        if barrier and not weight:  # it closes a loop whose steps have ended in other ways
            missed = 0
        elif missed and weight != 0 and self._has_change(selection, means):
            # Once, that was a step of its own, as in a set-up. A loop would do it again.
            missed, self._forgiven = missed & self._forgiven, missed | self._forgiven
        return EndStep(
            0,
            1.0 if weight is None else weight,
            then_waits=barrier,
            unchanged=self.unchanged(selection),
            is_idle=is_idle,
            unweighted=missed or self.unweighted_sum(selection, barrier or weight not in (None, 1)),
        )

    def _has_change(self, selection: Selection, mask: int) -> bool:
        copies = self.state.among(selection.mask & mask)
        return bool(self.state.weighed & mask) or any(copy.has_changed for copy in copies)

    def _step_without_sync(self, then_waits: bool = False) -> EndStep:
        self.state.missed_weight |= self.state.weighed & self._directory.mean_mask
        return EndStep(0, 1.0, then_waits=then_waits)

    def _close_step(
        self, step: EndStep, to_pull: Selection, operands: Operands = NO_OPERANDS
    ) -> Operation[None]:
        """Ends the step, and waits for its result."""
        try:
            self._end_step(step, to_pull, operands)
            yield self._wait_for_clock(self.state.clock)
        finally:
            self.state.step_operands, self.state.to_pull = NO_OPERANDS, 0

    def _end_step(
        self, step: EndStep, to_pull: Selection, operands: Operands = NO_OPERANDS
    ) -> None:
        state = self.state
        pushed = state.weighed if step.weight else state.weighed & ~self._directory.mean_mask
        pushed |= state.put & ~self._directory.counting_mask  # so that the step can have a vote
        step = step._replace(mask=pushed, streams=bool(operands.sources), put=state.put & ~pushed)
        state.step_operands, state.to_pull = operands, to_pull.mask
        self._count_step()
        self._rank.tell(Submit(step))

    def _wait_for_clock(self, clock: int) -> Block:
        steps = self._protocol.steps
        return Block(lambda: steps.done >= clock, "step", clock)

    def _buffer_changes(self, selection: Selection) -> None:
        """Adds each variable's change since its last pull to its send buffer."""
        for copy in selection.copies:
            try:
                self._buffer_change(copy)
            except FloatingPointError:
                raise undefined_sum(copy.spec.label, copy.spec.dtype) from None
        self.state.pushed |= selection.mask

    def _buffer_change(self, copy: LocalCopy) -> None:
        is_first, value, last = not self.has_pushed(copy.number), copy.value, copy.last
        if copy.buffer.replaces_infinities and self._has_infinity(copy):
            arithmetic.stage_beside_infinities(copy.outgoing, value, last, copy.shared, is_first)
        elif is_first:
            copy.buffer.write_change(copy.outgoing, value, last)
        else:
            for new, old, buffered in arithmetic.blocks(value, last, copy.outgoing):
                copy.buffer.write_change(change := np.empty_like(old), new, old)
                copy.buffer.join(buffered, change, copy.spec.label)

    def _has_infinity(self, copy: LocalCopy) -> bool:
        now = copy.shared
        return not (
            arithmetic.is_finite(now) and (now is copy.last or arithmetic.is_finite(copy.last))
        )

    def _read(self, selection: Selection) -> None:
        self._alias(selection)
        for copy in selection.copies:
            copy.value[...] = copy.last

    def _alias(self, selection: Selection) -> None:
        state = self.state
        if to_alias := selection.mask & ~state.aliased:
            for copy in state.among(to_alias):
                copy.last = copy.shared
            state.aliased |= to_alias
        state.to_pull = 0

    def _start_from(self, copy: LocalCopy) -> None:
        self._alias(Selection([copy]))

    def _fetch(self, selection: Selection, root: int | None) -> Operation[None]:
        """Brings the other groups' shards into this one's copy, which each step then keeps whole.

        Its other workers may do the same, and write the same bytes. A root in this group has
        written them there already.
        """
        if root is None or self._rank.membership.workers[root] not in self._rank.store.group:
            yield from self._transfers.run(Transfer(GET, selection.mask, {}, {}))
            yield from self._flush()
        self._read(selection)
        self._note_pull(selection)
