"""Plays one worker's program: makes psvar's calls, and shows the oracle their results."""

import numpy as np

from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine.average_worker import AverageWorker
from psvar._engine.local_copy import Selection
from psvar._engine.loop_worker import LoopWorker
from psvar._engine.replay import of_vote
from psvar._errors import UsageError
from psvar._protocol.calls import BARRIER, POLL, ArraySpec, Call
from psvar._protocol.events import Contribute, Enter, Leave, Submit
from psvar._protocol.messages import Failure
from psvar._protocol.specs import Spec
from psvar._runtime.session import make_worker
from simulator.average_user import AverageUser
from simulator.device import DeviceUser
from simulator.extremes import candidate
from simulator.readers import Reader, unless_root_is_lost
from simulator.table_user import TableUser
from simulator.tally import Tally
from simulator.violation import Violation

_LENGTHS = (23, 2, 2, 9, 9, 23)
_NOT_JUST_ONE_CALL = "sync", "merge", "barrier", "allreduce", "average", "start", "leave"
_BY_THE_READER = "publish", "latest", "tasks", "shared_tasks"


def spec_of(rank, scenario, op):
    (name,) = op.names
    variable = scenario.variables[name]
    size, itemsize = variable.size + op.extra_size, np.dtype(variable.dtype).itemsize
    spec = Spec(name, (size,), variable.dtype, itemsize, variable.reduce, op.root)
    if variable.rule:
        description = rank.store.registry.describe(Tally(variable.rule))
        return spec._replace(optimizer=description, slots=Tally.slots)
    is_plain = variable.dtype == "float32" and variable.reduce == "sum" and not variable.table
    return spec._replace(compress=1.0) if is_plain and scenario.compresses else spec


def _nothing():
    yield None


