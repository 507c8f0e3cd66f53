"""Plans a reduction: which chunks, from which sources, summed by whom and in which order.

A reduction goes in rounds, each with the next chunk of every server. For each chunk, one rank of
each group sums that group's contributions and sends the sum to the chunk's owner (reduce-scatter).
The owner adds the groups' sums, and sends the result back (all-gather). Where there are several
groups, the first round instead follows the tree, with the smallest arrays and the vote.

Every sum has the order of the tree: a host's workers in turn, then each host below it.
"""

import abc
import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from psvar._data import routes
from psvar._data.barrier import Barrier
from psvar._data.chunk_sums import (
    OWN_GROUP,
    ChunkSum,
    CompressedChunkSum,
    TableUpdate,
    carve,
)
from psvar._data.compiled import Program
from psvar._data.device import buckets
from psvar._data.device import tasks as device_tasks
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.pieces import CollectivePiece, Piece, VariablePiece
from psvar._data.reduction import Plan
from psvar._data.schedule import Round, Schedule
from psvar._data.store import Store
from psvar._data.tables.server import RowServer
from psvar._data.tasks import Task
from psvar._data.tree_round import TreeRound
from psvar._data.workspace import HEADER_BYTES, Workspace
from psvar._protocol.calls import ArraySpec, Call
from psvar._protocol.chunks import Chunks, Cutter, Extents, OwnedSpan, Span, aligned

_Own = tuple[int, int, slice] | None


class Style(NamedTuple):
    """How this rank takes part."""

    is_vote: bool
    streams: bool
    in_full: bool = False  # the reduction is no step, and sends what compression has held back
    by_workers: bool = False  # they all wait in a step, and sum beside their dedicated server
    on_device: int = 0  # if its worker's arrays are, the bytes that it may use of the rings
    sums_on_device: bool = False  # whether its group's workers do, before the host has a part


class _Chunk(NamedTuple):
    spans: list[tuple[int, Span]]  # each with its push set
    is_compressed: bool = False


class _Work(NamedTuple):
    on_tree: list[tuple[int, Span]]
    by_owner: dict[int, list[_Chunk]]
    tables: Sequence[int] = ()  # for each push set, as a mask
    can_swap: bool = True  # whether any group could work out the tree's result for itself


class _Subject(abc.ABC):
    """The arrays that a plan moves."""

    arrays: Sequence[ArraySpec] = ()  # of a collective call
    roots: Sequence[int | None] = ()  # for each of its segments: the only rank that contributes

    @abc.abstractmethod
    def dtype(self, segment: int) -> DType: ...

    @abc.abstractmethod
    def extents(self, segment: int) -> Extents: ...

    @abc.abstractmethod
    def result(self, span: Span, in_ring: Array) -> Array: ...

    @abc.abstractmethod
    def piece(
        self, push_set: int, span: Span, slots: dict[int, Array], own: _Own, result: Array
    ) -> Piece: ...


class _Variables(_Subject):
    def __init__(self, store: Store) -> None:
        self._store = store

    def dtype(self, segment: int) -> DType:
        return self._store.buffers[segment].dtype

    def extents(self, segment: int) -> Extents:
        return self._store.directory.segments[segment].extents

    def result(self, span: Span, in_ring: Array) -> Array:
        return self._store.buffers[span[0]].values[span[1] : span[2]]

    def piece(
        self, push_set: int, span: Span, slots: dict[int, Array], own: _Own, result: Array
    ) -> Piece:
        return VariablePiece(self._store, span, push_set, slots, own)


