"""Published versions, constants and tasks."""

import argparse
import collections
import dataclasses
import random
import time

import numpy as np
import pytest
from helpers import Signals
from setups import LARGE

import psvar

Pair = collections.namedtuple("Pair", "first second")


def version_of(number, size=40_000):
    return {
        "w": np.full((2, size), number, np.float32).T,
        "rest": Pair(number, [np.int8([number % 99])]),
    }


def number_in(tree):
    (number,) = {*np.unique(tree["w"]), int(tree["rest"].first)}
    assert tree["rest"].second[0] == number % 99
    return number


@pytest.mark.every_setup
def test_readers_get_whole_versions_that_only_rise(setup):
    def main():
        if psvar.worker_id() == 0:
            for number in range(1, 151):
                tree = version_of(number)
                assert psvar.publish(tree) == number
                tree["w"][...] = -1
            return
        version, out = 0, version_of(0) if psvar.worker_id() % 2 else None
        while found := psvar.latest(after=version, out=out):
            earlier, version = version, found[0]
            assert earlier < version == number_in(found[1])
            assert out is None or found[1]["w"] is out["w"]
        assert version == psvar.latest()[0] == 150

    setup.run(main, observers=1)


@pytest.mark.every_setup
def test_an_observer_publishes_and_a_barrier_makes_a_version_known(setup):
    def main():
        if psvar.is_observer():
            psvar.publish(np.array([np.nan, -0.0]), "score")
            return
        assert psvar.latest("score")[1].tobytes() == np.array([np.nan, -0.0]).tobytes()
        for number in range(1, 6):
            if psvar.worker_id() == psvar.num_workers() - 1:
                psvar.publish(number, "count")
            psvar.barrier()
            assert psvar.latest("count", timeout=0) == (number, number)
            assert psvar.latest("count", after=number, timeout=0.01) is None
            psvar.barrier()

    setup.run(main, observers=1)


@pytest.mark.only(path="two_hosts", servers=None)
def test_a_version_crosses_the_network_once_and_only_if_asked(job):
    me, nbytes = psvar.worker_id(), 1 << 20
    for number, asks in enumerate([False, True, True]):
        before = psvar.stats()["network_bytes_sent"]
        if me == 0:
            psvar.publish(np.full(nbytes, number, np.uint8))
        psvar.barrier()
        for _ in range(2 * asks):
            assert psvar.latest()[1].nbytes == nbytes
        psvar.barrier()
        sent = psvar.allreduce(psvar.stats()["network_bytes_sent"] - before)
        assert round(sent / nbytes, 1) == asks


@pytest.mark.only(path="shared_memory")
def test_memory_stays_level_however_far_a_reader_lags(job):
    signals = Signals()
    if psvar.worker_id() > 0:
        psvar.latest()
        signals.wait(0)
        assert number_in(psvar.latest()[1]) == 200
        return
    for number in range(1, 201):
        psvar.publish(version_of(number, size=9))
    slots = psvar._current._context.session.rank.versions.slots["params"]
    assert len(slots._mapped) <= job.workers + 1
    signals.release_all()


def test_a_name_that_nobody_publishes_gives_none(job):
    assert psvar.latest("typo", timeout=0) is None
    if psvar.worker_id() < 2:
        assert psvar.latest("typo", timeout=[None, 3600][psvar.worker_id()]) is None


def test_a_misspelt_name_gets_the_published_ones(job, caplog):
    if psvar.worker_id() == 0:
        psvar.publish(np.zeros(1), "weights")
    else:
        psvar.latest("weights")
        assert psvar.latest("wieghts") is None
        assert "The job has 'weights'" in caplog.text


def test_a_second_publisher_and_another_structure_name_both_sides(job):
    me = psvar.worker_id()
    if me == 0:
        psvar.publish({"w": np.zeros(2)})
    psvar.barrier()
    if me == 0:
        sides = r"worker 0 .* with tree/w of shape \(2,\).*versions.py:\d+.* but worker 0 .*\(3,\)"
        with pytest.raises(psvar.MismatchError, match=sides):
            psvar.publish({"w": np.zeros(3)})
        assert psvar.publish({"w": np.ones(2)}) == 2
    else:
        with pytest.raises(
            psvar.MismatchError, match=rf"worker 0 .*versions.py:\d+.* worker {me} "
        ):
            psvar.publish({"w": np.zeros(2)})
        with pytest.raises(psvar.MismatchError, match=r"float64.* passed out .*float32"):
            psvar.latest(out={"w": np.zeros(2, np.float32)})
    psvar.barrier()
    assert psvar.latest()[1]["w"].tolist() == [1, 1]


def test_bad_arguments_are_refused(job):
    calls = {
        "after=-1": lambda: psvar.latest(after=-1),
        "timeout='1'": lambda: psvar.latest(timeout="1"),
        "does not pickle": lambda: psvar.publish({"note": lambda: 0}),
        "count or a sequence, not {": lambda: psvar.tasks({1, 2}),
        "count or a sequence, not <gen": lambda: psvar.tasks(n for n in range(2)),
        "count or a sequence, not -1": lambda: psvar.tasks(-1),
        "Pass its state_dict": lambda: psvar.publish(argparse.Namespace(state_dict=dict)),
        "is a dict": lambda: psvar.constant({"a": [1]}, "c", root=psvar.worker_id()),
        "root=9": lambda: psvar.constant([1], "c", root=9),
    }
    for text, call in calls.items():
        with pytest.raises(psvar.UsageError, match=text):
            call()


