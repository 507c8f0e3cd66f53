"""allreduce, broadcast and allgather."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from helpers import counters, lag_behind, triangle
from numpy.testing import assert_array_equal
from setups import LARGE

import psvar


def test_allreduce_of_numbers(job):
    mine, workers = psvar.worker_id() + 1, job.workers
    totals = {"sum": triangle(workers), "mean": (workers + 1) / 2, "min": 1, "max": workers}
    for op, expected in totals.items():
        result = psvar.allreduce(mine, op)
        assert (result, type(result)) == (expected, type(expected))
    assert psvar.allreduce(0.25) == workers / 4


def test_allreduce_of_arrays(job):
    def array_of(worker):
        return np.random.default_rng(worker).integers(99, size=(LARGE, 2)).astype(np.float32).T * 12

    mine, everyones = array_of(psvar.worker_id()), [array_of(w) for w in range(job.workers)]
    for op in ("sum", "mean", "min", "max"):
        expected = getattr(np, op)(everyones, axis=0)
        assert_array_equal(psvar.allreduce(mine, op), expected, strict=True)
    assert_array_equal(mine, array_of(psvar.worker_id()))


def test_broadcast_of_numbers_arrays_and_json_like_data(job):
    root = job.workers - 1
    is_root = psvar.worker_id() == root
    for data in (7, 2.5, "naïve", None, {"lr": [0.1, 0.01], "resume": True, "tag": None}):
        assert psvar.broadcast(data if is_root else "ignored", root) == data
    array = np.arange(2 * LARGE, dtype=np.int32).reshape(2, LARGE).T
    assert_array_equal(psvar.broadcast(array if is_root else None, root), array, strict=True)
    assert psvar.broadcast(psvar.worker_id()) == 0


def test_allreduce_of_a_dict_keeps_each_kind(job):
    me, workers = psvar.worker_id(), job.workers
    items = [("big", 2**70), ("loss", me or 0.5), ("by class", {"hits": np.full(LARGE, me, "i1")})]
    mine = dict(items[:: -1 if me % 2 else 1])
    totals = psvar.allreduce(mine)
    assert list(totals) == list(mine)
    assert (totals["big"], totals["loss"]) == (workers * 2**70, triangle(workers - 1) + 0.5)
    assert_array_equal(
        totals["by class"]["hits"], np.full(LARGE, triangle(workers - 1)), strict=True
    )
    assert psvar.allreduce({"a": me, "b": -me}, "max") == {"a": workers - 1, "b": 0}
    assert psvar.allreduce({"a": me}, "mean") == {"a": (workers - 1) / 2}
    assert psvar.allreduce({"a": np.ones(2)}, "mean")["a"].tolist() == [1, 1]


def test_allreduce_gives_back_the_kinds_that_it_was_given(job):
    n = job.workers
    for mine, total in [
        ([1, 0.5], [n, n / 2]),
        ((True, [2, (3,)], None), (n, [2 * n, (3 * n,)], None)),
        (np.float32(0.5), np.float32(n / 2)),
        ([np.int8(100), np.bool_(True)], [np.int64(100 * n), np.int64(n)]),
        ([np.ones(2, "f4"), 1], [np.full(2, n, "f4"), n]),
        ([], []),
    ]:
        assert repr(psvar.allreduce(mine)) == repr(total)
    assert repr(psvar.allreduce(np.int8(3), "mean")) == repr(np.float64(3))
    assert repr(psvar.allreduce(np.int8(3), "max")) == repr(np.int8(3))
    assert psvar.allreduce(0.5 if psvar.worker_id() else np.int8(1)) == (n + 1) / 2


@pytest.mark.only(path="shared_memory")
def test_lone_torch_tensors_stay_tensors(job):
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        mine = torch.ones(3, dtype=dtype)
        torch.testing.assert_close(psvar.allreduce(mine), mine * job.workers)
        torch.testing.assert_close(psvar.broadcast(mine), mine)
    assert psvar.allreduce(torch.tensor(2**31 - 1, dtype=torch.int32)) == (2**31 - 1) * job.workers


@pytest.mark.every_setup
def test_an_integer_sum_is_widened_or_raises_before_it_wraps(job):
    me, n = psvar.worker_id(), job.workers
    for dtype in (np.int32, np.uint32):
        assert psvar.allreduce(np.full(LARGE, 2 * 10**9, dtype)).tolist() == [2 * 10**9 * n] * LARGE
    extremes = {np.int64: [2**63 - 1, -(2**63)], np.uint64: [2**64 - 1, 0]}
    for dtype, ends in extremes.items():
        outcomes = []
        for others in ([0, 0], [0, 0], [0, 0], [1, 0], [0, 0]):  # a loop, which is replayed
            mine = ends if me == 1 and len(outcomes) > 1 else others
            try:
                outcomes.append(psvar.allreduce(np.array(mine, dtype)).tolist())
            except psvar.UsageError as error:
                outcomes.append("does not fit" in str(error))
        assert outcomes == [[0, 0], [0, 0], ends, True, ends]
    with pytest.raises(psvar.UsageError, match="does not fit int64"):
        psvar.allreduce({"n": 1, "a": np.array([-(2**63) if me else -1]), "f": np.ones(2)})


@pytest.mark.every_setup
def test_what_one_worker_refuses_raises_on_all_and_shifts_nothing(job):
    variable, table = (
        psvar.shared(np.zeros(2), "W", optimizer=psvar.optim.SGD(1)),
        psvar.table("E", (2,)),
    )
    calls = {
        "pickle": lambda x: psvar.broadcast(x, root=1),
        "does not pickle": lambda x: psvar.allgather(x)[1],
        "function": lambda x: psvar.allreduce(x, "max"),
        "variable 'W'": lambda x: variable.assign(x, root=1) or variable.value,
        "lr=": lambda x: psvar.set_learning_rate(x if callable(x) else 1) or x,
        "table 'E'": lambda x: table.assign([0, 1], x, root=1) or table.pull(),
    }
    for cause, call in calls.items():
        for step in range(5):
            good = np.full(2, float(step))
            if step == 3:
                with pytest.raises(psvar.UsageError, match=cause):
                    call((lambda: 0) if psvar.worker_id() == 1 else good)
            else:
                assert_array_equal(call(good), good)


def test_assign_refuses_rows_of_other_workers_that_it_would_drop(job):
    me, table = psvar.worker_id(), psvar.table("E", (8,))
    with pytest.raises(psvar.UsageError, match=r"worker 1 gave assign.* other rows.*use put"):
        table.assign([2 * me, 2 * me + 1], [1, 1])
    assert not table.pull().any()
    table.assign([[0, 1], None, [1, 0], []][me], [5, 6] if me == 0 else None)
    assert table.pull([0, 1]).tolist() == [5, 6]


def test_broadcast_of_whatever_pickles(job):
    settings = Namespace(out=Path("runs/1"), sizes={2, 3}, names=np.array(["a", None]))
    heard = psvar.broadcast(settings if psvar.worker_id() == 0 else None)
    assert (heard.out, heard.sizes, heard.names.tolist()) == (settings.out, {2, 3}, ["a", None])


@pytest.mark.every_setup
def test_allgather_of_unequal_lengths(job):
    def predictions(worker):
        return np.arange(worker * LARGE, dtype=np.float32)

    gathered = psvar.allgather(predictions(psvar.worker_id()))
    for worker, array in zip(range(job.workers), gathered, strict=True):
        assert_array_equal(array, predictions(worker), strict=True)
    assert psvar.allgather(psvar.worker_id() or None) == [None, *range(1, job.workers)]


@pytest.mark.every_setup
@pytest.mark.parametrize("size", [4097, 20_001, 600_001])
def test_allgather_of_several_large_parts_from_some(job, size):
    def parts(worker):
        rng = np.random.default_rng(worker)
        return [rng.integers(256, size=size + n, dtype=np.uint8) for n in range((worker + 2) % 3)]

    for _ in range(2):  # the second is a replay
        gathered = psvar.allgather(parts(psvar.worker_id()))
        for worker, arrays in zip(range(job.workers), gathered, strict=True):
            assert list(map(bytes, arrays)) == list(map(bytes, parts(worker)))


def test_calls_on_different_lines_match_by_name(job):
    if psvar.worker_id() == 0:
        total = psvar.allreduce(10, name="total")
        choice = psvar.broadcast("this one", name="choice")
    else:
        total = psvar.allreduce(1, name="total")
        choice = psvar.broadcast(None, name="choice")
    assert (total, choice) == (10 + job.workers - 1, "this one")


@pytest.mark.parametrize("collective", ["allreduce", "broadcast", "allgather"])
def test_a_collective_is_a_barrier(job, collective):
    variables = counters()
    for _ in range(psvar.worker_id()):
        psvar.step()
    lag_behind(1)
    for variable in variables:
        variable.push(np.ones(variable.shape))
    getattr(psvar, collective)(0)
    for variable in variables:
        assert_array_equal(variable.pull(), job.workers)
