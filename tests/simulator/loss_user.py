"""Plays and judges jobs whose workers die. All workers run one program.

Worker w adds 16 ** w to each element, so the digits of a value count each worker's pushes.
"""

import contextlib
import math
from collections import Counter

import numpy as np

from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine.average_worker import AverageWorker
from psvar._engine.local_copy import Selection
from psvar._engine.loop_worker import LoopWorker
from psvar._engine.table_worker import TableWorker
from psvar._engine.task_worker import TaskWorker
from psvar._errors import Error, UsageError
from psvar._protocol.calls import BARRIER, POLL, ArraySpec, Call
from psvar._protocol.messages import Items
from psvar._runtime.session import make_worker
from simulator.readers import TASKS, Records
from simulator.user import spec_of
from simulator.violation import Violation

_BASE = 16


def _keys(table):
    return np.arange(table.rows, dtype=np.uint64)


class LossOracle:
    """It has the attributes of `Oracle` that the rest of the simulator reads."""

    device_steps = 0

    def __init__(self, scenario):
        self.scenario, self.records = scenario, Records(scenario)
        self.begun = [0] * len(scenario.programs)
        self.replays, self.loop_saves, self.saving = Counter(), set(), {}
        self.dead = set()  # ids, of observers too
        self.pushed = Counter()  # by name and worker
        self.certain = Counter()  # those before the worker's last returned sync or barrier
        self.finished_tasks = Counter()
        self._agreed = {}

    def current_op(self, worker):
        return self.scenario.programs[worker][self.begun[worker] - 1]

    def agree(self, worker, result, name=""):
        """What all workers must get from this line."""
        if (first := self._agreed.setdefault((self.begun[worker], name), result)) != result:
            raise Violation(f"{self.current_op(worker)} gave one worker {first}, and one {result}")

    def check_digits(self, name, values, least=0, most=math.inf):
        """`least` and `most` are the pushes that each living worker has in the values."""
        for worker in range(len(self.begun)):
            digits = values // _BASE**worker % _BASE
            low = min(least, self.certain[name, worker]) if worker in self.dead else least
            if ((digits < low) | (digits > min(most, self.pushed[name, worker]))).any():
                raise Violation(f"{name} has {digits} pushes of worker {worker}, not {low}")

    def check_sharers(self, worker, sharers):
        if not set(range(len(self.begun))) - self.dead <= sharers:
            raise Violation(f"{self.current_op(worker)} went on with only the workers {sharers}")
        self.agree(worker, sharers)

    def check_observed(self, values, earliest):
        for name, array in values.items():
            self.check_digits(name, array)
        return earliest

    def check_error(self, worker, error):
        left = len(set(range(len(self.begun))) - self.dead)
        if left >= self.scenario.min_workers or "min_workers" not in str(error):
            raise Violation(f"worker {worker} got {error!r}, although {left} workers live")

    def check_loop_save(self, save):
        self.loop_saves.add(save)
        told = enumerate(zip(*save[:2], strict=True))
        running = {at for worker, (at, is_over) in told if not is_over and worker not in self.dead}
        if self.scenario.mode == "sync" and len(running) > 1:
            raise Violation(f"{save} has the workers at different passes")

    def check_shards(self, *_):
        """Pulls judge them here."""

    check_cut = check_shards

    def check_end(self, raised):
        if any(raised) or len(self.dead) >= len(self.begun):
            return
        for loop in self.records.loops:
            counts = [self.finished_tasks[loop, place] for place in range(TASKS)]
            if min(counts) < 1 or sum(counts) > TASKS + len(self.dead):
                raise Violation(f"the tasks of loop {loop} were done {counts} times")


