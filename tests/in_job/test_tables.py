"""Tables, wherever the layout of the job matters. ../test_tables_alone.py has the rest."""

import hashlib
import itertools
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import Signals, lag_behind, triangle, wait_for
from mpi4py import MPI
from numpy.testing import assert_array_equal
from setups import STALENESS, TIME_LIMIT

import psvar
from psvar._engine import table_worker

ROWS, WIDTH = 101, 3
ALL = np.arange(ROWS)
LAYOUTS = [("4", None), ("1", None), ("1,3", None), ("2", 2), ("4", 3)]  # Hosts and servers.


def both_kinds(dtype="float64", name="E", **options):
    tables = [psvar.table(f"{name} {n}", (n, WIDTH), dtype, **options) for n in (ROWS, None)]
    psvar.barrier()
    return tables


def push(tables, amount, rows=ALL):
    for table in tables:
        table.push(rows, np.full((len(rows), WIDTH), amount, table.dtype))


def assert_rows(tables, expected, rows=ALL):
    for table in tables:
        assert_array_equal(table.pull(rows), expected)


def batch(worker, step):
    """Rows with repeats, and a delta whose sums are exact. Some batches are empty."""
    rng = np.random.default_rng([worker, step])
    rows = rng.integers(ROWS, size=rng.choice([0, 1, 40, 300]))
    return rows, rng.integers(1, 9, (len(rows), WIDTH)).astype(float)


def total_of(workers, steps):
    total = np.zeros((ROWS, WIDTH))
    for worker in workers:
        for step in range(steps):
            np.add.at(total, *batch(worker, step))
    return total


def train_against_numpy(mode, shape, keys):
    me, workers, steps = psvar.worker_id(), range(psvar.num_workers()), 6
    others = [worker for worker in workers if worker != me]
    lag = {"sync": 0, "stale": STALENESS, "async": steps}[mode]
    table = psvar.table(str(shape), shape, "float64")
    for clock in range(1, steps + 1):
        rows, delta = batch(me, clock - 1)
        table.push(keys[rows], delta)
        delta[:] = np.nan  # It is the caller's again.
        of_others = table.pull(keys) - total_of([me], clock)
        assert (of_others >= total_of(others, clock - lag)).all()
        assert (of_others <= total_of(others, clock if mode == "sync" else steps)).all()
    psvar.barrier()
    assert_array_equal(table.pull(keys), total_of(workers, steps))
    return table


def train_both_kinds(mode):
    fixed = train_against_numpy(mode, (ROWS, WIDTH), ALL)
    # Neighbours that a float could not tell apart, on both sides of the sign bit.
    keys = ALL.astype(np.uint64) + np.uint64(2**63 - 50)
    growing = train_against_numpy(mode, (None, WIDTH), keys)
    assert len(growing) == ROWS
    assert_array_equal(growing.keys(np.uint64), keys, strict=True)
    assert_array_equal(growing.pull(), fixed.pull(np.argsort(keys.view(np.int64))))


@pytest.mark.every_setup
def test_pulls_stay_within_their_modes_bounds_and_each_push_counts_once(job):
    train_both_kinds(job.mode)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(("hosts", "servers"), LAYOUTS[1:])
def test_the_same_on_uneven_hosts_and_several_dedicated_servers(monkeypatch, hosts, servers, mode):
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", hosts)
    psvar.run(lambda: train_both_kinds(mode), mode=mode, servers=servers, timeout=TIME_LIMIT)


def test_every_dtype_and_tables_with_fewer_rows_than_servers(job):
    names = ["float16", "float32", "complex64", "complex128", "int32", "int64"]
    amounts = {np.dtype(dtype): 3 for dtype in [*names, ml_dtypes.bfloat16]}
    amounts |= {np.dtype(np.int64): 2**60 + 1, np.dtype(np.complex64): 1 - 2j}
    tables = [psvar.table(str(dtype), (2,), dtype, init=1) for dtype in amounts]
    for table in tables:
        table.push([1], np.array([amounts[table.dtype]], table.dtype))
    psvar.barrier()
    for table in tables:
        expected = np.array([1, 1 + amounts[table.dtype] * job.workers], table.dtype)
        assert_array_equal(table.pull(), expected, strict=True)
    assert psvar.table("empty", (0, WIDTH)).pull().shape == (0, WIDTH)


def test_calls_of_megabytes(job):
    rows = np.random.default_rng(psvar.worker_id()).permutation(20_000)
    table = psvar.table("E", (None, 32))
    table.push(rows, np.broadcast_to(rows[:, None], (len(rows), 32)))
    psvar.barrier()
    assert (table.pull(rows) == job.workers * rows[:, None]).all()


