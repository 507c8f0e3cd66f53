"""Where each variable lies, and which server holds which part of it.

Variables of one kind lie side by side in a segment, so that neighbours are summed and sent as
one span. A set of variables is a mask: an int with bit i set for the i-th one declared.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from psvar._protocol.chunks import Chunks, Cutter, Extents, OwnedSpan, Span, aligned
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._protocol.specs import Spec

PAGE = 4096


@dataclass
class Segment:
    number: int
    dtype: str
    reduce: str
    slots: int | None  # None: no optimizer
    compress: str | float | None
    on_tree: bool
    capacity: int  # elements
    used: int = 0
    extents: Extents = field(default_factory=Extents)
    # Where each stretch with a lock of its own begins: a chunk, or some small variables.
    lock_starts: list[int] = field(default_factory=lambda: [0])


class Placed(NamedTuple):
    number: int
    spec: Spec
    span: Span
    shards: tuple[tuple[int, Span], ...]  # with the rank that holds each


def numbers_in(mask: int) -> Iterator[int]:
    digits = bin(mask)[:1:-1]
    number = digits.find("1")
    while number >= 0:
        yield number
        number = digits.find("1", number + 1)


class Directory:
    """The declared variables. All ranks add them in one order, and so place them alike."""

    def __init__(self, membership: Membership, options: Options) -> None:
        self.variables: list[Placed] = []
        self.by_name: dict[str, Placed] = {}
        self.segments: list[Segment] = []
        self.tree_mask = 0  # the small variables that the coordinator holds
        self.mean_mask = 0
        self.optimizer_mask = 0
        self.compressed_mask = 0
        self.table_mask = 0
        self.counting_mask = 0  # those for which it matters whether a step has pushed them
        self.has_open_table = False
        self.version = 0  # counts the changes, so that a server can tell that it is behind
        self.load = dict.fromkeys(membership.servers, 0)  # bytes
        self.cutter = Cutter(membership, options.sizes)
        self._coordinator = self._filling = membership.coordinator
        self._has_network = len(membership.hosts) > 1
        self._sizes = options.sizes
        # Without messages, even a small variable is summed sooner by two ranks than by one.
        self._most_whole = options.sizes.small // (4 if membership.is_one_group else 1)
        uses_tree = options.mode == "sync" and not membership.is_one_group
        self._tree_room = options.sizes.tree if uses_tree else 0
        self._open: dict[tuple[object, ...], Segment] = {}

    def add(self, spec: Spec) -> Placed:
        number = len(self.variables)
        if spec.reduce == "mean":
            self.mean_mask |= 1 << number
        if spec.optimizer is not None:
            self.optimizer_mask |= 1 << number
        if spec.reduce == "mean" or spec.optimizer is not None or spec.has_policy:
            self.counting_mask |= 1 << number
        placed = (self._place_table if spec.is_table else self._place_variable)(number, spec)
        self.variables.append(placed)
        self.by_name[spec.name] = placed
        self.version += 1
        return placed

    def _is_large(self, spec: Spec) -> bool:
        """Such a variable is cut into the same chunks, whatever it travels with."""
        return spec.nbytes > self._most_whole

    def _place_table(self, number: int, spec: Spec) -> Placed:
        """Its rows lie outside the segments, spread over all servers."""
        self.table_mask |= 1 << number
        self.has_open_table |= spec.open
        for server in self.load:
            self.load[server] += spec.nbytes // len(self.load)
        return Placed(number, spec, (0, 0, 0), ())

    def _place_variable(self, number: int, spec: Spec) -> Placed:
        is_large = self._is_large(spec)
        compress = spec.compress if self._has_network else None
        if compress is not None:
            self.compressed_mask |= 1 << number
        on_tree = not is_large and 0 < aligned(spec.nbytes) <= self._tree_room and compress is None
        if on_tree:
            self._tree_room -= aligned(spec.nbytes)
            self.tree_mask |= 1 << number
            owners = [self._coordinator]
        else:
            owners = (
                self._servers_for_large(spec.nbytes) if is_large else [self._server_for_small()]
            )

        span = self._reserve(spec, compress, on_tree)
        segment, shards = self.segments[span[0]], self.cutter.shards(span, spec.itemsize, owners)
        segment.extents.add(number, *span[1:])
        for owner, (_, start, stop) in shards:
            self.load[owner] += (stop - start) * spec.itemsize
            self._add_locks(spec, segment.lock_starts, start, stop)
        return Placed(number, spec, span, tuple(shards))

    def _add_locks(self, spec: Spec, lock_starts: list[int], start: int, stop: int) -> None:
        if self._is_large(spec):
            lock_starts += filter(None, self.cutter.chunk_starts(spec.itemsize, start, stop))
        elif (start - lock_starts[-1]) * spec.itemsize >= self._sizes.small:
            lock_starts.append(start)

    def _server_for_small(self) -> int:
        """Stays with one server for a while, so that neighbours travel together."""
        lightest = min(self.load, key=self.load.__getitem__)
        if self.load[self._filling] >= self.load[lightest] + self._sizes.small:
            self._filling = lightest
        return self._filling

    def _servers_for_large(self, nbytes: int) -> list[int]:
        count = nbytes // self.cutter.least_shard
        return sorted(sorted(self.load, key=self.load.__getitem__)[:count])

    def _reserve(self, spec: Spec, compress: str | float | None, on_tree: bool) -> Span:
        size = math.prod(spec.shape)
        kind = spec.dtype, spec.reduce, spec.slots, compress, on_tree
        segment = self._open.get(kind)
        start = segment.used if segment else 0
        if self._is_large(spec):
            start += -start % (PAGE // spec.itemsize)
        if segment is None or start + size > segment.capacity:
            # Doubling keeps the segments few. Room that stays unused costs no memory.
            room = 2 * segment.capacity if segment else 4 * self._sizes.chunk // spec.itemsize
            room = self._sizes.tree // spec.itemsize if on_tree else min(room, 1 << 27)
            segment = Segment(len(self.segments), *kind, max(size, room))
            self.segments.append(segment)
            self._open[kind] = segment
            start = 0
        segment.used = start + size
        return segment.number, start, start + size

    def chunks(self, mask: int) -> Chunks:
        """Joins small neighbours, unless each span has optimizer or compression records."""
        spans: list[OwnedSpan] = []
        latest: dict[int, int] = {}
        for number in numbers_in(mask):
            placed = self.variables[number]
            spec = placed.spec
            may_join = spec.optimizer is None and spec.compress is None and not self._is_large(spec)
            for owner, (segment, start, stop) in placed.shards:
                if may_join and segment in latest:
                    last_owner, itemsize, (_, last_start, last_stop) = spans[latest[segment]]
                    if (last_owner, last_stop) == (owner, start):
                        spans[latest[segment]] = owner, itemsize, (segment, last_start, stop)
                        continue
                if may_join:
                    latest[segment] = len(spans)
                spans.append((owner, spec.itemsize, (segment, start, stop)))
        return self.cutter.pack(spans)
