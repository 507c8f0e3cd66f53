"""What a job on one host uses: shared memory, and no port that another host can reach."""

import json
import shlex
import sys

import pytest
from launching import is_open_mpi, mpiexec, run_in_cluster, run_job, write_script

# The cluster's node1 has no other process than the job's.
KNOCKING = """
    import json, os, socket, subprocess, sys
    if "mpi4py first" in sys.argv:
        from mpi4py import MPI
    import psvar

    KNOCK = '''
    import socket, sys
    def is_open(port):
        with socket.socket() as connection:
            connection.settimeout(0.5)
            return connection.connect_ex(("node1", port)) == 0
    print([port for port in map(int, sys.argv[1:]) if is_open(port)])
    '''

    def main():
        psvar.barrier()
        if psvar.worker_id() == 0:
            tables = (open(f"/proc/net/{name}") for name in ("tcp", "tcp6"))
            rows = [line.split() for table in tables for line in table]
            ports = {str(int(row[1].rpartition(":")[2], 16)) for row in rows if row[3] == "0A"}
            knock = ["ssh", "node2", sys.executable, "-S", "-", *ports]
            answer = subprocess.run(knock, input=KNOCK, capture_output=True, text=True, check=True)
            print(json.dumps([json.loads(answer.stdout), own.getsockname()[1]]))
        psvar.barrier()

    if "0" in map(os.environ.get, ["PMI_RANK", "PMIX_RANK"]):
        own = socket.create_server(("", 0))
    psvar.run(main)
"""
PSVAR_RUN = [sys.executable, "-m", "psvar", "run"]


@pytest.mark.parametrize("way", ["mpiexec", "mpi4py first", "min_workers"])
def test_another_host_reaches_only_the_scripts_own_port(way, tmp_path):
    if way == "min_workers" and not is_open_mpi():
        pytest.skip("only Open MPI survives a death")
    launcher = {
        "mpiexec": [*mpiexec(2), sys.executable],
        "mpi4py first": [*PSVAR_RUN, "-n", 2],
        "min_workers": [*PSVAR_RUN, "-n", 3, "--servers", 1, "--min-workers", 1],
    }[way]
    command = shlex.join(map(str, [*launcher, write_script(tmp_path, KNOCKING), way]))
    reached, own = json.loads(run_in_cluster(command, hosts=2).check().stdout)
    assert reached == [own]


SHARING = """
    import errno, os
    from unittest import mock
    import psvar

    def refuse(*_):
        raise OSError(errno.EPERM, "refused here")

    vars(os).pop("memfd_create", None)  # as in conda's builds
    for call in ("nothing", "memfd_create", "open"):
        with mock.patch.dict(vars(os), {call: refuse}), psvar.init():
            if psvar.allreduce(1) == 3 and psvar.worker_id() == 0:
                print(psvar.stats()["shared_memory"])
"""


@pytest.mark.one_mpi
def test_ranks_share_memory_on_any_python_or_one_line_says_why_not(tmp_path):
    outcome = run_job(3, write_script(tmp_path, SHARING)).check()
    assert outcome.stdout.split() == ["True", "False", "False"]
    making, opening = outcome.stderr.splitlines()
    assert "rank 0 on" in making and "cannot make a memfd ([Errno 1] refused here)" in making
    assert "rank 1 on" in opening and "memory of rank 0 ([Errno 1] refused here)" in opening