@pytest.mark.only(mode="sync")
def test_a_sync_pull_never_sees_the_open_step_of_another_worker(job):
    tables, signals = both_kinds(), Signals()
    if psvar.worker_id() == 0:
        push(tables, 1)
        signals.release_all()
    else:
        signals.wait(0)
        assert_rows(tables, 0)
    psvar.step()
    assert_rows(tables, 1)


def test_a_push_never_waits_for_another_workers_code(job):
    tables, signals = both_kinds(), Signals()
    if psvar.worker_id() == 0:
        for _ in range(20):
            push(tables, 1)
        signals.release_all()
    else:
        signals.wait(0)
    psvar.barrier()
    assert_rows(tables, 20)


def test_workers_with_different_numbers_of_batches_train_tables_beside_a_variable(job):
    tables, bias = both_kinds(), psvar.shared(np.zeros(3), "bias")
    for _ in range(2 * psvar.worker_id()):
        push(tables, 1)
        bias += 1
        psvar.sync()
    psvar.sync(barrier=True)
    assert_rows(tables, 2 * triangle(job.workers - 1))
    assert_array_equal(bias.value, 2 * triangle(job.workers - 1))


@pytest.mark.only(mode=("sync", "stale"))
def test_workers_that_leave_send_their_pushes_and_go_on_serving(job):
    tables = both_kinds()
    push(tables, 1)
    if psvar.worker_id() == 1:
        for _ in range(STALENESS + 1):
            psvar.step()
        assert_rows(tables, job.workers)


@pytest.mark.only(mode="sync")
def test_sync_mode_gives_the_same_bits_on_all_workers_in_a_rerun_and_by_messages(
    setup, monkeypatch
):
    def main(late_worker):
        rng = np.random.default_rng(psvar.worker_id())
        tables = both_kinds("float32", init=psvar.normal(1))
        tables += both_kinds("float32", "Adam", reduce="mean", optimizer=psvar.optim.Adam(0.1))
        for _ in range(2):
            lag_behind(late_worker)
            for table in 2 * tables:
                delta = rng.standard_normal((200, WIDTH)) * 10.0 ** rng.integers(-2, 3)
                table.push(rng.integers(ROWS, size=200), delta)
            psvar.sync(weight=rng.random())
        digest = hashlib.sha256(b"".join(t.pull(ALL).tobytes() for t in tables)).hexdigest()
        assert psvar.broadcast(digest) == digest
        return digest

    first = setup.run(lambda: main(0))
    assert setup.run(lambda: main(setup.workers - 1)) == first
    if setup.path != "messages":
        monkeypatch.setenv("PSVAR_SHARED_MEMORY", "0")
        assert setup.run(lambda: main(1)) == first


@pytest.mark.every_setup
@pytest.mark.only(path=("shared_memory", "two_hosts"))
def test_compiled_and_numpy_ranks_grow_an_open_table_together(setup, monkeypatch):
    monkeypatch.setenv("PSVAR_FAST", str(MPI.COMM_WORLD.rank % 2))
    steps, extremes = 12, [-1, 0, -(2**63), 2**63 - 1, -1]

    def keys_of(worker, step):
        drawn = np.random.default_rng([worker, step]).integers(-(2**step), 2**step, 2**step)
        return np.concatenate([extremes, drawn * (2**51 + 1)])

    def main():
        table = psvar.table("E", (None, WIDTH), "float64", init=7, optimizer=psvar.optim.SGD(1))
        for step in range(steps):
            keys = keys_of(psvar.worker_id(), step)
            assert (table.pull(keys[::2]) >= 7).all()
            push([table], 1, keys)
        psvar.barrier()
        batches = itertools.starmap(keys_of, itertools.product(range(setup.workers), range(steps)))
        keys, counts = np.unique(np.concatenate(list(batches)), return_counts=True)
        assert_array_equal(table.keys(), keys)
        assert_array_equal(table.pull(), np.outer(7 + counts, np.ones(WIDTH)))

    setup.run(main)


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_many_open_tables_go_by_messages_before_the_mappings_run_out(setup, monkeypatch):
    monkeypatch.setattr(table_worker, "_MOST_MAPPINGS", 100)

    def mappings():
        return Path("/proc/self/maps").read_text().count("memfd:psvar")

    def main():
        for number in range(10):
            before = mappings()
            psvar.barrier()
            table = psvar.table(str(number), (None, WIDTH))
            push([table], 1)
            assert_rows([table], setup.workers)
            added = mappings() - before
            psvar.barrier()
        assert added <= 6, "its own index, keys, marks and rows, the headers, the outboxes' notes"

    setup.run(main)


