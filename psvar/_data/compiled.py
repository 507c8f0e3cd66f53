"""Writes plans as the words that the compiled core reads.

It takes sums, means of floats, minima, maxima, and bytes that are copied or joined. Other tasks
stay with numpy. The words hold addresses, so a program keeps its plan's tasks alive.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psvar import _native
from psvar._data import tasks, tree_tasks
from psvar._data.arithmetic import EXTREMES
from psvar._data.barrier import Barrier
from psvar._data.chunk_sums import OWN_GROUP, ChunkSum, Order
from psvar._data.dtypes import Array, DType
from psvar._data.errors import DataError
from psvar._data.pieces import Piece, VariablePiece
from psvar._data.store import Store
from psvar._data.tasks import Copy, Operands, Run, Task

# How a run of compiled work has ended.
AT_END, BLOCKED, LOST, UNDEFINED = range(4)

_IN_PYTHON, _STAGE, _COUNT_VOTES, _AWAIT_VERDICT, _SUM, _UNPACK, _POST_REDUCED, _COPY_OUT = range(8)
_SEND, _RECEIVE, _AWAIT_RECEIVES, _AWAIT_SENDS = range(8, 12)
_LISTEN, _AWAIT_ROOM, _RECEIVE_FROM_TREE, _SEND_ON_TREE = range(12, 16)
_BYTES, _FLOAT32, _FLOAT64, _FLOAT16, _BFLOAT16, _INT32, _INT64 = range(7)
_KINDS = {
    "float32": _FLOAT32, "complex64": _FLOAT32, "float64": _FLOAT64, "complex128": _FLOAT64,
    "float16": _FLOAT16, "bfloat16": _BFLOAT16,
}  # fmt: skip
_FOLDED_KINDS = {"float32": _FLOAT32, "float64": _FLOAT64, "int32": _INT32, "int64": _INT64}
_IS_VARIABLE = 1
OPS = {"sum": 0, "mean": 2, "min": 4, "max": 8, "or": 16, "copy": 16}
_OWN_GROUP, _ADD_TOP_TWO = 0, -1
_ABSENT, _STREAMS, _IS_BUFFERED = range(3)


def kind_of(dtype: DType, op: str, is_variable: bool) -> int | None:
    """None if the compiled core cannot reduce such arrays."""
    if op in ("copy", "or"):
        return _BYTES if dtype == np.uint8 else None
    if op in EXTREMES or (dtype.kind == "i" and (is_variable or (op == "sum" and dtype == "i8"))):
        return _FOLDED_KINDS.get(dtype.name)
    # numpy divides a complex number in another way than its parts.
    is_plain = op == "sum" or (op == "mean" and (is_variable or dtype.kind != "c"))
    kind = _KINDS.get(dtype.name) if is_plain else None
    return None if kind == _FLOAT16 and not _native.load().CONVERTS_FLOAT16 else kind


def real_size(array: Array) -> int:
    return array.size * (2 if array.dtype.kind == "c" else 1)


class ArrayTable:
    """Numbers the caller's arrays that a program names, and notes how long each must be."""

    def __init__(self) -> None:
        self.least_bytes: dict[int, int] = {}
        self._places: dict[int, int] = {}

    def locate(self, number: int, part: slice, itemsize: int) -> tuple[int, int]:
        """The array's place in the table, and the part's offset in bytes."""
        self.least_bytes[number] = max(self.least_bytes.get(number, 0), part.stop * itemsize)
        return self._places.setdefault(number, len(self._places)), part.start * itemsize


