"""Tables in a job of one. in_job/test_tables.py has what depends on the layout."""

import copy
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import psvar

START = np.arange(20, dtype=np.float32).reshape(10, 2)


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell):
    with psvar.init():
        yield


@pytest.fixture(params=["fixed", "open"])
def table(request):
    table = psvar.table("E", (10 if request.param == "fixed" else None, 2))
    table.assign(range(10), START)
    return table


def test_rows_may_be_numbers_lists_ranges_or_integer_arrays_of_any_shape(table):
    expected = START.copy()
    forms = [3, np.int8(4), [9, 0, 9], (1, 2), range(8, 1, -3), [[1, 2], [2, 1]], [], range(0)]
    forms += [np.array([5, 5, 0], dtype) for dtype in ("i1", "u1", "i4", "u8", ">i8", object)]
    forms += [np.arange(8).reshape(2, 2, 2).T, np.arange(10)[::-4], np.empty((0, 3), int)]
    for rows in forms:
        index = np.array(rows, int)
        assert_array_equal(table.pull(rows), expected[index], strict=True)
        assert_array_equal(table.prefetch(rows).result(), expected[index], strict=True)
        delta = np.arange(2.0 * index.size).reshape(*index.shape, 2)
        table.push(rows, delta)
        np.add.at(expected, index, delta)
    assert_array_equal(table.pull(), expected, strict=True)


def test_the_callers_arrays_stay_the_callers(table):
    rows, delta = np.array([1, 2], np.uint64), np.ones((2, 2), np.float32)
    table.pull(rows)[:] = np.nan
    table.push(rows, delta)
    rows[:], delta[:] = [3, 4], 10
    table.push(rows, delta)
    assert_array_equal(delta, 10)
    assert_array_equal(table.pull(range(5)) - START[:5], np.outer([0, 1, 1, 10, 10], [1, 1]))


@pytest.mark.parametrize("row_shape", [(), (1,), (2, 3)])
@pytest.mark.parametrize("rows", [5, None])
def test_rows_of_any_shape(rows, row_shape):
    table = psvar.table("E", (rows, *row_shape), init=2)
    table.push([4, 4], np.ones((2, *row_shape)))
    assert (table.name, table.shape, table.dtype) == ("E", (rows, *row_shape), np.float32)
    assert_array_equal(table.pull(4), np.full(row_shape, 4, np.float32), strict=True)
    assert_array_equal(table.pull([[0]]), np.full((1, 1, *row_shape), 2, np.float32), strict=True)


def test_a_pull_ends_the_step_only_if_its_table_was_pushed_in_it(table):
    other = psvar.table("other", (3,))
    table.push([], [])
    other.pull()
    assert psvar.stats()["steps"] == 0
    for _ in range(2):
        table.pull([])
        assert psvar.stats()["steps"] == 1


def test_a_step_of_many_large_pushes_sums_them_all():
    table, expected = psvar.table("E", (3000, 256)), np.zeros(3000)
    for first in range(0, 2000, 50):
        table.push(range(first, first + 1000), np.full((1000, 256), first, np.float32))
        expected[first : first + 1000] += first
    assert (table.pull() == expected[:, None]).all()


def test_half_floats_are_summed_before_they_are_rounded():
    table = psvar.table("E", (1,), "float16")
    table.push(np.zeros(4096, int), np.ones(4096))
    assert table.pull(0) == 4096


def test_keys_are_64_bit_patterns_that_never_pass_through_floats():
    table = psvar.table("E", (None,), "int64")
    keys = [-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1]
    table.push(keys, range(1, 7))
    table.push([2**64 - 1, -1, 2**63, np.uint64(2**53 + 1), np.int64(0)], [10] * 5)
    assert_array_equal(table.pull(np.array(keys).view(np.uint64)), [11, 22, 13, 4, 15, 6])
    assert_array_equal(table.pull(range(2**63 - 1, 2**63 + 1)), [6, 11])
    assert table.pull(np.int8(-1)) == 22
    assert table.keys().tolist() == keys
    assert table.keys(np.uint64).tolist() == sorted(key % 2**64 for key in keys)


