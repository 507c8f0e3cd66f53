import signal
import sys

import pytest
from command import EXEC_PSVAR, PSVAR, psvar
from launching import is_open_mpi, run, run_in_cluster, write_script

from psvar._cli.hosts.placement import Host, place_on_fewer


def run_with_launcher(folder, source, checking_hosts="None"):
    """Runs `psvar run --max-restarts 1` with a few lines of Python in the place of mpiexec."""
    launcher = folder / "mpiexec"
    started = r"os.write(2, b'\x1epsvar started 0 \n')"
    launcher.write_text(f"#!{sys.executable} -S\nimport os, signal, sys\n{started}\n{source}")
    launcher.chmod(0o755)
    program = write_script(
        folder,
        f"""
        import os, sys, time
        from psvar._cli import main, run
        from psvar._cli.launch import launcher
        run.find_launcher = lambda: launcher.Hydra({str(launcher)!r})
        run.check_hosts = lambda hosts, *_: {checking_hosts} or hosts
        sys.exit(main.main())
        """,
    )
    return run([sys.executable, program, "run", "-n", 1, "--max-restarts", 1, program], limit=60)


def test_a_failed_job_starts_again_once_the_last_one_is_gone(tmp_path):
    script = write_script(
        tmp_path,
        """
        import fcntl, os, time
        restarts = int(os.environ["PSVAR_RESTART_COUNT"])
        lock = open(__file__)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("attempt", restarts)
        if restarts == 0:
            launcher = os.getppid()
            if "OMPI_COMM_WORLD_RANK" not in os.environ:  # MPICH has a proxy in between
                launcher = int(open(f"/proc/{launcher}/stat").read().split()[3])
            os.kill(launcher, 9)
            time.sleep(600)
        raise SystemExit(3 if restarts == 1 else 0)
        """,
    )
    outcome = psvar("run", "-n", 1, "--max-restarts", 5, script).check()
    assert outcome.stdout.endswith("attempt 2\n")
    assert "the launcher was ended by signal 9 (Killed)" in outcome.stderr
    assert "the job failed with status 3.\npsvar run: restart 2 of 5, with 1 rank" in outcome.stderr
    assert outcome.survivors == []


@pytest.mark.one_mpi
@pytest.mark.parametrize(("status", "launches"), [(7, 2), (75, 1)])
def test_the_last_status_is_passed_on(tmp_path, status, launches):
    outcome = run_with_launcher(tmp_path, f"print('launch'); sys.exit({status})")
    assert (outcome.status, outcome.stdout) == (status, "launch\n" * launches)
    assert ("no restart is left of --max-restarts 1" in outcome.stderr) == (launches == 2)


@pytest.mark.one_mpi
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_a_signal_reaches_the_launcher_once_and_ends_the_restarts(tmp_path, name):
    # To the whole process group, as a terminal does it. SIGUSR2 then flushes out a second copy.
    launcher = f"""
awaited = [signal.{name}, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
os.killpg(os.getpgid(os.getppid()), signal.{name})
print(signal.sigwait(awaited).name)
os.kill(os.getppid(), signal.SIGUSR2)
signal.sigwait([signal.SIGUSR2])
print(len(signal.sigpending()), "more")
sys.exit(7)
"""
    outcome = run_with_launcher(tmp_path, launcher)
    assert (outcome.status, outcome.stdout) == (7, f"{name}\n0 more\n")
    assert f"no restart after {name}" in outcome.stderr


@pytest.mark.one_mpi
@pytest.mark.parametrize("launches", [0, 1])
def test_sigusr1_while_the_hosts_are_checked_starts_no_job(tmp_path, launches):
    when = f"os.path.exists({str(tmp_path / 'mpiexec.ran')!r}) == {launches}"
    outcome = run_with_launcher(
        tmp_path,
        "open(__file__ + '.ran', 'w'); print('launch'); sys.exit(1)",
        checking_hosts=f"{when} and (os.kill(os.getpid(), {signal.SIGUSR1:d}) or time.sleep(600))",
    )
    assert (outcome.status, outcome.stdout) == (75, "launch\n" * launches)
    assert "SIGUSR1 came while no job was running" in outcome.stderr


