"""psvar.multiverso in a job of one, with no framework."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import psvar
import psvar.multiverso as mv
from psvar.multiverso import _job
from psvar.multiverso.theano_ext import sharedvar
from psvar.multiverso.theano_ext.keras_ext.param_manager import KerasParamManager
from psvar.multiverso.theano_ext.lasagne_ext.param_manager import LasagneParamManager
from psvar.multiverso.theano_ext.param_manager import MVModelParamManager

GRID = np.arange(6, dtype=np.float32).reshape(3, 2)


@pytest.fixture(autouse=True)
def _multiverso(_no_settings_from_the_shell, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytensor", None)
    mv.init()
    yield
    mv.shutdown()


@pytest.fixture
def lasagne(monkeypatch):
    """A stand-in whose networks are lists of arrays."""
    layers = SimpleNamespace(
        get_all_param_values=list,
        set_all_param_values=lambda network, values: network.__setitem__(slice(None), values),
    )
    monkeypatch.setitem(sys.modules, "lasagne", SimpleNamespace(layers=layers))


@pytest.mark.parametrize(
    "data",
    [range(6), GRID.tolist(), [range(2), range(2, 4), (4, 5)], GRID.astype("f8", order="F")],
    ids=["range", "lists", "ranges", "fortran"],
)
def test_data_in_any_form(data):
    for table, shape in (
        (mv.ArrayTableHandler(6, data), 6),
        (mv.MatrixTableHandler(3, 2, data), GRID.shape),
    ):
        before = table.get()
        table.add(data)
        assert_array_equal(table.get(), 2 * GRID.reshape(shape), strict=True)
        assert_array_equal(before, GRID.reshape(shape), strict=True)


def test_a_table_leaves_its_init_value_alone():
    start = np.zeros(2, np.float32)
    table = mv.ArrayTableHandler(2, start)
    table.add([1, 2])
    assert (table.get().tolist(), start.tolist()) == ([1, 2], [0, 0])


def test_row_ids_in_any_form():
    table, expected = mv.MatrixTableHandler(3, 2), np.zeros_like(GRID)
    forms = [(2, [2]), ({1}, [1]), (range(2), [0, 1]), (np.uint8([2, 2]), [2, 2]), ([], [])]
    for row_ids, rows in forms:
        table.add(GRID[rows].ravel().tolist(), row_ids)
        np.add.at(expected, rows, GRID[rows])
        assert_array_equal(table.get(row_ids), expected[rows], strict=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: mv.init(["-sync=true"]), "must be True or False"),
        (lambda _: mv.ArrayTableHandler(0), "size=0"),
        (lambda _: mv.MatrixTableHandler(2, 1.5), "num_col=1.5"),
        (lambda _: mv.ArrayTableHandler(2, [1]), r"init_value has shape \(1,\)"),
        (lambda table: table.add(GRID.T), r"shape \(2, 3\), but must have shape \(3, 2\)"),
        (lambda table: table.add(GRID, [0]), "flat with 2 numbers"),
        (lambda table: table.add([[1], [1, 2]]), "data is not an array of numbers"),
        (lambda table: table.add(None), "data has dtype object"),
        (lambda table: table.add(GRID * 1j), "data has dtype complex64"),
        (lambda table: table.add(GRID, [0, 1, 3]), "its rows are 0 to 2"),
        (lambda table: table.get([0.5]), "not an integer"),
        (lambda table: table.get([[0], [1, 2]]), "row_ids is not a list of integers"),
        (lambda _: sharedvar.MVSharedVariable(GRID), "not a ndarray"),
        (lambda _: sharedvar.mv_shared("text"), "cannot be shared"),
        (lambda _: MVModelParamManager([]), "lacks get_all_param_values"),
        (lambda _: KerasParamManager([]), "Pass a Keras model"),
        (lambda _: KerasParamManager(SimpleNamespace(get_weights=list)), "Build it first"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    table = mv.MatrixTableHandler(3, 2, GRID)
    with pytest.raises(psvar.UsageError, match=message):
        call(table)
    assert_array_equal(table.get(), GRID)
    assert sharedvar.mv_shared.shared_vars == []


def test_init_comes_first(monkeypatch):
    monkeypatch.setattr(_job, "current", None)
    for call in (mv.barrier, mv.worker_id, lambda: mv.ArrayTableHandler(1)):
        with pytest.raises(psvar.UsageError, match=r"Call mv.init\(\) first"):
            call()


def test_the_holder_copies_unless_it_borrows():
    holder = sharedvar.mv_shared(value=GRID, name="W", borrow=True)
    holder.get_value()[0] = 9
    holder.get_value(borrow=True)[1] = 8
    [wrapper] = sharedvar.mv_shared.shared_vars
    wrapper.mv_sync()
    assert (wrapper.name, wrapper.get_value().tolist()) == ("W", [[0, 1], [8, 8], [4, 5]])
    holder.set_value(np.ones((3, 2)))
    assert holder.get_value().dtype == np.float32
    holder.set_value([1])
    with pytest.raises(psvar.UsageError, match=r"needs shape \(3, 2\)"):
        wrapper.mv_sync()


def test_a_script_that_has_theano_gets_its_variables(monkeypatch):
    variable = sharedvar.mv_shared(1.0)
    monkeypatch.setitem(sys.modules, "theano", SimpleNamespace(shared=lambda _: variable))
    assert sharedvar.mv_shared(2.0) is variable


def test_all_variables_sync_in_one_step_and_end_with_their_job():
    sharedvar.mv_shared(1.0)
    sharedvar.mv_shared(2.0)
    sharedvar.sync_all_mv_shared_vars()
    assert psvar.stats()["steps"] == 1
    mv.init()
    sharedvar.sync_all_mv_shared_vars()
    assert psvar.stats()["steps"] == 0


@pytest.mark.usefixtures("lasagne")
def test_a_manager_syncs_a_model_whose_parameters_stay_the_same():
    network = [GRID.copy()]
    manager = LasagneParamManager(network)
    changed = network[0]
    changed += 1
    manager.sync_all_param()
    assert network[0] is not changed
    assert_array_equal(network[0], GRID + 1)
    network.append(GRID)
    with pytest.raises(psvar.UsageError, match="has 2 parameters, but had 1"):
        manager.sync_all_param()


@pytest.mark.usefixtures("lasagne")
def test_models_follow_the_syncs_and_loads_of_psvar(tmp_path, caplog):
    network, variable = [np.zeros(1), np.zeros(1)], sharedvar.mv_shared(0.0)
    manager = LasagneParamManager(network)

    def add(amount):
        network[1] = network[1] + amount
        variable.set_value(variable.get_value() + amount)

    add(1)
    exchange = psvar.sync(wait=False)
    add(2)
    exchange.wait()
    psvar.sync()
    psvar.save(tmp_path)
    add(10)
    psvar.load(tmp_path)
    manager.sync_all_param()
    sharedvar.sync_all_mv_shared_vars()
    assert (network[1], variable.get_value()) == (3, 3)
    add(10)
    mv.shutdown()
    assert not caplog.messages
