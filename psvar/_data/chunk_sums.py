"""One rank's work on one chunk of a reduction: what it sums, and what it sends and takes in."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._data import patches
from psvar._data.barrier import Contribution
from psvar._data.dtypes import Array, DType
from psvar._data.network import Arriving
from psvar._data.pieces import Arrays, Piece, VariablePiece
from psvar._data.tables.server import RowServer
from psvar._protocol.chunks import aligned

OWN_GROUP = -1
OWN_PARTIAL = -2  # the partial sum that this rank has made, and is sending
# The order of a sum: one of those, the rank that sends a partial sum, or a tuple of orders.
Order = int | tuple[Any, ...]


class Route(NamedTuple):
    """Partial sums come from `children` and go to `parent`, and the result goes the other way.

    A child that is not in `order` has nothing to add, and sends no bytes. Its message still says
    that it is ready for the result.
    """

    parent: int | None  # None on the chunk's owner
    children: tuple[int, ...]
    order: Order | None  # None if there is nothing to add


class Inputs(NamedTuple):
    """What changes from one run of a plan to the next. The lists have an item for each push set."""

    contributions: Sequence[Sequence[Contribution]]  # of this group
    weights: Sequence[float]  # of the job
    sources: Arrays


def carve(raw: Array, sizes: Iterable[tuple[int, DType]]) -> tuple[list[Array], int]:
    """Lays arrays end to end in these bytes. Returns them, and where the last one ends."""
    arrays, start, end = [], 0, 0
    for size, dtype in sizes:
        end = start + size * dtype.itemsize
        arrays.append(raw[start:end].view(dtype))
        start = aligned(end)
    return arrays, end


def _ranks_in(order: Order | None) -> Iterable[int]:
    if isinstance(order, tuple):
        return itertools.chain.from_iterable(map(_ranks_in, order))
    return () if order is None else (order,)


class ChunkSum:
    """`rooms` are the bytes for the partial sum from each child, and for this rank's own.

    A partial sum travels as a patch where it can, and only then may its result be one too. So
    dense data is never compared with a base, and lands in its final place.
    """

    fills = True  # whether each message is as long as the room for it, unless it is a patch
    spare: Array  # for the result's base on the owner, and else for a result that may be a patch
    patch_room: Array

    def __init__(
        self,
        route: Route,
        pieces: Sequence[Piece],
        rooms: dict[int, Array],
        result_room: Array | None,
    ) -> None:
        """Without `result_room`, the result of the one piece travels from and to its own place."""
        self.route = route
        self.pieces = pieces
        sizes = [(len(piece.result), piece.sum_dtype) for piece in pieces]
        adders = set(_ranks_in(route.order))
        self.sums: dict[int, list[Array]] = {}
        self.partials: dict[int, Array] = {}  # as bytes
        for rank, room in rooms.items():
            self.sums[rank], end = carve(room, sizes)
            has_sum = bool(adders) if rank == OWN_GROUP else rank in adders
            self.partials[rank] = room[: end * has_sum]
        self.packed: list[tuple[Array, Array]] = []
        if result_room is None:
            self.result = pieces[0].result.view(np.uint8)
        else:
            places, end = carve(result_room, [(len(p.result), p.result.dtype) for p in pieces])
            self.result = result_room[:end]
            self.packed = [(place, p.result) for place, p in zip(places, pieces, strict=True)]
        self.made = self.result if route.parent is None else self.partials[OWN_GROUP]  # to be sent
        self.peers = route.children if route.parent is None else (route.parent,)
        self.has_base = bool(pieces) and isinstance(pieces[0], VariablePiece)
        # A lone worker's sum of half floats mostly fits that dtype, and then travels in it.
        kinds = {(piece.result.itemsize, piece.sum_dtype.name) for piece in pieces}
        self.half = pieces[0].result.dtype if kinds == {(2, "float32")} else None
        self.awaited: Sequence[Arriving] = ()
        self._patched: list[int] = []  # the peers to or from which a partial sum was

    def make_partial(self, inputs: Inputs) -> None:
        for place, own in enumerate(self.sums[OWN_GROUP]) if self.route.order is not None else ():
            if (total := self._total(self.route.order, place, inputs)) is not own:
                own[...] = total

    def make_result(self, inputs: Inputs) -> None:
        for place, piece in enumerate(self.pieces):
            piece.apply(
                self._total(self.route.order, place, inputs), inputs.weights[piece.push_set]
            )
        for packed, result in self.packed if self.route.children else ():
            packed[...] = result

    def messages(self) -> list[tuple[int, Array]]:
        """What to send to each peer.

        A group has the base once any of its workers has declared the variable, which fetches it.
        """
        made = self.made
        if self.route.parent is None:
            base = self.spare[: len(made)] if self._patched and self.has_base else None
            patch = self._patch(base) if self._patched else made
            return [(peer, patch if peer in self._patched else made) for peer in self.peers]
        sent = self._patch(None) if self.fills else made
        self._patched = [] if sent is made else [self.route.parent]
        if sent is made and self.fills and self.half is not None and len(made):
            halves = self.patch_room[: len(made) // 2].view(self.half)
            halves[...] = made.view(np.float32)
            if halves.astype(np.float32).tobytes() == made.tobytes():
                sent = self.patch_room[: halves.nbytes + 1]  # longer than any patch
        return [(self.route.parent, sent)]

    def _patch(self, base: Array | None) -> Array:
        room = self.patch_room[: patches.LONGEST_IN_A_REDUCTION]
        return (
            room[:length] if (length := patches.write(room, self.made, base, None)) else self.made
        )

    def rooms(self) -> list[tuple[int, Array]]:
        """For each peer's data. Of a result, once the partial sum has been sent."""
        if self.route.parent is None:
            return [(child, self.partials[child]) for child in self.peers]
        return [(self.peers[0], self.spare[: len(self.result)] if self._patched else self.result)]

    def take_patches(self) -> None:
        """Once all that has come, and the group's workers have staged this round."""
        rooms, is_owner = self.rooms(), self.route.parent is None
        if is_owner:
            self._patched = []
        for (peer, room), each in zip(rooms, self.awaited, strict=True):
            if is_owner and self.fills and each.length < len(room):
                if self.half is not None and each.length > len(room) // 2:
                    room.view(np.float32)[...] = room[: each.length - 1].view(self.half).copy()
                else:
                    patches.expand(room, each.length)
                    self._patched.append(peer)
        if not self._patched:
            return
        for packed, result in self.packed if self.has_base else ():
            packed[...] = result
        if is_owner:
            self.spare[: len(self.result)] = self.result
        elif (length := self.awaited[0].length) < len(self.result):
            patches.read(self.result, self.spare[:length], self.has_base, None)
        else:
            self.result[...] = self.spare[:length]

    def take_result(self) -> None:
        """Once `result` has been received."""
        for packed, result in self.packed:
            result[...] = packed

    def _total(self, order: Order | None, place: int, inputs: Inputs) -> Array:
        piece = self.pieces[place]
        if order == OWN_GROUP:
            parts = inputs.contributions[piece.push_set]
            return piece.sum_group(self.sums[OWN_GROUP][place], parts, inputs.sources)
        if not isinstance(order, tuple):
            assert order is not None
            return self.sums[order][place]
        total = self._total(order[0], place, inputs)
        own = self.sums[OWN_GROUP][place]
        if order[0] in (OWN_GROUP, OWN_PARTIAL) and total is not own:
            own[...], total = total, own  # which alone may be written to
        for later in order[1:]:
            piece.combine(total, self._total(later, place, inputs))
        return total


