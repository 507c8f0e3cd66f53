"""Starts real jobs for the tests, each under a time limit, and leaves no process behind."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
TESTCLUSTER = ROOT / "tests" / "testcluster"
_MARK = "TEST_JOB_MARK"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    ended_at: float  # time.time()
    survivors: list  # ids of the job's processes that outlived it

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def complaints(self):
        """All of stderr but the line that says where a loop begins."""
        return re.sub("psvar: the loop (starts|resumes).*\n", "", self.stderr)

    def check(self):
        assert self.status == 0, f"status {self.status}\n{self.output}"
        return self


def environment(extra=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PSVAR_")}
    env.pop("PYTEST_ADDOPTS", None)  # meant for this pytest, not for one that a job runs
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", "")])
    env.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", OMP_NUM_THREADS="1")
    env.update({name: str(value) for name, value in (extra or {}).items()})
    return env


@functools.cache
def is_open_mpi():
    version = subprocess.run(
        ["mpiexec", "--version"], env=environment(), capture_output=True, text=True, timeout=60
    )
    return "HYDRA" not in version.stdout


def mpiexec(ranks):
    """The start of a command line for `ranks` processes on this host."""
    crowding = ["--oversubscribe", "--bind-to", "none"] if is_open_mpi() else []
    return ["mpiexec", *crowding, "-n", str(ranks)]


def _marked_processes(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def _wait_until_gone(mark, seconds):
    deadline = time.monotonic() + seconds
    while (alive := _marked_processes(mark)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def run(command, *, env=None, limit=120, cwd=ROOT):
    """Runs a command to its end. Fails the test if that takes more than `limit` seconds."""
    mark = uuid.uuid4().hex
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        process = subprocess.Popen(
            [str(word) for word in command],
            env=environment({**(env or {}), _MARK: mark}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(limit)
            status, ended_at = process.returncode, time.time()
            survivors = [] if status is None else _wait_until_gone(mark, 3)
        finally:
            for pid in _marked_processes(mark):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.kill()
            process.wait()
        out.seek(0)
        err.seek(0)
        stdout, stderr = (stream.read().decode(errors="replace") for stream in (out, err))
    if status is None:
        pytest.fail(f"still running after {limit} s: {command}\n{stdout}{stderr}")
    return Outcome(status, stdout, stderr, ended_at, survivors)


def run_job(ranks, *python_args, **options):
    """Runs `python *python_args` as a job of `ranks` processes on this host."""
    return run([*mpiexec(ranks), sys.executable, *python_args], **options)


def write_script(folder, source):
    path = Path(folder) / "train.py"
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


@functools.cache
def _cluster_problem():
    probe = run([TESTCLUSTER, "-n", "1", "--", "true"], limit=30)
    return probe.output.strip() or "testcluster failed" if probe.status else None


def run_in_cluster(shell_command, *, hosts=3, shm="2g", rate=None, **options):
    """Runs a shell command on node1 of a throwaway cluster, where $HOSTFILE lists the hosts."""
    if problem := _cluster_problem():
        reason = f"this machine cannot make test hosts from namespaces: {problem}"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    flags = ["-n", hosts, "-s", shm, *(["-r", rate] if rate else [])]
    return run([TESTCLUSTER, *flags, "--", "sh", "-c", shell_command], **options)
