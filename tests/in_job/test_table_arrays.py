"""Slices, patches, elements, puts and `local`, against numpy."""

import numpy as np
import pytest
import scipy.sparse
from helpers import lag_behind
from numpy.testing import assert_array_equal
from setups import TIME_LIMIT

import psvar

COLUMNS = 6
LONG = 17_000  # so that the servers hold ranges of rows


def random_writes(rng, size, count):
    """Each is a kind, its rows and columns, and its values."""
    for _ in range(count):
        kind = rng.choice(["push", "push", "push_at", "sparse", "put"])
        start, stop = sorted(rng.integers(size + 1, size=2).tolist())
        rows = [rng.integers(20, size=30), slice(start, stop), slice(0, size), slice(9, 0, -2), []]
        rows = rows[rng.integers(len(rows))]
        columns = [None, None, slice(1, 4), slice(None, None, -2), slice(0)][rng.integers(5)]
        shape = np.zeros((size, COLUMNS))[rows][:, columns or slice(None)].shape
        if kind == "push_at":
            columns, shape = rng.integers(COLUMNS, size=shape[0]), shape[:1]
        values = rng.integers(-8, 9, shape) * ((rng.random(shape) < 0.3) | (kind != "sparse"))
        yield kind, rows, columns, values


def write(table, kind, rows, columns, values):
    if kind == "push_at":
        table.push_at(rows, columns, values)
    elif kind == "put":
        table.put(rows, values, columns)
    else:
        table.push(rows, scipy.sparse.csr_array(values) if kind == "sparse" else values, columns)


def after_step(array, writes_by_worker, combine, identity):
    """With one worker, that is also what the other modes give."""
    totals = []
    for writes in writes_by_worker:
        totals.append(total := np.full(array.shape, identity))
        for kind, rows, columns, values in writes:
            at = rows = np.arange(len(array))[rows]
            if kind == "push_at":
                at = rows, columns
            else:
                at = np.ix_(rows, np.arange(COLUMNS)[columns or slice(None)])
            if kind == "put":
                array[at], total[at] = values, identity
            else:
                combine.at(
                    total, at, np.where((values == 0) & (kind == "sparse"), identity, values)
                )
    return combine.reduce([array, *totals])


@pytest.mark.every_setup
def test_any_mix_of_writes_gives_what_numpy_gives(job):
    me, workers = psvar.worker_id(), range(psvar.num_workers())
    kinds = [
        (LONG, LONG, "float32", "sum", np.add, 0),
        (300, None, "int16", "sum", np.add, 0),
        (300, 300, "float64", "min", np.minimum, 99),
        (40, None, "int64", "max", np.maximum, -99),
    ]
    for size, rows, dtype, reduce, combine, identity in kinds:
        table = psvar.table(f"{dtype}", (rows, COLUMNS), dtype, init=1, reduce=reduce)
        expected = np.ones((size, COLUMNS), int)
        for step in range(4 if size == LONG else 12):
            writers = workers if job.mode == "sync" else [step % len(workers)]
            writes = {
                worker: list(
                    random_writes(np.random.default_rng([step, worker]), size, 1 + step % 4)
                )
                for worker in writers
            }
            psvar.barrier()
            for each in writes.get(me, ()):
                write(table, *each)
            psvar.barrier()
            expected = after_step(expected, writes.values(), combine, identity)
            assert_array_equal(table.pull(slice(0, size)), expected)
            for kind, rows, columns, _ in random_writes(np.random.default_rng(step), size, 3):
                if kind == "push_at":
                    at = np.arange(size)[rows], columns
                    assert_array_equal(table.pull_at(rows, columns), expected[at])
                else:
                    patch = table.prefetch(rows, columns).result()
                    assert_array_equal(patch, expected[rows][:, columns or slice(None)])


@pytest.mark.only(mode="sync")
@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8"])
def test_a_mean_of_patches_and_slices_has_the_bits_of_whole_rows(job, dtype):
    me, size = psvar.worker_id(), 300
    whole, parts = (psvar.table(name, (size, 2, 2), dtype, reduce="mean") for name in "ab")
    delta = (np.random.default_rng(me).random((size, 2, 2)) * 50).astype(dtype)
    for form in (0, 1, 2, me % 3):
        whole.push(np.arange(size), delta)
        if form == 0:
            parts.push(slice(None), delta)
        for column in (0, 1) if form else ():
            if form == 1:
                parts.push(slice(None), delta[:, column, None], slice(column, column + 1))
            else:
                parts.push_at(range(size), column, delta[:, column])
        psvar.sync(weight=1 + me)
    assert parts.pull().tobytes() == whole.pull().tobytes()
    assert whole.pull().any()