class LossUser:
    is_replaying = False

    def __init__(self, rank, oracle):
        self.raised = None
        self._rank, self._oracle, self._worker = rank, oracle, make_worker(rank)
        self._id = self._worker.id
        self._tables = TableWorker(rank, self._worker)
        self._tasks = TaskWorker(rank, self._worker)
        self._declared, self._passes = {}, 0
        self._own, self._ended = Counter(), Counter()  # pushes: all, and those that all must have

    def next_call(self):
        self._oracle.begun[self._id] += 1
        op = self._oracle.current_op(self._id)
        self._rank.worker.is_leaving = op.kind == "leave"
        return self._leave() if op.kind == "leave" else self._play(op)

    def after_error(self, error):
        self._oracle.check_error(self._id, error)
        self.raised, self._rank.worker.is_leaving = type(error).__name__, True
        return self._leave()

    def _play(self, op):
        if op.kind == "declare" or all(name in self._declared for name in op.names):
            yield from self._rank.call(getattr(self, f"_{op.kind}")(op))

    def _leave(self):
        yield from self._rank.call(self._worker.depart())
        yield from self._rank.call(self._rank.await_end())

    def _declare(self, op):
        scenario, (name,) = self._oracle.scenario, op.names
        spec, variable = spec_of(self._rank, scenario, op), scenario.variables[name]
        try:
            if variable.table:
                spec = spec._replace(
                    shape=(variable.rows, variable.size), is_table=True, init=("constant", 0.0)
                )
                self._declared[name] = yield from self._tables.declare(spec, [])
            else:
                value = np.full(spec.shape, -(op.root != self._id), spec.dtype)
                self._declared[name] = yield from self._worker.declare(spec, value)
        except Error:
            self._check_root_is_dead(op)
        if op.root != self._id:  # which does not wait for the others
            self._oracle.agree(self._id, name in self._declared)

    def _push(self, op):
        (name,) = op.names
        target, variable = self._declared[name], self._oracle.scenario.variables[name]
        self._own[name] += 1
        self._oracle.pushed[name, self._id] += 1
        delta = np.full(variable.size, _BASE**self._id, variable.dtype)
        if variable.table:
            rows = np.tile(delta, (variable.rows, 1))
            return self._tables.push_many([(target, _keys(variable), rows)])
        return self._worker.push(target, delta)

    def _pull(self, op):
        (name,) = op.names
        target, variable = self._declared[name], self._oracle.scenario.variables[name]
        if variable.table:
            pulls = yield from self._tables.start_pulls([(target, _keys(variable))], True)
            (values,) = yield from self._tables.finish_pulls(pulls)
        else:
            yield from self._worker.pull(Selection([target]))
            values = target.value
        self._check(name, values)

    def _sync(self, op):
        copies = [self._declared[name] for name in op.names]
        for name, copy in zip(op.names, copies, strict=True):
            copy.value[...] += _BASE**self._id
            self._own[name] += 1
            self._oracle.pushed[name, self._id] += 1
        yield from self._worker.sync(Selection(copies), 1, op.barrier)
        self._note_certain(op.barrier)
        for name, copy in zip(op.names, copies, strict=True):
            self._check(name, copy.value)

    def _barrier(self, _):
        self._check_present((yield from self._worker.collective(BARRIER)).present)
        self._note_certain(True)

    def _allreduce(self, op):
        ramp = np.arange(1, op.amount + 1)
        operands = Operands({0: ramp * _BASE**self._id}, {0: (total := np.empty_like(ramp))})
        call = Call("allreduce", "total", "sum", shape=ramp.shape, dtype="int64")
        specs = (ArraySpec(len(ramp), "int64"),)
        outcome = yield from self._worker.collective(call, None, specs, operands)
        sharers = self._check_present(outcome.present)
        if (total != ramp * sum(_BASE**worker for worker in sharers)).any():
            raise Violation(f"allreduce of the workers {sharers} gave {total}")

    def _refused(self, op):
        """Worker 1 refuses an average and an allreduce, whose arrays no later sum may take."""
        averages = AverageWorker(self._rank, self._worker)
        if self._id == 1:
            yield from averages.average(Call("average", refusal="no"), (), NO_OPERANDS, 0, False)
            yield from self._worker.collective(Call("allreduce", "total", refusal="no"))
            return
        mine, specs = np.ones(op.amount), (ArraySpec(op.amount, "float64"),)
        yield from averages.average(
            Call("average", op="mean"), specs, Operands({0: mine}, {0: mine})
        )
        with contextlib.suppress(UsageError):
            yield from self._allreduce(op)

    def _average(self, op):
        mine = np.full(op.amount, float(_BASE**self._id))
        call, specs = (
            Call("average", op="mean", leaves=(("tree", mine.shape, "float64"),)),
            (ArraySpec(len(mine), "float64"),),
        )
        averages = AverageWorker(self._rank, self._worker)
        yield from averages.average(call, specs, Operands({0: mine}, {0: mine}))
        workers = range(len(self._oracle.begun))
        for count in range(1, len(workers) + 1):
            sharers = {w for w in workers if round(mine[0] * count) // _BASE**w % _BASE}
            if sharers and np.allclose(mine, sum(_BASE**w for w in sharers) / len(sharers), 1e-12):
                return self._oracle.check_sharers(self._id, sharers)
        raise Violation(f"{mine} is the mean of no set of workers")

    def _broadcast(self, op):
        news, specs, operands = np.arange(op.amount), (), NO_OPERANDS
        if op.root == self._id:
            specs, operands = (ArraySpec(len(news), "int64"),), Operands({0: news}, {})
        call = Call("broadcast", "news", root=op.root)
        _, heard, _ = yield from self._worker.collective(call, None, specs, operands)
        self._oracle.agree(self._id, bool(heard))
        if not heard:
            self._check_root_is_dead(op)
        elif heard[0].tolist() != news.tolist():
            raise Violation(f"broadcast gave worker {self._id} {heard}")

    def _tasks_loop(self, _):
        request, oracle = self._tasks.begin(Items("", TASKS, 0), ""), self._oracle
        oracle.records.loops.add(request.loop)
        while (place := (yield from self._tasks.take(request))) is not None:
            yield POLL
            oracle.finished_tasks[request.loop, place] += 1

    def _save(self, _):
        return self._worker.checkpoint(Call("save"), "a save")

    def _gap(self, op):
        self._passes += 1
        if (loops := LoopWorker(self._rank)).must_stop(self._passes, op.amount > 0):
            yield from loops.stop(self._passes, False, True, False)

    def _end(self, _):
        return LoopWorker(self._rank).stop(self._passes, True, True, False)

    def _note_certain(self, is_barrier):
        for name, count in self._own.items():
            self._oracle.certain[name, self._id] = count
        if is_barrier or self._oracle.scenario.mode == "sync":
            self._ended = self._own.copy()

    def _check(self, name, values):
        oracle, is_sync = self._oracle, self._oracle.scenario.mode == "sync"
        oracle.check_digits(
            name, values, self._ended[name], self._own[name] if is_sync else math.inf
        )
        if (values // _BASE**self._id % _BASE != self._own[name]).any():
            raise Violation(f"worker {self._id} misses its own pushes in {values}")
        if is_sync:
            oracle.agree(self._id, values.tolist(), name)

    def _check_present(self, mask):
        ranks = self._rank.membership.workers
        sharers = {worker for worker, rank in enumerate(ranks) if mask >> rank & 1}
        self._oracle.check_sharers(self._id, sharers)
        return sharers

    def _check_root_is_dead(self, op):
        if op.root not in self._oracle.dead:
            raise Violation(f"{op} failed on worker {self._id}, although its root lives")
