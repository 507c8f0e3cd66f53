"""Bounds, deletes, calls on many tables and string ids, in a job of one worker."""

import re

import numpy as np
import pandas as pd
import pytest
from launching import ROOT
from numpy.testing import assert_allclose, assert_array_equal

import psvar
from psvar.optim import Adagrad, DelayCompensation, Optimizer, RowAdagrad


@pytest.fixture(autouse=True)
def job(_no_settings_from_the_shell):
    with psvar.init() as started:
        yield started


def new_job(**options):
    psvar.shutdown()
    return psvar.init(**options)


def refused(text, error=psvar.UsageError):
    return pytest.raises(error, match=re.escape(text))


def test_hashed_keys_never_change():
    """Checkpoints hold them. These are from `printf %s TEXT | b2sum -l 64`."""
    digests = {
        "": "e4a6a0577479b2b4",
        "user 7": "13419e5dee5570f9",
        "Amélie 🎬": "23d7284942b9301c",
    }
    expected = [int.from_bytes(bytes.fromhex(d), "little", signed=True) for d in digests.values()]
    for form in (list, np.array, pd.Series, lambda texts: [text.encode() for text in texts]):
        keys = psvar.hash_keys(form(list(digests)))
        assert (keys.dtype, keys.tolist()) == (np.int64, expected)


def test_hashed_keys_keep_the_shape_and_every_byte():
    assert psvar.hash_keys("a").shape == ()
    assert psvar.hash_keys([]).shape == (0,)
    assert psvar.hash_keys(np.array([["a", "b"], ["c", "d"]]).T)[0, 1] == psvar.hash_keys("c")
    assert len(set(psvar.hash_keys(["a", "a\0", "a ", "\udc80", "?"]))) == 5


@pytest.mark.parametrize("options", [{}, {"max_rows": 5}, {"min_count": 2}], ids=str)
def test_a_missing_row_reads_as_its_starting_value(options):
    table = psvar.table("E", (None, 3), init=psvar.normal(1, seed=4), **options)
    starts = psvar.table("F", (None, 3), init=psvar.normal(1, seed=4)).pull([5, 6, 5, 7])
    table.assign([6], starts[1:2] + 1)
    starts[1] += 1
    assert_array_equal(table.pull([5, 6, 5, 7], create=bool(options)), starts)
    assert_array_equal(psvar.pull_many([(table, 5)], create=bool(options))[0], starts[0])
    assert table.keys().tolist() == [6]


def test_a_new_row_has_none_of_the_state_of_the_one_that_it_replaces():
    table = psvar.table("E", (None,), init=1, optimizer=psvar.optim.Adam(0.25), max_rows=1)
    for key in (1, 1, 2):
        table.push([key], grad=[3 - 2 * key])
        psvar.step()
    assert table.pull([1, 2]).tolist() == [1, 1.25]


def test_an_assignment_beyond_the_bound_evicts():
    table = psvar.table("E", (None,), max_rows=3, min_count=2)
    table.assign([4, -1, 9, 2, 7], [4, -1, 9, 2, 7])
    assert table.pull().tolist() == [4, 7, 9]
    assert psvar.stats()["tables"]["E"]["evicted"] == 2


def test_assigned_rows_are_more_recent_than_all_before():
    table = psvar.table("E", (None,), max_rows=2)
    table.push([8, 9], [1, 1])
    for keys in ([5, 6], [1, 2]):
        table.assign(keys, keys)
        assert table.pull().tolist() == keys


class Normalized(Optimizer):
    """It keeps the gradients' sum, and each row's largest norm and its count of updates."""

    slots, row_slots = 1, 2

    def update(self, value, grad, state, count, lr):
        total, largest, runs = state
        total += grad
        np.maximum(largest, np.linalg.norm(grad, axis=1, keepdims=True), out=largest)
        runs += 1
        value[...] = total / largest / runs


@pytest.mark.parametrize("rows", [4, None])
@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_a_users_rule_keeps_state_for_each_row_in_a_checkpoint_too(rows, dtype, tmp_path):
    table = psvar.table("E", (rows, 2), dtype, optimizer=Normalized())
    table.push([1, 2], grad=[[3, 4], [0, 1]])
    psvar.save(tmp_path)
    with new_job():
        table = psvar.table("E", (rows, 2), dtype, optimizer=Normalized())
        psvar.load(tmp_path)
        table.push([1, 3], grad=[[2, 1], [0, 2]])
        assert_allclose(table.pull([1, 2, 3]), [[0.5, 0.5], [0, 1], [0, 1]])


@pytest.mark.parametrize(
    "options", [{}, {"max_rows": 9}, {"min_count": 2}, {"optimizer": RowAdagrad(1)}], ids=str
)
def test_a_tables_own_records_are_no_arrays_of_its_checkpoint(options, tmp_path):
    psvar.table("E", (None,), **options).push([1], [1])
    psvar.save(tmp_path)
    assert list(psvar.read_checkpoint(tmp_path)) == ["E"]


