import itertools
import random
import sys

import pytest
from launching import ROOT, run

from simulator.generate import generate
from simulator.model import Model
from simulator.schedules import run_seed
from simulator.small_jobs import MODES, SmallJob

SEEDS = *range(520), 719  # the last has a kind of table that the others lack


def test_seeded_schedules_keep_every_promise():
    outcomes = [run_seed(seed) for seed in SEEDS]
    assert {each.ending for each in outcomes} == {
        "finished",
        "DeadlockError",
        "MismatchError",
        "Error",
    }
    for has_completed in (True, False):
        assert sum(each.replays[has_completed] for each in outcomes) > 10
    assert {each.deaths for each in outcomes} == {0, 1, 2}
    assert any(each.deaths and each.loop_saves for each in outcomes)
    assert sum(each.device_steps > 0 for each in outcomes) > 3
    saves = [set(save.are_finished) for each in outcomes for save in each.loop_saves]
    assert all(kind in saves for kind in ({False}, {True}, {False, True}))


def test_the_seeds_vary_the_job():
    scenarios = [generate(random.Random(seed)) for seed in SEEDS]
    layouts = [scenario.membership() for scenario in scenarios]
    ops = [op for scenario in scenarios for program in scenario.programs for op in program]
    assert {scenario.staleness for scenario in scenarios} == {None, 0, 1, 2}
    assert {scenario.servers for scenario in scenarios} == {None, 1, 2, "per-node"}
    assert {len(layout.hosts) for layout in layouts} == {1, 2, 3, 6, 7}
    assert {len(group) for layout in layouts for group in layout.group_of} == {1, 2, 3, 4}
    kinds = "declare change push pull sync barrier allreduce broadcast assign leave"
    kinds += " set_rate prefetch result keys len delete average start finish linger gap end break"
    kinds += " publish latest tasks shared_tasks save local merge"
    assert {op.kind for op in ops} == set(kinds.split())
    reduces = {(s.mode, each.reduce) for s in scenarios for each in s.variables.values()}
    assert reduces == set(itertools.product(MODES, ["sum", "mean", "min", "max"]))
    assert {op.weight for op in ops} == {0, 0.1, 1, 2, 3}


def test_the_seeds_combine_deaths_with_every_feature():
    mortal = [job for job in map(generate, map(random.Random, SEEDS)) if job.victims]
    for mode in MODES:
        jobs = [job for job in mortal if job.mode == mode]
        variables = [each for job in jobs for each in job.variables.values()]
        kinds = {op.kind for job in jobs for program in job.programs for op in program}
        assert kinds >= {"assign", "start", "gap", "publish", "shared_tasks", "save", "prefetch"}
        assert {each.table for each in variables} == {"", "fixed", "array", "open"}
        assert all(any(getattr(each, trait) for each in variables) for trait in ("rule", "policy"))
        for trait in ("overlaps", "compresses", "observers"):
            assert any(getattr(job, trait) for job in jobs)


def test_the_seeds_try_each_kind_of_table_with_each_rule_in_each_mode():
    scenarios = [generate(random.Random(seed)) for seed in SEEDS]
    seen = {(s.mode, each.table, each.rule) for s in scenarios for each in s.variables.values()}
    tables, rules = ["", "fixed", "array", "open"], ["", "constant", "schedule"]
    assert seen == set(itertools.product(MODES, tables, rules))


@pytest.mark.parametrize(
    ("program", "mode", "errors"),
    [
        ("train", "sync", set()),
        ("missed barrier", "async", {"DeadlockError"}),
        ("circle", "sync", {"DeadlockError"}),
        ("circle", "stale", {"DeadlockError"}),
        ("circle", "async", set()),
        ("late root", "sync", set()),
        ("average", "sync", set()),
        ("average or step", "sync", {"DeadlockError"}),
        ("average or step", "async", set()),
    ],
)
def test_the_model_knows_which_programs_can_finish(program, mode, errors):
    assert Model(SmallJob(program, "3 workers, 2 servers", mode).scenario()).errors == errors


def test_a_seed_replays_alike_in_another_process():
    lines = []
    run_seed(7, show=lines.append)
    replay = run([sys.executable, "-m", "simulator", "replay", 7], cwd=ROOT / "tests").check()
    assert len(lines) > 20
    assert replay.stdout.startswith("\n".join(lines))
