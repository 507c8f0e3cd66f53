import json

import numpy as np
import pytest
from command import PSVAR, add_bridge, psvar
from launching import is_open_mpi, run_in_cluster

from psvar._cli.probing import network

# The time limits below are sat out, but the healthy hosts must also answer within them.
pytestmark = pytest.mark.long


@pytest.mark.one_mpi
def test_this_machine_whatever_the_shell_has_set():
    outcome = psvar(
        "doctor", env={"PSVAR_SERVERS": 1, "PSVAR_SHARED_MEMORY": 0, "PSVAR_FAST": 0}
    ).check()
    row = next(line for line in outcome.stdout.splitlines() if line.startswith("localhost  yes"))
    assert np.__version__ in row
    assert row.split()[-3:] == ["multiple", "no", "no"]
    assert "Warning: localhost: ranks do not share memory" in outcome.stdout
    assert "No problem found" in outcome.stdout


def test_three_healthy_hosts():
    outcome = run_in_cluster(f"{PSVAR} doctor --hostfile hostfiles/three-hosts --json").check()
    report = json.loads(outcome.stdout)
    assert (report["ok"], report["problems"]) == (True, [])
    assert len(report["warnings"]) == is_open_mpi()
    for warning in report["warnings"]:  # ssh knows nothing of the tests' environment
        assert warning.startswith("node2 and node3: plain `mpirun python train.py` will fail")
        assert "mpirun -x PATH" in warning
    for number, host in enumerate(report["hosts"], start=1):
        assert host["interfaces"] == {"eth0": f"10.77.0.{number}/24"}
        assert (host["thread_level"], host["shared_memory"]) == ("multiple", True)
        assert host["compiled"] is True
    assert [link["hosts"] for link in report["links"]] == [["node1", "node2"], ["node2", "node3"]]
    assert all(link["latency_seconds"] * link["bytes_per_second"] > 0 for link in report["links"])


@pytest.mark.one_mpi
def test_hosts_that_are_absent_silent_or_different(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "numpy.py").write_text("__version__ = '1.0'")
    (tmp_path / "hosts").write_text("node1\nnode2\nnode3\nnode4\n")
    ssh = tmp_path / "ssh"
    ssh.write_text(
        f"""#!/bin/sh
        echo Welcome
        case $* in *" node2 "*) old=PYTHONPATH={tmp_path}/old ;; *" node3 "*) sleep 600 ;; esac
        exec "$CLUSTER_DIR/bin/ssh" "$4" $old "$5"
        """
    )
    ssh.chmod(0o755)
    outcome = run_in_cluster(
        f"unset PYTHONPATH; PATH={tmp_path}:$PATH "
        f"{PSVAR} doctor --hostfile {tmp_path}/hosts --time-limit 15"
    )
    assert outcome.status == 1
    assert f"node2: numpy is 1.0, but on this machine it is {np.__version__}" in outcome.stdout
    assert "waiting up to 15 s for an answer from" in outcome.stderr
    assert "node3: cannot start Python there (no answer within 15 s)" in outcome.stdout
    assert "node4: cannot start Python there (ssh: Could not resolve" in outcome.stdout


@pytest.mark.one_mpi
def test_bridges_that_lead_nowhere_are_found_and_the_cure_is_tried():
    bridges = f"{add_bridge()}; {add_bridge('virbr0', '192.168.122.$i/24')}"
    outcome = run_in_cluster(
        f"{bridges}; {PSVAR} doctor --hostfile $HOSTFILE --time-limit 20", hosts=2
    )
    assert "docker0 has the same address, 172.17.0.1, on node1 and node2" in outcome.stdout
    assert "reach virbr0 on node1 (192.168.122.1) and node2 (192.168.122.2)" in outcome.stdout
    assert "Cure: psvar run --interface eth0" in outcome.stdout
    if is_open_mpi():
        assert outcome.status == 1
        assert "With --interface eth0 the test job passes" in outcome.stdout
    else:  # MPICH's transport passes over bridges
        assert outcome.status == 0
        assert "It did no harm to the test job" in outcome.stdout


@pytest.mark.parametrize(
    ("second_host", "expected"),
    [
        ({"eth0": "10.0.0.2/24"}, "eth0"),
        ({"ens3": "10.0.0.2/24"}, "10.0.0.0/24"),
        ({"ens3": "10.0.1.2/24"}, None),
    ],
)
def test_the_choice_of_a_sound_interface(second_host, expected):
    docker0 = {"docker0": "172.17.0.1/16"}
    interfaces = {"a": {**docker0, "eth0": "10.0.0.1/24"}, "b": {**docker0, **second_host}}
    assert network.sound_interface(interfaces, network.repeated_addresses(interfaces)) == expected


def test_a_finding_on_many_hosts_stays_short():
    interfaces = {f"node{i}": {"docker0": "172.17.0.1/16"} for i in range(1000)}
    (fault,) = network.repeated_addresses(interfaces)
    assert fault.description.endswith("on node0, node1, node2 and 997 more")
