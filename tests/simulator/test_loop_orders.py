"""Orders of a loop's messages that need a signal or a long wait, which no scenario has."""

from psvar._protocol import events, messages
from psvar._protocol.actions import DescribePasses, Send
from psvar._protocol.calls import Wait
from psvar._protocol.machine import Protocol
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.placement import Directory


class Job:
    """Ranks whose messages arrive in order, and only when `deliver` is called."""

    def __init__(self, hosts="ab", servers=None, min_workers=0):
        layout = Membership(hosts, [True] * len(hosts), servers, min_workers=min_workers)
        self.live = list(range(len(hosts)))
        options = Options(mode="async")
        self.ranks = [Protocol(n, layout, options, Directory(layout, options)) for n in self.live]
        self._in_flight = []
        self.begun = [0] * len(hosts)  # each worker's passes

    def tell(self, rank, message, sender=None):
        actions = self.ranks[rank].handle(rank if sender is None else sender, message)
        self._in_flight += [(*action, rank) for action in actions if isinstance(action, Send)]
        if DescribePasses in map(type, actions) and self.begun[rank]:
            self.tell(rank, messages.Reached(rank, self.begun[rank]))

    def take_part(self, phase, result):
        for rank in self.live:
            self.tell(rank, messages.Part(phase, {rank: result}))
        self.deliver()

    def deliver(self):
        while self._in_flight:
            self.tell(*self._in_flight.pop(0))

    def begin(self, task):
        self.tell(0, messages.Cut(task))
        self.deliver()
        self.take_part("stand", (None, False))


def stop(job, rank, position):
    job.tell(rank, messages.Stop(rank, position, False, True, Wait("pass", position, None, 0, "")))
    job.tell(rank, messages.RequestStop())
    job.deliver()


def save(job, on_signal=False):
    """Carries out the one that has begun, and returns its positions."""
    task = job.ranks[job.live[-1]].cuts.current.task
    job.take_part("stand", (None, on_signal))
    job.take_part("leave", False)
    return task.positions


def test_a_slow_worker_catches_up_only_for_the_save_that_follows_a_signal():
    job = Job()
    stop(job, 0, 10), stop(job, 1, 3)
    assert save(job, on_signal=True) == (10, 3)
    stop(job, 0, 11), stop(job, 1, 4)
    assert (job.ranks[1].passes.own_stop, job.ranks[1].passes.stop_at) == (None, 11)
    stop(job, 1, 11)
    assert save(job) == (11, 11)


def test_a_worker_goes_on_if_one_far_ahead_may_wait_for_it_outside_psvar():
    job = Job()
    job.begun[0] = 10
    stop(job, 1, 3)
    for now, is_stopped in ((1.0, True), (9.0, False)):
        job.tell(0, events.Tick(now))
        job.deliver()
        assert bool(job.ranks[1].passes.own_stop) == is_stopped


def test_a_signal_during_a_save_by_hand_still_stops_the_workers():
    job = Job()
    job.begin("a save")
    job.tell(1, messages.RequestStop())  # once, as from a rank that makes no passes
    job.deliver()
    job.take_part("leave", False)
    assert job.ranks[0].passes.is_asked


def test_nobody_catches_up_with_a_lost_worker():
    job = Job("aaa", "per-node", min_workers=1)
    server = job.ranks[0]._out.membership.coordinator
    fast, slow = (rank for rank in job.live if rank != server)
    stop(job, fast, 1000), stop(job, slow, 3)
    save(job, on_signal=True)
    stop(job, fast, 1001), stop(job, slow, 4)
    assert job.ranks[slow].passes.stop_at == 1001
    job.live.remove(fast)
    job.begun[slow] = 7
    job.tell(server, events.Died(), fast)
    job.deliver()
    assert job.ranks[slow].passes.stop_at == 0
    stop(job, slow, 7)
    assert save(job) == (7, 7)
