"""A worker's copies of variables."""

from collections.abc import Iterable

import numpy as np

from psvar._data import arithmetic
from psvar._data.buffers import FlatBuffer
from psvar._data.dtypes import Array
from psvar._data.tasks import Operands
from psvar._protocol import wording
from psvar._protocol.placement import Placed

# The dtypes that a change may well outgrow, each with the least that it cannot hold.
NARROW = {"float16": 65520, "int32": 2**31}


class LocalCopy:
    """The user's array, beside this variable's part of each array of its flat buffer."""

    __slots__ = (
        "buffer", "flat", "is_flat", "last", "number", "outgoing", "pulled", "sent", "shared",
        "spec", "value",
    )  # fmt: skip

    def __init__(self, placed: Placed, buffer: FlatBuffer, value: Array) -> None:
        _, start, stop = placed.span
        self.number = placed.number
        self.spec = placed.spec
        self.buffer = buffer
        self.value = value
        self.is_flat = value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative
        # What plans read and write: the user's array if they can, and else a stand-in for it.
        self.flat = value.reshape(-1) if self.is_flat else np.empty(value.size, buffer.dtype)
        self.outgoing = buffer.outgoing[start:stop].reshape(value.shape)
        self.pulled = buffer.pulled[start:stop].reshape(value.shape)
        self.shared = buffer.values[start:stop].reshape(value.shape)
        self.last = self.pulled  # what the last pull gave: local changes count from here
        self.sent: Array | None = None  # the value when a sync that does not wait began

    @property
    def is_narrow(self) -> bool:
        return self.spec.dtype in NARROW and not self.buffer.extreme

    @property
    def has_changed(self) -> bool:
        """Since its last pull. In a training step the first element mostly tells."""
        value, last = self.value, self.last
        if value.size and last.item(0) != (first := value.item(0)) == first:
            return True
        with np.errstate(all="ignore"):
            return arithmetic.differ(value, last)


class Selection:
    """The variables that one call names."""

    __slots__ = ("arrays", "copies", "mask", "names", "narrow", "nbytes", "operands", "stand_ins")

    def __init__(self, copies: Iterable[LocalCopy] = ()) -> None:
        self.copies = list(dict.fromkeys(copies))
        self.arrays = {copy.number: copy.flat for copy in self.copies}
        self.operands = Operands(self.arrays, self.arrays, are_lasting=True)
        self.mask = sum(1 << number for number in self.arrays)
        self.nbytes = sum(copy.value.nbytes for copy in self.copies)
        self.names = wording.some([copy.spec.name for copy in self.copies], 4)
        self.stand_ins = [copy for copy in self.copies if not copy.is_flat]
        self.narrow = [copy for copy in self.copies if copy.is_narrow]

    def gather(self) -> None:
        """Before a plan reads `arrays`."""
        for copy in self.stand_ins:
            copy.flat.reshape(copy.value.shape)[...] = copy.value

    def scatter(self) -> None:
        """After a plan has written `arrays`."""
        for copy in self.stand_ins:
            copy.value[...] = copy.flat.reshape(copy.value.shape)


NO_VARIABLES = Selection()
