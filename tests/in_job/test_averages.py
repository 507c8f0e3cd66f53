"""average."""

import collections

import numpy as np
import pytest
from helpers import Signals, assert_all, counters, lag_behind, triangle
from numpy.testing import assert_allclose, assert_array_equal
from setups import LARGE, SMALL, STALENESS

import psvar

Pair = collections.namedtuple("Pair", "left right")


def noise(worker, size=LARGE, dtype=np.float32):
    return np.random.default_rng(worker).standard_normal(size).astype(dtype)


@pytest.mark.every_setup
def test_all_get_the_same_bits_of_the_weighted_mean_however_the_call_is_made(job):
    me, workers = psvar.worker_id(), range(job.workers)
    for size in (0, SMALL, LARGE):
        mine, weight = noise(me, size), 0.3 + me
        mean = psvar.average(mine, weight=weight)
        exact = np.average([noise(w, size) for w in workers], 0, [0.3 + w for w in workers])
        assert_allclose(mean, exact, atol=1e-6)
        assert_array_equal(mine, noise(me, size))
        later = psvar.average(mine, weight=weight, wait=False).wait()
        assert psvar.average(mine, weight=weight, inplace=True) is mine
        assert len({each.tobytes() for each in [*psvar.allgather(mean), later, mine]}) == 1


def test_a_tree_keeps_its_structure_and_kinds_and_integers_give_floats(job):
    me, mean = psvar.worker_id(), (job.workers - 1) / 2
    items = [
        ("loss", 0.0 if me == 0 else me),
        ("scalar", np.float32(me)),
        ("pair", Pair(np.full((2, 3), me, np.float16).T, [None, np.arange(2) * 0 + me])),
        ("complex", np.array(1j * me, np.complex64)),
        ("swapped", np.full(2, me, ">f8")),
    ]
    tree = dict(items[:: -1 if me % 2 else 1])
    result = psvar.average(tree)
    assert list(result) == list(tree)
    assert (result["loss"], type(result["loss"])) == (mean, float)
    assert (result["scalar"], type(result["scalar"])) == (mean, np.float32)
    assert_array_equal(result["pair"].left, np.full((3, 2), mean, np.float16), strict=True)
    assert result["pair"].right[0] is None
    assert_array_equal(result["pair"].right[1], np.full(2, mean), strict=True)
    assert_array_equal(result["complex"], np.array(1j * mean, np.complex64), strict=True)
    assert result["swapped"].tolist() == [mean] * 2
    assert psvar.average({}) == {}
    assert psvar.average(np.frombuffer(np.float64(me).tobytes())).tolist() == [mean]  # read-only


def test_an_idle_workers_zero_meets_numbers_of_any_width(job):
    for _ in range(3):
        loss = [0, np.float32(1.5), np.array(1.5, "f2"), 1.5][psvar.worker_id()]
        mean = psvar.average(loss, weight=int(loss > 0))
        assert repr(mean) == repr(loss or 1.5)


def test_in_place_reaches_arrays_of_any_layout(job):
    grid = np.full((LARGE, 3), float(psvar.worker_id()))
    psvar.average([grid[:, 0], grid[:, 2]], inplace=True)
    assert_array_equal(
        grid, [[(job.workers - 1) / 2, psvar.worker_id(), (job.workers - 1) / 2]] * LARGE
    )


@pytest.mark.every_setup
def test_a_loop_gives_each_call_its_own_result(job):
    means = []
    for step in range(12):
        lag_behind(0 if step == 6 else None)
        mine = np.full(LARGE, float(step + psvar.worker_id()))
        weight = 0 if step == 9 and psvar.worker_id() else 1
        means.append(psvar.average(mine, weight=weight, inplace=step % 2 == 0))
    for step, mean in enumerate(means):
        assert_array_equal(mean, step + (step != 9) * (job.workers - 1) / 2)


def test_it_is_no_barrier_and_no_step(job):
    variables = counters()
    for variable in variables:
        variable.push(np.ones(variable.shape))
        variable += 1
    before = psvar.stats()
    psvar.average(1.0)
    assert [psvar.stats()[key] for key in ("steps", "clock")] == [before["steps"], before["clock"]]
    assert_all(variables, 1)
    psvar.sync(barrier=True)
    assert_all(variables, 2 * job.workers)


def test_a_weight_of_0_adds_nothing_and_with_no_weight_each_keeps_its_own(job):
    me = psvar.worker_id()
    mine = np.full(LARGE, np.nan if me else 7.0)
    assert_array_equal(psvar.average(mine, weight=int(me == 0)), 7)
    own = psvar.average({"n": me, "a": np.full(LARGE, me)}, weight=0)
    assert own["n"] == me
    assert_array_equal(own["a"], np.full(LARGE, float(me)), strict=True)


@pytest.mark.every_setup
def test_numbers_go_on_without_workers_in_a_barrier_or_gone(job):
    me, last = psvar.worker_id(), job.workers - 1
    for epoch in range(2):
        for step in range(me + 1):
            mean = psvar.average({"loss": me, "0-d": np.array(float(me))})
            assert mean == dict.fromkeys(mean, (step + last) / 2)
        if epoch == 0:
            psvar.barrier()


