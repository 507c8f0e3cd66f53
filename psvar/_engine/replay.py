"""Makes a call from its cached plan, with as little Python as possible.

A replay runs the plan first, and does the call's bookkeeping only once that has ended well. If it
cannot end soon, as another worker is late or differs, the executor takes the run over as it
stands, and the rest is an ordinary operation. Whether it applies follows from the rank's state
alone, so any calls may come between two of its runs.
"""

import abc
import copy
from collections.abc import Callable
from typing import Any

from psvar._data.compiled import AT_END, LOST
from psvar._data.errors import DataError
from psvar._data.reduction import advance
from psvar._data.tasks import NO_OPERANDS, Operands, Sum
from psvar._engine.local_copy import Selection
from psvar._engine.rank import Rank
from psvar._protocol.calls import POLL, Block, Operation, WaitKind
from psvar._protocol.events import Contribute, Enter, Proposal

ALL_TASKS = 1 << 10
_LOOKS = 48  # at the clocks in shared memory, which cost less than a call that waits

# The same call, made in the usual way. It must propose before it first yields.
Usual = Callable[[Operands, float], Operation[Any]]


class Replay(abc.ABC):
    """`start` and `proceed` return True once the call is complete, and None while it may yet be.

    After False, or to stop trying, run `rest()` before the rank takes any message.
    """

    uses_numpy: bool  # for its arithmetic
    waits_for: WaitKind = "servers"
    is_brief = False  # whether it should be handed over soon, as its call is not to wait

    @property
    def takes_weight(self) -> bool:
        """Other than 1."""
        return False

    @abc.abstractmethod
    def applies(self) -> bool: ...

    @abc.abstractmethod
    def start(
        self, operands: Operands | None, weight: float, spin: float, most_tasks: int = ALL_TASKS
    ) -> bool | None:
        """A sync has no `operands` but its variables. It may wait for `spin` seconds."""

    @abc.abstractmethod
    def proceed(self, spin: float, most_tasks: int = ALL_TASKS) -> bool | None: ...

    @abc.abstractmethod
    def can_proceed(self) -> bool: ...

    @abc.abstractmethod
    def rest(self) -> Operation[Any]: ...


