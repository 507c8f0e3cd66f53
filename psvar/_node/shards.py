"""Reads and writes shards outside a round: in stale and async mode, and to set a value.

A worker reaches the shards of its own island directly, under a lock, and the others by request.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from psvar._node.context import POLL, Block, Context, Operation
from psvar._node.row_server import RowServer
from psvar._protocol.messages import ADD, GET, IN_FULL, SET, Reply, Request, RowRequest
from psvar._protocol.placement import WINDOW, Parcel, Span
from psvar._store.dtypes import Array
from psvar._transport.base import Buffer


def _compensated(context: Context, action: int, spans: Sequence[Span]) -> list[Span]:
    """The spans whose changes come with the values that they were computed from."""
    banks = context.store.banks
    return [s for s in spans if action & ADD and banks[s[0]].update_at(s[1]).compensation]


def _write(context: Context, action: int, spans: Sequence[Span], arrays: Sequence[Array]) -> None:
    pulled = iter(arrays[len(spans) :])
    for (segment, start, stop), array in zip(spans, arrays, strict=False):
        bank = context.store.banks[segment]
        if action & SET:
            bank.overwrite(start, stop, array)
            continue
        if (update := bank.update_at(start)).compensation:
            array = update.compensated(array, bank.values[start:stop], next(pulled))
        bank.apply(start, stop, array, len(context.layout.workers), not action & IN_FULL)


class ShardServer:
    """Answers requests, those about tables too, in the order of their arrival."""

    def __init__(self, context: Context, rows: RowServer) -> None:
        self._context = context
        self._rows = rows
        self.backlog: deque[tuple[int, Request | RowRequest, Sequence[Buffer]]] = deque()
        context.handle({Request: self._on_request, RowRequest: self._on_request})

    def _on_request(
        self, worker: int, request: Request | RowRequest, buffers: Sequence[Buffer]
    ) -> None:
        self.backlog.append((worker, request, buffers))
        self.serve()

    def serve(self) -> None:
        """Stops at a request that has overtaken news from the tree, or whose shard is locked."""
        while self.backlog:
            worker, request, buffers = self.backlog[0]
            if request.version > self._context.directory.version:
                return
            if isinstance(request, Request):
                answered = self._try_answer(worker, request, buffers)
            else:
                answered = self._rows.try_answer(worker, request, buffers)
            if not answered:
                return
            self.backlog.popleft()

    def _try_answer(self, worker: int, request: Request, buffers: Sequence[Buffer]) -> bool:
        context, (action, spans, _) = self._context, request
        lock = context.store.lock_for(spans)
        if not lock.try_take():
            return False
        if action & (ADD | SET):
            sent = [*spans, *_compensated(context, action, spans)]
            _write(context, action, spans, context.as_values(sent, buffers))
        read = [part.copy() for part in context.store.values(spans)] if action & GET else []
        lock.release()
        context.send(worker, Reply(), read)
        return True


@dataclass
class _Transfer:
    action: int
    mask: int
    parcels_left: int
    then: Callable[[], None] | None


class ShardClient:
    """Sends from the banks' `outgoing` arrays, and reads into their `pulled` arrays."""

    def __init__(self, context: Context) -> None:
        self.busy = 0  # the variables whose outgoing arrays are still needed
        self.held_back = 0  # the variables of which compression may have held something back
        self._transfers = 0
        self._context = context
        self._banks = context.store.banks
        self._queues: dict[int, deque[tuple[_Transfer, Parcel]]] = {}  # the first WINDOW are sent
        context.handle({Reply: self._on_reply})

    def is_idle(self) -> bool:
        return not self._transfers

    def transfer(
        self, action: int, mask: int, then: Callable[[], None] | None = None
    ) -> Operation[None]:
        """Ends when the island's part is done. The rest goes on until `is_idle`."""
        context = self._context
        transfer = _Transfer(action, mask, 1, then)  # the island's part counts as one
        self._transfers += 1
        if action != GET:
            self.busy |= mask
        if action & IN_FULL:
            self.held_back &= ~mask
        elif action & ADD:
            self.held_back |= mask & context.directory.compressed_mask & ~context.nonlinear_mask
        local: deque[Parcel] = deque()
        for owner, parcels in context.directory.parcels(mask).items():
            if owner in context.island:
                local.extend(parcels)
                continue
            queue = self._queues.setdefault(owner, deque())
            for parcel in parcels:
                transfer.parcels_left += 1
                queue.append((transfer, parcel))
                if len(queue) <= WINDOW:
                    self._send(transfer, parcel)
        if local:
            yield from self._work_locally(action, local)
        self._count_down(transfer)

    def _work_locally(self, action: int, parcels: deque[Parcel]) -> Operation[None]:
        context, store = self._context, self._context.store
        # Each worker starts elsewhere, so that they seldom meet at a lock.
        parcels.rotate(len(parcels) * context.island.index(context.rank) // len(context.island))
        while parcels:
            spans = parcels[0].spans
            lock = store.lock_for(spans)
            if not lock.try_take():
                parcels.rotate(-1)
                yield Block(store.lock_for(parcels[0].spans).is_free)
                continue
            yield None
            if action & (ADD | SET):
                _write(context, action, spans, self._outgoing(action, spans))
                yield None
            if action & GET:
                self._keep(spans, store.values(spans))
            lock.release()
            parcels.popleft()
            if parcels:
                yield POLL

    def _outgoing(self, action: int, spans: Sequence[Span]) -> list[Array]:
        banks, with_pull = self._banks, _compensated(self._context, action, spans)
        return [banks[segment].outgoing[start:stop] for segment, start, stop in spans] + [
            banks[segment].pulled[start:stop] for segment, start, stop in with_pull
        ]

    def _keep(self, spans: Sequence[Span], arrays: Sequence[Array]) -> None:
        for (segment, start, stop), array in zip(spans, arrays, strict=True):
            self._banks[segment].pulled[start:stop] = array

    def _send(self, transfer: _Transfer, parcel: Parcel) -> None:
        action = transfer.action
        request = Request(action, parcel.spans, self._context.directory.version)
        arrays = self._outgoing(action, parcel.spans) if action != GET else []
        for place, (segment, start, _) in enumerate(parcel.spans) if action & ADD else ():
            if feedback := self._banks[segment].feedback:
                arrays[place] = feedback.push(start, arrays[place], bool(action & IN_FULL))
        self._context.send(parcel.owner, request, arrays)

    def _on_reply(self, owner: int, _reply: Reply, buffers: Sequence[Buffer]) -> None:
        queue = self._queues[owner]
        transfer, parcel = queue.popleft()
        if len(queue) >= WINDOW:
            self._send(*queue[WINDOW - 1])
        if transfer.action & GET:
            self._keep(parcel.spans, self._context.as_values(parcel.spans, buffers))
        self._count_down(transfer)

    def _count_down(self, transfer: _Transfer) -> None:
        transfer.parcels_left -= 1
        if transfer.parcels_left:
            return
        self._transfers -= 1
        if transfer.action != GET:
            self.busy &= ~transfer.mask
        if transfer.then:
            transfer.then()
