"""What the arrays of a reduction stand for: how one span is summed, and what becomes of its sum."""

import abc
from collections.abc import Mapping, Sequence

import numpy as np

from psvar._data import kernels
from psvar._data.arithmetic import EXTREMES, identity, is_finite
from psvar._data.barrier import Contribution
from psvar._data.dtypes import Array, DType, as_real, sum_dtype
from psvar._data.store import Store
from psvar._protocol.chunks import Span

# The caller's flat arrays, by their numbers in the plan.
Arrays = Mapping[int, Array]

_UFUNCS: dict[str, np.ufunc] = {
    **EXTREMES, "product": np.multiply,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


class Piece(abc.ABC):
    """One span of a chunk, on a rank that sums it."""

    op: str
    root: int | None = None
    sum_dtype: DType

    def __init__(
        self,
        push_set: int,
        slots: dict[int, Array],
        own: tuple[int, int, slice] | None,
        result: Array,
    ) -> None:
        """`own` is (this rank, an array's number, a part of it), where that skips the ring."""
        self.push_set = push_set
        self.slots = slots
        self.own = own
        self.result = result

    @abc.abstractmethod
    def sum_group(self, out: Array, parts: Sequence[Contribution], sources: Arrays) -> Array:
        """The result is `out`, or a lone contribution as it stands."""

    @abc.abstractmethod
    def combine(self, total: Array, other: Array) -> None:
        """Takes another group's sum into `total`."""

    @abc.abstractmethod
    def apply(self, total: Array, weight: float) -> None:
        """On the owner: makes `result` of the job's sum."""

    def _streamed(self, rank: int, sources: Arrays) -> Array:
        if self.own and rank == self.own[0]:
            return sources[self.own[1]][self.own[2]]
        return self.slots[rank]


class VariablePiece(Piece):
    """A worker streams its values, or has its changes in its send buffer."""

    def __init__(
        self,
        store: Store,
        span: Span,
        push_set: int,
        slots: dict[int, Array],
        own: tuple[int, int, slice] | None,
    ) -> None:
        segment, self.start, stop = self.span = span
        self.buffer = buffer = store.buffers[segment]
        super().__init__(push_set, slots, own, buffer.values[self.start : stop])
        self.buffered = {
            rank: sent[self.start : stop] for rank, sent in buffer.send_buffers.items()
        }
        self.op, self.sum_dtype = buffer.segment.reduce, buffer.sum_dtype
        self._store = store
        self._is_finite: bool | None = None  # of the values, if this step has looked

    def sum_group(self, out: Array, parts: Sequence[Contribution], sources: Arrays) -> Array:
        base, mean = self.result, self.buffer.mean
        if not parts or self.buffer.extreme:
            out[...] = self.buffer.identity
            for rank, _, streams in parts:
                if streams:
                    candidates = np.empty_like(out)
                    self.buffer.write_change(candidates, self._streamed(rank, sources), base)
                self.combine(out, candidates if streams else self.buffered[rank])
            return out
        self._is_finite = not self.buffer.replaces_infinities or is_finite(base)
        if not self._is_finite:  # there each term is the worker's new value
            _zero_unless_finite(base := base.copy())
        terms: list[kernels.Term] = [
            (
                self._streamed(rank, sources) if streams else self.buffered[rank],
                streams,
                w if mean else 1,
            )
            for rank, w, streams in parts
        ]
        try:
            return kernels.add_changes(out, terms, base)
        except FloatingPointError:
            raise self._store.undefined_sum_in([self.span]) from None

    def combine(self, total: Array, other: Array) -> None:
        if self.buffer.extreme:
            self.buffer.extreme(total, other, out=total)
            return
        try:
            kernels.add(total, other)
        except FloatingPointError:
            raise self._store.undefined_sum_in([self.span]) from None

    def apply(self, total: Array, weight: float, counts: bool = True) -> None:
        """A sum that does not count is the rest of earlier ones, and so holds only changes."""
        was_finite, self._is_finite = self._is_finite, None
        if counts and self.buffer.replaces_infinities and not was_finite:
            _zero_unless_finite(self.result)
        try:
            self.buffer.apply(self.start, total, weight, counts)
        except FloatingPointError:
            raise self._store.undefined_sum_in([self.span]) from None


def _zero_unless_finite(values: Array) -> None:
    if not (finite := np.isfinite(as_real(values))).all():
        as_real(values)[~finite] = 0


class CollectivePiece(Piece):
    """`op` is sum, mean, one of `_UFUNCS`, or copy, for bytes that all but one worker leave at 0.

    With a `root`, only that rank's contribution counts.
    """

    def __init__(
        self,
        op: str,
        slots: dict[int, Array],
        own: tuple[int, int, slice] | None,
        result: Array,
        root: int | None = None,
    ) -> None:
        super().__init__(0, slots, own, result)
        self.root = root
        self.op = op
        self.sum_dtype = sum_dtype(result.dtype, False) if op in ("sum", "mean") else result.dtype

    def sum_group(self, out: Array, parts: Sequence[Contribution], sources: Arrays) -> Array:
        parts = parts if self.root is None else [part for part in parts if part[0] == self.root]
        if not parts:  # they are absent, or lost
            out[...] = identity(out.dtype, self.op)
            return out
        terms = [(self._streamed(rank, sources), False, weight) for rank, weight, _ in parts]
        if self.op not in _UFUNCS:
            return kernels.add_terms(out, terms, out)
        total = terms[0][0]
        for term, _, _ in terms[1:]:
            total = _UFUNCS[self.op](total, term, out=out)
        return total

    def combine(self, total: Array, other: Array) -> None:
        _UFUNCS.get(self.op, np.add)(total, other, out=total)

    def apply(self, total: Array, weight: float) -> None:
        if self.op == "mean":
            np.divide(total, weight, self.result, casting="unsafe")
        else:
            self.result[...] = total
