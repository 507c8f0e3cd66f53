"""`psvar run --elastic`."""

import contextlib
import json
import math
from types import SimpleNamespace

import pytest
from command import PSVAR, psvar
from launching import is_open_mpi, run_in_cluster, write_script

from psvar._cli.errors import CommandError
from psvar._cli.hosts import hostfile
from psvar._cli.hosts.placement import Host, limited
from psvar._cli.launch import host_pool
from psvar._cli.launch.rank_states import RankStates
from psvar._cli.launch.restarts import Restarts

# In each job the last worker runs the next of the shell commands, and then the passes are slow.
TRAINING = """
    import json, os, socket, subprocess, sys, time, numpy as np, psvar

    psvar.init()
    events = sys.argv[2 + int(os.environ["PSVAR_RESTART_COUNT"]) :]
    hosts = psvar.allgather(socket.gethostname())
    is_last = psvar.worker_id() == psvar.num_workers() - 1
    if is_last:
        print(*hosts)
    rows = np.random.default_rng(0).normal(size=(900, 4))
    W, seen = psvar.shared(np.zeros(4), "W"), psvar.table("seen", (len(rows), 1))
    batches = psvar.batches(len(rows), 3, shuffle=False)
    for number, part in enumerate(psvar.resumable(batches, sys.argv[1])):
        W -= 0.001 * (W.value - rows[part]).sum(axis=0)
        seen.push(part, np.ones((len(part), 1)))
        psvar.sync()
        if events and is_last and number == 1:
            subprocess.run(events[0], shell=True)
        time.sleep(0.4 * bool(events))
    unbroken = np.zeros(4)
    for batch in rows.reshape(-1, 3, 4):
        unbroken -= 0.001 * (unbroken - batch).sum(axis=0)
    facts = {"error": abs(W.value - unbroken).max(), "seen": np.unique(seen.pull()).tolist()}
    if is_last:
        print(json.dumps(facts))
"""


def train(folder, flags, events, first, hosts):
    (listed := folder / "hosts").write_text(first)
    words = " ".join(f"'{event.format(listed)}'" for event in events)
    script = write_script(folder, TRAINING)
    command = f"{PSVAR} run --elastic --hostfile {listed} {flags} {script} {folder}/saved {words}"
    outcome = run_in_cluster(command, hosts=hosts, limit=200).check()
    *layouts, facts = (line for line in outcome.stdout.splitlines() if line[:4] in ("node", '{"er'))
    return layouts, json.loads(facts), outcome


def test_hosts_come_go_and_fail_and_the_result_is_that_of_an_unbroken_run(tmp_path):
    story = [
        ("node1", r'printf "node1\r\nnode2\r\nnode3\r\nnode4\r\n" > {}'),
        ("node1 node2 node3", 'sed -i "/node[24]/d" {}'),  # a batch has only three samples
        ("node1 node3", "cut-off node3"),
        ("node1", "bring-back node3"),
        *[("node1 node3", "kill -9 $PPID")] * 2,
        ("node1", "true"),  # after its third failure it sits out for a while
    ]
    events = [event for _, event in story]
    layouts, facts, outcome = train(tmp_path, "--host-timeout 2", events, "node1\n", hosts=4)
    assert layouts == [*(hosts for hosts, _ in story), "node1 node3"], outcome.output
    assert facts["seen"] == [1]
    assert facts["error"] < 1e-12
    assert "node3 has failed 3 times: it sits out 5 s" in outcome.stderr
    assert "Rank 1 on node3 was the first to end." in outcome.stderr
    assert "for an answer from" not in outcome.stderr


@pytest.mark.skipif(not is_open_mpi(), reason="only Open MPI survives a death")
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_frozen_worker_is_lost_and_replaced(tmp_path, mode):
    flags = f"--npernode 3 --servers per-node --min-workers 1 --host-timeout 1 --mode {mode}"
    event = "kill -STOP $PPID" if mode == "sync" else "kill -9 $PPID"  # where nobody waits for it
    layouts, facts, outcome = train(tmp_path, flags, [event], "node1\n", hosts=1)
    assert layouts == ["node1 node1"] * 2
    if mode == "sync":
        assert facts["seen"] == [1]
        assert facts["error"] < 1e-12
    else:
        assert "the loop resumes after" in outcome.stderr