@pytest.mark.every_setup
def test_several_are_under_way_beside_steps_and_keep_their_inputs(job):
    me, variables = psvar.worker_id(), counters()
    mine, handles = np.empty(LARGE), []
    if me % 2:
        psvar.sync()
    for number in range(3):
        mine[...] = number * (me + 1)
        handles.append(psvar.average(mine, name=f"call {number}", wait=False))
    if not me % 2:
        psvar.sync()
    for number, handle in reversed(list(enumerate(handles))):
        assert_array_equal(handle.wait(), number * triangle(job.workers) / job.workers)
        assert handle.wait() is handle.wait()
    assert_all(variables, 0)


def test_it_goes_on_while_its_worker_computes(job):
    signals, handle = Signals(), psvar.average(np.ones(LARGE), wait=False)
    if psvar.worker_id() == 1:
        handle.wait()
        signals.release_all()
    else:
        signals.wait(1)
    psvar.shutdown()
    assert_array_equal(handle.wait(), 1)


def test_bad_input_is_refused_and_the_job_goes_on(job):
    array = np.ones(4)
    for tree, options, cause in [
        ({"tag": "text"}, {}, "'tree/tag' is a str"),
        (np.array(["a"]), {}, "has dtype <U1"),
        ([np.ma.array([1.0])], {}, "masked"),
        (1.0, {"weight": -1}, "weight=-1"),
        (1.0, {"name": 3}, "name=3"),
        ([array, 1.0], {"inplace": True}, "leaf 'tree/1' is none"),
        (np.arange(3), {"inplace": True}, "of floats"),
        (np.broadcast_to(1.0, 3), {"inplace": True}, "writable"),
        ([array[:3], array[2:]], {"inplace": True}, "share memory"),
    ]:
        with pytest.raises(psvar.UsageError, match=cause):
            psvar.average(tree, **options)
    assert psvar.average(2) == 2


def assert_all_raise(setup, main, error, match):
    def worker():
        with pytest.raises(error, match=match):
            main(psvar.worker_id() == 1)

    setup.run(worker)


@pytest.mark.parametrize(
    ("odd", "name", "match"),
    [
        ({"w": np.ones((3, 2))}, None, r"tree/w of shape \(2, 3\).*test_averages.py.*\(3, 2\)"),
        ({"w": np.ones((2, 3), "f4")}, None, "dtype float64.*dtype float32"),
        ({"w": np.ones((2, 3)), "b": 1}, None, "without tree/b.*with tree/b"),
        ({"w": np.ones((2, 3))}, "loss", "name='loss'"),
    ],
    ids=["shape", "dtype", "structure", "name"],
)
def test_another_call_is_a_mismatch(setup, odd, name, match):
    def main(is_odd):
        psvar.average(odd if is_odd else {"w": np.ones((2, 3))}, name=name if is_odd else None)

    assert_all_raise(setup, main, psvar.MismatchError, match)


def test_unnamed_calls_on_different_lines_never_meet(setup):
    def main(is_odd):
        for _ in range(2 + is_odd):
            psvar.average(100.0)
        psvar.average(0.5)

    assert_all_raise(setup, main, psvar.MismatchError, r"name='test_averages.py:\d+'.*same name=")


@pytest.mark.parametrize("leaves", [False, True])
def test_arrays_do_not_go_on_without_a_worker(setup, leaves):
    def main():
        is_odd = psvar.worker_id() == 1
        if not (is_odd and leaves):
            with pytest.raises(psvar.DeadlockError, match=r"worker 1 .*syncs, with weight=0"):
                psvar.barrier() if is_odd else psvar.average({"loss": 1, "w": np.ones(1)})

    setup.run(main)


@pytest.mark.every_setup
def test_what_one_worker_refuses_raises_on_all_and_shifts_nothing(job):
    me = psvar.worker_id()
    for wait in (True, False):
        for step in range(6):
            bad = step == 4 and me == 1
            try:
                mean = psvar.average(np.full(LARGE, step), weight=-1 if bad else 1, wait=wait)
                assert_array_equal(mean if wait else mean.wait(), step)
                assert step != 4
            except psvar.UsageError as error:
                assert step == 4
                assert "weight=-1" in str(error)


@pytest.mark.every_setup
def test_it_merges_no_overlapped_sync(job):
    variables, is_first = counters(), psvar.worker_id() == 0
    for variable in variables:
        variable += 1
    handle = psvar.sync(wait=False) if is_first else None
    for step in range(3):
        assert psvar.average(np.full(2, float(step))).tolist() == [step] * 2
    if is_first:
        psvar.publish(np.ones(1))
        assert list(psvar.tasks(0)) == []
        assert psvar.latest()[0] == 1
        assert_all(variables, 1)
        handle.wait()
    else:
        psvar.latest()
        assert list(psvar.tasks(0)) == []
        psvar.sync()
    psvar.sync(barrier=True)
    assert_all(variables, job.workers)


def test_a_mismatch_that_nobody_waits_for_is_raised_at_the_end(setup):
    def main(is_odd):
        psvar.average(np.ones(1 + is_odd), wait=False)
        psvar.shutdown()

    assert_all_raise(setup, main, psvar.MismatchError, "shape")


@pytest.mark.only(mode=("sync", "stale"))
def test_a_worker_that_waits_in_it_holds_its_clock(setup):
    def main(is_odd):
        for _ in range((STALENESS + 1) * is_odd):
            psvar.step()
        psvar.average(1.0)

    cause = "can never return .* worker 1 .* has not called it, and is waiting for all workers"
    assert_all_raise(setup, main, psvar.DeadlockError, cause)
