"""The compiled kernels of tables and optimizers against their numpy twins."""

import itertools
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import FLOATS, assert_same_bits, misaligned, random_rows

from psvar import optim
from psvar._data.memory import Allocator
from psvar._data.tables import row_kernels
from psvar._data.tables.compiled_rows import CompiledRows
from psvar._data.tables.row_kernels import EMPTY
from psvar._data.tables.table import StoredTable
from psvar._data.updates import Update
from psvar._protocol.membership import Membership
from psvar._protocol.specs import Spec
from psvar._transport.memory import PrivateMemory

core = pytest.importorskip("psvar._native.core")
COMPILED = CompiledRows(core)

SUMMED = [*FLOATS, "int32", "int64"]
EXTREME_KEYS = [0, 1, 2**31, 2**32 - 1, 2**32, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]

examples = settings(max_examples=80, deadline=None, database=None, derandomize=True)
generators = st.integers(0, 2**32).map(np.random.default_rng)
widths = st.sampled_from([1, 2, 3, 7, 8, 17, 64, 129, 257, 531])
sizes = st.integers(0, 70)
any_key = st.sampled_from(EXTREME_KEYS) | st.integers(0, 20) | st.integers(0, 2**64 - 1)


@pytest.fixture(autouse=True, scope="module")
def _quiet_floats():
    with np.errstate(all="ignore"):
        yield


# Keys


@examples
@given(st.lists(any_key, max_size=60), st.sampled_from([1, 2, 3, 4, 7, 64, 1000]), st.booleans())
def test_keys_are_grouped_by_server_as_numpy_groups_them(keys, servers, is_open):
    kind = servers, is_open, (), 6 * (len(keys) % 2)
    keys = np.array(keys, np.uint64) >> np.uint64(0 if is_open else 14)  # a fixed table fits memory
    distinct, first, places, ends = COMPILED.arrange(misaligned(keys), *kind)
    their_keys, their_first, _, their_ends = row_kernels.arrange(keys, *kind)
    assert ends.tolist() == their_ends.tolist()
    assert distinct[places].tolist() == keys.tolist()
    # Only the order of one server's keys is free.
    owners = ends.searchsorted(np.arange(len(distinct)), "right").tolist()
    assert sorted(zip(owners, distinct.tolist(), first.tolist(), strict=True)) == sorted(
        zip(owners, their_keys.tolist(), their_first.tolist(), strict=True)
    )


@examples
@given(st.lists(st.lists(any_key, max_size=20), min_size=2, max_size=5), st.sampled_from([1, 2, 7]))
def test_a_bundles_keys_are_grouped_by_server_and_then_by_table(tables, servers):
    keys, sizes = np.array([*itertools.chain(*tables)], np.uint64), list(map(len, tables))
    owners = row_kernels.servers_of(keys, np.uint64(servers), True).astype(int)
    groups = owners * len(sizes) + np.arange(len(sizes)).repeat(sizes)
    pairs = list(zip(groups.tolist(), keys.tolist(), strict=True))
    for kernels in (COMPILED, row_kernels):
        distinct, first, places, ends = kernels.arrange(keys, servers, True, sizes)
        assert (len(distinct), len(ends)) == (len(set(pairs)), servers * len(sizes))
        assert distinct[places].tolist() == keys.tolist()
        assert ends.searchsorted(places, "right").tolist() == groups.tolist()
        assert first[places].tolist() == list(map(pairs.index, pairs))


@examples
@given(generators, st.integers(2, 40), st.lists(any_key, min_size=1, max_size=39, unique=True))
def test_each_index_can_go_on_with_the_others_cells(rng, count, keys):
    """With few cells to spare, runs are long and go round the end."""
    stored, cells = np.array(keys[: count - 1], np.uint64), np.zeros(count, np.uint64)
    is_in, slots = np.zeros(len(stored), bool), np.arange(len(stored))
    for _ in range(12):
        writer, changes = [COMPILED, row_kernels][rng.integers(2)], rng.random(len(stored)) < 0.6
        writer.insert(cells, stored[changes & ~is_in], slots[changes & ~is_in])
        writer.remove(cells, stored[changes & is_in], slots[changes & is_in])
        is_in ^= changes
        assert np.count_nonzero(cells) == is_in.sum()
        for reader in (COMPILED, row_kernels):
            found, missing = reader.find(cells, stored, stored)
            assert found.tolist() == np.where(is_in, slots, EMPTY).tolist()
            assert missing == (~is_in).sum()


# Rows


