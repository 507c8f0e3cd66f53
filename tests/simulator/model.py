"""What the programs mean, worked out from the rules of the modes. It uses no code of psvar.

A position is (phase, clock): how many collective calls a worker has passed, and how many steps
it has ended since the last one. `begun` holds, for each worker, how many ops it has begun.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from simulator.scenario import PULLS, Op

START = (0, 0)
PARKED = math.inf
GONE = (math.inf, PARKED)
_SYNCS = "sync", "merge"


class Push(NamedTuple):
    worker: int
    index: int  # of the op that makes it
    step: tuple
    amount: int
    rows: tuple = ()
    is_void: bool = False  # a sync of what has a rule, and no change


class Line(NamedTuple):
    """What one op does to the clocks."""

    reaches: tuple  # the worker's position, to the others, once it has begun the op
    needs: tuple  # where all workers must be before it returns
    reads_at: tuple
    awaits: tuple | None = None  # the last average that must be done: its phase, and number in it


def room_for(program, name):
    """More than a program adds to any one element, even if a push is applied twice."""
    ops = [op for op in program if op.kind in ("change", "push") and name in op.names]
    return 3 + sum(op.amount * max(map(op.rows.count, op.rows), default=1) for op in ops)


def _agree(offers):
    forms = {(op.extra_size, op.has_arrays) for op in offers.values() if not op.refuses}
    return len(forms) <= 1 and len({op.needs_all for op in offers.values()}) <= 1


class Model:
    def __init__(self, scenario):
        self.variables = scenario.variables
        self.in_rounds = scenario.mode == "sync"
        self.lag = {"sync": 0, "stale": scenario.staleness, "async": math.inf}[scenario.mode]
        self.lost = {}  # by worker: its last sync or barrier that returned, as an index
        self.min_workers = scenario.min_workers
        self._read(scenario.programs)

    def _read(self, programs):
        self.programs = programs
        self.pushes = defaultdict(list)  # by name; a table's row is named like T[0]
        self.visits = defaultdict(list)  # by table: its pulls and assigns, as pushes of amount 0
        self.deletes = defaultdict(list)  # by table, as pushes of amount 0
        self.rates = defaultdict(set)  # by name: (the phase that ends with a set_rate, the rate)
        self.weights = {}  # by worker and step
        self.unweighted = defaultdict(dict)  # by step and worker: a sync whose weight is lost
        self._forgiven = defaultdict(set)  # by worker: the means that have missed a weight
        self._idle = set()  # workers and steps: closing syncs with nothing for any mean
        self._trained = set()  # the steps that a worker ends and goes on from
        self.assigns = defaultdict(set)  # by name: the phases that end with one
        self.averages = defaultdict(dict)  # by phase and number, and then by worker: (index, op)
        self._meetings = [[op.meeting for op in ops if op.meeting] for ops in self.programs]
        self.lines = [list(self._follow(worker)) for worker in range(len(self.programs))]
        self._leave_out_the_idle()
        self._positions = [[START, *(line.reaches for line in lines)] for lines in self.lines]
        self._furthest = self._run_as_far_as_possible()
        self.errors = self._rightful_errors()  # if there are any, the job must fail

    def lose(self, worker, begun, has_returned, counts):
        """Ends its program. `counts` is whether the op that it had begun last takes effect."""
        ops = self.programs[worker][:begun]
        returned = enumerate(ops if has_returned else ops[:-1])
        self.lost[worker] = max(
            (n for n, op in returned if op.kind in _SYNCS or op.meeting), default=-1
        )
        ops = (*(ops if counts else (*ops[:-1], Op("skip"))), Op("lost"))
        self._read([ops if w == worker else each for w, each in enumerate(self.programs)])

    def lose_name(self, name):
        """Its root was lost too soon. The others go on without it."""

        def without(op):
            if name not in op.names:
                return op
            if op.kind == "declare":
                return op._replace(refuses=True)
            names = tuple(each for each in op.names if each != name)
            if names or op.kind in _SYNCS:
                return op._replace(names=names)
            return Op("barrier" if op.meeting else "skip")

        programs = enumerate(self.programs)
        self._read([ops if w in self.lost else tuple(map(without, ops)) for w, ops in programs])

    def lose_assign(self, phase):
        """Its root was lost before the call, which is then a mere barrier."""
        pairs = zip(self.programs, self.lines, strict=True)
        self._read(
            [
                tuple(
                    Op("barrier") if op.meeting and line.reaches[0] == phase else op
                    for op, line in zip(*pair, strict=True)
                )
                for pair in pairs
            ]
        )

    def is_certain(self, use):
        """Whether a push, delete or visit must take effect, as its worker may be lost."""
        return use.index <= self.lost.get(use.worker, math.inf)

    def has_too_few_workers(self):
        return len(self.programs) - len(self.lost) < self.min_workers

    def slowest(self, begun):
        return min(map(list.__getitem__, self._positions, begun))

    def visible_before(self, worker, begun):
        """The op that this worker began last must see all that was done in steps before this."""
        phase, clock = self.lines[worker][begun[worker] - 1].reads_at
        return phase, max(clock - self.lag, 0)

    def room(self, name):
        return [room_for(program, name) for program in self.programs]

    def abstains(self, name, push):
        is_mean = self.variables[name].reduce == "mean"
        return is_mean and self.weights.get((push.worker, push.step)) == 0

    def may_return(self, worker, begun):
        """Whether the op that this worker began last has all that it waits for."""
        index = begun[worker] - 1
        op, line = self.programs[worker][index], self.lines[worker][index]
        if self.slowest(begun) < line.needs:
            return False
        if line.awaits:
            phase, last = line.awaits
            return all(self._is_complete(phase, number, begun) for number in range(last + 1))
        if op.meeting:
            return self._is_met(op, line.needs[0])
        if op.kind == "declare" and op.root not in self.lost:
            return any(
                other.names == op.names and other.root == declarer
                for declarer, other in self._declarations(begun)
            )
        return True

    def _is_complete(self, phase, number, begun):
        offers = self._offers((phase, number), begun)
        living = {worker: op for worker, op in offers.items() if worker not in self.lost}
        needs_all = any(op.needs_all for op in living.values())
        may_lack = not (needs_all or any(op.has_arrays for op in living.values()))
        return _agree(living) and all(
            worker in offers
            or (worker in self.lost and not needs_all)
            or (may_lack and positions[begun[worker]] >= (phase, PARKED))
            for worker, positions in enumerate(self._positions)
        )

    def _offers(self, average, begun):
        return {w: op for w, (index, op) in self.averages[average].items() if index < begun[w]}

    def _follow(self, worker):
        phase = clock = averages = 0
        unsynced, open_step, missed = {}, set(), set()
        for index, op in enumerate(self.programs[worker]):
            step = phase, clock
            if op.kind == "sync":
                self._note_sync(worker, index, step, unsynced, open_step, missed)
                missed = set()
            elif op.meeting or (op.kind in PULLS and open_step.intersection(op.names)):
                missed |= set(filter(self._is_mean, open_step))
            for name in op.names:
                if op.kind == "change":
                    unsynced[name] += op.amount
                elif op.kind in ("push", "sync"):
                    amount = op.amount if op.kind == "push" else unsynced[name]
                    joins_push = self.in_rounds and name in open_step
                    is_void = self.variables[name].rule and not (amount or joins_push)
                    self._note_push(name, Push(worker, index, step, amount, op.rows, is_void))
                    open_step.add(name)
                elif op.kind == "delete":
                    self.deletes[name].append(Push(worker, index, step, 0, op.rows))
                    open_step.add(name)
                elif worker in self.lost and op.meeting and not self._is_met(op, phase):
                    continue
                elif op.kind == "assign":
                    self._note_assign(name, op, Push(worker, index, (phase, PARKED), 0, op.rows))
                elif op.kind == "set_rate":
                    self.rates[name].add((phase, op.amount))
            unsynced.update(dict.fromkeys(op.reads, 0))
            if op.kind == "sync":
                self.weights[worker, step] = op.weight

            if op.kind == "leave":
                yield Line(GONE, START, GONE)
                clock += 1
            elif op.kind == "lost":
                self._discard_open_step(worker, step)
                yield Line(GONE, START, GONE)
            elif op.meeting:
                yield Line((phase, PARKED), (phase, PARKED), (phase + 1, 0))
                phase, clock, averages, open_step = phase + 1, 0, 0, set()
            elif op.kind in ("average", "start", "finish", "linger"):
                if op.kind in ("average", "start"):
                    self.averages[phase, averages][worker] = index, op
                    averages += 1
                waits = averages and op.kind != "start"
                yield Line(step, START, step, (phase, averages - 1) if waits else None)
            elif op.left_open:
                self._trained.add(step)
                clock, open_step = clock + 1, set()
                yield Line((phase, clock), START, (phase, clock))
            elif op.kind == "sync" or (op.kind in PULLS and open_step.intersection(op.names)):
                self._trained.add(step)
                clock, open_step = clock + 1, set()
                needs = (phase, clock - self.lag) if clock > self.lag else START
                yield Line((phase, clock), START if op.overlaps else needs, (phase, clock))
            elif op.kind == "merge":
                yield Line(step, needs, step)
            else:
                yield Line(step, START, step)
            for name in op.names if op.kind in PULLS and op.rows else ():
                self.visits[name].append(Push(worker, index, (phase, clock), 0, op.rows))

    def _is_met(self, op, phase):
        """Whether the living workers make this collective call, too."""
        living = (calls for worker, calls in enumerate(self._meetings) if worker not in self.lost)
        return all(calls[phase : phase + 1] == [op.meeting] for calls in living)

    def _discard_open_step(self, worker, step):
        for uses in (*self.pushes.values(), *self.deletes.values()) if self.in_rounds else ():
            uses[:] = [use for use in uses if (use.worker, use.step) != (worker, step)]

    def _is_mean(self, name):
        return self.variables[name].reduce == "mean"

    def _note_sync(self, worker, index, step, unsynced, open_step, missed):
        """`unsynced` has all that the worker has declared. A weight of 1 stands for none."""
        op = self.programs[worker][index]
        changed = open_step | {n for n in op.names if unsynced[n] and self.variables[n].size}
        if op.barrier and op.weight == 1 and not any(map(self._is_mean, changed)):
            self._idle.add((worker, step))
        has_mean = any(map(self._is_mean, unsynced))
        if op.barrier and op.weight in (0, 1):
            missed = set()
        elif op.weight and any(map(self._is_mean, changed)):
            forgiven = self._forgiven[worker]
            missed, self._forgiven[worker] = missed & forgiven, missed | forgiven
        is_plain = op.names and op.weight == 1 and not op.barrier  # which counts with no change too
        if missed or ((changed or is_plain) and not has_mean):
            self.unweighted[step][worker] = index

    def _leave_out_the_idle(self):
        self.weights.update((key, 0) for key in self._idle if key[1] in self._trained)
        for name, pushes in self.pushes.items():
            if any(push.is_void for push in pushes):
                real = [p for p in pushes if not (p.is_void or self.abstains(name, p))]
                steps = {push.step for push in real if self.in_rounds}
                pushes[:] = [push for push in pushes if not push.is_void or push.step in steps]

    def _note_push(self, name, push):
        self.pushes[name].append(push)
        # To the rows that it leaves out it is a push of 0, whose weight counts in a mean.
        for row in range(self.variables[name].rows):
            amount = push.amount * push.rows.count(row)
            self.pushes[f"{name}[{row}]"].append(push._replace(amount=amount))

    def _note_assign(self, name, op, visit):
        self.assigns[name].add(visit.step[0])
        if op.root == visit.worker:
            self.visits[name].append(visit)
            for row in op.rows:
                self.assigns[f"{name}[{row}]"].add(visit.step[0])

    def _run_as_far_as_possible(self):
        """No op takes back what another waits for, so every order ends at the same place."""
        begun = [len(ops) if worker in self.lost else 1 for worker, ops in enumerate(self.programs)]
        before = None
        while begun != before:
            before = list(begun)
            for worker, program in enumerate(self.programs):
                while begun[worker] < len(program) and self.may_return(worker, begun):
                    begun[worker] += 1
        return begun

    def _declarations(self, begun):
        for worker, program in enumerate(self.programs):
            yield from ((worker, op) for op in program[: begun[worker]] if op.kind == "declare")

    def _rightful_errors(self):
        last_ops = [ops[n - 1] for ops, n in zip(self.programs, self._furthest, strict=True)]
        kinds = {op.kind for op in last_ops} - {"lost"}
        errors = set()
        needs_all = any(op.needs_all for ops in self.programs for op in ops)
        if self.has_too_few_workers() or (self.lost and needs_all):
            errors.add("Error")
        if len({op.meeting for op in last_ops if op.meeting}) > 1:
            errors.add("MismatchError")
        if not all(_agree(self._offers(each, self._furthest)) for each in self.averages):
            errors.add("MismatchError")
        if kinds & {"declare", "average", "finish", "linger"} or (
            "leave" in kinds and len(kinds) > 1
        ):
            errors.add("DeadlockError")

        for (phase, clock), syncs in self.unweighted.items():
            weights = {self.programs[worker][index].weight for worker, index in syncs.items()}
            if len(weights) > 1 and self.slowest(self._furthest) > (phase, clock):
                errors.add("Error")

        roots, sizes = defaultdict(set), defaultdict(set)
        for _, op in self._declarations(self._furthest):
            roots[op.names].add(op.root)
            sizes[op.names].add(op.extra_size)
        if any(len(seen) > 1 for seen in sizes.values()):
            errors |= {"MismatchError", "Error"}  # the others learn that a worker has failed
        if any(len(seen) > 1 for seen in roots.values()):
            errors |= {"MismatchError", "Error", "DeadlockError"}  # it waits for a wrong root
        return errors
