"""Judges one run of a scenario: its calls' returns and errors, and every write to a shard."""

from typing import Any, NamedTuple

import numpy as np

from simulator.ledger import make_ledger
from simulator.model import Model
from simulator.violation import Violation


class Expectations:
    """What holds for all runs of a scenario, whichever hosts share memory."""

    def __init__(self, scenario):
        self.model = Model(scenario)
        self.ledgers = {
            name: make_ledger(scenario, self.model, name) for name in scenario.variables
        }


class _Shard(NamedTuple):
    ledger: Any
    first: int  # its first element's index in the variable
    lock_offset: int
    values: np.ndarray


class Oracle:
    def __init__(self, scenario, expectations):
        self.scenario = scenario
        self.ledgers = expectations.ledgers
        self.begun = [0] * len(scenario.programs)
        self._model = expectations.model
        self._shards = {}  # by island
        self._contents = {}  # by island: each shard's bytes after the last event

    def begin(self, worker):
        self.begun[worker] += 1
        return self.current_op(worker)

    def current_op(self, worker):
        return self.scenario.programs[worker][self.begun[worker] - 1]

    def phase(self, worker):
        return self._model.lines[worker][self.begun[worker] - 1].reaches[0]

    def check_return(self, worker, values):
        if not self._model.may_return(worker, self.begun):
            op = self.current_op(worker)
            raise Violation(f"{op} returned on worker {worker} before what it must wait for")
        for name, array in values.items():
            self.ledgers[name].check_read(worker, self.begun, array)

    def check_error(self, worker, error):
        if type(error).__name__ not in self._model.errors:
            rightful = " or ".join(sorted(self._model.errors)) or "no error"
            raise Violation(f"worker {worker} got {error!r}, where the model has {rightful}")

    def check_shards(self, context, island):
        """After an event on this rank, which can have written only to its island's memory."""
        shards = self._shards.setdefault(island, [])
        contents = self._contents.setdefault(island, [])
        for placed in context.directory.variables[len(shards) :]:
            shards.append(self._shards_in_island(context, placed))
            contents.append([bytes(shard.values.nbytes) for shard in shards[-1]])
        for parts, seen in zip(shards, contents, strict=True):
            for place, shard in enumerate(parts):
                if (now := shard.values.tobytes()) != seen[place]:
                    self._check_write(shard, seen[place], context.rank, island)
                    seen[place] = now

    def check_end(self, raised):
        if self._model.errors and not any(raised):
            raise Violation(f"nobody raised {' or '.join(sorted(self._model.errors))}")
        if not self._model.errors:
            for shard in (s for island in self._shards.values() for parts in island for s in parts):
                shard.ledger.check_final(shard.first, shard.values.tolist())

    def _shards_in_island(self, context, placed):
        ledger, bank = self.ledgers[placed.spec.name], context.store.banks[placed.span[0]]
        return [
            _Shard(ledger, start - placed.span[1], bank.offset + start, bank.values[start:stop])
            for owner, (_, start, stop) in placed.shards
            if owner in context.island
        ]

    def _check_write(self, shard, old_bytes, rank, island):
        olds, news = np.frombuffer(old_bytes, shard.values.dtype).tolist(), shard.values.tolist()
        changes = [
            (index, old, new)
            for index, (old, new) in enumerate(zip(olds, news, strict=True), shard.first)
            if old != new
        ]
        if shard.ledger.check_write(self.begun, changes):
            for index, _, _ in changes:
                if not island.was_locked(rank, shard.lock_offset + index - shard.first):
                    name = shard.ledger.name
                    raise Violation(f"rank {rank} wrote {name}[{index}] without its lock")
