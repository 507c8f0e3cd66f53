"""What the programs mean, worked out from the rules of the modes. It uses no code of psvar.

A position is (phase, clock): how many collective calls a worker has passed, and how many steps
it has ended since the last one. `begun` holds, for each worker, how many ops it has begun.
"""

import math
from collections import defaultdict
from typing import NamedTuple

START = (0, 0)
PARKED = math.inf
GONE = (math.inf, PARKED)


class Push(NamedTuple):
    worker: int
    index: int  # of the op that makes it
    step: tuple
    amount: int


class Line(NamedTuple):
    """What one op does to the clocks."""

    reaches: tuple  # the worker's position, to the others, once it has begun the op
    needs: tuple  # where all workers must be before it returns
    reads_at: tuple


class Model:
    def __init__(self, scenario):
        self.programs = scenario.programs
        self.lag = {"sync": 0, "stale": scenario.staleness, "async": math.inf}[scenario.mode]
        self.pushes = defaultdict(list)  # by name
        self.weights = {}  # by worker and step
        self.assigns = defaultdict(set)  # by name: the phases that end with one
        self._meetings = [[op.meeting for op in ops if op.meeting] for ops in self.programs]
        self.lines = [list(self._follow(worker)) for worker in range(len(self.programs))]
        self._positions = [[START, *(line.reaches for line in lines)] for lines in self.lines]
        self._furthest = self._run_as_far_as_possible()
        self.errors = self._rightful_errors()  # if there are any, the job must fail

    def slowest(self, begun):
        return min(map(list.__getitem__, self._positions, begun))

    def may_return(self, worker, begun):
        """Whether the op that this worker began last has all that it waits for."""
        index = begun[worker] - 1
        op, line = self.programs[worker][index], self.lines[worker][index]
        if self.slowest(begun) < line.needs:
            return False
        if op.meeting:
            phase = line.needs[0]
            return all(calls[phase : phase + 1] == [op.meeting] for calls in self._meetings)
        if op.kind == "declare":
            return any(
                other.names == op.names and other.root == declarer
                for declarer, other in self._declarations(begun)
            )
        return True

    def _follow(self, worker):
        phase = clock = 0
        unsynced, open_step = {}, set()
        for index, op in enumerate(self.programs[worker]):
            step = phase, clock
            for name in op.names:
                if op.kind == "change":
                    unsynced[name] += op.amount
                elif op.kind in ("push", "sync"):
                    amount = op.amount if op.kind == "push" else unsynced[name]
                    self.pushes[name].append(Push(worker, index, step, amount))
                    open_step.add(name)
                elif op.kind == "assign":
                    self.assigns[name].add(phase)
            unsynced.update(dict.fromkeys(op.reads, 0))
            if op.kind == "sync":
                self.weights[worker, step] = op.weight

            if op.kind == "leave":
                yield Line(GONE, START, GONE)
            elif op.meeting:
                yield Line((phase, PARKED), (phase, PARKED), (phase + 1, 0))
                phase, clock, open_step = phase + 1, 0, set()
            elif op.kind == "sync" or (op.kind == "pull" and open_step.intersection(op.names)):
                clock, open_step = clock + 1, set()
                needs = (phase, clock - self.lag) if clock > self.lag else START
                yield Line((phase, clock), needs, (phase, clock))
            else:
                yield Line(step, START, step)

    def _run_as_far_as_possible(self):
        """No op takes back what another waits for, so every order ends at the same place."""
        begun, before = [1] * len(self.programs), None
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
        kinds = {op.kind for op in last_ops}
        errors = set()
        if len({op.meeting for op in last_ops if op.meeting}) > 1:
            errors.add("MismatchError")
        if "declare" in kinds or ("leave" in kinds and len(kinds) > 1):
            errors.add("DeadlockError")

        roots, sizes = defaultdict(set), defaultdict(set)
        for _, op in self._declarations(self._furthest):
            roots[op.names].add(op.root)
            sizes[op.names].add(op.extra_size)
        if any(len(seen) > 1 for seen in sizes.values()):
            errors |= {"MismatchError", "Error"}  # the others learn that a worker has failed
        if any(len(seen) > 1 for seen in roots.values()):
            errors |= {"MismatchError", "Error", "DeadlockError"}  # it waits for a wrong root
        return errors
