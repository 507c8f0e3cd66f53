"""What `psvar run` does while the ranks start: early exits, early signals, and the terminal."""

import re
import signal
import sys

import pytest
from command import EXEC_PSVAR, PSVAR, psvar
from launching import is_open_mpi, run, run_in_cluster, write_script
from packages import need

from psvar._cli.launch.rank_states import RankStates

PRELUDE = """
import os, signal, sys, time
import psvar
rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
def signal_the_command():
    os.kill(int(os.environ["PSVAR_TEST_COMMAND"]), signal.SIGUSR1)
"""


def write_ranks(folder, *lines):
    return write_script(folder, PRELUDE + "\n".join(lines) + "\n")


@pytest.mark.parametrize(
    "first",
    [
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
        "from mpi4py import MPI",
        "psvar.run(psvar.barrier)",
    ],
    ids=["silenced", "MPI runs", "second job"],
)
def test_a_rank_that_exits_with_0_before_init_ends_the_job(tmp_path, first):
    script = write_ranks(tmp_path, first, "rank == 1 and sys.exit(0)", "psvar.init()")
    command = f"{PSVAR} run --hostfile $HOSTFILE {script}"
    outcome = run_in_cluster(command, hosts=2, limit=60)
    assert outcome.status == 1
    assert "psvar run: rank 1 on node2 exited, while other ranks wait for it" in outcome.stderr


def test_ranks_that_nobody_waits_for_may_exit(tmp_path):
    script = write_ranks(
        tmp_path,
        "from mpi4py import MPI",
        "comm = MPI.COMM_WORLD.Split(rank // 2)",
        "rank == 2 and sys.exit(0)",
        "rank == 1 and time.sleep(2)  # so that rank 0 waits in init, with rank 2 gone",
        "with psvar.init(comm=comm): print(psvar.allreduce(1))",
    )
    outcome = psvar("run", "-n", 3, script).check()
    assert (outcome.stdout, outcome.stderr) == ("2\n2\n", "")


def test_a_script_that_never_calls_init_starts_no_mpi(tmp_path):
    script = write_ranks(
        tmp_path,
        "import argparse, atexit",
        "atexit.register(lambda: 'mpi4py' in sys.modules and os._exit(1))",
        "argparse.ArgumentParser().parse_args()",
    )
    outcome = psvar("run", "-n", 2, script, "--help").check()
    assert (outcome.stdout.count("usage: train.py"), outcome.stderr) == (2, "")


def test_ranks_that_never_join_each_other_are_no_success_and_get_no_restart(tmp_path):
    script = write_ranks(tmp_path, "print('alone')", "sys.exit(int(\n0))")
    outcome = psvar("run", "-n", 2, "--max-restarts", 1, script)
    assert (outcome.status, outcome.stdout) == (1, "alone\n" * 2)
    assert re.fullmatch("psvar run: none of the 2 ranks joined .*PSVAR_MPI=0.\n", outcome.stderr)


@pytest.mark.parametrize(
    "source",
    [
        "os.environ['PSVAR_MPI'] = '0'",
        "if 'done': sys.exit(0)\npsvar.init()",
        "from mpi4py import MPI; MPI.Finalize()",
        "import subprocess; subprocess.run([sys.executable, '-c', 'import psvar; psvar.init()'], "
        "close_fds=False, capture_output=True, check=True)",
        "import torch.distributed as d; "
        "d.init_process_group('gloo', f'file://{__file__}.store', rank=rank, world_size=2); "
        "d.destroy_process_group()",
    ],
    ids=["PSVAR_MPI=0", "early exit", "mpi4py", "in a child", "torch"],
)
def test_the_other_ways_to_be_one_job(tmp_path, source):
    if "torch" in source:
        need("torch")
    psvar("run", "-n", 2, write_ranks(tmp_path, source), env={"GLOO_SOCKET_IFNAME": "lo"}).check()


