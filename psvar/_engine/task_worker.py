"""A worker's requests for the items of `tasks` loops."""

from collections import deque
from dataclasses import dataclass, field

from psvar._engine.rank import Rank
from psvar._engine.worker import Worker
from psvar._errors import Error, callers_own
from psvar._protocol import wording
from psvar._protocol.calls import Block, Call, Operation
from psvar._protocol.messages import Items, TakeTicket


@dataclass
class _Loop:
    """In a job whose workers may be lost."""

    present: int  # the workers, as of its last barrier or its start
    hides_changes: bool  # whether an adapter may have some that the arrays don't show
    began_at: int | None = None  # the worker's steps as it got the item in hand
    # For each finished item that does not count yet: the steps at its end, and what was unsynced.
    uncounted: deque[tuple[int, int]] = field(default_factory=deque)


def _counted_twice(places: list[int]) -> Error:
    error = Error(
        f"a worker was lost while it pushed the tasks at {wording.some([*map(str, places)], 8)}. "
        "All tasks are now done, but changes of those may count twice. Store results with a "
        "table's put, which is safe to repeat, or use --max-restarts in place of --min-workers. "
        "To accept it, catch this error on all workers."
    )
    return callers_own(error)


class TaskWorker:
    def __init__(self, rank: Rank, worker: Worker) -> None:
        self.in_hand: tuple[int, int] | None = None  # the loop and place of its current item
        self._rank = rank
        self._worker = worker
        self._begun = 0
        self._loops: dict[int, _Loop] = {}
        self._ended: tuple[int, ...] = ()  # which the coordinator may forget

    def begin(self, items: Items, site: str, hides_changes: bool = False) -> TakeTicket:
        self._begun += 1
        if self._rank.membership.min_workers:
            present = self._rank.protocol.exchanges.last_barrier.present
            self._loops[self._begun] = _Loop(present, hides_changes)
        return TakeTicket(self._begun, items, site)

    def take(self, request: TakeTicket) -> Operation[int | None]:
        """The place of the next item, or None once all have been handed out.

        Where workers may be lost, all then meet in a barrier, and ask again if one is missing.
        """
        loop = self._loops.get(request.loop)
        while (place := (yield from self.ask(request))) is None and loop:
            doubtful = dict.fromkeys(self._rank.protocol.tickets.last.doubtful) or None
            outcome = yield from self._worker.collective(
                Call("tasks", request.items.name), doubtful
            )
            if outcome.present == loop.present:
                del self._loops[request.loop]
                self._ended += (request.loop,)
                if outcome.value:
                    raise _counted_twice(sorted(outcome.value))
                break
            loop.present = outcome.present
        return place

    def ask(self, request: TakeTicket) -> Operation[int | None]:
        """`take` without the barrier."""
        rank, tickets = self._rank, self._rank.protocol.tickets
        if loop := self._loops.get(request.loop):
            yield from self._note_end_of_item(loop)
            request = request._replace(uncounted=len(loop.uncounted), ended=self._ended)
            self._ended = ()
        before = tickets.answers
        rank.post(rank.membership.coordinator, request)
        yield Block(lambda: tickets.answers > before)
        rank.progress.steps.count += 1
        place = tickets.last.place
        self.in_hand = None if place is None else (request.loop, place)
        if loop:
            loop.began_at = None if place is None else rank.worker.steps
            rank.worker.has_new_task |= place is not None
        return place

    def _note_end_of_item(self, loop: _Loop) -> Operation[None]:
        """An item counts once the servers have all that the worker had changed by its end."""
        state, executor, uncounted = self._rank.worker, self._rank.executor, loop.uncounted
        unsynced = sum(1 << number for number, copy in state.copies.items() if copy.has_changed)
        if self._rank.options.mode == "sync" or executor.rows.held:
            unsynced |= state.pushed
        elif not (state.is_overlapping or executor.is_idle):
            yield Block(lambda: executor.is_idle)
        may_hide = loop.hides_changes and loop.began_at in (None, state.steps)
        if not (unsynced or state.is_overlapping or may_hide):
            uncounted.clear()
            return
        steps = state.steps - state.is_overlapping
        while uncounted and uncounted[0][0] < steps and not uncounted[0][1] & ~state.in_last_step:
            uncounted.popleft()
        if loop.began_at is not None:
            uncounted.append((state.steps, unsynced))