@examples
@given(generators, sizes, widths, st.sampled_from([*SUMMED, "float16", "longdouble"]))
def test_a_pull_and_an_assignment_keep_every_byte(rng, size, width, dtype):
    def noise(count):
        nbytes = count * width * np.dtype(dtype).itemsize
        return np.frombuffer(rng.bytes(nbytes), dtype).reshape(count, width)

    table, keys = noise(50), rng.integers(50, size=size).astype(np.uint64)
    distinct, first, places, _ = COMPILED.arrange(keys, 3, False)
    slots, (count, positions) = distinct.view(np.int64), COMPILED.room_for_pull(first, places)
    COMPILED.move_rows(table, slots, out := np.empty((count, width), dtype), positions)
    pulled = row_kernels.take_rows(table, keys.view(np.int64))
    assert COMPILED.repeat_rows(out, first, places).tobytes() == pulled.tobytes()
    assert COMPILED.take_rows(table, keys).tobytes() == pulled.tobytes()

    ours, theirs, rows = table.copy(), table.copy(), noise(len(slots))
    COMPILED.put_rows(ours, slots, rows)
    row_kernels.put_rows(theirs, slots, rows)
    assert ours.tobytes() == theirs.tobytes()


@examples
@given(generators, st.lists(sizes, min_size=1, max_size=5), widths, st.sampled_from(SUMMED))
def test_pushes_are_summed_and_added_as_numpy_does_it(rng, counts, width, dtype):
    table = random_rows(rng, rng.choice([1, 9, 400]), width, dtype)
    parts = [random_rows(rng, count, width, dtype) for count in counts]
    keys = rng.integers(len(table), size=sum(counts)).astype(np.uint64)
    distinct, first, places, _ = COMPILED.arrange(keys, 2, True)
    ours = COMPILED.sum_rows([misaligned(parts[0]), *parts[1:]], first, places)
    theirs = row_kernels.sum_rows(parts, first, places)
    assert_same_bits(COMPILED.joined(ours), row_kernels.joined(theirs))

    part = slice(*sorted(rng.integers(len(first) + 1, size=2)))
    slots, expected = distinct.view(np.int64)[part], table.copy()
    COMPILED.add_rows(table, slots, ours.cut(part))
    row_kernels.add_rows(expected, slots, theirs.cut(part))
    assert_same_bits(table, expected)


