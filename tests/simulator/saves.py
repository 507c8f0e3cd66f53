"""Stands in for the checkpoint writer: tells the oracle what it saves, and goes through a stage.

A save at an odd position has that stage behind the training.
"""

from psvar._engine.interfaces import Checkpoints
from psvar._protocol.cuts import keeper
from psvar._protocol.messages import LoopSave, Part, Results, Verdict
from psvar._protocol.placement import numbers_in
from simulator.violation import Violation


class Saves(Checkpoints):
    def __init__(self, store, oracle, group):
        super().__init__()
        self._group = group
        self._staged = None  # its result, until the verdict has come
        self._is_behind = False
        self._lost = set()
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
        if isinstance(task, LoopSave):
            self._oracle.check_saved_steps(names, self._group)
        self._oracle.saving[self._store.rank] = names
        self._staged, self._is_behind = begin, isinstance(task, LoopSave) and task.step % 2 == 1
        self.outbox.append((self._store.rank, Part("files", {self._store.rank: begin})))

    @property
    def is_writing(self):
        return self._is_behind and self._staged is not None

    @property
    def can_leave(self):
        return self._is_behind or self._staged is None

    def forget(self, rank):
        self._lost.add(rank)

    def on_message(self, _sender, message, _buffers):
        membership, rank = self._store.membership, self._store.rank
        if isinstance(message, Results):
            missing = {*membership.workers, *membership.servers} - {*message.by_rank, *self._lost}
            if (
                rank != keeper(membership)
                or missing
                or {*message.by_rank.values()} != {self._staged}
            ):
                raise Violation(f"rank {rank} was to conclude its stage from {message}")
            self.outbox.append((membership.coordinator, Verdict(self._staged)))
        elif message.value != self._staged:
            raise Violation(f"rank {rank} got the verdict on another stage")
        else:
            self._staged = None

    def is_done(self):
        if not self.can_leave:
            return False
        self._oracle.saving.pop(self._store.rank, None)  # a last save is asked until it is written
        return True
