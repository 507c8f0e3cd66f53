import pytest

from simulator.explore import explore
from simulator.small_jobs import MODES, SmallJob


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


def test_reusing_results_loses_no_state():
    scenario = SmallJob("late root", "2 workers, 2 hosts", "stale").scenario()
    assert explore(scenario) == explore(scenario, reuse=False)
