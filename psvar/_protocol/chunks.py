"""Cuts ranges of elements into shards, and packs them into the chunks that messages carry."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from psvar._protocol.membership import Membership
from psvar._protocol.options import Sizes
from psvar._protocol.range_map import RangeMap

# Shards and chunks begin at a cache line, as numpy is a quarter slower at writing across them.
CACHE_LINE = 64
# Within a chunk each span begins at a multiple of this, which suits every dtype.
SPAN_ALIGNMENT = 16
# How many chunks a rank may have sent to one server without an answer.
WINDOW = 4
_BYTES_IN_FLIGHT = 24 << 20

Span = tuple[int, int, int]  # segment, first element, end
Chunk = tuple[Span, ...]
Chunks = dict[int, list[Chunk]]  # by the rank that owns them
OwnedSpan = tuple[int, int, Span]  # owner, itemsize, span


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % SPAN_ALIGNMENT


@dataclass
class Extents:
    """The arrays that lie side by side in one segment."""

    numbers: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)

    def add(self, number: int, start: int, stop: int) -> None:
        self.numbers.append(number)
        self.starts.append(start)
        self.stops.append(stop)

    def within(self, start: int, stop: int) -> Iterator[tuple[int, slice, slice]]:
        """Each array in this range, with the common part as a slice of it and of the range."""
        for at in range(bisect.bisect_right(self.stops, start), len(self.starts)):
            origin = self.starts[at]
            if origin >= stop:
                return
            first, end = max(origin, start), min(self.stops[at], stop)
            if first < end:
                in_array = slice(first - origin, end - origin)
                yield self.numbers[at], in_array, slice(first - start, end - start)


class Cutter:
    """The sizes of one job's shards and chunks."""

    def __init__(self, membership: Membership, sizes: Sizes) -> None:
        affordable = _BYTES_IN_FLIGHT // (WINDOW * membership.size) // CACHE_LINE * CACHE_LINE
        self.chunk_bytes = min(sizes.chunk, max(affordable, 16 << 10))
        self.least_shard = max(sizes.small // 4, 1)
        self.sizes = sizes

    def shards(self, span: Span, itemsize: int, owners: list[int]) -> list[tuple[int, Span]]:
        """Near-equal parts, each with its owner. None is empty."""
        segment, start, stop = span
        line = max(min(CACHE_LINE, self.least_shard) // itemsize, 1)
        ranges = RangeMap(len(owners), stop - start, line)
        cuts = [*(start + ranges.start(place) for place in range(len(owners))), stop]
        parts = zip(owners, itertools.pairwise(cuts), strict=True)
        return [(owner, (segment, first, end)) for owner, (first, end) in parts if first < end]

    def chunk_starts(self, itemsize: int, start: int, stop: int) -> range:
        return range(start, stop, max(self.chunk_bytes // itemsize, 1))

    def pack(self, spans: Iterable[OwnedSpan]) -> Chunks:
        packed: dict[int, list[list[Span]]] = {}
        room: dict[int, int] = {}
        for owner, itemsize, (segment, start, stop) in spans:
            starts = self.chunk_starts(itemsize, start, stop)
            for first in starts:
                end = min(first + starts.step, stop)
                nbytes = aligned((end - first) * itemsize)
                if nbytes > room.get(owner, 0):
                    packed.setdefault(owner, []).append([])
                    room[owner] = self.chunk_bytes
                packed[owner][-1].append((segment, first, end))
                room[owner] -= nbytes
        return {owner: list(map(tuple, chunks)) for owner, chunks in packed.items()}
