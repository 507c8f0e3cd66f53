"""`allreduce`: a tree's numbers travel with the barrier, and its arrays in one exchange."""

import contextlib
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psvar._api import arguments, leaves
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.structure import flatten
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.tasks import Operands
from psvar._engine.worker import Outcome
from psvar._errors import UsageError, callers_own
from psvar._protocol.calls import ArraySpec, Call, Leaf
from psvar._protocol.collectives import NUMBER_OPS

_INT64 = np.dtype(np.int64)


def allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    is_plain = type(x) is np.ndarray and type(op) is str and x.flags.carray
    if is_plain and context.repeatable and not _may_wrap(context, x, op):
        result = np.empty_like(x)
        operands = Operands({0: x.reshape(-1)}, {0: result.reshape(-1)})
        if context.replay((name, op, x.shape, x.dtype), operands):
            return result
    return _allreduce(owner, x, op, name)


@exclusive
def _allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    with refusing_on_all(context, "allreduce", name):
        tree = _Tree(x, op)
        results = {path: np.empty(each.shape, each.dtype) for path, each in tree.sources.items()}
    call, scalars = Call("allreduce", name, op, leaves=tree.forms), tree.scalars
    may_wrap = any(_may_wrap(context, source, op) for source in tree.sources.values())
    values = (*scalars, may_wrap) if scalars or may_wrap else None

    def reduce(operands: Operands) -> Outcome:
        outcome = _exchange(context, call, values, operands)
        if outcome.value and outcome.value[-1]:
            _refuse_wrapped(context, name, operands, outcome.present.bit_count())
        return outcome

    outcome = reduce(Operands(_numbered(tree.sources), _numbered(results)))
    if type(x) is np.ndarray and x.dtype == results["x"].dtype:
        context.allow_replay((name, op, x.shape, x.dtype), reduce)
    totals = (outcome.value or ())[: len(scalars)]
    if op == "mean":
        totals = [total / outcome.present.bit_count() for total in totals]
    return tree.result(results, iter(totals))


class _Tree:
    """A list of numbers counts as one leaf, as it may be long."""

    def __init__(self, x: Any, op: str) -> None:
        if not isinstance(op, str) or op not in NUMBER_OPS:
            raise UsageError(f"op={op!r} is not known. Use 'sum', 'mean', 'min' or 'max'.")
        found, self._rebuild = flatten(x, "x", _is_leaf)
        self._op, self._leaves = op, dict(sorted(found.items()))
        self.scalars: list[Any] = []
        self.sources: dict[str, Array] = {}
        self.forms = tuple(itertools.starmap(self._add, self._leaves.items()))

    def result(self, arrays: Mapping[str, Array], totals: Iterator[Any]) -> Any:
        made = {}
        for path, leaf in self._leaves.items():
            if path in arrays:
                made[path] = leaves.like(leaf, arrays[path])
            elif _is_number(leaf):
                made[path] = self._like(leaf, next(totals))
            else:
                made[path] = type(leaf)(self._like(each, next(totals)) for each in leaf)
        return self._rebuild(made)

    def _add(self, path: str, leaf: Any) -> Leaf:
        if (is_one := _is_number(leaf)) or type(leaf) in (list, tuple):
            self.scalars += (self._plain(each, path) for each in ([leaf] if is_one else leaf))
            return path, () if is_one else (len(leaf),), "number"
        array = leaves.read_numbers(leaf, path)
        self._refuse_complex(array.dtype.kind == "c", path)
        dtype = _result_dtype(dtype_named(leaves.dtype_name(array.dtype)), self._op)
        self.sources[path] = np.require(array, dtype, ["C", "A"])
        return (
            path,
            array.shape,
            leaves.dtype_name(leaf.dtype if leaves.is_tensor(leaf) else array.dtype),
        )

    def _plain(self, x: Any, path: str) -> Any:
        """A subclass could not be unpickled on a rank that has not defined it."""
        if type(x) is float:
            return x
        if isinstance(x, bool | np.bool_):
            return bool(x)
        if isinstance(x, numbers.Integral):
            if self._op == "mean":
                arguments.as_float(x, path)
            return int(x)
        self._refuse_complex(not isinstance(x, numbers.Real), path)
        return float(x) if isinstance(x, numbers.Real) else complex(x)

    def _refuse_complex(self, is_complex: bool, path: str) -> None:
        if is_complex and self._op in ("min", "max"):
            raise UsageError(
                f"op={self._op!r} has no meaning for the complex {path}. Reduce its abs instead."
            )

    def _like(self, leaf: Any, total: Any) -> Any:
        """It stays as it is where the leaf's type cannot hold it, as after another's float."""
        if not isinstance(leaf, np.generic):
            return total
        dtype = _result_dtype(leaf.dtype, self._op)
        with contextlib.suppress(OverflowError, TypeError, ValueError), np.errstate(all="ignore"):
            own = dtype.type(total)
            if own == total or (dtype.kind in "fc" and np.isfinite(own)) or total != total:
                return own
        return total


def _is_number(node: Any) -> bool:
    return isinstance(node, float | int | np.bool_ | numbers.Complex)


def _is_leaf(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_is_number, node))
    return _is_number(node) or leaves.is_array_or_number(node)


def _numbered(arrays: Mapping[str, Array]) -> dict[int, Array]:
    return {number: array.reshape(-1) for number, array in enumerate(arrays.values())}


def _exchange(context: Context, call: Call, values: object, operands: Operands) -> Outcome:
    sources = operands.sources.values()
    specs = tuple(ArraySpec(each.size, leaves.dtype_name(each.dtype)) for each in sources)
    operation = context.session.worker.collective(call, values, specs, operands)
    return context.run(operation, call.kind, call.name)


def _result_dtype(dtype: DType, op: str) -> DType:
    if op in ("min", "max") or dtype.kind not in "biu":
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return _INT64 if dtype.itemsize < 8 else dtype


def _may_wrap(context: Context, array: Array, op: str) -> bool:
    """Whether the sum would, if every worker gave as much."""
    if op != "sum" or array.dtype.kind not in "iu" or not array.size:
        return False
    largest = max(int(array.max()), -int(array.min()))
    return largest * len(context.session.membership.workers) >= 2**63


def _refuse_wrapped(context: Context, name: str, operands: Operands, workers: int) -> None:
    """Sums the upper halves alone. The lower ones carry less than 1 for each worker."""
    sums = {n: each for n, each in operands.destinations.items() if each.dtype.kind in "iu"}
    halves = dict(enumerate((operands.sources[n] >> 32).astype(_INT64) for n in sums))
    totals = {number: np.empty_like(half) for number, half in halves.items()}
    _exchange(context, Call("allreduce", name, "sum"), None, Operands(halves, totals))
    for result, total in zip(sums.values(), totals.values(), strict=True):
        carried = (result >> 32).astype(_INT64) - total
        if ((carried < 0) | (carried >= workers)).any():
            error = UsageError(
                f"the sum of this allreduce does not fit {result.dtype}. Pass floats, or Python "
                "integers, which have no limit."
            )
            raise callers_own(error)
