"""The arrays that one rank sees of a segment of variables."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data import arithmetic, kernels
from psvar._data.codecs import codec_for
from psvar._data.dtypes import Array, as_real, dtype_named
from psvar._data.errors import undefined_sum
from psvar._data.feedback import Feedback
from psvar._data.memory import Allocator, private
from psvar._data.updates import Update, state_dtypes
from psvar._protocol.placement import Segment


class FlatBuffer:
    """Each array has the segment's length, and costs memory only where it is written.

    `values` is the group's copy. The parts that the group's servers hold are the shards. In sync
    mode the rest mirrors the other groups' shards, and otherwise it stays untouched.
    `send_buffers` has the pushes that wait for their step to close, for each of `senders`.
    `outgoing` is this rank's own send buffer, and `pulled` where it keeps what it last pulled.
    """

    def __init__(
        self, segment: Segment, allocator: Allocator, senders: Sequence[int], rank: int, core: Any
    ) -> None:
        self.segment = segment
        self.dtype = dtype = dtype_named(segment.dtype)
        update = Update(dtype, segment.reduce)
        self.mean, self.extreme, self.sum_dtype = update.mean, update.extreme, update.sum_dtype
        self.identity = arithmetic.identity(self.sum_dtype, segment.reduce)
        self.has_optimizer = segment.slots is not None
        # Whether an update is values += total / divisor, and no more.
        is_integer_mean = self.mean and dtype.kind == "i"
        self.is_plain = not (self.has_optimizer or self.extreme or is_integer_mean)
        # Whether, in sync mode, an infinity gives way to the mean of the workers' new values.
        self.replaces_infinities = self.is_plain and self.mean
        codec, size = codec_for(segment.compress, core), segment.capacity
        self.feedback = Feedback(codec) if codec else None
        # A span's count of updates stands at its first element, so most pages stay untouched.
        # So does the mark that all groups have its values, which lets a change stand for them.
        self.offset, (self.values, self._counts, self.is_published, *arrays) = allocator.allocate(
            [
                (size, dtype, 1024),
                (size if self.has_optimizer else 0, np.dtype(np.int64), 0),
                (size if codec else 0, np.dtype(np.bool_), 0),
                *((size, dtype, 2048 + 64 * (place % 8)) for place in range(len(senders))),
                *((size, kind, 1536) for kind in state_dtypes(dtype, self.mean, segment.slots)),
            ]
        )
        self.send_buffers = dict(zip(senders, arrays, strict=False))
        self.state = arrays[len(senders) :]
        self.outgoing = self.send_buffers[rank] if rank in senders else private(size, dtype, 2048)
        self.pulled = private(size, dtype, 3072)
        self._starts = [0]
        self._updates = [update]

    def use(self, update: Update, start: int) -> None:
        """Sets the update of the variable that begins at `start`, which is the last so far."""
        self._starts.append(start)
        self._updates.append(update)

    def update_at(self, start: int) -> Update:
        return self._updates[bisect.bisect_right(self._starts, start) - 1]

    def lock_keys(self, start: int, stop: int) -> list[int]:
        """One for each locked stretch that these elements lie in."""
        starts = self.segment.lock_starts
        first, end = bisect.bisect_right(starts, start), bisect.bisect_left(starts, stop)
        return [self.offset + each for each in starts[first - 1 : end]]

    @property
    def shard_arrays(self) -> list[Array]:
        """The values, and then the state kept beside them."""
        return [self.values, *self.state]

    def updates_at(self, start: int) -> int:
        return int(self._counts[start]) if self.has_optimizer else 0

    def restart(self, start: int, updates: int) -> None:
        """Sets a span's records, as its values are about to be loaded."""
        self._counts[start : start + 1] = updates
        self.is_published[start : start + 1] = False

    def write_change(self, out: Array, value: Array, last: Array) -> None:
        """What a worker pushes for its value. A candidate that it has pulled cannot win."""
        if self.extreme:
            out[...] = value
            np.copyto(out, self.identity, where=value == last)
        else:
            arithmetic.subtract(value, last, out)

    def join(self, pushed: Array, delta: Array, label: str) -> None:
        """Of one worker. Rounds the delta first, as a push that stands alone does."""
        try:
            for total, part in arithmetic.blocks(pushed, delta):
                (self.extreme or arithmetic.add)(
                    total, part.astype(total.dtype, copy=False), out=total
                )
        except FloatingPointError:
            raise undefined_sum(label, self.dtype.name) from None

    def rebase(self, value: Array, old: Array, new: Array) -> None:
        """Makes of `new` what the worker has made of `old`."""
        if self.extreme:
            self.extreme(new, value, out=value)
        else:
            arithmetic.rebase(value, old, new)

    def apply(self, start: int, total: Array, divisor: float, counts: bool = True) -> None:
        """Updates the values with the combined pushes. The rest of earlier ones does not count.

        Raises FloatingPointError where they would cancel an infinity, or wrap.
        """
        stop = start + len(total)
        values, done = self.values[start:stop], self.updates_at(start)
        if self.has_optimizer and not arithmetic.is_finite(total):
            kernels.add(as_real(values).copy(), as_real(total))
        self._counts[start : start + 1] = done + counts
        state = [array[start:stop] for array in self.state]
        try:
            self.update_at(start).apply(values, total, divisor, state, done + 1, done)
        except FloatingPointError:  # nobody may read the NaN before the job has ended
            real, change = as_real(values), as_real(total)
            np.negative(change, real, where=np.isnan(real) & np.isinf(change), casting="unsafe")
            raise

    def overwrite(self, start: int, values: Array) -> None:
        self.values[start : start + len(values)] = values
        self.is_published[start : start + 1] = False
        if self.state and not self.has_optimizer:  # as in torch, an optimizer keeps its state
            self.state[0][start : start + len(values)] = 0
