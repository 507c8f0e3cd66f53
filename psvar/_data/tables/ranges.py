"""Where the rows of a fixed table lie, by its `RangeMap`.

A shard has its ranges side by side. So it is dense, and so is each server's share of a slice.
"""

from typing import Any, NamedTuple

import numpy as np

from psvar._data.dtypes import Array
from psvar._protocol.range_map import RangeMap

_SHIFT = 6  # ranges of 64 rows are copied about as fast as one array, also of single numbers
_LEAST_ROUNDS = 64  # with fewer, a part of a round would leave the shards unequal
_NOTHING = slice(0, 0)


class Share(NamedTuple):
    """One server's part of a slice. Places count from the slice's start."""

    slots: range
    head: slice  # a range of which the slice has only a part, and another
    tail: slice = _NOTHING
    body: slice = _NOTHING  # all whole ranges, and
    ranges: Array = np.empty(0, np.int64)  # those of them that are this server's

    def take(self, whole: Array, own: Array) -> None:
        head, body, tail = self._cut(own)
        head[...], tail[...] = whole[self.head], whole[self.tail]
        if body.size:
            whole[self.body].reshape(-1, body.shape[1]).take(self.ranges, 0, body, "clip")

    def put(self, whole: Array, own: Array, kernels: Any) -> None:
        whole[self.head], body, whole[self.tail] = self._cut(own)
        if body.size:
            kernels.put_rows(whole[self.body].reshape(-1, body.shape[1]), self.ranges, body)

    def _cut(self, own: Array) -> tuple[Array, Array, Array]:
        start, stop = self.head.stop - self.head.start, len(own) - self.tail.stop + self.tail.start
        return own[:start], own[start:stop].reshape(len(self.ranges) or 1, -1), own[stop:]


class Ranges(NamedTuple):
    """`row_kernels.servers_of` and `slots_of` lead from a row to its place, and this leads back."""

    servers: int
    shift: int  # a range has 2**shift rows

    @staticmethod
    def of(rows: int, servers: int) -> "Ranges":
        is_long = servers > 1 and rows >= _LEAST_ROUNDS * servers << _SHIFT
        return Ranges(servers, _SHIFT if is_long else 0)

    def slots_for(self, rows: int) -> int:
        """The room of each shard."""
        return -(-rows // (self.servers << self.shift)) << self.shift

    def rows_at(self, place: int, slots: range) -> Array:
        if self.servers == 1:
            return np.arange(slots.start, slots.stop, dtype=np.uint64)
        first, length = slots.start >> self.shift, 1 << self.shift
        starts = self._starts(place, np.arange(first, -(-slots.stop // length)))
        rows: Array = (starts[:, None] + np.arange(length)).reshape(-1).view(np.uint64)
        return rows[slots.start - first * length :][: len(slots)]

    def rows_in(self, place: int, slots: Array) -> Array:
        """The same for scattered slots."""
        slots = slots.view(np.int64)
        rows: Array = self._starts(place, slots >> self.shift) + (slots & (1 << self.shift) - 1)
        return rows.view(np.uint64)

    def slots_below(self, place: int, row: int) -> int:
        """How many of the rows before this one a server holds."""
        rounds = row // (self.servers << self.shift)
        within = row - int(self._starts(place, rounds))
        return (rounds << self.shift) + min(max(within, 0), 1 << self.shift)

    def share(self, place: int, rows: range) -> Share:
        if self.servers == 1:
            return Share(rows, slice(0, len(rows)))
        length, in_round = 1 << self.shift, self.servers << self.shift
        rounds = np.arange(rows.start // in_round, -(-rows.stop // in_round))
        starts = self._starts(place, rounds) - rows.start
        first = min(-rows.start % length, len(rows))
        last = len(rows) - (len(rows) - first) % length
        return Share(
            range(self.slots_below(place, rows.start), self.slots_below(place, rows.stop)),
            slice(0, first) if -length < starts[0] < 0 else _NOTHING,
            slice(last, len(rows)) if starts[-1] == last else _NOTHING,
            slice(first, last),
            (starts[(first <= starts) & (starts < last)] - first) >> self.shift,
        )

    def _starts(self, place: int, rounds: Any) -> Any:
        return RangeMap(self.servers, self.servers << self.shift).start(place, rounds)
