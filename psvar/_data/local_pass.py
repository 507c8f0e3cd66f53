"""One worker's pass over the shards of its own group, outside any reduction."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from psvar._data.buffers import FlatBuffer
from psvar._data.compiled import AT_END, BLOCKED, OPS, ArrayTable, kind_of, real_size
from psvar._data.dtypes import Array
from psvar._data.memory import Lock
from psvar._data.messages import ADD, GET, IN_FULL, SET
from psvar._data.pieces import Arrays
from psvar._data.store import Store
from psvar._protocol.chunks import Span


class Part(NamedTuple):
    """The share of one variable in a span."""

    number: int
    in_array: slice
    change: Array
    pulled: Array
    shard: Array


class TransferPiece(NamedTuple):
    span: Span
    buffer: FlatBuffer
    shard: Array
    change: Array  # where what is written is put together: a send buffer, or scratch in the cache
    pulled: Array
    parts: list[Part]

    def put_together(self, store: Store, sources: Arrays, are_values: bool) -> Array:
        """With `are_values`, of each source's change since its last pull."""
        for number, in_array, change, pulled, _ in self.parts:
            try:
                if are_values:
                    self.buffer.write_change(change, sources[number][in_array], pulled)
                else:
                    change[...] = sources[number][in_array]
            except FloatingPointError:
                raise store.undefined_sum_in([self.span]) from None
        return self.change

    def hand_over(self, destinations: Arrays) -> None:
        for number, in_array, _, pulled, _ in self.parts if destinations else ():
            destinations[number][in_array] = pulled


LocalChunk = tuple[Lock, list[TransferPiece]]


class LocalPass:
    def __init__(self, store: Store, chunks: list[LocalChunk]) -> None:
        self.chunks = chunks
        self.program: Any = None
        self._store = store
        self._left: list[LocalChunk] = []  # of a sync that is under way
        self._bound: Arrays | None = None
        self._chunk_at: dict[int, LocalChunk] = {}  # by its first word in the program
        buffers = [piece.buffer for _, pieces in chunks for piece in pieces]
        if store.core and all(map(_kind, buffers)):
            self.program = self._compile()

    def work(
        self,
        pieces: Sequence[TransferPiece],
        action: int,
        sources: Arrays,
        destinations: Arrays,
        are_values: bool,
    ) -> None:
        """On one chunk, whose lock the caller holds."""
        for piece in pieces:
            if action != GET:
                if are_values or len(piece.parts) > 1:
                    change = piece.put_together(self._store, sources, are_values)
                else:
                    change = sources[piece.parts[0].number][piece.parts[0].in_array]
                write(self._store, action, piece.span, change, piece.pulled)
            if action & GET:
                piece.pulled[...] = piece.shard
                piece.hand_over(destinations)

    def try_sync(self, arrays: Arrays, spin_seconds: float, most_chunks: int) -> Lock | None:
        """Adds the arrays' changes, and reads the results into them.

        Returns None once all is done. Otherwise it returns the lock of a chunk that is left, and
        the next call goes on from there.
        """
        if self.program is None:
            return self._try_with_numpy(arrays, most_chunks)
        if arrays is not self._bound:
            self.program.bind(arrays)
            self._bound = arrays
        if (ending := self.program.run(spin_seconds)) == AT_END:
            return None
        lock, pieces = self._chunk_at[ending >> 2]
        if ending & 3 == BLOCKED:
            return lock
        raise self._store.undefined_sum_in(piece.span for piece in pieces)

    def _try_with_numpy(self, arrays: Arrays, most_chunks: int) -> Lock | None:
        todo, self._left = self._left or self.chunks, []
        for place, chunk in enumerate(todo):
            if place == most_chunks:
                self._left += todo[place:]
                break
            if not chunk[0].try_take():
                self._left.append(chunk)
                continue
            try:
                self.work(chunk[1], ADD | GET, arrays, arrays, True)
            finally:
                chunk[0].release()
        return self._left[0][0] if self._left else None

    def _compile(self) -> Any:
        table, words = ArrayTable(), list[int]()
        for chunk in self.chunks:
            self._chunk_at[len(words)] = lock, pieces = chunk
            words += [len(lock.addresses), *lock.addresses, sum(len(each.parts) for each in pieces)]
            words += (word for piece in pieces for word in self._words(piece, table))
        arrays = list(table.least_bytes), list(table.least_bytes.values())
        return self._store.core.Transfer(words, list(self._chunk_at), *arrays)

    def _words(self, piece: TransferPiece, table: ArrayTable) -> Iterator[int]:
        address, buffer = self._store.core.address, piece.buffer
        for number, in_array, _, pulled, shard in piece.parts:
            yield from (_kind(buffer), real_size(shard))
            yield from table.locate(number, in_array, shard.itemsize)
            yield from (address(pulled), address(shard))
            yield len(self._store.membership.workers) if buffer.mean else 1
            yield OPS[buffer.segment.reduce] if buffer.extreme else 0


def _kind(buffer: FlatBuffer) -> int:
    """Or 0, if only numpy can sync it."""
    is_stateless = buffer.is_plain or buffer.extreme
    return (is_stateless and kind_of(buffer.dtype, buffer.segment.reduce, True)) or 0


def needs_last_pull(store: Store, action: int, span: Span) -> bool:
    """Whether the change comes with the values that it was computed from."""
    buffer = store.buffers[span[0]]
    return bool(buffer.has_optimizer and action & ADD and buffer.update_at(span[1]).compensation)


def write(store: Store, action: int, span: Span, array: Array, last_pull: Array | None) -> None:
    """Sets or adds to a shard of this group, whose lock the caller holds."""
    segment, start, stop = span
    buffer = store.buffers[segment]
    if action & SET:
        buffer.overwrite(start, array)
        return
    if last_pull is not None and needs_last_pull(store, action, span):
        array = buffer.update_at(start).compensated(array, buffer.values[start:stop], last_pull)
    try:
        buffer.apply(start, array, len(store.view.workers), not action & IN_FULL)
    except FloatingPointError:
        raise store.undefined_sum_in([span]) from None
