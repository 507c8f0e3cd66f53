"""What a pull returns in each mode, and whom it waits for."""

import hashlib
import time

import numpy as np
import pytest
from helpers import Signals, add, assert_all, counters, lag_behind, triangle
from setups import LARGE, SMALL, STALENESS

import psvar


def push(variables, amount):
    for variable in variables:
        variable.push(np.full(variable.shape, amount))


def pull(variables):
    for variable in variables:
        variable.pull()
    return variables


@pytest.mark.every_setup
def test_the_defining_case(job):
    counter = psvar.shared(np.zeros((10, 10), np.float32), "counter")
    delta = np.arange(1, 101, dtype=np.float32).reshape(10, 10)
    for i in range(10):
        counter += delta
        counter += delta
        psvar.sync()
        psvar.barrier()
        psvar.sync()
        assert_all([counter], delta * (i + 1) * 2 * job.workers)
        if job.mode != "sync":
            psvar.barrier()  # There a pull may also see a quicker worker's next round.


@pytest.mark.only(mode="sync")
@pytest.mark.every_setup
def test_a_sync_pull_has_exactly_the_pushes_of_earlier_steps(job):
    variables = counters()
    for step in range(job.workers):
        lag_behind(step)
        add(variables, psvar.worker_id() + 1)
        psvar.sync()
        assert_all(variables, (step + 1) * triangle(job.workers))


@pytest.mark.only(mode="sync")
def test_a_sync_pull_never_sees_the_open_step_of_another_worker(job):
    variables, signals = counters(), Signals()
    if psvar.worker_id() == 0:
        push(variables, 1)
        signals.release_all()
    else:
        signals.wait(0)
        assert_all(pull(variables), 0)
    psvar.step()
    assert_all(pull(variables), 1)


@pytest.mark.only(mode="sync")
def test_sync_pulls_give_the_same_bits_on_all_workers_and_in_a_rerun(setup):
    def main(late_worker):
        rng = np.random.default_rng(psvar.worker_id())
        variables = counters(np.float32)
        for _ in range(3):
            lag_behind(late_worker)
            for variable in variables:
                variable += rng.standard_normal(variable.shape) * 10.0 ** rng.integers(-2, 3)
            psvar.sync()
        digest = hashlib.sha256(b"".join(v.value.tobytes() for v in variables)).hexdigest()
        assert psvar.broadcast(digest) == digest
        return digest

    assert setup.run(lambda: main(0)) == setup.run(lambda: main(setup.workers - 1))


@pytest.mark.only(mode="stale")
def test_a_stale_worker_runs_ahead_by_the_staleness_and_no_further(job):
    variables, signals = counters(), Signals()
    if psvar.worker_id() == 0:
        for step in range(STALENESS):
            add(variables, 1)
            psvar.sync()
            assert_all(variables, step + 1)
        signals.release_all()
        psvar.sync()
        assert_all(variables, STALENESS + 100 * (job.workers - 1))
    else:
        signals.wait(0)
        lag_behind(1)
        push(variables, 100)
        psvar.step()


@pytest.mark.only(mode="async")
def test_an_async_worker_waits_for_nobody_and_sees_its_own_pushes(job):
    variables, signals = counters(), Signals()
    if psvar.worker_id() == 0:
        for step in range(10):
            add(variables, 1)
            psvar.sync()
            assert_all(variables, step + 1)
        signals.release_all()
    else:
        signals.wait(0)
        assert_all(pull(variables), 10)  # They have arrived: worker 0 has pulled them.


def test_a_push_never_waits_for_another_workers_code(job):
    variables, signals = counters(), Signals()
    if psvar.worker_id() == 0:
        for _ in range(20):
            push(variables, 1)
        signals.release_all()
    else:
        signals.wait(0)
    psvar.barrier()
    assert_all(pull(variables), 20)


def test_a_pull_ends_the_step_only_if_its_variable_was_pushed_in_it(job):
    pushed, other = counters()
    push([pushed], 1)
    other.pull()
    assert psvar.stats()["steps"] == 0
    pushed.pull()
    assert psvar.stats()["steps"] == 1
    pushed.pull()
    assert psvar.stats()["steps"] == 1


@pytest.mark.every_setup
def test_a_plain_push_then_pull_loop_stays_within_its_modes_bounds(job):
    steps, others = 8, job.workers - 1
    lag = {"sync": 0, "stale": STALENESS, "async": steps}[job.mode]
    variable = psvar.shared(np.zeros(LARGE), "W")
    for clock in range(1, steps + 1):
        push([variable], 1)
        of_others = variable.pull() - clock
        assert of_others.min() >= others * max(clock - lag, 0)
        assert of_others.max() <= others * (clock if job.mode == "sync" else steps)


def test_step_moves_nothing(job):
    variables = counters()
    add(variables, 7)
    psvar.step()
    psvar.barrier()
    assert_all(variables, 7)
    assert psvar.stats()["bytes_sent"] == 0
    assert_all(pull(variables), 0)


@pytest.mark.only(mode=("sync", "stale"))
def test_step_waits_as_a_pull_would(job):
    lag_behind(1)
    window = STALENESS if job.mode == "stale" else 0
    first_step_begun = time.monotonic()
    for _ in range(window + 1):
        psvar.step()
    ended = time.monotonic()
    assert ended >= psvar.allreduce(first_step_begun, "max")


def test_a_barrier_ends_the_open_step_and_pulls_nothing(job):
    variables = counters()
    lag_behind(1)
    push(variables, 1)
    psvar.barrier()
    assert_all(variables, 0)
    assert_all(pull(variables), job.workers)


@pytest.mark.every_setup
def test_workers_with_different_numbers_of_batches_all_finish(job):
    variables = counters()
    for _ in range(3 * psvar.worker_id()):
        add(variables, 1)
        psvar.sync()
    psvar.sync(barrier=True)
    assert_all(variables, 3 * triangle(job.workers - 1))


@pytest.mark.only(mode="sync")
def test_the_clocks_are_level_after_a_barrier(job):
    variables = counters()
    for _ in range(3 * psvar.worker_id()):
        psvar.step()
    psvar.barrier()
    for step in range(2):
        add(variables, 1)
        psvar.sync()
        assert_all(variables, (step + 1) * job.workers)


def test_a_change_made_before_a_long_wait_is_pushed_as_it_was(job):
    """The shared value moves on while these workers wait, so it is no longer what they pulled."""
    variables = counters()
    if psvar.worker_id() == 0:
        for _ in range(5):
            add(variables, 100)
            psvar.sync()
    else:
        add(variables, 1)
    psvar.barrier()
    psvar.sync(barrier=True)
    assert_all(variables, 500 + job.workers - 1)


@pytest.mark.parametrize("stayer", [0, 2])
def test_workers_that_have_left_hold_no_clock_back(job, stayer):
    variables = [psvar.shared(np.zeros(size), f"n{size}", root=stayer) for size in (SMALL, LARGE)]
    if psvar.worker_id() == stayer:
        for step in range(2 * STALENESS + 2):
            add(variables, 1)
            psvar.sync()
            assert_all(variables, step + 1)
