"""psvar as a backend of `torch.distributed`, against gloo, and in the place of torchrun."""

import re
import shlex
import sys

import pytest
from launching import PROGRAMS, run, run_in_cluster, write_script
from packages import need

JOB = PROGRAMS / "distributed_job.py"
SOURCES = (PROGRAMS / "distributed_cases.py").read_text() + JOB.read_text()
CASES = re.findall(r"^@(?:case|newer_case|check)\ndef (\w+)", SOURCES, re.M)
PSVAR_RUN = [sys.executable, "-m", "psvar", "run"]
NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    need("torch")
    scratch = tmp_path_factory.mktemp("distributed")
    (scratch / "hosts").write_text("node1:2\nnode2:2\n")
    words = [*PSVAR_RUN, "--hostfile", scratch / "hosts", JOB, scratch]
    env = NO_CARDS | {"GLOO_SOCKET_IFNAME": "eth0"}
    return run_in_cluster(shlex.join(map(str, words)), hosts=2, limit=600, env=env)


@pytest.mark.parametrize("name", CASES)
def test_on_two_hosts(outcome, name):
    if f"skipped: {name}\n" in outcome.stdout:
        pytest.skip("this version of torch cannot run it on gloo")
    assert f"passed: {name} " in outcome.stdout, outcome.output


def test_the_job_ends_well(outcome):
    assert outcome.check().survivors == []


@pytest.fixture(scope="module")
def unchanged():
    need("torch")
    words = [*PSVAR_RUN, "-n", 2, "--torch", PROGRAMS / "distributed_script.py", 3]
    return run(words, env=NO_CARDS | {"GLOO_SOCKET_IFNAME": "lo"}, limit=120)


@pytest.mark.parametrize(
    "line",
    [
        "gloo: called gloo, on psvar, sum 3",
        "a further group: called gloo, on psvar, sum 3",
        "None: called psvar, on psvar, sum 3",
        "nccl: called nccl, on psvar, sum 3",
        "cpu:gloo,cuda:nccl: called cpu:gloo,cuda:nccl, on psvar, sum 3",
        "a mesh: called psvar, on psvar, sum 3",
        "alone: on gloo",
        "same card: called nccl, on psvar, sum 3",
        "own card: Distributed package doesn't have NCCL built in",
    ],
)
def test_a_script_for_torchrun_gets_the_right_backend(unchanged, line):
    assert unchanged.stdout.splitlines().count(line) == 2, unchanged.output


def test_a_stall_in_torchs_own_backend_ends_the_job(unchanged):
    assert unchanged.status == 1 and unchanged.survivors == []
    report = r"no progress for 3 s.*worker 1 .*now at .*worker 0 .*waiting in torch.distributed"
    assert re.search(report, unchanged.stderr, re.S), unchanged.output


def test_a_group_of_one_needs_no_mpi(tmp_path):
    need("torch")
    source = """
        import sys, psvar.torch, torch, torch.distributed as dist
        psvar.torch.init_process_group()
        x, whole = torch.ones(2), torch.zeros(2)
        dist.all_reduce(x)
        dist.broadcast(x, 0, dist.new_group([0]))
        dist.reduce_scatter_tensor(whole, x * 3)
        dist.monitored_barrier()
        print(whole.tolist(), "mpi4py.MPI" in sys.modules)
    """
    outcome = run([sys.executable, write_script(tmp_path, source)], env=NO_CARDS).check()
    assert outcome.stdout == "[3.0, 3.0] False\n"


def test_a_script_for_torchrun_is_told_of_the_option(tmp_path):
    need("torch")
    script = write_script(tmp_path, "import torch; torch.distributed.init_process_group('gloo')")
    outcome = run([*PSVAR_RUN, "-n", 1, script], env=NO_CARDS)
    assert outcome.status == 1 and "with `psvar run --torch`" in outcome.stderr
