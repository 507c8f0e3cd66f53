"""`average`: checks a tree, and takes its leaves through one exchange."""

import sys
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from psvar._api import arguments
from psvar._api.collectives.device_averaging import DeviceLeaves
from psvar._api.context import Context, OfJob, beside_overlap, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.values import leaves, scalars
from psvar._api.values.structure import flatten
from psvar._data.dtypes import Array, DType
from psvar._data.tasks import Operands
from psvar._engine.replay import Replay
from psvar._engine.state import Average
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec, Call, Leaf
from psvar._runtime import sites

Tree = TypeVar("Tree")

_FLOAT64 = np.dtype(np.float64)


class _Part(NamedTuple):
    """One leaf on its way through the exchange."""

    leaf: Any
    form: Leaf
    source: Array
    result: Array  # which may be the source
    is_in_leaf: bool  # whether the result is the leaf's own memory
    dtype: DType  # in which it is returned


class HostLeaves:
    def __init__(self, found: dict[str, Any], inplace: bool, wait: bool) -> None:
        leaves.start_copies(found.values())
        self._inplace = inplace
        # Workers match leaves by path, whatever the order of their dicts.
        part = _number if _are_numbers(found, inplace) else _part
        self._parts = parts = [part(found[path], path, inplace, wait) for path in sorted(found)]
        if parts[1:]:
            leaves.refuse_overlap(
                (p.form[0], _address(p), p.result.nbytes) for p in parts if p.is_in_leaf
            )
        self.forms = tuple(part.form for part in parts)
        self.specs = tuple(
            ArraySpec(p.source.size, leaves.dtype_name(p.source.dtype)) for p in parts
        )
        self.operands = Operands(
            {number: part.source.reshape(-1) for number, part in enumerate(parts)},
            {number: part.result.reshape(-1) for number, part in enumerate(parts)},
        )

    def results(self, has_weight: bool) -> dict[str, Any]:
        for part in self._parts if not has_weight else ():
            part.result[...] = part.source
        if not self._inplace:
            return {
                part.form[0]: leaves.like(part.leaf, part.result.astype(part.dtype, copy=False))
                for part in self._parts
            }
        for part in self._parts:
            if not part.is_in_leaf:
                leaves.write(part.leaf, part.result)
            elif leaves.is_tensor(part.leaf):  # or a backward pass would use the new values
                sys.modules["torch"].autograd.graph.increment_version(part.leaf)
        return {}


class Exchange(Generic[Tree]):
    """The arrays of one average, from its beginning to its result."""

    def __init__(self, context: Context, tree: Tree, name: str, inplace: bool, wait: bool) -> None:
        found, self._rebuild = flatten(tree, "tree", leaves.is_array_or_number)
        self._tree, self._inplace = tree, inplace
        on_device = None
        if not _are_numbers(found, inplace):
            on_device = DeviceLeaves.of(context.session, found, inplace, wait)
        self.leaves = on_device or HostLeaves(found, inplace, wait)
        self.call = Call("average", name, "mean", leaves=self.leaves.forms)

    def result(self, has_weight: bool) -> Tree:
        made = self.leaves.results(has_weight)
        tree: Tree = self._tree if self._inplace else self._rebuild(made)
        return tree


class PendingAverage(Generic[Tree]):
    """An average that runs while its worker computes. Made by `psvar.average(wait=False)`.

    >>> handle = psvar.average({"loss": 0.5}, wait=False)
    >>> handle.wait()
    {'loss': 0.5}
    """

    __module__ = "psvar"

    def __init__(self, context: Context, exchange: Exchange[Tree], average: Average) -> None:
        self._context = context
        self._average = average
        self._exchange: Exchange[Tree] | None = exchange
        self._averages = context.session.rank.protocol.averages

    def wait(self) -> Tree:
        """Returns the result, and the same one if it is called again.

        >>> psvar.average(np.ones(2), wait=False).wait()
        array([1., 1.])
        """
        if self._exchange:
            if self._averages.done <= self._average.number:
                finish(self, self._average)
            if self._average.refusal:
                raise UsageError(self._average.refusal)
            self._result = self._exchange.result(self._average.has_weight)
            self._exchange = None
        return self._result


def average(owner: OfJob, tree: Any, weight: Any, name: Any, inplace: bool, wait: bool) -> Any:
    context, name = owner._context, sites.caller_name() if name is None else name
    if not (wait is True and type(name) is str and arguments.is_plain_weight(weight)):
        return average_and_count(owner, tree, weight, name, inplace, wait)[0]
    if type(tree) is np.ndarray:
        replay = context.replays.get((average, name, tree.shape, tree.dtype))
        if replay and tree.flags.carray:
            result = tree if inplace else np.empty_like(tree)
            operands = Operands({0: tree.reshape(-1)}, {0: result.reshape(-1)})
            if _is_made(context.replay(replay, operands, weight)):
                return result
    elif (numbers := context.replays.get((name, scalars.signature(tree)))) and not inplace:
        fits = not context.lock.locked() and numbers.put(tree, 1e308)
        if fits and _is_made(context.replay(numbers.replay, numbers.operands, weight)):
            return numbers.get()
    return average_and_count(owner, tree, weight, name, inplace, wait)[0]


def _is_made(outcome: Average | bool) -> bool:
    if type(outcome) is Average and outcome.refusal:
        raise UsageError(outcome.refusal)
    return outcome is not False


