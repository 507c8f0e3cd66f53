"""Judges tables that admit, evict and delete rows, for which no sum of pushes will do.

Each shard has queues of what it must apply: one of steps in sync mode, and otherwise one for each
worker. What it holds must come of applying the queues' first items, in some order.
"""

import copy
import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from shard_model import ShardModel

from psvar._data.tables.row_kernels import servers_of
from simulator.model import GONE
from simulator.shard_watch import check_lock, own_view
from simulator.table_ledger import OPEN_KEYS
from simulator.violation import Violation

START = 1


class Item(NamedTuple):
    step: tuple
    index: int  # of the op that makes it. In sync mode it is not used.
    pushes: list
    deleted: set


class PolicyLedger:
    """Its pulls make no rows."""

    def __init__(self, scenario, model, name):
        self.name, self.variable, self.model = name, scenario.variables[name], model
        self.keys = OPEN_KEYS[: self.variable.rows]
        self.watches = {}  # of the current run, by server

    def reread(self):
        for watch in self.watches.values():
            watch.queues = list(watch.make_queues(self.keys))

    def keys_of(self, rows):
        return np.array([self.keys[row] for row in rows], np.uint64)

    def starting_number(self):
        return START

    def delta(self, worker, op, width):
        return np.full((len(op.rows), width), _level(worker, op.amount), self.variable.dtype)

    def check_read(self, worker, begun, rows, values):
        for row, read in zip(rows, values.tolist(), strict=True):
            key = self.keys[row]
            (watch,) = (each for each in self.watches.values() if key in each.keys)
            allowed = {each.get(key, START) for each in watch.visible(worker, begun)}
            if len(set(read)) > 1 or read[0] not in allowed:
                raise Violation(f"a pull gave {read} for {self.name}[{row}], not one of {allowed}")

    def check_keys(self, worker, begun, keys):
        for watch in self.watches.values():
            own = sorted(key for key in keys if key in watch.keys)
            if own not in map(sorted, watch.visible(worker, begun)):
                raise Violation(f"{self.name} has the keys {keys}, which no pushes explain")

    def check_size(self, worker, begun, size):
        sizes = [list(map(len, each.visible(worker, begun))) for each in self.watches.values()]
        if not sum(map(min, sizes)) <= size <= sum(map(max, sizes)):
            raise Violation(f"{self.name} has {size} keys, but its shards may have {sizes}")


def _level(worker, amount):
    return amount * (2 * worker + 3)


class PolicyWatch:
    def __init__(self, ledger, table, place, server):
        ledger.watches[place] = self
        self._name, self._model, self._server = ledger.name, ledger.model, server
        self._shard, self._lock_key = own_view(table, place)
        owners = servers_of(ledger.keys_of(range(len(ledger.keys))), np.uint64(table.servers), True)
        self.keys = {key for key, owner in zip(ledger.keys, owners, strict=True) if owner == place}
        self.queues = list(self.make_queues(ledger.keys))
        share, evict, min_count = ledger.variable.policy
        # What the shard may have applied by now: how many items of each queue, and their outcome.
        self._now = [((0,) * len(self.queues), ShardModel(share, evict, min_count, START))]
        self._past = []
        self._seen, self.seen = ({}, {}), None

    def look(self):
        seen = [self._shard._header.tobytes()]
        for rows in self._shard._sets:
            seen += rows.keys.tobytes(), rows.arrays[0].tobytes()
        return seen

    def check(self, begun, rank, group):
        if (now := self._contents()) == self._seen:
            return False
        check_lock(self._name, self._lock_key, rank, self._server, group)
        reached, self._seen = self._reach(begun), now
        self._past += reached
        self._now = [(done, shard) for done, shard in reached if (shard.rows, shard.counts) == now]
        if not self._now:
            raise Violation(f"{self._name} has the rows and counts {now}, which no order explains")
        return True

    def visible(self, worker, begun):
        """The rows of each state that the pull which this worker began last may see."""
        model, index = self._model, begun[worker] - 1
        bound = model.visible_before(worker, begun)
        least = self._certain_before(bound)
        exact = 0 if model.in_rounds else worker
        if not model.in_rounds:
            step = model.lines[worker][index].reads_at
            least[worker] = sum(
                item.step < step if item.deleted else item.index < index
                for item in self.queues[worker]
            )
        return [
            shard.rows
            for done, shard in self._past + self._reach(begun)
            if done[exact] == least[exact] and all(map(int.__ge__, done, least))
        ]

    def check_final(self, model):
        census, least = self._shard.census(), self._certain_before(GONE)
        if not any(
            all(map(int.__ge__, done, least))
            and (shard.rows, shard.counts) == self._seen
            and (shard.admitted, shard.dropped, shard.evicted) == census[2:]
            for done, shard in self._reach(list(map(len, model.programs)))
        ):
            raise Violation(f"{self._name} ends with {self._seen}, {census}: no order explains it")

    def _certain_before(self, position):
        """How many items of each queue."""
        lost = {} if self._model.in_rounds else self._model.lost
        return [
            sum(item.step < position and item.index <= lost.get(worker, math.inf) for item in queue)
            for worker, queue in enumerate(self.queues)
        ]

    def _contents(self):
        self._shard.keys()  # which follows its growth
        return tuple(
            dict(zip(rows.keys.tolist(), rows.arrays[0][:, -1].tolist(), strict=False))
            if rows
            else {}
            for rows in (self._shard.rows, self._shard.candidates)
        )

    def _reach(self, begun):
        reached, todo = {}, list(self._now)
        while todo:
            done, shard = todo.pop()
            state = done, repr([sorted(each.items()) for each in (shard.rows, shard.scores)])
            totals = shard.admitted, shard.dropped, shard.evicted, str(shard.counts)
            if reached.setdefault((state, totals), (done, shard))[1] is not shard:
                continue
            for number, (queue, count) in enumerate(zip(self.queues, done, strict=True)):
                if count < len(queue) and self._is_due(number, queue[count], begun):
                    (after := copy.deepcopy(shard)).step(*queue[count][2:])
                    todo.append(((*done[:number], count + 1, *done[number + 1 :]), after))
        return list(reached.values())

    def _is_due(self, worker, item, begun):
        if self._model.in_rounds:
            return item.step < self._model.slowest(begun)
        if item.deleted:
            return item.index < begun[worker] and (
                item.step < self._model.lines[worker][begun[worker] - 1].reaches
            )
        return item.index < begun[worker]

    def make_queues(self, keys):
        model, steps = self._model, defaultdict(lambda: (defaultdict(Counter), set()))
        queues = [[] for _ in model.programs]
        for push in model.pushes[self._name]:
            own = Counter(keys[row] for row in push.rows if keys[row] in self.keys)
            changes = {key: _level(push.worker, push.amount) * n for key, n in own.items()}
            steps[push.step][0][push.worker].update(changes)
            queues[push.worker] += [Item(push.step, push.index, [changes], set())] * bool(own)
        for delete in model.deletes[self._name]:
            own = self.keys & {keys[row] for row in delete.rows}
            steps[delete.step][1].update(own)
            queues[delete.worker] += [Item(delete.step, delete.index, [], own)] * bool(own)
        if model.in_rounds:
            yield [Item(s, 0, list(steps[s][0].values()), steps[s][1]) for s in sorted(steps)]
        else:
            for queue in queues:
                yield sorted(queue, key=lambda item: (item.step, bool(item.deleted)))
