"""Joining and leaving a job, and who is who in it."""

import contextlib
import gc
import logging
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import Signals, add, assert_all, counters, triangle, wait_for
from mpi4py import MPI
from setups import FAST, LARGE, RANKS, TIME_LIMIT

import psvar

WORLD = MPI.COMM_WORLD


def identity():
    return psvar.worker_id(), psvar.num_workers(), psvar.num_servers(), psvar.local_id()


def test_the_suites_run_for_numpy_is_not_compiled(job):
    assert FAST != "0" or not psvar.stats()["compiled"]


@pytest.mark.parametrize(
    ("hosts", "servers", "local_ids"),  # One for each rank; None marks a dedicated server.
    [
        ("4", None, [0, 1, 2, 3]),
        ("2", None, [0, 1, 0, 1]),
        ("1,3", None, [0, 0, 1, 2]),
        ("1", None, [0, 0, 0, 0]),
        ("4", 1, [0, 1, 2, None]),
        ("4", 3, [0, None, None, None]),
        ("2", 1, [0, None, 0, 1]),
        ("2", 2, [0, None, 0, None]),
        ("2", "per-node", [0, None, 0, None]),
        ("1,3", "per-node", [None, 0, 1, None]),
    ],
)
def test_roles_and_ids(monkeypatch, hosts, servers, local_ids):
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", hosts)
    workers = [rank for rank, local_id in enumerate(local_ids) if local_id is not None]

    result = psvar.run(identity, servers=servers, timeout=TIME_LIMIT)

    if WORLD.rank in workers:
        serving = RANKS - len(workers) if servers else RANKS
        assert result == (workers.index(WORLD.rank), len(workers), serving, local_ids[WORLD.rank])
    else:
        assert result is None


def test_init_returns_a_context_manager_that_shuts_down():
    with psvar.init(timeout=None):
        assert psvar.allreduce(1) == RANKS
    with pytest.raises(psvar.UsageError, match="init"):
        psvar.barrier()


def test_a_second_shutdown_does_nothing_and_init_works_again():
    for start in (1.0, 2.0):
        with psvar.init(timeout=TIME_LIMIT):
            assert psvar.shared(np.array(start), "same name").value == start
            psvar.shutdown()
            psvar.shutdown()


def test_a_second_init_is_refused_and_the_job_goes_on(job):
    variables = counters()
    with pytest.raises(psvar.UsageError, match="shutdown"):
        psvar.init()
    add(variables, 1)
    psvar.sync(barrier=True)
    assert_all(variables, job.workers)


def test_a_variable_of_an_ended_job_keeps_its_value_and_raises(job):
    variables = counters()
    add(variables, 1)
    psvar.sync(barrier=True)
    psvar.shutdown()
    for variable in variables:
        for call in (variable.pull, variable.sync, lambda v=variable: v.push(v.value)):
            with pytest.raises(psvar.UsageError):
                call()
    assert_all(variables, job.workers)


def test_a_new_job_refuses_a_variable_of_the_last():
    old = psvar.run(lambda: psvar.shared(np.ones(3), "W"), timeout=TIME_LIMIT)
    with psvar.init(timeout=TIME_LIMIT):
        new = psvar.shared(np.zeros(3), "W")
        old += 1
        with pytest.raises(psvar.UsageError, match="W"):
            psvar.sync(old)
        psvar.sync(barrier=True)
        assert_all([new], 0)


@pytest.mark.only(mode=("sync", "stale"))
def test_shutdown_ends_the_open_step_and_serves_those_who_stay(job):
    variables = counters()
    if psvar.worker_id() != 1:
        for variable in variables:
            variable.push(np.ones(variable.shape))
        return
    for _ in range(10):
        add(variables, 10)
        psvar.sync()
    assert_all(variables, 100 + job.workers - 1)


def test_the_environment_replaces_the_defaults(monkeypatch):
    monkeypatch.setenv("PSVAR_SERVERS", "1")
    monkeypatch.setenv("PSVAR_MODE", "stale")
    monkeypatch.setenv("PSVAR_STALENESS", "3")

    def main():
        assert psvar.num_workers() == RANKS - 1
        signals = Signals()
        if psvar.worker_id() == 0:
            for _ in range(3):
                psvar.step()
            signals.release_all()
        else:
            signals.wait(0)

    psvar.run(main, timeout=TIME_LIMIT)


def test_an_explicit_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("PSVAR_SERVERS", "1")
    monkeypatch.setenv("PSVAR_MODE", "async")
    with psvar.init("sync", servers=None, timeout=TIME_LIMIT):
        assert psvar.num_workers() == RANKS
        variables = counters(reduce="mean")
        add(variables, 4)
        psvar.sync(weight=2)  # Only sync mode takes a weight.
        assert_all(variables, 4)


def test_worker_comm_holds_the_workers_in_order(job):
    comm = psvar.worker_comm()
    assert (comm.rank, comm.size) == (psvar.worker_id(), job.workers)
    total = np.array(comm.rank + 1)
    wait_for(comm.Iallreduce(MPI.IN_PLACE, total))
    assert total == triangle(job.workers)