class Program:
    """The tasks of one plan that C can run."""

    def __init__(
        self, core: Any, store: Store, barrier: Barrier, network: Any, plan: Sequence[Task]
    ) -> None:
        self._address = core.address
        self._store = store
        self._tasks = plan
        self._workers = store.membership.group_workers(store.rank)
        self.bound: Operands | None = None  # if they are lasting
        self._table = ArrayTable()
        self._written_back: set[tuple[int, int]] = set()  # by a sum, in the same pass
        self._chunks: dict[ChunkSum, Array] = {}  # the words that C keeps each one's state in
        words: list[int] = []
        starts = []
        for task in plan:
            starts.append(len(words))
            words += self._words(task) or (network and self._network_words(task)) or [_IN_PYTHON]
        self.has_task = [words[start] != _IN_PYTHON for start in starts]
        arrays = list(self._table.least_bytes), list(self._table.least_bytes.values())
        self._core = core.Reduction(
            words, starts, *arrays, *barrier.describe(core.address), network
        )
        self.run = self._core.run

    def bind(self, operands: Operands) -> None:
        self._core.bind(operands.sources, operands.destinations)
        self.bound = operands if operands.are_lasting else None

    def begin(self, run: Run) -> None:
        if run.operands is not self.bound:
            self.bind(run.operands)
        if run.contributions and run.weights:
            parts = {r: (_STREAMS if s else _IS_BUFFERED, w) for r, w, s in run.contributions[0]}
            self._core.decide([parts.get(r, (_ABSENT, 0)) for r in self._workers], run.weights[0])

    def undefined_sum(self, run: Run) -> DataError:
        task = self._tasks[run.position]
        assert isinstance(task, tasks.Sum)
        spans = [piece.span for piece in task.chunk_sum.pieces if isinstance(piece, VariablePiece)]
        return self._store.undefined_sum_in(spans)

    def _words(self, task: Task) -> list[int] | None:
        match task:
            case tasks.Stage():
                return [
                    _STAGE,
                    task.rounds,
                    task.proposes,
                    task.streams,
                    *self._copies(task.copies),
                ]
            case tasks.CountVotes():
                return [_COUNT_VOTES]
            case tasks.AwaitVerdict():
                return [_AWAIT_VERDICT, *task.leader]
            case tasks.Sum() if type(task.chunk_sum) is ChunkSum and None not in map(
                _kind, task.chunk_sum.pieces
            ):
                pieces = (
                    range(len(task.chunk_sum.pieces))
                    if task.chunk_sum.route.order is not None
                    else ()
                )
                words = (word for place in pieces for word in self._piece(task, place))
                return [_SUM, task.round, task.is_final, len(pieces), *words]
            case tasks.Unpack() if type(task.chunk_sum) is ChunkSum:
                return [_UNPACK, *self._packed(task.chunk_sum)]
            case tasks.PostReduced():
                return [_POST_REDUCED, task.rounds]
            case tasks.CopyOut():
                due = [c for c in task.copies if (c[1], c[2].start) not in self._written_back]
                return [
                    _COPY_OUT,
                    task.rounds,
                    len(task.reducers),
                    *task.reducers,
                    *self._copies(due),
                ]
        return None

    def _network_words(self, task: Task) -> list[int] | None:
        match task:
            case tasks.OnNetwork() if task.chunk_sum.fills:
                chunk = self._chunk(task.chunk_sum)
                if isinstance(task, tasks.AwaitReceives):
                    return [_AWAIT_RECEIVES, chunk, task.round, *self._packed(task.chunk_sum)]
                return [_SEND if isinstance(task, tasks.Send) else _RECEIVE, chunk, task.chunk_tag]
            case tasks.AwaitSends(compressed=False):
                return [_AWAIT_SENDS]
            case tree_tasks.ReceiveFromTree():
                links = self._links(task.links, task.senders)
                return [_RECEIVE_FROM_TREE, task.own_place, len(task.senders), *links]
            case tree_tasks.Listen() | tree_tasks.AwaitRoom():
                kind = _LISTEN if isinstance(task, tree_tasks.Listen) else _AWAIT_ROOM
                return [kind, *self._links(task.links, ())]
            case tree_tasks.SendOnTree():
                rooms = self._address(task.room), task.size, self._address(task.patch_room)
                return [
                    _SEND_ON_TREE,
                    task.is_partial,
                    *rooms,
                    len(task.receivers),
                    *task.receivers,
                ]
        return None

    def _links(self, links: tree_tasks.TreeLinks, first: Sequence[int]) -> Iterator[int]:
        yield len(links.rooms)
        for rank in dict.fromkeys([*first, *links.rooms]):
            yield from (rank, self._address(links.rooms[rank]), len(links.rooms[rank]))

    def _chunk(self, chunk_sum: ChunkSum) -> int:
        """The address of a `Chunk`."""
        address, result, partial = self._address, chunk_sum.result, chunk_sum.partials[OWN_GROUP]
        words = [
            chunk_sum.route.parent is None, chunk_sum.has_base,
            address(result), len(result), address(partial), len(partial),
            address(chunk_sum.spare), address(chunk_sum.patch_room),
            0 if chunk_sum.half is None else _KINDS[chunk_sum.half.name], 0, len(chunk_sum.peers),
            *(word for r, room in chunk_sum.rooms() for word in (r, address(room), len(room), 0)),
        ]  # fmt: skip
        return int(address(self._chunks.setdefault(chunk_sum, np.array(words, np.int64))))

    def _packed(self, chunk_sum: ChunkSum) -> Iterator[int]:
        yield len(chunk_sum.packed)
        for packed, result in chunk_sum.packed:
            yield from (self._address(result), self._address(packed), packed.nbytes)

    def _copies(self, copies: Sequence[Copy]) -> Iterator[int]:
        yield len(copies)
        for shared, number, part in copies:
            yield self._address(shared)
            yield from self._table.locate(number, part, shared.itemsize)
            yield shared.nbytes

    def _piece(self, task: tasks.Sum, place: int) -> Iterable[int]:
        chunk_sum, address = task.chunk_sum, self._address
        piece, out, own = chunk_sum.pieces[place], 0, (-1, 0, 0)
        if not task.is_final:
            out = address(chunk_sum.sums[OWN_GROUP][place])
        elif chunk_sum.packed and chunk_sum.route.children:
            out = address(chunk_sum.packed[place][0])
        if piece.own:
            rank, number, part = piece.own
            own = (
                self._workers.index(rank),
                *self._table.locate(number, part, piece.result.itemsize),
            )
            self._written_back.update([(number, part.start)] if task.is_final else [])
        flags, buffered, carry = OPS[piece.op], piece.slots, 0
        if isinstance(piece, VariablePiece):
            flags, buffered = flags | _IS_VARIABLE, piece.buffered
            carry = sum(address(each[piece.start :]) for each in piece.buffer.state)
        order = list(self._postfix(chunk_sum, chunk_sum.route.order, place))
        return [
            _kind(piece) or _BYTES, real_size(piece.result), flags,
            address(piece.result), out, *own, carry,
            *(address(piece.slots[rank]) * (piece.root in (None, rank)) for rank in self._workers),
            *(address(buffered[rank]) for rank in self._workers),
            len(order), *order,
        ]  # fmt: skip

    def _postfix(self, chunk_sum: ChunkSum, order: Order | None, place: int) -> Iterator[int]:
        if isinstance(order, tuple):
            for number, each in enumerate(order):
                yield from self._postfix(chunk_sum, each, place)
                yield from [_ADD_TOP_TWO] if number else []
        elif order is not None:
            yield _OWN_GROUP if order == OWN_GROUP else self._address(chunk_sum.sums[order][place])


def _kind(piece: Piece) -> int | None:
    if piece.push_set or (isinstance(piece, VariablePiece) and piece.buffer.has_optimizer):
        return None  # the compiled core knows one set of contributions
    return kind_of(piece.result.dtype, piece.op, isinstance(piece, VariablePiece))
