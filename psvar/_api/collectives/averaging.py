"""`average`: takes a tree's leaves through one exchange."""

import struct
from typing import Any, Generic, TypeVar

import numpy as np

from psvar._api import arguments
from psvar._api.collectives.collective import collective
from psvar._api.collectives.device_averaging import DeviceLeaves
from psvar._api.context import Context, OfJob, beside_overlap, exclusive
from psvar._api.refusals import REFUSED, refuse
from psvar._api.values import flat_arrays, leaves, structure
from psvar._data.dtypes import Array
from psvar._data.tasks import Operands
from psvar._engine.state import Average
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec, Call, Leaf

Tree = TypeVar("Tree")

_FLOAT64, _COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex128)
# Each with the type of its mean.
_NUMBERS = {float: float, int: float, np.float64: np.float64, np.float32: np.float32}


class PendingAverage(Generic[Tree]):
    """An average that runs while its worker computes. Made by `psvar.average(wait=False)`.

    >>> handle = psvar.average({"loss": 0.5}, wait=False)
    >>> handle.wait()
    {'loss': 0.5}
    """

    __module__ = "psvar"

    def __init__(self, context: Context, average: Average, *of_result: Any) -> None:
        self._context = context
        self._average = average
        self._of_result = of_result
        self._averages = context.session.rank.protocol.averages

    def wait(self) -> Tree:
        """Returns the result, and the same one if it is called again.

        >>> psvar.average(np.ones(2), wait=False).wait()
        array([1., 1.])
        """
        if self._of_result:
            if self._averages.done <= self._average.number:
                finish(self, self._average)
            self._result: Tree = _result(self._average, *self._of_result)
            self._of_result = ()
        return self._result


def average(
    context: Context,
    tree: Any,
    weight: Any,
    name: str,
    inplace: bool,
    wait: bool,
    is_optional: bool = False,
) -> tuple[Any, Average]:
    """With `is_optional`, arrays too go on without an absent worker."""
    found: list[Any] = []
    try:
        weight, form = (
            arguments.weight(weight),
            structure.walk(tree, found, leaves.is_array_or_number),
        )
        key = "average", name, form, not inplace, not wait, is_optional
        plan = context.plans.get(key) or context.plans.keep(
            key, _Plan(form, found, name, bool(inplace), bool(wait), is_optional), len(found)
        )
        layout, exchange = plan.known or plan.choose(context, found)
        operands = layout.put(found)
    except REFUSED as error:
        refuse(context, "average", name, error)
    begun = exchange.run(operands, weight)
    kept = tree if inplace else None
    if not wait:
        return PendingAverage(context, begun, layout, found, operands, form, kept), begun
    return _result(begun, layout, found, operands, form, kept), begun


def _result(
    begun: Average, layout: Any, found: list[Any], operands: Operands, form: Any, tree: Any
) -> Any:
    """`tree` is the caller's, if the result goes into that."""
    if begun.refusal:
        raise UsageError(begun.refusal)
    made = layout.get(found, operands, begun.has_weight)
    return structure.build(form, made) if tree is None else tree


class _Plan:
    """For the trees of one structure."""

    def __init__(
        self, form: Any, found: list[Any], name: str, inplace: bool, wait: bool, is_optional: bool
    ) -> None:
        self._paths = structure.paths(form, found, "tree")
        # Workers match leaves by path, whatever the order of their dicts.
        self._order = sorted(range(len(found)), key=self._paths.__getitem__)
        self._call = Call("average", name, "mean", is_optional=is_optional)
        self._inplace, self._wait = inplace, wait
        self._are_numbers = not (inplace or any(getattr(leaf, "ndim", 0) for leaf in found))
        self._may_be_on_device = not self._are_numbers and any(
            leaves.is_tensor(leaf) or structure.is_jax_array(leaf) for leaf in found
        )
        self._on_host: Any = None
        self.known: Any = None  # what `choose` gives, if that is always the same

    def choose(self, context: Context, found: list[Any]) -> Any:
        """How the leaves are laid out, and their exchange."""
        if self._may_be_on_device:
            by_path = dict(zip(self._paths, found, strict=True))
            if on_device := DeviceLeaves.of(context.session, by_path, self._inplace, self._wait):
                return self._with_exchange(context, on_device, on_device.forms)
        self._on_host = self._on_host or self._with_exchange(context, *self._lay_out(found))
        self.known = None if self._may_be_on_device else self._on_host
        return self._on_host

    def _with_exchange(self, context: Context, layout: Any, forms: tuple[Leaf, ...]) -> Any:
        return layout, collective(
            context, self._call._replace(leaves=forms), layout.specs, self._wait
        )

    def _lay_out(self, found: list[Any]) -> tuple[Any, tuple[Leaf, ...]]:
        parts, forms = [], []
        for place in self._order:
            leaf, path = found[place], self._paths[place]
            array = flat_arrays.read(leaf, path)
            is_inexact = leaves.is_inexact(array.dtype)
            final = dtype = array.dtype.newbyteorder("=") if is_inexact else _FLOAT64
            given = leaf.dtype if leaves.is_tensor(leaf) else array.dtype
            if self._are_numbers:  # as an idle worker's 0 must meet another's float32
                given = dtype = _COMPLEX128 if final.kind == "c" else _FLOAT64
            parts.append(flat_arrays.Part(place, path, array.shape, dtype, final))
            forms.append((path, array.shape, leaves.dtype_name(given)))
        if self._wait and self._are_numbers and all(type(leaf) in _NUMBERS for leaf in found):
            return _Numbers(found, self._paths, self._order), tuple(forms)
        return flat_arrays.Arrays(parts, self._inplace, self._wait), tuple(forms)


class _Numbers(flat_arrays.Floats):
    def __init__(self, found: list[Any], paths: list[str], order: list[int]) -> None:
        super().__init__([1] * len(found), order)
        self._paths = paths
        self._kinds = [(n, k) for n, x in enumerate(found) if (k := _NUMBERS[type(x)]) is not float]
        self._operands = Operands(
            dict(enumerate(self.sources)), dict(enumerate(self.results)), are_lasting=True
        )

    def put(self, found: list[Any]) -> Operands:
        try:
            self.pack_into(self.source, 0, *found)
        except struct.error:
            list(map(arguments.as_float, found, self._paths))
            raise
        return self._operands

    def get(self, found: list[Any], operands: Operands, has_weight: bool) -> list[Any]:
        means: list[Any] = self.totals() if has_weight else self.source.tolist()
        for place, kind in self._kinds:
            means[place] = kind(means[place])
        return means


@beside_overlap
def reduce_in_place(owner: OfJob, call: Call, array: Array | DeviceLeaves, wait: bool) -> Average:
    """For a process group: a call that all must make. An array is flat and contiguous."""
    if isinstance(array, DeviceLeaves):
        specs, operands = array.specs, array.operands
    else:
        specs = (ArraySpec(array.size, leaves.dtype_name(array.dtype)),)
        operands = Operands({0: array}, {0: array})
    begun: Average = collective(owner._context, call, specs, wait).run(operands)
    return begun


@beside_overlap
def finish(owner: OfJob, begun: Average) -> None:
    context = owner._context
    context.run(context.session.averages.finish(begun), begun.call.kind, begun.call.name)


@exclusive
def finish_all(owner: OfJob) -> None:
    """Before leaving, which raises nothing: so a mismatch shows even if nobody waits for it."""
    context = owner._context
    context.run(context.session.worker.finish_averages(), "average")
