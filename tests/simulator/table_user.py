"""Makes one worker's calls on tables, and shows the ledgers their results."""

from collections import deque

import numpy as np

from psvar._data.messages import CENSUS, KEYS
from psvar._engine.local_walk import LocalWalk
from psvar._engine.table_worker import TableWorker
from psvar._protocol.calls import Call
from simulator.violation import Violation

_ROWS_IN_A_BLOCK = 2


def _named(form, keys, width):
    """The keys and columns that name these whole rows. A patch has its columns in reverse."""
    if form == "elements":
        return keys.repeat(width), np.tile(np.arange(width), len(keys))
    return range(len(keys)) if form == "slice" else keys, range(width)[
        ::-1
    ] if form == "patch" else None


def _in_form(form, rows):
    return (
        rows.reshape(-1, 1)
        if form == "elements"
        else rows[:, ::-1].copy()
        if form == "patch"
        else rows
    )


class TableUser:
    """Each public method plays the op of its name."""

    def __init__(self, rank, worker, oracle):
        self._tables = TableWorker(rank, worker)
        self._rank = rank
        self._worker = worker
        self._id = worker.id
        self._open_step = rank.open_step
        self._servers = len(rank.membership.servers)
        self._oracle = oracle
        self._stored = {}
        self._prefetched = deque()

    def declare(self, spec):
        """`spec` is that of a variable with the shape of one row."""
        ledger = self._oracle.ledgers[spec.name]
        kind, blocks = ledger.variable.table, []
        if kind == "array":
            keys, rows = (
                ledger.keys_of(range(len(ledger.rows))),
                ledger.starting_rows(spec.shape[0]),
            )
            for start in range(0, len(keys), _ROWS_IN_A_BLOCK):
                block = slice(start, start + _ROWS_IN_A_BLOCK)
                blocks.append((keys[block], rows[block]))
        spec = spec._replace(
            shape=(0 if kind == "open" else len(ledger.rows), *spec.shape),
            is_table=True,
            init=("array",) if kind == "array" else ("constant", ledger.starting_number()),
            open=kind == "open",
        )
        if policy := ledger.variable.policy:
            spec = spec._replace(min_count=policy.min_count)
            if policy.share:
                spec = spec._replace(max_rows=policy.share * self._servers, evict=policy.evict)
        self._stored[spec.name] = yield from self._tables.declare(spec, blocks)
        if any(op.left_open for op in self._oracle.scenario.programs[self._id]):
            self._open_step.tables |= 1 << self._stored[spec.name].number

    def push(self, op):
        pushes = [
            (table, ledger.keys_of(op.rows), ledger.delta(self._id, op, table.width))
            for table, ledger in self._all_of(op)
        ]
        table, keys, delta = pushes[0]
        if op.form == "put" and not self._worker.has_pushed(table.number):
            (held,) = yield from self._tables.pull_many([(table, keys)])
            yield from self._tables.push(table, keys, delta)  # which the put cancels
            yield from self._tables.put(table, keys, held)
        if op.form:
            keys, columns = _named(op.form, keys, table.width)
            yield from self._tables.push(table, keys, _in_form(op.form, delta), columns)
        else:
            yield from self._tables.push_many(pushes)
        for _, keys, delta in pushes:
            keys[...], delta[...] = 1, -1  # they are the caller's again

    def delete(self, op):
        table, ledger = self._look_up(op)
        yield from self._tables.delete(table, keys := ledger.keys_of(op.rows))
        keys[...] = 1

    def pull(self, op):
        if not op.form and len(op.rows) % 2:
            yield from self._borrow(op)
            return
        pulls = yield from self._start_pulls(op)
        yield from self._finish_pulls(op, self._oracle.begun[self._id], pulls)

    def prefetch(self, op):
        pulls = yield from self._start_pulls(op)
        self._prefetched.append((op, self._oracle.begun[self._id], pulls))

    def result(self, _):
        """The oldest prefetch's rows, which are judged as a pull at its place in the program."""
        return self._finish_pulls(*self._prefetched.popleft())

    def keys(self, op):
        table, ledger = self._look_up(op)
        keys = np.concatenate((yield from self._tables.ask_servers(table, KEYS)))
        ledger.check_keys(self._id, self._oracle.begun, keys.tolist())

    def len(self, op):
        table, ledger = self._look_up(op)
        censuses = yield from self._tables.ask_servers(table, CENSUS)
        ledger.check_size(self._id, self._oracle.begun, sum(int(each[0]) for each in censuses))

    def assign(self, op):
        table, ledger = self._look_up(op)
        phase = self._oracle.phase(self._id)
        rows = ledger.array(op.rows, lambda row: row.set_level(phase), table.width)
        for place, row in enumerate(op.rows):
            if row in op.rows[place + 1 :]:
                rows[place] = -1  # a repeated row's last value counts
        new = (ledger.keys_of(op.rows), rows) if op.root == self._id else None
        if op.form == "local":
            walk = LocalWalk(self._rank, self._tables, table, writes=True)
            yield from self._run(walk.begin())
            while block := (yield from self._run(walk.advance())):
                block[1][...] = rows[block[0]]
        elif op.form == "put":
            barrier = Call("barrier", f"put {op.names[0]}")  # to the model, no other meets it
            yield from self._worker.collective(barrier)
            yield from self._tables.put(table, *new) if new else ()
            yield from self._worker.collective(barrier)
        else:
            yield from self._tables.assign(table, *new or (None, None), op.root)

    def _run(self, stages):
        result = None
        while True:
            try:
                stage = stages.send(result)
            except StopIteration as stop:
                return stop.value
            result = yield from self._worker.collective(stage) if type(stage) is Call else stage

    def local(self, op):
        (table, ledger), oracle = self._look_up(op), self._oracle
        seen = oracle.walks[oracle.phase(self._id)]
        walk = LocalWalk(self._rank, self._tables, table, writes=False)
        yield from self._run(walk.begin())
        while block := (yield from self._run(walk.advance())):
            rows = [ledger.keys.index(key) for key in block[0].tolist()]
            ledger.check_read(self._id, oracle.begun, rows, block[1])
            seen += [(self._id, key) for key in block[0].tolist()]
        keys = sorted({key for _, key in seen})
        of_the_living = [key for worker, key in seen if worker not in oracle.dead]
        if table.is_open:
            ledger.check_keys(self._id, oracle.begun, keys)
        if len(set(of_the_living)) < len(of_the_living) or not (
            table.is_open or keys == ledger.keys
        ):
            raise Violation(f"{op} gave these workers these keys: {seen}")

    def _start_pulls(self, op):
        pulls = [(table, ledger.keys_of(op.rows)) for table, ledger in self._all_of(op)]
        keys, columns = _named(op.form, pulls[0][1], pulls[0][0].width)
        return self._tables.start_pulls(
            [(pulls[0][0], keys), *pulls[1:]], self._creates(op), columns
        )

    def _creates(self, op):
        """A table with a bound or a least count makes no rows by itself."""
        table, ledger = self._look_up(op)
        return not ledger.variable.policy or table.spec.has_policy

    def _borrow(self, op):
        """As the embeddings pull: in sync mode they read the host's shards with no lock."""
        named, bundle = self._all_of(op), self._tables._rows.bundle
        pulls = [(bundle((t.number,)), t.route(ledger.keys_of(op.rows))) for t, ledger in named]

        def use(place, rows):
            table, ledger = named[place]
            values = table.kernels.joined(rows)[pulls[place][1].places]
            ledger.check_read(self._id, self._oracle.begun, op.rows, values)
            return values

        return self._tables.borrow(pulls, self._creates(op), use)

    def _finish_pulls(self, op, begun_then, pulls):
        pulled = yield from self._tables.finish_pulls(pulls)
        begun = list(self._oracle.begun)
        begun[self._id] = begun_then
        for (table, ledger), values in zip(self._all_of(op), pulled, strict=True):
            rows = _in_form(op.form, values).reshape(len(op.rows), table.width)
            ledger.check_read(self._id, begun, op.rows, rows)

    def _all_of(self, op):
        return [(self._stored[name], self._oracle.ledgers[name]) for name in op.names]

    def _look_up(self, op):
        return self._all_of(op)[0]