def test_a_mean_divides_by_those_who_pushed_the_table_in_sync_mode_and_else_by_all(job):
    tables = both_kinds(reduce="mean")
    if psvar.worker_id() == 0:
        push(tables, 12)
    elif psvar.worker_id() == 2:
        push(tables, 12, rows=[])
    psvar.barrier()
    assert_rows(tables, 12 / (2 if job.mode == "sync" else job.workers))


@pytest.mark.only(mode="sync")
def test_a_mean_follows_the_weights_and_a_sum_does_not(job):
    me, means, sums = psvar.worker_id(), both_kinds(reduce="mean"), both_kinds(name="sum")
    push(means, [8, np.nan, 16, np.nan][me])
    push(sums, 1)
    psvar.sync(weight=[0.5, 0, 1.5, 0][me])
    assert_rows(means, 14)
    assert_rows(sums, job.workers)


def test_an_integer_mean_carries_the_remainder(job):
    tables = both_kinds("int32", reduce="mean")
    for step in range(1, job.workers + 1):
        push(tables, psvar.worker_id() == 0)
        psvar.barrier()
        assert_rows(tables, step // job.workers)
        psvar.barrier()


def test_assign_sets_the_roots_rows_over_earlier_pushes(job):
    tables, root = both_kinds(), job.workers - 1
    lag_behind(1)
    push(tables, 1)
    rows = [*range(50), 7]
    new = np.arange(100.0, 151)[:, None].repeat(WIDTH, 1)
    expected = np.full((ROWS, WIDTH), float(job.workers))
    expected[:50], expected[7] = new[:50], new[-1]
    for table in tables:
        table.assign(*((rows, new) if psvar.worker_id() == root else (None, None)), root=root)
        assert_rows([table], expected)


def test_a_prefetch_gives_what_a_pull_would_have_given_at_its_call(job):
    tables = both_kinds()
    lag_behind(1)
    push(tables, 1)
    early = [table.prefetch(ALL) for table in tables]
    assert psvar.stats()["steps"] == 1
    if psvar.worker_id() == 0:
        push(tables, 100)
        later = [table.prefetch(ALL[::-1]) for table in tables]
    psvar.barrier()
    for table in tables:
        table.assign(ALL, np.full((ROWS, WIDTH), -1))

    least = job.workers if job.mode == "sync" else 1
    may_see_more = job.mode != "sync" and psvar.worker_id() != 0
    for handle in early:
        assert least <= handle.result().min()
        assert handle.result().max() <= job.workers + 100 * may_see_more
    if psvar.worker_id() == 0:
        for handle in later:
            assert least + 100 <= handle.result().min() <= job.workers + 100


def test_many_prefetches_may_be_under_way_and_be_read_in_any_order_or_never(job):
    start = np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH)
    table = psvar.table("E", start.shape, init=start)
    handles = [(ALL[first::7], table.prefetch(ALL[first::7])) for first in range(20)]
    for rows, handle in reversed(handles):
        assert_array_equal(handle.result(), start[rows])
    table.prefetch(ALL)


@pytest.mark.every_setup
@pytest.mark.only(mode="async", servers=1)
def test_a_call_sends_one_request_to_a_server_or_none_through_shared_memory(job, untold_waits):
    fixed, growing = both_kinds()
    beside_server = {"shared_memory": [0, 1, 2], "two_hosts": [0], "messages": []}[job.path]
    rows = np.tile(ALL, 50)
    for table, worker in itertools.product((fixed, growing), range(job.workers)):
        if worker == psvar.worker_id():
            requests = int(worker not in beside_server)
            before = psvar.stats()
            push([table], 1, rows)
            table.prefetch(rows)
            after = psvar.stats()
            assert after["messages_sent"] - before["messages_sent"] == 2 * requests
            sent = after["network_bytes_sent"] - before["network_bytes_sent"]
            assert sent < 2 * ROWS * (WIDTH + 2) * 8, "repeated rows travel once"
        wait_for(psvar.worker_comm().Ibarrier())  # an early psvar.barrier would draw a veto from it
        psvar.barrier()


