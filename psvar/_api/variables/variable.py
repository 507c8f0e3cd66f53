"""The shared variable, as users hold it."""

import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

from psvar._api import arguments
from psvar._api.context import Context, beside_overlap, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.values import labels
from psvar._api.values.convertible import PLAIN, axes_of, check_convertible
from psvar._api.variables import checks, syncing
from psvar._data import arithmetic
from psvar._data.dtypes import Array, DType


def _unwrapped(x: Any) -> Any:
    if type(x) is not tuple and type(x) is not list:
        return x._value if isinstance(x, SharedVariable) else x
    return type(x)([item if type(item) in PLAIN else _unwrapped(item) for item in x])


def _in_place(ufunc: np.ufunc) -> Callable[["SharedVariable", Any], Any]:
    """numpy's way round through `__array_ufunc__` takes several times as long as a small sum."""

    def operate(variable: "SharedVariable", operand: Any) -> Any:
        if type(operand) not in PLAIN:
            return ufunc(variable, operand, out=(variable,))
        ufunc(array := variable._value, operand, array)
        variable._twin_among = 0
        return variable

    return operate


def _is_assigning(frame: FrameType | None) -> bool:
    code = frame.f_code.co_code[frame.f_lasti] if frame else 0
    return dis.opname[code].startswith("STORE_")


