"""`allreduce`: a tree's arrays and numbers travel in one exchange.

Numbers are combined as floats. Each has a code beside it, which tells the result's type. A worker
whose values need a closer look sends a NaN among its codes, and so all make a further call.
"""

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from psvar._api import arguments
from psvar._api.collectives import broadcasting
from psvar._api.collectives.collective import collective
from psvar._api.context import Context
from psvar._api.refusals import REFUSED, refuse
from psvar._api.values import flat_arrays, leaves, structure
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.tasks import Operands
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec, Call, Leaf

_INT64 = np.dtype(np.int64)
_NUMBERS = float, int, np.bool_, numbers.Complex
_BOOL, _INT, _FLOAT = 1.0, 2.0, 2.0**30  # codes. No sum of the lower two reaches the third.


def _add(a: Any, b: Any) -> Any:
    try:
        return a + b
    except OverflowError:  # an int beyond all floats has met one
        return math.inf if (a if isinstance(a, int) else b) > 0 else -math.inf


_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": _add,
    "mean": _add,
    "min": lambda a, b: a if a != a or a <= b else b,  # a NaN wins, as in numpy
    "max": lambda a, b: a if a != a or a >= b else b,
}


def allreduce(context: Context, x: Any, op: str, name: str) -> Any:
    found: list[Any] = []
    try:
        if not (isinstance(op, str) and op in _OPS):
            raise UsageError(f"op={op!r} is not known. Use 'sum', 'mean', 'min' or 'max'.")
        key = "allreduce", name, op, (form := structure.walk(x, found, _is_leaf))
        if not (plan := context.plans.get(key)):
            plan = _Plan(context, structure.paths(form, found, "x"), found, str(op), name)
            context.plans.keep(key, plan, len(found), 200 * len(plan.types))
        operands = plan.put(found)
    except REFUSED as error:
        refuse(context, "allreduce", name, error)
    present = plan.exchange.run(operands).present
    return structure.build(form, plan.get(found, operands, present))


