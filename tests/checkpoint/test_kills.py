"""Whenever a rank is killed in a save, the path holds the old checkpoint or the new one, whole.

KILLED_JOBS=200 kills that many MPI jobs at random moments, where a few are killed otherwise.
"""

import os
import re
import shlex
import signal
import sys

import numpy as np
from launching import PROGRAMS, ROOT, run, run_in_cluster, run_job, write_script

import psvar

PROGRAM = PROGRAMS / "killed_saves.py"
NEVER = 10**6


def assert_no_leftovers(folder, servers):
    assert (
        sorted(path.suffix for path in folder.iterdir()) == [".json"] + [".safetensors"] * servers
    )


def test_a_job_of_one_killed_at_every_stage_and_at_200_random_moments(tmp_path):
    stages, moments = range(1, 30), range(-200, 0)
    command = [sys.executable, PROGRAM, tmp_path / "saved", "forked", *stages, *moments, NEVER]
    outcome = run(command, limit=300).check()
    endings = [int(word) for word in outcome.stdout.split()]
    assert not outcome.stderr
    assert endings[:12] == [-signal.SIGKILL] * 12
    assert endings[len(stages) - 1] == 0, "the stages must reach past the end of a save"
    assert endings[len(stages) :] == [-signal.SIGKILL] * 200 + [0]
    assert_no_leftovers(tmp_path / "saved", 1)


def test_any_rank_of_a_job_killed_in_a_save(tmp_path):
    folder, moments = tmp_path / "saved", range(-int(os.environ.get("KILLED_JOBS", 3)), 0)
    for victim, fate in [(2, 1), (1, 3), (0, 6), *((fate % 3, fate) for fate in moments)]:
        outcome = run_job(3, PROGRAM, folder, victim, fate)
        assert outcome.status != 0
        assert "Traceback" not in outcome.stderr
        saved = psvar.read_checkpoint(folder)
        assert {saved.extra} == {*np.concatenate([array.ravel() for array in saved.values()])}
    run_job(2, PROGRAM, folder, 0, NEVER).check()
    assert_no_leftovers(folder, 2)


OWN_DISKS = """
import os, subprocess, sys, numpy as np, psvar
from pathlib import Path

def mount(options):
    if psvar.worker_id() == 0:
        subprocess.check_call(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "/dev/shm/disk"])
    psvar.barrier()

def main():
    start = np.arange(3_000_000.0)
    dense = psvar.shared(start.copy(), "dense", optimizer=psvar.optim.SGD(1, momentum=0.5))
    rows = psvar.table("rows", (None, 8), init=psvar.normal(1))
    first = rows.pull(range(5000))
    Path("/dev/shm/disk").mkdir(exist_ok=True)
    mount("size=70m")
    psvar.save(path := "/dev/shm/disk/saved", "old")
    files = sorted(Path(path).glob("*"))
    assert len(files) == (7 if psvar.worker_id() < 2 else 0), files

    for options, cause in [("remount,size=70m", "No space left"), ("remount,ro", "Read-only")]:
        mount(options)
        dense += 1
        rows.push([3], np.ones((1, 8)))
        psvar.sync()
        try:
            psvar.save(path, "new")
        except psvar.CheckpointError as error:
            assert cause in str(error) and path in str(error), error
        else:
            raise AssertionError("the save did not fail")
        assert sorted(Path(path).glob("*")) == files
        try:
            psvar.save("/dev/shm/disk/new/folder")
        except psvar.CheckpointError:
            assert not Path("/dev/shm/disk/new").exists()
        else:
            raise AssertionError("the save did not fail")
        assert psvar.load(path) == "old"
        assert (dense.value == start).all() and (rows.pull() == first).all()
    os.write(1, b"whole\\n")

psvar.run(main)
"""


def psvar_run(*words):
    words = shlex.join(map(str, words))
    return f"{sys.executable} -m psvar run --hostfile $HOSTFILE {words}"


def test_hosts_that_share_no_folder_and_a_disk_that_is_full_or_read_only(tmp_path):
    command = psvar_run("--npernode", 2, write_script(tmp_path, OWN_DISKS))
    outcome = run_in_cluster(command).check()
    assert outcome.stdout.count("whole") == 6


LOSES_A_HOST = """
import itertools, os, runpy, signal, socket, sys, psvar

def sync(*args, steps=itertools.count(), shipped=psvar.sync, **options):
    if socket.gethostname() == "node3" and next(steps) == 130:
        os.remove(os.path.join(os.environ["CLUSTER_DIR"], "node3"))  # ssh no longer reaches it
        os.kill(os.getpid(), signal.SIGKILL)
    shipped(*args, **options)

psvar.sync = sync
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_digits_loses_a_host_in_training_and_finishes_on_the_other_two(tmp_path, quick_digits):
    digits = [
        ROOT / "examples" / "digits" / "digits.py",
        "--epochs",
        10,
        "--checkpoints",
        "/dev/shm/run",
    ]
    flags = ["--npernode", 1, "--max-restarts", 1, "--min-hosts", 2]
    command = psvar_run(*flags, write_script(tmp_path, LOSES_A_HOST), *digits)
    outcome = run_in_cluster(command, env=quick_digits)
    assert "the loop resumes after 100 iterations" in outcome.check().stderr
    assert "node3" in outcome.stderr
    assert float(re.search(r"accuracy ([\d.]+)% with 2 workers", outcome.stdout)[1]) >= 95


def test_a_save_that_hangs_on_its_disk_is_reported_and_ends_the_job(tmp_path):
    script = """
        import os, sys, time, numpy as np, psvar
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()  # so that the short limit does not fall on a late start
        psvar.init(warn_after=0.5, timeout=2)
        psvar.shared(np.zeros(10**5), "W")
        if psvar.worker_id() == 1:
            os.fsync = lambda _: time.sleep(1000)
        psvar.save(sys.argv[1])
    """
    outcome = run_job(2, write_script(tmp_path, script), tmp_path / "saved")
    assert outcome.status != 0
    assert "StallError" in outcome.stderr
    assert re.search(r"worker 1 on \S+: waiting for the disk, to save .*/saved", outcome.stderr)
