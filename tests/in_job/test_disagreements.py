"""Workers that disagree, or wait for what cannot come, get an error in every setup."""

import numpy as np
import pytest
from helpers import add, assert_all, counters
from setups import LARGE, STALENESS

import psvar


def test_all_errors_derive_from_one():
    for name in ("Usage", "Mismatch", "Deadlock", "Stall", "Launch"):
        assert issubclass(getattr(psvar, f"{name}Error"), psvar.Error)


def test_a_declaration_unlike_the_roots_is_refused_and_the_job_goes_on(job):
    if psvar.worker_id() == 1:
        for value, options, sides in [
            (np.zeros(7), {}, ["(7,)", f"({LARGE},)"]),
            (np.zeros(LARGE, np.float32), {}, ["float32", "float64"]),
            (np.zeros(LARGE), {"reduce": "mean"}, ["mean", "sum"]),
        ]:
            with pytest.raises(psvar.MismatchError, match="weights") as error:
                psvar.shared(value, "weights", **options)
            assert all(side in str(error.value) for side in sides)
            assert not value.any()
    variable = psvar.shared(np.ones(LARGE), "weights")
    variable += 1
    psvar.sync(barrier=True)
    assert_all([variable], 1 + job.workers)


def assert_job_fails(setup, main, error, match):
    """Worker 1 must raise `error`. Whoever else is still in the job hears of it too."""

    def worker():
        is_witness = psvar.worker_id() == 1
        try:
            main()
        except error as raised:
            assert match in str(raised)
            with pytest.raises(psvar.Error):
                psvar.barrier()
        else:
            assert not is_witness, f"no {error.__name__}"

    setup.run(worker)


def barrier_against_allreduce():
    return psvar.barrier() if psvar.worker_id() else psvar.allreduce(1)


def unrelated_allreduces():
    if psvar.worker_id():
        return psvar.allreduce(1)
    return psvar.allreduce(1)


def different_ops():
    psvar.allreduce(1, "max" if psvar.worker_id() else "min")


def different_shapes():
    psvar.allreduce(np.ones(3 if psvar.worker_id() else 1))


def different_roots():
    psvar.broadcast(1, root=psvar.worker_id())


@pytest.mark.parametrize(
    ("main", "match"),
    [
        (barrier_against_allreduce, "barrier"),
        (unrelated_allreduces, "test_disagreements.py"),
        (different_ops, "max"),
        (different_shapes, "(3,)"),
        (different_roots, "broadcast"),
    ],
)
@pytest.mark.only(mode="sync")
def test_collectives_that_differ(setup, main, match):
    assert_job_fails(setup, main, psvar.MismatchError, match)


def test_a_barrier_with_a_worker_that_has_left(setup):
    def main():
        if psvar.worker_id() != 0:
            psvar.barrier()

    assert_job_fails(setup, main, psvar.DeadlockError, "barrier")


def test_a_declaration_whose_root_has_left(setup):
    def main():
        if psvar.worker_id() != 0:
            psvar.shared([0.0], "orphan")

    assert_job_fails(setup, main, psvar.DeadlockError, "orphan")


@pytest.mark.only(mode=("sync", "stale"))
def test_a_root_that_waits_for_those_who_wait_for_its_declaration(setup):
    def main():
        if psvar.worker_id() == 0:
            for _ in range(STALENESS + 1):
                psvar.step()
        psvar.shared([0.0], "too late")

    assert_job_fails(setup, main, psvar.DeadlockError, "too late")


def test_an_exception_on_one_worker_fails_the_job_and_the_next_job_works(setup):
    worker = None

    def main():
        nonlocal worker
        worker = psvar.worker_id()
        if worker == 1:
            raise KeyError("the cause")
        psvar.barrier()

    try:
        setup.run(main)
    except (KeyError, psvar.Error) as error:
        assert "the cause" in str(error)
        assert isinstance(error, KeyError) == (worker == 1)
    else:
        assert worker is None, "only a dedicated server may end quietly"

    def next_main():
        variables = counters()
        add(variables, 1)
        psvar.sync(barrier=True)
        assert_all(variables, setup.workers)

    setup.run(next_main)
