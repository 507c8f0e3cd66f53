"""psvar.share with the real JAX and optax. Imports are slow, so few jobs hold many checks."""

import re
import shlex
import sys

from launching import PROGRAMS, run, run_in_cluster

ON_CPU = {"JAX_PLATFORMS": "cpu"}


def test_jax_and_optax_on_two_hosts():
    devices = "XLA_FLAGS=--xla_force_host_platform_device_count=2"
    program = shlex.join(["env", devices, sys.executable, str(PROGRAMS / "jax_checks.py")])
    command = f"mpirun -hostfile $HOSTFILE -n 2 {program}"
    outcome = run_in_cluster(command, hosts=2, env=ON_CPU).check()
    assert sorted(re.findall(r"checked on (node\d)", outcome.stdout)) == ["node1", "node2"]
    assert "psvar:" not in outcome.stderr


def test_the_example_learns():
    outcome = run([sys.executable, "examples/jax_digits.py"], env=ON_CPU).check()
    assert float(re.search(r"held-out accuracy ([\d.]+)%", outcome.stdout)[1]) >= 95
