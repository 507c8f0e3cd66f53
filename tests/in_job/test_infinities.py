"""An infinity that is replaced gives the mean of the new values or an error, and never a NaN."""

import numpy as np
import pytest
from mpi4py import MPI
from setups import LARGE, SMALL

import psvar

INF = np.inf


def starting_values(size, dtype=np.float32):
    return np.resize(np.array([INF, -INF, INF, 1, np.nan], dtype), size)


def observe(values):
    """All replace the first two and the NaN, and only worker 0 the third."""
    me = psvar.worker_id()
    values[0::5], values[1::5], values[4::5] = 2 * me, -4 * me, 8 * me
    values[3::5] += me
    if me == 0:
        values[2::5] = 7


def expected(size, workers):
    middle = (workers - 1) / 2
    return np.resize([2 * middle, -4 * middle, INF, 1 + middle, 8 * middle], size)


@pytest.mark.every_setup
@pytest.mark.only(mode="sync")
def test_a_mean_replaces_infinities_by_the_mean_of_the_new_values(job):
    ways = {
        "first step": lambda v: psvar.sync(v),
        "later step": lambda v: psvar.sync(v),
        "with a barrier": lambda v: psvar.sync(v, barrier=True),
        "overlapped": lambda v: psvar.sync(v, wait=False).wait(),
        "after a push": lambda v: (v.push(np.zeros(v.shape)), psvar.sync(v)),
    }
    kinds = [(np.float32, None), (np.float16, None), (np.float64, "int8")]
    for way, sync in ways.items():
        for size in (SMALL, LARGE):
            for dtype, compress in kinds:
                start, name = starting_values(size, dtype), f"{way} {size} {dtype.__name__}"
                variable = psvar.shared(start, name, reduce="mean", compress=compress)
                if way == "later step":
                    variable.sync()
                observe(variable)
                sync(variable)
                psvar.barrier()
                np.testing.assert_allclose(variable.pull(), expected(size, job.workers), 1e-6)


@pytest.mark.only(mode="sync")
def test_a_push_leaves_an_infinity_of_a_mean_alone(job):
    for size in (SMALL, LARGE):
        variable = psvar.shared(starting_values(size), str(size), reduce="mean")
        variable.push(np.ones(size))
        np.testing.assert_array_equal(variable.pull(), starting_values(size) + 1)


@pytest.mark.only(mode="sync")
def test_a_worker_that_has_not_pulled_the_replacement_does_not_undo_it(job):
    variable = psvar.shared(np.full(SMALL, INF), "low", reduce="mean")
    if psvar.worker_id() == 0:
        variable[:] = 3
        variable.sync()
    else:
        psvar.step()
    variable.sync()
    np.testing.assert_array_equal(variable.value, 3)


@pytest.mark.every_setup
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("options", [{}, {"reduce": "mean", "optimizer": psvar.optim.SGD(1)}])
def test_elsewhere_replacing_one_is_an_error_that_names_the_variable(setup, size, options):
    def main():
        psvar.shared(np.zeros(size), "fine")
        variable = psvar.shared(np.full(size, INF), "low", **options)
        with pytest.raises(psvar.Error, match=r"^variable 'low' would become NaN.*assign"):
            psvar.barrier()  # a faster worker's sync may fail the job before this has returned
            variable[:] = psvar.worker_id()
            psvar.sync()
            psvar.barrier()
        assert not np.isnan(variable.value).any()

    setup.run(main)


@pytest.mark.only(mode="async", servers=1, path="messages")
def test_the_error_shows_even_if_that_push_was_the_last_call(setup):
    def main():
        variable = psvar.shared(np.full(SMALL, INF), "low")
        psvar.barrier()
        if psvar.worker_id() == 0:
            variable.push(np.full(SMALL, -INF))

    try:
        setup.run(main)
    except psvar.Error as error:
        assert "'low' would become NaN" in str(error)
    else:
        assert MPI.COMM_WORLD.rank != 0, "the worker that pushed must hear of it"