@pytest.mark.only(mode="sync")
def test_a_put_counts_in_no_mean_and_runs_no_optimizer(job):
    me = psvar.worker_id()
    mean = psvar.table("mean", (4,), reduce="mean")
    rule = psvar.optim.SGD(psvar.optim.LinearDecay(1.0, 0.0, 4))
    trained, twin = (psvar.table(name, (40, 2), optimizer=rule) for name in "ab")
    if me == 0:
        mean.push([0, 1], 6)
    else:
        mean.put([1, 2], me)
    last = psvar.num_workers() - 1
    assert mean.pull().tolist() == [6, last + 6, last, 0]
    mean.push(0, 1)
    mean.put(3, 7)
    psvar.sync(weight=0)
    assert mean.pull([0, 3]).tolist() == [6, 7]

    trained.put(0, 0)
    psvar.step()
    for table in (trained, twin):
        table.push(range(40), grad=np.ones((40, 2)))
    assert_array_equal(trained.pull(), twin.pull())


@pytest.mark.only(path="two_hosts", servers=None)
def test_only_what_is_named_and_not_zero_travels(job):
    table, rows = psvar.table("E", (1000, 500), init=psvar.normal(1)), np.arange(1000)
    one_in_each_row = np.eye(1000, 500, dtype=np.float32)
    psvar.barrier()
    before = psvar.stats()["network_bytes_sent"]
    table.pull(slice(None), slice(7, 9))
    table.pull_at(rows, rows // 2)
    for call in (
        lambda: table.push(rows, 1, slice(2)),
        lambda: table.push_at(rows, rows // 2, 1),
        lambda: table.push(rows, one_in_each_row),
        lambda: table.put(rows, 1, slice(3, 4)),
    ):
        call()
        psvar.barrier()
    assert psvar.stats()["network_bytes_sent"] - before < one_in_each_row.nbytes / 20


@pytest.mark.every_setup
def test_local_gives_each_row_once_and_keeps_writes(job):
    for size, rows in [(LONG, LONG), (2, 2), (500, None)]:
        table, other = (psvar.table(f"{n}{size}", (rows, 2), "int64") for n in "ab")
        for each in (table, other):
            each.push(range(size), np.arange(size)[:, None])
        lag_behind(0)
        seen = []
        for keys, values in table.local():
            assert_array_equal(values, np.c_[keys, keys] * psvar.num_workers())
            assert not values.flags.writeable
            seen += keys.tolist()
        shares = psvar.allgather(seen)
        assert sorted(key for share in shares for key in share) == list(range(size))
        assert size == 2 or min(map(len, shares)) > size / 8

        for keys, values in table.local(write=True):
            lag_behind(1)
            values[:, 0], values[:, 1] = keys, 5
        assert_array_equal(table.pull(), np.c_[range(size), [5] * size])
        if rows:
            named = zip(other.local(), table.local(write=True), strict=False)
            for (same, _), (keys, values) in named:
                values[:, 1] = keys - same
            assert not table.pull()[:, 1].any()
            psvar.barrier()
            table.put(0, 7)  # the second loop has ended too, though the zip lives on
            psvar.barrier()
            assert table.pull(0).tolist() == [7, 7]


@pytest.mark.every_setup
def test_a_table_stands_still_in_local_and_a_break_ends_it(job):
    me, table = psvar.worker_id(), psvar.table("E", (None,), init=1)
    table.pull(range(100))
    for _ in table.local():
        assert table.pull(-1 - me) == 1
    for keys, values in table.local(write=True):
        lag_behind(0)
        table.delete(keys[keys % 2 == 1])
        table.push(keys, 10)
        table.put(keys + 1000, 3)
        values += 1
        if me == 1:
            break
    assert table.keys().tolist() == [*range(0, 100, 2), *range(1000, 1100)]
    assert table.pull().tolist() == [12] * 50 + [3] * 100


@pytest.mark.every_setup
@pytest.mark.parametrize("call", ["pull", "sync", "overlap", "barrier", "local"])
def test_no_call_misses_the_writes_of_a_loop_that_a_break_has_left_open(setup, call):
    def main():
        table = psvar.table("E", (LONG,))
        calls = {"pull": table.pull, "sync": psvar.sync, "barrier": psvar.barrier}
        calls |= {"overlap": lambda: psvar.sync(wait=False).wait()}
        calls |= {"local": lambda: list(table.local())}
        calls[call]()  # so that it has a plan
        with pytest.raises(psvar.Error, match=r"written to table 'E'.*kept in a name"):
            blocks = enumerate(table.local(write=call == "pull"))
            for _ in blocks:
                break
            if call != "pull":
                table.push(0, 1)
            calls[call]()

    setup.run(main)


@pytest.mark.only(mode="sync", servers=None)
def test_local_sends_no_rows_where_the_workers_serve(job):
    table = psvar.table("E", (4096, 64), init=psvar.normal(1))
    psvar.barrier()
    before = psvar.stats()["network_bytes_sent"]
    first, second = ([values for _, values in table.local(write)] for write in (False, True))
    assert psvar.stats()["network_bytes_sent"] - before < 4096
    assert np.shares_memory(first[0], second[0])
    with pytest.raises(ValueError, match="read-only"):
        second[0][0] = 1


@pytest.mark.every_setup
@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_many_single_numbers_have_the_bits_of_an_open_tables(job, reduce):
    """A fixed table moves them as one slice."""
    size, rng = 20_000, np.random.default_rng(psvar.worker_id())
    rows, columns = rng.integers(size // 2, size=size), rng.integers(2, size=size)
    delta = rng.normal(size=(size, 2)).astype(np.float32)
    tables = [psvar.table(str(n), (n, 2), init=-0.0, reduce=reduce) for n in (size, None)]
    for table in tables if job.mode == "sync" or psvar.worker_id() == 0 else ():
        table.push(rows, delta)
        table.push_at(rows, columns, delta[:, 0])
    psvar.barrier()
    for read in (
        lambda table: table.pull(slice(size)),
        lambda table: table.pull(rows),
        lambda table: table.pull_at(rows, columns),
    ):
        assert read(tables[0]).tobytes() == read(tables[1]).tobytes()
    expected, coming = tables[1].pull(rows), tables[0].prefetch(rows)
    rows[:] = 0
    assert_array_equal(coming.result(), expected)


@pytest.mark.only(path="two_hosts", servers=None)
@pytest.mark.parametrize("rows", [slice(None), np.arange(2000)[::-1]], ids=["slice", "keys"])
def test_a_repeated_pull_brings_only_what_has_changed(job, rows):
    table = psvar.table("E", (2000, 64), "float64", init=psvar.normal(1))
    expected, sent = table.pull(np.roll(range(2000), 7))[np.roll(range(2000), -7)], []
    for step in range(6):
        psvar.barrier()
        before = psvar.stats()["network_bytes_sent"]
        psvar.barrier()
        pulled = [table.prefetch(rows) for _ in range(2)]
        for each in pulled:
            assert_array_equal(each.result(), expected[rows])
            each.result()[...] = 0
        psvar.barrier()
        sent.append(psvar.stats()["network_bytes_sent"] - before)
        changed = slice(None) if step == 3 else slice(step, None, 100)
        table.put(changed, expected[changed] + 1)
        expected[changed] += 1
    assert max(sent[1:4] + sent[5:]) < sent[4] / 10


@pytest.mark.only(path="two_hosts", servers=None)
def test_a_pull_of_the_last_ones_bytes_in_another_shape_is_right(job):
    start, rows = np.arange(40_000.0).reshape(-1, 4), np.arange(10_000)
    table = psvar.table("E", (None, 4), "float64")
    table.assign(rows, start)
    for _ in range(2):
        assert_array_equal(table.pull(rows, slice(2)), start[:, :2])
    assert_array_equal(table.pull_at(rows[:, None], [0, 1]), start[:, :2])


def test_tables_of_different_widths_come_in_the_same_blocks(job, monkeypatch):
    monkeypatch.setattr("psvar._engine.local_walk._BLOCK_ELEMENTS", 100)
    narrow, wide = psvar.table("a", (1000,), init=3), psvar.table("b", (1000, 8))
    for (keys, factors), (same, values) in zip(narrow.local(), wide.local(True), strict=True):
        assert_array_equal(keys, same)
        values += factors[:, None]
    assert (wide.pull() == 3).all()


def test_an_integer_mean_is_right_to_the_ends_of_its_dtype(job):
    for dtype in np.int32, np.uint64:
        low, change = np.iinfo(dtype).min, 3 << np.iinfo(dtype).bits - 3
        table = psvar.table(dtype.__name__, (2,), dtype, init=low, reduce="mean")
        table.push([0, 0], change)
        psvar.barrier()
        assert table.pull().tolist() == [low + 2 * change, low]


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint64"])
def test_an_integer_mean_beyond_its_dtype_ends_the_job(setup, dtype):
    def main():
        table = psvar.table("E", (2,), dtype, reduce="mean")
        table.push([0] * 8, np.iinfo(dtype).max)
        psvar.barrier()

    with pytest.raises(psvar.Error, match=f"not fit {dtype}. Declare it as (?!{dtype})"):
        setup.run(main)


def test_a_sparse_push_to_a_minimum_has_only_its_stored_entries(job):
    entries = scipy.sparse.coo_array([[0.0, 3.0]])
    matrix, vector = (psvar.table(str(s), s, init=5, reduce="min") for s in [(1, 2), (2,)])
    matrix.push([0], entries)
    assert matrix.pull().tolist() == [[5, 3]]
    with pytest.raises(psvar.UsageError, match="zeros"):
        vector.push([0, 1], entries)


def test_an_observer_reads_patches_and_elements_and_writes_nothing(setup):
    start = np.arange(LONG * 3.0).reshape(LONG, 3)

    def main():
        table = psvar.table("E", start.shape, "float64", init=start)
        if not psvar.is_observer():
            assert psvar.allreduce(sum(len(keys) for keys, _ in table.local())) == LONG
            return
        assert_array_equal(table.pull(slice(70, -9), slice(1, None)), start[70:-9, 1:])
        assert_array_equal(table.pull_at([5, 900], [[0], [2]]), start[[5, 900], [[0], [2]]])
        for call in (table.local, lambda: table.put(0, 0), lambda: table.push_at(0, 0, 1)):
            with pytest.raises(psvar.UsageError, match="observers only read"):
                call()

    setup.run(main, observers=1)


@pytest.mark.only(mode="sync")
def test_elements_admit_evict_and_yield_to_deletes_as_whole_rows_do(job):
    bound = {"max_rows": 12, "evict": "lfu", "min_count": 3, "init": 1}
    whole, parts, bundled = (psvar.table(name, (None, 3), "int32", **bound) for name in "abc")
    rng = np.random.default_rng(psvar.worker_id())
    for _ in range(12):
        rows, columns, others = (rng.integers(most, size=9) for most in (30, 3, 30))
        delta = np.eye(3, dtype=int)[columns]
        parts.push_at(rows, columns, 1)
        psvar.push_many([(whole, rows, delta), (bundled, rows, delta)])
        for table in (whole, parts):
            table.delete(others[0])
            table.put(others[1], 7)
            table.put(others[2], 8, slice(1, 2))
        assert_array_equal(parts.keys(), whole.keys())
        assert_array_equal(parts.pull(range(30), slice(1, 3)), whole.pull(range(30))[:, 1:])
    assert psvar.stats()["tables"]["b"]["evicted"] > 0


def test_slices_on_three_servers(monkeypatch):
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", "2")
    start, rng = np.arange(LONG * 2.0).reshape(LONG, 2), np.random.default_rng(0)

    def main():
        table = psvar.table("E", start.shape, "float64", init=start)
        for first in (0, 1, 63, 64, 191, 192, LONG - 400):
            chosen = slice(first, first + rng.choice([256, 320, 383, 400]))
            table.push(chosen, start[chosen])
            start[chosen] *= 2
            assert_array_equal(table.pull(chosen), start[chosen])
        assert_array_equal(table.pull(rows := rng.permutation(LONG)[:2000]), start[rows])
        blocks = [(keys, values.copy()) for keys, values in table.local()]
        keys, values = map(np.concatenate, zip(*blocks, strict=True))
        assert_array_equal(values[keys.argsort()], start)

    psvar.run(main, servers=3, timeout=TIME_LIMIT)
