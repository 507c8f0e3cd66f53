"""A variable with more bytes than a C int counts, which is the limit of one MPI message."""

import re
from pathlib import Path

import pytest
from launching import PROGRAMS, run_job

GiB = 2**30
SIZE = 2 * GiB + 4096


def available_bytes():
    return 1024 * int(re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[1])


@pytest.mark.skipif(available_bytes() < 12 * GiB, reason="needs 12 GiB of free memory")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_variable_over_2_gib(shared_memory):
    # By messages, a lone dedicated server gets the whole variable from one worker.
    env = {} if shared_memory else {"PSVAR_SHARED_MEMORY": 0, "PSVAR_SERVERS": 1}
    outcome = run_job(2, PROGRAMS / "large_variable.py", SIZE, env=env, limit=300).check()
    report = f"exact in {SIZE} bytes, shared memory {shared_memory}"
    assert outcome.stdout.count(report) == (2 if shared_memory else 1)
