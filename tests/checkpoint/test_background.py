"""Periodic saves that are written while the training goes on."""

import os
import shlex
import shutil

import numpy as np
import pytest
from command import PSVAR
from launching import PROGRAMS, run_in_cluster, run_job

import psvar

PROGRAM = PROGRAMS / "background_saves.py"


def contents(path):
    saved = psvar.read_checkpoint(path)
    return {name: array.tobytes() for name, array in saved.items()}


@pytest.mark.parametrize(
    ("ranks", "env"),
    [(1, {}), (2, {}), (3, {"PSVAR_SERVERS": 1, "PSVAR_PRETEND_HOSTS": "1,2"})],
    ids=["alone", "shared memory", "dedicated server"],
)
def test_a_save_holds_its_own_pass_although_the_training_has_gone_on(ranks, env, tmp_path):
    run_job(ranks, PROGRAM, "exact", tmp_path, "unbroken", env=env, limit=60).check()
    unbroken = contents(tmp_path)
    assert psvar.read_checkpoint(tmp_path / "step-000000005").state["seen"][0] == sum(range(5))
    shutil.rmtree(tmp_path / "step-000000008")
    run_job(ranks, PROGRAM, "exact", tmp_path, env=env, limit=60).check()
    assert contents(tmp_path) == unbroken


def test_a_host_that_cannot_see_the_folder_streams_its_copy(tmp_path):
    job = shlex.join([str(PROGRAM), "failing", "/dev/shm/saved"])
    check = f"{PSVAR} export /dev/shm/saved/step-000000004 {tmp_path}/out.npz"
    outcome = run_in_cluster(f"{PSVAR} run --hostfile $HOSTFILE {job} && {check}", hosts=2)
    assert "step 2 was NOT saved" in outcome.check().stderr
    assert (np.load(tmp_path / "out.npz")["W"] == 4).all()


@pytest.mark.parametrize("reason", ["not asked for", "no memory"])
def test_otherwise_a_save_is_on_the_disk_before_the_next_pass(reason, tmp_path):
    run_job(2, PROGRAM, "promise", tmp_path, reason, env={"PSVAR_SHARED_MEMORY": 0}).check()
    assert (psvar.read_checkpoint(tmp_path)["W"] == 3).all()


def test_a_save_under_way_is_on_the_disk_at_the_exit(tmp_path):
    run_job(2, PROGRAM, "last", tmp_path).check()
    assert psvar.read_checkpoint(tmp_path).worker_steps == (3, 3)


def test_a_write_that_fails_is_reported_and_the_next_succeeds(tmp_path):
    outcome = run_job(2, PROGRAM, "failing", tmp_path, limit=60).check()
    assert outcome.stderr.count("step 2 was NOT saved") == 1
    assert "No space left on device" in outcome.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-000000004", "step-000000005"]
    assert (psvar.read_checkpoint(tmp_path / "step-000000004")["W"] == 4).all()


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    """KILLED_JOBS=40 kills that many jobs, each at a later moment."""
    count = int(os.environ.get("KILLED_JOBS", 0))
    for victim, fate in [(n % 2, n // 2) for n in range(count)] or [(1, 1), (0, 3), (0, 6), (0, 9)]:
        outcome = run_job(2, PROGRAM, "killed", tmp_path, victim, fate)
        assert outcome.status != 0
        assert "Traceback" not in outcome.stderr
        saved = psvar.read_checkpoint(tmp_path)
        assert saved.state["passes"] == saved.step
        assert (saved["W"] == saved.step).all()