@pytest.mark.parametrize("restarts", [0, 2])
def test_sigusr1_reaches_the_ranks_on_every_host_and_spares_their_children(tmp_path, restarts):
    script = write_script(
        tmp_path,
        """
        import os, signal, socket, subprocess, time, psvar
        child = subprocess.Popen("cat", stdin=subprocess.PIPE)
        received = []
        signal.signal(signal.SIGUSR1, lambda *_: received.append(socket.gethostname()))
        with psvar.init():
            psvar.barrier()
            if psvar.worker_id() == 0:
                os.kill(int(os.environ["PSVAR_TEST_COMMAND"]), signal.SIGUSR1)
            while not received:
                time.sleep(0.01)
        child.communicate()
        print("signalled on", *received, child.returncode)
        psvar.run(psvar.barrier)  # both have spoken before either ends the job
        raise SystemExit(75)
        """,
    )
    outcome = run_in_cluster(
        f"{EXEC_PSVAR} run --hostfile $HOSTFILE --max-restarts {restarts} {script}", hosts=2
    )
    assert outcome.status == 75, outcome.output
    assert sorted(outcome.stdout.splitlines()) == ["signalled on node1 0", "signalled on node2 0"]


def test_killing_the_command_ends_the_job(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time
        os.killpg(int(os.environ["PSVAR_TEST_COMMAND"]), 9)
        time.sleep(600)
        """,
    )
    # The pipe stays open until the last process of the job has ended.
    command = f"setsid -w sh -c '{EXEC_PSVAR} run -n 1 --max-restarts 1 {script}; ' | cat"
    outcome = run(["sh", "-c", command], limit=60)
    assert "Killed" in outcome.stderr
    assert outcome.survivors == []


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_lost_host_is_no_success(tmp_path, restarts):
    if not is_open_mpi():
        pytest.skip("only Open MPI's launcher exits with status 0 for it")
    script = write_script(
        tmp_path,
        """
        import os, socket, time
        if os.environ.get("PSVAR_RESTART_COUNT") != "1":
            if socket.gethostname() == "node2":
                os.kill(os.getppid(), 9)  # the launcher's daemon
                os._exit(0)
            time.sleep(600)
        """,
    )
    command = f"PSVAR_MPI=0 {PSVAR} run --hostfile $HOSTFILE --max-restarts {restarts} {script}"
    outcome = run_in_cluster(command, hosts=2)
    assert (outcome.status == 0) == bool(restarts), outcome.output
    assert ("restart 1 of 1" in outcome.stderr) == bool(restarts), outcome.output


def test_hosts_that_stop_answering_are_left_out_down_to_min_hosts(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, socket, psvar
        with psvar.init():
            if psvar.worker_id() == psvar.num_workers() - 1:
                print(psvar.num_workers(), "workers, the last on", socket.gethostname())
                os.remove(os.path.join(os.environ["CLUSTER_DIR"], socket.gethostname()))
                raise SystemExit(3)
            psvar.barrier()
        """,
    )
    options = "--hostfile $HOSTFILE --npernode 1 --max-restarts 5 --min-hosts 2"
    outcome = run_in_cluster(f"rm $CLUSTER_DIR/node2; {PSVAR} run {options} {script}", hosts=4)
    assert outcome.status == 3, outcome.output
    assert outcome.stdout == "3 workers, the last on node4\n2 workers, the last on node3\n"
    assert "leaving out node4: cannot start Python there" in outcome.stderr
    assert "restart 1 of 5, with 2 ranks on node1 and node3." in outcome.stderr
    assert "cannot restart: 1 of 4 hosts can be used, and --min-hosts is 2." in outcome.stderr


@pytest.mark.parametrize(
    ("ranks", "npernode", "max_slots", "expected"),
    [
        (None, None, None, [2, 2]),
        (None, 3, None, [3, 3]),
        (6, None, None, [3, 3]),
        (6, 2, None, [2, 2]),
        (3, 2, None, [2, 1]),
        (9, None, 3, [3, 3]),
    ],
)
def test_ranks_on_the_hosts_that_remain(ranks, npernode, max_slots, expected):
    hosts = [Host(name, 2, max_slots) for name in ("node1", "node2")]
    assert list(place_on_fewer(hosts, ranks, npernode).values()) == expected
