import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from command import COUNTER, EXEC_PSVAR, PSVAR, read_reports, write_reporter
from launching import PROGRAMS, is_open_mpi, run_in_cluster

import psvar
from psvar._cli.errors import CommandError
from psvar._cli.hosts import slurm
from psvar._cli.hosts.placement import Host


@pytest.fixture
def in_slurm(tmp_path):
    """Runs a shell command on the first of two hosts, which have a real Slurm."""
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("Slurm is not installed (Debian: slurm-wlm and libpmix-dev)")
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")

    def run_beside_slurm(command, **options):
        words = [str(Path(__file__).with_name("with_slurm")), str(tmp_path), "sh", "-c", command]
        return run_in_cluster(shlex.join(words), hosts=2, **options)

    return run_beside_slurm


def test_srun_python(in_slurm):
    plugin = "pmix" if is_open_mpi() else "pmi2"
    outcome = in_slurm(f"srun --mpi={plugin} --nodes=2 --ntasks=3 {sys.executable} {COUNTER}")
    if "can not load PMIx library" in outcome.stderr:
        pytest.skip("Slurm cannot load PMIx (Debian: libpmix-dev)")
    assert "exact on 3 workers" in outcome.check().stdout


def test_srun_with_the_wrong_plugin_gives_no_jobs_of_one(in_slurm):
    outcome = in_slurm(f"srun --mpi=none --ntasks=2 {sys.executable} {COUNTER}")
    assert outcome.status != 0
    assert "exact on" not in outcome.stdout


def test_in_the_shell_of_srun_the_error_names_the_ways_out(in_slurm, tmp_path):
    python = f"{sys.executable} {COUNTER}"
    typed = tmp_path / "typed"
    typed.write_text(f"set -m; {python}; PSVAR_MPI=0 {python}; {PSVAR} run {COUNTER}; exit")
    plugin = "pmix" if is_open_mpi() else "pmi2"
    srun = f"srun --mpi={plugin} --ntasks=2 --pty bash --rcfile {typed}"
    terminal = f"import pty, sys; pty.spawn({srun.split()!r})"
    shown = in_slurm(shlex.join([sys.executable, "-c", terminal]), limit=60).stdout
    assert re.search(r"LaunchError: srun started 2 tasks.*`psvar run`.*PSVAR_MPI=0", shown)
    assert re.findall(r"exact on (\d) workers", shown) == ["1", "2"]


def test_run_takes_the_hosts_from_the_allocation(in_slurm, tmp_path):
    in_slurm(f"salloc --nodes=2 --ntasks=3 {PSVAR} run {write_reporter(tmp_path)}").check()
    assert [report["host"] for report in read_reports(tmp_path)] == ["node1", "node1", "node2"]


@pytest.mark.parametrize("components", ["--nodes=2 --ntasks=4", "--ntasks=2 : --ntasks=2"])
def test_a_hosts_ranks_get_all_its_cores_and_no_secret_travels(components, in_slurm, tmp_path):
    """Slurm 22.05 reads the second variable, and other versions the first."""
    sizes = {"SLURM_CPUS_PER_TASK": "1", "SRUN_CPUS_PER_TASK": "1"}
    settings = " ".join(f"{name}={value}" for name, value in sizes.items())
    components = components.replace("--ntasks", "--ntasks-per-node=2 --cpus-per-task=2 --ntasks")
    job = f"env {settings} A_TOKEN=1 K=16 {PSVAR} run {write_reporter(tmp_path)}"
    in_slurm(f"salloc {components} {job}").check()
    reports = read_reports(tmp_path)
    assert [report["host"] for report in reports] == ["node1"] * 2 + ["node2"] * 2
    assert ["A_TOKEN" in report["environment"] for report in reports] == [True] * 2 + [False] * 2
    for report in reports:
        assert (sizes | {"K": "16"}).items() <= report["environment"].items()
    assert reports[-1]["environment"]["SLURM_CPUS_ON_NODE"] == "4"


