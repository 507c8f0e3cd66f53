"""`barrier`, and `broadcast` and `allgather`, which take pickled values through one."""

from typing import Any

import numpy as np

from psvar._api import arguments
from psvar._api.collectives import ballots
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.values import leaves, pickling
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine import replay
from psvar._engine.worker import Outcome
from psvar._protocol.calls import BARRIER, ArraySpec, Call, Operation
from psvar._protocol.events import Enter
from psvar._runtime import sites


def call_name(name: str | None) -> str:
    return sites.caller_name() if name is None else arguments.name(name)


def barrier(owner: OfJob) -> None:
    context = owner._context
    if not ((found := context.replays.get("barrier")) and context.replay(found)):
        _barrier(owner)


@exclusive
def _barrier(owner: OfJob) -> None:
    context, session = owner._context, owner._context.session

    def usual(*_: object) -> Operation[Outcome]:
        return session.worker.collective(BARRIER)

    context.run(usual(), "barrier")
    context.remember("barrier", lambda: replay.of_vote(session.rank, Enter(BARRIER, 0), usual))


def broadcast(context: Context, x: Any, root: int, name: str) -> Any:
    session, parts = context.session, None
    with refusing_on_all(context, "broadcast", name):
        root = arguments.root(root, len(session.membership.workers))
        if root == session.worker.id:
            parts = pickling.pack(x.detach() if leaves.is_tensor(x) else x)
    if (received := _send(context, name, root, parts)) is None:
        raise session.worker.root_is_lost(root, f"given the value of broadcast(name={name!r})")
    return pickling.unpack(received, root)


def allgather(context: Context, x: Any, name: str) -> list[Any]:
    """Small values travel with the barrier, and each larger one then in a broadcast."""
    worker = context.session.worker
    with refusing_on_all(context, "allgather", name):
        parts = pickling.pack(x)
    pickles = ballots.carry(context, Call("allgather", name), {worker.id: _inline(parts)}).value
    received: list[list[Any] | None] = [None] * len(context.session.membership.workers)
    for root, inline in sorted(pickles.items()):
        own = parts if root == worker.id else None
        received[root] = [inline] if inline else _send(context, name, root, own)
    return [each and pickling.unpack(each, root) for root, each in enumerate(received)]


def _inline(parts: list[memoryview]) -> bytes | None:
    return bytes(parts[0]) if len(parts) == 1 and len(parts[0]) <= pickling.SMALL else None


def _send(
    context: Context, name: str, root: int, parts: list[memoryview] | None
) -> list[Any] | None:
    """Returns a copy of the root's parts, or None if it is lost."""
    own, specs, operands = ballots.Pickles(), tuple[ArraySpec, ...](), NO_OPERANDS
    if parts and not own.setdefault(root, _inline(parts)):
        specs = tuple(ArraySpec(len(part), "uint8") for part in parts)
        operands = Operands({n: np.frombuffer(part, np.uint8) for n, part in enumerate(parts)}, {})
    call = Call("broadcast", name, root=root)
    pickles, arrays, _ = ballots.carry(context, call, own, specs, operands)
    if pickles and pickles[root]:
        return [pickles[root]]
    return [array.data for array in arrays.values()] or None
