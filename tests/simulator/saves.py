"""Stands in for the checkpoint writer: tells the oracle what it saves."""

from psvar._engine.interfaces import Checkpoints
from psvar._protocol.messages import LoopSave
from psvar._protocol.placement import numbers_in
from simulator.violation import Violation


class Saves(Checkpoints):
    def __init__(self, store, oracle, group):
        self._group = group
        self.worker = None  # the rank's state of it
        self._store = store
        self._oracle = oracle

    def start(self, task, begin):
        variables = self._store.directory.variables
        names = [variables[number].spec.name for number in numbers_in(begin.declared)]
        if isinstance(task, LoopSave):
            self._oracle.check_loop_save(task)
        if any(each.is_ahead for each in self.worker.on_device.values()):
            raise Violation(f"a save began while rank {self._store.rank}'s device was ahead")
        self._oracle.check_shards(self._store, self._group)  # a device may just have written back
        self._oracle.check_cut(names)
        self._oracle.saving[self._store.rank] = names

    def is_done(self):
        del self._oracle.saving[self._store.rank]
        return True
