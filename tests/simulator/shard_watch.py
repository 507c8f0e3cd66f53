"""Looks into the shards of one group after each event, and shows the ledgers every change.

A watch's `look` gives raw bytes, cheaply. Its `check` is called when they differ from its `seen`.
"""

import numpy as np

from psvar._data.tables.open_shard import OpenShard
from psvar._data.tables.row_kernels import servers_of
from simulator.tally import check_record
from simulator.violation import Violation


def _changes(olds, news, first=0):
    pairs = enumerate(zip(olds, news, strict=True), first)
    return [(index, old, new) for index, (old, new) in pairs if old != new]


class VariableWatch:
    def __init__(self, ledger, buffer, first, start, stop):
        """`first` is the index in the variable of the shard's first element."""
        self._ledger, self._first = ledger, first
        self._buffer, self._start = buffer, start
        self._values = buffer.values[start:stop]
        self._state = [array[start:stop] for array in buffer.state]
        self.look, self.seen = self._values.tobytes, bytes(self._values.nbytes)

    def check(self, begun, rank, group):
        olds = np.frombuffer(self.seen, self._values.dtype).tolist()
        changes = _changes(olds, self._values.tolist(), self._first)
        if self._ledger.check_write(begun, changes):
            for index, _, _ in changes:
                if not group.was_locked(rank, self._key_of(index)):
                    name = self._ledger.name
                    raise Violation(f"rank {rank} wrote {name}[{index}] without its lock")
        return True

    def _key_of(self, index):
        element = self._start + index - self._first
        return self._buffer.offset + max(
            start for start in self._buffer.segment.lock_starts if start <= element
        )

    def check_at(self, position):
        self._ledger.check_at(position, self._first, self._values.tolist())

    def levels(self):
        return self._ledger.pushes_of_the_living(self._first, self._values.tolist())

    def check_final(self, model):
        self._ledger.check_final(self._first, self._values.tolist())
        if model.variables[self._ledger.name].rule:
            check_record(model, self._ledger.name, None, self._state)


def own_view(table, place):
    """The shard, and its lock's key. Looking at it brings no rank up to date."""
    shard = table.shards[place]
    if table.is_open and (site := shard._site):
        shard = OpenShard(table, place, site.region.memory, site)
    return shard, next(iter(shard.lock.keys), None)


def check_lock(name, key, rank, server, group):
    """Only its server goes without an open shard's lock, in a step, while no worker is at it."""
    is_unlocked = key is not None and not group.was_locked(rank, key)
    if is_unlocked and (rank != server or any(held == key for _, held in group.locks)):
        raise Violation(f"rank {rank} wrote {name} without its lock")


class TableWatch:
    def __init__(self, ledger, table, place, server):
        self._ledger, self._table, self._server = ledger, table, server
        self._shard, self._key = own_view(table, place)
        keys = ledger.keys_of(range(len(ledger.rows)))
        servers = servers_of(keys, np.uint64(table.servers), table.is_open).tolist()
        self._own_rows = [row for row, server in enumerate(servers) if server == place]
        is_array = ledger.variable.table == "array"
        # What a server writes by itself, with no lock, before anybody may use a row.
        self._start = None if is_array else [ledger.starting_number()] * table.width
        blank = self._start if table.is_open else [0] * table.width
        self._rows = dict.fromkeys(self._own_rows, blank)
        self._seen = self.seen = None

    def look(self):
        values = self._shard.arrays[0].tobytes()
        return (values, self._shard._header.tobytes()) if self._table.is_open else values

    def check(self, begun, rank, group):
        if self._table.is_open:
            self._shard._follow()
        if (now := (self._shard._values.tobytes(), self._shard.size)) == self._seen:
            return False
        has_lock = self._key is None or group.was_locked(rank, self._key)
        has_lock |= self._ledger.is_set_without_lock(begun)
        if self._table.is_open and self._shard.size:
            check_lock(self._ledger.name, self._key, rank, self._server, group)
        self._seen, values = now, self._shard._values.tolist()
        for row, slot in self._slots().items():
            old, new, ledger = self._rows[row], values[slot], self._ledger.rows[row]
            self._rows[row] = new
            if old == new or (new == self._start and not any(old)):
                continue
            if ledger.check_write(begun, _changes(old, new)) and not has_lock:
                raise Violation(f"rank {rank} wrote {ledger.name} without its lock")
        return True

    def check_final(self, model):
        slots = self._slots()
        for row, values in self._rows.items():
            self._ledger.rows[row].check_final(0, values)
            if self._ledger.variable.rule:
                arrays = self._shard.arrays[1 : len(self._table.columns) - 1]
                state = [a[slots[row]] if row in slots else np.zeros(1) for a in arrays]
                check_record(model, self._ledger.name, row, state)

    def _slots(self):
        """Where the shard has each row that exists. It asks in a way that makes no row."""
        if not self._table.is_open:
            return {row: row // self._table.servers for row in self._own_rows}
        keys = self._shard.keys().tolist()
        return {self._ledger.keys.index(key): slot for slot, key in enumerate(keys)}
