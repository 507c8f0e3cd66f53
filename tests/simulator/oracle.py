"""Judges one run of a scenario: its calls' returns and errors, and every write to a shard."""

import itertools
from collections import Counter, defaultdict

from simulator.extremes import make_extreme_ledger
from simulator.guesses import Guesses
from simulator.ledger import make_ledger
from simulator.model import Model
from simulator.policy_watch import PolicyLedger, PolicyWatch
from simulator.readers import Records
from simulator.shard_watch import TableWatch, VariableWatch
from simulator.table_ledger import TableLedger
from simulator.violation import Violation


def _ledger_for(variable):
    if variable.is_extreme:
        return make_extreme_ledger
    return PolicyLedger if variable.policy else TableLedger if variable.table else make_ledger


class Expectations:
    """What holds for all runs of a scenario, whichever hosts share memory, until a worker dies."""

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
    def __init__(self, scenario, expectations=None, guesses=None):
        expectations = expectations or Expectations(scenario)
        self.scenario = scenario
        self.guesses = guesses or Guesses()
        self.dead = set()  # ids, of observers too
        self.ledgers = expectations.ledgers
        self.begun = [0] * len(scenario.programs)
        self.replays = Counter()  # by whether they completed their call
        self.bits = expectations.bits
        self.loop_saves = set()
        self.device_steps = 0
        self.walks = defaultdict(list)  # by phase: the keys that `local` has given, and to whom
        self.records = Records(scenario)
        self.saving = {}  # by rank: the names that it is saving now
        self._model = expectations.model
        self._errors = set(self._model.errors)  # those that are rightful, before a death or after
        self._returned = [0] * len(scenario.programs)
        self._agreed = {}
        self._orphans = set()  # the names whose root was lost before it had given their values
        self._watches = defaultdict(dict)  # by group, and then by name and server
        self._declared = defaultdict(int)  # by rank: how many declarations it has heard of

    def begin(self, worker):
        self.begun[worker] += 1
        return self.current_op(worker)

    def current_op(self, worker):
        return self._model.programs[worker][self.begun[worker] - 1]

    def phase(self, worker):
        return self._model.lines[worker][self.begun[worker] - 1].reaches[0]

    def which_average(self, worker):
        """The phase and number of the one that this worker has just begun."""
        for which, offers in self._model.averages.items():
            if offers.get(worker, (None,))[0] == self.begun[worker] - 1:
                return which
        raise AssertionError

    def sharers(self, which):
        """Yields each way that an average may have gone: the weights by worker. None refuses."""
        offers = self._model.averages[which].items()
        weights = {worker: None if op.refuses else op.weight for worker, (_, op) in offers}
        for count in range(len(dead := self.dead & weights.keys()) + 1):
            for missing in itertools.combinations(dead, count):
                yield {worker: weights[worker] for worker in weights if worker not in missing}

    def agree(self, topic, result):
        """What all who ask must get."""
        if (first := self._agreed.setdefault(topic, result)) != result:
            raise Violation(f"one worker got {first} for {topic}, and one {result}")

    def check_present(self, worker, present):
        """The ids of those in the collective call that this worker is in."""
        calls = self._calls(worker)
        if not calls.keys() - self.dead <= present <= calls.keys():
            raise Violation(f"{self.current_op(worker)} went on with the workers {present}")
        self.agree(("those present in call", self.phase(worker)), present)

    def check_refusal(self, worker, is_refused):
        """Of the collective call that this worker is in."""
        refusers = {w for w, op in self._calls(worker).items() if op.refuses}
        if not (refusers if is_refused else refusers <= self.dead):
            op = self.current_op(worker)
            raise Violation(f"{op} {'raised' if is_refused else 'returned'}; {refusers} refused")
        self.agree(("the refusal of call", self.phase(worker)), is_refused)

    def _calls(self, worker):
        phase = self.phase(worker)
        calls = enumerate([op for op in ops if op.meeting] for ops in self._model.programs)
        return {each: ops[phase] for each, ops in calls if phase < len(ops)}

    def on_death(self, victim):
        self.dead.add(victim)
        if victim < len(self.begun):
            returned = self._model.programs[victim][: self._returned[victim]]
            syncs = [n for n, op in enumerate(returned) if op.overlaps or op.kind == "merge"]
            if syncs and returned[syncs[-1]].overlaps:  # then it is as if it died in that sync
                self._returned[victim], self.begun[victim] = syncs[-1], syncs[-1] + 1
            has_returned = self._returned[victim] == self.begun[victim]
            if not has_returned and (op := self.current_op(victim)).kind == "assign":
                self._errors |= {"Error"} if op.root == victim else set()  # some values may be old
            counts = has_returned or not self._model.in_rounds or self.guesses.ask()
            self._model.lose(victim, self.begun[victim], has_returned, counts)
            self.begun[victim] += 1
            self._reread()

    def on_declared(self, declarer, op, has_root):
        """A declaration has ended, or raised as its root is lost."""
        (name,) = op.names
        if declarer != op.root:  # which does not wait for the others
            self.agree(("the declaration of", name), has_root)
        if not has_root and name not in self._orphans:
            self.check_root_is_dead(op)
            self._orphans.add(name)
            self._model.lose_name(name)
            self._reread()

    def on_assign_without_root(self, worker, op):
        self.check_root_is_dead(op)
        self._model.lose_assign(self.phase(worker))
        self._reread()

    def check_root_is_dead(self, op):
        if op.root not in self.dead:
            raise Violation(f"{op} has failed, although its root lives")

    def _reread(self):
        self._errors |= self._model.errors
        for ledger in self.ledgers.values():
            ledger.reread()

    def passes_done(self, worker):
        return sum(op.kind == "gap" for op in self.scenario.programs[worker][: self.begun[worker]])

    def check_loop_save(self, save):
        self.loop_saves.add(save)
        told_of = dict(enumerate(zip(*save[:2], strict=True)))
        living = {worker: told for worker, told in told_of.items() if worker not in self.dead}
        for worker, told in living.items():
            kinds = [op.kind for op in self.scenario.programs[worker][: self.begun[worker]]]
            is_out = "end" in kinds or "break" in kinds
            if not (kinds[-1] == "gap" or is_out) or told != (self.passes_done(worker), is_out):
                raise Violation(f"{save} began while worker {worker} was at {kinds}")
        if self._model.in_rounds and len({at for at, is_out in living.values() if not is_out}) > 1:
            raise Violation(f"{save} has the workers at different passes")

    def check_saved_steps(self, names, group):
        """In sync mode a loop's save holds all steps of those who wait for it, merged or not."""
        waiting = [w for w, count in enumerate(self.begun) if count and w not in self.dead]
        waiting = [worker for worker in waiting if self.current_op(worker).kind in ("gap", "end")]
        for (name, _), watch in self._watches[group].items() if self._model.in_rounds else ():
            is_dense = isinstance(watch, VariableWatch) and name not in self._orphans
            for worker in waiting if is_dense and name in names else ():
                watch.check_at(self._model.lines[worker][self.begun[worker] - 1].reads_at)

    def check_return(self, worker, values):
        self._returned[worker] = self.begun[worker]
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
        if type(error).__name__ not in self._errors:
            rightful = " or ".join(sorted(self._errors)) or "no error"
            raise Violation(f"worker {worker} got {error!r}, where the model has {rightful}")

    def check_shards(self, store, group):
        """After an event on this rank, which can have written only to its group's memory."""
        watches, variables = self._watches[group], store.directory.variables
        while self._declared[store.rank] < len(variables):
            self._watch(store, variables[self._declared[store.rank]], watches)
            self._declared[store.rank] += 1
        for (name, _), watch in watches.items():
            if watch.look() == watch.seen or name in self._orphans:
                continue
            has_changed = watch.check(self.begun, store.rank, group)
            watch.seen = watch.look()
            if has_changed and any(name in names for names in self.saving.values()):
                raise Violation(f"rank {store.rank} changed {name} while it was being saved")

    def check_cut(self, names):
        """Outside sync mode a value tells whose pushes it holds, and all its parts must agree."""
        for name in names if self.scenario.mode != "sync" else ():
            watches = [
                w for each in self._watches.values() for (n, _), w in each.items() if n == name
            ]
            if not (self.scenario.variables[name].table or name in self._orphans):
                levels = set().union(*(watch.levels() for watch in watches))
                if len(levels) > 1:
                    raise Violation(f"a save would hold part of a push to {name}: {levels}")

    def check_end(self, raised, has_failed):
        """A lost worker may have taken the evidence of a mistake with it."""
        if self._model.errors and not (any(raised) or self.dead):
            raise Violation(f"nobody raised {' or '.join(sorted(self._model.errors))}")
        if has_failed and not self._errors:
            raise Violation("the job has failed, where the model has no error")
        if not has_failed:
            self.records.check_end(len(self.dead))
            for victim in self._model.lost:  # whose values nobody else has come to see
                declared = (op for op in self._model.programs[victim] if op.kind == "declare")
                names = (op.names[0] for op in declared if op.root == victim)
                self._orphans |= {n for n in names if ("the declaration of", n) not in self._agreed}
            for watches in self._watches.values():
                for (name, _), watch in watches.items():
                    if name not in self._orphans:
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