def test_large_work_lets_other_threads_run():
    table, slots = np.ones((64, 1 << 14), np.float32), np.arange(1 << 14) % 64
    rows, is_due, seen = (np.ones_like(table[:1]), np.zeros_like(slots)), threading.Event(), []
    thread = threading.Thread(target=lambda: is_due.wait(60) and seen.append(table[-1, -1]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)  # so that only a release hands the GIL over
    try:
        thread.start()
        is_due.set()
        for _ in range(100):
            if not seen:
                core.add_rows(table, slots, *rows)
        has_run = bool(seen)
    finally:
        sys.setswitchinterval(interval)
        thread.join()
    assert has_run


# Optimizers

rates = st.sampled_from([0, 0.1, 1, 3e-4, 1e30, optim.LinearDecay(0.3, 0.01, 3)])
decays = st.sampled_from([0, 0.013])
epsilons = st.sampled_from([0, 1e-10, 0.3, 1e-50])
betas = st.tuples(st.sampled_from([0, 0.9]), st.sampled_from([0, 0.5, 0.999]))
momenta = st.sampled_from([0.9, 1])
RULES = {
    "SGD": st.builds(optim.SGD, rates, weight_decay=decays),
    "momentum": st.builds(optim.SGD, rates, momenta, st.booleans(), decays),
    "Adagrad": st.builds(
        optim.Adagrad, rates, st.just(0), decays, st.sampled_from([0, 0.1]), epsilons
    ),
    "Adam": st.builds(optim.Adam, rates, betas, epsilons, decays),
    "AdamW": st.builds(optim.AdamW, rates, betas, epsilons, decays),
    "SparseAdam": st.builds(optim._SparseAdam, rates, betas, epsilons),
    "FTRL": st.builds(optim.FTRL, momenta, epsilons, epsilons, decays),
}
ROW_RULES = RULES | {"RowAdagrad": st.builds(optim.RowAdagrad, rates, epsilons)}
divisors = st.sampled_from([1, 2, 3, 0.7, 0.25, 1e-40])
fewer_examples = settings(examples, max_examples=40)


@pytest.mark.parametrize("name", RULES)
@fewer_examples
@given(st.data(), generators, widths, st.sampled_from(FLOATS), st.booleans(), divisors)
def test_a_rule_updates_a_variable_as_numpy_does(name, data, rng, size, dtype, mean, divisor):
    rule = data.draw(RULES[name])
    rule = data.draw(st.sampled_from([rule, optim.DelayCompensation(rule)]))
    start, *totals = random_rows(rng, 5, size, dtype)
    results = []
    for backend in (core, None):
        update = Update(start.dtype, "mean" if mean else "sum", rule, backend)
        assert (update.fused is None) == (backend is None)
        values, state = start.copy(), np.zeros((rule.slots, size), dtype)
        for done, total in enumerate(totals):
            update.apply(values, total, divisor, list(state), done + 1, done)
        results.append(np.vstack([values, state]))
    assert_same_bits(*results)


def stored_table(start, rule, mean, backend):
    spec = Spec("E", start.shape, start.dtype.name, start.itemsize, "sum", slots=rule.slots)
    spec = spec._replace(row_slots=rule.row_slots)
    update = Update(start.dtype, "mean" if mean else "sum", rule, backend)
    table = StoredTable(0, spec, update, 1, backend)
    table.place_shards(Allocator(PrivateMemory()), Membership(["host"], [False], None), 0)
    table.shards[0].overwrite(np.arange(len(start), dtype=np.uint64), start)
    return table


@pytest.mark.parametrize("name", ROW_RULES)
@fewer_examples
@given(st.data(), generators, widths, st.sampled_from(FLOATS), st.booleans(), divisors)
def test_a_rule_updates_rows_as_numpy_does(name, data, rng, width, dtype, mean, divisor):
    rule, start = data.draw(ROW_RULES[name]), random_rows(rng, 30, width, dtype)
    ours, theirs = tables = [stored_table(start, rule, mean, each) for each in (core, None)]
    assert ours.update.fused and not theirs.update.fused
    for size in rng.integers(40, size=4):
        push = rng.integers(30, size=size).astype(np.uint64), random_rows(rng, size, width, dtype)
        for table in tables:
            totals = table.totals(route := table.route(push[0]), [push[1]])
            table.shards[0].apply(route.keys, totals, divisor)
    for arrays in zip(ours.shards[0].arrays, theirs.shards[0].arrays, strict=True):
        assert_same_bits(*arrays)


@pytest.mark.parametrize("base", [optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW])
def test_a_subclass_keeps_its_own_update(base):
    class Doubling(base):
        def update(self, value, grad, state, count, lr):
            value *= 2

    for rule in (Doubling(0.1), optim.DelayCompensation(Doubling(0.1))):
        values, state = np.ones(3), list(np.zeros((rule.slots, 3)))
        Update(values.dtype, False, rule, core).apply(values, np.ones(3), 1, state, 1)
        assert values.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("rule", "dtype"),
    [
        (optim.SGD(0.1, 0.9, dampening=0.1), "float32"),
        (optim.Adagrad(lr_decay=0.1), "float32"),
        (optim.Adagrad(eps=1e300), "float32"),
        (optim.Adagrad(), "float16"),
        (optim.Adam(amsgrad=True), "float64"),
    ],
)
def test_what_the_core_lacks_stays_with_numpy(rule, dtype):
    assert Update(np.dtype(dtype), False, rule, core).fused is None


# Bad operands

ROWS, TWO = np.ones((2, 3), np.float32), np.arange(2)
ADAGRAD, ADAM = (3, 0, 0, 0, 0, 0), (4, 0, 0, 0, 0, 0)


def room(size):
    return np.zeros(size, np.int64)


def update(rule, arrays, counts=None, slots=TWO, totals=ROWS, corrections=None):
    core.update_rows(rule, 0.1, 1, arrays, counts, slots, totals, None, corrections)


def pool(out, rows=ROWS, places=TWO, bounds=TWO):
    core.pool_bags(rows, None, out, TWO, places, bounds, False)


