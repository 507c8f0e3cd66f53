"""SIGTERM saves a job that resumes, within a grace time, and ends any other at once."""

import re
import shlex
import signal
import sys

import pytest
from command import EXEC_PSVAR
from launching import PROGRAMS, run, run_in_cluster, write_script
from packages import need

import psvar

PROGRAM = PROGRAMS / "terminated.py"


def terminated(scene, folder, flags="-n 2"):
    words = shlex.join(map(str, [PROGRAM, scene, folder]))
    outcome = run(["sh", "-c", f"{EXEC_PSVAR} run {flags} {words}"], limit=60)
    assert not outcome.survivors
    return outcome


@pytest.mark.parametrize("flags", ["-n 3 --servers 1 --mode async", "-n 2 --max-restarts 1"])
def test_sigterm_to_the_command_saves_even_if_it_comes_twice(flags, tmp_path):
    outcome = terminated("resumable", tmp_path, flags)
    assert outcome.status == 75, outcome.output
    saved = psvar.read_checkpoint(tmp_path)
    assert max(saved.worker_steps) >= 3
    assert (saved["W"] == sum(saved.worker_steps)).all()
    assert outcome.stderr.count("The job has 25 s to save") == 1
    assert "restart" not in outcome.stderr


LOOP_WITH_CHILDREN = """
    import os, signal, sys, time, psvar

    def from_a_pool():
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context
        pool = ProcessPoolExecutor(1, get_context("spawn"))
        return range(10**6), lambda: pool.submit(time.sleep, 0.3).result()

    def from_torch():
        from torch.utils.data import DataLoader
        loader = DataLoader(range(2000), num_workers=1, multiprocessing_context="spawn")
        return loader, lambda: time.sleep(0.3)

    if __name__ == "__main__":
        psvar.init()
        items, work = globals()[sys.argv[2]]()
        for step, _ in enumerate(psvar.resumable(items, sys.argv[1])):
            if (step, psvar.worker_id()) == (2, 0):
                os.kill(int(os.environ["PSVAR_TEST_COMMAND"]), signal.SIGTERM)
            work()
            psvar.average(1.0)
"""


@pytest.mark.parametrize(
    ("source", "ssh_fails"),
    [
        ("from_a_pool", False),
        ("from_a_pool", True),
        pytest.param("from_torch", False, marks=pytest.mark.thorough),
    ],
)
def test_the_children_that_a_loop_needs_live_until_it_has_saved(source, ssh_fails, tmp_path):
    """Where a scheduler allows no ssh, the ranks on the command's own host are enough."""
    if source == "from_torch":
        need("torch")
    if ssh_fails:  # for all but the launcher
        refusal = 'case "$*" in *BatchMode*) exit 255; esac'
        (tmp_path / "ssh").write_text(f'#!/bin/sh\n{refusal}\nexec "$CLUSTER_DIR/bin/ssh" "$@"\n')
        (tmp_path / "ssh").chmod(0o755)
    words = f"{write_script(tmp_path, LOOP_WITH_CHILDREN)} {tmp_path}/saved {source}"
    (hosts := tmp_path / "hosts").write_text("node2\nnode1\n")  # rank 0 is on the other one
    flags = f"--hostfile {hosts} --mode {'async' if ssh_fails else 'sync'}"
    command = f"PATH={tmp_path}:$PATH; {EXEC_PSVAR} run {flags} {words}"
    outcome = run_in_cluster(command, hosts=2, env={"PBS_JOBID": 1} if ssh_fails else {})
    assert outcome.status == 75, outcome.output
    assert psvar.read_checkpoint(tmp_path / "saved").step >= 3


def test_a_scripts_own_handler_gets_the_grace_time_on_every_host(tmp_path):
    """Its children live on, and so do the servers, which have no handler."""
    script = """
        import os, signal, socket, subprocess, time, psvar

        psvar.init()
        came = []
        signal.signal(signal.SIGTERM, lambda *_: came.append(socket.gethostname()))
        child = subprocess.Popen("cat", stdin=subprocess.PIPE)
        psvar.barrier()
        if psvar.worker_id() == 0:
            os.kill(int(os.environ["PSVAR_TEST_COMMAND"]), signal.SIGTERM)
        while not came:
            time.sleep(0.01)
        time.sleep(2.5)  # longer than any Open MPI waits
        child.communicate()
        print("saved on", *came, child.returncode, psvar.allreduce(1))
    """
    (hosts := tmp_path / "hosts").write_text("10.77.0.2:2\n10.77.0.1\n")
    flags = f"--hostfile {hosts} --servers 1 --grace 60"
    outcome = run_in_cluster(f"{EXEC_PSVAR} run {flags} {write_script(tmp_path, script)}", hosts=2)
    lines = sorted(outcome.check().stdout.splitlines())
    assert lines == ["saved on node1 0 2", "saved on node2 0 2"]


def test_the_command_ends_a_job_that_overruns_its_grace_time(tmp_path):
    outcome = terminated("long pass", tmp_path, "-n 2 --grace 0.5 --max-restarts 1")
    assert outcome.status not in (0, 75)
    assert "the grace time after SIGTERM is over" in outcome.stderr
    assert "no restart after SIGTERM" in outcome.stderr
    assert not list(tmp_path.glob("step-*"))


@pytest.mark.parametrize(
    ("scene", "flags"), [("no saves", "-n 3 --observers 1"), ("after the job", "-n 2")]
)
def test_a_job_that_would_not_save_gets_no_grace_time(scene, flags, tmp_path):
    outcome = terminated(scene, tmp_path, f"{flags} --grace 600")
    assert outcome.status not in (0, 75)
    assert "to save" not in outcome.stderr


@pytest.mark.thorough
def test_an_observer_that_makes_no_call_holds_up_the_exit_but_not_the_save(tmp_path):
    outcome = terminated("resumable", tmp_path, "-n 3 --observers 1 --grace 5")
    assert "the grace time after SIGTERM is over" in outcome.stderr
    assert psvar.read_checkpoint(tmp_path).step >= 3


def test_sigterm_to_a_rank_saves(tmp_path):
    assert run([sys.executable, PROGRAM, "resumable", tmp_path]).status == 75
    assert psvar.read_checkpoint(tmp_path).step == 3


def test_a_rank_ends_by_itself_after_the_grace_time(tmp_path):
    outcome = run([sys.executable, PROGRAM, "long pass", tmp_path], env={"PSVAR_GRACE": 0.2})
    assert outcome.status == -signal.SIGTERM
    assert "no save has ended within 0.2 s of SIGTERM" in outcome.stderr


def test_a_programs_own_handler_is_left_alone(tmp_path):
    outcome = run([sys.executable, PROGRAM, "own handler", tmp_path])
    assert outcome.status == 3
    assert not list(tmp_path.glob("step-*"))


def test_a_forked_child_gets_no_grace_time(tmp_path):
    outcome = run([sys.executable, PROGRAM, "child", tmp_path], env={"PSVAR_GRACE": 0.2})
    assert (outcome.status, outcome.stderr.splitlines()[1:]) == (0, [])  # the first is the start


def test_a_bad_grace_time_is_refused(tmp_path):
    command = [sys.executable, "-m", "psvar", "run", "-n", "1", PROGRAM, "resumable", tmp_path]
    outcome = run(command, env={"PSVAR_GRACE": "soon"})
    assert outcome.status == 2
    assert re.match(r"psvar run: error: PSVAR_GRACE=soon is not valid", outcome.stderr)
