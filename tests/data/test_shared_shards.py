"""Two ranks' views of an open table in real shared memory."""

import os
import resource

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from psvar._data.store import Store
from psvar._data.tables.key_index import KeyIndex
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.specs import Spec
from psvar._transport.memory import SharedMemory

SPEC = Spec("E", (0, 256), "float32", 4, "sum", is_table=True, init=("constant", 1), open=True)


def views():
    first, membership = SharedMemory.create(), Membership(["host"] * 2, [True] * 2, None)
    tables = []
    for rank, memory in enumerate([first, SharedMemory.open(first.address)]):
        store = Store(rank, membership, Options("sync"), memory)
        store.add(store.directory.add(SPEC))
        tables.append(store.tables[0])
    for table in tables:
        table.join_group(100)
    return first, *tables


def keys(count):
    return np.arange(count, dtype=np.uint64)


def read(shard, count):
    out = np.empty((count, 256), np.float32)
    shard.read_into(keys(count), out, np.arange(count), create=True)
    return out


def test_a_shard_claims_the_room_that_it_found_free(monkeypatch):
    """Or all shards of a host would count on the same memory, and the kernel would kill a rank."""
    monkeypatch.setattr(SharedMemory, "use_huge_pages", lambda *_: None)  # as before Linux 6.1
    memory, table, _ = views()
    read(table.shards[0], 8000)
    assert os.fstat(memory.address[1]).st_blocks * 512 >= table.shards[0]._values.nbytes


def test_rows_that_one_rank_holds_stay_in_place_while_another_grows_the_shard():
    _, ours, theirs = views()
    read(ours.shards[0], 1)
    held = ours.shards[0]._values
    read(theirs.shards[0], 8000)
    theirs.shards[0].overwrite(keys(1), np.full((1, 256), 5, np.float32))
    assert_array_equal(held[0], 5)
    assert_array_equal(read(ours.shards[0], 8000)[:, 0], [5] + [1] * 7999)
    assert ours.shards[0].size == 8000


def test_nobody_gets_the_lock_of_a_shard_whose_growth_was_interrupted(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    _, ours, theirs = views()
    monkeypatch.setattr(KeyIndex, "insert", interrupt)
    with pytest.raises(KeyboardInterrupt):
        read(ours.shards[0], 100)
    assert not theirs.shards[0].lock.is_free()
    assert theirs.shards[1].lock.is_free()


def test_with_a_limit_on_file_sizes_rows_go_by_messages():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 40, limits[1]))
    try:
        _, table, _ = views()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert table.outbox is None
    assert list(table.shards) == [0]
    assert not table.shards[0].lock.keys
