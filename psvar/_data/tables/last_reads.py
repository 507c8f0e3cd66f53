"""When a worker repeats a pull from another host, only what has changed since then travels."""

from collections.abc import Hashable

import numpy as np

from psvar._data import patches
from psvar._data.dtypes import Array
from psvar._data.network import Buffer
from psvar._data.tables.layout import TableLayout
from psvar._data.tables.parts import LEAST_ENCODED_BYTES, Part, decoded, encoded

_MOST_BYTES = 256 << 20  # that a rank keeps of one table, as a worker and again as a server


class LastReads:
    """One end of each link. Both ends see the same reads in one order, and so keep the same."""

    def __init__(self, ranks: int) -> None:
        self._most_bytes = _MOST_BYTES // ranks
        self._asked: dict[Hashable, Hashable] = {}  # by peer and bundle
        self._answers: dict[Hashable, Array] = {}  # alike, if the last two asked for the same

    def encode(self, worker: int, part: Part, rows: Array, table: TableLayout) -> Array:
        link, flat = (worker, part.numbers), rows.reshape(-1)
        if not self._is_repeat(link, part, table):
            return encoded(rows, table, True)
        base = self._answers.get(link)
        data = patches.encode(flat, table.core, base)
        if base is None or data is flat:
            self._answers[link] = flat.copy()
        else:
            patches.read(base.view(np.uint8), data, True, table.core)
        return data

    def decode(self, server: int, part: Part, buffer: Buffer, table: TableLayout) -> Array:
        """The rows of a slice are valid until its next read."""
        link, data = (server, part.numbers), np.frombuffer(buffer, np.uint8)
        is_repeat = self._is_repeat(link, part, table)
        if is_repeat and (rows := self._answers.get(link)) is not None and len(data) < rows.nbytes:
            if not (isinstance(part.keys, range) and rows.flags.writeable):
                rows = rows.copy()
            patches.read(rows.reshape(-1).view(np.uint8), data, True, table.core)
        else:
            rows = decoded(buffer, part, table)
        if is_repeat:
            self._answers[link] = rows
        return rows

    def clear(self) -> None:
        self._answers.clear()

    def _is_repeat(self, link: Hashable, part: Part, table: TableLayout) -> bool:
        """A wrong guess costs only time. The blocks of `local`, with no sizes, go to the user."""
        count, width = part.shape(table)
        nbytes = count * width * table.dtype.itemsize
        if not (part.sizes and LEAST_ENCODED_BYTES <= nbytes <= self._most_bytes):
            return False
        asked = count, width, int(part.keys[0]), int(part.keys[-1])
        if self._asked.get(link) == asked:
            return True
        self._asked[link] = asked
        self._answers.pop(link, None)
        return False
