"""The progress line, the trace of a job that does not end well, and observers that freeze."""

import json
import re
import sys

import pytest
from launching import run

PSVAR_RUN = [sys.executable, "-m", "psvar", "run"]
LINE = r"psvar: \d+ s, step ([\d,]+), ([\d.,]+) steps/s, (\d+)% waiting\. Slowest: (.*)"


def tracks_in(path):
    events = json.loads(path.read_text())["traceEvents"]
    return {each["args"]["name"] for each in events if each["name"] == "thread_name"}


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_progress_line_names_the_slowest_worker_and_its_place(script, ranks):
    job = script(
        """
        import logging
        class Lines(logging.Handler):
            seen = 0
            def emit(self, record):
                Lines.seen += 1
                print(record.getMessage())
        logging.getLogger("psvar").addHandler(Lines())
        psvar.init()
        while psvar.allreduce(Lines.seen) < 4:
            time.sleep(0.2 * (psvar.worker_id() == psvar.num_workers() - 1))  # slow
            psvar.step()
        """
    )
    outcome = run([*PSVAR_RUN, "-n", ranks, "--progress", 0.9, job.path]).check()
    lines = re.findall(LINE, outcome.stdout)
    steps = [int(line[0]) for line in lines]
    assert len(lines) >= 4 and steps == sorted(steps) and steps[-1] > 0
    assert all(float(line[1]) <= 6.7 for line in lines)
    assert any(re.match(rf"worker {ranks - 1} on .*{job.site('slow')}", line[3]) for line in lines)
    assert (max(int(line[2]) for line in lines) > 30) == (ranks > 1)


ENDINGS = {
    "an uncaught exception": "raise KeyError",
    "an exit": "sys.exit(3)",
    "the launcher is terminated": "os.kill(int(sys.argv[1]), signal.SIGTERM); time.sleep(60)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_that_fails_or_is_terminated_gives_its_summary_and_trace(script, tmp_path, ending):
    job = script(
        f"""
        psvar.init(observers=1)
        if psvar.is_observer():
            psvar.latest()
        for step in range(10):
            psvar.step()
            if step == 5 and psvar.worker_id() == 1:
                {ENDINGS[ending]}
        """
    )
    words = [*PSVAR_RUN, "-n", 3, "--summary", "--trace", tmp_path / "out.json", job.path]
    outcome = run(["sh", "-c", 'exec "$@" $$', "sh", *words])
    assert outcome.status != 0 and outcome.survivors == []
    assert tracks_in(tmp_path / "out.json") == {"worker 0", "worker 1", "observer 2"}
    assert outcome.stderr.count("psvar summary") == 1
    assert re.search(r"^ +1 +\S+ +6 ", outcome.stderr, re.M), outcome.stderr


def test_a_frozen_observer_holds_nobody_back_and_is_named_only_at_the_end(script):
    job = script(
        """
        import logging
        psvar.init(observers=1, warn_after=2)
        W = psvar.shared(np.zeros(1 << 20), "W")
        pid = psvar.worker_comm(observers=True).bcast(os.getpid(), root=2)
        if psvar.is_observer():
            while not psvar.workers_left():
                psvar.sync()
                psvar.latest(timeout=0)
        else:
            for step in range(300):
                if step == 20 and psvar.worker_id() == 0:
                    os.kill(pid, signal.SIGSTOP)
                W += 1
                psvar.sync()
                psvar.publish(W, f"of {psvar.worker_id()}" if psvar.worker_id() else "params")
            print(f"trained to {W[0]}")
            thaw = logging.StreamHandler()  # at the first report
            thaw.addFilter(lambda _: not os.kill(pid, signal.SIGCONT))
            logging.getLogger("psvar").addHandler(thaw)
        """
    )
    outcome = job.run(3).check()
    assert outcome.stdout.count("trained to 600.0") == 2
    assert re.search(r"observer 2 on \S+: does not answer", outcome.stderr)


def test_a_long_wait_for_a_version_names_the_publisher(script):
    job = script(
        """
        psvar.init(observers=1, timeout=2)
        if psvar.is_observer():
            psvar.latest(after=1)  # waits
        else:
            psvar.publish(0)
            time.sleep(60)  # stuck
        """
    )
    outcome = job.run(2)
    assert re.search(rf"StallError.*\n.*\n +worker 0 on .*{job.site('stuck')}", outcome.stderr)
    assert re.search(
        rf"observer 1 .*a version of 'params' above 1.*{job.site('waits')}", outcome.stderr
    )


def test_an_observer_may_wait_for_a_slow_observer_while_the_workers_train(script):
    job = script(
        """
        psvar.init(observers=2, timeout=2)
        if psvar.worker_id() == 1:
            psvar.publish(0, "score")
            time.sleep(4)
            psvar.publish(1, "score")
        else:
            while not psvar.latest("score", after=1, timeout=None if psvar.is_observer() else 0):
                time.sleep(0.05)
                psvar.step()
        """
    )
    assert "still waiting" not in job.run(3).check().stderr


@pytest.mark.one_mpi
def test_an_observer_may_work_beyond_the_timeout_once_the_workers_have_left(script):
    job = script(
        """
        psvar.init(observers=1, timeout=2, warn_after=1)
        if psvar.is_observer():
            psvar.latest()
            time.sleep(4.5)  # evaluates
            print("evaluated")
        else:
            psvar.publish(0)
        """
    )
    outcome = job.run(2).check()
    assert outcome.stdout == "evaluated\n"
    assert re.search(rf"observer 1 on .*{job.site('evaluates')}", outcome.stderr)


def test_reading_the_same_version_again_and_again_is_no_progress(script):
    job = script(
        """
        psvar.init(observers=1, timeout=2)
        for _ in range(800 * psvar.is_observer()):
            psvar.latest()
            time.sleep(0.01)
        psvar.publish(0, "score" if psvar.is_observer() else "params")
        """
    )
    assert "StallError" in job.run(2).stderr


def test_the_timeout_of_latest_holds_for_a_frozen_publisher_on_another_host(script):
    job = script(
        """
        psvar.init(observers=1, timeout=8)
        pid = psvar.worker_comm(observers=True).bcast(os.getpid(), root=1)
        if psvar.is_observer():
            psvar.publish(0, "score")
            psvar.latest()
            psvar.publish(0, "score")
        else:
            psvar.latest("score")
            os.kill(pid, signal.SIGSTOP)
            for _ in range(100):
                assert psvar.latest("score", after=1, timeout=0) is None
            assert psvar.latest("score", timeout=0)[0] == 1
            os.kill(pid, signal.SIGCONT)
            psvar.publish(0)
            assert psvar.latest("score", after=1)[0] == 2
        """
    )
    job.run(2, env={"PSVAR_PRETEND_HOSTS": 1}).check()


def test_versions_reach_a_poller_although_each_answer_comes_late(script):
    job = script(
        """
        import ctypes
        psvar.init(observers=1, timeout=20)
        if psvar.is_observer():
            psvar.publish(0, "score")
            while not psvar.workers_left():
                ctypes.PyDLL(None).usleep(1_400_000)  # holds the GIL
                time.sleep(0.005)
        else:
            end = time.monotonic() + 30
            while not psvar.latest("score", timeout=0):
                time.sleep(0.05)
                assert time.monotonic() < end
        """
    )
    job.run(2, env={"PSVAR_PRETEND_HOSTS": 1}).check()
