"""Declaring shared variables: names, roots, and the arrays behind them."""

import ml_dtypes
import numpy as np
import pytest
from helpers import Signals, add, assert_all, counters, declare_counters, lag_behind, triangle
from setups import LARGE, SMALL

import psvar

DTYPES = ["float16", "float32", "float64", "complex64", "complex128", "int32", "int64"]


def test_variables_match_by_name_in_any_order(job):
    starts = {"a": np.full(SMALL, 1.0), "b": np.full(LARGE, 2.0), "层/0 ü": np.full(LARGE, 3.0)}
    names = np.roll(list(starts), psvar.worker_id()).tolist()
    variables = {name: psvar.shared(starts[name].copy(), name) for name in names}
    for name, variable in variables.items():
        variable += starts[name]
    psvar.sync(barrier=True)
    for name, variable in variables.items():
        assert_all([variable], starts[name] * (1 + job.workers))


def test_the_roots_value_starts_the_variable(job):
    for root in (0, job.workers - 1):
        lag_behind(root)
        for size in (SMALL, LARGE):
            mine = np.arange(size) + 1000 * psvar.worker_id()
            psvar.shared(mine, f"{size} from {root}", root=root)
            np.testing.assert_array_equal(mine, np.arange(size) + 1000 * root)


def test_the_root_never_waits_for_the_others(job):
    signals = Signals()
    if psvar.worker_id() == 1:
        variables = declare_counters(root=1)
        signals.release_all()
    else:
        signals.wait(1)
        variables = declare_counters(root=1)
    add(variables, 1)
    psvar.sync(barrier=True)
    assert_all(variables, job.workers)


def test_a_late_declaration_gets_what_a_pull_would(job):
    if psvar.worker_id() == 0:
        variables = declare_counters()
        for _ in range(3):
            add(variables, 1)
            psvar.sync()
    psvar.barrier()
    if psvar.worker_id() != 0:
        variables = declare_counters()
    assert_all(variables, 3)


def test_declarations_during_training(job):
    variables = []
    for step in range(4):
        size = LARGE if step % 2 else SMALL
        variables.append(psvar.shared(np.zeros(size), f"v{step}", root=step % job.workers))
        add(variables, 1)
        psvar.sync()
    psvar.sync(barrier=True)
    for step, variable in enumerate(variables):
        assert_all([variable], (4 - step) * job.workers)


def test_a_writable_array_is_the_value_whatever_its_strides(job):
    whole = np.zeros((40, 60))
    arrays = {
        "C order": np.zeros((20, 30)),
        "Fortran order": np.zeros((20, 30), order="F"),
        "even columns": whole[::2, ::2],
        "odd columns": whole[::2, 1::2],  # Interleaved with the last, but apart from it.
        "reversed": np.zeros((20, 30))[::-1, ::-1],
        "small and strided": np.zeros((3, 4)).T[::2],
    }
    for name, array in arrays.items():
        assert psvar.shared(array, name).value is array
        array += np.arange(array.size).reshape(array.shape)
    psvar.sync(barrier=True)
    for array in arrays.values():
        np.testing.assert_array_equal(array.ravel(), np.arange(array.size) * job.workers)
    assert not whole[1::2].any()


def test_workers_may_keep_one_variable_in_different_orders(job):
    start = np.arange(600.0).reshape(20, 30)
    variable = psvar.shared(start.copy("CF"[psvar.worker_id() % 2]), "W", root=1)
    variable += start
    psvar.sync(barrier=True)
    assert_all([variable], start * (1 + job.workers))


@pytest.mark.only(mode="sync")
def test_lists_ranges_numbers_and_read_only_arrays_are_copied(job):
    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    starts = [[0.0, 1.0, 2.0], range(3), frozen, np.broadcast_to(1.0, (2, 3)), 2.5]
    before = [np.array(start) for start in starts]
    variables = [psvar.shared(start, f"v{i}") for i, start in enumerate(starts)]
    add(variables, 1)
    psvar.sync()
    for variable, start, original in zip(variables, starts, before, strict=True):
        np.testing.assert_array_equal(variable.value, original + job.workers, strict=True)
        np.testing.assert_array_equal(start, original)


def test_any_shape(job):
    # Some have fewer elements than there are servers.
    shapes = [(), (0,), (3, 0, 2), (1,), (2,), (3,), (1, 1, 1), (7, 11, 13)]
    variables = [psvar.shared(np.ones(shape), str(shape)) for shape in shapes]
    add(variables, psvar.worker_id() + 1)
    psvar.sync(barrier=True)
    for variable, shape in zip(variables, shapes, strict=True):
        expected = np.full(shape, 1.0 + triangle(job.workers))
        np.testing.assert_array_equal(variable.value, expected, strict=True)


def test_every_dtype(job):
    deltas = {}
    for dtype in map(np.dtype, [*DTYPES, ml_dtypes.bfloat16]):
        for size in (SMALL, LARGE):
            delta = (np.arange(size) % 9 - 4) * (1 - 2j if dtype.kind == "c" else 1)
            deltas[f"{size} {dtype}"] = delta.astype(dtype)
    variables = {name: psvar.shared(delta.copy(), name) for name, delta in deltas.items()}
    for name, variable in variables.items():
        variable += deltas[name]
    psvar.sync(barrier=True)
    for name, variable in variables.items():
        assert variable.value.dtype == deltas[name].dtype
        expected = deltas[name].astype(complex) * (1 + job.workers)
        np.testing.assert_array_equal(variable.value.astype(complex), expected, err_msg=name)


def test_integers_are_exact_beyond_the_precision_of_a_float(job):
    variables = counters(np.int64)
    add(variables, 2**60 + 1)
    psvar.sync(barrier=True)
    assert_all(variables, (2**60 + 1) * job.workers)


@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.filterwarnings("error")
def test_an_infinity_in_the_starting_value_stays(job, reduce):
    starts = [np.resize([np.inf, 0.0, -np.inf], size) for size in (SMALL, LARGE)]
    variables = [psvar.shared(start.copy(), f"n{start.size}", reduce=reduce) for start in starts]
    for _ in range(2):
        add(variables, 12)
        psvar.sync(barrier=True)
        psvar.barrier()
    for variable, start in zip(variables, starts, strict=True):
        assert_all([variable], start + 24 * (job.workers if reduce == "sum" else 1))