@pytest.mark.every_setup
def test_a_constant_is_made_once_and_outlives_the_job(setup):
    def main():
        def make():
            assert psvar.worker_id() == 1
            return np.arange(60_000.0).reshape(200, 300).T

        noise, empty = psvar.constant(make, "noise", root=1), psvar.constant([], "empty")
        with pytest.raises(ValueError, match="read-only"):
            noise[0] = 1
        with pytest.raises(psvar.UsageError, match="already declared"):
            psvar.constant(make, "noise", root=1)
        assert empty.shape == (0,)
        return noise

    if (noise := setup.run(main, observers=1)) is not None:
        np.testing.assert_array_equal(noise, np.arange(60_000.0).reshape(200, 300).T)


def test_a_constant_whose_root_leaves_is_an_error(setup):
    def main():
        if psvar.worker_id() > 0:
            with pytest.raises(psvar.DeadlockError, match=r"constant/noise.*has left the job"):
                psvar.constant(None, "noise")

    setup.run(main)


@pytest.mark.every_setup
def test_each_task_is_given_once(job):
    for items in (200, [f"run {n}" for n in range(9)], np.eye(3), ()):
        mine = [np.asarray(item).tolist() for item in psvar.tasks(items)]
        expected = range(items) if isinstance(items, int) else np.asarray(items).tolist()
        assert sorted(item for each in psvar.allgather(mine) for item in each) == sorted(expected)
    assert psvar.stats()["steps"] == 0


@pytest.mark.only(servers=None)
def test_tasks_flow_while_worker_0_computes_in_python(job):
    comm = psvar.worker_comm()
    loop = psvar.tasks(50)
    if psvar.worker_id() == 0:
        others, deadline = comm.Ibarrier(), time.monotonic() + 60
        while not others.Test():
            sum(range(200_000))
            assert time.monotonic() < deadline
        assert list(loop) == []
    else:
        list(loop)
        comm.Ibarrier().Wait()


@pytest.mark.parametrize("wrap", [iter, enumerate])
def test_a_resumable_loop_over_tasks_is_refused(job, tmp_path, wrap):
    path = psvar.broadcast(tmp_path)
    with pytest.raises(psvar.UsageError, match="takes its items from"):
        next(psvar.resumable(wrap(psvar.tasks(100)), path))


def test_tasks_may_lie_within_a_pass_or_within_its_iterable(job, tmp_path):
    def totals():
        for _ in range(3):
            yield psvar.allreduce(sum(psvar.tasks(10)))

    for total in psvar.resumable(totals(), psvar.broadcast(tmp_path), every=2):
        assert total == psvar.allreduce(sum(psvar.tasks(10))) == 45


@pytest.mark.parametrize("kind", ["list", "deque", "objects", "torch", "dataclass", "namespace"])
def test_task_lists_in_another_order_differ(job, kind):
    makers = {"list": list, "deque": collections.deque, "objects": lambda x: np.array(x, object)}
    makers["dataclass"] = lambda x: list(map(dataclasses.make_dataclass("Trial", ["seed"]), x))
    makers["namespace"] = lambda x: [argparse.Namespace(seed=seed) for seed in x]
    make = makers.get(kind) or pytest.importorskip("torch").tensor
    with pytest.raises(psvar.MismatchError, match="other items"):
        list(psvar.tasks(make([11, 1] if psvar.worker_id() == 1 else [1, 11])))
        psvar.barrier()


def test_a_published_name_does_not_hide_a_variable_that_is_never_declared(setup):
    def main():
        if psvar.worker_id() == 0:
            psvar.publish(0)
        else:
            with pytest.raises(psvar.DeadlockError, match="will never declare it"):
                psvar.shared(np.zeros(2), "params")

    setup.run(main)


@pytest.mark.parametrize("odd", [[1, 2, 3, 4], [1, 3, 2]], ids=["longer", "shuffled"])
def test_unequal_task_lists_name_both_sides(job, odd):
    with pytest.raises(
        psvar.MismatchError, match=r"worker \d .* items at .*but worker \d .* items at"
    ):
        list(psvar.tasks(odd if psvar.worker_id() == 1 else [1, 2, 3]))
        psvar.barrier()


@pytest.mark.every_setup
def test_a_version_carries_text_and_other_objects_of_changing_length(job):
    def state(mode):
        return {"w": np.full(LARGE, len(mode)), "extra": {"mode": mode, "seen": {len(mode)}}}

    for version, mode in enumerate(["warm", "main" * 500]):
        if psvar.worker_id() == 0:
            psvar.publish(state(mode))
        out = state("")
        for _, tree in (psvar.latest(after=version), psvar.latest(after=version, out=out)):
            assert (tree["extra"], tree["w"][-1]) == (state(mode)["extra"], len(mode))
        assert tree["w"] is out["w"]
        psvar.barrier()
    if psvar.worker_id() == 0:
        with pytest.raises(psvar.UsageError, match=r"'tree/extra/mode'.* have grown"):
            psvar.publish(state("x" * 10_000))


class Shard:
    def __init__(self, number):
        self.number, self.own_seed = number, random.SystemRandom().random()


@pytest.mark.parametrize("make", [Shard, lambda n: [lambda: n], lambda n: frozenset([n, "x"])])
def test_tasks_over_objects_need_one_order_but_may_hold_what_is_their_own(setup, make):
    def main():
        done, items = np.zeros(8), list(map(make, range(8)))
        for item in psvar.tasks(items):
            done[items.index(item)] += 1
        assert psvar.allreduce(done).tolist() == [1] * 8
        with pytest.raises(psvar.MismatchError, match="8 other items"):
            list(psvar.tasks(items[:: -1 if psvar.worker_id() == 1 else 1]))
            psvar.barrier()

    setup.run(main)
