"""A loop's series of checkpoints: which are kept, and which one is used."""

import os
import re
import shutil
import signal
import sys
import time

import numpy as np
import pytest
from launching import ROOT, mpiexec, run, write_script
from numpy.testing import assert_array_equal

import psvar
from psvar._checkpoint import source

FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v1"


@pytest.fixture(autouse=True)
def _restore_signal():
    yield
    psvar.shutdown()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def count_to(total, folder, on_step=lambda step: None, size=3, **options):
    with psvar.init():
        counter = psvar.shared(np.zeros(size), "counter")
        start = total
        for step in psvar.resumable(range(total), folder, **options):
            start = min(start, step)
            on_step(step)
            counter += 1
            psvar.sync()
        assert_array_equal(counter.value, total)
        return start


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def damage(folder, step):
    next((folder / f"step-{step:09}").glob("*.safetensors")).write_bytes(b"")


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_it_saves_every_few_steps_keeps_the_last_and_goes_on(tmp_path, mode, monkeypatch):
    monkeypatch.setenv("PSVAR_MODE", mode)
    assert count_to(11, tmp_path, every=3) == 0
    assert steps_in(tmp_path) == [9, 11]
    assert count_to(20, tmp_path, every=4, keep=3) == 11
    assert steps_in(tmp_path) == [12, 16, 20]
    assert psvar.read_checkpoint(tmp_path).step == 20


def test_it_saves_by_the_clock(tmp_path, monkeypatch):
    real, hours = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + 3600 * len(hours))
    count_to(8, tmp_path, hours.append, seconds=2.5 * 3600, keep=9)
    assert steps_in(tmp_path) == [3, 6, 8]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, caplog):
    count_to(6, tmp_path, every=2, keep=3)
    damage(tmp_path, 6)
    assert count_to(7, tmp_path, every=7) == 4
    assert "step-000000006/psvar-" in caplog.text
    assert f"Using {tmp_path}/step-000000004 instead" in caplog.text
    assert steps_in(tmp_path) == [4, 7], "a damaged one is not among those kept"


def test_a_manifest_past_the_limit_counts_as_damage(tmp_path, caplog):
    count_to(6, tmp_path, every=2, keep=3)
    os.truncate(tmp_path / "step-000000006" / "manifest.json", 1 << 40)
    assert count_to(7, tmp_path, every=7) == 4
    assert "step-000000006/manifest.json is too large" in caplog.text
    assert steps_in(tmp_path) == [4, 7]


def test_it_never_starts_afresh_over_checkpoints_that_it_cannot_use(tmp_path):
    count_to(4, tmp_path, every=2)
    with pytest.raises(psvar.CheckpointError, match=r"step-000000004 does not fit.*'counter'"):
        count_to(4, tmp_path, size=5)
    with pytest.raises(psvar.CheckpointError, match="one checkpoint of a series"):
        count_to(4, tmp_path / "step-000000002")
    damage(tmp_path, 2)
    damage(tmp_path, 4)
    with pytest.raises(psvar.CheckpointError, match="No other checkpoint"):
        count_to(4, tmp_path)


def test_unfinished_saves_are_cleared_and_the_users_files_stay(tmp_path, caplog):
    count_to(2, tmp_path, every=2)
    (notes := tmp_path / "step-000000002" / "notes.txt").write_text("mine")
    (tmp_path / "step-000000099").mkdir()
    (tmp_path / "step-000000099" / f"psvar-{'0' * 32}.pending").touch()
    assert count_to(4, tmp_path, every=2, keep=1) == 2
    assert not caplog.text
    assert list(notes.parent.iterdir()) == [notes]
    assert steps_in(tmp_path) == [2, 4]


def test_a_periodic_save_that_fails_warns_and_training_goes_on(tmp_path, caplog):
    (tmp_path / "step-000000002").write_text("in the way")
    count_to(4, tmp_path, every=2)
    assert "step 2 was NOT saved" in caplog.text
    assert psvar.read_checkpoint(tmp_path).step == 4


@pytest.mark.parametrize(
    ("total", "last", "cause"), [(3, 2, "the loop's last save"), (99, 5, "3 saves in a row")]
)
def test_saves_that_fail_raise_in_the_end_and_leave_nothing(
    tmp_path, monkeypatch, total, last, cause
):
    def fail(*_):
        raise OSError("the disk is gone")

    monkeypatch.setattr(os, "replace", fail)
    steps = []
    with pytest.raises(psvar.CheckpointError, match=f"{cause} .* the disk is gone"):
        count_to(total, tmp_path, steps.append, every=2)
    assert (steps[-1], list(tmp_path.iterdir())) == (last, [])