class User:
    def __init__(self, rank, oracle, backend):
        self.raised = None  # the name of the error that ended the program
        self.is_replaying = False
        self._rank = rank
        self._replays = {}
        self._oracle = oracle
        self._worker = make_worker(rank)
        self._id = self._worker.id
        self._copies = {}
        self._selections = {}
        averages = AverageWorker(rank, self._worker)
        self._device = backend and DeviceUser(rank, averages, backend, oracle)
        self._averages = AverageUser(averages, self._id, oracle, self._device)
        self._reader = Reader(rank, self._worker, oracle)
        self._loops = LoopWorker(rank)
        self._tables = TableUser(rank, self._worker, oracle)

    def next_call(self):
        """Runs the program up to its next call of psvar, and returns that as an operation."""
        oracle = self._oracle
        while (op := oracle.begin(self._id)).kind in ("change", "linger", "skip"):
            for name in op.names:
                kept = 0 if oracle.scenario.variables[name].is_extreme else self._array(name)
                self._array(name)[...] = kept + self._delta(op)
        self._rank.worker.is_leaving = op.kind == "leave"
        return self._checked(op)

    def after_error(self, error):
        """Leaves as `shutdown` does if the error was caught, and else as a `with` block does."""
        self._oracle.check_error(self._id, error)
        self.raised, self._rank.worker.is_leaving = type(error).__name__, True
        if self._oracle.scenario.catches_errors and self._rank.protocol.failure:
            return self._leave(None)
        return self._abandon()

    def _abandon(self):
        rank = self._rank
        if rank.protocol.failure is None:
            rank.fail_job(Failure("Error", f"worker {self._id} failed", rank.number))
        rank.tell(Submit(Leave()))
        yield from rank.await_end()

    def _checked(self, op):
        variables = self._oracle.scenario.variables
        if op.kind in _NOT_JUST_ONE_CALL:
            yield from getattr(self, f"_{op.kind}")(op)
        else:
            yield from self._rank.call(self._one_call(op))
            op = self._oracle.current_op(self._id)  # which the loss of its root rewrites
            if self._device:
                self._device.after_pull(filter(None, map(self._copies.get, op.reads)))
        values = {name: self._array(name) for name in op.reads if not variables[name].table}
        self._oracle.check_return(self._id, values)
        if op.kind in ("average", "finish") or op.meeting:
            self._averages.check()

    def _one_call(self, op):
        is_on_table = any(self._oracle.scenario.variables[name].table for name in op.names)
        if is_on_table and op.kind not in ("declare", "assign", "set_rate"):
            return getattr(self._tables, op.kind)(op)
        if op.kind in _BY_THE_READER:
            return getattr(self._reader, op.kind)(op)
        return getattr(self, f"_{op.kind}")(op)

    def _present(self, outcome):
        """The ids of those in a collective call. A replay has no outcome, and misses nobody."""
        ranks = enumerate(self._rank.membership.workers)
        present = {worker for worker, rank in ranks if not outcome or outcome.present >> rank & 1}
        self._oracle.check_present(self._id, present)
        return present

    def _array(self, name):
        """The one that the program changes and reads."""
        copy = self._copies[name]
        return self._device.tensors.get(copy, copy.value) if self._device else copy.value

    def _delta(self, op):
        ledger, size = self._oracle.ledgers[op.names[0]], self._copies[op.names[0]].value.size
        if self._oracle.scenario.variables[op.names[0]].is_extreme:
            return ledger.array(candidate(self._id, self._oracle.begun[self._id] - 1), size)
        return ledger.array(ledger.delta_level(self._id, op.amount), size)

    def _selection(self, op):
        """The same one each time, as in a real job, so that an earlier replay serves again."""
        if op.names not in self._selections:
            self._selections[op.names] = Selection(self._copies[name] for name in op.names)
        return self._selections[op.names]

    def _declare(self, op):
        has_root = False
        with unless_root_is_lost():
            yield from self._declare_with_root(op)
            has_root = True
        self._oracle.on_declared(self._id, op, has_root)

    def _declare_with_root(self, op):
        spec = spec_of(self._rank, self._oracle.scenario, op)
        self._replays.clear()
        name, ledger = spec.name, self._oracle.ledgers[spec.name]
        if self._oracle.scenario.variables[name].table:
            yield from self._tables.declare(spec)
        else:
            value = ledger.array(ledger.set_level(None) if op.root == self._id else -1, *spec.shape)
            self._copies[name] = yield from self._worker.declare(spec, value)
            if self._device:
                self._device.adopt(self._copies[name])

    def _push(self, op):
        delta = self._delta(op)
        yield from self._worker.push(self._copies[op.names[0]], delta)
        delta[...] = -1  # it is the caller's again

    def _pull(self, op):
        return self._worker.pull(self._selection(op))

    def _sync(self, op):
        call, worker, selection = self._rank.call, self._worker, self._selection(op)
        device, overlaps = self._device, self._oracle.scenario.overlaps and not op.barrier
        if device and op.weight and not (op.barrier or overlaps):
            selection = yield from device.sync(selection, op.weight)
        if device:
            device.before_push(selection.copies)
        if overlaps:
            yield from call(worker.start_sync(selection, op.weight))
            if not op.overlaps:
                yield POLL
                yield from self._merge(op)
            return
        replay = None
        if op.weight and not (op.barrier or device or worker.unchanged(selection)):
            replay = self._replay_of(op.names, lambda: worker.replay_of_sync(selection))
        usual = worker.sync(selection, None if op.weight == 1 else op.weight, op.barrier)
        yield from self._replayed(replay, None, op.weight, usual)
        if device:
            device.after_pull(selection.copies)

    def _merge(self, op):
        yield from self._rank.call(self._worker.finish_sync(selection := self._selection(op)))
        if self._device:
            self._device.after_pull(selection.copies)

    def _replay_of(self, key, make):
        """From the second call on, as in a real job."""
        if key in self._replays:
            self._replays[key] = self._replays[key] or make()
        return self._replays.setdefault(key)

    def _replayed(self, replay, operands, weight, usual):
        """As the driver does. It stops spinning whenever the replay has to wait."""
        if not (replay and (weight == 1 or replay.takes_weight) and replay.applies()):
            return (yield from self._rank.call(usual))
        self.is_replaying = True
        is_done = replay.start(operands, weight, 0, 1)
        while is_done is None:
            yield None
            if not replay.can_proceed():
                break
            is_done = replay.proceed(0, 1)
        self.is_replaying = False
        self._oracle.replays[bool(is_done)] += 1
        return None if is_done else (yield from self._rank.call(replay.rest()))

    def _average(self, op):
        def usual(operands, weight):
            return self._averages.worker.average(call, specs, operands, weight, waits)

        call, specs, operands = self._averages.begin(op)
        waits, replay, vote = op.kind == "average", None, Contribute(call, specs)
        if op.weight and not self._device:
            replay = self._replay_of((vote, waits), lambda: of_vote(self._rank, vote, usual))
        plain = usual(operands, op.weight)
        self._averages.note((yield from self._replayed(replay, operands, op.weight, plain)))

    _start = _average

    def _gap(self, op):
        position = self._oracle.passes_done(self._id)
        if self._loops.must_stop(position, op.amount > 0):
            yield from self._loops.stop(position, False, True, op.amount == 2)

    def _end(self, _):
        return self._loops.stop(self._oracle.passes_done(self._id), True, True, False)

    def _break(self, _):
        self._loops.quit(self._oracle.passes_done(self._id))
        yield from self._rank.call(_nothing())

    def _finish(self, _):
        return self._averages.finish()

    def _barrier(self, _):
        self._present((yield from self._collective(BARRIER, (), NO_OPERANDS)))

    def _save(self, _):
        return self._worker.checkpoint(Call("save"), "a save")

    def _collective(self, call, specs, operands):
        def usual(operands, _=1):
            return self._worker.collective(call, None, specs, operands)

        enter = Enter(call, 0, None, specs)
        replay = self._replay_of(enter, lambda: of_vote(self._rank, enter, usual))
        return self._replayed(replay, operands, 1, usual(operands))

    def _ramp(self):
        """Its length varies, so that it follows the tree or takes several rounds."""
        return np.arange(1, _LENGTHS[self._oracle.phase(self._id) % len(_LENGTHS)] + 1)

    def _allreduce(self, op):
        ramp = self._ramp()
        operands = Operands({0: ramp * 3**self._id}, {0: (total := np.empty_like(ramp))})
        call = Call("allreduce", "total", "sum", shape=ramp.shape, dtype="int64")
        usual = self._collective(call, (ArraySpec(len(ramp), "int64"),), operands)
        if op.refuses:
            usual = self._rank.call(
                self._worker.collective(Call("allreduce", "total", refusal="no"))
            )
        try:
            outcome = yield from usual
        except UsageError:
            self._oracle.check_refusal(self._id, True)
            return
        self._oracle.check_refusal(self._id, op.refuses)
        if op.refuses:
            return
        if (total != ramp * sum(3**worker for worker in self._present(outcome))).any():
            raise Violation(f"allreduce gave worker {self._id} {total}")

    def _broadcast(self, op):
        """Every other one is an allgather's last exchange, in which a second worker gives too."""
        gathers = self._oracle.phase(self._id) % 2
        givers = op.root, (op.root + gathers) % len(self._rank.membership.workers), op.root
        news = [self._ramp() * (op.root + 1), self._ramp()[::-1] * 7, np.float32([op.root])]
        specs = tuple(map(ArraySpec, map(len, news), (each.dtype.name for each in news), givers))
        heard = {number: np.empty_like(array) for number, array in enumerate(news)}
        own = {number: news[number] for number in heard if givers[number] == self._id}
        call = Call("broadcast", "news", root=None if gathers else op.root)
        present = self._present((yield from self._collective(call, specs, Operands(own, heard))))
        if any((heard[n] != news[n]).any() for n in heard if givers[n] in present):
            raise Violation(f"broadcast gave worker {self._id} {heard}, not {news}")

    def _assign(self, op):
        is_table, has_root = self._oracle.scenario.variables[op.names[0]].table, False
        with unless_root_is_lost():
            yield from self._tables.assign(op) if is_table else self._assign_variable(op)
            has_root = True
        self._oracle.agree(("the root of call", self._oracle.phase(self._id)), has_root)
        if not has_root:
            self._oracle.on_assign_without_root(self._id, op)

    def _assign_variable(self, op):
        ledger, copy = self._oracle.ledgers[op.names[0]], self._copies[op.names[0]]
        value = ledger.array(ledger.set_level(self._oracle.phase(self._id)), copy.value.size)
        return self._worker.assign(copy, value if op.root == self._id else None, op.root)

    def _set_rate(self, op):
        declared = self._rank.store.directory.by_name
        mask = sum(1 << declared[name].number for name in op.names)
        return self._worker.set_rate(Call("set_learning_rate", rate=float(op.amount), mask=mask))

    def _leave(self, _):
        self._rank.worker.write_back()
        yield from self._rank.call(self._worker.depart())
        yield from self._rank.call(self._rank.await_end())