class CompressedChunkSum(ChunkSum):
    """Compresses with error feedback, in both directions. It is never on the tree.

    A mean is divided before it travels, as what is held back may join a step with another total
    weight. With `in_full` the reduction is no step, and sends all that has been held back.
    """

    fills = False
    pieces: Sequence[VariablePiece]

    def __init__(
        self,
        route: Route,
        pieces: Sequence[VariablePiece],
        rooms: dict[int, Array],
        result_room: Array,
        in_full: bool,
    ) -> None:
        super().__init__(route, pieces, rooms, result_room)
        self.partials, self.result, self._in_full = rooms, result_room, in_full
        self._received: dict[int, list[Array]] = {}

    def make_partial(self, inputs: Inputs) -> None:
        encoded = []
        for place, piece in enumerate(self.pieces):
            feedback, has_pushed = piece.buffer.feedback, bool(inputs.contributions[piece.push_set])
            assert feedback
            # What is owed to an optimizer with state waits for its next update.
            owes = feedback.unsent(piece.start) is not None and self._may_apply(piece)
            # A group whose workers have stopped pushing sends what it owes in full.
            if has_pushed or owes:
                total = self._own_mean(place, inputs)
                encoded.append(feedback.push(piece.start, total, in_full=not has_pushed))
            else:
                encoded.append(np.empty(0, np.uint8))
        self.made = _pack(encoded, self.partials[OWN_GROUP])

    def make_result(self, inputs: Inputs) -> None:
        count, answers = len(self.pieces), []
        self._received = {rank: _unpack(self.partials[rank], count) for rank in self.route.children}
        for place, piece in enumerate(self.pieces):
            buffer, start, values = piece.buffer, piece.start, piece.result
            assert buffer.feedback
            total = self._total(self.route.order, place, inputs)
            published = buffer.feedback.reveal(start, values)
            if self._may_apply(piece):
                piece.apply(total, 1, counts=not self._in_full)
            may_lag = buffer.is_published[start] and self.route.children and not self._in_full
            buffer.is_published[start] = True
            answers.append(buffer.feedback.publish(start, values, published) if may_lag else values)
        self.made = _pack(answers, self.result)

    def take_result(self) -> None:
        for piece, data in zip(self.pieces, _unpack(self.result, len(self.pieces)), strict=True):
            assert piece.buffer.feedback
            piece.buffer.feedback.follow(piece.result, data)

    def _may_apply(self, piece: VariablePiece) -> bool:
        return not self._in_full or piece.buffer.update_at(piece.start).is_linear

    def _own_mean(self, place: int, inputs: Inputs) -> Array:
        piece = self.pieces[place]
        total = super()._total(OWN_GROUP, place, inputs)
        return total / inputs.weights[piece.push_set] if piece.buffer.mean else total.copy()

    def _total(self, order: Order | None, place: int, inputs: Inputs) -> Array:
        piece, sum_dtype = self.pieces[place], self.pieces[place].buffer.sum_dtype
        if order == OWN_GROUP:
            return self._own_mean(place, inputs)
        if isinstance(order, tuple):
            total = self._total(order[0], place, inputs)
            for later in order[1:]:
                piece.combine(total, self._total(later, place, inputs))
            return total
        assert order is not None
        if not len(data := self._received[order][place]):
            return -np.zeros(len(piece.result), sum_dtype)
        assert piece.buffer.feedback
        return piece.buffer.feedback.codec.decode(data, len(piece.result), sum_dtype)


def _pack(arrays: Sequence[Array], room: Array) -> Array:
    """Their lengths in bytes, and then the bytes of each."""
    raws = [array.view(np.uint8) for array in arrays]
    lengths = np.array([len(raw) for raw in raws], np.int64)
    parts: list[Array] = [lengths, *raws]
    places, end = carve(room, [(len(part), part.dtype) for part in parts])
    for place, array in zip(places, parts, strict=True):
        place[...] = array
    return room[:end]


def _unpack(room: Array, count: int) -> list[Array]:
    lengths = room[: 8 * count].view(np.int64)
    sizes = [(count, lengths.dtype), *((length, room.dtype) for length in lengths.tolist())]
    return carve(room, sizes)[0][1:]


class TableUpdate(ChunkSum):
    """Applies the rows that this server has been sent in the step."""

    def __init__(self, server: RowServer, masks: Sequence[int]) -> None:
        super().__init__(Route(None, (), None), (), {}, np.empty(0, np.uint8))
        self._server = server
        self._masks = masks

    def make_result(self, inputs: Inputs) -> None:
        self._server.apply_step(self._masks, inputs.weights)
