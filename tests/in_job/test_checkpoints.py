"""save and load, in every mode and on every data path."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import add, assert_all, counters
from mpi4py import MPI
from numpy.testing import assert_array_equal
from setups import LARGE, SETUPS, SMALL

import psvar
from psvar import optim
from psvar._cli.main import main

KEYS = np.array([0, 7, -1, 2**62, -(2**63), *range(100, 160)])


@pytest.fixture
def folder():
    """The same on every rank."""
    path = MPI.COMM_WORLD.bcast(tempfile.mkdtemp() if MPI.COMM_WORLD.rank == 0 else None)
    yield Path(path)
    if MPI.COMM_WORLD.rank == 0:
        shutil.rmtree(path)


class Model:
    """One of everything that has state."""

    def __init__(self):
        adam = optim.Adam(optim.LinearDecay(0.1, 0, 20))
        self.variables = [
            psvar.shared(np.ones(LARGE, np.float32), "large", optimizer=adam, reduce="mean"),
            psvar.shared(np.ones(SMALL), "small", optimizer=optim.SGD(0.1, momentum=0.9)),
            psvar.shared(np.ones((7, 9), np.complex64).T, "complex"),
            psvar.shared(np.full(LARGE, -np.inf), "highest", reduce="max"),
            psvar.shared(np.zeros(LARGE, np.int64), "carried", reduce="mean"),
        ]
        self.tables = [
            psvar.table("fixed", (101, 3), init=psvar.normal(1), optimizer=adam),
            psvar.table("open", (None, 2), init=psvar.uniform(0, 1), optimizer=optim.Adagrad(1)),
        ]

    def train(self, steps, alone=False):
        """With `alone`, only worker 0 pushes, so that every mode and layout has one result."""
        for step in steps:
            rng = np.random.default_rng([step, psvar.worker_id()])
            if step == 2:
                psvar.set_learning_rate(0.03, self.variables[1])
            if not alone or psvar.worker_id() == 0:
                # Outside sync mode a mean divides by all workers.
                for variable in self.variables[1:4] if alone else self.variables:
                    variable.push(rng.integers(1, 9, variable.shape).astype(variable.dtype))
                for table, keys in zip(self.tables, (101, KEYS), strict=True):
                    rows = rng.choice(keys, 20)
                    table.push(rows, grad=rng.normal(size=(20, table.shape[1])))
            psvar.sync(*self.variables[4:], barrier=True)

    def read(self):
        arrays = {each.name: each.pull().copy() for each in self.variables + self.tables}
        psvar.barrier()
        return arrays


def assert_same(arrays, expected):
    assert list(arrays) == list(expected)
    for name, array in expected.items():
        assert_array_equal(arrays[name], array, name, strict=True)


@pytest.mark.only(mode="sync")
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(setup, folder):
    def unbroken():
        model = Model()
        model.train(range(4))
        psvar.save(folder, {"next": np.int64(4)})
        saved = model.read()
        assert_same(psvar.read_checkpoint(folder), saved)
        model.train(range(4, 8))
        return model.read()

    def resumed():
        model = Model()
        model.train(range(psvar.load(folder)["next"], 8))
        assert_same(model.read(), expected)

    expected = setup.run(unbroken)
    setup.run(resumed)


@pytest.mark.every_setup
def test_any_layout_and_mode_loads_what_another_saved(setup, folder, monkeypatch):
    def first():
        model = Model()
        model.train(range(4), alone=True)
        psvar.save(folder)
        clock = psvar.stats()["clock"]
        model.train(range(4, 6), alone=True)
        return clock, model.read()

    def second():
        model = Model()
        model.train(range(3))  # which the load must undo
        model.tables[1].pull([-5])
        model.variables[2] += 1
        assert psvar.load(folder) is None
        assert psvar.stats()["clock"] == clock
        model.train(range(4, 6), alone=True)
        assert_same(model.read(), expected)

    clock, expected = MPI.COMM_WORLD.bcast(setup.run(first))
    other = SETUPS[(SETUPS.index(setup) * 5 + 7) % len(SETUPS)]
    for name in setup.environment:
        monkeypatch.delenv(name)
    for name, value in (other.environment | {"_PSVAR_SIZES": "512,64,64"}).items():
        monkeypatch.setenv(name, value)
    other.run(second)


def test_a_refused_save_and_a_failed_load_keep_local_changes(job, folder):
    variables = counters()
    variables[0] += psvar.worker_id() == 1
    with pytest.raises(psvar.UsageError, match=f"never synced, to 'n{SMALL}'"):
        psvar.save(folder)
    with pytest.raises(psvar.CheckpointError, match="no such folder"):
        psvar.load(folder / "missing")
    psvar.sync(barrier=True)
    assert_all(variables[:1], 1)


def test_entries_that_differ_are_kept_for_each_worker_and_the_rest_once(job, folder, capsys):
    def entries(me):
        return {"model": {"w": np.full(9, me >= 0), "mean": np.full(2, me % 2), "n": max(me, 1)}}

    me = psvar.worker_id()
    psvar.save(folder, me, state=entries(me), local={"own": [me]})
    loaded, own = entries(-1), []
    assert psvar.load(folder, state=loaded, local={"own": own}) == 0
    np.testing.assert_equal([loaded, own], [entries(me), [me]])
    saved = psvar.read_checkpoint(folder)
    np.testing.assert_equal(saved.state, entries(0))
    theirs = [f"worker{n}:state:model/mean" for n in range(1, job.workers, 2)]
    assert sorted(saved) == ["state:model/mean", "state:model/w", *theirs]
    assert main(["export", str(folder), str(folder / f"{me}.npz"), "--state", "model"]) == 0
    assert ("different values of 'mean', and" in capsys.readouterr().err) == bool(theirs)
    psvar.barrier()


def test_a_damaged_file_fails_every_worker_before_any_value_changes(job, folder):
    variables = counters()
    psvar.save(folder)
    add(variables, 1)
    psvar.sync(barrier=True)
    last = max(folder.glob("*.safetensors"))
    if psvar.worker_id() == 0:
        last.write_bytes(last.read_bytes()[:-1] + b"\1")
    with pytest.raises(psvar.CheckpointError, match=f"{last} has been altered"):
        psvar.load(folder)
    psvar.sync(barrier=True)
    assert_all(variables, job.workers)


def test_a_periodic_save_is_a_cut_of_whole_passes(job, folder):
    """Each worker counts its passes in its own column, of arrays that lie on all servers."""
    me, workers = psvar.worker_id(), job.workers
    dense = psvar.shared(np.zeros((LARGE // 4, workers)), "dense")
    tables = [psvar.table(f"rows{size}", (size, workers)) for size in (9, None)]
    one = np.eye(workers)[me]
    for _ in psvar.resumable(range(steps := 4 + 6 * me), folder, every=3, keep=99):
        for table in tables:
            table.push(range(9), np.tile(one, (9, 1)))
        dense += one
        psvar.sync()
    if me == workers - 1:
        psvar.shutdown()
        saves = [psvar.read_checkpoint(path) for path in sorted(folder.glob("step-*"))]
        for saved in saves:
            arrays = [saved[name] for name in ("dense", "rows9", "rowsNone")]
            assert len(np.unique(np.concatenate(arrays), axis=0)) == 1
            assert tuple(saved["dense"][0]) == saved.worker_steps
        if job.mode == "sync":
            assert [saved.step for saved in saves] == [*range(3, steps, 3), steps]
        assert saves[-1]["dense"][0, me] == steps


@pytest.mark.only(mode="sync")
def test_nothing_is_saved_after_a_worker_has_shut_down_in_an_exception(job, folder):
    with pytest.raises((ZeroDivisionError, psvar.Error)):
        try:
            for step in psvar.resumable(range(9), folder, every=1):
                psvar.step()
                assert step / (psvar.worker_id() != 1 or step != 2) < 9
        finally:
            psvar.shutdown()
    assert psvar.read_checkpoint(folder).step == 2


@pytest.mark.only(path="two_hosts")
def test_a_periodic_save_holds_what_compression_has_held_back(job, folder):
    options = {"compress": psvar.TopK(0.02), "reduce": "mean"}
    variables = [
        psvar.shared(np.zeros(LARGE), "plain", **options),
        psvar.shared(np.zeros(LARGE, np.float16), "half", optimizer=optim.SGD(1), **options),
    ]
    for _ in psvar.resumable(range(6), folder):
        for variable in variables:
            variable.push(np.full(LARGE, 3.0))
        psvar.sync()
    psvar.barrier()
    saved = psvar.read_checkpoint(folder)
    for variable in variables:
        np.testing.assert_allclose(saved[variable.name], 3 * np.mean(saved.worker_steps), 0.01)
    psvar.load(folder)
    psvar.sync(barrier=True)
    for variable in variables:
        assert_array_equal(variable.value, saved[variable.name])


@pytest.mark.every_setup
def test_a_loops_patches_hold_every_workers_changes(job, folder):
    me, ones = psvar.worker_id(), np.ones((4, 160))
    tables = [psvar.table(f"rows{size}", (size, 160), init=2) for size in (9000, None)]
    tables[1].pull(range(4000))
    for passes in 2, 4:  # the second loop goes on from the first one's checkpoint
        for step in psvar.resumable(range(passes), folder, every=1):
            for table in tables:
                table.push(np.arange(4) + 100 * step + 10 * me, ones)
            tables[1].delete([3000 + 10 * step + me])
            psvar.barrier()
    keys = np.sort(tables[1].keys())
    rows, saved = [tables[0].pull(), tables[1].pull(keys)], psvar.read_checkpoint(folder)
    patches = [len(saved._reader.entry(table.name).pieces[0].patches) for table in tables]
    assert patches[0] >= 3 and patches[1] if job.mode == "sync" else patches[0]
    psvar.barrier()
    for table in tables:
        table.push(range(4), ones)
    psvar.load(folder)
    assert_array_equal(np.sort(tables[1].keys()), keys)
    for table, expected, names in zip(tables, rows, (range(9000), keys), strict=True):
        assert_array_equal(saved[table.name], expected)
        assert_array_equal(table.pull(names), expected)
