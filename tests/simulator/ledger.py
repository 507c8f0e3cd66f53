"""The numbers that the programs push, and which values those can add up to.

Element i of every array is a scalar, the level, times a factor of its own. So a ledger thinks in
scalars, and still notices an element that has landed in the wrong place.
"""

import itertools
import math
from collections import defaultdict

import numpy as np

from simulator.model import GONE, PARKED, START
from simulator.violation import Violation


def make_ledger(scenario, model, name, row_name=None, factors=None):
    kind = SyncLedger if scenario.mode == "sync" else LooseLedger
    variable = scenario.variables[name]
    factors = factors or range(1, variable.size + 2)
    if variable.is_sparse:
        factors = [factor * (factor % 16 == 1) for factor in factors]
    ledger = kind(model, row_name or name, variable, list(factors))
    ledger.may_skip = bool(scenario.devices) and not variable.table
    return ledger


class Ledger:
    may_skip = False  # whether one write may stand for several steps, which ran on devices

    def __init__(self, name, variable, factors):
        self.name = name
        self._variable = variable
        self._factors = factors
        self._factor_array = np.array(factors)

    def array(self, level, size):
        return (self._factor_array[:size] * level).astype(self._variable.dtype)


class SyncLedger(Ledger):
    """Knows the value after every step. Floats are inexact, so that a sum's order shows."""

    def __init__(self, model, name, variable, factors):
        self._is_integer = variable.dtype.startswith("int")
        unit = 1 if self._is_integer else math.pi / 7
        super().__init__(name, variable, [unit * factor for factor in factors])
        self._model = model
        self._bits = {}
        self.reread()

    def reread(self):
        """The model, which a death has changed."""
        model, name = self._model, self.name
        # Where all workers must be for a level to exist, the level, and whether a round made it.
        self._history = [(START, self.set_level(None), False)]
        steps = defaultdict(list)
        for push in model.pushes[name]:
            steps[push.step[0], push.step[1] + 1].append(push)
        for position in sorted([*steps, *((phase, PARKED) for phase in model.assigns[name])]):
            if position in steps:
                level = self._after(self._history[-1][1], steps[position])
                self._history.append((position, level, True))
            else:
                self._history.append((position, self.set_level(position[0]), False))

    def delta_level(self, worker, amount):
        return amount * (2 * worker + 3)

    def set_level(self, phase):
        """What an assign at the end of `phase` sets. None stands for the declaration."""
        return ord(self.name[0]) - 60 if phase is None else 2 + phase

    def check_read(self, worker, begun, values):
        position = self._model.lines[worker][begun[worker] - 1].reads_at
        self.check_at(position, 0, values.tolist())
        # The ledger outlives a run, so this also compares runs.
        if self._bits.setdefault(position, values.tobytes()) != values.tobytes():
            raise Violation(f"the bits of {self.name} at {position} differ between two pulls")

    @property
    def positions(self):
        return [position for position, _, _ in self._history]

    def is_at(self, position, values):
        level = [level for needed, level, _ in self._history if needed <= position][-1]
        return all(
            self._matches(index, value, level) for index, value in enumerate(values.tolist())
        )

    def check_write(self, begun, changes):
        """`changes` has (index, old, new). Returns whether the write needed the lock."""
        slowest = self._model.slowest(begun)
        closed = [entry for entry in self._history if entry[0] <= slowest]
        by_round = False
        for index, old, new in changes:
            for place in reversed(range(len(closed))):
                earlier = closed[0 if self.may_skip else place - 1 : place]
                if self._matches(index, new, closed[place][1]) and (
                    any(self._matches(index, old, each[1]) for each in earlier)
                    if place
                    else old == 0
                ):
                    by_round = by_round or closed[place][2]
                    break
            else:
                raise Violation(
                    f"{self.name}[{index}] went from {old} to {new}, which no step explains "
                    f"that all workers have ended: the slowest is at {slowest}"
                )
        return not (by_round or self._model.min_workers)  # there a root takes no lock

    def check_final(self, first, values):
        self.check_at(GONE, first, values)
        for index, value in enumerate(values, first):
            if self._bits.setdefault((GONE, index), value) != value:
                raise Violation(f"the bits of {self.name} at the end differ between two runs")

    def _after(self, level, pushes):
        deltas = [self.delta_level(push.worker, push.amount) for push in pushes]
        if self._variable.reduce == "sum":
            return level + sum(deltas)
        weights = {p.worker: self._model.weights.get((p.worker, p.step), 1) for p in pushes}
        weighted = sum(weights[p.worker] * delta for p, delta in zip(pushes, deltas, strict=True))
        return level + weighted / (sum(weights.values()) or 1)

    def _matches(self, index, value, level):
        exact = level * self._factors[index]
        if self._is_integer:
            return value == math.floor(exact + 1e-9)
        return abs(value - exact) <= 2e-5 * abs(exact)

    def check_at(self, position, first, values):
        level = [level for needed, level, _ in self._history if needed <= position][-1]
        for index, value in enumerate(values, first):
            if not self._matches(index, value, level):
                raise Violation(
                    f"{self.name}[{index}] is {value} at {position}, but exactly the earlier "
                    f"pushes make {level * self._factors[index]}"
                )