def _remember(context: Context, tree: Any, call: Call, specs: tuple[ArraySpec, ...]) -> None:
    def of_array() -> Replay | None:
        return context.session.averages.replay_of(call, specs)

    def of_numbers() -> scalars.Numbers | None:
        if not (replay := of_array()):
            return None
        numbers = scalars.Numbers(tree, gives_floats=True)
        arrays = (dict(enumerate(each[:, None])) for each in (numbers.source, numbers.result))
        numbers.replay, numbers.operands = replay, Operands(*arrays)
        return numbers

    if (
        type(tree) is np.ndarray
        and tree.ndim
        and leaves.is_inexact(tree.dtype)
        and tree.dtype.isnative
    ):
        context.remember((average, call.name, tree.shape, tree.dtype), of_array)
    elif scalars.are_all(tree):
        context.remember((call.name, scalars.signature(tree)), of_numbers)


@beside_overlap
def average_and_count(
    owner: OfJob, /, tree: Any, weight: Any, name: Any, inplace: bool, wait: bool, **more: bool
) -> tuple[Any, Average]:
    return within_call(owner._context, tree, weight, name, inplace, wait, **more)


def within_call(
    context: Context,
    tree: Any,
    weight: Any,
    name: Any,
    inplace: bool,
    wait: bool,
    is_optional: bool = False,
) -> tuple[Any, Average]:
    name = arguments.name(name)
    with refusing_on_all(context, "average", name):
        weight, exchange = arguments.weight(weight), Exchange(context, tree, name, inplace, wait)
    call, specs = exchange.call._replace(is_optional=is_optional), exchange.leaves.specs
    operands = exchange.leaves.operands
    operation = context.session.averages.average(call, specs, operands, weight, bool(wait))
    begun = context.run(operation, "average", name)
    if not wait:
        return PendingAverage(context, exchange, begun), begun
    if begun.refusal:
        raise UsageError(begun.refusal)
    if not is_optional:
        _remember(context, tree, call, specs)
    return exchange.result(begun.has_weight), begun


@beside_overlap
def reduce_in_place(owner: OfJob, call: Call, array: Array | DeviceLeaves, wait: bool) -> Average:
    """For a process group: a call that all must make. An array is flat and contiguous."""
    if isinstance(array, DeviceLeaves):
        specs, operands = array.specs, array.operands
    else:
        specs = (ArraySpec(array.size, leaves.dtype_name(array.dtype)),)
        operands = Operands({0: array}, {0: array})
    context = owner._context
    return context.run(
        context.session.averages.average(call, specs, operands, 1.0, wait), call.kind
    )


@beside_overlap
def finish(owner: OfJob, begun: Average) -> None:
    context = owner._context
    context.run(context.session.averages.finish(begun), begun.call.kind, begun.call.name)


@exclusive
def finish_all(owner: OfJob) -> None:
    """Before leaving, which raises nothing: so a mismatch shows even if nobody waits for it."""
    context = owner._context
    context.run(context.session.worker.finish_averages(), "average")


def _are_numbers(found: dict[str, Any], inplace: bool) -> bool:
    return not (inplace or any(getattr(leaf, "ndim", 0) for leaf in found.values()))


def _number(leaf: Any, path: str, inplace: bool, wait: bool) -> _Part:
    """In double precision, as an idle worker's 0 must meet another's float32."""
    part = _part(leaf, path, inplace, wait)
    wide = part.source.astype(complex if part.dtype.kind == "c" else float)
    return part._replace(form=(path, (), wide.dtype.name), source=wide, result=wide)


def _part(leaf: Any, path: str, inplace: bool, wait: bool) -> _Part:
    if leaves.is_python_number(leaf):  # as one worker's 0 must meet another's 0.5
        array = np.array(leaf if isinstance(leaf, complex) else arguments.as_float(leaf, path))
    else:
        array = leaves.read_numbers(leaf, path)
    is_inexact = leaves.is_inexact(array.dtype)
    if inplace and not (is_inexact and _is_writable(leaf, array)):
        raise UsageError(
            f"inplace=True needs writable ndarrays or tensors of floats, and leaf {path!r} is "
            "none. Leave inplace out, and use the result."
        )
    dtype = array.dtype.newbyteorder("=") if is_inexact else _FLOAT64
    is_usable = array.flags.c_contiguous and array.flags.aligned and array.dtype == dtype
    source = array if is_usable else np.array(array, dtype, order="C")
    form = (
        path,
        array.shape,
        leaves.dtype_name(leaf.dtype if leaves.is_tensor(leaf) else array.dtype),
    )
    if inplace or source is not array:
        return _Part(
            leaf, form, source, source, source is array and leaves.is_in(leaf, array), dtype
        )
    if not wait:  # the caller may change its array meanwhile
        return _Part(leaf, form, copy := source.copy(), copy, False, dtype)
    return _Part(leaf, form, source, np.empty(array.shape, dtype), False, dtype)


def _is_writable(leaf: Any, array: Array) -> bool:
    return array.flags.writeable and (isinstance(leaf, np.ndarray) or leaves.is_tensor(leaf))


def _address(part: _Part) -> int:
    leaf = part.leaf
    return int(leaf.data_ptr() if leaves.is_tensor(leaf) else leaf.__array_interface__["data"][0])
