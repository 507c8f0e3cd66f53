"""Plans a sync outside sync mode, of variables whose shards all lie in this worker's island.

Each chunk is subtracted, added and read back while it is in the cache. Meanwhile the record of
its last pull holds its change.
"""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from psvar._node.context import Block, Context, Operation
from psvar._store.dtypes import Array
from psvar._store.region import Lock
from psvar._worker.replica import Replica

_CHUNKS_BETWEEN_POLLS = 8
_TRIES_BEFORE_WAIT = 8


class Chunk(NamedTuple):
    value: Array
    pulled: Array
    shard: Array
    lock: Lock
    apply: Callable[[], None] | None  # adds `pulled` to the shard, where that is no plain sum
    then_poll: bool = False


def plan(context: Context, replicas: Iterable[Replica], mask: int) -> list[Chunk]:
    """Empty where these variables need messages, or are better locked many at a time."""
    directory, chunks = context.directory, []
    together = directory.parcels(mask)
    if not together.keys() <= set(context.island) or mask & directory.compressed_mask:
        return []
    if mask.bit_count() > 4 + 2 * sum(map(len, together.values())):
        return []
    for replica in replicas:
        segment, origin, _ = directory.variables[replica.number].span
        update = context.store.banks[segment].update_at(origin)
        if not replica.value.flags.c_contiguous or update.compensation:
            return []
        value = replica.value.reshape(-1)
        for parcels in directory.parcels(1 << replica.number).values():
            for _, start, stop in (span for parcel in parcels for span in parcel.spans):
                chunks.append(
                    _chunk(context, segment, start, value[start - origin : stop - origin])
                )
    for place in range(_CHUNKS_BETWEEN_POLLS, len(chunks), _CHUNKS_BETWEEN_POLLS):
        chunks[place] = chunks[place]._replace(then_poll=True)
    # Each worker starts elsewhere, so that they seldom meet at a lock.
    turn = len(chunks) * context.island.index(context.rank) // len(context.island)
    return chunks[turn:] + chunks[:turn]


def take(lock: Lock) -> Operation[None]:
    # A small chunk is free again sooner than a wait begins.
    while not any(lock.try_take() for _ in range(_TRIES_BEFORE_WAIT)):
        yield Block(lock.is_free, in_memory=True)


def _chunk(context: Context, segment: int, start: int, value: Array) -> Chunk:
    bank, stop, workers = context.store.banks[segment], start + len(value), context.layout.workers
    pulled = bank.pulled[start:stop]
    apply = functools.partial(bank.apply, start, stop, pulled, len(workers))
    lock = context.store.lock_for(((segment, start, stop),))
    return Chunk(value, pulled, bank.values[start:stop], lock, None if bank.adds else apply)