class LooseLedger(Ledger):
    """A level has a digit for each worker, so any value tells whose pushes it holds.

    A digit is the total of that worker's amounts. The top digit counts the declaration and the
    assigns, which set the value to one that holds all earlier pushes: for a lost worker, also those
    that it never came to make.
    """

    def __init__(self, model, name, variable, factors):
        super().__init__(name, variable, factors)
        self._model = model
        self._pushes = [[] for _ in model.programs]
        self.reread()
        # A table's rows share their units, as they may all start from one number.
        self._units = [1]
        for room in model.room(name.partition("[")[0]):
            self._units.append(self._units[-1] * room)
        self._decoded = {}

    def reread(self):
        """The model, which a death has changed."""
        model, pushes = self._model, self._model.pushes[self.name]
        self._assigns = sorted(model.assigns[self.name])
        for worker in set(range(len(self._pushes))).difference(model.lost):
            self._pushes[worker] = [push for push in pushes if push.worker == worker]
        self._totals = [
            list(itertools.accumulate((push.amount for push in pushes), initial=0))
            for pushes in self._pushes
        ]

    def delta_level(self, worker, amount):
        divisor = len(self._pushes) if self._variable.reduce == "mean" else 1
        return amount * self._units[worker] * divisor

    def set_level(self, phase):
        digits = self._digits_before(START if phase is None else (phase + 1, 0))
        return sum(digit * unit for digit, unit in zip(digits, self._units, strict=True))

    def check_read(self, worker, begun, values):
        least = self._digits_certain(self._model.visible_before(worker, begun))
        most = self._digits_begun(begun)
        least[worker] = most[worker]
        position = self._model.lines[worker][begun[worker] - 1].reads_at
        for level in self._levels(0, values.tolist()):
            self._check_within(least, self._digits(level), most, f"a pull at {position}")

    def check_observed(self, begun, values):
        least, most = self._digits_before(START), self._digits_begun(begun)
        for level in self._levels(0, values.tolist()):
            self._check_within(least, self._digits(level), most, "an observer's pull")

    def check_write(self, begun, changes):
        most = self._digits_begun(begun)
        factors = self._factors
        for old, new in {(old / factors[i], new / factors[i]) for i, old, new in changes}:
            before, after = self._digits(old), self._digits(new)
            self._check_within(before, after, most, "a write")
            living = set(range(len(self._pushes))).difference(self._model.lost)
            if before[-1] != after[-1] and any(before[w] != after[w] for w in living):
                raise Violation(f"{self.name} was set while a push was on its way")
        return True

    def check_final(self, first, values):
        least = self._digits_certain(GONE)
        most = self._digits_begun(list(map(len, self._model.programs)))
        for level in self._levels(first, values):
            self._check_within(least, self._digits(level), most, "the job's end")

    def pushes_of_the_living(self, first, values):
        all_digits = (enumerate(self._digits(level)) for level in self._levels(first, values))
        return {tuple(d for w, d in digits if w not in self._model.lost) for digits in all_digits}

    def _levels(self, first, values):
        pairs = zip(values, self._factors[first:], strict=False)
        return {value / factor if factor else 0.5 for value, factor in pairs if value or factor}

    def _digits_before(self, position):
        pushed = [sum(p.amount for p in pushes if p.step < position) for pushes in self._pushes]
        return [*pushed, 1 + sum(phase < position[0] for phase in self._assigns)]

    def _digits_certain(self, position):
        digits, model = self._digits_before(position), self._model
        for worker in model.lost:
            pushes = filter(model.is_certain, self._pushes[worker])
            digits[worker] = sum(push.amount for push in pushes if push.step < position)
        return digits

    def _digits_begun(self, begun):
        slowest = self._model.slowest(begun)
        sets = [(phase, PARKED) for phase in self._assigns if (phase, PARKED) <= slowest]
        pushed = [
            sum(push.amount for push in pushes if push.index < count)
            for pushes, count in zip(self._pushes, begun, strict=True)
        ]
        for worker in self._model.lost:
            made, last_set = begun[worker] - 1, max(sets, default=START)
            pushes = self._pushes[worker]
            pushed[worker] = sum(p.amount for p in pushes if p.index < made or p.step < last_set)
        return [*pushed, 1 + len(sets)]

    def _digits(self, level):
        if level not in self._decoded:
            pairs = itertools.pairwise(self._units)
            digits = [level % above // unit for unit, above in pairs]
            if level % 1 or not all(map(list.__contains__, self._totals, digits)):
                raise Violation(
                    f"{self.name} holds {level} times its factor, which is no sum that has each "
                    "push at most once"
                )
            self._decoded[level] = [*map(int, digits), int(level // self._units[-1])]
        return self._decoded[level]

    def _check_within(self, least, digits, most, occasion):
        for worker, (low, digit, high) in enumerate(zip(least, digits, most, strict=True)):
            if not low <= digit <= high:
                what = f"worker {worker}'s pushes" if worker < len(self._pushes) else "its sets"
                raise Violation(
                    f"after {occasion}, {self.name} holds a total of {digit} of {what}, "
                    f"and must hold from {low} to {high}"
                )
