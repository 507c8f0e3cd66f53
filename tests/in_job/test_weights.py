"""Who counts in a step, and with which weight."""

import numpy as np
import pytest
from helpers import add, assert_all, counters
from numpy.testing import assert_array_equal
from setups import LARGE, SMALL

import psvar
from psvar.optim import SGD, Adam

in_sync_mode = pytest.mark.only(mode="sync")


@in_sync_mode
@pytest.mark.every_setup
@pytest.mark.parametrize("weight", [None, 1])
def test_a_closing_sync_with_no_change_counts_only_if_it_has_a_weight(job, weight):
    means, calls = counters(reduce="mean"), psvar.shared(np.zeros(1), "calls")
    for _ in range(1 + (psvar.worker_id() == 1)):
        add(means, job.workers)
        psvar.sync()
    calls += 1
    psvar.sync(weight=weight, barrier=True)
    assert_all(means, job.workers + (1 if weight else job.workers))
    assert calls[0] == job.workers


@in_sync_mode
def test_it_counts_where_all_workers_close_together(job):
    means = counters(reduce="mean")
    add(means, job.workers * (psvar.worker_id() == 1))
    psvar.sync(barrier=True)
    assert_all(means, 1)


@pytest.mark.every_setup
@pytest.mark.parametrize("how", ["bare", "named", "overlapped", "barrier"])
def test_an_optimizer_leaves_alone_what_nobody_has_changed(job, how):
    rule = SGD(1, momentum=0.5)
    idle = [psvar.shared(np.zeros(n), f"idle {n}", optimizer=rule) for n in (SMALL, LARGE)]
    busy = psvar.shared(np.zeros(SMALL), "busy", optimizer=Adam(0.1))
    psvar.barrier()
    for _ in range(3):  # which a replay could repeat
        add([*idle, busy], 1)
        psvar.sync()
    psvar.sync(barrier=True)
    before, start = [each.value.copy() for each in idle], busy[0]
    psvar.barrier()
    for _ in range(4):
        busy += psvar.worker_id() == 1
        names = [*idle, busy] if how == "named" else []
        psvar.sync(*names, wait=how != "overlapped", barrier=how == "barrier")
    psvar.sync(barrier=True)
    assert busy[0] > start
    for variable, value in zip(idle, before, strict=True):
        assert_array_equal(variable.value, value)
    psvar.barrier()
    idle[0].push(np.zeros(SMALL))
    psvar.sync(barrier=True)
    assert (idle[0].value > before[0]).all()


def logs_between_push_and_sync(weight):
    mean = psvar.shared(np.zeros(1), "W", reduce="mean")
    mean.push([psvar.worker_id()])
    psvar.allreduce(0.5)
    psvar.sync(weight=weight)
    return mean[0]


def does_so_beside_a_change(weight):
    mean, other = (psvar.shared(np.zeros(1), name, reduce="mean") for name in "WV")
    for _ in range(2):
        mean.push([psvar.worker_id() / 2])
        psvar.allreduce(0.5)
        other += 1
        psvar.sync(weight=weight)
    return mean[0]


def changes_a_sum(weight):
    total = psvar.shared(np.zeros(1), "W")
    total += psvar.worker_id() / psvar.num_workers()
    psvar.sync(weight=weight)
    return total[0]


@in_sync_mode
@pytest.mark.parametrize(
    ("loop", "cure"),
    [
        (logs_between_push_and_sync, "psvar.average"),
        (does_so_beside_a_change, "psvar.average"),
        (changes_a_sum, "reduce='mean'"),
    ],
)
def test_weights_that_reach_no_mean_raise_unless_they_are_equal(setup, loop, cure):
    def equal():
        assert loop(32) == pytest.approx((psvar.num_workers() - 1) / 2)

    def unequal():
        with pytest.raises(psvar.Error, match=rf"weight=1 .*worker 2 .*weight=3.*'W'.*{cure}"):
            loop(3 if psvar.worker_id() == 2 else 1)

    setup.run(equal)
    setup.run(unequal)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_weight_of_0_does_not_let_a_change_into_a_sum_or_a_maximum(job, reduce):
    total = psvar.shared(np.zeros(1), "W", reduce=reduce)
    psvar.barrier()
    total += 100
    with pytest.raises(psvar.UsageError, match=rf"weight=0 would be ignored.*'W'.*'{reduce}'"):
        psvar.sync(weight=0)
    total.pull()
    psvar.sync(weight=0, barrier=True)
    assert total[0] == 0


@in_sync_mode
def test_weights_go_with_sums_beside_a_mean_and_with_steps_that_pulls_end(job):
    me, total = psvar.worker_id(), psvar.shared(np.zeros(1), "total")
    mean = psvar.shared(np.zeros(1), "mean", reduce="mean")
    psvar.table("set-up", (1,), reduce="mean").push([0], [1])
    mean.push([1])
    psvar.barrier()
    mean.push([1])
    total += 1
    psvar.sync(weight=1 + me)
    for _ in range(me):
        mean.push([1])
        mean.pull()
    psvar.sync(weight=0, barrier=True)
    assert (total[0], mean[0]) == (job.workers, 1 + job.workers)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("bits", [32, 64])
def test_an_integer_sum_of_the_workers_raises_before_it_wraps(setup, size, bits):
    def main(declare_and_push):
        with pytest.raises(psvar.Error, match=r"'n' would wrap.*int64"):
            declare_and_push(np.full(size, 2 ** (bits - 2), f"int{bits}"))
            psvar.sync(barrier=True)

    setup.run(lambda: main(lambda d: psvar.shared(0 * d, "n").push(d)))
    setup.run(lambda: main(lambda d: psvar.table("n", d.shape, d.dtype).push(range(size), d)))