class SharedVariable(NDArrayOperatorsMixin):
    """An array with a copy on every worker. Made by `psvar.shared`.

    Change it in place (`W -= d`, `W[i] = x`). Any other arithmetic gives a plain array.

    >>> W = psvar.shared(np.zeros(2), "W")
    >>> W -= 0.5
    >>> W * 2
    array([-1., -1.])
    >>> W.sync()
    """

    __module__ = "psvar"
    __slots__ = ("_context", "_lent", "_name", "_twin_among", "_value")

    def __init__(self, context: Context, name: str, value: Array) -> None:
        self._context = context
        self._name = name
        self._value = value
        # If arithmetic has just made a plain array of its shape: how many variables there were.
        self._twin_among = 0
        self._lent: Callable[[], Array | None] | None = None  # see `storage.py`

    def __del__(self) -> None:
        # `W = W - d` ends it in the assignment. The end of a function that has only read it is no
        # mistake, and nor is a new variable in its place.
        has_twin = self._twin_among == len(self._context.declared.copies) > 0
        if has_twin and _is_assigning(sys._getframe().f_back):
            self._context.rebound.append(self._name)

    @property
    def name(self) -> str:
        return self._name

    @property
    def value(self) -> Array:
        """The local array. Pulls write into it, and assigning to this copies into it."""
        self._twin_among = 0  # as `W = W.value` is no mistake
        return self._value

    @value.setter
    def value(self, x: ArrayLike) -> None:
        if x is not self._value:  # as after `W.value += d`
            label = f"variable {self._name!r}"
            array = arguments.fitting(x, self.shape, self.dtype, "the new value", label)
            self._note_operand(x)
            self._value[...], self._twin_among = array, 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @exclusive
    def sync(self, *, weight: float | None = None, barrier: bool = False) -> None:
        """The same as `psvar.sync(self)`, which describes `weight` and `barrier`.

        >>> W = psvar.shared(np.zeros(2), "W")
        >>> W += 1
        >>> W.sync()
        """
        syncing.sync(self._context, (self._name,), weight, barrier, True)

    @exclusive
    def push(self, delta: ArrayLike | None = None, *, grad: ArrayLike | None = None) -> None:
        """Sends a change to the servers. Leaves the local array alone, and ends no step.

        Args:
            delta: What to add, in the variable's shape.
            grad: In place of `delta`, a gradient for the variable's optimizer.

        >>> W = psvar.shared(np.zeros(2), "W")
        >>> W.push([1, 2])
        >>> W.value
        array([0., 0.])
        >>> W.pull()
        array([1., 2.])
        """
        context, session = self._context, self._context.session
        copy = context.declared.copies[self._name]
        change = arguments.change(delta, grad, copy.value.shape, copy.buffer.dtype, copy.spec)
        if type(given := grad if delta is None else delta) is not np.ndarray:
            labels.check(context, copy.spec, given)
        if copy.is_narrow:
            checks.check_change_fits(session, copy, change)
        if session.options.check_finite:
            rounded = (part.astype(copy.buffer.dtype) for (part,) in arithmetic.blocks(change))
            checks.check_finite(session, copy.spec, rounded)
        context.run(session.worker.push(copy, change), "push", self._name)

    @exclusive
    def pull(self) -> Array:
        """Overwrites the local array, unsynced changes included, and returns it.

        If this worker has pushed the variable in the open step, this first ends the step.

        >>> W = psvar.shared(np.zeros(2), "W")
        >>> W += 1
        >>> W.pull()
        array([0., 0.])
        """
        context, selection = self._context, self._context.declared.select((self._name,))
        context.run(context.session.worker.pull(selection), "pull", self._name)
        context.declared.after_pull(selection)
        return self.value

    @exclusive
    def assign(self, x: ArrayLike | None, root: int = 0) -> None:
        """A barrier that sets the value everywhere to the `x` of worker `root`.

        >>> W = psvar.shared(np.zeros(2), "W")
        >>> W.assign([3, 4])
        >>> W.value
        array([3., 4.])
        """
        context, session = self._context, self._context.session
        copy, array = context.declared.copies[self._name], None
        with refusing_on_all(context, "assign", self._name):
            root = arguments.root(root, len(session.membership.workers))
            if root == session.worker.id:
                array = arguments.fitting(
                    x, copy.value.shape, copy.value.dtype, "x", copy.spec.label
                )
                labels.check(context, copy.spec, x)
        context.run(session.worker.assign(copy, array, root), "assign", self._name)
        context.declared.after_pull(context.declared.select((self._name,)))

    def _note_operand(self, x: Any) -> None:
        """Of a write to the local array."""
        if type(x) not in PLAIN and axes_of(x) and x.shape == self.shape and self._context.is_live:
            self._check_labels(x)

    @beside_overlap
    def _check_labels(self, x: Any) -> None:
        labels.check(self._context, self._context.declared.copies[self._name].spec, x)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._value, attribute)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is None:
            return np.asarray(self._value, dtype)
        return np.array(self._value, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = options.get("out", ())
        for operand in inputs if targets else ():
            if type(operand) not in PLAIN and not isinstance(
                operand, np.ma.MaskedArray | list | tuple
            ):
                check_convertible(operand, f"the change of variable {self._name!r}")
                if targets[0] is self:
                    self._note_operand(operand)
        for name, option in options.items():
            options[name] = _unwrapped(option)
        result = getattr(ufunc, method)(*_unwrapped(inputs), **options)
        for each in targets or inputs:
            if isinstance(each, SharedVariable) and getattr(result, "shape", None) == each.shape:
                each._twin_among = 0 if targets else len(each._context.declared.copies)
        # `W += d` must leave W bound to the variable.
        return targets[0] if len(targets) == 1 else result

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.true_divide)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        options = {name: _unwrapped(option) for name, option in options.items()}
        # The implementation itself: a variable in some other container would dispatch here again.
        return getattr(function, "_implementation", function)(*_unwrapped(args), **options)

    def __getitem__(self, index: Any) -> Any:
        return self._value[index]

    def __setitem__(self, index: Any, x: ArrayLike) -> None:
        self._note_operand(x)
        self._value[index], self._twin_among = x, 0

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._value)

    def __contains__(self, item: object) -> bool:
        return item in self._value

    def __index__(self) -> int:
        return self._value.__index__()

    def __bool__(self) -> bool:
        return bool(self._value)

    def __int__(self) -> int:
        return int(self._value)

    def __float__(self) -> float:
        return float(self._value)

    def __complex__(self) -> complex:
        return complex(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __str__(self) -> str:
        return str(self._value)

    def __repr__(self) -> str:
        return f"psvar.shared({self._value!r}, name={self._name!r})"

    def __reduce__(self) -> Any:
        """A pickled or copied variable is a plain array: it belongs to no job."""
        return np.array, (self._value,)
