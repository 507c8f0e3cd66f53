"""compress=, and sync(wait=False)."""

import time

import numpy as np
import pytest
from helpers import Signals, add, assert_all, counters, triangle
from numpy.testing import assert_allclose, assert_array_equal
from setups import LARGE, TIME_LIMIT

import psvar
from psvar._adapting.storage import Attachment

METHODS = ["fp16", "bf16", "int8", "sign", psvar.TopK(0.05)]


def change(step, worker, dtype=np.float32):
    return np.random.default_rng([step, worker]).normal(size=LARGE).astype(dtype)


@pytest.mark.only(path="two_hosts")
@pytest.mark.every_setup
def test_a_barrier_sends_all_that_compression_has_held_back(job):
    kinds = [(method, reduce) for method in METHODS for reduce in ("sum", "mean")]
    variables = [
        psvar.shared(np.zeros(LARGE, np.float32), str(kind), reduce=kind[1], compress=kind[0])
        for kind in kinds
    ]
    me, weights = psvar.worker_id(), np.ones((4, job.workers))
    if job.mode == "sync":
        weights = np.random.default_rng(0).integers(1, 9, weights.shape)
    psvar.barrier()
    for step in range(4):
        add(variables, change(step, me))
        psvar.sync(weight=weights[step, me])
    early = [variable.copy() for variable in variables]
    clock = psvar.stats()["clock"]
    psvar.barrier()

    assert psvar.stats()["clock"] == clock
    changes = np.array([[change(step, w) for w in range(job.workers)] for step in range(4)])
    shares = weights / weights.sum(axis=1, keepdims=True)
    expected = {"sum": changes.sum((0, 1)), "mean": (changes * shares[..., None]).sum((0, 1))}
    for variable, (_, reduce) in zip(variables, kinds, strict=True):
        assert_allclose(variable.pull(), expected[reduce], atol=1e-5, err_msg=variable.name)
    if job.mode == "sync":
        assert all(np.abs(a - b).max() > 1e-5 for a, b in zip(early, variables, strict=True))
        assert_array_equal(psvar.broadcast(np.array(early)), early, "all workers see the same bits")


@pytest.mark.only(path="two_hosts")
def test_what_is_left_out_is_sent_in_later_steps_and_when_a_worker_leaves(job):
    variable = psvar.shared(np.zeros(LARGE), "W", compress=psvar.TopK(0.25))
    last = job.workers - 1
    psvar.barrier()
    if psvar.worker_id() == last:
        variable += change(0, 0)
        psvar.sync()
    elif psvar.worker_id() == 0:
        deadline = time.monotonic() + TIME_LIMIT
        while not np.allclose(variable.value, change(0, 0), rtol=0, atol=1e-6):
            assert time.monotonic() < deadline
            psvar.sync()


@pytest.mark.only(path="two_hosts")
def test_compression_keeps_infinities_and_assigned_values(job):
    start = np.zeros(LARGE, np.complex64)
    start[3] = -np.inf
    variable = psvar.shared(start.copy(), "W", compress="int8")
    for value in (start, start + 5j):
        variable.assign(value)
        for _ in range(2):
            variable += 127
            psvar.sync()
        if job.mode == "sync":
            assert_allclose(variable.value, value + 254 * job.workers, atol=9)
        psvar.sync(barrier=True)
        assert_allclose(variable.value, value + 254 * job.workers, rtol=1e-6)


@pytest.mark.only(path=("shared_memory", "messages"))
def test_on_one_host_nothing_is_compressed(job):
    variables = counters(compress="sign")
    for variable in variables:
        variable[0] = 1
    psvar.sync()
    assert not any(variable[1:].any() for variable in variables)


def test_a_sync_that_does_not_wait_keeps_the_changes_made_meanwhile(job):
    variables, mine = counters(), psvar.worker_id() + 1
    for step in range(3):
        add(variables, mine)
        exchange = psvar.sync(wait=False)
        add(variables, 100)
        exchange.wait()
        exchange.wait()
        if job.mode == "sync":
            assert_all(
                variables, (step + 1) * triangle(job.workers) + 100 * (step * job.workers + 1)
            )
    psvar.sync(barrier=True)
    assert_all(variables, 3 * (triangle(job.workers) + 100 * job.workers))


@pytest.mark.only(mode=("sync", "stale"))
def test_the_exchange_goes_on_while_its_worker_is_in_its_own_code(job):
    variables, signals = counters(), Signals()
    ahead = 1 if job.mode == "sync" else 3  # steps after which the others need worker 0's first
    if psvar.worker_id() == 0:
        add(variables, 1)
        psvar.sync(wait=False)
        for worker in range(1, job.workers):
            signals.wait(worker)
    else:
        for _ in range(ahead):
            psvar.sync()
        assert_all(variables, 1)
        signals.release(0)
    psvar.barrier()


def test_the_next_call_merges_a_sync_that_was_not_waited_for(job):
    variables = counters()
    for _ in range(3):
        add(variables, 1)
        psvar.sync(wait=False)
    with pytest.raises(psvar.UsageError, match="barrier=True must wait"):
        psvar.sync(wait=False, barrier=True)
    psvar.sync(barrier=True)
    assert_all(variables, 3 * job.workers)
    psvar.sync(wait=False)  # which shutdown completes


@pytest.mark.only(path="two_hosts")
def test_a_barrier_runs_no_optimizer_again(job):
    rules = [psvar.optim.Adam(0.1), psvar.optim.SGD(psvar.optim.LinearDecay(1, 0, 8))]
    variables = [
        psvar.shared(
            np.zeros(LARGE, np.float32), f"{rule}{method}", optimizer=rule, compress=method
        )
        for rule in rules
        for method in (None, "fp16")
    ]
    for _ in range(4):
        for variable in variables if psvar.worker_id() == job.workers - 1 else ():
            variable.push(grad=np.ones(LARGE))
        psvar.barrier()
    for plain, compressed in (variables[:2], variables[2:]):
        assert_allclose(compressed.pull(), plain.pull(), 1e-6)


def test_a_merge_that_an_adapter_refuses_can_be_tried_again(job):
    (variable, _), refusals = counters(), []

    def before_push():
        if refusals:
            raise psvar.UsageError(refusals.pop())

    Attachment(variable, before_push, lambda: None)
    variable += 1
    exchange = psvar.sync(wait=False)
    variable += 5
    refusals.append("the model has changed")
    with pytest.raises(psvar.UsageError, match="the model has changed"):
        exchange.wait()
    psvar.sync(barrier=True)
    assert_all([variable], 6 * job.workers)
