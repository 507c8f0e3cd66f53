"""Judges one run of a scenario: its calls' returns and errors, and every write to a shard."""

from collections import Counter

from simulator.ledger import make_ledger
from simulator.model import Model
from simulator.policy_watch import PolicyLedger, PolicyWatch
from simulator.readers import Records
from simulator.shard_watch import TableWatch, VariableWatch
from simulator.table_ledger import TableLedger
from simulator.violation import Violation


def _ledger_for(variable):
    return PolicyLedger if variable.policy else TableLedger if variable.table else make_ledger


class Expectations:
    """What holds for all runs of a scenario, whichever hosts share memory."""

    def __init__(self, scenario):
        self.model = Model(scenario)
        if scenario.fails_with:
            self.model.errors = {scenario.fails_with, "Error"}
        self.bits = {}  # of each average, by its phase and number
        self.ledgers = {
            name: _ledger_for(variable)(scenario, self.model, name)
            for name, variable in scenario.variables.items()
        }


class Oracle:
    def __init__(self, scenario, expectations):
        self.scenario = scenario
        self.ledgers = expectations.ledgers
        self.begun = [0] * len(scenario.programs)
        self.replays = Counter()  # by whether they completed their call
        self.bits = expectations.bits
        self.loop_saves = set()
        self.device_steps = 0
        self.records = Records(scenario)
        self.saving = {}  # by rank: the names that it is saving now
        self._model = expectations.model
        self._watches = {}  # by group, and then by name and server
        self._declared = {}  # by rank: how many declarations it had heard of after its last event

    def begin(self, worker):
        self.begun[worker] += 1
        return self.current_op(worker)

    def current_op(self, worker):
        return self.scenario.programs[worker][self.begun[worker] - 1]

    def phase(self, worker):
        return self._model.lines[worker][self.begun[worker] - 1].reaches[0]

    def sharers(self, worker):
        """Of the average that this worker has just begun: each worker's weight, and its number.

        One that refuses has None.
        """
        for (_, number), offers in self._model.averages.items():
            if offers.get(worker, (None,))[0] == self.begun[worker] - 1:
                return {
                    w: None if op.refuses else op.weight for w, (_, op) in offers.items()
                }, number
        raise AssertionError

    def is_refused(self, worker):
        """Whether the collective call that this worker has just begun must raise."""
        phase = self.phase(worker)
        calls = ([op for op in ops if op.meeting] for ops in self.scenario.programs)
        return any(op.refuses for ops in calls for op in ops[phase : phase + 1])

    def passes_done(self, worker):
        return sum(op.kind == "gap" for op in self.scenario.programs[worker][: self.begun[worker]])

    def check_loop_save(self, save):
        self.loop_saves.add(save)
        for worker, told in enumerate(zip(*save[:2], strict=True)):
            kinds = [op.kind for op in self.scenario.programs[worker][: self.begun[worker]]]
            is_out = "end" in kinds or "break" in kinds
            if not (kinds[-1] == "gap" or is_out) or told != (self.passes_done(worker), is_out):
                raise Violation(f"{save} began while worker {worker} was at {kinds}")
        if self.scenario.mode == "sync" and len(set(save.running)) > 1:
            raise Violation(f"{save} has the workers at different passes")

    def check_return(self, worker, values):
        if not self._model.may_return(worker, self.begun):
            op = self.current_op(worker)
            raise Violation(f"{op} returned on worker {worker} before what it must wait for")
        for name, array in values.items():
            self.ledgers[name].check_read(worker, self.begun, array)

    def check_observed(self, values, earliest):
        """In sync mode all must be of one closed step. Returns the earliest that it can be."""
        if self.scenario.mode != "sync":
            for name, array in values.items():
                self.ledgers[name].check_observed(self.begun, array)
            return earliest
        ledgers, slowest = [self.ledgers[name] for name in values], self._model.slowest(self.begun)
        for position in sorted({earliest, *(p for each in ledgers for p in each.positions)}):
            is_then = all(each.is_at(position, values[each.name]) for each in ledgers)
            if earliest <= position <= slowest and is_then:
                return position
        raise Violation(f"an observer read {values}, which is of no one step from {earliest} on")

    def check_error(self, worker, error):
        if type(error).__name__ not in self._model.errors:
            rightful = " or ".join(sorted(self._model.errors)) or "no error"
            raise Violation(f"worker {worker} got {error!r}, where the model has {rightful}")

    def check_shards(self, store, group):
        """After an event on this rank, which can have written only to its group's memory."""
        watches = self._watches.setdefault(group, {})
        for placed in store.directory.variables[self._declared.get(store.rank, 0) :]:
            self._watch(store, placed, watches)
        self._declared[store.rank] = len(store.directory.variables)
        for (name, _), watch in watches.items():
            has_changed = watch.check(self.begun, store.rank, group)
            if has_changed and any(name in names for names in self.saving.values()):
                raise Violation(f"rank {store.rank} changed {name} while it was being saved")

    def check_cut(self, names):
        """Outside sync mode a value tells whose pushes it holds, and all its parts must agree."""
        for name in names if self.scenario.mode != "sync" else ():
            watches = [
                w for each in self._watches.values() for (n, _), w in each.items() if n == name
            ]
            if not self.scenario.variables[name].table:
                levels = set().union(*(watch.levels() for watch in watches))
                if len(levels) > 1:
                    raise Violation(f"a save would hold part of a push to {name}: {levels}")

    def check_end(self, raised):
        if self._model.errors and not any(raised):
            raise Violation(f"nobody raised {' or '.join(sorted(self._model.errors))}")
        if not self._model.errors:
            self.records.check_end()
            for watches in self._watches.values():
                for watch in watches.values():
                    watch.check_final(self._model)

    def _watch(self, store, placed, watches):
        """Adds the shards within this rank's reach that no neighbour has added."""
        name = placed.spec.name
        ledger = self.ledgers[name]
        if table := store.tables.get(placed.number):
            for place in table.shards:
                if (name, place) not in watches:
                    server = store.membership.servers[place]
                    kind = PolicyWatch if ledger.variable.policy else TableWatch
                    watches[name, place] = kind(ledger, table, place, server)
        for owner, (segment, start, stop) in placed.shards:
            # A failed job makes room for nothing.
            is_here = owner in store.group and segment < len(store.buffers)
            if is_here and (name, owner) not in watches:
                buffer, first = store.buffers[segment], start - placed.span[1]
                watches[name, owner] = VariableWatch(ledger, buffer, first, start, stop)
