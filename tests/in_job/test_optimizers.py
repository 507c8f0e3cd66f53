"""Optimizers, wherever the layout of the job matters. ../test_optimizers_*.py have the rest."""

import numpy as np
import pytest
from helpers import counters, lag_behind
from numpy.testing import assert_allclose, assert_array_equal
from rules import SignMomentum, adam, tenfold
from setups import LARGE, SMALL

import psvar
from psvar import optim
from psvar._adapting import batches

ROWS = np.arange(41)
registered_schedule = optim.register("tenfold, as a lambda", lambda done: 10.0**done)


class Model:
    """Variables, whole and sharded, and tables of both kinds, seen as one vector."""

    size = SMALL + LARGE + 2 * len(ROWS)

    def __init__(self, **options):
        self.tables = [psvar.table(f"E {n}", (n,), float, **options) for n in (len(ROWS), None)]
        self.variables = counters(**options)

    def push(self, grad):
        parts = np.split(np.broadcast_to(grad, self.size), np.cumsum([SMALL, LARGE, len(ROWS)]))
        for variable, part in zip(self.variables, parts[:2], strict=True):
            variable.push(grad=part)
        for table, part in zip(self.tables, parts[2:], strict=True):
            table.push(ROWS, grad=part)

    def pull(self):
        parts = [variable.pull() for variable in self.variables]
        return np.concatenate(parts + [table.pull(ROWS) for table in self.tables])


def gradient(worker, step):
    return np.random.default_rng([worker, step]).standard_normal(Model.size)


@pytest.mark.only(mode="sync")
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_in_sync_mode_a_rule_runs_once_in_each_step_with_a_push(job, reduce):
    model, combined = Model(optimizer=optim.Adam(0.1), reduce=reduce), []
    for step, pushers in enumerate([range(job.workers), [], [1], [0, 2]]):
        if psvar.worker_id() in pushers:
            model.push(gradient(psvar.worker_id(), step) / 2)
            model.push(gradient(psvar.worker_id(), step) / 2)
        psvar.step()
        if pushers:
            combined.append(getattr(np, reduce)([gradient(w, step) for w in pushers], axis=0))
        assert_allclose(model.pull(), adam(0, combined, 0.1), atol=1e-10)


@pytest.mark.only(mode=("stale", "async"))
def test_in_the_other_modes_a_rule_runs_on_each_push_with_one_state_for_all(job):
    model = Model(optimizer=optim.Adam(0.1))
    for worker in range(job.workers):
        if worker == psvar.worker_id():
            model.push(gradient(worker, 0))
        psvar.barrier()
    grads = [gradient(worker, 0) for worker in range(job.workers)]
    assert_allclose(model.pull(), adam(0, grads, 0.1), atol=1e-10)


@pytest.mark.only(mode=("stale", "async"))
def test_updates_that_come_at_once_lose_no_state(job):
    model, pushes = Model(optimizer=SignMomentum(1)), 10
    for _ in range(pushes):
        model.push(1.0)
    psvar.barrier()
    assert_array_equal(model.pull(), -sum(range(1, pushes * job.workers + 1)))


@pytest.mark.only(mode="sync")
def test_diloco_outer_steps(job):
    variables = counters(reduce="mean", optimizer=optim.SGD(0.7, momentum=0.9, nesterov=True))
    expected, velocity, grad = 0, 0, -(job.workers - 1) / 2
    for _ in range(3):
        for variable in variables:
            variable += psvar.worker_id()
        psvar.sync()
        velocity = 0.9 * velocity + grad
        expected -= 0.7 * (grad + 0.9 * velocity)
        for variable in variables:
            assert_allclose(variable.value, expected)


@pytest.mark.parametrize("schedule", [tenfold, registered_schedule], ids=["imported", "registered"])
def test_a_schedule_counts_the_updates_of_all_workers_even_empty_ones(job, schedule):
    model = Model(optimizer=optim.SGD(schedule))
    for turn in range(3):
        if psvar.worker_id() == turn and turn != 1:
            model.push(1.0)
        elif psvar.worker_id() == turn:
            for variable in model.variables:
                variable.push(np.zeros(variable.shape))
            model.tables[0].push([], [])
            model.tables[1].push([5], [0.0])  # One server has this row, yet all must count.
        psvar.step()
        psvar.barrier()
    assert_array_equal(model.pull(), -101)


