"""Tells whether two runs have brought a group to the same state.

It walks all that the ranks hold, suspended calls included, so state that psvar gains later is
covered without a change here.
"""

import functools
import hashlib
import marshal
import types
from collections import deque

import numpy as np

from psvar._data.plan_cache import PlanCache
from psvar._engine.progress import Progress
from psvar._protocol.cuts import Cuts
from psvar._protocol.deadlock import Detector
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.passes import Passes
from psvar._protocol.watch import Watch
from simulator.ledger import LooseLedger, SyncLedger
from simulator.memory import Group
from simulator.network import Network
from simulator.oracle import Oracle
from simulator.policy_watch import PolicyLedger
from simulator.rank import Surroundings
from simulator.table_ledger import TableLedger

_PLAIN = {type(None), bool, int, float, str, bytes}
# These never change, or are no part of a rank.
_LEFT_OUT = {Membership, Options, Oracle, SyncLedger, LooseLedger, Network, Group, Surroundings}
_LEFT_OUT |= {Progress, TableLedger, types.ModuleType, np.ufunc, type(functools.lru_cache(int))}
_LEFT_OUT |= {PolicyLedger, PlanCache}


def fingerprint(world, numbers):
    walker = _Walker()
    for number in numbers:
        walker.add("dead" if world.ranks[number].is_dead else world.ranks[number])
        if (worker := world.membership.worker_id.get(number)) is not None:
            walker.add(world.oracle.begun[worker])
    walker.add(world.ranks[numbers[0]].group.locks)
    walker.add(world.ranks[numbers[0]].group.cells)
    return hashlib.blake2b(marshal.dumps(walker.words, 0), digest_size=16).digest()


class _Walker:
    def __init__(self):
        self.words = []
        self._seen = {}  # by id. It holds the objects, so that no id is used twice.

    def add(self, thing):
        kind, words = type(thing), self.words
        if kind in _PLAIN:
            words.append(thing)
        elif kind in _LEFT_OUT:
            pass
        elif kind in (types.MethodType, types.BuiltinMethodType):
            words.append(thing.__name__)
            self.add(thing.__self__)
        elif isinstance(thing, tuple):
            self._add_all(thing)
        elif isinstance(thing, np.dtype):
            words.append(thing.num)
        elif id(thing) in self._seen:
            words.append([self._seen[id(thing)][0]])
        else:
            self._seen[id(thing)] = len(self._seen), thing
            self._add_all(_parts(thing))

    def _add_all(self, things):
        words = self.words
        words.append(len(things))
        for thing in things:
            if type(thing) in _PLAIN:
                words.append(thing)
            else:
                self.add(thing)


def _parts(thing):
    match thing:
        case list() | deque():
            return thing
        case np.ndarray() | np.generic() | bytearray() | memoryview():
            return [memoryview(thing).tobytes()]
        case dict():
            return [*thing, *thing.values()]
        case set() | frozenset():
            return sorted(thing)
        case types.GeneratorType():
            if (frame := thing.gi_frame) is None:
                return []
            return [thing.__qualname__, frame.f_lasti, dict(frame.f_locals), thing.gi_yieldfrom]
        case types.FunctionType():
            return [thing.__qualname__, *(cell.cell_contents for cell in thing.__closure__ or ())]
        case type() | range() | slice():
            return [repr(thing)]
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case Detector() | Passes() | Cuts() | Watch():
            # A timer event outlasts every delay, so times decide nothing.
            return ["a time" if isinstance(each, float) else each for each in vars(thing).values()]
    slots = [getattr(thing, name) for name in getattr(thing, "__slots__", ())]
    return slots or list(vars(thing).values())
