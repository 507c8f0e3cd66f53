"""A worker's calls, as far as they are the same in every mode. Arguments arrive checked."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from psvar._data.arithmetic import EXTREMES
from psvar._data.dtypes import Array
from psvar._data.errors import DataError
from psvar._data.messages import ADD, IN_FULL, SET
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._data.transfers import Transfer
from psvar._engine.local_copy import NO_VARIABLES, LocalCopy, Selection
from psvar._engine.rank import Rank
from psvar._engine.replay import Replay
from psvar._errors import Error, MismatchError, UsageError, callers_own
from psvar._protocol.calls import POLL, ArraySpec, Block, Call, Errand, Operation
from psvar._protocol.events import Enter, Leave, Submit
from psvar._protocol.messages import Declare, Filled, Pushing
from psvar._protocol.placement import Placed, numbers_in
from psvar._protocol.specs import Spec

_END = Block(bool)


class Outcome(NamedTuple):
    """Of a collective call."""

    value: Any  # the workers' values, combined
    present: int  # the workers that took part, with a bit for each rank


def _or_else(block: Block, condition: Callable[[], bool]) -> Block:
    return block._replace(ready=lambda: block.ready() or condition())


class Worker(abc.ABC):
    def __init__(self, rank: Rank) -> None:
        self.id = rank.membership.script_ranks.index(rank.number)
        self.state = rank.worker
        self._rank = rank
        self._protocol = rank.protocol
        self._directory = rank.store.directory
        self._executor = rank.executor
        self._transfers = rank.executor.transfers
        self._rows = rank.executor.rows
        self._coordinator = rank.membership.coordinator
        rank.open_step.end_if_pushed = self.end_step_if_pushed

    @abc.abstractmethod
    def push(self, copy: LocalCopy, delta: Array) -> Operation[None]: ...

    @abc.abstractmethod
    def pull(self, selection: Selection) -> Operation[None]: ...

    @abc.abstractmethod
    def sync(self, selection: Selection, weight: float | None, barrier: bool) -> Operation[None]:
        """Without a weight it counts as 1, unless it only closes the worker's loop."""

    @abc.abstractmethod
    def end_step_if_pushed(self, number: int) -> Operation[None]:
        """What a pull of a table must do before it reads."""

    @abc.abstractmethod
    def _start_overlap(self, selection: Selection, weight: float) -> Operation[None]:
        """The part of a sync that reads the user's arrays and ends the step."""

    @abc.abstractmethod
    def _finish_overlap(self, selection: Selection) -> Operation[None]:
        """The rest, up to where the result is each copy's last pull."""

    @abc.abstractmethod
    def _end_open_step(self) -> None:
        """Before the worker becomes inactive, if its step holds pushes."""

    @abc.abstractmethod
    def _start_from(self, copy: LocalCopy) -> None:
        """On the root: takes the starting value as the last one pulled."""

    def _fetch(self, selection: Selection, root: int | None) -> Operation[None]:
        """Pulls variables that this root has just set, or else a load."""
        return self.pull(selection)

    def replay_of_sync(self, selection: Selection) -> Replay | None:
        """For a plain sync that finds a change in each variable with an optimizer."""
        return None

    # Declarations

    def agree(self, spec: Spec) -> Operation[Placed]:
        """Waits until the root's declaration is in the directory, and compares this one to it."""
        name, declared, protocol = spec.name, self._rank.store.directory.by_name, self._protocol

        def is_placed() -> bool:
            return name in declared and not protocol.failure  # which may be for lack of room

        if spec.root != self.id:
            root = self._rank.membership.workers[spec.root]
            yield Block(
                lambda: is_placed() or root in protocol.view.lost, "declaration", spec.root, name
            )
            if name not in declared and not spec.starts_by_rule:
                raise self.root_is_lost(spec.root, f"declared {spec.label}")
        if spec.root == self.id or not is_placed():
            self._rank.post(self._coordinator, Declare(spec))  # the first to arrive counts
            yield Block(is_placed)
        if declared[name].spec != spec:
            raise self._mismatch(spec, declared[name].spec)
        return declared[name]

    def declare(self, spec: Spec, value: Array) -> Operation[LocalCopy]:
        placed = yield from self.agree(spec)
        copy = LocalCopy(placed, self._rank.store.buffers[placed.span[0]], value)
        self.state.copies[placed.number] = copy
        if spec.root == self.id:
            filled = self._coordinator, Filled(placed.number)
            yield from self._write(SET, copy, value, lambda: self._executor.outcomes.append(filled))
            self._start_from(copy)
        else:
            yield from self.await_filling(placed)
            yield from self._fetch(Selection([copy]), spec.root)
        self.note_declared(placed.number)
        return copy

    def await_filling(self, placed: Placed) -> Operation[None]:
        number, declarations = placed.number, self._protocol.declarations
        yield Block(lambda: number in declarations.ready or number in declarations.unfilled)
        if number in declarations.unfilled:
            self.state.copies.pop(number, None)
            raise self.root_is_lost(placed.spec.root, f"given the start of {placed.spec.label}")

    def root_is_lost(self, root: int, deed: str) -> Error:
        membership = self._rank.membership
        who = membership.describe(membership.workers[root])
        return callers_own(Error(f"{who} was lost before it had {deed}."))

    def note_declared(self, number: int) -> None:
        self.state.declared |= 1 << number
        self._rank.progress.writes.count += 1

    # Syncs that overlap with the user's code

    def start_sync(self, selection: Selection, weight: float) -> Operation[None]:
        """No call on shared values, and no collective one, may come before `finish_sync`."""
        self.refuse_open_local()
        yield from self.announce(0, selection)
        self.state.is_overlapping = True
        yield from self._start_overlap(selection, weight)
        for copy in selection.copies:
            if copy.sent is None:
                copy.sent = np.empty_like(copy.value)
            copy.sent[...] = copy.value
            yield POLL

    def resume_overlap(self) -> None:
        """After a load of its result, and of each copy's `sent`."""
        self.state.is_overlapping = True

    def finish_sync(self, selection: Selection) -> Operation[None]:
        yield from self._finish_overlap(selection)
        self.state.is_overlapping = False
        for copy in selection.copies:
            assert copy.sent is not None
            copy.buffer.rebase(copy.value, copy.sent, copy.last)
        self.state.bytes_pulled += selection.nbytes

    # Collective calls

    def collective(
        self,
        call: Call,
        value: object = None,
        arrays: tuple[ArraySpec, ...] = (),
        operands: Operands = NO_OPERANDS,
    ) -> Operation[Outcome]:
        """`arrays` describes the `operands`."""
        if call.kind != "local":
            self.refuse_open_local()
        yield from self.finish_averages()
        yield from self._send_last_pushes()
        if self.state.pushed:
            self._end_open_step()
        return (yield from self._arrive(call, value, arrays, operands))

    def assign(self, copy: LocalCopy, value: Array | None, root: int) -> Operation[None]:
        call = Call("assign", copy.spec.name, root=root)
        self.state.unload(1 << copy.number)
        yield from self.set_by_root(call, None if value is None else self._write(SET, copy, value))
        yield from self.refetch(call, [copy])

    def refetch(self, call: Call, copies: Iterable[LocalCopy] | None = None) -> Operation[None]:
        """After an assign, or of all variables after a load."""
        selection = Selection(copies or self.state.copies.values())
        self.state.unload(selection.mask)
        yield from self._fetch(selection, call.root)
        # Or a reader would wait for the shards of a worker that has gone on to compute. Not after
        # a load, as a barrier would send what compression has held back, and change the bits.
        awaits_readers = call.kind == "assign" and not self._rank.membership.is_one_group
        # Nobody may push before all have read. In sync mode no push takes effect that soon.
        if awaits_readers or self._rank.options.mode != "sync":
            yield from self.collective(Call("pull", call.name))

    def set_by_root(
        self, call: Call, write: Operation[None] | None, rows: int | None = None
    ) -> Operation[None]:
        """Between two barriers: earlier pushes are in, and then the servers have the new values.

        `rows` is a checksum of those that this worker has named, if any.
        """
        assert call.root is not None
        root = self._rank.membership.workers[call.root]
        before = yield from self.collective(call, None if rows is None else {self.id: rows})
        named = before.value or {}
        others = [worker for worker in named if named[worker] != named.get(call.root)]
        if write and not others:
            yield from write
        after = yield from self.collective(call)
        if not before.present >> root & 1:
            raise self.root_is_lost(call.root, f"called {call}")
        if others:
            raise callers_own(
                UsageError(
                    f"worker {min(others)} gave {call} other rows than the root did, and only the "
                    "root's would be set. To set each worker's own, use put."
                )
            )
        if not after.present >> root & 1:
            raise DataError(f"{self.root_is_lost(call.root, f'ended {call}')} Some values are old.")

    def checkpoint(self, call: Call, task: object) -> Operation[None]:
        """A barrier, after which there is a cut for the lowest worker's task."""
        cuts = self._protocol.cuts
        before = cuts.tasks_done
        yield from self.collective(call, Errand(self.id, task))
        yield Block(lambda: cuts.tasks_done > before, "checkpoint")

    def set_rate(self, call: Call) -> Operation[None]:
        """No second barrier is needed: a server holds back a request that is ahead of it."""
        declarations = self._protocol.declarations
        before = declarations.rate_changes
        yield from self.collective(call)
        yield Block(lambda: declarations.rate_changes > before)

    def depart(self) -> Operation[None]:
        """Works in a failed job too."""
        state = self.state
        yield from self._until_failure(self.finish_averages())
        yield from self._until_failure(self._send_last_pushes())
        yield from self._until_failure(self._finish_writing())
        self._executor.rings.close_others()
        state.aliased = 0  # it has no more use for its last pulls
        if self._protocol.failure is None and state.pushed:
            self._end_open_step()
        state.is_inactive = True
        self._rank.tell(Submit(Leave()))
        if self._protocol.failure is None:  # or its pushes may be lost, so no wait for them may end
            self._pause_clock()

    def await_averages(self, count: int) -> Operation[None]:
        """The first so many, each in turn, as the coordinator must know which one is stuck."""
        averages = self._protocol.averages

        def is_done(count: int) -> Callable[[], bool]:
            return lambda: averages.done >= count

        for each in [each for each in self.state.averages if each.number < count]:
            yield Block(is_done(each.number + 1), "average", each.number, each.call)
        if averages.done < count:
            yield Block(is_done(count))

    def finish_averages(self) -> Operation[None]:
        """Before the worker becomes inactive, and so absent from any further ones."""
        return self.await_averages(self._rank.averages_begun)

    def _finish_writing(self) -> Operation[None]:
        checkpoints = self._rank.checkpoints
        while checkpoints.is_writing:  # the next save may begin as this one ends
            yield Block(lambda: not checkpoints.is_writing, "checkpoint")

    def _send_last_pushes(self) -> Operation[None]:
        yield from self._settle()
        if self._transfers.held_back:
            yield from self._send_held_back()
            yield from self._flush()

    def _until_failure(self, operation: Operation[None]) -> Operation[None]:
        protocol = self._protocol
        try:
            while not protocol.failure and (block := next(operation, _END)) is not _END:
                yield block and _or_else(block, lambda: protocol.failure is not None)
        except DataError as error:
            self._rank.fail_for(error)
        finally:
            operation.close()

    # For all calls

    def have_workers_left(self) -> Operation[bool]:
        yield POLL
        return self._protocol.ending.have_workers_left

    def has_pushed(self, number: int) -> bool:
        return bool(self.state.pushed >> number & 1)

    def unchanged(self, selection: Selection) -> int:
        """Those of its variables with an optimizer that the worker has nothing for."""
        mask = selection.mask & self._directory.optimizer_mask
        if self._rank.options.mode == "sync":  # and elsewhere the rule has run on each push
            mask &= ~self.state.pushed
        return sum(1 << copy.number for copy in self.state.among(mask) if not copy.has_changed)

    def unweighted_sum(self, selection: Selection, may_be_idle: bool = True) -> int:
        """If there is no mean that a weight could be for: a sum that the worker has changed."""
        if (state := self.state).declared & self._directory.mean_mask:
            return 0
        changed = (1 << copy.number for copy in selection.copies if copy.has_changed)
        return state.weighed or (next(changed, 0) if may_be_idle else selection.mask)

    def set_last_pull(self, copy: LocalCopy, values: Array) -> None:
        self.state.unload(1 << copy.number)
        self._transfers.recorded.clear()
        copy.pulled[...], copy.last = values, copy.pulled
        self.state.aliased &= ~(1 << copy.number)

    def note_push(self, number: int, nbytes: int, is_put: bool = False) -> None:
        state, bit = self.state, 1 << number
        if is_put:
            state.put, state.only_put = state.put | bit, state.only_put | bit & ~state.pushed
        else:
            state.only_put &= ~bit
        state.pushed |= bit
        state.bytes_pushed += nbytes
        self._rank.open_step.note_push()
        self._rank.progress.writes.count += 1

    def refuse_open_local(self, mask: int = -1) -> None:
        """Nothing tells a loop that goes on from one that was left while its iterator lives."""
        if mask := mask & self.state.in_local:
            label = self._directory.variables[mask.bit_length() - 1].spec.label
            raise DataError(
                f"{self._rank.membership.describe(self._rank.number)} has written to {label} while "
                "a loop over its local() is open, so no read of it, sync or barrier may come "
                "before its end. Make the call before or after it. If a break has left the loop, "
                "its iterator, zip or enumerate is kept in a name: write it into the for statement."
            )

    def announce(self, mask: int, selection: Selection = NO_VARIABLES) -> Operation[None]:
        """Before changes leave the worker. To repeat its tasks may then count them twice."""
        if not self.state.has_new_task:
            return
        mask |= sum(1 << copy.number for copy in selection.copies if copy.has_changed)
        if any(self._directory.variables[n].spec.reduce not in EXTREMES for n in numbers_in(mask)):
            self.state.has_new_task, tickets = False, self._protocol.tickets
            before = tickets.answers
            self._rank.post(self._coordinator, Pushing())
            yield Block(lambda: tickets.answers > before)

    def _arrive(
        self,
        call: Call,
        value: object = None,
        arrays: tuple[ArraySpec, ...] = (),
        operands: Operands = NO_OPERANDS,
    ) -> Operation[Outcome]:
        state, exchanges, barriers = self.state, self._protocol.exchanges, self._protocol.barriers
        before = barriers.decided
        state.is_inactive, state.operands = True, self._executor.deposit(operands)
        try:
            self._pause_clock()
            self._rank.tell(Submit(Enter(call, state.clock, value, arrays)))
            yield Block(lambda: barriers.decided > before, "barrier", before, call)
            state.clock, state.is_inactive, met = exchanges.clock, False, exchanges.last_barrier
            if barriers.done == before:
                yield Block(lambda: barriers.done > before)
            outcome = Outcome(met.value, met.present)
        finally:
            state.operands = NO_OPERANDS
        self._rank.progress.steps.count += 1
        if met.call.refusal and not call.refusal:
            raise callers_own(UsageError(met.call.refusal))
        return outcome

    def _pause_clock(self) -> None:
        if self._rank.stale_clock:
            self._rank.stale_clock.pause(self.state.clock)

    def _write(
        self, action: int, copy: LocalCopy, array: Array, then: Any = None
    ) -> Operation[None]:
        """`array` has the variable's shape, and is free again when this ends."""
        if not (
            array.flags.c_contiguous and array.flags.aligned and array.dtype == copy.pulled.dtype
        ):
            copy.outgoing[...], array = array, copy.outgoing
        sources = {copy.number: array.reshape(-1)}
        yield from self._transfers.run(Transfer(action, 1 << copy.number, sources, {}, then=then))

    def _send_held_back(self) -> Operation[None]:
        """Outside sync mode, where each worker compresses its own pushes."""
        mask, zeros = self._transfers.held_back, {}
        for copy in self.state.among(mask):
            copy.outgoing.fill(0)
            zeros[copy.number] = copy.outgoing.reshape(-1)
        return self._transfers.run(Transfer(ADD | IN_FULL, mask, zeros, {}))

    def _flush(self) -> Operation[None]:
        executor = self._executor
        if not executor.is_idle:
            yield Block(lambda: executor.is_idle)

    def _settle(self, weight: float = 1.0) -> Operation[None]:
        """Before a step ends: all that this worker has pushed or asked for is with the servers."""
        if self.state.has_new_task and self._rank.options.mode == "sync":
            yield from self.announce(self.state.weighed)
        if self._rows.held:
            min_clock = self.state.clock if self._rank.options.mode == "sync" else 0
            yield from self._rows.send_held(weight, min_clock)
        yield from self._flush()

    def _count_step(self) -> None:
        self.state.count_step()
        self._rank.progress.steps.count += 1

    def _note_pull(self, selection: Selection) -> None:
        for copy in selection.copies:
            self._rank.progress.note_read(copy.number, copy.last)
        self.state.bytes_pulled += selection.nbytes

    def _mismatch(self, ours: Spec, theirs: Spec) -> MismatchError:
        membership = self._rank.membership
        we, they = (membership.describe(membership.script_ranks[n]) for n in (self.id, theirs.root))
        error = MismatchError(
            f"{we} declared {ours.name!r} with {ours}, but {they} declared it with {theirs}. "
            "Declare it alike on every worker, or give different variables different names."
        )
        return callers_own(error)
