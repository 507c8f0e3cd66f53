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
from psvar._protocol.long_waits import Watch
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.passes import Passes
from simulator.ledger import LooseLedger, SyncLedger
from simulator.memory import Group
from simulator.network import Lent, Network
from simulator.oracle import Oracle
from simulator.policy_watch import PolicyLedger
from simulator.rank import Surroundings
from simulator.table_ledger import TableLedger

_PLAIN = {type(None), bool, int, float, str, bytes}
# These never change, or are no part of a rank.
_LEFT_OUT = {Membership, Options, Oracle, SyncLedger, LooseLedger, Network, Group, Surroundings}
_LEFT_OUT |= {Progress, TableLedger, types.ModuleType, np.ufunc, type(functools.lru_cache(int))}
_LEFT_OUT |= {Lent, PolicyLedger, PlanCache}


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
        self._add_all((thing,))

    def _add_all(self, things):
        append, seen = self.words.append, self._seen
        append(len(things))
        if _PLAIN.issuperset(map(type, things)):
            self.words += things
            return
        for thing in things:
            if (kind := type(thing)) in _PLAIN:
                append(thing)
            elif (parts := _parts_of(kind)) is None:
                pass
            elif parts is tuple or parts is _method or parts is _dtype:  # which have no identity
                self._add_all(thing if parts is tuple else parts(thing))
            elif known := seen.get(id(thing)):
                append([known[0]])
            else:
                seen[id(thing)] = len(seen), thing
                self._add_all(parts(thing))


def _method(method):
    return method.__name__, method.__self__


def _dtype(dtype):
    return (dtype.num,)


def _dict(items):
    """A table of handlers by type never changes, and would be much of the walk."""
    is_table = type(next(iter(items), None)) is type and all(map(callable, items.values()))
    return () if is_table else (*items, *items.values())


def _generator(generator):
    if (frame := generator.gi_frame) is None:
        return ()
    return generator.__qualname__, frame.f_lasti, dict(frame.f_locals), generator.gi_yieldfrom


def _function(function):
    return function.__qualname__, *(cell.cell_contents for cell in function.__closure__ or ())


def _without_times(part):
    """A timer event outlasts every delay, so times decide nothing."""
    return ["a time" if isinstance(each, float) else each for each in vars(part).values()]


_PARTS = [
    (tuple, tuple),
    (types.MethodType | types.BuiltinMethodType, _method),
    (np.dtype, _dtype),
    (list | deque, list),
    (np.ndarray | np.generic | bytearray | memoryview, lambda raw: (memoryview(raw).tobytes(),)),
    (dict, _dict),
    (set | frozenset, sorted),
    (types.GeneratorType, _generator),
    (types.FunctionType, _function),
    (type | range | slice, lambda thing: (repr(thing),)),
    (functools.partial, lambda partial: (partial.func, partial.args, partial.keywords)),
    (Detector | Passes | Cuts | Watch, _without_times),
]


@functools.cache
def _parts_of(kind):
    """The function that lists what a thing of this type holds, or None if it is left out."""
    if kind in _LEFT_OUT:
        return None
    for kinds, parts in _PARTS:
        if issubclass(kind, kinds):
            return parts
    if slots := getattr(kind, "__slots__", ()):
        return lambda thing: [getattr(thing, name) for name in slots]
    return lambda thing: vars(thing).values()
