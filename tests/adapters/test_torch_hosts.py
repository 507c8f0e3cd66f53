"""psvar.torch on several hosts."""

import re
import shlex
import sys

import pytest
from launching import PROGRAMS, run_in_cluster
from packages import need

PROGRAM = PROGRAMS / "torch_job.py"
CHECKS = re.findall(r"^@check.*\ndef (\w+)", PROGRAM.read_text(), re.M)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    need("torch", "lightning", "transformers", "accelerate")
    scratch = tmp_path_factory.mktemp("torch")
    (scratch / "hosts").write_text("node1\nnode1\nnode2\n")
    words = ["mpirun", "-hostfile", scratch / "hosts", "-n", 3, "env", "OMP_NUM_THREADS=1"]
    words += ["CUDA_VISIBLE_DEVICES=", sys.executable, PROGRAM, scratch]
    command = shlex.join(map(str, words))
    return run_in_cluster(command, hosts=2, limit=300)


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_hosts(outcome, name):
    assert f"passed: {name}\n" in outcome.stdout, outcome.output


def test_the_job_ends_without_a_warning(outcome):
    assert "psvar:" not in outcome.check().complaints
    assert outcome.survivors == []