class VoteReplay(Replay):
    """Of an average, a collective call, or a sync of this `selection` in sync mode."""

    def __init__(
        self, rank: Rank, call: Proposal, usual: Usual, selection: Selection | None = None
    ) -> None:
        self._rank, self._call, self._usual, self._selection = rank, call, usual, selection
        self._protocol, self._state, self._executor = rank.protocol, rank.worker, rank.executor
        self._operands = selection.operands if selection else NO_OPERANDS
        self._plan = plan = rank.executor.plan_vote(call)
        self._run = rank.executor.new_vote(plan, 0, NO_OPERANDS, 1.0, 0)
        self._compiled = plan.program if plan.program and all(plan.program.has_task) else None
        self._end = len(plan.tasks) << 2 | AT_END
        self._is_barrier = isinstance(call, Enter)
        self.waits_for = "step" if selection else "barrier" if self._is_barrier else "average"
        self.uses_numpy = any(
            type(task) is Sum and not (plan.program and plan.program.has_task[place])
            for place, task in enumerate(plan.tasks)
        )

    @property
    def takes_weight(self) -> bool:
        means = self._state.declared & self._rank.store.directory.mean_mask
        return bool(means) if self._selection else not self._is_barrier

    def applies(self) -> bool:
        rank, state, executor = self._rank, self._state, self._executor
        if executor.reductions or state.averages or rank.open_step.ending or rank.quit:
            return False
        if self._selection:
            if self._selection.mask & ~state.aliased or state.missed_weight:
                return False
        elif not self._is_barrier:
            return self._protocol.can_vote_at_once()
        elif executor.transfers.held_back or self._protocol.exchanges.held_back:
            return False
        else:
            self._run.signature = self._plan.signature ^ state.clock
        if state.pushed or state.in_local or state.is_overlapping or not executor.is_idle:
            return False
        return self._protocol.can_vote_at_once()

    def start(
        self, operands: Operands | None, weight: float, spin: float, most_tasks: int = ALL_TASKS
    ) -> bool | None:
        run, number, ending = self._run, self._protocol.votes.next, 0
        operands = operands or self._operands
        if program := self._compiled:  # which mostly ends at once, and then needs no `Run`
            if operands is not program.bound:
                program.bind(operands)
            if (ending := program.run(0, number, run.signature, weight, spin)) == self._end:
                return self._count()
        run.number, run.position, run.operands, run.weight = number, ending >> 2, operands, weight
        run.is_over = run.is_lost = ending & 3 == LOST
        run.contributions = None
        run.sends.clear()
        return False if run.is_lost else None if program else self.proceed(spin, most_tasks)

    def proceed(self, spin: float, most_tasks: int = ALL_TASKS) -> bool | None:
        run, rank = self._run, self._rank
        try:
            advance(self._plan, run, most_tasks, spin)
        except DataError as error:
            rank.fail_for(error)
            return False
        if not run.is_over:
            return None
        if run.is_lost:
            return False
        run.operands = NO_OPERANDS  # which are the caller's
        return self._count()

    def _count(self) -> bool:
        progress = self._rank.progress
        self._protocol.count_won_vote(self._call, self._state.clock)
        progress.steps.count += 1
        progress.calls += 1
        if self._selection:
            self._state.count_sync(self._selection)
        return True

    def can_proceed(self) -> bool:
        tasks, _, program = self._plan
        is_compiled = program and program.has_task[self._run.position]
        return not is_compiled and tasks[self._run.position].is_ready(self._run)

    def rest(self) -> Operation[Any]:
        run, self._run.operands = copy.copy(self._run), NO_OPERANDS
        self._rank.executor.adopt(self._plan, run)
        return self._usual(run.operands, run.weight)


class AsyncReplay(Replay):
    """Of a sync in stale or async mode, whose shards all lie in this worker's group."""

    def __init__(self, rank: Rank, selection: Selection) -> None:
        self._rank, self._selection = rank, selection
        self._local = rank.executor.transfers.plan(selection.mask).local
        self.uses_numpy = self._local.program is None

    def applies(self) -> bool:
        rank, protocol = self._rank, self._rank.protocol
        is_held = protocol.failure or protocol.cuts.current or rank.quit
        is_open = rank.worker.pushed or rank.worker.in_local or rank.worker.is_overlapping
        if is_held or is_open or not rank.executor.is_idle:
            return False
        stale = rank.stale_clock
        return not stale or stale.may_read(rank.worker.clock + 1, _LOOKS)

    def start(
        self, operands: Operands | None, weight: float, spin: float, most_tasks: int = ALL_TASKS
    ) -> bool | None:
        return self.proceed(spin, most_tasks)

    def proceed(self, spin: float, most_tasks: int = ALL_TASKS) -> bool | None:
        try:
            if self._local.try_sync(self._selection.arrays, spin, most_tasks):
                return None
        except DataError as error:
            self._rank.fail_for(error)
            return False
        self._rank.progress.calls += 1
        self._count()
        return True

    def can_proceed(self) -> bool:
        return False

    def rest(self) -> Operation[None]:
        """The pass remembers which chunks are done."""
        while lock := self._local.try_sync(self._selection.arrays, 0.0, 1):
            yield POLL if lock.is_free() else Block(lock.is_free, in_memory=True)
        self._count()

    def _count(self) -> None:
        rank = self._rank
        rank.progress.steps.count += 1
        rank.worker.count_sync(self._selection)
        if rank.stale_clock:
            rank.announce_clock()


def of_vote(rank: Rank, call: Enter | Contribute, usual: Usual) -> Replay | None:
    return VoteReplay(rank, call, usual) if rank.protocol.is_for_vote(call) else None
