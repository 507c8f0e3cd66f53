"""Observers: what they see, and that nothing waits for them."""

import time

import numpy as np
import pytest
from helpers import add, assert_all, declare_counters, wait_for
from setups import LARGE

import psvar


def with_observer(setup, worker, observer, count=1):
    setup.run(lambda: (observer if psvar.is_observer() else worker)(), observers=count)


def until_workers_have_left():
    while not psvar.workers_left():
        yield
        time.sleep(1e-3)


@pytest.mark.every_setup
def test_observers_count_in_no_mean_and_no_barrier(setup):
    workers = setup.workers - 1

    def work():
        variables = declare_counters(reduce="mean")
        psvar.barrier()
        for _ in range(30):
            add(variables, 6)
            psvar.sync()
        psvar.sync(barrier=True)
        assert_all(variables, 180)
        assert (psvar.allreduce(1), psvar.average(2.0)) == (workers, 2)
        with pytest.raises(psvar.UsageError, match="workers_left is for observers"):
            psvar.workers_left()

    def observe():
        assert (psvar.worker_id(), psvar.num_workers()) == (workers, workers)
        variables, seen = declare_counters(reduce="mean"), 0
        for _ in until_workers_have_left():
            add(variables, 1000)  # which goes nowhere
            psvar.sync()
            earlier, seen = seen, variables[1].value.min()
            assert earlier <= seen <= 180
            if setup.mode == "sync":
                assert_all(variables, seen)
        psvar.sync()
        assert_all(variables, 180)

    with_observer(setup, work, observe)


@pytest.mark.every_setup
def test_workers_train_and_save_while_an_observer_makes_no_call(setup, tmp_path):
    def work():
        variables = declare_counters()
        path = psvar.broadcast(tmp_path)
        for _ in psvar.resumable(range(4), path, every=2):
            add(variables, 1)
            psvar.sync()
        psvar.barrier()
        wait_for(psvar.worker_comm(observers=True).Ibarrier())

    def observe():
        variables = declare_counters()
        wait_for(psvar.worker_comm(observers=True).Ibarrier())
        np.testing.assert_array_equal(variables[1].pull(), 4 * psvar.num_workers())

    with_observer(setup, work, observe, count=2)


@pytest.mark.only(mode="sync")
@pytest.mark.every_setup
def test_an_observer_never_sees_half_of_an_assign_or_a_load(setup, tmp_path):
    def work():
        variable, path = psvar.shared(np.zeros(LARGE), "W"), psvar.broadcast(tmp_path)
        psvar.save(path)
        for number in range(1, 30):
            variable.assign(np.full(LARGE, number), root=number % psvar.num_workers())
            if number % 10 == 0:
                psvar.load(path)

    def observe():
        variable = psvar.shared(np.zeros(LARGE), "W")
        for _ in until_workers_have_left():
            assert len(set(variable.pull())) == 1

    with_observer(setup, work, observe)


@pytest.mark.every_setup
def test_an_observer_reads_tables_and_makes_no_rows(setup):
    def declare():
        return psvar.table("open", (None, 2), init=5), psvar.table("fixed", (9,), init=np.arange(9))

    def work():
        declare()[0].push([7], [[1, 2]])

    def observe():
        table, fixed = declare()
        list(until_workers_have_left())
        workers = psvar.num_workers()
        assert table.pull([7, 8]).tolist() == [[5 + workers, 5 + 2 * workers], [5, 5]]
        assert table.prefetch([9]).result().tolist() == [[5, 5]]
        assert (table.keys().tolist(), fixed.pull().tolist()) == ([7], list(range(9)))

    with_observer(setup, work, observe)


@pytest.mark.every_setup
@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_an_observers_pulls_change_no_count_or_score_of_a_bounded_table(setup, evict):
    keys = np.arange(40)

    def declare():
        options = {"max_rows": 2 * psvar.num_servers(), "evict": evict, "min_count": 2}
        return [psvar.table(name, (None,), **options) for name in ("watched", "twin")]

    def work():
        tables = declare()
        for step in range(12):
            pushed = keys[3 * step : 3 * step + 6] if psvar.worker_id() == 0 else keys[:0]
            psvar.push_many((table, pushed, np.ones(len(pushed))) for table in tables)
            psvar.barrier()
            wait_for(psvar.worker_comm(observers=True).Ibarrier())

    def observe():
        watched, twin = declare()
        for _ in range(12):
            psvar.pull_many([(watched, keys[::2]), (watched, keys[:9])])
            wait_for(psvar.worker_comm(observers=True).Ibarrier())
        assert watched.keys().tolist() == twin.keys().tolist()
        stats = psvar.stats()["tables"]
        assert stats["watched"] == stats["twin"]
        assert stats["twin"]["evicted"] > 0

    with_observer(setup, work, observe)


def test_an_observer_is_refused_what_is_for_workers(setup, tmp_path):
    def declare():
        return psvar.shared(np.ones(2), "W"), psvar.table("E", (4,))

    def observe():
        variable, table = declare()
        calls = [
            psvar.barrier, psvar.step, psvar.worker_comm, lambda: psvar.sync(barrier=True),
            lambda: variable.push([1, 1]), lambda: variable.assign([1, 1]),
            lambda: table.push([0], [1]), lambda: table.assign([0], [1]), lambda: psvar.tasks(3),
            lambda: psvar.average(1.0), lambda: psvar.allreduce(1), lambda: psvar.broadcast(1),
            lambda: psvar.allgather(1), lambda: psvar.save(tmp_path), lambda: psvar.load(tmp_path),
            lambda: psvar.resumable([], tmp_path),
        ]  # fmt: skip
        for call in calls:
            with pytest.raises(psvar.UsageError, match=r"observer \d on .* cannot call"):
                call()
        psvar.sync(wait=False).wait()
        assert variable.value.tolist() == [1, 1]

    with_observer(setup, declare, observe)


def test_observers_must_leave_a_worker(setup):
    with pytest.raises(psvar.UsageError, match="leaves no worker"):
        setup.run(lambda: None, observers=setup.workers)


@pytest.mark.every_setup
def test_an_observer_never_reads_a_shard_that_a_load_is_rebuilding(setup, tmp_path):
    keys = np.arange(30_000)

    def work():
        table, path = psvar.table("open", (None, 4)), psvar.broadcast(tmp_path)
        table.assign(keys, np.ones((len(keys), 4)))
        psvar.save(path)
        psvar.constant(0, "filled")
        for _ in range(5):
            psvar.load(path)

    def observe():
        table, seen = psvar.table("open", (None, 4)), set()
        psvar.constant(None, "filled")
        while not psvar.workers_left():
            seen |= set(table.pull(keys[::1000]).flat)
        assert seen <= {1}

    with_observer(setup, work, observe)


@pytest.mark.only(mode="sync", path="shared_memory", servers=None)
def test_an_observer_with_other_frozen_torch_parameters_is_refused(setup):
    torch, share = pytest.importorskip("torch"), pytest.importorskip("psvar.torch").share

    def share_layer(seed, name):
        torch.manual_seed(seed)
        share(torch.nn.Linear(2, 2).requires_grad_(False), name)

    def observer():
        share_layer(0, "alike")
        with pytest.raises(psvar.UsageError, match="frozen parameters differ"):
            share_layer(1, "other")

    with_observer(setup, lambda: [share_layer(0, name) for name in ("alike", "other")], observer)
