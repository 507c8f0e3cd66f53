"""The ledgers of a variable with reduce="min" or "max", whose pushes are candidates.

The lowest level wins, and a "max" has negative factors. So a stray zero beats every candidate.
"""

from simulator.ledger import Ledger, SyncLedger
from simulator.model import GONE, PARKED
from simulator.violation import Violation

_SET_LEVEL = 100_000


def make_extreme_ledger(scenario, model, name):
    variable = scenario.variables[name]
    sign = 1 if variable.reduce == "min" else -1
    kind = _SyncLedger if scenario.mode == "sync" else _LooseLedger
    return kind(model, name, variable, [sign * (1 + n % 7) for n in range(variable.size + 1)])


def candidate(worker, index):
    """The level of a worker's change or push. No two are equal, and a later one mostly wins."""
    return _SET_LEVEL - 100 * (4 * index + 9 * ((index + worker) % 3) + 1) - 5 * worker


def _candidate_of(model, name, push):
    """A sync gives the last change before it."""
    ops = enumerate(model.programs[push.worker][: push.index + 1])
    kind = "push" if model.programs[push.worker][push.index].kind == "push" else "change"
    return candidate(push.worker, max(n for n, op in ops if op.kind == kind and name in op.names))


def _set_level(phase):
    return _SET_LEVEL + (0 if phase is None else 100 * (phase + 1))


class _SyncLedger(SyncLedger):
    set_level = staticmethod(_set_level)

    def _after(self, level, pushes):
        return min([level, *(_candidate_of(self._model, self.name, p) for p in pushes if p.amount)])


class _LooseLedger(Ledger):
    """A value tells which push has won, and so that no better one is in."""

    set_level = staticmethod(_set_level)

    def __init__(self, model, name, variable, factors):
        super().__init__(name, variable, factors)
        self._model = model
        self.reread()

    def reread(self):
        """The model, which a death has changed."""
        pushes = [push for push in self._model.pushes[self.name] if push.amount]
        self._pushes = {_candidate_of(self._model, self.name, push): push for push in pushes}

    def check_read(self, worker, begun, values):
        def is_due(push):
            return push.step < visible or push.worker == worker

        visible = self._model.visible_before(worker, begun)
        self._check(0, values.tolist(), begun, visible[0], is_due)

    def check_observed(self, begun, values):
        for level in self._levels(0, values.tolist()):
            self._check_made(level, begun)

    def check_write(self, begun, changes):
        for index, old, new in changes:
            old, new = old / self._factors[index], new / self._factors[index]
            self._check_made(new, begun)
            if old < new < _SET_LEVEL:
                raise Violation(f"{self.name}[{index}] went back from the level {old} to {new}")
        return True

    def check_final(self, first, values):
        self._check(first, values, list(map(len, self._model.programs)), GONE[0], lambda _: True)

    def pushes_of_the_living(self, first, values):
        """A lost worker's push may hide the others' in some parts."""
        return set() if self._model.lost else self._levels(first, values)

    def _levels(self, first, values):
        return {
            value / factor for value, factor in zip(values, self._factors[first:], strict=False)
        }

    def _check_made(self, level, begun):
        slowest, push = self._model.slowest(begun), self._pushes.get(level)
        sets = [None, *(at for at in self._model.assigns[self.name] if (at, PARKED) <= slowest)]
        if not (push.index < begun[push.worker] if push else level in map(_set_level, sets)):
            raise Violation(f"{self.name} holds the level {level}, which nobody has given it")

    def _check(self, first, values, begun, phase, is_due):
        """Since the last assign, no push that is due may be better than the value."""
        set_at = max((at for at in self._model.assigns[self.name] if at < phase), default=None)
        since = {
            level: push
            for level, push in self._pushes.items()
            if push.index < begun[push.worker] and (set_at is None or push.step[0] > set_at)
        }
        due = [n for n, push in since.items() if is_due(push) and self._model.is_certain(push)]
        for level in self._levels(first, values):
            if level not in (_set_level(set_at), *since) or level > min(due, default=level):
                raise Violation(
                    f"{self.name} holds the level {level}, but {due} are due of {since}"
                )
