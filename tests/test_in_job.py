"""Runs the behaviour suite of tests/in_job under the MPI launcher."""

import re
import shutil
import tempfile

import pytest
from launching import ROOT, run_job
from packages import need

SUITE = ROOT / "tests" / "in_job"
RANKS = 4

pytestmark = pytest.mark.long


def run_suite(folder, *options, env=(), **launch):
    pytest_command = ["-m", "pytest", "--with-mpi", "-q", "--tb=short", "-p", "no:cacheprovider"]
    plain = "--color=no"  # Open MPI gives the ranks a terminal.
    # Or the ranks, which end together, would race to remove the same old temporary folders.
    keep = "-o", f"tmp_path_retention_count={RANKS + 1}"
    with tempfile.TemporaryDirectory() as root:
        env = {"PYTEST_DEBUG_TEMPROOT": root, **dict(env)}
        return run_job(RANKS, *pytest_command, plain, *keep, *options, folder, env=env, **launch)


def check_suite(config, selection, fast=1):
    options = ["--maxfail=5", "-k", selection, *["--thorough"] * config.getoption("--thorough")]
    outcome = run_suite(SUITE, *options, env={"PSVAR_FAST": fast}, limit=3600).check()
    summary = outcome.stdout.splitlines()[-1]
    assert re.match(r"\d+ passed(, \d+ deselected)? in ", summary), (
        f"none may be skipped, and one that needs torch has that word in its id\n{outcome.stdout}"
    )


@pytest.mark.parametrize(
    "fast", [pytest.param(1, id="compiled"), pytest.param(0, id="numpy", marks=pytest.mark.one_mpi)]
)
def test_the_behaviour_suite_passes_on_every_rank(fast, pytestconfig):
    is_repeat = "not one_mpi" in pytestconfig.option.markexpr
    through_the_library = "(messages or two_hosts) and not torch"
    check_suite(pytestconfig, through_the_library if is_repeat else "not torch", fast)


@pytest.mark.one_mpi
def test_its_part_that_needs_torch_passes(pytestconfig):
    need("torch")
    check_suite(pytestconfig, "torch")


ONE_RANK_FAILS = """
import pytest
from mpi4py import MPI
import psvar

def test_outside_a_job():
    assert MPI.COMM_WORLD.rank != 3, "planted outside a job"

@pytest.mark.only(mode="sync", servers=1, path="messages")
def test_while_the_others_wait(job):
    assert psvar.worker_id() != 2, "planted inside a job"
    psvar.barrier()

@pytest.mark.only(mode="sync", servers=1, path="messages")
def test_afterwards(job):
    assert psvar.allreduce(1) == 3
"""


@pytest.mark.one_mpi
def test_a_failure_on_any_rank_fails_the_suite(tmp_path):
    shutil.copytree(SUITE, tmp_path / "suite", ignore=shutil.ignore_patterns("test_*"))
    (tmp_path / "suite" / "test_planted.py").write_text(ONE_RANK_FAILS)

    outcome = run_suite(tmp_path / "suite", cwd=tmp_path)

    assert outcome.status == pytest.ExitCode.TESTS_FAILED, outcome.output
    assert "2 failed, 1 passed" in outcome.stdout
    assert re.search(r"(?s)On rank 3:.*planted outside a job", outcome.stdout)
    assert re.search(r"(?s)On rank 2:.*planted inside a job", outcome.stdout)
