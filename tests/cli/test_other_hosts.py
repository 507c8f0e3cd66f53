"""What other hosts get of the environment, and that they run the same program."""

import os
import shlex

import pytest
from command import PSVAR, read_reports, write_reporter
from launching import run_in_cluster, write_script

from psvar._cli.hosts import environment
from psvar._cli.launch.sources import program_files

PLAIN = {
    "K": "canary 16",
    "EMPTY": "",
    "TOKENIZERS_PARALLELISM": "false",
    "awkward": "canary, 'b'; \"c\" $d=`e`\\\nEND_OF_PROBE\ngröße",
    "PYTHONPATH": "/canary",
}
SECRETS = {"HF_TOKEN": "canary-token", "PROXY": "http://ada:canary@proxy:80"}


def test_other_hosts_get_all_but_secrets_and_logins_and_no_value_is_on_a_command_line(tmp_path):
    script = write_reporter(tmp_path)
    look_around = """
    if psvar.worker_id() == 1:
        for path in pathlib.Path("/proc").glob("[0-9]*"):
            assert b"canary" not in (path / "cmdline").read_bytes(), path
    psvar.barrier()
"""
    script.write_text(script.read_text() + look_around)
    ssh = tmp_path / "ssh"
    # A launcher must not even have a secret: MPICH's sends all that it has. `sh` is psvar's probe.
    log = f'case "$*" in *" sh") echo "$*";; *) echo "$* $HF_TOKEN";; esac >>{tmp_path}/log'
    ssh.write_text(f'#!/bin/sh\n{log}\nexec "$CLUSTER_DIR/bin/ssh" "$@"\n')
    ssh.chmod(0o755)
    env = PLAIN | SECRETS | {"SSH_TTY": "/dev/pts/1", "WANDB_API_KEY": "canary-key"}
    flags = "--hostfile $HOSTFILE -x WANDB_API_KEY -x DISPLAY=:7"
    command = f"PATH={tmp_path}:$PATH {PSVAR} run {flags} {script}"
    outcome = run_in_cluster(command, hosts=2, env=env).check()
    here, there = (report["environment"] for report in read_reports(tmp_path))
    assert env.items() <= here.items()
    assert (PLAIN | {"WANDB_API_KEY": "canary-key", "DISPLAY": ":7"}).items() <= there.items()
    assert not there.keys() & {*SECRETS, "SSH_TTY"}
    assert "tmp.node2" in there["TMPDIR"]
    (line,) = outcome.stderr.splitlines()
    assert [name for name in env if f" {name}" in line] == list(SECRETS)
    assert "canary" not in line + (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("AWS_SECRET_ACCESS_KEY", "x", True),
        ("db_password", "x", True),
        ("KEY", "x", True),
        ("CACHE", "redis://:pass@host", True),
        ("MIRRORS", "https://a.org/x https://me:p@ss@b.org/y", True),
        ("MONKEY", "x", False),
        ("MAX_TOKENS", "x", False),
        ("REPO", "ssh://git@host:22/a", False),
        ("PAGE", "https://host:8080/@ada", False),
    ],
)
def test_what_a_secret_is(name, value, is_secret):
    assert environment.secrets({name: value}) == [name] * is_secret
    assert environment.passed_on({name: value}) == [name] * (not is_secret)


def test_the_choice_of_cards_travels_unless_a_scheduler_has_made_it():
    cards = {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert environment.passed_on(cards) == list(cards)
    assert environment.passed_on(cards, is_allocated=True) == []


@pytest.mark.one_mpi
def test_a_stale_copy_on_another_host_stops_the_launch(tmp_path):
    """Each host has a /dev/shm of its own."""
    write_script(tmp_path, "import model; print('started')")
    (tmp_path / "model.py").write_text("rate = 1")
    (tmp_path / "unused.py").touch()
    copy = f"cp {tmp_path}/*.py /dev/shm"
    launch = f"{PSVAR} run --hostfile $HOSTFILE /dev/shm/train.py 2>&1; echo status $?"
    steps = [
        *(copy, launch),
        *(f"ssh node2 {shlex.quote(copy)}; echo >>/dev/shm/train.py", launch),
        *(f"{copy}; echo >>/dev/shm/model.py", f"PBS_JOBID=1 {launch}"),
        *(f"{copy}; echo >>/dev/shm/unused.py", f"PSVAR_MPI=0 {launch}"),
    ]
    shown = run_in_cluster("; ".join(steps), hosts=2).check().stdout
    missing, script, module, same, _ = shown.split("status ")
    assert "node2: /dev/shm/train.py is missing" in missing
    assert "node2: the copy of /dev/shm/train.py differs" in script
    assert "node2: the copy of /dev/shm/model.py differs" in module
    assert (script[0], module[0], same) == ("2", "2", "2\nstarted\nstarted\n")


@pytest.mark.one_mpi
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the hosts must differ in their cores")
def test_threads_follow_the_cores_of_the_host_that_has_the_rank(tmp_path):
    ssh, core = tmp_path / "ssh", min(os.sched_getaffinity(0))
    ssh.write_text(f'#!/bin/sh\nexec taskset -c {core} "$CLUSTER_DIR/bin/ssh" "$@"\n')
    ssh.chmod(0o755)
    (hostfile := tmp_path / "hosts").write_text("node2\n")
    script = write_script(tmp_path, "import os; print(os.environ['OMP_NUM_THREADS'])")
    command = f"OMP_NUM_THREADS= PATH={tmp_path}:$PATH {PSVAR} run --hostfile {hostfile} {script}"
    assert run_in_cluster(command, hosts=2).check().stdout == "1\n"


@pytest.mark.parametrize("line", ["train.py", "-m train"])
def test_the_files_of_a_program(tmp_path, monkeypatch, line):
    sources = {
        "train.py": "import numpy, lib.net\ndef f():\n    from data import load",
        "config.py": "",
        "data.py": "import train; '\\d'",
        "lib/__init__.py": "",
        "lib/net.py": "from . import layers\nfrom .deep.broken import x",
        "lib/layers.py": "",
        "lib/deep/broken.py": "x = (",
    }
    for name, source in (sources | {"unused.py": "", "lib/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    files = program_files([*line.split(), "config.py", "absent.py"])
    assert files[0] == str(tmp_path / "train.py")
    assert sorted(files) == sorted(str(tmp_path / name) for name in sources)
