"""Using a shared variable: as an array, and through sync, push, pull and assign."""

import numpy as np
import pytest
from helpers import add, assert_all, counters, lag_behind, triangle
from numpy.testing import assert_array_equal
from setups import LARGE

import psvar


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_a_variable_reads_like_its_array(job):
    array = np.arange(1.0, 7.0).reshape(2, 3)
    W, X = psvar.shared(array.copy(), "W"), np.ones((4, 2))
    uses = [
        lambda a: X @ a,
        lambda a: a @ array.T,
        lambda a: a - 1,
        lambda a: 2 * a,
        lambda a: -a,
        lambda a: a > 2,
        lambda a: a * a,
        lambda a: a[1, ::2],
        lambda a: a.copy(),
        lambda a: np.concatenate([a, a]),
        lambda a: np.add.reduce(a, axis=0),
        np.exp,
        np.asarray,
    ]
    for use in uses:
        assert type(use(W)) is np.ndarray
        assert_array_equal(use(W), use(array), strict=True)
    assert (W.shape, W.dtype, len(W)) == ((2, 3), np.float64, 2)
    assert np.shares_memory(np.asarray(W), W.value)
    assert not np.shares_memory(W.copy(), W.value)


def test_every_write_in_place_is_a_change_to_push(job):
    array = np.zeros(LARGE)
    W = declared = psvar.shared(array, "W")
    psvar.barrier()
    W.value = np.ones(LARGE)
    W += 3
    W -= 1
    W *= 4
    W /= 2
    np.add(W, 1, out=W)
    W[0] = 10
    W[1:3] += 1
    W.value[-1] = 0
    assert W is declared
    assert W.value is array
    psvar.sync(barrier=True)
    assert_all([W], np.array([10, 8, 8, *[7] * (LARGE - 4), 0]) * job.workers)


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_setting_the_value_copies_in(job):
    W, source = psvar.shared(np.zeros(3), "W"), np.ones(3)
    W.value = source
    psvar.sync()
    assert_array_equal(source, 1)
    assert_all([W], job.workers)


def test_sync_of_some_variables_leaves_the_others_changes_for_later(job):
    first, second = counters()
    add([first, second], 1)
    first.sync()
    psvar.sync(first, barrier=True)
    assert_all([first], job.workers)
    assert_all([second], 1)
    psvar.sync(second, barrier=True)
    assert_all([second], job.workers)


def test_a_change_is_pushed_once(job):
    variables = counters()
    add(variables, 1)
    for _ in range(3):
        psvar.sync()
    psvar.sync(barrier=True)
    assert_all(variables, job.workers)


def test_push_leaves_the_value_alone_and_gives_the_delta_back(job):
    variables = counters()
    for variable in variables:
        delta = np.empty(variable.shape)
        for amount in (1, 10):
            delta[:] = amount
            variable.push(delta)
            assert_array_equal(delta, amount)
        delta[:] = np.nan
    assert_all(variables, 0)
    psvar.sync(barrier=True)
    assert_all(variables, 11 * job.workers)


def test_pull_overwrites_local_changes_and_returns_the_value(job):
    variables = counters()
    add(variables, 5)
    for variable in variables:
        assert variable.pull() is variable.value
    psvar.sync(barrier=True)
    assert_all(variables, 0)


def test_a_delta_is_cast_within_its_kind(job):
    variables = counters(np.float32)
    for variable in variables:
        variable.push(np.ones(variable.shape, np.float64))
        variable.push(np.ones(variable.shape, np.int64))
        variable.push([1.0] * len(variable))
        variable.push(np.ones(2 * len(variable), np.float32)[::2])
    psvar.sync(barrier=True)
    assert_all(variables, 4 * job.workers)


def test_assign_sets_the_roots_value_over_earlier_pushes_and_local_changes(job):
    variables = counters()
    for variable, root in zip(variables, (0, job.workers - 1), strict=True):
        lag_behind(1)
        variable.push(np.ones(variable.shape))
        variable += 5
        variable.assign(np.full(variable.shape, 100.0 + psvar.worker_id()), root=root)
        assert_all([variable], 100 + root)
        psvar.barrier()
        variable += 1
        psvar.sync(variable, barrier=True)
        assert_all([variable], 100 + root + job.workers)


def test_a_mean_over_all_workers(job):
    variables = counters(reduce="mean")
    add(variables, 12 * (psvar.worker_id() + 1))
    psvar.sync(barrier=True)
    assert_all(variables, 12 * triangle(job.workers) / job.workers)


def test_a_mean_divides_by_those_who_pushed_in_sync_mode_and_else_by_all(job):
    variables = counters(reduce="mean")
    if psvar.worker_id() in (0, 2):
        add(variables, 12 * (psvar.worker_id() + 1))
        psvar.sync()
    else:
        psvar.step()
    psvar.barrier()
    for variable in variables:
        assert_array_equal(variable.pull(), 48 / (2 if job.mode == "sync" else job.workers))


@pytest.mark.only(mode="sync")
def test_a_mean_follows_the_weights_and_a_sum_does_not(job):
    me = psvar.worker_id()
    weights, changes = [0.5, 0, 1.5, 0], [8, 1000, 16, 1000]
    means, total = counters(reduce="mean"), psvar.shared(np.zeros(LARGE), "total")
    add([*means, total], changes[me])
    psvar.sync(weight=weights[me])
    assert_all(means, 14)
    assert_all([total], sum(changes[: job.workers]))


@pytest.mark.only(mode="sync")
def test_a_weight_covers_all_pushes_of_its_step(job):
    variables = counters(reduce="mean")
    me = psvar.worker_id()
    if me == 0:
        for variable in variables:
            variable.push(np.full(variable.shape, 4))
        add(variables, 4)
    psvar.sync(weight=[3, 1, 0, 0][me])
    assert_all(variables, 6)


@pytest.mark.only(mode="sync")
def test_abstaining_adds_nothing_even_if_all_abstain_or_the_change_is_nan(job):
    variables = counters(reduce="mean")
    add(variables, 5)
    psvar.sync(weight=0)
    assert_all(variables, 0)
    abstains = psvar.worker_id() == 1
    add(variables, np.nan if abstains else 6)  # As the mean gradient of an empty batch is.
    psvar.sync(weight=0 if abstains else 1)
    assert_all(variables, 6)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_integer_mean_carries_the_remainder(job, sign):
    variables = counters(np.int32, reduce="mean")
    for step in range(1, job.workers + 2):
        add(variables, sign * (psvar.worker_id() == 0))
        psvar.sync(barrier=True)
        assert_all(variables, sign * step // job.workers)
        psvar.barrier()


def test_an_integer_mean_is_exact_beyond_the_precision_of_a_float(job):
    variables = counters(np.int64, reduce="mean")
    add(variables, 2**58 + 1)
    psvar.sync(barrier=True)
    assert_all(variables, 2**58 + 1)
