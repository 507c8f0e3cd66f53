"""Reads and writes shards apart from the other workers: in stale and async mode, and to set values.

A transfer has the chunks of a reduction, but only one worker takes part. It reaches the shards of
its own group directly, under a lock, and the others by request. Both a request and its answer
may be patches. For that a server keeps its last answer to a worker whose push was one.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from psvar._data import patches
from psvar._data.chunk_sums import carve
from psvar._data.local_pass import LocalPass, Part, TransferPiece, needs_last_pull
from psvar._data.locking import each_under_lock
from psvar._data.messages import ADD, GET, IN_FULL, KEEP, SINCE, Reply, Request
from psvar._data.network import Buffer, Transport
from psvar._data.pieces import Arrays
from psvar._data.store import Store
from psvar._data.workspace import Workspace
from psvar._protocol.calls import POLL, Block, Operation
from psvar._protocol.chunks import WINDOW, Chunk

_CHUNKS_BETWEEN_POLLS = 8

Record = TypeVar("Record")


def records_of(by_mask: dict[int, dict[Chunk, Record]], mask: int) -> dict[Chunk, Record]:
    """Another set of variables is cut into other chunks, so it replaces those that it overlaps."""
    if mask not in by_mask:
        for other in [other for other in by_mask if other & mask]:
            del by_mask[other]
    return by_mask.setdefault(mask, {})


class TransferPlan(NamedTuple):
    local: LocalPass
    remote: list[tuple[int, Chunk, list[TransferPiece]]]  # each with its owner


@dataclass
class Transfer:
    """With `are_values`, what is added is each source's change since its last pull."""

    action: int
    mask: int
    sources: Arrays
    destinations: Arrays
    are_values: bool = False
    then: Callable[[], None] | None = None  # for when the servers have done it all
    chunks_left: int = 1  # the group's part counts as one


@dataclass
class _Errand:
    transfer: Transfer
    spans: Chunk
    pieces: list[TransferPiece]
    recorded: dict[Chunk, bool]
    has_base: bool = False  # for a patch that answers it


