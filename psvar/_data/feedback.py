"""Compression with error feedback: what an encoding leaves out is kept, and sent later."""

from typing import Any

import numpy as np

from psvar._data import arithmetic
from psvar._data.codecs import Codec
from psvar._data.dtypes import Array


class Feedback:
    """For one rank and one flat buffer. A span of a compressed variable is known by its start."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._unsent: dict[int, Array] = {}  # of pushes
        self._exact: dict[int, Array] = {}  # a server's values, where the groups' copies lag
        self.records = {"unsent": self._unsent, "exact": self._exact}  # for checkpoints

    def unsent(self, start: int) -> Array | None:
        return self._unsent.get(start)

    def exact(self, start: int, values: Array) -> Array:
        return self._exact.get(start, values)

    def forget(self, start: int) -> None:
        self._unsent.pop(start, None)

    def push(self, start: int, change: Array, in_full: bool) -> Array:
        """What to send for this change, which may be overwritten afterwards."""
        total = change + self._unsent.pop(start) if start in self._unsent else change.copy()
        if in_full or (data := self.codec.encode(total)) is None:
            return total
        total -= self.codec.decode(data, len(total), total.dtype)
        self._unsent[start] = total
        return data

    def reveal(self, start: int, values: Array) -> Array:
        """Puts the exact values in place for an update. Returns those that all groups have."""
        published = values.copy()
        if start in self._exact:
            values[...] = self._exact.pop(start)
        return published

    def publish(self, start: int, values: Array, published: Array) -> Array:
        """What to send for the new values. They then become what `follow` makes of that."""
        change = np.empty_like(values)
        arithmetic.write_change(change, values, published)
        if (data := self.codec.encode(change)) is None:
            return values
        self._exact[start], values[...] = values.copy(), published
        self.follow(values, data)
        return data

    def follow(self, values: Array, buffer: Any) -> None:
        """Takes what a server has sent: an encoded change, or else the values themselves."""
        received = self.codec.decode(buffer, len(values), values.dtype)
        if memoryview(buffer).nbytes == values.nbytes:
            values[...] = received
        else:
            values += received