MISTAKES = [
    (lambda t: core.copy_rows(t, np.array([0, 4]), ROWS, None), "index 4 is outside 4 rows"),
    (lambda t: core.add_rows(t, np.array([0, -1]), ROWS, None), "index -1 is outside"),
    (lambda t: core.add_rows(t, TWO, (ROWS, ROWS), TWO + 3), "index 4 is outside"),
    (lambda t: core.add_rows(t, TWO, (), TWO), "no arrays"),
    (lambda t: core.add_rows(t, TWO, (ROWS, np.ones((2, 2), "f")), TWO), "width or dtype"),
    (lambda t: core.copy_rows(t, TWO, np.ones((2, 4), "f"), None), "width or dtype"),
    (lambda t: core.add_rows(t, TWO, ROWS.astype("i4"), None), "width or dtype"),
    (lambda t: core.add_rows(t, TWO, ROWS.astype(">f4"), None), "stays with numpy"),
    (lambda t: core.copy_rows(t, TWO[:1], ROWS, None), "numbers of rows"),
    (lambda t: core.copy_rows(t, TWO.astype("i4"), ROWS, None), "64-bit integers"),
    (lambda t: core.copy_rows(t, TWO.astype("f8"), ROWS, None), "64-bit integers"),
    (lambda t: core.copy_rows(t, TWO, ROWS[0], None), "two axes"),
    (lambda t: core.copy_rows(t[::2], TWO, ROWS, None), "contiguous"),
    (lambda t: core.copy_rows(t, TWO[::-1], ROWS, None), "contiguous"),
    (lambda t: core.add_rows(t, TWO, np.asfortranarray(ROWS), None), "contiguous"),
    (lambda t: core.copy_rows(np.broadcast_to(t, t.shape), TWO, ROWS, None), "read-only"),
    (lambda t: core.repeat_rows(t, TWO + 3, room(4)), "route"),
    (lambda t: core.repeat_rows(t, TWO, room(4) + 2), "route"),
    (lambda t: core.repeat_rows(t, TWO, room(5)), "route"),
    (lambda t: core.sum_repeats(ROWS, room(1), room(2), t[:0], room(1)), "no room"),
    (lambda t: core.sum_repeats(ROWS, room(1), room(2), t, room(0)), "needs a source"),
    (lambda t: core.sum_repeats(ROWS, room(1), room(2), t.reshape(6, 2), room(1)), "width"),
    (lambda t: core.arrange(TWO, TWO + 1, False, room(2), room(2), room(2), room(2)), "add up"),
    (lambda t: core.arrange(TWO, TWO * 2, False, room(2), room(1), room(2), room(2)), "much room"),
    (lambda t: core.arrange(TWO, TWO * 2, False, room(2), room(2), room(2), room(0)), "servers"),
    (lambda t: core.arrange(TWO, TWO * 2, False, room(2), room(2), room(2), room(3)), "servers"),
    (lambda t: core.find_keys([(room(0), TWO, 2)], TWO, room(2)), "needs cells"),
    (lambda t: core.find_keys([(room(4), TWO, 2)], TWO, room(1)), "needs a slot"),
    (lambda t: core.find_keys([(room(4), TWO, 1)], TWO, room(2)), "add up"),
    (lambda t: core.find_keys([(room(4), TWO, -1), (room(4), TWO, 3)], TWO, room(2)), "add up"),
    (lambda t: core.insert_keys(room(4) + 1, TWO, TWO), "full"),
    (lambda t: core.remove_keys(room(4), TWO, TWO), "not in the index"),
    (lambda t: pool(t[:1], places=TWO + 1), "bags do not fit"),
    (lambda t: pool(t[:1], bounds=TWO + 2), "bags do not fit"),
    (lambda t: pool(t[:1], bounds=1 - TWO), "bags do not fit"),
    (lambda t: pool(t), "bags do not fit"),
    (lambda t: pool(t[:1], ROWS.astype("f8")), "stays with torch"),
    (lambda t: pool(t.reshape(1, 12)), "width or dtype"),
    (lambda t: core.spread_bags(t, None, ROWS[:1], TWO, TWO, TWO, False), "numbers of rows"),
    (lambda t: core.spread_bags(t[:2], None, ROWS[:1, ::-1], TWO, TWO, TWO, False), "contiguous"),
    (lambda t: update(ADAGRAD, (t,)), "its state"),
    (lambda t: update((8, 0, 0, 0, 0, 0), (t,)), "its state"),
    (lambda t: update(ADAGRAD, (t, t[:1].copy())), "index 1 is outside"),
    (lambda t: update(ADAGRAD, (t, t.astype("f8"))), "width or dtype"),
    (lambda t: update(ADAGRAD, (t, t.copy()), totals=ROWS.astype("i4")), "stays with numpy"),
    (lambda t: update(ADAGRAD, (t, t.copy()), counts=room((1, 1))), "index 1 is outside"),
    (lambda t: update(ADAGRAD, (t, t.copy()), counts=room((4, 2))), "width or dtype"),
    (lambda t: update(ADAM, (t, t.copy(), t.copy()), corrections=ROWS), "width or dtype"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_bad_operand_is_refused_before_anything_is_written(mistake, message):
    table = np.arange(12, dtype=np.float32).reshape(4, 3).copy()
    references = sys.getrefcount(table)
    with pytest.raises((ValueError, IndexError), match=message):
        mistake(table)
    assert table.ravel().tolist() == list(range(12))
    assert sys.getrefcount(table) == references