class Transfers:
    """What is read goes to each piece's `pulled`, and from there to the destinations."""

    def __init__(self, store: Store, transport: Transport, workspace: Workspace) -> None:
        self.busy = 0  # the variables whose send buffers are still needed
        self.held_back = 0  # the variables of which compression may have held something back
        self.under_way = 0
        self._store = store
        # Whether the group's copy is what this rank reads into, and sets values from.
        self._has_copy = store.options.mode == "sync" and store.rank in store.membership.worker_id
        self._transport = transport
        self._scratch = workspace.room("transfer", store.membership.servers[0], 0)
        self._sparse: set[tuple[int, int]] = set()  # where the chunks last pushed as patches begin
        # By mask: whether a chunk's server has a record of what `pulled` holds.
        self.recorded: dict[int, dict[Chunk, bool]] = {}
        # By server. The first WINDOW of each have been sent.
        self._queues: dict[int, deque[_Errand]] = {}

    def run(self, transfer: Transfer) -> Operation[None]:
        """Ends when the sources are free again. The rest goes on while `under_way`."""
        action, mask, store = transfer.action, transfer.mask, self._store
        local, remote = self.plan(mask)
        self.under_way += 1
        if action & IN_FULL:
            self.held_back &= ~mask
        elif action & ADD and store.directory.compressed_mask:
            self.held_back |= mask & store.directory.compressed_mask & ~store.nonlinear_mask
        if remote and action != GET:
            self.busy |= mask
        recorded = records_of(self.recorded, mask) if remote and action & GET else {}
        for owner, spans, pieces in remote:
            for piece in pieces if action != GET else ():
                piece.put_together(store, transfer.sources, transfer.are_values)
            queue = self._queues.setdefault(owner, deque())
            queue.append(_Errand(transfer, spans, pieces, recorded))
            transfer.chunks_left += 1
            if len(queue) <= WINDOW:
                self._send(owner, queue[-1])
        between_polls = 1 if remote else _CHUNKS_BETWEEN_POLLS
        if action == ADD | GET and transfer.destinations:
            while lock := local.try_sync(transfer.destinations, 0.0, between_polls):
                yield POLL if lock.is_free() else Block(lock.is_free, in_memory=True)
        elif not (self._has_copy and action == GET):
            work = functools.partial(
                local.work,
                action=action,
                sources=transfer.sources,
                destinations=transfer.destinations,
                are_values=transfer.are_values,
            )
            yield from each_under_lock(local.chunks, work, between_polls)
        self._count_down(transfer)

    def on_reply(self, owner: int, _reply: Reply, buffers: Sequence[Buffer]) -> None:
        queue = self._queues[owner]
        errand = queue.popleft()
        if len(queue) >= WINDOW:
            self._send(owner, queue[WINDOW - 1])
        for piece, buffer in zip(errand.pieces, buffers, strict=False):
            pulled, data, core = piece.pulled, np.frombuffer(buffer, np.uint8), self._store.core
            if errand.has_base and len(data) < pulled.nbytes:
                patches.read(pulled.view(np.uint8), data, True, core)
            else:  # not in place, as others may be reading the group's copy
                pulled[...] = patches.decode(data, len(pulled), pulled.dtype, core)
            piece.hand_over(errand.transfer.destinations)
        self._count_down(errand.transfer)

    def _send(self, owner: int, errand: _Errand) -> None:
        action, spans, pieces, arrays = errand.transfer.action, errand.spans, errand.pieces, []
        beginning = spans[0][:2]
        if action & ADD:
            self._sparse.discard(beginning)
        for piece in pieces if action != GET else ():
            if (feedback := piece.buffer.feedback) and action & ADD:
                arrays.append(feedback.push(piece.span[1], piece.change, bool(action & IN_FULL)))
                continue
            arrays.append(patches.encode(piece.change, self._store.core))
            if action & ADD and arrays[-1] is not piece.change:
                self._sparse.add(beginning)
        if action & GET:
            errand.has_base = errand.recorded.get(spans, False)
            keeps = errand.recorded[spans] = beginning in self._sparse
            action |= SINCE * errand.has_base | KEEP * keeps
        arrays += [
            piece.pulled for piece in pieces if needs_last_pull(self._store, action, piece.span)
        ]
        version, mask = self._store.directory.version, errand.transfer.mask
        request = Request(action, spans, version, mask if action & (KEEP | SINCE) else 0)
        self._transport.send(owner, request, arrays)

    def _count_down(self, transfer: Transfer) -> None:
        transfer.chunks_left -= 1
        if not transfer.chunks_left:
            self.under_way -= 1
            if self.busy and transfer.action != GET:
                self.busy &= ~transfer.mask
            if transfer.then:
                transfer.then()

    def plan(self, mask: int) -> TransferPlan:
        plans, key = self._store.plans, ("transfer", mask)
        if not (plan := plans.get(key)):
            plan = self._plan(mask)
            plans.keep(key, plan, mask.bit_count() + len(plan.local.chunks) + len(plan.remote))
        return plan

    def _plan(self, mask: int) -> TransferPlan:
        store, group = self._store, self._store.group
        local, remote = [], []
        for owner, chunks in store.directory.chunks(mask).items():
            for depth, spans in enumerate(chunks):
                if owner in group and not store.membership.min_workers:  # or it might keep a lock
                    local.append((store.lock_for(spans), self._pieces(spans, is_local=True)))
                else:
                    remote.append((depth, (owner, spans, self._pieces(spans, is_local=False))))
        # Each worker starts elsewhere, so that they seldom meet at a lock.
        turn = len(local) * group.index(store.rank) // len(group)
        remote.sort(key=lambda item: item[0])  # all links get to work early
        return TransferPlan(
            LocalPass(store, local[turn:] + local[:turn]), [chunk for _, chunk in remote]
        )

    def _pieces(self, spans: Chunk, is_local: bool) -> list[TransferPiece]:
        buffers, pieces = self._store.buffers, []
        rooms, _ = carve(
            self._scratch, [(stop - start, buffers[s].dtype) for s, start, stop in spans]
        )
        for span, room in zip(spans, rooms, strict=True):
            buffer, part = buffers[span[0]], slice(*span[1:])
            change, pulled = room if is_local else buffer.outgoing[part], buffer.pulled[part]
            if self._has_copy and not is_local:
                change = pulled = buffer.values[part]
            parts = [
                Part(
                    number, in_array, change[in_span], pulled[in_span], buffer.values[part][in_span]
                )
                for number, in_array, in_span in buffer.segment.extents.within(*span[1:])
            ]
            pieces.append(TransferPiece(span, buffer, buffer.values[part], change, pulled, parts))
        return pieces