class _Plan:
    """For the trees of one structure. A list of numbers counts as one leaf, as it may be long."""

    def __init__(
        self, context: Context, paths: list[str], found: list[Any], op: str, name: str
    ) -> None:
        self._context, self._op, self._name = context, op, name
        self._workers = len(context.session.membership.workers)
        self._limit = 2**53 // self._workers  # below which float64 holds any sum of integers
        order = sorted(range(len(found)), key=paths.__getitem__)
        # For each leaf that has numbers: its place, and how many if it is a list.
        self._places = {
            place: None if _is_number(leaf) else len(leaf)
            for place, leaf in enumerate(found)
            if _is_number(leaf) or type(leaf) in (list, tuple)
        }
        self._is_flat = list(self._places.values()) == [None] * len(found)
        parts: list[flat_arrays.Part] = []
        forms = tuple(self._form(place, found[place], paths[place], parts) for place in order)
        self._arrays = flat_arrays.Arrays(parts)
        self._wide = [  # the sums that may wrap
            number
            for number, (_, _, dtype) in enumerate(f for f in forms if f[2] != "number")
            if op == "sum" and dtype in ("int64", "uint64")
        ]
        self._lay_out_numbers(found, paths, [place for place in order if place in self._places])
        specs = self._arrays.specs + self._floats.specs + (ArraySpec(len(self._codes), "float64"),)
        self._has_codes = bool(self._places or self._wide or not parts)
        call = Call("allreduce", name, op, leaves=forms)
        self.exchange = collective(context, call, specs if self._has_codes else specs[:-1])

    def _form(self, place: int, leaf: Any, path: str, parts: list[flat_arrays.Part]) -> Leaf:
        if place in self._places:
            return path, () if _is_number(leaf) else (len(leaf),), "number"
        array = leaves.read_numbers(leaf, path)
        self._refuse_complex(array.dtype.kind == "c", path)
        dtype = _result_dtype(dtype_named(leaves.dtype_name(array.dtype)), self._op)
        parts.append(flat_arrays.Part(place, path, array.shape, dtype, dtype))
        given = leaf.dtype if leaves.is_tensor(leaf) else array.dtype
        return path, array.shape, leaves.dtype_name(given)

    def _lay_out_numbers(self, found: list[Any], paths: list[str], order: list[int]) -> None:
        counts = [1 if (n := self._places.get(p, 0)) is None else n for p in range(len(found))]
        self._floats = floats = flat_arrays.Floats(counts, order)
        self.types = list(map(type, self._numbers_of(found)))
        self._paths = [
            path for path, count in zip(paths, counts, strict=True) for _ in range(count)
        ]
        codes = list(map(_code, self.types))
        for path, code in zip(self._paths, codes, strict=True):
            self._refuse_complex(code != code, path)
        self._integers = [at for at, code in enumerate(codes) if code == _INT]
        self._is_complex = any(map(math.isnan, codes))
        starts = list(itertools.accumulate(counts, initial=0))
        self._by_path = [at for place in order for at in range(starts[place], starts[place + 1])]
        sign = -1 if self._op == "min" else 1  # so that the highest code wins
        self._codes = sign * np.array([*(codes[at] for at in self._by_path), 0.0])
        self._verdict, self._flag = np.zeros_like(self._codes), self._codes[-1:].data
        self._seen = b""  # the last verdict, and the types that came of it:
        self._kinds: list[tuple[int, Callable[[Any], Any]]] = []
        first = len(self._arrays.specs)
        sources, results = [*floats.sources, self._codes], [*floats.results, self._verdict]
        self._operands = Operands(
            dict(enumerate(sources, first)), dict(enumerate(results, first)), are_lasting=True
        )

    def put(self, found: list[Any]) -> Operands:
        given = found if self._is_flat else self._numbers_of(found)
        is_plain = not self._is_complex
        for at in self._integers:
            if not -self._limit < int(given[at]) < self._limit:
                is_plain = False
                if self._op == "mean":
                    arguments.as_float(given[at], self._paths[at])
        if is_plain:
            self._floats.pack_into(self._floats.source, 0, *given)
        operands = self._operands
        if self._arrays.specs:
            operands = self._arrays.put(found)
            if not self._has_codes:
                return operands
            is_plain &= not any(self._may_wrap(operands.sources[n]) for n in self._wide)
            own = self._operands
            operands = Operands(
                {**operands.sources, **own.sources}, {**operands.destinations, **own.destinations}
            )
        self._flag[0] = 0.0 if is_plain else math.nan
        return operands

    def get(self, found: list[Any], operands: Operands, present: int) -> list[Any]:
        if not self._has_codes:
            return self._arrays.get(found, operands)
        totals: list[Any] = self._floats.totals()
        if self._verdict.tobytes() != self._seen:
            if math.isnan(self._verdict[-1]):
                totals = self._look_closer(found, operands, present)
                return self._leaves(found, operands, totals)
            self._learn_types()
        for at, kind in self._kinds:
            totals[at] = kind(totals[at])
        return totals if self._is_flat else self._leaves(found, operands, totals)

    def _leaves(self, found: list[Any], operands: Operands, totals: list[Any]) -> list[Any]:
        each = iter(totals)
        for place, count in self._places.items():
            kind = type(found[place])
            found[place] = next(each) if count is None else kind(itertools.islice(each, count))
        return self._arrays.get(found, operands)

    def _numbers_of(self, found: list[Any]) -> list[Any]:
        given: list[Any] = []
        for place, count in self._places.items():
            given += [found[place]] if count is None else found[place]
        return given

    def _learn_types(self) -> None:
        self._seen, self._kinds = self._verdict.tobytes(), []
        for at, code in zip(self._by_path, abs(self._verdict).tolist(), strict=False):
            if self._op != "mean" and code < _FLOAT:
                self._kinds.append((at, bool if code == _BOOL and self._op != "sum" else int))
            if self.types[at] is np.float64:
                self._kinds.append((at, np.float64))
            elif issubclass(self.types[at], np.generic):
                self._kinds.append((at, functools.partial(self._like, self.types[at])))

    def _look_closer(self, found: list[Any], operands: Operands, present: int) -> list[Any]:
        """Returns the numbers' results, as Python gives them."""
        if self._wide:
            self._refuse_wrapped(operands, present)
        given = self._numbers_of(found)
        own = [_plain(given[at]) for at in self._by_path]
        rows = list(filter(None, broadcasting.allgather(self._context, own, self._name)))
        for at, column in zip(self._by_path, zip(*rows, strict=True), strict=True):
            total = functools.reduce(_OPS[self._op], column)
            given[at] = self._like(
                self.types[at], total / len(rows) if self._op == "mean" else total
            )
        return given

    def _like(self, kind: type, total: Any) -> Any:
        """It stays as it is where the leaf's type cannot hold it, as after another's float."""
        if not issubclass(kind, np.generic):
            return total
        dtype = _result_dtype(np.dtype(kind), self._op)
        with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
            own = dtype.type(total)
            if own == total or (dtype.kind in "fc" and np.isfinite(own)) or total != total:
                return own
        return total

    def _may_wrap(self, array: Array) -> bool:
        """Whether the sum would, if every worker gave as much."""
        largest = max(int(array.max(initial=0)), -int(array.min(initial=0)))
        return largest * self._workers >= 2**63

    def _refuse_wrapped(self, operands: Operands, present: int) -> None:
        """Sums the upper halves alone. The lower ones carry less than 1 for each worker."""
        halves = dict(enumerate((operands.sources[n] >> 32).astype(_INT64) for n in self._wide))
        totals = {number: np.empty_like(half) for number, half in halves.items()}
        specs = tuple(ArraySpec(half.size, "int64") for half in halves.values())
        call = Call("allreduce", self._name, "sum")
        collective(self._context, call, specs).run(Operands(halves, totals))
        for number, total in zip(self._wide, totals.values(), strict=True):
            carried = ((result := operands.destinations[number]) >> 32).astype(_INT64) - total
            if ((carried < 0) | (carried >= present.bit_count())).any():
                raise UsageError(
                    f"the sum of this allreduce does not fit {result.dtype}. Pass floats, or "
                    "Python integers, which have no limit."
                )

    def _refuse_complex(self, is_complex: bool, path: str) -> None:
        if is_complex and self._op in ("min", "max"):
            raise UsageError(
                f"op={self._op!r} has no meaning for the complex {path}. Reduce its abs instead."
            )


@functools.cache
def _code(kind: Any) -> float:
    if issubclass(kind, bool | np.bool_):
        return _BOOL
    is_real = issubclass(kind, numbers.Real)
    return _INT if issubclass(kind, numbers.Integral) else _FLOAT if is_real else math.nan


def _plain(x: Any) -> Any:
    """A subclass could not be unpickled on a rank that has not defined it."""
    return {_BOOL: bool, _INT: int, _FLOAT: float}.get(_code(x.__class__), complex)(x)


def _is_number(node: Any) -> bool:
    return isinstance(node, _NUMBERS)


def _is_leaf(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(issubclass(kind, _NUMBERS) for kind in set(map(type, node)))
    return leaves.is_array_or_number(node) or _is_number(node)


def _result_dtype(dtype: DType, op: str) -> DType:
    if op in ("min", "max") or dtype.kind not in "biu":
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return _INT64 if dtype.itemsize < 8 else dtype
