"""A worker's requests for the items of `tasks` loops."""

from psvar._engine.rank import Rank
from psvar._engine.worker import Worker
from psvar._protocol.calls import Block, Call, Operation
from psvar._protocol.messages import Items, TakeTicket


class TaskWorker:
    def __init__(self, rank: Rank, worker: Worker) -> None:
        self.in_hand: tuple[int, int] | None = None  # the loop and place of its current item
        self._rank = rank
        self._worker = worker
        self._loops = 0
        self._present: dict[int, int] = {}  # by loop: the workers, as of its last barrier or start

    def begin(self, items: Items, site: str) -> TakeTicket:
        self._loops += 1
        if self._rank.membership.min_workers:
            self._present[self._loops] = self._rank.protocol.collectives.present
        return TakeTicket(self._loops, items, site)

    def take(self, request: TakeTicket) -> Operation[int | None]:
        """The place of the next item, or None once all have been handed out.

        Where workers may be lost, all then meet in a barrier, and ask again if one is missing.
        """
        while (place := (yield from self.ask(request))) is None and request.loop in self._present:
            present = (
                yield from self._worker.collective(Call("tasks", request.items.name))
            ).present
            if present == self._present.pop(request.loop):
                break
            self._present[request.loop] = present
        return place

    def ask(self, request: TakeTicket) -> Operation[int | None]:
        """`take` without the barrier."""
        rank, tickets = self._rank, self._rank.protocol.tickets
        tickets.answer = None
        rank.post(rank.membership.coordinator, request)
        yield Block(lambda: tickets.answer is not None)
        assert tickets.answer
        rank.progress.steps.count += 1
        place = tickets.answer.place
        self.in_hand = None if place is None else (request.loop, place)
        return place
