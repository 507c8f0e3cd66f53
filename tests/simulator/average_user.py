"""Plays one worker's averages, and checks their results."""

import math

import numpy as np

from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._protocol.calls import ArraySpec, Call
from simulator.violation import Violation

_LENGTHS = (2, 23, 9)  # so that it follows the tree, or takes several rounds


def _values(worker, number, length):
    """Inexact, so that a sum's order shows."""
    return np.arange(1, length + 1) * math.pi * (3**worker + number)


class AverageUser:
    def __init__(self, averages, worker_id, oracle, device):
        self.worker = averages
        self._id = worker_id
        self._device = device
        self._oracle = oracle
        self._pending = []  # each with the state that the engine keeps of it

    def begin(self, op):
        """Returns the call, and its arrays with their specs."""
        phase, number = self._oracle.which_average(self._id)
        length = _LENGTHS[(phase + len(self._oracle.scenario.variables)) % 3] + op.extra_size
        mine = _values(self._id, number, length) if op.weight else np.full(length, np.nan)
        result = mine if (number + self._id) % 2 else mine.copy()
        device = self._device
        operands = device.operands(mine, result) if device else Operands({0: mine}, {0: result})
        call = Call("all_reduce" if op.needs_all else "average", op="mean", shape=(length,))
        if op.has_arrays:
            call = call._replace(leaves=(("tree", (length,), "float64"),))
        if op.refuses:
            call, operands = Call(call.kind, refusal="no"), NO_OPERANDS
        self._pending.append([None, (phase, number), result])
        return call, (ArraySpec(length, "float64"),) * (not op.refuses), operands

    def note(self, average):
        """What the engine keeps of the one just begun. A replay keeps nothing."""
        self._pending[-1][0] = average

    def finish(self):
        for average in [average for average, *_ in self._pending if average][-1:]:
            yield from self.worker.finish(average)

    def check(self):
        """After a call that has waited for all of this worker's averages."""
        if self._device:
            self._device.hand_back()
        while self._pending:
            average, which, result = self._pending.pop()
            faults = [self._fault(average, which, result, w) for w in self._oracle.sharers(which)]
            if all(faults):
                raise Violation(faults[0])
            # This outlives a run, so it also compares runs.
            bits = None if average and average.refusal else result.tobytes()
            if self._oracle.bits.setdefault(which, bits) != bits:
                raise Violation(f"the bits of the average {which} differ")

    def _fault(self, average, which, result, weights):
        """What is wrong with the outcome, if these were the weights."""
        oracle = self._oracle
        if bool(average and average.refusal) != (None in weights.values()):
            return f"worker {self._id} was told {average} of an average by {weights}"
        if None in weights.values():
            return None
        total, alive = sum(weights.values()), weights.keys() - oracle.dead
        told = (average.present, average.has_weight) if average else (len(oracle.begun), True)
        if told[1] != (total > 0) or not len(alive) <= told[0] <= len(weights):
            return f"worker {self._id} was told {told} of an average by {weights}"
        terms = (_values(w, which[1], len(result)) * weight for w, weight in weights.items())
        mean = sum(terms) / total if total else np.nan
        if not (abs(result - mean) <= 1e-9 * mean if total else np.isnan(result)).all():
            return f"an average gave worker {self._id} {result}, not {mean}"
        return None
