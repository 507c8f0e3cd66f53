"""Jobs on separate hosts, started by the MPI library's own command."""

import json
import re
import shlex
import sys

import pytest
from launching import PROGRAMS, is_open_mpi, run_in_cluster, write_script

MiB = 2**20

pytestmark = pytest.mark.long


def mpirun(hostfile, flags, *script):
    words = ["mpirun", "-hostfile", f"hostfiles/{hostfile}", *flags, sys.executable, *script]
    return shlex.join(map(str, words))


def on_three_hosts(per_host, *script):
    return mpirun("three-hosts", ["-npernode" if is_open_mpi() else "-ppn", per_host], *script)


@pytest.mark.parametrize(
    "per_host", [2, 8, *(pytest.param(count, marks=pytest.mark.thorough) for count in (1, 3, 4))]
)
def test_the_defining_case(per_host):
    outcome = run_in_cluster(on_three_hosts(per_host, "examples/shared_counter.py")).check()
    assert f"exact on {3 * per_host} workers" in outcome.stdout


def test_the_defining_case_on_uneven_hosts():
    command = mpirun("uneven-hosts", ["-n", 4], "examples/shared_counter.py")
    assert "exact on 4 workers" in run_in_cluster(command, hosts=2).check().stdout


def test_the_defining_case_with_a_dedicated_server_on_each_host():
    command = on_three_hosts(2, "examples/shared_counter.py")
    if is_open_mpi():
        command = command.replace("mpirun", "mpirun -x PSVAR_SERVERS", 1)
    outcome = run_in_cluster(command, env={"PSVAR_SERVERS": "per-node"}).check()
    assert "exact on 3 workers" in outcome.stdout


@pytest.mark.one_mpi
def test_digits_on_three_hosts(quick_digits):
    command = on_three_hosts(2, "examples/digits/digits.py", "--epochs", 10)
    if is_open_mpi():
        command = command.replace("mpirun", "mpirun -x PYTHONPATH", 1)
    outcome = run_in_cluster(command, env=quick_digits).check()
    accuracy = re.search(r"accuracy ([\d.]+)% with 6 workers", outcome.stdout)
    assert float(accuracy[1]) >= 95


def test_a_variable_larger_than_dev_shm():
    command = mpirun("one-host", ["-n", 2], PROGRAMS / "large_variable.py", 128 * MiB)
    outcome = run_in_cluster(command, hosts=1, shm="64m").check()
    assert outcome.stdout.count(f"exact in {128 * MiB} bytes, shared memory True") == 2


@pytest.mark.one_mpi
def test_one_copy_per_host_crosses_the_network():
    outcome = run_in_cluster(on_three_hosts(3, PROGRAMS / "network_traffic.py")).check()
    copies = json.loads(outcome.stdout)
    assert sorted(copies) == ["node1", "node2", "node3"]
    # Its sum for the two thirds that lie elsewhere, and its own third to two other hosts.
    for by_the_kernel, by_stats in copies.values():
        assert by_the_kernel == pytest.approx(4 / 3, rel=0.1)
        assert by_stats == pytest.approx(4 / 3, rel=0.02)


def test_kill_9_leaves_nothing_in_dev_shm(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, signal
        import numpy as np
        from mpi4py import MPI
        import psvar

        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 0:
            print("the library's own:", *os.listdir("/dev/shm"), flush=True)
        MPI.COMM_WORLD.Barrier()

        psvar.init()
        W = psvar.shared(np.zeros(2**20), "W")
        W += 1
        psvar.sync(barrier=True)
        if psvar.worker_id() == 0:
            print("shared memory:", psvar.stats()["shared_memory"], flush=True)
        psvar.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    command = f"{mpirun('one-host', ['-n', 2], script)}; echo left: $(ls -A /dev/shm)"
    stdout = run_in_cluster(command, hosts=1).check().stdout
    own, left = (re.search(f"{label}:(.*)", stdout)[1].split() for label in ("own", "left"))
    assert "shared memory: True" in stdout
    assert set(left) <= set(own)
