"""Seeded random programs on real jobs, against the numpy oracle."""

import sys

import numpy as np
import pytest
from launching import PROGRAMS, run, run_job
from random_programs import Call, Program, Variable, generate, predict


@pytest.mark.parametrize(("ranks", "count"), [(1, 10), (2, 10), (3, 10), (6, 4)])
def test_random_programs(ranks, count):
    script = [PROGRAMS / "random_job.py", *range(1000 * ranks, 1000 * ranks + count)]
    outcome = run([sys.executable, *script]) if ranks == 1 else run_job(ranks, *script, limit=300)
    assert outcome.check().stdout.count("ok Plan") == count


def test_the_programs_use_every_call_and_differ_between_workers():
    programs = [generate(seed, 3, "sync") for seed in range(60)]
    calls = [call for program in programs for call in program.calls(1)]
    kinds = "declare change push pull sync step barrier allreduce assign"
    assert {call.kind for call in calls} == set(kinds.split())
    assert {call.weight for call in calls} == {0, 1, 2, 3}
    assert any(call.barrier for call in calls)
    assert any(not program.phases[-1][0] and program.phases[-1][1] for program in programs)


def two_workers_add(mode, staleness):
    """In each of three steps, worker 0 adds 1 and worker 1 adds 10."""
    declare, sync = Call("declare", ("W",)), Call("sync", ("W",))
    phase = [[declare, *[Call("change", ("W",), np.array(n)), sync] * 3] for n in (1.0, 10.0)]
    return Program(mode, staleness, 2, {"W": Variable("W", np.array(0.0), "sum", 0)}, [phase])


@pytest.mark.parametrize(
    ("mode", "staleness", "ranges"),
    [
        ("sync", None, [(0, 0), (11, 11), (22, 22), (33, 33)]),
        ("stale", 1, [(0, 20), (1, 31), (12, 32), (23, 33)]),
        ("async", None, [(0, 30), (1, 31), (2, 32), (3, 33)]),
    ],
)
def test_the_oracle_accepts_just_what_the_mode_allows(mode, staleness, ranges):
    for bounds, (low, high) in zip(
        predict(two_workers_add(mode, staleness), 0), ranges, strict=True
    ):
        for right in (low, high):
            bounds.check(np.array(right, float))
        for wrong in (low - 1, high + 1, np.nan):
            with pytest.raises(AssertionError, match="worker 0, phase 0"):
                bounds.check(np.array(wrong, float))
