"""Plays one worker's program: makes psvar's calls, and shows the oracle their results."""

import numpy as np

from psvar._node import payloads
from psvar._node.context import POLL, Block
from psvar._protocol.messages import Call, Failure
from psvar._protocol.placement import Spec
from psvar._runtime.member import make_worker
from psvar._worker.replica import select
from psvar._worker.worker import BARRIER
from simulator.table_user import TableUser
from simulator.tally import Tally
from simulator.violation import Violation


class User:
    def __init__(self, node, oracle):
        self.raised = None  # the name of the error that ended the program
        self.is_leaving = False
        self._node = node
        self._oracle = oracle
        self._worker = make_worker(node)
        self._id = self._worker.id
        self._replicas = {}
        self._tables = TableUser(node, self._worker, oracle)

    def next_call(self):
        """Runs the program up to its next call of psvar, and returns that as an operation."""
        oracle = self._oracle
        while (op := oracle.begin(self._id)).kind == "change":
            self._replicas[op.names[0]].value += self._delta(op)
        self.is_leaving = op.kind == "leave"
        return self._checked(op)

    def after_error(self, error):
        """Leaves as `shutdown` does if the error was caught, and else as a `with` block does."""
        self._oracle.check_error(self._id, error)
        self.raised, self.is_leaving = type(error).__name__, True
        if self._oracle.scenario.catches_errors and self._node.monitor.failure:
            return self._worker.leave()
        return self._abandon()

    def _abandon(self):
        node = self._node
        if node.monitor.failure is None:
            node.monitor.fail_job(Failure("Error", f"worker {self._id} failed", node.context.rank))
        node.meetings.depart()
        yield Block(lambda: node.meetings.finished, "leave")

    def _checked(self, op):
        variables = self._oracle.scenario.variables
        if op.kind not in ("declare", "set_rate") and any(variables[n].table for n in op.names):
            yield from getattr(self._tables, op.kind)(op)
        else:
            yield from getattr(self, f"_{op.kind}")(op)
        values = {n: self._replicas[n].value for n in op.reads if not variables[n].table}
        self._oracle.check_return(self._id, values)

    def _delta(self, op):
        ledger, size = self._oracle.ledgers[op.names[0]], self._replicas[op.names[0]].value.size
        return ledger.array(ledger.delta_level(self._id, op.amount), size)

    def _selection(self, op):
        return select(*(self._replicas[name] for name in op.names))

    def _declare(self, op):
        (name,) = op.names
        variable, ledger = self._oracle.scenario.variables[name], self._oracle.ledgers[name]
        size, itemsize = variable.size + op.extra_size, np.dtype(variable.dtype).itemsize
        spec = Spec(name, (size,), variable.dtype, itemsize, variable.reduce, op.root)
        if variable.rule:
            recipe = self._node.context.catalog.describe(Tally(variable.rule))
            spec = spec._replace(optimizer=recipe, slots=Tally.slots)
        if variable.table:
            yield from self._tables.declare(spec)
        else:
            is_plain = (
                variable.dtype == "float32" and variable.reduce == "sum" and not variable.rule
            )
            if is_plain and self._oracle.scenario.compresses:
                spec = spec._replace(compress=1.0)
            value = ledger.array(ledger.set_level(None) if op.root == self._id else -1, size)
            self._replicas[name] = yield from self._worker.declare(spec, value)

    def _push(self, op):
        delta = self._delta(op)
        yield from self._worker.push(self._replicas[op.names[0]], delta)
        delta[...] = -1  # it is the caller's again

    def _pull(self, op):
        return self._worker.pull(self._selection(op))

    def _sync(self, op):
        if op.barrier or not self._oracle.scenario.overlaps:
            yield from self._worker.sync(self._selection(op), op.weight, op.barrier)
        else:
            yield from self._worker.start_sync(self._selection(op), op.weight)
            yield POLL
            yield from self._worker.finish_sync(self._selection(op))

    def _barrier(self, _):
        return self._worker.meet(BARRIER)

    def _allreduce(self, _):
        workers = len(self._oracle.scenario.programs)
        call, payload = payloads.pack_allreduce(np.array([3**self._id, 1]), "sum", "total")
        result = yield from self._worker.meet(call, payload)
        total = payloads.unpack_allreduce(call, result, workers).tolist()
        if total != [3**workers // 2, workers]:
            raise Violation(f"allreduce gave worker {self._id} {total}")

    def _broadcast(self, op):
        news = np.array([op.root, self._oracle.phase(self._id)])
        payload = payloads.pack_broadcast(news) if op.root == self._id else payloads.NOTHING
        result = yield from self._worker.meet(Call("broadcast", "news", root=op.root), payload)
        if (heard := payloads.unpack_broadcast(result)).tolist() != news.tolist():
            raise Violation(f"broadcast gave worker {self._id} {heard}, not {news}")

    def _assign(self, op):
        ledger, replica = self._oracle.ledgers[op.names[0]], self._replicas[op.names[0]]
        value = ledger.array(ledger.set_level(self._oracle.phase(self._id)), replica.value.size)
        return self._worker.assign(replica, value if op.root == self._id else None, op.root)

    def _set_rate(self, op):
        declared = self._node.context.directory.by_name
        mask = sum(1 << declared[name].number for name in op.names)
        return self._worker.set_rate(Call("set_learning_rate", rate=float(op.amount), mask=mask))

    def _leave(self, _):
        return self._worker.leave()