def test_an_open_table_creates_rows_on_first_use():
    table = psvar.table("E", (None, 2), init=7)
    assert (len(table), table.keys().shape, table.pull().shape) == (0, (0,), (0, 2))
    table.pull([30, 30])
    table.assign([10], [[1, 2]])
    table.push([20], [[1, 1]])
    assert (len(table), table.keys().tolist()) == (3, [10, 20, 30])
    assert_array_equal(table.pull(), [[1, 2], [8, 8], [7, 7]])


def test_an_open_table_keeps_its_rows_as_it_grows_and_has_no_object_for_a_key():
    table = psvar.table("E", (None,), "int64")
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 100_000)
    objects = sys.getallocatedblocks()
    for part in np.split(keys, [1, 8, 9, 100, 5000, 60_000]):
        table.push(part, part)
        psvar.step()
    assert sys.getallocatedblocks() - objects < len(keys) / 10
    assert_array_equal(table.pull(keys), keys)
    assert_array_equal(table.keys(), np.sort(keys))


def test_random_starting_values_follow_their_distribution():
    normal = psvar.table("normal", (2000, 50), init=psvar.normal(0.5)).pull()
    uniform = psvar.table("uniform", (2000, 50), init=psvar.uniform(-1, 3)).pull()
    assert np.quantile(normal, [0.0228, 0.5, 0.8413]) == pytest.approx([-1, 0, 0.5], abs=0.02)
    assert np.quantile(uniform, [0, 0.25, 0.5, 1]) == pytest.approx([-1, 0, 1, 3], abs=0.02)
    for values in (normal, uniform):
        assert abs(np.corrcoef(values.T) - np.eye(50)).max() < 0.12
        assert abs(np.corrcoef(values[1:].ravel(), values[:-1].ravel())[0, 1]) < 0.02


def test_a_starting_value_depends_on_the_seed_or_name_and_on_the_row_alone():
    def start(name, rows, seed=None):
        return psvar.table(name, (rows, 4), init=psvar.normal(1, seed)).pull([7, 3])

    assert_array_equal(start("small", 8, seed=1), start("large", 5000, seed=1))
    assert_array_equal(start("fixed", 8, seed=0), start("open", None, seed=0))
    assert (start("seed 2", 8, seed=2) != start("seed 3", 8, seed=3)).all()
    named = start("a", 8)
    assert (named != start("b", 8)).all()
    with psvar.init():
        assert_array_equal(start("a", None), named)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memmap_is_streamed_in_and_left_as_it_was(tmp_path, mode):
    start = np.arange(2.0**22).reshape(-1, 64)
    np.save(tmp_path / "rows.npy", start)
    source = np.load(tmp_path / "rows.npy", mmap_mode=mode)
    if mode != "r":
        source[-1] = start[-1] = -5
    table = psvar.table("E", start.shape, init=source)
    table.push([0], np.ones((1, 64)))
    assert np.array_equal(source, start)
    start[0] += 1
    assert np.array_equal(table.pull(), start)


