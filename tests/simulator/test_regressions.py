"""Rare orders of events, written out so that they cannot drift away from their faults."""

import dataclasses
import weakref

import pytest

from psvar._data.messages import GET, Request
from psvar._engine.replay import VoteReplay
from psvar._protocol.calls import Wait
from psvar._protocol.long_waits import Watch
from psvar._protocol.options import Sizes
from psvar._protocol.specs import Spec
from simulator.generate import with_lingering
from simulator.oracle import Expectations, Oracle
from simulator.saves import Saves
from simulator.scenario import Op, Scenario, Variable
from simulator.small_jobs import parse
from simulator.traffic import Job
from simulator.world import World, simulating


@pytest.fixture
def simulated():
    with simulating():
        yield


def world_of(*texts, **changes):
    """Each rank has a host of its own."""
    ranks, variables = len(texts), {"W": Variable(3), "b": Variable(1)}
    scenario = Scenario(
        (1,) * ranks, (False,) * ranks, None, "sync", None, Sizes(16, 16, 16), variables,
        tuple(map(parse, texts)),
    )  # fmt: skip
    scenario = dataclasses.replace(scenario, **changes)
    return World(scenario, Oracle(scenario, Expectations(scenario)))


def run_all(world, but=()):
    """Lets everything happen, time's passing last, except the events that begin like `but`."""
    for _ in range(1000):
        events = [each for each in world.events() if not any(each[: len(b)] == b for b in but)]
        if not events:
            return
        world.apply(min(events, key=lambda event: event[0] == "timer"))
    raise AssertionError(f"still busy with {events}")


def failure_at_a_coordinator_that_hears_of_one_last():
    programs = "declare W; barrier", "declare W 1; barrier", "barrier"
    world = world_of(*programs, hosts=(1, 2), sharing=(False, False), catches_errors=True)
    run_all(world, but=[("run", 1)])  # W is declared, and workers 0 and 2 wait in the barrier
    world.apply(("run", 1))
    # Worker 1 finds its mismatch and fails the job. Worker 2, below it, hears of it and leaves.
    run_all(world, but=[("receive", 0, 1), ("run", 0)])
    return world.ranks[0].rank.protocol.failure


def test_leaving_a_failed_job_is_not_taken_for_a_deadlock(simulated, monkeypatch):
    assert failure_at_a_coordinator_that_hears_of_one_last() is None

    on_tick = Watch.on_tick
    monkeypatch.setattr(Watch, "on_tick", lambda watch, now, _: on_tick(watch, now, False))
    assert failure_at_a_coordinator_that_hears_of_one_last().error == "DeadlockError"


def failure_after_a_barrier_that_the_coordinator_sees_won_last():
    world = world_of("barrier; barrier", "barrier", hosts=(2,), sharing=(True,))
    run_all(world, but=[("run", 1)])  # worker 0 votes, and tells itself of its wait
    run_all(world, but=[("reduce", 0), ("run", 0)])  # worker 1 sees the vote won, and leaves
    return world.ranks[0].rank.protocol.failure


def test_a_wait_that_a_vote_has_ended_is_not_taken_for_a_deadlock(simulated, monkeypatch):
    assert failure_after_a_barrier_that_the_coordinator_sees_won_last() is None

    monkeypatch.setattr(Wait, "barriers", 0)
    assert failure_after_a_barrier_that_the_coordinator_sees_won_last().error == "DeadlockError"


def test_leaving_a_failed_job_ends_no_other_workers_wait(simulated):
    programs = "declare W; step; step", "declare W; step; step", "declare W 2"
    world = world_of(*programs, mode="stale", staleness=0, catches_errors=True)
    run_all(world, but=[("run", 2)])  # workers 0 and 1 wait for worker 2 to end its step
    run_all(world, but=[("receive", 1, 2)])  # it fails and leaves, and worker 1 has yet to hear
    assert world.ranks[1].doing() == "waits: step 1"
    run_all(world)
    assert world.raised()[1] is not None


@pytest.mark.parametrize(("mode", "staleness"), [("sync", None), ("stale", 0)])
def test_a_sync_that_waits_for_its_average_has_not_ended_its_step(simulated, mode, staleness):
    first = with_lingering([Op("start"), Op("sync", barrier=True), Op("leave")])
    world = world_of("", "", mode=mode, staleness=staleness, programs=(first, parse("step")))
    run_all(world)
    assert list(world.raised()) == ["DeadlockError"] * 2