@pytest.mark.only(servers=None)
def test_the_users_messages_and_psvars_never_meet(job):
    me = psvar.worker_id()
    for comm in (WORLD, psvar.worker_comm()):
        variable = psvar.shared(np.zeros(LARGE), f"beside {comm is WORLD}")
        received = np.zeros(1, int)
        anything = comm.Irecv(received, MPI.ANY_SOURCE, MPI.ANY_TAG)
        variable += 1
        psvar.sync(barrier=True)
        assert not anything.Test()
        psvar.barrier()
        wait_for(comm.Isend(np.array([me]), (me + 1) % RANKS))
        wait_for(anything)
        assert received == (me - 1) % RANKS
        assert_all([variable], RANKS)


@pytest.mark.parametrize("servers", [None, 1])
def test_two_jobs_side_by_side_on_the_users_communicators(servers):
    team = WORLD.rank % 2
    comm = WORLD.Split(team)

    def main():
        variables = counters()
        for _ in range(2 + team):
            add(variables, 1)
            psvar.sync()
        assert psvar.num_workers() == 2 - (servers or 0)
        assert_all(variables, (2 + team) * psvar.num_workers())

    psvar.run(main, comm=comm, servers=servers, timeout=TIME_LIMIT)
    assert comm.allreduce(1) == 2
    comm.Free()


def test_stats_count_steps_bytes_and_waits(job):
    variable = psvar.shared(np.zeros(LARGE), "W")
    before = psvar.stats()
    for _ in range(3):
        variable += 1
        psvar.sync()
    psvar.step()
    after = psvar.stats()

    assert (before["steps"], after["steps"]) == (0, 4)
    for key in ("bytes_sent", "bytes_received"):
        assert after[key] - before[key] == 3 * variable.value.nbytes
    assert 0 <= before["wait_seconds"] <= after["wait_seconds"] <= after["seconds"]
    assert (after["worker"], after["workers"]) == (psvar.worker_id(), job.workers)


@pytest.mark.every_setup
def test_the_setup_takes_the_data_path_it_is_named_for(job):
    variables = counters()
    add(variables, 1)
    psvar.sync(barrier=True)
    stats = psvar.stats()
    assert stats["shared_memory"] == (job.path != "messages")
    assert stats["hosts"] == (2 if job.path == "two_hosts" else 1)
    assert (psvar.allreduce(stats["network_bytes_sent"]) > 0) == (job.path == "two_hosts")


def warnings_of(caplog):
    records = (r for r in caplog.records if r.name.partition(".")[0] == "psvar")
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


@pytest.mark.only(mode="sync")
def test_shutdown_warns_of_changes_that_were_never_synced(job, caplog):
    psvar.shared(np.zeros(LARGE), "untouched")
    forgotten = psvar.shared(np.zeros(LARGE), "forgotten")
    me = psvar.worker_id()
    if me == 1:
        forgotten[-1] = 1
    psvar.shutdown()
    if me == 1:
        [warning] = warnings_of(caplog)
        assert "forgotten" in warning
        assert "untouched" not in warning
    else:
        assert warnings_of(caplog) == []


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.only(servers=None)
def test_one_warning_if_the_first_syncs_find_nothing_changed(job, caplog, in_place):
    psvar.shared(W := np.zeros(LARGE), "W")
    for _ in range(12):
        if in_place:
            W -= 1
        else:
            W = W - 1
        psvar.sync()
    assert len(warnings_of(caplog)) == (psvar.worker_id() == 0 and not in_place)


@pytest.mark.every_setup
@pytest.mark.only(servers=None, path="shared_memory")
@pytest.mark.parametrize("fails", [False, True])
def test_shutdown_gives_the_shared_memory_back_without_the_garbage_collector(
    setup, tmp_path, fails
):
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line for line in lines if "memfd:psvar" in line}

    def main():
        variables, table = counters(), psvar.table("T", (100, 2))
        growing = psvar.table("U", (None, 2))
        for wait in (True, True, False):
            add(variables, 1)
            table.push([1], np.ones((1, 2)))
            growing.push([1], np.ones((1, 2)))
            if psvar.worker_id() == 1:
                time.sleep(0.05)  # a long wait notes where it stands
            handle = psvar.sync(wait=wait)
        for _ in range(4):  # which are replayed
            psvar.allgather(psvar.broadcast(psvar.allreduce(psvar.average(1.0))))
        psvar.save(psvar.broadcast(str(tmp_path / "saved")))
        with contextlib.suppress(psvar.CheckpointError):
            psvar.load("missing")
        if fails:
            table.push([1], np.ones((1, 2)))  # which is never sent
            following = (psvar.worker_id() + 1) % psvar.num_workers()
            with pytest.raises(psvar.DeadlockError):
                psvar.shared(np.zeros(1), f"of {following}", root=following)
            with pytest.raises(psvar.DeadlockError):
                psvar.sync()
        assert mappings() - before
        return variables, table, handle

    gc.disable()
    try:
        before = mappings()
        _still_in_use = setup.run(main)
        assert not mappings() - before
    finally:
        gc.enable()
