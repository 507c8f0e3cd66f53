"""`barrier`, and `broadcast` and `allgather`, which take pickled values through one.

Each giver writes a message into its slot of an array of zeros, and the exchange joins the arrays.
A longer message goes through a second one, with larger slots. Large parts then follow on their own.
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
        parts = _fetch(context, name, root, parts, _room_for(received[0]))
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
        rooms = iter(_room_for([size for _, sizes in large for size in sizes]))
        for giver, sizes in large:
            fetched[giver] = _fetch(context, name, giver, own, [next(rooms) for _ in sizes])
            messages[giver] = fetched[giver] and messages[giver]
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
        self.operands = Operands({0: source} if root in (None, me) else {}, {0: result})
        specs = (ArraySpec(givers * size, "uint8"),)
        self.exchange = collective(context, Call(kind, name, root=root), specs)


def _room_for(sizes: list[int]) -> list[Array]:
    """malloc keeps one block for the next call. It gives several back, and new pages are slow."""
    starts = list(itertools.accumulate((size + -size % CACHE_LINE for size in sizes), initial=0))
    if starts[-1] > _LARGEST_BLOCK:
        return [np.empty(size, np.uint8) for size in sizes]
    block = np.empty(starts[-1], np.uint8)
    return [block[start : start + size] for start, size in zip(starts, sizes, strict=False)]


def _fetch(
    context: Context, name: str, root: int, own: list[Array], copies: list[Array]
) -> list[Any]:
    """Fills `copies` with the root's large parts and returns them, or none if it is lost."""
    session, specs = context.session, tuple(ArraySpec(len(each), "uint8") for each in copies)
    sources = dict(enumerate(own)) if root == session.worker.id else {}
    exchange = collective(context, Call("broadcast", name, root=root), specs)
    present = exchange.run(Operands(sources, dict(enumerate(copies)))).present
    return copies if present >> session.membership.workers[root] & 1 else []
