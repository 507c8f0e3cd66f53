"""The allocations of PBS, LSF and Grid Engine, from the variables and files that they give."""

import pytest
from command import PSVAR, read_reports, write_reporter
from launching import run_in_cluster

from psvar._cli.errors import CommandError
from psvar._cli.hosts import schedulers

QUEUES = "Big.lan 1 all.q@Big.lan UNDEFINED\nn2 1 all.q@n2 0,0:0,1\nBig.lan 2 x.q@Big.lan <NULL>\n"


@pytest.fixture
def allocate(tmp_path, monkeypatch):
    def hosts_from(variable, text):
        if variable.endswith("FILE") and text is not None:
            (tmp_path / "nodes").write_text(text)
        monkeypatch.setenv(variable, str(tmp_path / "nodes") if variable.endswith("FILE") else text)
        assert schedulers.in_allocation()
        return schedulers.allocated_hosts()

    return hosts_from


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PBS_NODEFILE", "Big.lan\nn2\nBig.lan\nBig.lan\n"),
        ("LSB_MCPU_HOSTS", "Big.lan 1 n2 1 Big.lan 2 "),
        ("LSB_DJOB_HOSTFILE", "Big.lan\nBig.lan\nBig.lan\nn2\n"),
        ("PE_HOSTFILE", QUEUES),
    ],
)
def test_each_format(allocate, variable, text):
    hosts = allocate(variable, text)
    assert [(host.name, host.slots) for host in hosts] == [("Big.lan", 3), ("n2", 1)]


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("PBS_NODEFILE", None),
        ("PBS_NODEFILE", "\n"),
        ("LSB_MCPU_HOSTS", "n1 2 n2"),
        ("PE_HOSTFILE", "n1\n"),
        ("PBS_NODEFILE", "n1\n-oPort=1\n"),
        ("LSB_MCPU_HOSTS", "n1;true 2"),
        ("PE_HOSTFILE", "$n1 1 all.q\n"),
    ],
)
def test_an_allocation_that_cannot_be_read_is_no_reason_to_take_one_host(allocate, variable, text):
    with pytest.raises(CommandError, match=f"from {variable}=.*Pass --hostfile"):
        allocate(variable, text)


def test_a_job_on_the_hosts_of_pbs_with_more_ranks_than_slots(tmp_path):
    (nodes := tmp_path / "nodes").write_text("node1\nnode2\nnode2\nnode2\n")
    pbs = {"PBS_ENVIRONMENT": "PBS_BATCH", "PBS_JOBID": "1.test", "PBS_NODEFILE": nodes}
    run_in_cluster(f"{PSVAR} run --npernode 2 {write_reporter(tmp_path)}", hosts=2, env=pbs).check()
    assert [report["host"] for report in read_reports(tmp_path)] == ["node1"] * 2 + ["node2"] * 2
