"""`barrier`, and `broadcast` and `allgather`, which take pickled values through one."""

from collections.abc import Iterable
from typing import Any

from psvar._api import arguments, leaves, pickling
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._data.dtypes import Array
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._engine import replay
from psvar._engine.worker import Outcome
from psvar._protocol.calls import BARRIER, ArraySpec, Call, Operation
from psvar._protocol.events import Enter
from psvar._runtime import sites

# Up to this size, a broadcast's data travels with the barrier's own messages.
_INLINE_BYTES = 4 << 10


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
    if (received := _send(context, Call("broadcast", name, root=root), parts)) is None:
        raise session.worker.root_is_lost(root, f"given the value of broadcast(name={name!r})")
    return pickling.unpack(received, root)


def allgather(context: Context, x: Any, name: str) -> list[Any]:
    """Small values travel with the barrier, and each larger one then in a broadcast."""
    worker, call = context.session.worker, Call("allgather", name)
    with refusing_on_all(context, "allgather", name):
        parts = pickling.pack(x)
    operation = worker.collective(call, {worker.id: _inline(parts)})
    received: list[Iterable[Any] | None] = [None] * len(context.session.membership.workers)
    for root, inline in sorted(context.run(operation, call.kind, name).value.items()):
        sending = Call("broadcast", name, root=root), parts if root == worker.id else None
        received[root] = map(bytearray, inline) if inline else _send(context, *sending)
    return [each and pickling.unpack(each, root) for root, each in enumerate(received)]


def _inline(parts: list[Array]) -> list[bytes] | None:
    return [part.tobytes() for part in parts] if sum(map(len, parts)) <= _INLINE_BYTES else None


def _send(context: Context, call: Call, parts: list[Array] | None) -> Iterable[Any] | None:
    """Returns a copy of the root's parts, or None if it is lost."""
    inline, specs, operands = parts and _inline(parts), tuple[ArraySpec, ...](), NO_OPERANDS
    if parts and not inline:
        specs = tuple(ArraySpec(len(part), "uint8") for part in parts)
        operands = Operands(dict(enumerate(parts)), {})
    operation = context.session.worker.collective(call, inline, specs, operands)
    inline, arrays, _ = context.run(operation, call.kind, call.name)
    return map(bytearray, inline) if inline else [array.data for array in arrays.values()] or None
