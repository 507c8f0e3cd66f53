"""Gradient averaging and psvar's process group on several hosts, also under real trainers."""

import re
import shlex
import sys

import pytest
from launching import PROGRAMS, run_in_cluster
from packages import need

PROGRAM = PROGRAMS / "data_parallel_job.py"
CHECKS = re.findall(r"^@check\ndef (\w+)", PROGRAM.read_text(), re.M)

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    need("torch", "lightning", "accelerate", "transformers")
    scratch = tmp_path_factory.mktemp("parallel")
    (scratch / "hosts").write_text("node1:2\nnode2:1\n")
    words = [
        sys.executable,
        "-m",
        "psvar",
        "run",
        "--hostfile",
        scratch / "hosts",
        PROGRAM,
        scratch,
    ]
    env = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "eth0"}
    return run_in_cluster(shlex.join(map(str, words)), hosts=2, limit=600, env=env)


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_hosts(outcome, name):
    assert f"passed: {name}\n" in outcome.stdout, outcome.output


def test_the_job_ends_well(outcome):
    assert outcome.check().survivors == []
