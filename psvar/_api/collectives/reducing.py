"""`allreduce`: a tree's numbers travel with the barrier, and its arrays in one exchange."""

import contextlib
import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from psvar._api import arguments
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.values import leaves, scalars
from psvar._api.values.structure import flatten
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.tasks import Operands
from psvar._engine import replay
from psvar._engine.worker import Outcome
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec, Call, Leaf, Operation
from psvar._protocol.collectives import NUMBER_OPS
from psvar._protocol.events import Enter

_INT64 = np.dtype(np.int64)
_NUMBERS = float, int, np.bool_, numbers.Complex
_EXACT_INTEGERS = 2**53 >> 20  # float64 holds the sum of a million of them


def allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    if type(op) is not str:
        return _allreduce(owner, x, op, name)
    if type(x) is np.ndarray:
        found = context.replays.get((name, op, x.shape, x.dtype))
        if found and x.flags.carray and not _may_wrap(context, x, op):
            source = x.astype(_result_dtype(x.dtype, op), copy=False)
            result = np.empty_like(source)
            operands = Operands({0: source.reshape(-1)}, {0: result.reshape(-1)})
            if outcome := context.replay(found, operands):
                if outcome is not True:
                    _refuse_wrapped(owner, name, operands, outcome)
                return result
    elif (numbers := context.replays.get((name, op, scalars.signature(x)))) is not None:
        fits = not context.lock.locked() and numbers.put(x, _EXACT_INTEGERS)
        if fits and (outcome := context.replay(numbers.replay, numbers.operands)):
            has_won = outcome is True or outcome.value is None
            return numbers.get() if has_won else _Tree(x, op).result({}, outcome)
    return _allreduce(owner, x, op, name)


@exclusive
def _allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    with refusing_on_all(context, "allreduce", name):
        tree = _Tree(x, op)
        results = {path: np.empty(each.shape, each.dtype) for path, each in tree.sources.items()}
    call = Call("allreduce", name, op, leaves=tree.forms)
    may_wrap = any(_may_wrap(context, source, op) for source in tree.sources.values())
    values = (*tree.scalars, may_wrap) if tree.scalars or may_wrap else None
    operands = Operands(_numbered(tree.sources), _numbered(results))
    outcome = _exchange(context, call, values, operands)
    _refuse_wrapped_within(context, name, operands, outcome)
    if type(x) is np.ndarray and x.dtype.isnative:
        context.remember((name, op, x.shape, x.dtype), lambda: _replay(context, call, operands))
    elif scalars.are_all(x):
        context.remember((name, op, scalars.signature(x)), lambda: _of_numbers(context, call, x))
    return tree.result(results, outcome)


def _replay(context: Context, call: Call, operands: Operands) -> replay.Replay | None:
    session, specs = context.session, _specs(operands)
    return replay.of_vote(
        session.rank,
        Enter(call, 0, None, specs),
        lambda operands, _: session.worker.collective(call, None, specs, operands),
    )


def _of_numbers(context: Context, call: Call, x: Any) -> scalars.Numbers | None:
    """They are voted on as floats, by workers that all give the same kinds of number."""
    session, numbers = context.session, scalars.Numbers(x, gives_floats=call.op == "mean")
    numbers.operands = operands = Operands({0: numbers.source}, {0: numbers.result})
    kinds = [int if kind is int else float for kind in numbers.given]
    ballot, specs = call._replace(dtype=repr(kinds)), _specs(operands)

    def usual(operands: Operands, _: float) -> Operation[Outcome]:
        values = (kind(each) for kind, each in zip(kinds, operands.sources[0], strict=True))
        return session.worker.collective(call, (*values, False), specs, operands, ballot)

    if not (found := replay.of_vote(session.rank, Enter(call, 0, None, specs, ballot), usual)):
        return None
    numbers.replay = found
    return numbers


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

    def result(self, arrays: Mapping[str, Array], outcome: Outcome) -> Any:
        made, totals = {}, iter(outcome.value or ())
        if self._op == "mean":
            totals = (total / outcome.present.bit_count() for total in totals)
        for path, leaf in self._leaves.items():
            if path in arrays:
                made[path] = leaves.like(leaf, arrays[path])
            elif _is_number(leaf):
                made[path] = self._like(leaf, next(totals))
            else:
                own = itertools.islice(totals, len(leaf))
                made[path] = type(leaf)(own if _are_floats(leaf) else map(self._like, leaf, own))
        return self._rebuild(made)

    def _add(self, path: str, leaf: Any) -> Leaf:
        if (is_one := _is_number(leaf)) or type(leaf) in (list, tuple):
            given = [leaf] if is_one else leaf
            self.scalars += given if _are_floats(given) else (self._plain(x, path) for x in given)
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
    return isinstance(node, _NUMBERS)


def _are_floats(items: Any) -> bool:
    return {float}.issuperset(map(type, items))


def _is_leaf(node: Any) -> bool:
    if type(node) in (list, tuple):
        return _are_floats(node) or all(map(_is_number, node))
    return _is_number(node) or leaves.is_array_or_number(node)


def _numbered(arrays: Mapping[str, Array]) -> dict[int, Array]:
    return {number: array.reshape(-1) for number, array in enumerate(arrays.values())}


def _specs(operands: Operands) -> tuple[ArraySpec, ...]:
    sources = operands.sources.values()
    return tuple(ArraySpec(each.size, leaves.dtype_name(each.dtype)) for each in sources)


def _exchange(context: Context, call: Call, values: object, operands: Operands) -> Outcome:
    operation = context.session.worker.collective(call, values, _specs(operands), operands)
    return context.run(operation, call.kind, call.name)


def _result_dtype(dtype: DType, op: str) -> DType:
    if op in ("min", "max") or dtype.kind not in "biu":
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return _INT64 if dtype.itemsize < 8 else dtype


def _may_wrap(context: Context, array: Array, op: str) -> bool:
    """Whether the sum would, if every worker gave as much."""
    if op != "sum" or array.dtype.kind not in "iu" or array.itemsize < 8 or not array.size:
        return False
    largest = max(int(array.max()), -int(array.min()))
    return largest * len(context.session.membership.workers) >= 2**63


@exclusive
def _refuse_wrapped(owner: OfJob, name: str, operands: Operands, outcome: Outcome) -> None:
    _refuse_wrapped_within(owner._context, name, operands, outcome)


def _refuse_wrapped_within(
    context: Context, name: str, operands: Operands, outcome: Outcome
) -> None:
    """Sums the upper halves alone. The lower ones carry less than 1 for each worker."""
    if not (outcome.value and outcome.value[-1]):
        return
    sums = {n: each for n, each in operands.destinations.items() if each.dtype.kind in "iu"}
    halves = dict(enumerate((operands.sources[n] >> 32).astype(_INT64) for n in sums))
    totals = {number: np.empty_like(half) for number, half in halves.items()}
    _exchange(context, Call("allreduce", name, "sum"), None, Operands(halves, totals))
    for result, total in zip(sums.values(), totals.values(), strict=True):
        carried = (result >> 32).astype(_INT64) - total
        if ((carried < 0) | (carried >= outcome.present.bit_count())).any():
            raise UsageError(
                f"the sum of this allreduce does not fit {result.dtype}. Pass floats, or Python "
                "integers, which have no limit."
            )
