"""Finds the place for a resumable loop's cut: where every worker is between two passes.

A worker stops by itself at a multiple of `every` and at the loop's end, and sends `Stop` up. For
any other save the coordinator sends `Ask` down: each rank answers with the first gap between passes
that its worker has not gone by, and the worker stops at each gap from then on. In sync mode and for
a signal, the coordinator lets a worker go on that has stopped short of the furthest. Otherwise it
does so only while a worker ahead may be waiting for that one. Once all have stopped or finished,
the cut begins (`cuts.py`), and the end of that lets them go on.

The messages follow the tree, so that none is overtaken by a barrier or by the end of a save.
"""

from psvar._protocol.actions import DescribePasses
from psvar._protocol.calls import Wait
from psvar._protocol.cuts import GRACE_SECONDS, Cuts
from psvar._protocol.messages import (
    Ask,
    BeginLoop,
    EndLoop,
    GoOn,
    LoopSave,
    Notice,
    Quit,
    Reached,
    RequestStop,
    Stop,
)
from psvar._protocol.outbox import Outbox


class Passes:
    def __init__(self, out: Outbox, cuts: Cuts, mode: str) -> None:
        self._out = out
        self._cuts = cuts
        self._mode = mode
        self.begin_loop()

    def begin_loop(self) -> None:
        # The worker counts a pass and then reads this, without a lock. Its rank reads that count
        # after this is set, so either the worker stops, or the answer names a later gap.
        self.is_asked = False
        self._go_on = GoOn(0, False, 0)  # the last one
        self.own_stop: Stop | None = None
        self.may_save = True  # as far as its worker has been told

        # On the coordinator:
        self._stopped: dict[int, Stop] = {}
        self._finished: dict[int, int] = {}  # the positions of those that have gone on
        self._is_over = False
        self._begin_round(aligns=False)

    def _begin_round(self, aligns: bool) -> None:
        self._aligns = aligns or self._mode == "sync"  # whether all must stop at one gap
        self._earliest = 0  # the first gap at which all can still do so
        self._reached: dict[int, int] = {}  # the same for each worker
        self._heading: dict[int, int] = {}  # the next gap of each worker, as far as it is known
        # Whether any worker ahead may be waiting for one behind, and else from when on.
        self._may_lean = self._mode != "async"
        self._leans_at: float | None = None
        self._has_asked = self._has_news = self._is_saving = False
        self._put_offs = 0

    @property
    def stop_at(self) -> int:
        """The worker need not stop before this gap, unless a lost one may have been the reason."""
        return self._go_on.position * (self._go_on.losses >= len(self._out.lost))

    @property
    def waits(self) -> dict[int, Wait]:
        """On the coordinator: those of the workers that have stopped, until the save begins."""
        return {} if self._is_saving else {r: s.wait for r, s in self._stopped.items()}

    def is_awaited(self, rank: int) -> bool:
        return rank not in self._stopped and rank not in self._finished

    # On every rank

    def on_request(self, sender: int, request: RequestStop) -> None:
        self.is_asked |= sender == self._out.rank
        # The end of a loop's own save or load clears `is_asked`, and so the sender asks again.
        current = self._cuts.current
        asks_again = current and isinstance(current.task, LoopSave | BeginLoop)
        if self._is_for_coordinator(request) and not (self._has_asked or asks_again):
            self._has_asked = True
            self.on_ask(self._out.rank, Ask())

    def on_ask(self, _parent: int, ask: Ask) -> None:
        self._out.send_down(ask)
        self.is_asked = True
        self._answer()

    def _answer(self) -> None:
        if not (stop := self.own_stop):
            self._out.actions.append(DescribePasses())
        elif not stop.is_finished:
            self.on_reached(self._out.rank, Reached(self._out.rank, stop.position))

    def on_go_on(self, _coordinator: int, message: GoOn) -> None:
        self.own_stop, self._go_on = None, message
        self.may_save = not message.is_over

    def on_end(self, _parent: int, message: EndLoop) -> None:
        self._out.send_down(message)
        self.may_save = False

    def on_tick(self, now: float) -> None:
        """A wait outside psvar shows only by its length."""
        if self._has_asked and not (self._may_lean or self._is_saving):
            self._leans_at = self._leans_at or now + GRACE_SECONDS
            self._may_lean = now >= self._leans_at

    def on_saved(self, save: LoopSave) -> None:
        """A worker that has finished waits on, so that what follows its loop is in no save."""
        self._is_over |= all(save.are_finished)
        self._stopped = {r: s for r, s in self._stopped.items() if s.is_finished}
        self.is_asked = False
        self._begin_round(aligns=self._cuts.is_on_signal)
        if self.own_stop and not self.own_stop.is_finished:
            self.own_stop = None

    # On the way to the coordinator, and there

    def on_reached(self, _sender: int, message: Reached) -> None:
        if self._is_for_coordinator(message):
            self._note_reached(*message)
            self._heading[message.rank] = max(self._heading.get(message.rank, 0), message.position)

    def on_stop(self, sender: int, stop: Stop) -> None:
        if sender == self._out.rank:
            self.own_stop = stop
        if self._is_for_coordinator(stop):
            self._stopped[stop.rank] = stop
            self._has_news |= stop.is_new
            self._note_reached(stop.rank, stop.position * (not stop.is_finished))

    def _note_reached(self, rank: int, position: int) -> None:
        self._reached[rank] = max(self._reached.get(rank, 0), position)
        self._earliest = max(self._earliest, position)

    def on_quit(self, _sender: int, message: Quit) -> None:
        if self._is_for_coordinator(message):
            self._finished[message.rank] = message.position
            if self._out.lost.union(self._finished).issuperset(self._out.membership.workers):
                self.on_end(self._out.rank, EndLoop())

    def take_over_from(self, rank: int) -> None:
        """Nobody catches up with a lost worker, so the others say again where they are."""
        for known in (self._stopped, self._finished, self._heading, self._reached):
            known.pop(rank, None)
        if self._has_asked:
            self._earliest = max(self._reached.values(), default=0)
            self._heading = dict(self._reached)
        if self.is_asked:
            self._answer()

    def put_off(self, cause: str) -> None:
        """Some who have stopped are waited for within a pass. Those that have finished go first."""
        count, self._may_lean = len(self._stopped), True
        self.review()
        if len(self._stopped) < count:
            return
        if finished := [rank for rank, stop in self._stopped.items() if stop.is_finished]:
            for rank in finished:
                self._let_go(rank)
            return
        text = f"the checkpoint after {self._earliest} iterations is put off, as {cause}"
        self._out.to_self.append(Notice("put off", text))
        further = 2**self._put_offs if self._has_asked else 1
        self._earliest += further
        self._put_offs += 1
        for rank in list(self._stopped):
            self._let_go(rank, further)

    def _is_for_coordinator(self, message: object) -> bool:
        """Elsewhere it passes the message up."""
        if self._out.parent is not None:
            self._out.send(self._out.parent, message)
        return self._out.parent is None

    def review(self) -> None:
        """After any news."""
        if not self._stopped or self._cuts.is_under_way:
            return
        workers = self._out.view.workers
        while early := self._early():
            for rank in early:
                self._let_go(rank)
        if not self._stopped or len(self._stopped) + len(self._finished) < len(workers):
            return
        is_end = all(stop.is_finished for stop in self._stopped.values())
        if not (self._has_news or (is_end and self._finished)):  # who keep copies until then
            self._is_over = is_end
            for rank in list(self._stopped):
                self._let_go(rank)
            return
        places = {rank: (position, True) for rank, position in self._finished.items()}
        places |= {rank: (stop.position, stop.is_finished) for rank, stop in self._stopped.items()}
        membership = self._out.membership
        running = [each for each in places.values() if not each[1]]
        # After a restart, a lost worker goes on where the others do.
        of_lost = min(running, default=max(places.values()))
        positions, are_finished = zip(
            *(places.get(r, of_lost) for r in membership.workers), strict=True
        )
        self._is_saving = True
        self._cuts.begin(LoopSave(positions, are_finished))

    def _early(self) -> list[int]:
        """Those that have stopped, and must go on."""
        if self._is_over:
            return list(self._stopped)
        stops = [stop for stop in self._stopped.values() if not stop.is_finished]
        if self._aligns:
            return [stop.rank for stop in stops if stop.position < self._earliest]
        ahead = {gap for rank, gap in self._heading.items() if self.is_awaited(rank)}
        furthest = max(ahead, default=0) * self._may_lean
        averages = max((stop.wait.averages for stop in stops), default=0)  # some may not wait
        return [
            stop.rank
            for stop in stops
            if stop.position + 1 in ahead
            or stop.position < furthest
            or stop.wait.averages < averages
        ]

    def _let_go(self, rank: int, further: int = 1) -> None:
        stop = self._stopped.pop(rank)
        if stop.is_finished:
            self._finished[rank] = stop.position
        else:
            self._reached[rank] = stop.position + 1
        self._heading[rank] = self._earliest if self._aligns else stop.position + further
        self._out.send(rank, GoOn(self._heading[rank], self._is_over, len(self._out.lost)))