def test_run_takes_every_component_of_a_heterogeneous_job_without_ssh(in_slurm, tmp_path):
    salloc = "chmod -x $CLUSTER_DIR/bin/ssh; salloc --nodes=1 --ntasks=1 : --nodes=1 --ntasks=2"
    in_slurm(f"{salloc} {PSVAR} run {write_reporter(tmp_path)}").check()
    assert [report["host"] for report in read_reports(tmp_path)] == ["node1", "node2", "node2"]


def test_doctor_reaches_the_hosts_without_ssh(in_slurm):
    outcome = in_slurm(f"chmod -x $CLUSTER_DIR/bin/ssh; salloc --nodes=2 {PSVAR} doctor").check()
    assert "node1 - node2" in outcome.stdout


def test_the_sbatch_example(in_slurm, tmp_path, quick_digits):
    # `sbatch --wait` polls at long intervals. The job's output ends as soon as the job does.
    os.mkfifo(output := tmp_path / "output")
    weights = tmp_path / "weights.npz"
    outcome = in_slurm(
        f"sbatch --output={output} examples/digits/digits.sbatch --epochs 1 --save {weights} "
        f"&& cat {output}",
        env=quick_digits,
    ).check()
    assert "4 workers" in outcome.stdout
    assert weights.exists()


@pytest.mark.parametrize("launcher", ["srun", "psvar run"])
def test_sigterm_from_slurm_saves(launcher, in_slurm, tmp_path):
    """A plain `scancel` signals as preemption and the time limit do."""
    os.mkfifo(output := tmp_path / "output")
    start = {
        "srun": f"srun --mpi={'pmix' if is_open_mpi() else 'pmi2'} {sys.executable}",
        "psvar run": f"SCANCEL_FLAGS='--batch --signal=TERM' {EXEC_PSVAR} run",
    }[launcher]
    job = shlex.quote(f"{start} {PROGRAMS / 'terminated.py'} resumable {tmp_path / 'saved'}")
    errors = tmp_path / "errors"
    sbatch = f"sbatch --nodes=2 --ntasks=3 --output={output} --error={errors} --wrap={job}"
    until_over = 'while [ "$(squeue --noheader)" ]; do sleep 0.1; done'
    in_slurm(f"{sbatch} && cat {output} && {until_over}", limit=60).check()
    saved = psvar.read_checkpoint(tmp_path / "saved")
    assert saved.step >= 3, errors.read_text()
    assert (saved["W"] == 3 * saved.step).all()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("node1", "node1"),
        ("gpu[08-10,12],Big-1", "gpu08 gpu09 gpu10 gpu12 Big-1"),
        ("n[9-10].ib", "n9.ib n10.ib"),
        ("r[1-2]n[1,3]", "r1n1 r1n3 r2n1 r2n3"),
    ],
)
def test_node_lists(text, names):
    assert slurm.expand_node_list(text) == names.split()


def test_a_broken_node_list():
    with pytest.raises(CommandError, match="SLURM_JOB_NODELIST"):
        slurm.expand_node_list("node[1-")


def test_slots_are_the_tasks_of_the_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "2(x2),1")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "16,8(x2)")
    expected = [Host("n1", 2, cores=16), Host("n2", 2, cores=8), Host("n3", 1, cores=8)]
    assert slurm.allocated_hosts() == expected


def test_components_that_share_a_host_add_up(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")  # as a batch script has it
    for group, (nodes, tasks) in enumerate([("n1", "2"), ("n[1-2]", "1,4")]):
        monkeypatch.setenv(f"SLURM_JOB_NODELIST_HET_GROUP_{group}", nodes)
        monkeypatch.setenv(f"SLURM_TASKS_PER_NODE_HET_GROUP_{group}", tasks)
    assert slurm.allocated_hosts() == [Host("n1", 3), Host("n2", 4)]
