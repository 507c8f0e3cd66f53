import pytest

from simulator.explore import explore
from simulator.fingerprint import fingerprint
from simulator.oracle import Oracle
from simulator.small_jobs import MODES, SMALL_JOBS, SmallJob
from simulator.world import World, simulating


@pytest.mark.parametrize("mode", MODES)
def test_every_interleaving_of_a_barrier_finishes(mode):
    census = explore(SmallJob("barrier", "2 workers, 2 servers", mode).scenario())
    assert census.endings == {(None, None)}


@pytest.mark.parametrize("mode", MODES)
def test_every_interleaving_of_a_table_finishes(mode):
    census = explore(SmallJob("rows", "2 workers, 1 host", mode).scenario())
    assert census.endings == {(None, None)}


def test_every_interleaving_of_a_circle_raises():
    census = explore(SmallJob("circle", "2 workers, 2 hosts", "sync").scenario(), slow_waits=True)
    assert census.endings == {("DeadlockError", "DeadlockError")}


def test_the_same_events_give_the_same_state():
    """Or an exploration never ends."""
    for job in {job.program: job for job in SMALL_JOBS}.values():
        with simulating():
            worlds = [World(job.scenario(), Oracle(job.scenario())) for _ in range(2)]
            while events := [e for e in worlds[0].events() if e[0] not in ("die", "timer")]:
                for world in worlds:
                    world.apply(events[0])
                first, second = (fingerprint(world, events[0][1:2]) for world in worlds)
                assert first == second, job


def test_reusing_results_loses_no_state():
    scenario = SmallJob("late root", "2 workers, 2 hosts", "stale").scenario()
    assert explore(scenario) == explore(scenario, reuse=False)
