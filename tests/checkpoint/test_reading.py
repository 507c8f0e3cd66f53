"""`read_checkpoint`: rows by key, and reading beside a job that saves."""

import os
import pickle
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from launching import ROOT
from numpy.testing import assert_array_equal

import psvar
from psvar._checkpoint import source, table_rows

FIXTURES = ROOT / "tests" / "fixtures"
SOME_KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, 150_000)


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell):
    with psvar.init():
        yield


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 2), "float32", {"init": psvar.normal(1)}),
        ((4,), "bfloat16", {"init": psvar.uniform(-1, 1, seed=2**64 - 1)}),
        ((), "complex64", {"init": 1 + 2j}),
        ((), "float64", {"init": -np.inf}),
        ((2,), "int64", {"init": 2**62 + 1, "max_rows": 1000}),
        ((2,), "float32", {"init": psvar.normal(1), "min_count": 2}),
    ],
)
def test_pull_gives_what_the_job_does_for_any_key(tmp_path, shape, dtype, options):
    table = psvar.table("E", (None, *shape), dtype, **options)
    pushed = SOME_KEYS[:100_000]
    table.push(pushed, np.resize(np.arange(97), (len(pushed), *shape)))
    psvar.save(tmp_path)
    saved = psvar.read_checkpoint(tmp_path)
    extremes = [2**64 - 1, -1, -(2**63), 0]
    for rows in (SOME_KEYS, SOME_KEYS[[[5, 5], [120_000, 3]]], extremes, int(pushed[7]), []):
        assert_array_equal(saved.pull("E", rows), table.pull(rows, create=False), strict=True)


@pytest.mark.parametrize("name", ["fixed", "open"])
def test_pull_finds_the_rows_of_all_servers_in_an_old_checkpoint(name):
    saved = psvar.read_checkpoint(FIXTURES / "checkpoint-v1")
    keys = saved.row_keys(name)
    assert_array_equal(saved.pull(name, keys[::-1]), saved[name][::-1], strict=True)


@pytest.mark.parametrize(
    ("name", "rows", "error", "cause"),
    [
        ("open", [0, 99], psvar.CheckpointError, "no key 99.*save it again"),
        ("fixed", [0, 7], psvar.UsageError, r"rows\[1\] = 7 is outside.*0 to 6"),
        ("fixed", [0.5], psvar.UsageError, "not an integer"),
        ("b", [0], psvar.UsageError, "no table"),
        ("opne", [0], KeyError, "It has .*'open'"),
    ],
)
def test_pull_refuses_what_it_cannot_know(name, rows, error, cause):
    with pytest.raises(error, match=cause):
        psvar.read_checkpoint(FIXTURES / "checkpoint-v1").pull(name, rows)


def test_pull_gives_no_row_of_an_altered_table(tmp_path):
    psvar.table("E", (9, 2), init=1)
    psvar.save(tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    saved = psvar.read_checkpoint(tmp_path)
    for _ in range(2):
        with pytest.raises(psvar.CheckpointError, match="'E' fails its checksum"):
            saved.pull("E", 8)


def test_keys_that_differ_only_in_their_low_bits_are_sorted():
    keys = np.concatenate([SOME_KEYS[:500] + n for n in range(9)] + [[2**63 - 1, -(2**63)]])
    for some in (np.random.default_rng(0).permutation(keys), keys[:1], keys[:0]):
        assert_array_equal(table_rows._argsort(some), some.argsort())


def saves(folder):
    """Each `next` saves one more step, with that number everywhere, and removes the last."""
    variable, table = psvar.shared(np.zeros(3), "W"), psvar.table("E", (None,))
    for _ in psvar.resumable(range(99), folder, every=1, keep=1):
        yield
        variable += 1
        table.push([7], [1])
        psvar.sync()


def test_a_checkpoint_stays_readable_when_the_job_removes_it(tmp_path):
    job = saves(tmp_path)
    next(job), next(job)
    saved = psvar.read_checkpoint(tmp_path)
    next(job)
    assert not (tmp_path / "step-000000001").exists()
    with ThreadPoolExecutor(4) as threads:
        assert {*threads.map(lambda _: float(saved.pull("E", 7)), range(50))} == {1}
    assert (saved.step, *saved["W"], *saved["E"]) == (1, 1, 1, 1, 1)


@pytest.mark.parametrize("moment", ["find", "read_manifest"])
def test_a_checkpoint_that_goes_while_it_is_opened_gives_way_to_the_next(
    tmp_path, monkeypatch, moment
):
    job, shipped, races = saves(tmp_path), getattr(source, moment), iter(range(9))
    next(job), next(job)

    def overtaken(path):
        result = shipped(path)
        if next(races, None) is not None:
            with monkeypatch.context() as patch:
                patch.setattr(source, moment, shipped)
                next(job)
        return result

    monkeypatch.setattr(source, moment, overtaken)
    saved = psvar.read_checkpoint(tmp_path)
    assert (saved.step, *saved["W"]) == (10, 10, 10, 10)


def test_many_checkpoints_leave_the_program_its_descriptors(tmp_path):
    path = shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "copy")
    before, limits = len(os.listdir("/dev/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * before + 40, limits[1]))
    try:
        many = [psvar.read_checkpoint(path) for _ in range(before + 40)]
        counts = {int(each["count"]) for each in many}
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    copy = pickle.loads(pickle.dumps(many[0]))  # as for a DataLoader's spawned workers
    del many
    assert len(os.listdir("/dev/fd")) <= before
    assert counts == {int(copy["count"])} == {13}
