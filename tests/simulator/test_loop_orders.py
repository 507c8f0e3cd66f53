"""Orders of a loop's messages that need a second loop or a signal, which no scenario has."""

from psvar._protocol import events, messages
from psvar._protocol.actions import Send
from psvar._protocol.calls import Wait
from psvar._protocol.machine import Protocol
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.placement import Directory


class Pair:
    """Two ranks, whose messages arrive in order, and only when `deliver` is called."""

    def __init__(self):
        layout = Membership(["a", "b"], [False, False], None)
        options = Options(mode="async")
        self.ranks = [Protocol(n, layout, options, Directory(layout, options)) for n in (0, 1)]
        self._in_flight = []

    def tell(self, rank, message, sender=None):
        actions = self.ranks[rank].handle(rank if sender is None else sender, message)
        self._in_flight += [(*action, rank) for action in actions if isinstance(action, Send)]

    def tell_both(self, message):
        for rank in (0, 1):
            self.tell(rank, message)

    def deliver(self):
        while self._in_flight:
            self.tell(*self._in_flight.pop(0))

    def begin(self, task):
        self.tell(0, messages.Quiesce(task, 0))
        self.deliver()
        self.tell_both(messages.Quiesced((), False))
        self.deliver()


def test_a_break_that_is_told_late_does_not_end_the_saves_of_the_next_loop():
    job = Pair()
    job.ranks[1].passes.has_quit = True
    job.begin(messages.BeginLoop(None))
    job.tell_both(messages.CheckpointDone(False))
    job.tell(1, events.Tick(1.0))
    job.deliver()
    for rank in (0, 1):
        job.tell(rank, messages.Stop(rank, 1, False, True, Wait("pass", 1, None, 0, "")))
    job.deliver()
    assert job.ranks[0].quiescence.current


def test_a_signal_during_a_save_by_hand_still_stops_the_workers():
    job = Pair()
    job.begin("a save")
    job.tell(1, messages.RequestStop())  # once, as from a rank that makes no passes
    job.deliver()
    job.tell_both(messages.CheckpointDone(False))
    job.deliver()
    assert job.ranks[0].passes.is_asked
