"""Stands in for the checkpoint writer: asks for pauses, and tells the oracle what it saves."""

from psvar._node.pauses import Chores
from psvar._protocol.placement import numbers_in


class Saves(Chores):
    def __init__(self, node, oracle):
        self._context = node.context
        self._oracle = oracle
        self._saved_clock = 0

    def is_due(self, clock):
        every = self._oracle.scenario.save_every
        return bool(every) and clock // every > self._saved_clock // every

    def start(self, chore, cut):
        variables = self._context.directory.variables
        names = [variables[number].spec.name for number in numbers_in(cut.declared)]
        self._oracle.check_cut(names)
        self._oracle.saving[self._context.rank] = names
        self._saved_clock = max(each.clock for each in cut.standings)

    def is_done(self):
        del self._oracle.saving[self._context.rank]
        return True
