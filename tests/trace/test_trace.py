import itertools
import json
import os
import re
import signal
import sys
import time
from collections import Counter

import numpy as np
import pytest
from command import PSVAR
from launching import run_in_cluster, run_job, write_script

import psvar
from psvar._protocol.membership import Membership
from psvar._trace import summary, timeline
from psvar._trace.clocks import Axis, Reading
from psvar._trace.summary import Totals


def tracks_of(text):
    """The slices of each (host, rank's role), which must follow each other without a gap."""
    events = json.loads(text)["traceEvents"]

    def names(kind, key):
        return {event[key]: event["args"]["name"] for event in events if event["name"] == kind}

    hosts, roles = names("process_name", "pid"), names("thread_name", "tid")
    tracks = {}
    for event in events:
        if event["ph"] == "X":
            tracks.setdefault((hosts[event["pid"]], roles[event["tid"]]), []).append(event)
    for slices in tracks.values():
        assert all(end(a) == b["ts"] >= a["ts"] for a, b in itertools.pairwise(slices))
    return tracks


def end(event):
    return event["ts"] + event["dur"]


def names_in(slices):
    return [name for name, _ in itertools.groupby(each["name"] for each in slices)]


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """The file that a job in this process is traced to."""
    monkeypatch.setenv("PSVAR_TRACE", str(path := tmp_path / "out.json"))
    return path


def test_hosts_with_their_own_clocks_and_folders_give_one_timeline(tmp_path):
    script = write_script(
        tmp_path,
        """
        import socket, time
        import numpy as np, psvar
        clock, days = time.monotonic_ns, int(socket.gethostname()[-1])
        time.monotonic_ns = lambda: clock() + days * 86400 * 10**9
        psvar.init()
        W = psvar.shared(np.zeros(4), name="W")
        E = psvar.table("E", (8, 2))
        psvar.allreduce(1, name="loss")
        for step in range(3 * psvar.worker_id()):  # worker 0 leaves at once
            E.push(range(8), E.pull(range(8)) + 1)
            W += 1
            psvar.sync()
        """,
    )
    (hostfile := tmp_path / "hosts").write_text("node2\nnode1:2\n")
    outcome = run_in_cluster(
        f"{PSVAR} run --hostfile {hostfile} --trace /dev/shm/out.json --summary {script} "
        "&& cat /dev/shm/out.json",
        hosts=2,
    ).check()
    tracks = tracks_of(outcome.stdout)
    assert list(tracks) == [("node2", "worker 0"), ("node1", "worker 1"), ("node1", "worker 2")]
    slices = tracks["node1", "worker 2"]
    assert {"push E", "pull E", "declare W", "declare E", "wait shutdown"} < set(names_in(slices))
    assert "push W,wait W,pull W,compute" in ",".join(names_in(slices))
    waits = [each["args"] for each in slices if each["name"] == "wait W"]
    assert [args["step"] for args in waits if args["for"] == "step"] == list(range(6))

    # Nobody gets out of a collective call before all have got in.
    calls = [[e for e in track if "allreduce loss" in e["name"]] for track in tracks.values()]
    doubt = 2 * json.loads(outcome.stdout)["otherData"]["clock_error_us"] + 2
    assert max(call[0]["ts"] for call in calls) <= min(end(call[-1]) for call in calls) + doubt
    assert doubt < 3600e6
    assert re.search(r"\n +2 +node1 +6 ( +\d+%){4} +576 B +608 B +[\d.]+ KiB\n", outcome.stderr)


def test_a_worker_that_left_without_waiting_holds_up_nobody(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, time, psvar
        psvar.init(mode="async", servers=1)
        if psvar.worker_id() == 0:
            try:
                raise EOFError
            except EOFError:
                psvar.shutdown()
            while not os.path.exists(__file__ + ".done"):
                time.sleep(0.01)
        else:
            clock = time.monotonic_ns
            time.monotonic_ns = lambda: clock() + 1000 * 10**9
            psvar.shutdown()
            open(__file__ + ".done", "w").close()
        """,
    )
    settings = {"PSVAR_TRACE": tmp_path / "out.json", "PSVAR_SUMMARY": 1}
    outcome = run_job(3, script, env=settings, limit=60).check()
    tracks = tracks_of((tmp_path / "out.json").read_text())
    assert [role for _, role in tracks] == ["worker 0", "worker 1", "server 2"]
    assert "Straggler: worker 1 on" in outcome.stderr


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_slices_are_named_after_calls_and_variables(trace, mode):
    with psvar.init(mode):
        odd, *_ = [psvar.shared(np.zeros(2), name=name) for name in ['"ä"', *"bcdef"]]
        table = psvar.table("E", (None, 2))
        psvar.sync()
        odd.push(np.ones(2))
        odd.pull()
        table.prefetch([1]).result()
        psvar.sync(odd, wait=False).wait()
        odd.assign(np.ones(2))
        psvar.barrier()
        psvar.broadcast(1, name="seed")
    (slices,) = tracks_of(trace.read_text()).values()
    work = names_in(each for each in slices if each["cat"] not in ("compute", "wait"))
    assert work[work.index("declare E") + 1 :] == [
        *('push "ä", b, c, d and 2 more', 'pull "ä", b, c, d and 2 more'),
        *('push "ä"', 'pull "ä"', "pull E", 'push "ä"', 'pull "ä"'),
        *('assign "ä"', "barrier", "broadcast seed", "shutdown"),
    ]


def test_a_long_run_keeps_its_start_and_its_end(trace, monkeypatch, capsys):
    monkeypatch.setattr(timeline, "_MOST_SLICES", 2000)
    monkeypatch.setenv("PSVAR_SUMMARY", "1")
    with psvar.init():
        for _ in range(1500):
            psvar.step()
    (slices,) = tracks_of(trace.read_text()).values()
    assert len(slices) == 2002  # with the gap, and the time since the last call
    assert names_in(slices).count("not recorded") == 1
    assert (slices[0]["args"]["step"], slices[-1]["args"]["step"]) == (0, 1500)
    assert re.search(r" 1500 .*\nNo straggler", capsys.readouterr().err)


def test_the_file_is_chosen_at_init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PSVAR_TRACE", "absent/out.json")
    with pytest.raises(psvar.UsageError, match=r"PSVAR_TRACE=absent/out.json .* no folder"):
        psvar.init()
    monkeypatch.setenv("PSVAR_TRACE", "out.json")
    with psvar.init():
        monkeypatch.chdir(sys.prefix)
    assert os.listdir(tmp_path) == ["out.json"]


def test_a_trace_that_cannot_be_written_does_not_fail_the_job(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, psvar
        with psvar.init():
            W = psvar.shared([0.0], name="W")
            for _ in range(2000):  # more slices than MPI sends without a receiver
                W.pull()
            if psvar.worker_id() == 0:
                os.rmdir("folder")
        """,
    )
    (tmp_path / "folder").mkdir()
    outcome = run_job(2, script, env={"PSVAR_TRACE": "folder/out.json"}, cwd=tmp_path, limit=60)
    assert re.search("cannot write the trace .*: No such file", outcome.check().stderr)


