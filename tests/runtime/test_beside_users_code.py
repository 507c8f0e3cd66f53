"""A job beside what users also do: their own MPI calls, a prompt, and very many names."""

import re
import sys

import pytest
from launching import mpiexec, run

FIRST_REDUCTION = """
    from mpi4py import MPI

    psvar.init("async", timeout=20)
    W = psvar.shared(np.zeros(100_000), "W")
    comms = [psvar.worker_comm(), MPI.COMM_WORLD]
    comms += [MPI.COMM_WORLD.Split(0)] if "own" in sys.argv else []
    for comm in comms:
        psvar.barrier()
        if psvar.worker_id() == 1:
            time.sleep(0.3)
            W += 1
            psvar.sync()  # needs worker 0, which is in the next line by now
        print(comm.allreduce(1))
"""


def test_a_worker_serves_during_its_first_lower_case_allreduce(script):
    job, env = script(FIRST_REDUCTION), {"PSVAR_PRETEND_HOSTS": 1}
    assert job.run(2, env=env).check().stdout.split() == ["2"] * 4
    with_psvar_run = [sys.executable, "-m", "psvar", "run", "-n", 2, job.path, "own"]
    assert run(with_psvar_run, env=env).check().stdout.split() == ["2"] * 6


@pytest.mark.one_mpi
@pytest.mark.skipif("t" in sys.abiflags, reason="there is no GIL to hold")
def test_where_it_cannot_the_report_gives_the_cure(script):
    job = script(FIRST_REDUCTION.replace("timeout=20", "timeout=2"))
    outcome = job.run(2, "own", env={"PSVAR_PRETEND_HOSTS": 1})
    assert outcome.status != 0
    assert re.search("worker 0 .*mpi4py's first allreduce.*FAST_REDUCE=0", outcome.stderr)


def test_an_assign_waits_for_no_worker_that_has_gone_on_to_compute(script, tmp_path):
    job = script(
        """
        import ctypes
        psvar.init()
        W, done = psvar.shared(np.zeros(1_000_000), "W"), sys.argv[1]
        W.assign(np.ones(W.shape))
        if psvar.worker_id() == 0:  # holds the GIL, so its service thread cannot answer
            waiting = f"timeout 20 sh -c 'until [ -e $0 ]; do sleep 0.01; done' {done}"
            assert ctypes.PyDLL(None).system(waiting.encode()) == 0
        open(done, "w").close()
        assert (W.value == 1).all()
        """
    )
    job.run(2, tmp_path / "done", env={"PSVAR_PRETEND_HOSTS": 1}).check()


TYPED = """\
psvr.sync()
psvar.sync(
]
import code; code.interact(local=globals())
psvar.no_such_call()
1 +* 2
print("total", psvar.allreduce(1))
"""


@pytest.mark.one_mpi
def test_a_typo_at_a_prompt_leaves_the_job_running(script, tmp_path):
    job = script("psvar.init()")
    (tmp_path / "typed").write_text(TYPED)
    prompt = ["sh", "-c", 'exec "$0" -i "$1" <typed', sys.executable, job.path]
    outcome = run([*mpiexec(2), *prompt], cwd=tmp_path).check()
    assert outcome.stdout.count("total 2") == 2
    counts = map(outcome.stderr.count, ["NameError:", "AttributeError:", "SyntaxError:"])
    assert list(counts) == [2, 2, 4]


@pytest.mark.one_mpi
def test_a_failure_after_a_prompt_still_ends_the_job(script):
    job = script(
        """
        import code
        psvar.init()
        if psvar.worker_id() == 1:
            sys.stdin = open(os.devnull)
            code.interact()
            raise OSError("the disk is gone")
        psvar.barrier()
        """
    )
    outcome = job.run(2)
    assert outcome.status != 0 and "failed with the error above" in outcome.stderr


@pytest.mark.one_mpi
def test_a_job_may_publish_more_names_than_a_process_has_mappings_for(script):
    job = script(
        """
        psvar.init()
        names = range(17_000)
        for number in names if psvar.worker_id() == 0 else ():
            psvar.publish(np.full(10, number), f"rollout {number}")
        if psvar.worker_id() == 1:
            assert all((psvar.latest(f"rollout {n}")[1] == n).all() for n in names[::-97])
        print(len(open("/proc/self/maps").readlines()))
        """
    )
    assert max(map(int, job.run(2).check().stdout.split())) < 2000