def test_a_root_that_may_be_lost_reads_its_own_starting_value(simulated):
    layout = {"hosts": (3,), "sharing": (True,), "servers": "per-node", "min_workers": 1}
    world = world_of("declare W; pull W", "declare W", **layout)
    run_all(world, but=[("receive", 0), ("run", 1)])
    world.apply(("receive", 0, 2, "messages"))  # the server has placed W
    run_all(world, but=[("receive", 2)])  # but is yet to hear of its value
    run_all(world)
    world.check_end()


def test_a_lost_workers_late_push_is_not_added_to_an_assigned_value(simulated):
    layout = {"hosts": (3, 2), "sharing": (True, True), "servers": "per-node", "min_workers": 1}
    texts = "declare W; assign W", "declare W; push W; assign W", "declare W; assign W"
    world = world_of(*texts, mode="async", victims=(1,), **layout)
    late, alive = ("receive", 4, 1), [("die",), ("timer",)]
    run_all(world, but=[*alive, ("run", 1)])
    while world.describe(1) != "rank 1: declare(W) -> between calls":
        world.apply(("run", 1))
        run_all(world, but=[*alive, ("run", 1)])
    run_all(world, but=[*alive, late])  # its push is on its way to the other host
    world.apply(("die", 1))
    run_all(world, but=[late, ("receive", 4, 2)])  # whose server is the last to hear of anything
    run_all(world, but=[("receive", 4, 1, "deaths"), ("receive", 4, 2)])
    run_all(world)
    world.check_end()


def test_a_server_ends_its_vote_before_what_was_decided_without_its_dead_worker(simulated):
    layout = {"hosts": (2, 2), "sharing": (True, True), "servers": "per-node", "min_workers": 1}
    world = world_of("step; step; step; step", "step; step; step; step", victims=(1,), **layout)
    calm = [("die",), ("timer",)]
    for _ in range(2):  # after which the servers know the call
        for worker in (0, 2):
            world.apply(("run", worker))
        run_all(world, but=[*calm, ("run",)])
        for worker in (0, 2):
            world.apply(("run", worker))
    run_all(world, but=[*calm, ("vote", 1), ("reduce", 3)])
    assert world.ranks[3].rank.protocol.votes.proposal
    world.apply(("die", 2))
    run_all(world, but=[("reduce", 3), ("vote", 1)])
    run_all(world)
    world.check_end()


def test_a_request_that_must_wait_holds_up_no_other_workers():
    job = Job(hosts=3, per_host=1)
    job.declare(Spec("W", (1000,), "float32", 4, "sum"))
    rank = job.ranks[0].rank
    version, chunk = rank.store.directory.version, rank.store.directory.chunks(1)[0][0]
    job.post.send(1, 0, Request(GET, chunk, version + 1), ())  # it has overtaken a declaration
    job.post.send(1, 0, Request(GET, chunk, version), ())
    job.post.send(2, 0, Request(GET, chunk, version), ())
    job.ranks[0].advance()
    assert [len(inbox) for inbox in job.post.inboxes] == [0, 0, 1]


@pytest.mark.parametrize("hosts", [(3,), (1, 2), (1, 1, 1)])
def test_averages_that_differ_are_told_although_a_third_worker_has_left(simulated, hosts):
    """The call that needs all is begun in the background, so no wait tells of it."""
    programs = parse("average"), (Op("start", needs_all=True), *parse("end")), parse("")
    world = world_of("", "", "", programs=programs, hosts=hosts, sharing=(True,) * len(hosts))
    run_all(world)
    assert world.ranks[0].rank.protocol.failure.error == "MismatchError"


def test_a_dedicated_server_offers_no_call_of_a_vote_that_it_has_lost(simulated):
    programs = "allreduce; allreduce; allreduce", "allreduce; allreduce; step; allreduce"
    world = world_of(*programs, hosts=(3,), sharing=(True,), servers=1)
    while events := world.events():  # it votes before it reads its messages
        world.apply(min(events, key=lambda e: (e[0] == "timer", e[0] == "receive", e[0] != "run")))
    world.check_end()


