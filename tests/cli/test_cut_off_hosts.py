"""`host_timeout` tells a host that is cut off from one that is only busy."""

import pytest
from command import PSVAR, psvar
from launching import run_in_cluster, write_script

CUT_OFF = """
    import os, subprocess, sys, numpy as np, psvar

    with psvar.init():
        counter = psvar.shared(np.zeros(1000), "W", reduce="mean")
        for step in psvar.resumable(range(30), sys.argv[1], every=10):
            if (step, psvar.worker_id(), os.environ["PSVAR_RESTART_COUNT"]) == (15, 0, "0"):
                subprocess.run(["cut-off", "node3"], check=True)
            counter += 1
            psvar.sync()
        if psvar.worker_id() == 0:
            print(f"{counter.value[0]:.1f} on {psvar.stats()['hosts']} hosts")
"""


@pytest.mark.parametrize(
    "flags",
    [
        "--npernode 1",
        pytest.param("--npernode 2 --servers per-node", marks=pytest.mark.thorough),
        pytest.param("--npernode 2 --mode async", marks=pytest.mark.thorough),
    ],
)
def test_a_host_that_is_cut_off_is_named_and_the_job_restarts_without_it(flags, tmp_path):
    flags = f"--hostfile $HOSTFILE {flags} --host-timeout 3 --max-restarts 1"
    script = write_script(tmp_path, CUT_OFF)
    outcome = run_in_cluster(f"{PSVAR} run {flags} {script} {tmp_path}/saved").check()
    assert "leaving out node3 until it answers again" in outcome.stderr
    assert "for an answer from node3" not in outcome.stderr  # where ssh hangs
    assert outcome.stdout.endswith(" on 2 hosts\n")
    assert "async" in flags or outcome.stdout.startswith("30.0")


def test_a_long_call_that_holds_the_gil_is_no_dead_host(tmp_path):
    """The others send it more than its kernel takes, and have a dead link to a third host."""
    script = """
        import ctypes, socket, subprocess, numpy as np, psvar

        with psvar.init(mode="async", warn_after=1):
            counter = psvar.shared(np.zeros(1 << 23), "W")
            if psvar.worker_id() == 0:
                socket.socket().connect_ex(("node3", 80))  # so that its address is known
                subprocess.run(["cut-off", "node3"], check=True)
                (logger := socket.socket()).setblocking(False)
                logger.connect_ex(("node3", 80))
            psvar.barrier()
            if psvar.worker_id() == 1:
                ctypes.PyDLL(None).sleep(6)
            counter += 1
            psvar.sync(barrier=True)
            assert (counter.value == 2).all()
    """
    flags = "--hostfile $HOSTFILE -n 2 --host-timeout 1 --max-restarts 1"
    outcome = run_in_cluster(f"{PSVAR} run {flags} {write_script(tmp_path, script)}")
    assert "worker 1 on node2: does not answer" in outcome.check().stderr
    assert "restart" not in outcome.stderr


def test_a_frozen_rank_is_killed_and_the_job_restarts(tmp_path):
    script = """
        import os, signal, psvar

        with psvar.init():
            if (psvar.worker_id(), os.environ["PSVAR_RESTART_COUNT"]) == (1, "0"):
                os.kill(os.getpid(), signal.SIGSTOP)
            psvar.barrier()
    """
    flags = "--hostfile $HOSTFILE --host-timeout 1 --max-restarts 1"
    outcome = run_in_cluster(f"{PSVAR} run {flags} {write_script(tmp_path, script)}", hosts=2)
    assert "restart 1 of 1, with 2 ranks" in outcome.check().stderr


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, None),
        (["--max-restarts", 1], {}, 8),
        (["--max-restarts", 1, "--host-timeout", 5], {}, 5),
        (["--max-restarts", 1], {"PSVAR_HOST_TIMEOUT": 7}, 7),
    ],
)
def test_restarts_bring_a_default(flags, env, expected, tmp_path):
    script = write_script(tmp_path, "import os; print(os.environ.get('PSVAR_HOST_TIMEOUT', ''))")
    shown = psvar("run", "-n", 1, *flags, script, env=env).check().stdout.strip()
    assert (float(shown) if shown else None) == expected
