"""Hands each item of a `tasks` loop to one worker. The coordinator keeps the count."""

from collections import deque
from dataclasses import dataclass, field

from psvar._protocol import wording
from psvar._protocol.messages import Failure, Items, Pushing, TakeTicket, Ticket
from psvar._protocol.outbox import Outbox


@dataclass
class _Loop:
    first: TakeTicket
    rank: int  # that asked first
    given: int = 0
    ended: int = 0  # how many workers have heard that none is left
    held: dict[int, deque[int]] = field(default_factory=dict)  # by worker, until they count
    returned: list[int] = field(default_factory=list)  # what lost workers held
    pushing: set[int] = field(default_factory=set)  # held ones whose changes may count in part
    doubtful: frozenset[int] = frozenset()  # those that were lost so


class Tickets:
    def __init__(self, out: Outbox) -> None:
        self.answers = 0  # to this rank's requests
        self.last = Ticket(None)
        self.given = 0  # on the coordinator, in all loops
        self._out = out
        self._loops: dict[int, _Loop] = {}

    def on_take(self, worker: int, take: TakeTicket) -> None:
        for ended in take.ended:
            self._loops.pop(ended, None)
        loop = self._loops.setdefault(take.loop, _Loop(take, worker))
        held = loop.held.setdefault(worker, deque())
        while len(held) > take.uncounted:
            loop.pushing.discard(held.popleft())
        if not _are_alike(take.items, loop.first.items):
            self._out.send_to_all(self._mismatch(loop, worker, take))
        elif loop.returned or loop.given < take.items.length:
            held.append(loop.returned[-1] if loop.returned else loop.given)
            loop.given += not loop.returned
            del loop.returned[-1:]
            self.given += 1
            self._out.send(worker, Ticket(held[-1], loop.doubtful))
        else:
            self._out.send(worker, Ticket(None, loop.doubtful))
            loop.ended += 1
            # Where workers may be lost, each asks again after a loss.
            if (
                loop.ended == len(self._out.membership.workers)
                and not self._out.membership.min_workers
            ):
                del self._loops[take.loop]

    def on_pushing(self, worker: int, _message: Pushing) -> None:
        for loop in self._loops.values():
            loop.pushing.update(loop.held.get(worker, ()))
        self._out.send(worker, Ticket(None))

    def take_over_from(self, worker: int) -> None:
        for loop in self._loops.values():
            loop.doubtful |= loop.pushing.intersection(loop.held.get(worker, ()))
            loop.returned += reversed(loop.held.pop(worker, ()))

    def on_ticket(self, _coordinator: int, ticket: Ticket) -> None:
        self.answers, self.last = self.answers + 1, ticket

    def _mismatch(self, loop: _Loop, worker: int, take: TakeTicket) -> Failure:
        describe, (ours, theirs) = self._out.membership.describe, (loop.first.items, take.items)
        other = "other " if ours[:2] == theirs[:2] else ""
        text = (
            f"{describe(loop.rank)} called tasks({ours.name}) with {ours.length} items at "
            f"{loop.first.site}, but {describe(worker)} called tasks({theirs.name}) with "
            f"{theirs.length} {other}items at {take.site}. These calls match in their order, so "
            "every worker must make the same ones, with the same name and the same items."
        )
        if ours[:3] == theirs[:3]:
            names = wording.some(sorted({t.name for t in {*ours.traits} ^ {*theirs.traits}}), 3)
            text += f" These objects differ in {names}. If they may, call tasks(len(items))."
        return Failure("MismatchError", text, worker)


def _are_alike(ours: Items, theirs: Items) -> bool:
    """Objects may differ in some traits, if another shows that they are in the same order."""
    if ours[:3] != theirs[:3]:
        return False
    equal, in_any_order = {*ours.traits} & {*theirs.traits}, {t[::2] for t in theirs.traits}
    are_shuffled = any(t[::2] in in_any_order for t in {*ours.traits} - equal)
    return not are_shuffled and bool(equal or not (ours.traits or theirs.traits))
