"""In sync mode, a worker leaves a step's rows in the group's memory for the group's servers.

No lock is needed. The end of the worker's step vouches for what it has written, and its next call
on a table comes after the group's servers have applied that step.
"""

import marshal
from collections.abc import Sequence

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.tables.layout import TableLayout
from psvar._data.tables.parts import Part, unpack
from psvar._data.tables.regions import Region
from psvar._protocol.chunks import aligned

# An outbox keeps its memory until the job ends, so more for each table goes by messages.
_MOST_BYTES = 8 << 20
NOTE_WORDS = 2
_BYTE = np.dtype(np.uint8)


class Outbox:
    """One worker's, for one table and the bundles that begin with it.

    It holds the rows for all servers, and then for each of the group's the rest of its `Part`.
    """

    def __init__(self, region: Region, notes: Array, table: TableLayout) -> None:
        """`notes` has for each of the group's servers where its part's header begins and ends."""
        self._region = region
        self._notes = notes.reshape(-1, NOTE_WORDS)
        self._table = table
        self._dtype = table.update.sum_dtype
        self._raw: Array = np.empty(0, _BYTE)
        self._lent: Array | None = None

    def lend(self, shape: tuple[int, ...], tables: int) -> Array | None:
        """Room for the rows of a push, if they fit. `post` then has no need to copy them."""
        if (nbytes := shape[0] * shape[1] * self._dtype.itemsize) > _MOST_BYTES * tables:
            return None
        try:
            self._lent = self._bytes(0, nbytes).view(self._dtype).reshape(shape)
        except OSError:
            return None
        return self._lent

    def post(self, rows: Array, shares: Sequence[tuple[Part, slice]]) -> bool:
        """For each of the group's servers: its part, and its rows. False if they do not fit."""
        if rows is not self._lent:
            if (room := self.lend(rows.shape, len(shares[0][0].numbers))) is None:
                return False
            room[...] = rows
        end, notes, row_bytes = rows.nbytes, [], rows.shape[1] * rows.itemsize
        try:
            for part, own in shares:
                (header, arrays), spans = part.pack(self._table), []
                for array in arrays:
                    spans.append(self._append(end, array))
                    end = spans[-1][1]
                spans.append((own.start * row_bytes, own.stop * row_bytes))
                start, end = self._append(end, np.frombuffer(marshal.dumps((header, spans)), _BYTE))
                notes.append((start, end) if own.start < own.stop else (0, 0))
        except OSError:
            return False
        self._notes[...] = notes
        return True

    def take(self, order: int) -> Part | None:
        """What this one of the group's servers gets. It is valid until its step is over."""
        start, stop = self._notes[order].tolist()
        if start == stop:
            return None
        self._notes[order] = 0
        header, spans = marshal.loads(self._bytes(start, stop).data)
        return unpack(header, (self._bytes(*span) for span in spans), self._table)

    def _append(self, end: int, array: Array) -> tuple[int, int]:
        span = aligned(end), aligned(end) + array.nbytes
        self._bytes(*span)[...] = array.view(_BYTE)
        return span

    def _bytes(self, start: int, stop: int) -> Array:
        if stop > len(self._raw):
            self._raw = self._region.rows(0, 1, 1 << stop.bit_length(), _BYTE)[0]
            self._region.memory.use_huge_pages(self._raw, 0, stop)
        return self._raw[start:stop]
