"""Steps that an optimizer leaves open, and that a read of another worker ends, in many orders."""

import random

import pytest

from psvar._protocol.options import Sizes
from simulator.oracle import Expectations, Oracle
from simulator.scenario import Op, Scenario, Variable
from simulator.schedules import run_schedule
from simulator.world import World, simulating

TABLES = {
    "E": Variable(2, table="fixed", rows=3),
    "F": Variable(2, reduce="mean", table="open", rows=3),
}
DECLARE = [Op("declare", (name,)) for name in TABLES]
READ, MEET = Op("pull", ("E",), rows=(0, 1, 2)), Op("average", needs_all=True)
# Two optimizers, with a table each.
TRAIN = [Op("push", ("E",), 1, rows=(0, 2)), Op("push", ("F",), 2, rows=(1,), left_open=True)]
READ_F = Op("pull", ("F",), rows=(1,))
SAVE, END = Op("gap", amount=1), Op("end")
# One worker's program, that of the two others, and the error that must come of them.
JOBS = {
    "one evaluates": (
        [*TRAIN, READ, READ_F, MEET, READ, *TRAIN, READ, MEET],
        [*TRAIN, MEET, READ, READ_F, *TRAIN, MEET],
        "",
    ),
    "all read": ([*TRAIN, READ, READ_F] * 2, [*TRAIN, READ, READ_F] * 2, ""),
    "the others stop for a save": ([*TRAIN, READ, SAVE, END], [*TRAIN, SAVE, READ, END], ""),
    "the others go to a barrier": ([*TRAIN, READ, Op("barrier")], [*TRAIN, Op("barrier")], ""),
    "a second step is waited for in vain": (
        [*TRAIN, READ, *TRAIN, READ, MEET], [*TRAIN, MEET], "DeadlockError",
    ),
}  # fmt: skip


@pytest.mark.parametrize(("mode", "staleness"), [("sync", None), ("stale", 0)])
@pytest.mark.parametrize("name", JOBS)
def test_a_read_gets_the_rows_of_a_step_that_was_left_open(name, mode, staleness):
    one, others, error = JOBS[name]
    for seed in range(12):
        hosts, servers = [((3,), None), ((1, 2), None), ((2, 2), 1)][seed % 3]
        programs = [(*DECLARE, *(one if n == seed % 2 else others), Op("leave")) for n in range(3)]
        scenario = Scenario(
            hosts, (True,) * len(hosts), servers, mode, staleness, Sizes(16, 16, 16), TABLES,
            tuple(programs), fails_with=error,
        )  # fmt: skip
        with simulating():
            oracle = Oracle(scenario, Expectations(scenario))
            outcome = run_schedule(World(scenario, oracle), random.Random(seed))
        assert outcome.ending == (error or "finished")
        assert oracle.loop_saves or SAVE not in one