def test_a_checkpoint_loads_under_another_policy(tmp_path):
    table = psvar.table("E", (None,), max_rows=9, evict="lfu", min_count=2)
    for keys in ([1, 2, 3, 4], [1, 2, 3], [1]):
        table.push(keys, np.ones(len(keys)))
        psvar.step()
    psvar.save(tmp_path)
    with new_job():
        table = psvar.table("E", (None,))
        psvar.load(tmp_path)
        assert table.pull().tolist() == [2, 1, 1]
    with new_job():
        table = psvar.table("E", (None,), max_rows=2)
        with refused("saved with evict='lfu', but is declared with", psvar.CheckpointError):
            psvar.load(tmp_path)
        psvar.load(tmp_path, strict=False)
        assert table.keys().tolist() == [2, 3]


def test_damaged_counts_are_found_before_anything_is_loaded(tmp_path):
    table = psvar.table("E", (None,), min_count=2)
    table.push([1], [1])
    psvar.save(tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with refused("open table 'E' fails its checksum", psvar.CheckpointError):
        psvar.load(tmp_path)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_loop_resumes_with_the_pushes_and_deletes_of_its_open_step(mode, tmp_path):
    for last in (0, None):
        with new_job(mode=mode):
            table, other = psvar.table("E", (None,)), psvar.table("F", (None,))
            for step in psvar.resumable(range(3), tmp_path, every=1):
                if step == 0:
                    psvar.push_many([(table, [1, 2], [1, 1]), (other, [3], [5])])
                    table.delete([1])
                elif last == 0:
                    break
            assert (table.keys().tolist(), other.pull().tolist()) == ([2], [5])


def test_a_refused_call_on_many_tables_pushes_to_none():
    first, second = psvar.table("E", (3,)), psvar.table("F", (3,))
    with refused("rows[0] = 3 is outside table 'F'"):
        psvar.push_many([(first, [0], [1]), (second, [3], [1])])
    psvar.push_many([])
    assert psvar.pull_many([]) == []
    assert first.pull().tolist() == [0, 0, 0]


def test_a_checkpoint_with_scores_counts_and_row_state_keeps_opening():
    table = psvar.table(
        "E", (None, 2), optimizer=RowAdagrad(1), max_rows=2, evict="lfu", min_count=2
    )
    psvar.load(ROOT / "tests" / "fixtures" / "checkpoint-v2-tables")
    table.push([-2, 3], grad=[[3, 3], [1, 1]])  # -2 has had a gradient of 4, and 3 a push
    assert table.keys().tolist() == [-2, 1]
    assert_allclose(table.pull(-2), -1.6)
    assert psvar.stats()["tables"]["E"]["evicted"] == 1


def delete_with_no_weight():
    psvar.table("E", (None,), reduce="mean").delete([1])
    psvar.sync(weight=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: psvar.table("E", (None,), max_rows=0), "max_rows=0 is not valid"),
        (lambda: psvar.table("E", (None,), max_rows=1e6), "max_rows=1000000.0 is not valid"),
        (lambda: psvar.table("E", (None,), evict="LRU"), "Use 'lru' or 'lfu'"),
        (lambda: psvar.table("E", (None,), min_count=0), "min_count=0 is not valid"),
        (lambda: psvar.table("E", (5,), min_count=2), "are for open tables"),
        (lambda: psvar.table("E", (5,)).delete([1]), "none can be deleted"),
        (lambda: psvar.table("E", (None,)).pull(["a"]), "strings with psvar.hash_keys"),
        (delete_with_no_weight, "would drop its delete too"),
        (lambda: psvar.hash_keys([["a", "b"], ["c", None]]), "values[1, 1] is the NoneType None"),
        (lambda: psvar.hash_keys(["a", 7]), "values[1] is the int 7"),
        (lambda: psvar.hash_keys([["a"], ["b", "c"]]), "lists of equal lengths"),
        (lambda: psvar.pull_many(psvar.table("E", (5,))), "a Table is no list of (table, rows)"),
        (lambda: psvar.pull_many([psvar.table("E", (5,)), [1]]), "item 0 is not (table, rows)"),
        (lambda: psvar.push_many([], grad=[1.0]), "grad is True or False"),
        (lambda: psvar.push_many([(psvar.table("E", (5,)), 1, 1)], grad=True), "an optimizer"),
        (lambda: psvar.shared([1.0], "W", optimizer=RowAdagrad(1)), "'W' has no rows"),
        (lambda: psvar.shared([1.0], "W", optimizer=DelayCompensation(RowAdagrad(1))), "no rows"),
        (
            lambda: psvar.table("E", (5,), optimizer=type("R", (Adagrad,), {"row_slots": -1})()),
            "-1",
        ),
    ],
)
def test_bad_input_is_refused(call, message):
    with refused(message):
        call()
