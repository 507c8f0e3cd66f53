"""Lays a tree's leaves out as the flat arrays of a sum, and makes leaves of its results."""

import itertools
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._api import arguments
from psvar._api.values import leaves
from psvar._data.dtypes import Array, DType
from psvar._data.tasks import Operands
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec


class Part(NamedTuple):
    """One leaf."""

    place: int  # among its tree's
    path: str
    shape: tuple[int, ...]
    dtype: DType  # in which it is summed
    final: DType  # in which it is returned


def read(leaf: Any, path: str) -> Array:
    if leaves.is_python_number(leaf):  # as one worker's 0 must meet another's 0.5
        return np.array(leaf if isinstance(leaf, complex) else arguments.as_float(leaf, path))
    return leaves.read_numbers(leaf, path)


class Arrays:
    """Each leaf is read where it lies, if a plan can use it as it is."""

    def __init__(self, parts: Sequence[Part], inplace: bool = False, wait: bool = True) -> None:
        self._parts, self._inplace, self._wait = list(enumerate(parts)), inplace, wait
        self.specs = tuple(
            ArraySpec(int(np.prod(part.shape)), leaves.dtype_name(part.dtype)) for part in parts
        )

    def put(self, found: list[Any]) -> Operands:
        sources, results, inplace = {}, {}, self._inplace
        if len(found) > 1:
            leaves.start_copies(found)
        for number, (place, path, _, dtype, _) in self._parts:
            array = leaf if type(leaf := found[place]) is np.ndarray else read(leaf, path)
            flags = array.flags
            if inplace and not (flags.writeable and leaves.can_hold_mean(leaf, array)):
                raise UsageError(
                    f"inplace=True needs writable ndarrays or tensors of floats, and leaf {path!r} "
                    "is none. Leave inplace out, and use the result."
                )
            # Without waiting, the caller may change its array meanwhile.
            is_usable = flags.c_contiguous and flags.aligned and (self._wait or inplace)
            if is_usable and array.dtype == dtype:
                sources[number] = source = array.ravel()
                results[number] = source if inplace else np.empty(source.size, dtype)
            else:  # integers are kept, for the check of their sum
                sources[number] = source = np.array(array, dtype, order="C").ravel()
                results[number] = np.empty_like(source) if dtype.kind in "iu" else source
        if inplace and len(sources) > 1:
            leaves.refuse_overlap(
                (part.path, sources[n].ctypes.data, sources[n].nbytes) for n, part in self._parts
            )
        return Operands(sources, results)

    def get(self, found: list[Any], operands: Operands, has_weight: bool = True) -> list[Any]:
        """Replaces the leaves in `found`, or writes to them."""
        for number, (place, _, shape, dtype, final) in self._parts:
            leaf, result = found[place], operands.destinations[number]
            if not has_weight:  # then the exchange has written nothing
                result[...] = operands.sources[number]
            result = result if len(shape) == 1 else result.reshape(shape)
            if not self._inplace:
                found[place] = leaves.like(leaf, result if final is dtype else result.astype(final))
            elif not leaves.lies_in(leaf, result):
                leaves.write(leaf, result)
            elif leaves.is_tensor(leaf):  # or a backward pass would use the new values
                sys.modules["torch"].autograd.graph.increment_version(leaf)
        return found


class Floats:
    """Numbers pass through two arrays of float64 that serve every call.

    They lie in the order of their tree. `order` has the leaves in that of their paths.
    """

    def __init__(self, counts: Sequence[int], order: Sequence[int]) -> None:
        ends = list(itertools.accumulate(counts, initial=0))
        source, result = np.zeros((2, ends[-1]))
        self.sources = [source[ends[place] : ends[place + 1]] for place in order]
        self.results = [result[ends[place] : ends[place + 1]] for place in order]
        self.specs = tuple(ArraySpec(counts[place], "float64") for place in order)
        self.source, self.pack_into = source.data, struct.Struct(f"{ends[-1]}d").pack_into
        self.totals = result.data.tolist