class _CollectiveArrays(_Subject):
    """The arrays of each dtype and giver, end to end, make a segment."""

    def __init__(self, store: Store, call: Call, arrays: Sequence[ArraySpec]) -> None:
        self._op = call.op or "copy"
        self.arrays, by_kind = arrays, buckets.end_to_end(arrays)
        self.roots = [None if n is None else store.membership.workers[n] for _, n in by_kind]
        self._dtypes = [dtype_named(dtype) for dtype, _ in by_kind]
        self._extents = list(by_kind.values())

    def wholes(self) -> list[tuple[int, Span]]:
        """Each segment that is not empty, with its itemsize."""
        ends = [extents.stops[-1] for extents in self._extents]
        return [(self._dtypes[n].itemsize, (n, 0, end)) for n, end in enumerate(ends) if end]

    def dtype(self, segment: int) -> DType:
        return self._dtypes[segment]

    def extents(self, segment: int) -> Extents:
        return self._extents[segment]

    def result(self, span: Span, in_ring: Array) -> Array:
        return in_ring

    def piece(
        self, push_set: int, span: Span, slots: dict[int, Array], own: _Own, result: Array
    ) -> Piece:
        return CollectivePiece(self._op, slots, own, result, self.roots[span[0]])


class Planner:
    def __init__(
        self,
        store: Store,
        workspace: Workspace,
        barrier: Barrier,
        rows: RowServer,
        tree: TreeRound | None,
        network: Any,
    ) -> None:
        self._store = store
        self._membership = store.membership
        self._rank = store.rank
        self._workspace = workspace
        self._barrier = barrier
        self._rows = rows
        self._tree = tree
        self._network = network
        self._has_peers = len(store.membership.group_workers(store.rank)) > 1
        self._route = functools.cache(
            functools.partial(routes.to_owner, store.membership, store.rank)
        )

    def step(self, masks: tuple[int, ...], style: Style) -> Plan:
        plans, key = self._store.plans, (masks, style)
        if not (plan := plans.get(key)):
            plan = self._plan_step(masks, style)
            plans.keep(key, plan, len(plan.tasks) + sum(mask.bit_count() for mask in masks))
        return plan

    def collective(self, call: Call, arrays: tuple[ArraySpec, ...], style: Style) -> Plan:
        """Calls that move the same arrays in the same way share their tasks."""
        plans, key = self._store.plans, (call, arrays, style)
        plan: Plan | None = plans.get(key)
        if plan:
            return plan
        if not (plan := plans.get(work := (call.op, arrays, style))):
            plan = self._plan_collective(call, arrays, style)
            plans.keep(work, plan, len(plan.tasks) + len(arrays))
        signed = plan._replace(signature=_signature(tuple(call), arrays))
        return plans.keep(key, signed, len(arrays) // 2)  # the key has a record of each leaf

    def _plan_step(self, masks: tuple[int, ...], style: Style) -> Plan:
        """`masks` are those of the step's push sets."""
        directory = self._store.directory
        on_tree: list[tuple[int, Span]] = []
        by_owner: dict[int, list[_Chunk]] = {}
        for push_set, mask in enumerate(masks):
            for chunks in directory.chunks(mask & directory.tree_mask).values():
                on_tree += [(push_set, span) for chunk in chunks for span in chunk]
            rest, compressed = mask & ~directory.tree_mask, mask & directory.compressed_mask
            _extend(by_owner, directory.chunks(rest & ~compressed), push_set, False)
            _extend(by_owner, directory.chunks(compressed), push_set, True)
        tables = [mask & directory.table_mask for mask in masks]
        buffers = self._store.buffers
        if style.by_workers:
            self._deal_to_workers(by_owner)
        can_swap = all(buffers[span[0]].is_plain for _, span in on_tree)
        work = _Work(on_tree, by_owner, tables if any(tables) else [], can_swap)
        signature = _signature(*map(hex, masks), style.by_workers)
        return self._plan(_Variables(self._store), work, style)._replace(signature=signature)

    def _deal_to_workers(self, by_owner: dict[int, list[_Chunk]]) -> None:
        """In the place of a dedicated server, which would sum alone, and from their rings."""
        buffers, workers = self._store.buffers, itertools.cycle(self._membership.workers)
        for owner, chunks in list(by_owner.items()):
            del by_owner[owner]
            for chunk in chunks:
                stays = len(chunks) == 1 or any(buffers[s[0]].has_optimizer for _, s in chunk.spans)
                by_owner.setdefault(owner if stays else next(workers), []).append(chunk)

    def _plan_collective(self, call: Call, arrays: tuple[ArraySpec, ...], style: Style) -> Plan:
        cutter, servers = self._store.directory.cutter, self._membership.servers
        if self._membership.min_workers:  # only those have the deposits
            servers = [rank for rank in servers if rank == self._membership.group_of[rank][0]]
        if style.sums_on_device and self._membership.is_one_group:
            own = arrays if style.on_device else ()
            tasks = device_tasks.in_one_group(own, style.on_device, self._has_peers)
            return Plan(tasks or [Task()], 0, None)
        subject = _CollectiveArrays(self._store, call, arrays)
        wholes = subject.wholes()
        nbytes = sum(aligned(itemsize * span[2]) for itemsize, span in wholes)
        if nbytes <= cutter.sizes.tree and not self._membership.is_one_group:
            return self._plan(subject, _Work([(0, span) for _, span in wholes], {}), style)
        runs: dict[int | None, list[OwnedSpan]] = {}  # by root, as a chunk has one route
        for itemsize, span in wholes:
            root, size = subject.roots[span[0]], itemsize * span[2]
            owners = servers[: max(size // cutter.least_shard, 1)]
            if root in servers and size * len(self._membership.worker_groups) <= 2 * nbytes:
                owners = [root]  # which saves a copy, but with a larger share would make it a hub
            shards = cutter.shards(span, itemsize, owners)
            runs.setdefault(root, []).extend((owner, itemsize, part) for owner, part in shards)
        by_owner: dict[int, list[_Chunk]] = {}
        # Between hosts 256 KiB are five messages and 252 KiB four. Their number bounds a copy.
        shorter = cutter.sizes._replace(chunk=cutter.sizes.chunk * 63 // 64)
        of_copies = Cutter(self._membership, shorter)
        for root, each in runs.items():
            _extend(by_owner, (cutter if root is None else of_copies).pack(each), 0, False)
        return self._plan(subject, _Work([], by_owner), style)

    def _plan(self, subject: _Subject, work: _Work, style: Style) -> Plan:
        membership, group, barrier = self._membership, self._store.group, self._barrier
        first = 0 if membership.is_one_group else 1
        count = max([1 - first, bool(work.tables), *map(len, work.by_owner.values())])
        rounds, reducers = [Round() for _ in range(first + count)], set()
        on_tree: list[Task] = []
        if first and membership.has_workers(group[0]):
            reducers.add(group[0])
            pieces = self._bind(rounds[0], 0, subject, _Chunk(work.on_tree), None, group[0])
            if self._tree:
                on_tree = [*self._tree.tasks(pieces, style.is_vote and work.can_swap)]
        # Each group starts with another server, so that they do not all crowd the same link.
        for owner in sorted(
            work.by_owner, key=lambda owner: (owner - self._rank) % membership.size
        ):
            if owner not in group and group not in membership.worker_groups:
                continue
            reducers.add(reducer := membership.reducer(group, owner))
            for number, chunk in enumerate(work.by_owner[owner], first):
                pieces = self._bind(rounds[number], number, subject, chunk, owner, reducer)
                if self._rank == reducer:
                    chunk_sum = self._chunk_sum(
                        subject, pieces, owner, number, chunk.is_compressed, style
                    )
                    rounds[number].chunk_sums.append(chunk_sum)
        if work.tables:
            reducers.update(rank for rank in group if rank in membership.server_id)
            if self._rank in membership.server_id:
                rounds[first].chunk_sums.append(TableUpdate(self._rows, work.tables))

        if has_server := style.is_vote and group[0] in membership.dedicated:
            reducers.add(group[0])

        schedule = Schedule(
            rounds,
            self._workspace.pipeline,
            style.is_vote,
            is_worker=self._rank in membership.worker_id,
            streams=style.streams,
            reducers=barrier.reduced_cells(sorted(reducers)),
            is_reducer=self._rank in reducers,
            leader=barrier.reduced_cells(group[:1]) if first else None,
            links=self._tree.links if self._tree else None,
            on_tree=on_tree,
            server=barrier.reduced_cells(group[:1]) if has_server else None,
            uses_tree=bool(work.on_tree),
        )
        tasks, core, program = list(schedule.tasks()), self._store.core, None
        if style.on_device:
            slot_bytes = self._store.options.sizes.device
            has_peers = style.sums_on_device and self._has_peers
            tasks = [
                *device_tasks.through_host(tasks, rounds, subject.arrays, slot_bytes, has_peers)
            ]
        if core:
            program = Program(core, self._store, barrier, self._network, tasks)
        return Plan(tasks, 0, program)

    def _bind(
        self,
        round_: Round,
        number: int,
        subject: _Subject,
        chunk: _Chunk,
        owner: int | None,
        reducer: int,
    ) -> list[Piece]:
        """Adds the copies of a chunk of `owner`, or of the tree. Returns a reducer's pieces."""
        rank, is_reducer = self._rank, self._rank == reducer
        sizes = [(stop - start, subject.dtype(s)) for _, (s, start, stop) in chunk.spans]
        rings, results = self._workspace.slots(owner, number)
        slots = {r: carve(ring, sizes)[0] for r, ring in rings.items() if is_reducer or r == rank}
        pieces = []
        for place, in_ring in enumerate(carve(results, sizes)[0]):
            push_set, span = chunk.spans[place]
            result, own = subject.result(span, in_ring), None
            parts = list(subject.extents(span[0]).within(*span[1:])) if rank in rings else []
            if is_reducer and len(parts) == 1:  # summed straight from the caller's array
                own = rank, *parts[0][:2]
            for array, in_array, in_span in parts:
                if not own:
                    round_.to_ring.append((slots[rank][place][in_span], array, in_array))
                round_.from_results.append((result[in_span], array, in_array))
            if is_reducer and self._membership.min_workers and subject.arrays:
                round_.deposits += [
                    (worker, (views[place][in_span], array, in_array))
                    for array, in_array, in_span in subject.extents(span[0]).within(*span[1:])
                    for worker, views in slots.items()
                ]
            if is_reducer:
                of_piece = {worker: views[place] for worker, views in slots.items()}
                pieces.append(subject.piece(push_set, span, of_piece, own, result))
        return pieces

    def _chunk_sum(
        self,
        subject: _Subject,
        pieces: list[Piece],
        owner: int,
        number: int,
        is_compressed: bool,
        style: Style,
    ) -> ChunkSum:
        route = self._route(owner, pieces[0].root)
        rooms = {rank: self._room(rank, owner, number) for rank in (OWN_GROUP, *route.children)}
        result = self._room("result", owner, number)
        if is_compressed:
            variables = [piece for piece in pieces if isinstance(piece, VariablePiece)]
            return CompressedChunkSum(route, variables, rooms, result, style.in_full)
        chunk_sum = ChunkSum(route, pieces, rooms, None if len(pieces) == 1 else result)
        chunk_sum.spare = self._room("spare", owner, number)
        chunk_sum.patch_room = self._room("patch", owner, number)
        return chunk_sum

    def _room(self, purpose: object, owner: int | None, number: int) -> Array:
        return self._workspace.room(purpose, owner, number)[HEADER_BYTES:]


def _extend(
    by_owner: dict[int, list[_Chunk]], chunks: Chunks, push_set: int, is_compressed: bool
) -> None:
    for owner, its in chunks.items():
        made = (_Chunk([(push_set, span) for span in chunk], is_compressed) for chunk in its)
        by_owner.setdefault(owner, []).extend(made)


def _signature(*call: object) -> int:
    """62 bits, so that it fits a cell of the barrier beside a flag."""
    digest = hashlib.blake2b(ascii(call).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2
