"""A wait for a slow worker is reported, and a wait for a dead one ends the job.

Programs with short limits import mpi4py first, so that all ranks reach `init` together.
"""

import re
import shutil
import sys

import pytest
from launching import is_open_mpi, run_in_cluster

# Lets a worker stay busy until reports have appeared, however slow the machine is.
AWAIT_REPORTS = """
        import logging, pathlib
        log = pathlib.Path(__file__).with_suffix(".log")
        logging.basicConfig(
            format="%(message)s", handlers=[logging.StreamHandler(), logging.FileHandler(log)]
        )
        def reports():
            return log.read_text().count("psvar:")
"""


def test_slow_worker_is_named_with_its_line_and_the_job_goes_on(script):
    program = script(
        AWAIT_REPORTS
        + """
        def evaluate():
            while reports() < 3:
                time.sleep(0.2)  # busy

        from mpi4py import MPI
        psvar.init(warn_after=1)
        W = psvar.shared(np.zeros(3), "W")
        for step in range(4):
            if step == 2 and psvar.worker_id() == 2:
                evaluate()
            W += 1
            psvar.sync()  # sync
        assert (W.value == 12).all()
        """
    )
    stderr = program.run(3, env={"PSVAR_PRETEND_HOSTS": 2}).check().stderr
    assert re.search(
        rf"worker 2 on \S+/1: at step 2, now at \S+{program.site('busy')} in eval", stderr
    )
    assert re.search(
        rf"workers 0-1 on \S+/0: waiting for all workers to reach step 3 for \d+ s, "
        rf"at \S+{program.site('sync')}",
        stderr,
    )
    waited = [int(seconds) for seconds in re.findall(r"still waiting after (\d+) s", stderr)]
    assert len(waited) == 3
    assert all(seconds >= least for seconds, least in zip(waited, (1, 2, 4), strict=True))


def test_wait_in_shutdown_is_reported(script):
    program = script(
        AWAIT_REPORTS
        + """
        from mpi4py import MPI
        psvar.init(warn_after=0.5)
        while psvar.worker_id() == 1 and not reports():
            time.sleep(0.2)  # busy
        """
    )
    stderr = program.run(2).check().stderr
    assert re.search(rf"worker 1 on \S+: at step 0, now at \S+{program.site('busy')}", stderr)
    assert re.search(r"worker 0 on \S+: left, and waiting in shutdown", stderr)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_early_finisher_does_not_end_a_healthy_job(script, mode):
    program = script(
        """
        def main(ending):
            W = psvar.shared(np.zeros(3), "W")
            until = time.monotonic() + 3.5
            while psvar.worker_id() > 0 and time.monotonic() < until:
                W += 1
                psvar.sync()
                time.sleep(0.01)
            ending()

        from mpi4py import MPI
        psvar.run(lambda: main(psvar.shutdown), warn_after=1.5, timeout=2.5)
        psvar.run(lambda: main(psvar.barrier), warn_after=1.5, timeout=2.5)
        """
    )
    stderr = program.run(3, env={"PSVAR_MODE": mode}).check().stderr
    (report,) = re.findall(r"psvar: .*", stderr)
    assert re.match(r"psvar: worker 0 on \S+: waiting in barrier\(\)", report)
    assert "The others are going on without it" in report


FREEZE = """
        from mpi4py import MPI
        psvar.init(warn_after=1, timeout=3)
        W = psvar.shared(np.zeros(100_000), "W")
        for step in range(10**9):
            if step == 3 and psvar.worker_id() == int(sys.argv[1]):
                {trouble}
            W += 1
            psvar.sync()
"""


@pytest.mark.parametrize(("mode", "frozen"), [("sync", 0), ("sync", 2), ("async", 0)])
def test_frozen_rank_stalls_the_job(script, mode, frozen):
    program = script(FREEZE.format(trouble="os.kill(os.getpid(), signal.SIGSTOP)"))
    outcome = program.run(3, frozen, env={"PSVAR_PRETEND_HOSTS": 1, "PSVAR_MODE": mode})
    assert outcome.status != 0
    _, error = outcome.stderr.split("psvar.StallError: the job has made no progress for 3 s")
    assert re.search(rf"worker {frozen} on \S+/{frozen}: does not answer", error)
    assert not outcome.survivors


@pytest.mark.parametrize("setting", [{}, {"PSVAR_SERVERS": 1}])
def test_frozen_rank_is_named_after_it_has_left_or_when_only_a_server_remains(script, setting):
    program = script(
        """
        from mpi4py import MPI
        psvar.init(timeout=2)
        if psvar.worker_id() == 0:
            psvar.num_workers() > 1 and psvar.worker_comm().send(os.getpid(), 1)
            psvar.num_workers() > 1 or os.kill(os.getpid(), signal.SIGSTOP)
        else:
            first = psvar.worker_comm().recv()
            psvar.step()  # returns once worker 0 has left
            os.kill(first, signal.SIGSTOP)
        """
    )
    outcome = program.run(2, env=setting)
    assert outcome.status != 0
    assert re.search(r"StallError.*\n.*\n  worker 0 on \S+: does not answer", outcome.stderr)


def test_worker_stuck_in_its_own_code_stalls_the_job_even_if_the_error_is_caught(script):
    program = script(
        """
        from mpi4py import MPI
        psvar.init(timeout=1)
        if psvar.worker_id() == 1:
            time.sleep(1000)  # stuck
        try:
            psvar.barrier()
        except psvar.StallError as error:
            print(error)
        """
    )
    outcome = program.run(2)
    assert outcome.status != 0
    assert program.site("stuck") in outcome.stdout


def test_host_that_is_cut_off_is_named(script):
    if not shutil.which("nft", path="/usr/sbin:/sbin:/usr/bin"):
        pytest.skip("needs nftables")
    rules = "add table inet cut;" + "".join(
        f"add chain inet cut {way} {{ type filter hook {way} priority 0; policy drop; }};"
        for way in ("input", "output")
    )
    program = script(FREEZE.format(trouble=f"assert os.system(\"nft '{rules}'\") == 0"))
    per_host = "-npernode 1" if is_open_mpi() else "-ppn 1"
    outcome = run_in_cluster(
        f"mpirun -hostfile $HOSTFILE {per_host} {sys.executable} {program.path} 2", limit=60
    )
    assert outcome.status != 0
    _, error = outcome.stderr.split("psvar.StallError")
    assert "worker 2 on node3: does not answer" in error


LATE = """
        {first}
        if (os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]) == "0":
            {delay}
        psvar.init(warn_after=2, timeout={timeout})
"""
MPI_STARTED_BY = {"psvar": "", "user": "from mpi4py import MPI"}


@pytest.mark.parametrize("starter", MPI_STARTED_BY)
def test_rank_that_is_late_for_init_is_named(script, starter):
    delay = "while not reports(): time.sleep(0.1)"
    late = LATE.format(first=MPI_STARTED_BY[starter], delay=delay, timeout=60)
    stderr = script(AWAIT_REPORTS + late).run(3).check().stderr
    assert (
        len(re.findall(r"in psvar.init after \d s: rank 0 on \S+ has not called it", stderr)) == 1
    )


@pytest.mark.parametrize("starter", MPI_STARTED_BY)
def test_rank_that_never_calls_init_stalls_the_job(script, starter):
    late = LATE.format(first=MPI_STARTED_BY[starter], delay="time.sleep(1000)", timeout=2)
    outcome = script(late).run(3)
    assert outcome.status != 0
    assert len(re.findall(r"StallError: .* rank 0 on \S+ has not called it", outcome.stderr)) == 1
    assert not outcome.survivors
