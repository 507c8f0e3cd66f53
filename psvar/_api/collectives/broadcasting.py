"""`barrier`, and `broadcast` and `allgather`, which take pickled values through one.

Each giver writes a message into its slot of an array of zeros, and the exchange joins the arrays.
A longer message goes through a second one, with larger slots. One more brings all large parts.
"""

import itertools
import pickle
from typing import Any

import numpy as np

from psvar._api import arguments
from psvar._api.collectives.collective import collective
from psvar._api.context import Context
from psvar._api.refusals import REFUSED, refuse
from psvar._api.values import pickling
from psvar._data.dtypes import Array
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._protocol.calls import BARRIER, ArraySpec, Call
from psvar._protocol.chunks import CACHE_LINE

_LEAST_SLOT, _USUAL_SLOT, _ALL_SLOTS = 64, 1152, 16 << 10  # bytes, in the first exchange
_LARGEST_BLOCK = 32 << 20  # that glibc keeps

_Sizes = tuple[tuple[int, tuple[int, ...]], ...]  # each giver of large parts, with their bytes


def barrier(context: Context) -> None:
    plans = context.plans
    plan = plans.get("barrier") or plans.keep("barrier", collective(context, BARRIER), 0)
    plan.run(NO_OPERANDS)


def broadcast(context: Context, x: Any, root: int, name: str) -> Any:
    session = context.session
    try:
        root = arguments.root(root, len(session.membership.workers))
        message, parts = pickling.pack(x, detaches=True) if root == session.worker.id else (b"", [])
    except REFUSED as error:
        refuse(context, "broadcast", name, error)
    (received,) = _gather(context, ("broadcast", name, root, 0), message)
    if received and received[0]:
        parts = _fetch(context, ("broadcast", name, root, ((root, received[0]),)), parts)[root]
    if not received or (received[0] and not parts):
        raise session.worker.root_is_lost(root, f"given the value of broadcast(name={name!r})")
    return pickling.unpack(received, parts, root)


def allgather(context: Context, x: Any, name: str) -> list[Any]:
    try:
        message, own = pickling.pack(x)
    except REFUSED as error:
        refuse(context, "allgather", name, error)
    # All exchanges come first, as unpickling may fail on one worker alone.
    messages, fetched, values = _gather(context, ("allgather", name, None, 0), message), {}, []
    if large := [(giver, each[0]) for giver, each in enumerate(messages) if each and each[0]]:
        fetched = _fetch(context, ("allgather", name, None, tuple(large)), own)
        for giver, parts in fetched.items():
            messages[giver] = parts and messages[giver]
    for giver, each in enumerate(messages):
        values.append(pickling.unpack(each, fetched.get(giver, ()), giver) if each else None)
    return values


def _gather(context: Context, key: tuple[str, str, int | None, int], message: bytes) -> list[Any]:
    """Each giver's message, unpickled, or None if it is lost. The key ends with a slot's bytes."""
    if not (slots := context.plans.get(key)):
        slots = _Slots(context, *key)
        context.plans.keep(key, slots, len(slots.received), 2 * slots.operands.destinations[0].size)
    if len(message) <= len(slots.own):
        slots.own[: len(message)] = message  # a pickle marks its end, so what lies behind is idle
    else:
        slots.own[:] = pickle.dumps(len(message)).ljust(len(slots.own))
    slots.received[0][0] = 0  # a broadcast whose root is lost writes nothing
    slots.exchange.run(slots.operands)
    messages, longest = [], 0
    for slot in slots.received:
        messages.append(received := pickle.loads(slot) if slot[0] else None)
        if type(received) is int:
            longest = max(longest, received)
    return _gather(context, (*key[:3], 1 << longest.bit_length()), message) if longest else messages


class _Slots:
    def __init__(self, context: Context, kind: str, name: str, root: int | None, size: int) -> None:
        me, workers = context.session.worker.id, len(context.session.membership.workers)
        givers, place = (workers, me % workers) if root is None else (1, 0)
        size = size or max(min(_ALL_SLOTS // givers, _USUAL_SLOT), _LEAST_SLOT)
        source, result = np.zeros((2, givers * size), np.uint8)
        self.own = source.data[place * size :][:size]
        self.received = [result.data[giver * size :][:size] for giver in range(givers)]
        self.operands = Operands(
            {0: source} if root in (None, me) else {}, {0: result}, are_lasting=True
        )
        specs = (ArraySpec(givers * size, "uint8", root),)
        self.exchange = collective(context, Call(kind, name, root=root), specs)


def _fetch(
    context: Context, key: tuple[str, str, int | None, _Sizes], own: list[Array]
) -> dict[int, list[Array]]:
    """Copies of the large parts of each giver, or none if it is lost."""
    if not (parts := context.plans.get(key)):
        parts = _Parts(context, *key)
        context.plans.keep(key, parts, len(parts.sizes))
    # malloc keeps one block for the next call. It gives several back, and new pages are slow.
    if parts.nbytes <= _LARGEST_BLOCK:
        copies = list(map(np.empty(parts.nbytes, np.uint8).__getitem__, parts.places))
    else:
        copies = [np.empty(size, np.uint8) for size in parts.sizes]
    operands = Operands(dict(enumerate(own, parts.first_own)), dict(enumerate(copies)))
    present = parts.exchange.run(operands).present
    return {giver: copies[its] if present >> rank & 1 else [] for giver, rank, its in parts.givers}


class _Parts:
    def __init__(
        self, context: Context, kind: str, name: str, root: int | None, sizes: _Sizes
    ) -> None:
        session, specs, self.first_own = context.session, list[ArraySpec](), 0
        self.givers = []  # each with its rank, and its share of the parts
        for giver, own in sizes:
            its = slice(len(specs), len(specs) + len(own))
            self.givers.append((giver, session.membership.workers[giver], its))
            specs += [ArraySpec(size, "uint8", giver) for size in own]
            if giver == session.worker.id:
                self.first_own = its.start
        self.sizes = [each.size for each in specs]
        rooms = (size + -size % CACHE_LINE for size in self.sizes)
        *starts, self.nbytes = itertools.accumulate(rooms, initial=0)
        self.places = [slice(at, at + size) for at, size in zip(starts, self.sizes, strict=True)]
        self.exchange = collective(context, Call(kind, name, root=root), tuple(specs))
