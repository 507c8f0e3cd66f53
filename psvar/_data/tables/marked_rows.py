"""The arrays of a shard, with a mark on each row that has changed since the last save."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psvar._data.dtypes import Array

MARK = 1, np.dtype(bool)  # its width and dtype


class MarkedRows:
    """`arrays` are read-only, so that no writer can forget the marks."""

    def __init__(self, kernels: Any) -> None:
        self.arrays: list[Array] = []  # one list, kept up to date
        self.marks: Array = np.zeros((0, 1), bool)
        self._kernels = kernels
        self._writable: list[Array] = []

    def hold(self, marks: Array, arrays: Sequence[Array]) -> None:
        self.marks, self._writable = marks, list(arrays)
        self.arrays[:] = [array.view() for array in arrays]
        for view in self.arrays:
            view.flags.writeable = False

    def follow(self) -> None:
        """Before any use, where another rank may have grown the arrays."""

    def take(self, column: int, slots: Array) -> Array:
        rows: Array = self._kernels.take_rows(self.arrays[column], slots)
        return rows

    def changing(self, slots: Array | slice) -> list[Array]:
        """The arrays, for writing to these slots and no others."""
        if isinstance(slots, slice):
            self.marks[slots] = True
        else:
            self._kernels.mark_rows(self.marks, slots)
        return self._writable

    @staticmethod
    def changing_together(parts: Sequence["MarkedRows"], slots: Array) -> list[tuple[Array, ...]]:
        """The same for each column of these, laid end to end. Only the compiled core takes that."""
        parts[0]._kernels.mark_rows(tuple([part.marks for part in parts]), slots)
        return list(zip(*[part._writable for part in parts], strict=False))

    def take_changed(self, size: int) -> Array:
        """The marked slots among the first so many, in order. It clears their marks."""
        slots = np.flatnonzero(self.marks[:size])
        self.marks[slots, 0] = False
        return slots