ONES = np.ones((3, 2))
MISTAKES = [
    (lambda E: E.push([1, 10, 11], ONES), r"rows\[1\] = 10 .*'E'.*0 to 9"),
    (lambda E: E.push([1, 2, -1], ONES), r"rows\[2\] = -1 "),
    (lambda E: E.pull([[0, 1], [2**64 - 1, 3]]), r"rows\[1, 0\] = 18446744073709551615 "),
    (lambda E: E.prefetch(10), "rows = 10 "),
    (lambda E: E.pull(range(12)), r"rows\[10\] = 10 "),
    (lambda E: E.push([1, 2.5, 3.5], ONES), r"rows\[1\] = 2.5 is not an integer"),
    (lambda E: E.push(np.ones(3), ONES), r"rows\[0\] = 1.0 is not an integer"),
    (lambda E: E.pull(np.ones(10, bool)), "flatnonzero"),
    (lambda E: E.pull(["a"]), "'a' is not an integer"),
    (lambda E: E.pull(slice(1.5)), r"rows=slice\(None, 1.5, None\) is not valid"),
    (lambda E: E.pull(1, slice(0, 2, 0)), "columns=.*zero"),
    (lambda E: E.put(1, 0, [0, 1]), r"columns=\[0, 1\] is no slice"),
    (lambda E: E.pull_at(1, slice(1)), "is a patch"),
    (lambda E: E.push_at([1, 2], [0, 2], 1), r"columns\[1\] = 2 .*0 to 1"),
    (lambda E: E.push_at([1, 2], [0, -1], 1), r"columns\[1\] = -1 "),
    (lambda E: E.pull_at([1, 2], [0, 0.5]), r"columns\[1\] = 0.5 is not an integer"),
    (lambda E: E.pull_at([1, 2, 3], [0, 1]), "do not pair up"),
    (lambda E: E.push_at([1, 2], [0, 1], [1, 2, 3]), r"\(3,\).*\(2,\)"),
    (lambda E: E.put([1, 2], ONES), r"values has shape \(3, 2\)"),
    (lambda E: E.put(1, 2**24 + 1), "float32 by default"),
    (lambda E: E.pull([1, [2, 3]]), "rows for table 'E'"),
    (lambda E: E.push([1, 2], ONES), r"\(3, 2\).*\(2, 2\)"),
    (lambda E: E.push([1, 2, 3], [1.0, 2, 3]), "shape"),
    (lambda E: E.push([1, 2, 3], ONES * 1j), "complex"),
    (lambda E: E.push([1, 2, 3]), "either delta or grad"),
    (lambda E: E.push([1, 2, 3], ONES, grad=ONES), "either delta or grad"),
    (lambda E: E.push([1, 2, 3], grad=ONES), "needs an optimizer"),
    (lambda E: E.assign([1, 2, 10], ONES), r"rows\[2\] = 10 "),
    (lambda E: E.assign([1], ONES), "shape"),
    (lambda E: E.assign([1, 2, 3], ONES, root=1), "root"),
    (lambda E: E.keys(np.int32), "int64"),
    (lambda E: E.push(START), r"takes rows.*slice\(None\)"),
    (lambda E: E.put(None, START), r"all rows, pass slice\(None\)"),
    (lambda E: E.pull(np.s_[1:3, :1]), "the other as columns="),
    (lambda E: E.put(slice(3), slice(2), ONES), "after any values"),
    (lambda E: E.__setitem__(1, 2), "Write its rows with put"),
    (lambda E: E.__iadd__(1), "add to them with push"),
    (psvar.sync, "table"),
    (copy.copy, "Pull its rows"),
    (lambda E: psvar.table("E", (10, 2)), "already declared"),
    (lambda E: psvar.shared([1.0], "E"), "already declared"),
    (lambda E: psvar.table("new", 5), "shape=5"),
    (lambda E: psvar.table("new", ()), "shape"),
    (lambda E: psvar.table("new", (-1, 2)), "shape"),
    (lambda E: psvar.table("new", (5, None)), "shape"),
    (lambda E: psvar.table("new", (5.0, 2)), "shape"),
    (lambda E: psvar.table("new", (2**50, 2)), "does not fit in memory"),
    (lambda E: psvar.table("new", (5,), bool), "dtype"),
    (lambda E: psvar.table("new", (5,), "floaty"), "dtype"),
    (lambda E: psvar.table("new", (5,), reduce="avg"), "reduce"),
    (lambda E: psvar.table("new", (5,), init="normal"), "init"),
    (lambda E: psvar.table("new", (5,), init=np.nan), "NaN"),
    (lambda E: psvar.table("new", (5,), "int32", init=0.5), "init"),
    (lambda E: psvar.table("new", (5,), "int32", init=psvar.normal(1)), "float dtype"),
    (lambda E: psvar.table("new", (5, 2), init=ONES), r"\(3, 2\).*\(5, 2\)"),
    (lambda E: psvar.table("new", (None, 2), init=ONES), "assign"),
    (lambda E: psvar.normal(-1), "std"),
    (lambda E: psvar.normal(1, seed=-1), "seed"),
    (lambda E: psvar.uniform(1, 0), "low"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_is_named_and_changes_nothing(mistake, message):
    table = psvar.table("E", START.shape, init=START)
    with pytest.raises(psvar.UsageError, match=f"(?s){message}"):
        mistake(table)
    assert_array_equal(table.pull(), START)
    assert psvar.stats()["steps"] == 0
    assert_array_equal(psvar.table("new", (1,), init=2).pull(), [2])


@pytest.mark.parametrize("key", [2**64, -(2**63) - 1, 0.5])
def test_a_bad_key_of_an_open_table_creates_no_row(key):
    table = psvar.table("E", (None,))
    with pytest.raises(psvar.UsageError, match=rf"rows\[1\] = {key} "):
        table.push([1, key], [1, 1])
    assert len(table) == 0


def test_check_finite_refuses_a_push_of_rows():
    with psvar.init(check_finite=True):
        table = psvar.table("E", (2,))
        with pytest.raises(psvar.UsageError, match="'E'"):
            table.push([0, 1], [1, np.inf])
        assert_array_equal(table.pull(), 0)


def test_a_table_of_an_ended_job_raises(table):
    with psvar.init():
        psvar.table("E", (10, 2))
        for call in (table.pull, lambda: table.prefetch(0), lambda: table.push(0, [1, 1])):
            with pytest.raises(psvar.UsageError, match="shut down"):
                call()


def mixed_training(mode, is_compiled):
    rng, results = np.random.default_rng(0), []
    with psvar.init(mode):
        assert psvar.stats()["compiled"] == is_compiled
        for rows in (500, None):
            for optimizer in (None, psvar.optim.Adam(0.1), psvar.optim.FTRL(0.1)):
                name = f"{rows} {optimizer}"
                table = psvar.table(name, (rows, 5), init=psvar.normal(1), optimizer=optimizer)
                for size in (0, 1, 2000, 300):
                    keys = rng.zipf(1.3, size) % 500 * (1 if rows else -(2**40)) - (not rows)
                    for _ in range(2):
                        table.push(keys, rng.standard_normal((size, 5)) * 10.0 ** rng.integers(5))
                    results.append(table.pull(keys).tobytes())
                table.assign(keys, rng.standard_normal((size, 5)))
                results += [table.keys().tobytes(), table.pull().tobytes()]
    return results


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_compiled_core_and_numpy_give_the_same_bits(monkeypatch, mode):
    pytest.importorskip("psvar._native.core")
    compiled = mixed_training(mode, is_compiled=True)
    monkeypatch.setenv("PSVAR_FAST", "0")
    assert mixed_training(mode, is_compiled=False) == compiled


@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_keys_and_rows_may_have_any_strides_and_alignment(monkeypatch, mode, fast):
    def misaligned(array):
        return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    monkeypatch.setenv("PSVAR_FAST", fast)
    keys, expected = np.array([3, 9, 3, 0, 1, 2, 3, 9, 4, 5]), np.zeros_like(START)
    with psvar.init(mode):
        table = psvar.table("E", START.shape, optimizer=psvar.optim.SGD(1))
        for form in (misaligned, np.asfortranarray, np.flip, lambda array: array[::3]):
            table.push(form(keys), form(START))
            np.add.at(expected, form(keys), form(START))
            assert_array_equal(table.pull(form(keys)), expected[form(keys)])


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32", "uint64"])
def test_every_integer_type_counts_up_and_down_is_saved_and_never_wraps(tmp_path, dtype, mode):
    psvar.init(mode=mode)
    table, top = psvar.table("E", (2, 2), dtype, init=3), np.iinfo(dtype).max
    table.put(1, np.array(top, dtype))
    table.push_at([0, 0, 0, 1], [0, 0, 0, 1], [100, 100, -203, -1])
    psvar.step()
    psvar.save(tmp_path / "c")
    table.put(slice(None), 0)
    psvar.load(tmp_path / "c")
    assert table.pull().dtype == dtype
    assert table.pull().tolist() == [[0, 3], [top, top - 1]]
    with pytest.raises(psvar.UsageError, match=r"range|does not fit"):
        table.push(0, 2.0**64 if dtype == "uint64" else 2 * int(top) + 2)
    with pytest.raises(psvar.Error, match=f"'E' would wrap.*{dtype}"):
        table.push(*((0, -1) if dtype[0] == "u" else (1, 1)))
        table.pull()


def test_the_lowest_bound_wins_from_an_infinity():
    for dtype in ("float32", "uint8"):
        best = psvar.table(dtype, (None,), dtype, init=np.inf, reduce="min")
        for bound in (11, 10, 12):
            best.push([0, 0], [bound, 50])
        assert best.pull([0, 1]).tolist() == [10, 255 if dtype == "uint8" else np.inf]


def test_a_put_is_exact_and_takes_a_row_from_the_optimizer():
    table = psvar.table("E", (3, 2), optimizer=psvar.optim.Adam(0.1))
    table.push([0, 1], grad=np.ones((2, 2)))
    table.pull()
    table.push([0, 1], grad=np.ones((2, 2)))
    table.put(0, odd := np.array([0x7FC01234, 0x80000000], np.uint32).view(np.float32))
    assert table.pull(0).tobytes() == odd.tobytes()
    assert table.pull(1) == pytest.approx(-0.2, rel=1e-4)
    for call in (lambda: table.push(0, 1, slice(1)), lambda: table.push_at(0, 0, 1)):
        with pytest.raises(psvar.UsageError, match="updates whole rows"):
            call()


def test_a_sparse_push_is_its_dense_one_to_an_optimizer_and_to_an_open_table():
    matrix = scipy.sparse.coo_matrix(([1.0, 2.0], ([0, 0], [1, 1])), (2, 3))
    for name, rule in [("plain", None), ("trained", psvar.optim.Adagrad(0.1))]:
        ours, dense = (psvar.table(name + n, (None, 3), optimizer=rule) for n in "ab")
        ours.push([5, 7], matrix)
        psvar.push_many([(dense, [5, 7], matrix)])
        assert ours.keys().tolist() == [5, 7]
        assert_array_equal(ours.pull(), dense.pull())
        with pytest.raises(psvar.UsageError, match=r"\(2, 3\).*\(1, 3\)"):
            ours.push([5], matrix)
    with pytest.raises(psvar.UsageError, match="has no end"):
        ours.pull(slice(None))


@pytest.mark.parametrize("dtype", [None, "int32"])
@pytest.mark.parametrize(("reduce", "value"), [("min", 3), ("max", -3)])
def test_any_push_beats_the_default_start_of_an_extreme(dtype, reduce, value):
    table = psvar.table("E", (2,), dtype, reduce=reduce)
    table.push(0, value)
    assert table.pull(0) == value


def test_a_label_that_float32_would_round_is_no_candidate():
    labels = psvar.table("labels", (2,), reduce="min")
    for push in (labels.push, lambda *args: psvar.push_many([(labels, *args)])):
        with pytest.raises(psvar.UsageError, match="would become 16777216"):
            push([0, 1], [1, 2**24 + 1])


def test_a_block_of_local_that_is_kept_outlives_the_tables_growth():
    table = psvar.table("E", (None, 4), init=2)
    table.pull(range(10))
    ((_, kept),) = table.local()
    table.pull(range(200_000))
    assert_array_equal(kept, np.full((10, 4), 2))


def test_a_table_that_starts_at_an_infinity_is_saved_and_read(tmp_path):
    table = psvar.table("E", (None,), init=-np.inf, reduce="max")
    table.push(1, 4)
    psvar.step()
    psvar.save(tmp_path / "c")
    table.push([1, 2], 9)
    psvar.load(tmp_path / "c")
    assert table.pull([1, 2]).tolist() == [4, -np.inf]
    assert psvar.read_checkpoint(tmp_path / "c").pull("E", [1, 2]).tolist() == [4, -np.inf]