def test_a_failed_job_is_traced(trace):
    with pytest.raises(ZeroDivisionError), psvar.init():
        psvar.barrier()
        raise ZeroDivisionError
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PSVAR_TRACE")
        psvar.run(lambda: None)  # which first lets the failed job end
    (slices,) = tracks_of(trace.read_text()).values()
    assert "barrier" in names_in(slices)


def test_a_job_that_saves_and_stops_on_sigusr1_is_traced(trace, tmp_path):
    with pytest.raises(SystemExit, match="75"), psvar.init():
        psvar.shared(np.zeros(2), name="W")
        loop = psvar.resumable(range(10_000), tmp_path / "checkpoints")
        signal.raise_signal(signal.SIGUSR1)
        for _ in loop:
            psvar.sync()
            time.sleep(0.005)
    (slices,) = tracks_of(trace.read_text()).values()
    assert "resumable" in names_in(slices)


def test_a_clock_that_drifts_is_followed():
    second = 10**9
    first, last = Reading(500 * second, 2 * second, 0), Reading(1501 * second, 1002 * second, 0)
    axis = Axis.through(first, last, start=second)
    assert [axis.microseconds(t * second // 2) for t in (1000, 2001, 3002)] == [1e6, 501e6, 1001e6]


def summary_of(working, *, for_answers=0.0, mode="async", hosts="aabb", servers=None):
    """Of a job that takes 10 s."""
    membership = Membership(hosts, [True] * len(hosts), servers)
    workers = [
        Totals(1, each, 0, 10 - each - for_answers, for_answers, 0, 0, 0) for each in working
    ]
    return summary.as_text(membership, mode, dict(zip(membership.workers, workers, strict=True)))


@pytest.mark.parametrize(
    ("working", "verdict"),
    [
        (
            [4, 9, 4, 4],
            "Straggler: worker 1 on a worked for 9.00 s, and the median worker for 4.00",
        ),
        ([4, 4, 8, 9], "Straggler: worker 3 on b .* Also slow: worker 2 on b"),
        ([8, 9.5, 8, 8], "No straggler"),
        ([0.1, 0.9, 0.1, 0.1], "No straggler"),
        ([1, 9, 9, 9], "No straggler"),
    ],
)
def test_the_straggler_is_the_worker_that_works_much_longer(working, verdict):
    assert re.match(verdict, summary_of(working).splitlines()[-1])


@pytest.mark.parametrize(
    ("change", "is_advised"),
    [
        ({}, True),
        ({"mode": "stale"}, True),
        ({"mode": "sync"}, False),
        ({"hosts": "aaaa"}, False),
        ({"hosts": "aaabbb", "servers": "per-node"}, False),
        ({"for_answers": 1}, False),
    ],
)
def test_dedicated_servers_are_advised_where_they_can_help(change, is_advised):
    assert (
        "--servers per-node" in summary_of([5] * 4, **{"for_answers": 4} | change)
    ) == is_advised


@pytest.mark.parametrize("fast", ["0", "1"])
def test_summing_is_not_waiting(fast, trace, monkeypatch):
    monkeypatch.setenv("PSVAR_FAST", fast)
    with psvar.init():
        W = psvar.shared(np.zeros(1 << 20), name="W")
        for _ in range(3):
            W += 1
            psvar.sync()
        waited = psvar.stats()["wait_seconds"]
    [slices] = tracks_of(trace.read_text()).values()
    spent = Counter()
    for each in slices:
        spent[each["name"]] += each["dur"]
    assert (waited, spent["wait W"]) == (0, 0)
    assert spent["pull W"] > 0


def test_a_private_trace_stays_private_and_no_link_beside_it_is_followed(trace):
    (notes := trace.with_name("notes.txt")).write_text("mine")
    trace.with_name(f"{trace.name}.{os.getpid()}.partial").symlink_to(notes)
    trace.touch(0o600)
    with psvar.init():
        psvar.step()
    assert tracks_of(trace.read_text())
    assert (trace.stat().st_mode & 0o777, notes.read_text()) == (0o600, "mine")