def test_set_learning_rate_divides_the_pushes_before_it_from_those_after(job):
    model = Model(optimizer=optim.SGD(1))
    for rate, targets in [(10, ()), (100, (model.variables[1], model.tables[0]))]:
        lag_behind(1)
        model.push(1.0)
        psvar.set_learning_rate(rate, *targets)
    model.push(1.0)
    psvar.barrier()
    rates = np.repeat([21, 111, 111, 21], [SMALL, LARGE, len(ROWS), len(ROWS)])
    assert_array_equal(model.pull(), -job.workers * rates)


@pytest.mark.only(mode="sync", path="two_hosts")
def test_workers_that_set_different_rates_get_an_error(setup):
    def main():
        counters(optimizer=optim.SGD(1))
        with pytest.raises(psvar.MismatchError, match=r"(?s)0\.25.*0\.5|0\.5.*0\.25"):
            psvar.set_learning_rate(0.5 if psvar.worker_id() else 0.25)

    setup.run(main)


@pytest.mark.every_setup
@pytest.mark.only(mode="async")
def test_delay_compensation_corrects_for_what_moved_since_this_workers_pull(job):
    lr, strength, me = 0.5, 0.25, psvar.worker_id()
    variables = counters(optimizer=optim.DelayCompensation(optim.SGD(lr), strength))
    expected, pulled = np.zeros(LARGE), np.zeros((job.workers, LARGE))
    for step, worker in enumerate(2 * [*range(job.workers)]):
        grad = gradient(worker, step)[:LARGE]
        expected -= lr * (grad + strength * grad * grad * (expected - pulled[worker]))
        pulled[worker] = expected
        for variable in variables if worker == me else ():
            if step % 2:
                variable -= grad[: len(variable)]
                variable.sync()
            else:
                variable.push(grad=grad[: len(variable)])
                variable.pull()
            assert_allclose(variable.value, expected[: len(variable)], atol=1e-10)
        psvar.barrier()


@pytest.mark.only(mode="sync")
def test_delay_compensation_changes_nothing_in_sync_mode(job):
    variables = counters(optimizer=optim.DelayCompensation(optim.SGD(1), 5))
    for _ in range(2):
        for variable in variables:
            variable.push(grad=np.ones(variable.shape))
        psvar.step()
    for variable in variables:
        assert_array_equal(variable.pull(), -2 * job.workers)


@pytest.mark.only(mode="sync", path="messages")
def test_optimizers_that_differ_or_that_servers_lack_are_refused_and_the_job_goes_on(job):
    class Local(SignMomentum):
        pass

    for unknown in (Local(1), optim.SGD(lambda done: 1)):
        with pytest.raises(psvar.UsageError, match=r"(?s)servers cannot find.*register"):
            psvar.shared(np.zeros(3), "W", optimizer=unknown)
    if psvar.worker_id() == 1:
        for other, side in [
            (None, "optimizer=None"),
            (optim.SGD(1), "SGD"),
            (SignMomentum(0.5), "lr=0.5"),
            (SignMomentum(tenfold), "tenfold"),
        ]:
            with pytest.raises(psvar.MismatchError, match=rf"(?s){side}.*SignMomentum\(lr=1\)"):
                psvar.shared(np.zeros(3), "W", optimizer=other)
    W = psvar.shared(np.zeros(3), "W", optimizer=SignMomentum(1))
    W -= 5
    psvar.sync()
    assert_array_equal(W.value, -1)


@pytest.mark.only(mode="sync", servers=(None, 1))
def test_a_step_has_the_one_rate_that_the_workers_rows_bring(setup):
    def step(table, rate, count):
        batches.push(table, [batches.Gradient(table, (range(count), np.ones((count, 1))), rate)])
        psvar.barrier()

    def main():
        table = psvar.table("E", (9, 1), optimizer=psvar.optim.SGD(3), reduce="sum")
        me, last = psvar.worker_id(), psvar.num_workers() - 1
        step(table, *((7, 0) if me == last else (0.5, 9)))
        rows = table.pull()
        with pytest.raises(psvar.Error, match=r"'E' in one step .* rates, 0\.5 and 3"):
            step(table, 0.5 if me else None, 9)
            psvar.barrier()
        assert (rows == -0.5 * last).all()

    setup.run(main)
