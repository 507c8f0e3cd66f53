"""A sync outside sync mode, of variables whose shards all lie in this worker's island.

Each chunk is subtracted, added and read back while it is in the cache.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from psvar._protocol.placement import Span, numbers_in
from psvar._runtime.context import POLL, Block, Context, Operation
from psvar._runtime.replica import Replica
from psvar._store import kernels
from psvar._store.bank import Bank
from psvar._store.dtypes import Array, DType
from psvar._store.region import private

_CHUNKS_BETWEEN_POLLS = 8


class Chunk(NamedTuple):
    spans: tuple[Span]
    bank: Bank
    change: Array
    value: Array
    pulled: Array
    shard: Array


class InPlace:
    def __init__(self, context: Context, replicas: Mapping[int, Replica]) -> None:
        self.is_running = False
        self.plan = functools.lru_cache(maxsize=64)(self._plan)
        self._context = context
        self._replicas = replicas
        self._scratch: dict[DType, Array] = {}

    def exchange(self, chunks: list[Chunk]) -> Operation[None]:
        store, workers = self._context.store, len(self._context.layout.workers)
        self.is_running = True
        for count, (spans, bank, change, value, pulled, shard) in enumerate(chunks, 1):
            kernels.write_changes(((change, value, pulled),))
            while not store.try_lock(spans):
                yield Block(functools.partial(store.is_free, spans))
            yield None
            bank.apply(spans[0][1], spans[0][2], change, workers)
            pulled[...] = shard
            store.unlock(spans)
            value[...] = pulled
            if not count % _CHUNKS_BETWEEN_POLLS:
                yield POLL
        self.is_running = False

    def _plan(self, mask: int) -> list[Chunk]:
        """Empty where these variables need messages, or are better locked many at a time."""
        context, chunks = self._context, []
        together = context.directory.parcels(mask)
        if not together.keys() <= set(context.island) or mask & context.directory.compressed_mask:
            return []
        if mask.bit_count() > 4 + 2 * sum(map(len, together.values())):
            return []
        for number in numbers_in(mask):
            replica, placed = self._replicas[number], context.directory.variables[number]
            bank, origin = context.store.banks[placed.span[0]], placed.span[1]
            if not replica.value.flags.c_contiguous or bank.update_at(origin).compensation:
                return []
            for parcels in context.directory.parcels(1 << number).values():
                spans = (span for parcel in parcels for span in parcel.spans)
                chunks += [
                    self._chunk(span, bank, replica.value.reshape(-1), origin) for span in spans
                ]
        # Each worker starts elsewhere, so that they seldom meet at a lock.
        turn = len(chunks) * context.island.index(context.rank) // len(context.island)
        return chunks[turn:] + chunks[:turn]

    def _chunk(self, span: Span, bank: Bank, value: Array, origin: int) -> Chunk:
        _, start, stop = span
        if bank.dtype not in self._scratch:
            room = max(self._context.options.sizes.chunk // bank.dtype.itemsize, 1)
            self._scratch[bank.dtype] = private(room, bank.dtype, 2048)
        change, own = (
            self._scratch[bank.dtype][: stop - start],
            value[start - origin : stop - origin],
        )
        return Chunk((span,), bank, change, own, bank.pulled[start:stop], bank.values[start:stop])
