"""How a script comes to be a job: alone with no MPI, under a launcher, or beside the user's MPI."""

import sys

import numpy as np
import pytest
from launching import run, run_job, write_script

import psvar


def run_alone(folder, source, **options):
    return run([sys.executable, write_script(folder, source)], **options)


@pytest.mark.one_mpi
def test_importing_starts_nothing(tmp_path):
    source = """
        import sys, threading
        import psvar

        assert "mpi4py.MPI" not in sys.modules
        assert threading.active_count() == 1
        try:
            psvar.sync()
        except psvar.UsageError as error:
            print(error)
    """
    assert "init" in run_alone(tmp_path, source).check().stdout


@pytest.mark.one_mpi
def test_a_job_of_one_needs_no_mpi(tmp_path):
    source = """
        import sys
        sys.modules["mpi4py"] = None  # Any import of it now fails.
        import numpy as np
        import psvar

        for options in ({"mode": "sync"}, {"mode": "stale", "staleness": 1}, {"mode": "async"}):
            with psvar.init(**options):
                W = psvar.shared(np.zeros(100_000), "W", reduce="mean")
                W += 1
                psvar.sync()
                W.push(W.value)
                psvar.barrier()
                ids = psvar.worker_id(), psvar.num_workers(), psvar.num_servers(), psvar.local_id()
                print(*ids, W.pull().mean(), psvar.allreduce(3), psvar.broadcast("hello"))
    """
    outcome = run_alone(tmp_path, source).check()
    assert (outcome.stdout, outcome.stderr) == ("0 1 1 0 2.0 3 hello\n" * 3, "")


def test_a_second_init_replaces_a_job_of_one_as_in_a_notebook():
    psvar.init()
    old = psvar.shared(np.ones(3), "W")
    with psvar.init():
        assert psvar.shared(np.zeros(2), "W").pull().tolist() == [0, 0]
        with pytest.raises(psvar.UsageError):
            old.sync()
    assert old.value.tolist() == [1, 1, 1]


def test_a_job_of_one_has_no_rank_to_spare_for_a_server():
    with pytest.raises(psvar.UsageError, match=r"(?s)servers.*worker"):
        psvar.init(servers=1)


SAY_WHAT_STARTED = """
    import sys
    import psvar

    with psvar.init():
        sys.stdout.write(f"{psvar.num_workers()} workers, MPI {'mpi4py.MPI' in sys.modules}\\n")
"""


def test_a_switch_forces_mpi_on_without_a_launcher(tmp_path):
    outcome = run_alone(tmp_path, SAY_WHAT_STARTED, env={"PSVAR_MPI": 1}).check()
    assert outcome.stdout == "1 workers, MPI True\n"


def test_a_switch_forces_mpi_off_under_a_launcher(tmp_path):
    outcome = run_job(2, write_script(tmp_path, SAY_WHAT_STARTED), env={"PSVAR_MPI": 0}).check()
    assert outcome.stdout == "1 workers, MPI False\n" * 2


def test_mpi_that_the_user_started_stays_theirs_to_use_and_to_finalize(tmp_path):
    source = """
        from mpi4py import MPI
        import psvar

        world = MPI.COMM_WORLD
        before = world.allreduce(1)
        with psvar.init():
            during = world.allreduce(psvar.allreduce(1))
        after = world.allreduce(1)
        if world.rank == 0:
            print(before, during, after)
        MPI.Finalize()
    """
    outcome = run_job(2, write_script(tmp_path, source)).check()
    assert (outcome.stdout, outcome.stderr) == ("2 4 2\n", "")


def test_jobs_follow_each_other_in_the_same_processes(tmp_path):
    """On free-threaded Python, which overwrites what is freed, this finds a buffer let go early."""
    source = """
        import sys, psvar

        assert sum(psvar.run(lambda: psvar.allreduce(1), timeout=20) for _ in range(20)) == 40
        assert sys.version_info < (3, 14) or not (sys.abiflags == "t" and sys._is_gil_enabled())
    """
    assert run_job(2, write_script(tmp_path, source)).check().stderr == ""


def test_a_normal_exit_ends_the_open_step_and_keeps_serving(tmp_path):
    source = """
        import numpy as np
        import psvar

        psvar.init()
        W = psvar.shared(np.zeros(1_000_000), "W")
        W.push(np.ones(W.shape))
        if psvar.worker_id() == 1:
            for _ in range(20):
                W += 1
                psvar.sync()
            print(W.value.min(), W.value.max())
    """
    outcome = run_job(3, write_script(tmp_path, source), env={"PSVAR_SHARED_MEMORY": 0}).check()
    assert (outcome.stdout, outcome.stderr) == ("23.0 23.0\n", "")


def test_a_dedicated_server_exits_inside_init_and_then_only_run_could_start_again(tmp_path):
    source = """
        import psvar

        psvar.init(servers=2)
        print("past init:", psvar.num_workers(), psvar.num_servers())
        psvar.shutdown()
        try:
            psvar.init(servers=2)
        except psvar.UsageError as error:
            print(error)
    """
    first, rest = run_job(3, write_script(tmp_path, source)).check().stdout.split("\n", 1)
    assert first == "past init: 1 2"
    assert "past init" not in rest
    assert "psvar.run" in rest


@pytest.mark.one_mpi
def test_an_exception_on_one_rank_ends_the_job_with_its_traceback(tmp_path):
    source = """
        import psvar

        def load_batch():
            raise OSError("the disk is gone")

        psvar.init()
        if psvar.worker_id() == 1:
            load_batch()
        psvar.barrier()
    """
    outcome = run_job(2, write_script(tmp_path, source))
    assert outcome.status != 0
    assert "in load_batch" in outcome.stderr
    assert "OSError: the disk is gone" in outcome.stderr