@pytest.mark.parametrize("shape", [(2**18,), (None,)], ids=["fixed", "open"])
def test_patterned_keys_spread_evenly(monkeypatch, shape):
    """Each server is a host, so what it sends is the rows that it holds."""
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", "1")
    count = 1024
    strides = [1, 2, 3, 4, 12, 256] + ([2**32, 2**52, 3 * 2**40] if shape[0] is None else [])

    def main():
        table, signals = psvar.table("E", (*shape, 16)), Signals()
        for stride in strides:
            psvar.barrier()
            before = psvar.stats()
            if psvar.worker_id() == 0:
                for worker in (1, 2, 3):
                    signals.wait(worker)
                table.pull(np.arange(count) * stride)
                signals.release_all()
            else:
                signals.release(0)
                signals.wait(0)
                sent = psvar.stats()["network_bytes_sent"] - before["network_bytes_sent"]
                assert sent == pytest.approx(count / 4 * 16 * 4, rel=0.2), f"stride {stride}"

    psvar.run(main, mode="async", timeout=TIME_LIMIT)


def test_a_large_call_sends_one_request_to_each_of_several_servers(monkeypatch, untold_waits):
    monkeypatch.setenv("PSVAR_SHARED_MEMORY", "0")

    def main():
        table, rows = psvar.table("E", (20_000, 32)), np.arange(20_000)
        for call in (lambda: table.push(rows, np.ones(table.shape)), lambda: table.prefetch(rows)):
            before = psvar.stats()["messages_sent"]
            call()
            assert psvar.stats()["messages_sent"] - before == 3

    psvar.run(main, mode="async", servers=3, timeout=TIME_LIMIT)


def test_starting_values_do_not_depend_on_the_layout(monkeypatch):
    def main():
        rows = np.random.default_rng().permutation(ROWS)
        tables = both_kinds("float32", "normal", init=psvar.normal(1))
        tables += both_kinds("float64", "uniform", init=psvar.uniform(-1, 1, seed=5))
        return np.array([table.pull(rows)[np.argsort(rows)] for table in tables])

    alone = psvar.run(main, comm=MPI.COMM_SELF)
    for hosts, servers in LAYOUTS:
        monkeypatch.setenv("PSVAR_PRETEND_HOSTS", hosts)
        psvar.run(lambda: assert_array_equal(main(), alone), servers=servers, timeout=TIME_LIMIT)


def test_worker_0_streams_its_array_and_the_others_wait_for_it(job):
    start = np.arange(2.0**20).reshape(-1, 8)  # Several blocks.
    lag_behind(0)
    mine = start if psvar.worker_id() == 0 else np.broadcast_to(-1.0, start.shape)
    table = psvar.table("E", start.shape, "float64", init=mine, optimizer=psvar.optim.Adagrad())
    assert_array_equal(table.pull(range(len(start) - 1, 0, -97)), start[:0:-97])


def test_a_declaration_unlike_worker_0s_is_refused_and_the_job_goes_on(job):
    agreed = {"shape": (ROWS, WIDTH), "optimizer": psvar.optim.SGD(1)}
    if psvar.worker_id() == 1:
        for change, sides in [
            ({"shape": (7, WIDTH)}, ["(7, 3)", "(101, 3)"]),
            ({"shape": (None, WIDTH)}, ["(None, 3)", "(101, 3)"]),
            ({"dtype": "float64"}, ["float64", "float32"]),
            ({"reduce": "mean"}, ["mean", "sum"]),
            ({"init": psvar.normal(0.5)}, ["normal", "constant"]),
            ({"optimizer": None}, ["optimizer=None", "SGD"]),
            ({"optimizer": psvar.optim.SGD(0.25)}, ["lr=0.25", "lr=1"]),
            ({"optimizer": psvar.optim.Adam(1)}, ["Adam", "SGD"]),
        ]:
            with pytest.raises(psvar.MismatchError, match="words") as error:
                psvar.table("words", **agreed | change)
            assert all(side in str(error.value) for side in sides)
        with pytest.raises(psvar.MismatchError, match="a table"):
            psvar.shared(np.zeros((ROWS, WIDTH), np.float32), "words")
    table = psvar.table("words", **agreed)
    push([table], 1)
    psvar.barrier()
    assert_rows([table], job.workers)


@pytest.mark.only(mode=("stale", "async"))
def test_a_mean_takes_no_weight_outside_sync_mode(job):
    tables = both_kinds(reduce="mean")
    push(tables, 12)
    with pytest.raises(psvar.UsageError, match=r"(?s)weight.*sync"):
        psvar.sync(weight=2)
    psvar.barrier()
    assert_rows(tables, 12)
