"""Orders of a loop's messages that need a signal or a long wait, which no scenario has."""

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


def stop(job, rank, position):
    job.tell(rank, messages.Stop(rank, position, False, True, Wait("pass", position, None, 0, "")))
    job.tell(rank, messages.RequestStop())
    job.deliver()


def save(job, on_signal=False):
    """Carries out the one that has begun, and returns its positions."""
    task = job.ranks[0].quiescence.current.task
    job.tell_both(messages.Quiesced((), on_signal))
    job.deliver()
    job.tell_both(messages.CheckpointDone(False))
    job.deliver()
    return task.positions


def test_a_slow_worker_catches_up_only_for_the_save_that_follows_a_signal():
    job = Pair()
    stop(job, 0, 10), stop(job, 1, 3)
    assert save(job, on_signal=True) == (10, 3)
    stop(job, 0, 11), stop(job, 1, 4)
    assert (job.ranks[1].passes.own_stop, job.ranks[1].passes.stop_at) == (None, 11)
    stop(job, 1, 11)
    assert save(job) == (11, 11)


def test_a_worker_goes_on_if_one_far_ahead_may_wait_for_it_outside_psvar():
    job = Pair()
    job.ranks[0].passes.begun = 10
    stop(job, 1, 3)
    for now, is_stopped in ((1.0, True), (9.0, False)):
        job.tell(0, events.Tick(now))
        job.deliver()
        assert bool(job.ranks[1].passes.own_stop) == is_stopped


def test_a_signal_during_a_save_by_hand_still_stops_the_workers():
    job = Pair()
    job.begin("a save")
    job.tell(1, messages.RequestStop())  # once, as from a rank that makes no passes
    job.deliver()
    job.tell_both(messages.CheckpointDone(False))
    job.deliver()
    assert job.ranks[0].passes.is_asked
