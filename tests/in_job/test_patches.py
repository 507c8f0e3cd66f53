"""What has not changed does not travel."""

import tracemalloc

import numpy as np
import pytest
from helpers import Signals

import psvar
from psvar._data import patches

SIZE = 300_001


@pytest.fixture(autouse=True)
def usual_chunks(setup, monkeypatch):
    monkeypatch.delenv("_PSVAR_SIZES")


def traffic(call):
    """Its result, and the most bytes that any worker's rank has sent and received meanwhile."""

    def so_far():
        psvar.barrier()
        stats = psvar.stats()
        psvar.barrier()
        return stats["network_bytes_sent"] + stats["network_bytes_received"]

    before, result = so_far(), call()
    return result, psvar.allreduce(so_far() - before, "max")


def changes(workers, step, share, size=SIZE):
    rng = np.random.default_rng(step)
    return rng.integers(1, 9, (workers, size)) * (rng.random((workers, size)) < share)


@pytest.mark.every_setup
@pytest.mark.only(path="two_hosts")
def test_a_sync_moves_only_the_changes_in_both_directions(job):
    for dtype, parts in ("int32", 1), ("float16", 1), ("float64", 7):
        total = np.random.default_rng(0).integers(1, 99, SIZE).astype(dtype)
        pieces = np.array_split(own := total.copy(), parts)
        variables = [psvar.shared(piece, f"{dtype} {n}") for n, piece in enumerate(pieces)]
        psvar.barrier()
        for step, share in enumerate([0.002, 0.002, 1, 0.002, 0.002, 0.1, 0, 0]):
            all_changes = changes(job.workers, step, share).astype(dtype)
            own += all_changes[psvar.worker_id()]
            total += all_changes.sum(axis=0, dtype=dtype)
            _, moved = traffic(lambda: psvar.sync(*variables, barrier=True))  # noqa: B023
            assert own.tobytes() == total.tobytes()
            if step in (1, 4, 7):  # outside sync mode a server first needs a record of its answer
                assert 0 < moved < own.nbytes / 15
            elif share == 1:
                assert moved > own.nbytes / 5


@pytest.mark.only(path="two_hosts", servers=None)
def test_an_average_of_arrays_that_are_mostly_zero_moves_only_the_rest(job):
    for size in 10_000, SIZE:
        arrays = -changes(job.workers, 0, 0.002, size).astype(np.float32)
        mean, moved = traffic(lambda: psvar.average(arrays[psvar.worker_id()]))  # noqa: B023
        assert mean.tobytes() == (-(-arrays).mean(axis=0)).tobytes()
        assert 0 < moved < mean.nbytes / 10


@pytest.mark.only(mode="sync", path="two_hosts", servers=None)
def test_a_host_that_declares_a_variable_after_a_step_gets_all_of_it(job):
    start = np.arange(SIZE, dtype=np.float64)
    if psvar.worker_id() == 0:
        variable = psvar.shared(start.copy(), "W")
        variable[::1000] += 1
    psvar.sync()
    if psvar.worker_id():
        variable = psvar.shared(np.zeros(SIZE), "W")
    variable[1::1000] += 1
    psvar.sync()
    start[::1000] += 1
    start[1::1000] += job.workers
    np.testing.assert_array_equal(variable.value, start)


@pytest.mark.only(path="two_hosts", servers=None)
def test_a_host_that_has_an_earlier_version_gets_only_the_difference(job):
    weights = np.random.default_rng(0).normal(size=SIZE).astype(np.float16)

    def hand_on():
        if psvar.worker_id() == 0:
            psvar.publish({"w": weights * 0})  # which no reader sees
            psvar.publish({"w": weights})
        psvar.barrier()
        return psvar.latest()[1]["w"]

    for step, share in enumerate([0, 0.01, 0.01, 1, 0.01, 0]):
        weights += changes(1, step, share)[0]
        got, moved = traffic(hand_on)
        assert got.tobytes() == weights.tobytes()
        assert moved > got.nbytes if step in (0, 3) else moved < got.nbytes / 20


@pytest.mark.only(mode="sync", path="two_hosts", servers=None)
def test_a_sum_of_half_floats_goes_as_those_only_if_that_is_exact(job):
    variable = psvar.shared(np.zeros(SIZE, np.float16), "W")
    total, moved = np.zeros(SIZE, np.float16), []
    for step, working in enumerate([[1, 0, 1, 0], [1, 1, 1, 1]]):
        rng = np.random.default_rng(step)
        values = (total + rng.normal(size=(4, SIZE)) * np.c_[working]).astype(np.float16)
        variable[...] = values[psvar.worker_id()]
        moved.append(traffic(psvar.sync)[1])
        first, second = (values - total).astype(np.float32).reshape(2, 2, SIZE).sum(axis=1)
        total = (total + (first + second)).astype(np.float16)
        np.testing.assert_array_equal(variable.value, total)
    assert moved[0] < 0.7 * moved[1]


@pytest.mark.only(mode="sync", path="two_hosts", servers=None)
def test_a_fetch_does_not_disturb_a_neighbour_that_reads_the_hosts_copy(job, monkeypatch):
    start, signals, read = changes(1, 0, 0.002)[0], Signals(), patches.read

    def read_with_a_pause(data, *arguments):
        monkeypatch.setattr(patches, "read", read)
        data[...] = 0  # as `read` begins with the background
        signals.release(2)
        signals.wait(2)
        read(data, *arguments)

    if psvar.worker_id() == 3:
        psvar.barrier()
        monkeypatch.setattr(patches, "read", read_with_a_pause)
    variable = psvar.shared(start.copy(), "W")
    if psvar.worker_id() != 3:
        psvar.barrier()
    if psvar.worker_id() == 2:
        signals.wait(3)
        variable.pull()
        signals.release(3)
    psvar.barrier()
    np.testing.assert_array_equal(variable.value, start)


@pytest.mark.only(mode="async", path="two_hosts", servers=None)
def test_a_server_keeps_one_answer_for_a_variable_whichever_others_come_with_it(job):
    variables = [psvar.shared(np.ones(4000), str(n)) for n in range(24)]
    rng = np.random.default_rng(0)
    tracemalloc.start()
    try:
        for _ in range(30):
            chosen = [variables[n] for n in rng.permutation(24)[:12]]
            for _ in range(2):
                chosen[0][0] += 1
                psvar.sync(*chosen)
        psvar.barrier()
        arrays = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        )
    finally:
        tracemalloc.stop()
    assert sum(each.size for each in arrays.traces) < 3 * 24 * variables[0].value.nbytes
    psvar.sync(barrier=True)
    assert sum(each.value.sum() - 4000 for each in variables) == 60 * job.workers
