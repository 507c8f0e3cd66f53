"""Where each variable lies, and which server holds which part of it.

Variables of one kind lie side by side in a segment, so that neighbours are summed and sent as
one span. A set of variables is a mask: an int with bit i set for the i-th one declared.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psvar._protocol.layout import Layout

PAGE = 4096
# Shards and chunks begin at a cache line, as numpy is a quarter slower at writing across them.
CACHE_LINE = 64
# How many chunks a rank may have sent to one server without an answer.
WINDOW = 4
_BYTES_IN_FLIGHT = 24 << 20

Span = tuple[int, int, int]  # segment, first element, end


class Sizes(NamedTuple):
    """Thresholds in bytes. They shape the traffic, and never change a result."""

    chunk: int = 256 << 10  # the most that one message carries
    small: int = 64 << 10  # a variable up to this size stays whole
    tree: int = 64 << 10  # small variables up to this total travel with the steps' reports


class Recipe(NamedTuple):
    """An optimizer or schedule as data: a class with its attributes, or a function."""

    name: str
    arguments: tuple[tuple[str, Any], ...] | None

    def __repr__(self) -> str:
        name = self.name.removeprefix("psvar.optim:").removeprefix("__main__:")
        if self.arguments is None:
            return name
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in self.arguments)})"


class Spec(NamedTuple):
    """What all workers must agree on about a variable or table."""

    name: str
    shape: tuple[int, ...]  # an open table has 0 rows
    dtype: str
    itemsize: int
    reduce: str
    root: int = 0
    optimizer: Recipe | None = None
    slots: int | None = None  # the optimizer's state arrays
    compress: str | float | None = None  # a number is the fraction of TopK
    is_table: bool = False
    init: tuple[Any, ...] = ()  # how a table's rows start
    open: bool = False

    @property
    def label(self) -> str:
        return f"{'table' if self.is_table else 'variable'} {self.name!r}"

    @property
    def declared_shape(self) -> tuple[int | None, ...]:
        return (None, *self.shape[1:]) if self.open else self.shape

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def __str__(self) -> str:
        kind = f"a table with init={self.init}" if self.is_table else f"root={self.root}"
        kind += "" if self.compress is None else f", compress={self.compress!r}"
        return (
            f"shape={self.declared_shape}, dtype={self.dtype}, reduce={self.reduce!r}, "
            f"optimizer={self.optimizer!r}, {kind}"
        )


@dataclass
class Segment:
    number: int
    dtype: str
    mean: bool
    slots: int | None  # None: no optimizer
    compress: str | float | None
    on_tree: bool
    capacity: int  # elements
    used: int = 0
    # Where each stretch with a lock of its own begins: a chunk, or some small variables.
    zones: list[int] = field(default_factory=lambda: [0])


class Placed(NamedTuple):
    number: int
    spec: Spec
    span: Span
    shards: tuple[tuple[int, Span], ...]  # with the rank that holds each


class Parcel(NamedTuple):
    """What one message carries: at most a chunk, all held by one server."""

    owner: int
    spans: tuple[Span, ...]


def numbers_in(mask: int) -> Iterator[int]:
    digits = bin(mask)[:1:-1]
    number = digits.find("1")
    while number >= 0:
        yield number
        number = digits.find("1", number + 1)


class Directory:
    """The declared variables. All ranks add them in one order, and so place them alike."""

    def __init__(self, layout: Layout, sizes: Sizes, use_tree: bool) -> None:
        self.variables: list[Placed] = []
        self.by_name: dict[str, Placed] = {}
        self.segments: list[Segment] = []
        self.tree_mask = 0
        self.mean_mask = 0
        self.compressed_mask = 0
        self.table_mask = 0
        self.has_open_table = False
        self.version = 0  # counts the changes, so that a server can tell that it is behind
        self.load = dict.fromkeys(layout.servers, 0)  # bytes
        self._coordinator = layout.coordinator
        self._has_network = len(layout.hosts) > 1
        self._sizes = sizes
        self._tree_room = sizes.tree if use_tree else 0
        self._least_shard = max(sizes.small // 4, 1)
        affordable = _BYTES_IN_FLIGHT // (WINDOW * layout.size) // CACHE_LINE * CACHE_LINE
        self._chunk = min(sizes.chunk, max(affordable, 16 << 10))
        self._open: dict[tuple[object, ...], Segment] = {}
        self._filling = layout.coordinator
        # A training loop names the same few sets in every step.
        self.spans = functools.lru_cache(maxsize=64)(self._spans)
        self.parcels = functools.lru_cache(maxsize=64)(self._parcels)

    def add(self, spec: Spec) -> Placed:
        number = len(self.variables)
        if spec.reduce == "mean":
            self.mean_mask |= 1 << number
        placed = (self._place_table if spec.is_table else self._place_variable)(number, spec)
        self.variables.append(placed)
        self.by_name[spec.name] = placed
        self.version += 1
        return placed

    def is_large(self, spec: Spec) -> bool:
        """Such a variable is cut into the same chunks, whatever it travels with."""
        return spec.nbytes > self._sizes.small

    def _place_table(self, number: int, spec: Spec) -> Placed:
        """Its rows lie outside the segments, spread over all servers."""
        self.table_mask |= 1 << number
        self.has_open_table |= spec.open
        for server in self.load:
            self.load[server] += spec.nbytes // len(self.load)
        return Placed(number, spec, (0, 0, 0), ())

    def _place_variable(self, number: int, spec: Spec) -> Placed:
        small = not self.is_large(spec)
        compress = spec.compress if self._has_network else None
        if compress is not None:
            self.compressed_mask |= 1 << number
        on_tree = small and 0 < spec.nbytes <= self._tree_room and compress is None
        if on_tree:
            self._tree_room -= spec.nbytes
            self.tree_mask |= 1 << number
            owners = [self._coordinator]
        else:
            owners = [self._server_for_small()] if small else self._servers_for_large(spec.nbytes)

        segment, start, stop = span = self._reserve(spec, compress, on_tree, aligned=not small)
        cuts = self._cuts(spec.itemsize, start, stop, len(owners))
        shards = []
        for owner, (first, end) in zip(owners, itertools.pairwise(cuts), strict=True):
            if first < end:
                shards.append((owner, (segment, first, end)))
                self.load[owner] += (end - first) * spec.itemsize
                self._add_zones(spec, self.segments[segment].zones, first, end)
        return Placed(number, spec, span, tuple(shards))

    def _cuts(self, itemsize: int, start: int, stop: int, parts: int) -> list[int]:
        line = max(min(CACHE_LINE, self._least_shard) // itemsize, 1)
        even = ((stop - start) * part // parts for part in range(parts))
        return [*(start + offset - offset % line for offset in even), stop]

    def _add_zones(self, spec: Spec, zones: list[int], start: int, stop: int) -> None:
        if self.is_large(spec):
            zones += (first for first in self._chunk_starts(spec.itemsize, start, stop) if first)
        elif (start - zones[-1]) * spec.itemsize >= self._sizes.small:
            zones.append(start)

    def _chunk_starts(self, itemsize: int, start: int, stop: int) -> range:
        return range(start, stop, max(self._chunk // itemsize, 1))

    def _server_for_small(self) -> int:
        """Stays with one server for a while, so that neighbours travel together."""
        lightest = min(self.load, key=self.load.__getitem__)
        if self.load[self._filling] >= self.load[lightest] + self._sizes.small:
            self._filling = lightest
        return self._filling

    def _servers_for_large(self, nbytes: int) -> list[int]:
        count = nbytes // self._least_shard
        return sorted(sorted(self.load, key=self.load.__getitem__)[:count])

    def _reserve(
        self, spec: Spec, compress: str | float | None, on_tree: bool, aligned: bool
    ) -> Span:
        size, mean = math.prod(spec.shape), spec.reduce == "mean"
        kind = spec.dtype, mean, spec.slots, compress, on_tree
        segment = self._open.get(kind)
        start = segment.used if segment else 0
        if aligned:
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

    def _runs(self, mask: int) -> list[tuple[int, int, Span]]:
        """The shards of these variables as (owner, itemsize, span), with small neighbours joined.

        Those with optimizers or compression stay apart, as each of their spans has its own records.
        """
        runs: list[tuple[int, int, Span]] = []
        latest: dict[int, int] = {}
        for number in numbers_in(mask):
            placed = self.variables[number]
            spec = placed.spec
            may_join = spec.optimizer is None and spec.compress is None and not self.is_large(spec)
            for owner, (segment, start, stop) in placed.shards:
                if may_join and segment in latest:
                    last_owner, itemsize, (_, last_start, last_stop) = runs[latest[segment]]
                    if (last_owner, last_stop) == (owner, start):
                        runs[latest[segment]] = owner, itemsize, (segment, last_start, stop)
                        continue
                if may_join:
                    latest[segment] = len(runs)
                runs.append((owner, spec.itemsize, (segment, start, stop)))
        return runs

    def _spans(self, mask: int) -> list[Span]:
        return [span for _, _, span in self._runs(mask)]

    def _parcels(self, mask: int) -> dict[int, list[Parcel]]:
        """Cuts and packs these variables into messages, for each server."""
        packed: dict[int, list[list[Span]]] = {}
        room: dict[int, int] = {}
        for owner, itemsize, (segment, start, stop) in self._runs(mask):
            starts = self._chunk_starts(itemsize, start, stop)
            for first in starts:
                end = min(first + starts.step, stop)
                nbytes = (end - first) * itemsize
                if nbytes > room.get(owner, 0):
                    packed.setdefault(owner, []).append([])
                    room[owner] = self._chunk
                packed[owner][-1].append((segment, first, end))
                room[owner] -= nbytes
        return {
            owner: [Parcel(owner, tuple(spans)) for spans in parcels]
            for owner, parcels in packed.items()
        }