def test_a_failed_job_ends_although_the_failure_has_overtaken_a_decision(simulated):
    fails = (*parse("step; barrier")[:-1], Op("declare", ("b",), root=2, extra_size=1), Op("leave"))
    programs = fails, *[parse("declare b 2; barrier")] * 2
    layout = {"hosts": (1, 2), "sharing": (True, True), "catches_errors": True}
    world = world_of("", "", "", programs=programs, **layout)
    while not world.ranks[0].rank.protocol.barriers.decided:
        world.apply(min(world.events(), key=lambda event: event[0] == "timer"))
    run_all(world, but=[("receive", 1, 0)])  # worker 2 hears of the failure, and leaves
    run_all(world)
    assert all(rank.is_done for rank in world.ranks)


def test_a_save_begins_after_the_averages_that_were_decided_during_its_cut(simulated, monkeypatch):
    def start(saves, *arguments, start=Saves.start):
        done.append(world.ranks[saves._store.rank].rank.protocol.averages.done)
        start(saves, *arguments)

    monkeypatch.setattr(Saves, "start", start)
    done, world = [], world_of(*["start; start; end"] * 2, hosts=(2,), sharing=(True,))
    run_all(world, but=[("reduce",), ("timer",)])  # the second waits behind the first one's vote
    run_all(world, but=[("receive",), ("timer",)])  # both offer it, and stand
    run_all(world, but=[("reduce",), ("timer",)])
    run_all(world)
    assert done == [2, 2]


def test_a_dedicated_server_keeps_no_plan_beyond_its_cache(simulated, monkeypatch):
    def init(replay, rank, *arguments, init=VoteReplay.__init__):
        made.extend([weakref.ref(replay)] * (rank.number == 2))
        init(replay, rank, *arguments)

    monkeypatch.setattr(VoteReplay, "__init__", init)
    made, world = [], world_of("allreduce", "allreduce", hosts=(3,), sharing=(True,), servers=1)
    run_all(world)
    world.ranks[2].rank.store.plans.clear()
    assert [each() for each in made] == [None]


def test_no_save_begins_while_a_server_has_the_last_steps_rows_to_apply(simulated):
    layout = {"hosts": (2,), "sharing": (False,), "servers": 1}
    variables = {"T": Variable(1, table="fixed", rows=2)}
    world = world_of("declare T; push T; step; end", variables=variables, **layout)
    while events := world.events():  # the server works on the step only when all else waits
        world.apply(min(events, key=lambda event: (event[0] == "timer", event == ("reduce", 1))))
    world.check_end()
    assert world.oracle.loop_saves


def test_an_average_that_lacks_a_worker_is_told_although_only_a_refuser_waits_for_it(simulated):
    refuser = with_lingering([Op("start", refuses=True), Op("barrier"), Op("leave")])
    ahead = with_lingering([Op("start", has_arrays=True), Op("sync"), Op("leave")])
    world = world_of("", "", "", programs=(refuser, ahead, parse("barrier")))
    run_all(world)
    assert list(world.raised()) == ["DeadlockError"] * 3


def test_a_failed_job_does_not_blame_a_lost_root_for_what_it_has_declared(simulated):
    layout = {"hosts": (4,), "sharing": (True,), "servers": "per-node", "min_workers": 1}
    needing_all = with_lingering([Op("average", needs_all=True), Op("leave")])
    late = with_lingering([Op("start", needs_all=True), *parse("declare W")])
    programs = parse("declare W; barrier"), (Op("declare", ("W",)), *needing_all), late
    world = world_of("", "", "", programs=programs, victims=(0,), **layout)
    run_all(world, but=[("die",), ("timer",), ("run", 2)])
    world.apply(("die", 0))
    run_all(world, but=[("timer",), ("run", 2)])
    while not world.describe(2).startswith("rank 2: declare"):  # its average fails the job
        world.apply(("run", 2))
    run_all(world, but=[("timer",), ("run", 2)])
    run_all(world)
    assert list(world.raised())[1:] == ["Error"] * 2


def test_a_set_up_step_is_forgiven_its_weight_on_a_device_too(simulated):
    def program(weight):
        *ops, leave = parse("declare W; change W; sync W; push W; pull W; change W")
        return (*ops, Op("sync", ("W",), weight=weight), leave)

    layout = {"hosts": (2,), "sharing": (True,), "devices": ("gpu", "gpu")}
    variables = {"W": Variable(3, "float64", "mean")}
    world = world_of("", "", programs=(program(1), program(2)), variables=variables, **layout)
    run_all(world)
    world.check_end()
    assert not any(world.raised())