def test_a_folder_that_the_next_host_lacks_is_no_reason_to_start_afresh(tmp_path):
    (listed := tmp_path / "hosts").write_text("node1\n")
    script = write_script(tmp_path, TRAINING)
    command = f"{PSVAR} run --elastic --hostfile {listed} {script} /dev/shm/saved"
    outcome = run_in_cluster(f"{command} 'echo node2 > {listed}'", hosts=2, limit=100)
    assert outcome.status
    assert "/dev/shm/saved on node2 has no checkpoint, though node1 had one" in outcome.stderr


def test_it_waits_for_more_hosts(capsys):
    def place(hosts):
        if len(hosts) < 2:
            raise CommandError("too few")
        return dict.fromkeys(hosts, 1)

    a, b, c = map(Host, "abc")
    listings = iter([[a], [a]])
    followed = SimpleNamespace(hosts=lambda: next(listings, [a, c]))
    with contextlib.closing(host_pool.HostPool([a], list, lambda *_: None)) as pool:
        pool.admit([a])
        layout = Restarts(0, pool, place, followed)._next_layout(place([a, b]), RankStates(2))
    assert list(layout) == [a, c]
    assert capsys.readouterr().err.count("waiting for more hosts: too few") == 1


@pytest.mark.parametrize(
    ("ending", "starts"), [("raise KeyError", 1), ("os.kill(os.getpid(), 9)", 5)], ids=str
)
def test_a_bug_is_no_loss_and_deaths_without_progress_come_to_an_end(tmp_path, ending, starts):
    (listed := tmp_path / "hosts").write_text("localhost\n")
    script = write_script(tmp_path, f"import os\n{ending}")
    outcome = psvar("run", "--elastic", "--hostfile", listed, script)
    assert outcome.status
    assert outcome.stderr.count("psvar run: after") == starts


def test_it_needs_a_hostfile(tmp_path):
    outcome = psvar("run", "--elastic", write_script(tmp_path, ""))
    assert (outcome.status, "--elastic needs --hostfile" in outcome.stderr) == (2, True)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (hostfile, host_pool):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_hostfile_counts_once_it_is_whole(tmp_path, clock, capsys):
    path = tmp_path / "hosts"
    followed = hostfile.FollowedHostfile(path, [Host("a")], lambda _: None)

    def after(text, seconds):
        path.unlink(missing_ok=True)
        if text is not None:
            path.write_bytes(text)
        followed.hosts()
        clock.now += seconds
        return [host.name for host in followed.hosts()]

    assert after(b"b\n", 1) == after(b"b\nno", 3) == ["a"]
    assert after(b"b\nnode2\n", 2) == ["b", "node2"]
    for broken in (None, b"", b"b slots=\n"):
        assert after(b"c\n", 0) == after(broken, 60) == ["b", "node2"]
    assert capsys.readouterr().err.count("keeping the earlier hosts") == 3
    assert after("c\r\nd".encode("utf-16"), 5) == ["c", "d"]


def test_a_host_that_keeps_failing_sits_out_for_longer_and_is_forgiven(clock, capsys):
    hosts = [Host("a"), Host("b")]
    pool = host_pool.HostPool(hosts, list, None)
    for served in (1, 1, 1, 50, 50, math.inf):
        clock.now = min(clock.now + served, 1e6)
        pool.admit(hosts)
        pool.blame(hosts[1])
    pauses = [line.split()[-2] for line in capsys.readouterr().err.splitlines()]
    assert (pauses, pool.ready) == (["5", "10", "20"], hosts)


@pytest.mark.parametrize(
    ("most", "servers_each", "expected"), [(4, 0, [3, 1]), (4, 1, [3, 3]), (5, 1, [3, 3, 2])]
)
def test_the_limit_on_workers_leaves_room_for_servers(most, servers_each, expected):
    layout = {Host(name): 3 for name in "abc"}
    assert list(limited(layout, most, servers_each).values()) == expected
