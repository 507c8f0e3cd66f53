"""psvar.share with the real JAX and optax. Imports are slow, so one job holds all checks."""

import re
import shlex
import sys

from launching import PROGRAMS, is_open_mpi, run_in_cluster


def test_jax_optax_and_the_example_on_two_hosts():
    settings = ["JAX_PLATFORMS=cpu", "XLA_FLAGS=--xla_force_host_platform_device_count=2"]
    program = shlex.join(["env", *settings, sys.executable, str(PROGRAMS / "jax_checks.py")])
    command = f"mpirun -hostfile $HOSTFILE {'-npernode' if is_open_mpi() else '-ppn'} 1 {program}"
    outcome = run_in_cluster(command, hosts=2, limit=240).check()
    assert sorted(re.findall(r"checked on (node\d)", outcome.stdout)) == ["node1", "node2"]
    assert "psvar:" not in outcome.complaints
    assert float(re.search(r"accuracy ([\d.]+)% with 2 workers", outcome.stdout)[1]) >= 95