def test_notices_are_taken_out_wherever_the_output_is_cut():
    output = b"50%\x1epsvar started 0 \n\x1e is text\n\x1epsvar started 1 \nend\x1e"
    for cut in range(1, len(output)):
        states = RankStates(2)
        shown = [states.take_notices(part) for part in (output[:cut], output[cut:], b"")]
        assert b"".join(shown) == b"50%\x1e is text\nend\x1e"
        assert not states.are_starting()


def test_a_wait_that_has_ended_is_no_endless_one(monkeypatch):
    monkeypatch.setattr("psvar._cli.launch.rank_states._SETTLE_SECONDS", -1)
    states = RankStates(3)
    states.take_notices(b"\x1epsvar exited 2 node2\n\x1epsvar waiting 0 3\n")
    assert states.endless_wait() is None
    states.take_notices(b"\x1epsvar waiting 1 6\n")
    assert "rank 2 on node2 exited" in states.endless_wait()
    states.take_notices(b"\x1epsvar done-waiting 1 \n")
    assert states.endless_wait() is None


def test_sigusr1_while_the_launcher_reaches_the_hosts_gives_75(tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text(
        "#!/bin/sh\n"
        'case "$*" in *BatchMode*) ;; *) kill -USR1 $PSVAR_TEST_COMMAND; sleep 1;; esac\n'
        'exec "$CLUSTER_DIR/bin/ssh" "$@"\n'
    )
    ssh.chmod(0o755)
    script = write_ranks(tmp_path, "time.sleep(600)")
    command = f"PATH={tmp_path}:$PATH; {EXEC_PSVAR} run --hostfile $HOSTFILE {script}"
    outcome = run_in_cluster(command, hosts=2, limit=60)
    assert outcome.status == 75, outcome.output
    assert "SIGUSR1 ended the job without a save" in outcome.stderr


def test_sigusr1_before_init_gives_75(tmp_path):
    script = write_ranks(
        tmp_path, "rank and (signal_the_command(), time.sleep(600))", "psvar.init()"
    )
    outcome = run(["sh", "-c", f"{EXEC_PSVAR} run -n 2 --max-restarts 1 {script}"], limit=60)
    assert (outcome.status, outcome.survivors) == (75, []), outcome.output


def test_sigusr1_between_init_and_the_loop_gives_75(tmp_path):
    script = write_ranks(
        tmp_path,
        "psvar.init()",
        "W = psvar.shared([0.0], 'W')",
        "arrived, wake = os.pipe2(os.O_NONBLOCK)",
        "signal.set_wakeup_fd(wake)",
        "psvar.barrier()",
        "rank and signal_the_command()",
        "__import__('select').select([arrived], [], [])",
        f"for _ in psvar.resumable(range(10**9), {str(tmp_path / 'run')!r}): W += 1; psvar.sync()",
    )
    outcome = run(["sh", "-c", f"{EXEC_PSVAR} run -n 2 {script}"], limit=60)
    assert outcome.status == 75, outcome.output
    assert ("as asked. Exiting" in outcome.stderr) != is_open_mpi()


def test_what_is_typed_reaches_rank_0_and_ctrl_c_ends_the_job(tmp_path):
    script = write_ranks(tmp_path, "print('read', input(), '.')", "time.sleep(600)")
    user = f"""
import os, pty
pid, terminal = pty.fork()
if not pid:
    os.execv({sys.executable!r}, [{sys.executable!r}, *"-m psvar run -n 1 {script}".split()])
os.write(terminal, b"hello\\n")
shown = b""
while b"read hello ." not in shown:
    shown += os.read(terminal, 100)
os.write(terminal, b"\\x1a")
print(os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]))
os.kill(pid, {signal.SIGCONT:d})
os.write(terminal, b"\\x03")
print(os.WIFEXITED(os.waitpid(pid, 0)[1]))
"""
    outcome = run([sys.executable, "-c", user], limit=60).check()
    assert (outcome.stdout, outcome.survivors) == ("True\nTrue\n", [])


@pytest.mark.one_mpi
def test_piped_input_reaches_rank_0(tmp_path):
    script = write_script(tmp_path, "print(input())")
    command = f"echo hello | {PSVAR} run -n 1 {script}"
    assert run(["sh", "-c", command]).check().stdout == "hello\n"