def test_with_no_period_it_saves_every_ten_minutes(tmp_path, monkeypatch):
    real, steps = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + 250 * len(steps))
    count_to(7, tmp_path, steps.append, keep=9)
    assert steps_in(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize("kind", ["variable", "table"])
def test_the_last_checkpoint_before_a_nan_is_kept_and_named(tmp_path, caplog, kind):
    def train(total, nan_at=None):
        with psvar.init():
            psvar.shared(np.array([np.nan, 1]), "with a gap from the start")
            weights, rows = psvar.shared(np.zeros(1, "f2"), "W"), psvar.table("E", (None,))
            for step in psvar.resumable(range(total), tmp_path, every=2):
                change = [np.nan if step == nan_at else 1]
                weights.push(change) if kind == "variable" else rows.push([7], change)
                psvar.sync()

    train(2)
    train(12, nan_at=5)
    assert steps_in(tmp_path) == [4, 10, 12]
    [warning] = caplog.messages
    assert re.search("step-000000006 has a NaN in '[WE]'.*step-000000004 has none", warning)
    with pytest.raises(psvar.CheckpointError, match=f"without is {tmp_path}/step-000000004"):
        train(14)
    for step in (10, 12):
        shutil.rmtree(tmp_path / f"step-{step:09}")
    train(8)
    assert steps_in(tmp_path) == [6, 8]


def test_a_second_job_is_refused_while_a_loop_runs_on_its_path(tmp_path):
    script = "import psvar, sys; psvar.init(); psvar.resumable([], sys.argv[1], strict=False)"
    second = [
        sys.executable,
        "-c",
        script,
        tmp_path,
    ]
    outcomes = []
    count_to(3, tmp_path, lambda step: step == 1 and outcomes.append(run(second)), every=1)
    assert f"another job is saving to {tmp_path}." in outcomes[0].stderr
    assert count_to(4, tmp_path) == 3


def test_one_line_says_where_a_loop_starts(tmp_path, capsys):
    count_to(2, tmp_path), count_to(3, tmp_path)
    first, second = capsys.readouterr().err.splitlines()
    assert re.fullmatch(rf"psvar: the loop starts afresh, as {tmp_path} on \S+ has no.*", first)
    assert re.search(rf"resumes after 2 iterations, from {tmp_path}/step-000000002 on \S", second)


def test_a_save_looks_at_no_more_files_for_all_that_are_kept(tmp_path, monkeypatch):
    looks, marks, stat = [], [], os.stat
    monkeypatch.setattr(os, "stat", lambda *args, **kw: looks.append(1) or stat(*args, **kw))
    count_to(20, tmp_path, lambda _: marks.append(len(looks)), every=1, keep=99)
    assert marks[19] - marks[18] == marks[4] - marks[3]


def test_the_clocks_in_a_checkpoint_of_version_1_are_no_positions():
    saved = source.read_manifest(FIXTURE)._replace(step=3, worker_steps=(9, 3))
    assert saved.position_of(0, 2) == 3


def test_a_series_of_version_1_goes_on(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "step-000000003")
    with psvar.init():
        assert list(psvar.resumable(range(5), tmp_path, strict=False)) == [3, 4]


def test_sigusr1_saves_at_the_end_of_that_step_and_exits(tmp_path):
    with pytest.raises(SystemExit) as ending:
        count_to(9, tmp_path, lambda step: step == 4 and signal.raise_signal(signal.SIGUSR1))
    assert ending.value.code == 75
    assert count_to(9, tmp_path) == 5


ENDLESS = """
import os, signal, sys, numpy as np, psvar
psvar.init()
counter = psvar.shared(np.zeros(100_000), "counter")
me = psvar.worker_id()
try:
    for step in psvar.resumable(range(10**9 if me else 2), sys.argv[1]):
        if (me, step) == (1, 5):
            os.kill(int(sys.argv[2]), signal.SIGUSR1)
        counter += 1
        psvar.sync()
    psvar.shutdown()
    os.write(1, b"complete\\n")
finally:
    os.write(1, b"tidied up\\n")
"""


@pytest.mark.parametrize("env", [{}, {"PSVAR_MODE": "async", "PSVAR_SERVERS": 1}], ids=str)
def test_sigusr1_to_the_launcher_saves_and_ends_every_worker_in_good_order(tmp_path, env):
    command = [*mpiexec(3), sys.executable, write_script(tmp_path, ENDLESS), tmp_path / "run"]
    outcome = run(["sh", "-c", 'exec "$@" $$', "sh", *command], env=env)
    assert outcome.status == 75, outcome.output
    saved = psvar.read_checkpoint(tmp_path / "run")
    assert outcome.stdout.count("tidied up") == len(saved.worker_steps)
    assert outcome.stderr.count("as asked. Exiting") == 1
    assert "Ending the job" not in outcome.stderr
    assert "complete" not in outcome.stdout, "not even on the worker that had finished"
    assert_array_equal(saved["counter"], sum(saved.worker_steps))
    assert saved.worker_steps[1] >= 5


def test_a_linked_checkpoint_is_never_pruned(tmp_path):
    count_to(2, tmp_path / "theirs", every=2)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-000000002").symlink_to(tmp_path / "theirs" / "step-000000002")
    assert count_to(9, tmp_path / "run", every=2, keep=1) == 2
    assert_array_equal(psvar.read_checkpoint(tmp_path / "theirs")["counter"], 2)


def test_a_save_to_the_folder_of_a_series_takes_its_place_by_step(tmp_path):
    with psvar.init():
        for step in psvar.resumable(range(5), tmp_path, every=2):
            assert not step or psvar.read_checkpoint(tmp_path).step == step
            psvar.step()
            if step % 2 == 0:
                psvar.save(tmp_path)


def test_the_call_that_loops_have_replaced_names_them():
    with pytest.raises(AttributeError, match=r"psvar.resumable\(range.*[^.]$"):
        psvar.resume("run")


def test_sigusr1_with_an_exchange_still_open_at_the_end(tmp_path):
    with pytest.raises(SystemExit) as ending, psvar.init():
        for _ in psvar.resumable(range(3), tmp_path):
            signal.raise_signal(signal.SIGUSR1)
            psvar.sync(wait=False)
    assert (ending.value.code, steps_in(tmp_path)) == (75, [1])
