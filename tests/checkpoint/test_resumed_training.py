"""A resumable loop on two hosts that is killed or stopped ends with the bits of an unbroken one."""

import importlib.util
import random
import re
import shlex
import sys

import pytest
from launching import PROGRAMS, run_in_cluster, run_job, write_script
from packages import need

import psvar

pytestmark = pytest.mark.long
LAUNCH = f"{shlex.quote(sys.executable)} -m psvar run --hostfile $HOSTFILE --npernode 1"


def test_pytorch_local_sgd_an_embedding_jax_and_numpy(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.importorskip("torch")

    def train(folder, *fate):
        words = shlex.join(map(str, [PROGRAMS / "resumed_training.py", tmp_path / folder, *fate]))
        env = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        return run_in_cluster(f"{LAUNCH} {words}", hosts=2, limit=300, env=env)

    def digests(outcome):
        assert outcome.check().stderr.count("psvar:") == 1  # where it starts
        return sorted(re.findall(r".* on \d: \w+", outcome.stdout))

    unbroken, steps = digests(train("unbroken")), [0]
    for name in ("SIGKILL", "SIGUSR1", "SIGKILL"):
        outcome = train("broken", name, random.randint(7, 10))
        assert outcome.status == 75 if name == "SIGUSR1" else outcome.status not in (0, 75)
        steps.append(psvar.read_checkpoint(tmp_path / "broken").step)
    assert steps == sorted(set(steps))
    last = train("broken")
    assert f"{56 - steps[-1]} passes" in last.stdout
    assert len(unbroken) == 10
    assert digests(last) == unbroken, f"after resuming at {steps}"


OWN_DISKS = """
import sys, numpy as np, psvar

with psvar.init():
    me, model, own = psvar.worker_id(), np.zeros(300_000), np.zeros(300_000)
    entries = {"state": {"model": model}, "local": {"own": own}}
    for step in psvar.resumable(range(4), "/dev/shm/run", every=2, **entries):
        if step == int(sys.argv[1]):
            sys.exit()
        model += np.arange(len(model))
        own += me
    assert (model == 4 * np.arange(len(model))).all() and (own == 4 * me).all()
    print("done")
"""


def test_a_host_that_cannot_see_the_folder_gets_its_state_through_worker_0(tmp_path):
    job = f"{LAUNCH} {write_script(tmp_path, OWN_DISKS)}"
    outcome = run_in_cluster(f"{job} 3 && {job} 0", hosts=2).check()
    assert outcome.stdout.count("done") == 2


@pytest.mark.one_mpi
def test_accelerates_loader_and_a_sharded_optimizer_resume(tmp_path):
    need("torch", "accelerate")
    run_job(2, PROGRAMS / "resumed_wrappers.py", tmp_path, limit=120).check()
