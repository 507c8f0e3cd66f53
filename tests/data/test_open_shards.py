"""Open shards against a model in plain dicts, with both kinds of kernels at work on one shard."""

import numpy as np
import pytest
from shard_model import ShardModel

from psvar._data.messages import ADD
from psvar._data.store import Store
from psvar._data.tables import eviction, key_index, row_kernels
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.key_index import KeyIndex
from psvar._data.tables.parts import Part
from psvar._data.tables.row_kernels import Totals
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.specs import Spec
from psvar._transport.memory import SharedMemory


def two_views(**policy):
    """Of one server's shard: its own, compiled if that can be, and a worker's in numpy."""
    spec = Spec("E", (0, 1), "int64", 8, "sum", is_table=True, init=("constant", 7), open=True)
    first, membership = SharedMemory.create(), Membership(["host"] * 2, [True] * 2, 1)
    memories, tables = [first, SharedMemory.open(first.address)], []
    for rank in (*membership.servers, *membership.workers):
        store = Store(rank, membership, Options("async", fast=not tables), memories.pop())
        store.add(store.directory.add(spec._replace(**policy)))
        tables.append(store.tables[0])
    tables[1].join_group(100)
    return tables


def apply_step(table, pushes):
    bundle = Bundle([table])
    staged = [Part(ADD, (0,), [len(keys)], keys, None, Totals((rows,))) for keys, rows in pushes]
    push, counts = bundle.merge_for_shard(staged, 0)
    bundle.at(0).apply(push, 1, counts)


def read(shard, keys):
    shard.read_into(keys, out := np.empty((len(keys), 1), np.int64), np.arange(len(keys)), False)
    return out[:, 0].tolist()


@pytest.mark.parametrize("min_count", [1, 3])
@pytest.mark.parametrize(
    ("max_rows", "evict"), [(None, None), *((n, e) for n in (1, 9, 300) for e in ("lru", "lfu"))]
)
def test_a_shard_holds_what_the_model_does(max_rows, evict, min_count, monkeypatch):
    monkeypatch.setattr(eviction, "_LEAST_LATECOMERS", 20)
    monkeypatch.setattr(eviction, "_SAMPLES_BELOW_LIMIT", 3)
    tables = two_views(max_rows=max_rows, evict=evict, min_count=min_count)
    model, rng = ShardModel(max_rows, evict, min_count, start=7), np.random.default_rng(0)
    names = np.append(rng.integers(2**64, size=998, dtype=np.uint64), np.uint64([0, 2**64 - 1]))

    def some(most):
        return np.unique(names[(rng.random(rng.integers(most + 1)) ** 2 * 1000).astype(int)])

    for _ in range(250):
        table, most = tables[rng.integers(2)], rng.choice([3, 3, 12, 12, 12, 60, 600])
        pushes = [some(most) for _ in range(rng.integers(4))]
        pushes = [(keys, rng.integers(9, size=(len(keys), 1))) for keys in pushes]
        if rng.random() < 0.2:
            table.shards[0].delete(deleted := some(40))
            model.step([], deleted.tolist())
        if rng.random() < 0.1:
            table.shards[0].overwrite(assigned := some(most), np.full((len(assigned), 1), -3))
            model.assign(dict.fromkeys(assigned.tolist(), -3))
        apply_step(table, pushes)
        model.step([dict(zip(k.tolist(), v[:, 0].tolist(), strict=True)) for k, v in pushes])

        shard = tables[rng.integers(2)].shards[0]
        assert sorted(shard.keys().tolist()) == sorted(model.rows)
        assert read(shard, names) == [model.rows.get(key, 7) for key in names.tolist()]
        assert shard.census()[2:] == (model.admitted, model.dropped, model.evicted)
    assert model.evicted or not max_rows


def test_a_shard_that_deletes_have_emptied_can_overflow_at_once():
    table, _ = two_views(max_rows=1, evict="lfu")
    shard = table.shards[0]

    def push(*keys):
        apply_step(table, [(np.uint64(keys), np.ones((len(keys), 1), np.int64))])

    for key in (5, 5, 1):  # the queue now ends with key 5 and its score of 2
        push(key)
    shard.delete(np.uint64([5]))
    push(1)  # a latecomer, which outlives its row
    shard.delete(np.uint64([1]))
    push(2, 3)
    assert shard.keys().tolist() == [3]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_endless_new_keys_take_no_more_memory_once_a_shard_is_full(evict):
    table, _ = two_views(max_rows=3000, evict=evict, min_count=2)
    shard, sizes = table.shards[0], []
    for step in range(200):
        keys = np.arange(1000 * step, 1000 * step + 1500, dtype=np.uint64)  # a third come again
        apply_step(table, [(keys, np.ones((1500, 1), np.int64))])
        sizes.append(shard.census().bytes)
    assert (shard.size, shard.candidates.size) == (3000, 3000)
    assert sizes[20] == sizes[-1] < 3000 * 2 * 80


def test_the_index_grows_in_small_steps_and_stays_small(monkeypatch):
    moved, insert = [], KeyIndex.insert
    monkeypatch.setattr(key_index, "_MOST_SPARE_CELLS", 64)
    monkeypatch.setattr(KeyIndex, "insert", lambda *a: (moved.append(len(a[1])), insert(*a)))
    shard = two_views()[0].shards[0]
    for start in range(0, 100_000, 100):
        moved.clear()
        keys = np.arange(start, start + 100, dtype=np.uint64)
        shard.overwrite(keys, keys.view(np.int64)[:, None])
        assert sum(moved) < 700
        assert start < 5000 or shard.census().bytes < 44 * shard.size  # of which 8 are the value
    assert read(shard, np.arange(100_000, dtype=np.uint64)) == list(range(100_000))


def test_keys_with_the_same_bits_in_their_cells_stay_apart():
    keys = np.arange(400_000, dtype=np.uint64)
    hashes = row_kernels.mix(keys).astype(np.uint32)
    values, counts = np.unique(hashes, return_counts=True)
    twins = keys[hashes == values[counts > 1][0]]
    for table in two_views():
        shard = table.shards[0]
        shard.overwrite(twins[:1], np.array([[1]]))
        assert read(shard, twins) == [1, 7]
        shard.overwrite(twins[1:], np.array([[2]]))
        assert read(shard, twins) == [1, 2]
        shard.delete(twins[:1])
        assert read(shard, twins) == [7, 2]
        shard.delete(twins)
