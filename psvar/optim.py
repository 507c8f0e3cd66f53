"""Update rules that run on the servers, and schedules for their learning rate.

Pass a rule as `optimizer=` to `psvar.shared` or `psvar.table`. In the equations, w is the value, g
the gradient, and t the number of the update, from 1. State starts at zero. Any `lr` is a number or
a schedule: a function from the number of earlier updates to the next rate.
"""

import abc
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np

from psvar._data import registry
from psvar._data.compiled_rules import CompiledRule, RuleKind
from psvar._data.dtypes import Array
from psvar._errors import UsageError

__all__ = [
    "FTRL", "SGD", "Adagrad", "Adam", "AdamW", "CosineDecay", "DelayCompensation", "LinearDecay",
    "Optimizer", "RowAdagrad", "register",
]  # fmt: skip

# A number, or a schedule: it gets the number of updates so far, and returns the next one's rate.
_Rate = float | Callable[[int], float]
_Definition = TypeVar("_Definition", bound=Callable[..., Any])


def register(name: str, definition: _Definition) -> _Definition:
    """Gives a `name` to a rule's class or a schedule that cannot be imported, such as a lambda.

    Call it on every rank, before `psvar.init`. Returns `definition`.

    >>> halving = psvar.optim.register("halving", lambda updates: 0.1 * 0.5 ** (updates // 100))
    >>> rule = psvar.optim.SGD(halving)
    """
    if not isinstance(name, str) or not name or not callable(definition):
        raise UsageError("register takes a name, and then a class or function.")
    registry.REGISTERED[name] = definition
    return definition


def _check(
    owner: object, name: str, value: Any, below: float = math.inf, zero: bool = True
) -> None:
    is_float = isinstance(value, numbers.Real) and value < 2**1023
    if not is_float or not 0 <= float(value) < below or not (zero or value):
        bounds = ("0 or more" if zero else "above 0") + (f", below {below}" if below == 1 else "")
        raise UsageError(
            f"{type(owner).__name__}: {name}={value!r} is not valid. Pass a number, {bounds}."
        )


def _check_all(owner: object, *names: str) -> None:
    for name in names:
        if not (name == "lr" and callable(getattr(owner, name))):
            _check(owner, name, getattr(owner, name))


class Optimizer(abc.ABC):
    """The base of all rules. For one of your own, define `update`, and `slots` if it has state.

    Workers compare rules by class and attributes, and servers rebuild them from those, so the
    attributes must be numbers, strings, tuples of them, or schedules.

    >>> class SignSGD(psvar.optim.Optimizer):
    ...     def __init__(self, lr):
    ...         self.lr = lr
    ...
    ...     def update(self, value, grad, state, count, lr):
    ...         value -= lr * np.sign(grad)
    >>> W = psvar.shared(np.ones(1), "W", optimizer=SignSGD(0.1))
    >>> W.push(grad=[2.0])
    >>> W.pull()
    array([0.9])
    """

    @property
    def slots(self) -> int:
        """How many state arrays `update` needs. A subclass may simply say `slots = 2`."""
        return 0

    @property
    def row_slots(self) -> int:
        """How many further state arrays have one number for each row. Only tables have rows."""
        return 0

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        """The rule's twin in the compiled core. A subclass has none, as it may change anything."""
        return None

    @property
    def _needs_count(self) -> bool:
        """If not, tables count no row's updates, which saves a cache miss for each."""
        return type(self) not in (RowAdagrad, FTRL)

    @abc.abstractmethod
    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        """Changes `value` and `state` in place, element by element. It may overwrite `grad`.

        The arrays have one shape: a piece of a variable, or some rows of a table. State starts
        at zero. `count` is 1 in the first update; for a table it is a column, with each row's
        own count. `lr` is the current value of the attribute `lr`, or NaN if there is none.

        A table's rows are whole, one in each row of `value`. With `row_slots`, `state` ends with
        that many columns, and the rule may combine the elements of a row.
        """


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`.

        g += weight_decay · w
        b = momentum · b + (1 - dampening) · g    (b = g if t = 1, or if momentum = 0)
        w -= lr · b                               (with nesterov: lr · (g + momentum · b))

    >>> W = psvar.shared(np.ones(1), "W", optimizer=psvar.optim.SGD(0.1, momentum=0.9))
    >>> W.push(grad=[2.0])
    >>> W.pull()
    array([0.8])
    """

    lr: _Rate
    momentum: float = 0
    nesterov: bool = False
    weight_decay: float = 0
    _: KW_ONLY
    dampening: float = 0

    def __post_init__(self) -> None:
        _check_all(self, "lr", "momentum", "weight_decay", "dampening")
        if self.nesterov and (not self.momentum or self.dampening):
            raise UsageError("SGD: nesterov=True needs a momentum above 0, and no dampening.")

    @property
    def slots(self) -> int:
        return 1 if self.momentum else 0

    @property
    def _is_linear(self) -> bool:
        return type(self) is SGD and not (self.momentum or self.weight_decay)

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        if type(self) is not SGD or self.dampening:
            return None
        kind = RuleKind.NESTEROV if self.nesterov else RuleKind.MOMENTUM
        return CompiledRule(
            kind if self.momentum else RuleKind.SGD, self.weight_decay, (self.momentum,)
        )

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        if self.weight_decay:
            grad += self.weight_decay * value
        if self.momentum:
            (velocity,) = state
            velocity *= self.momentum
            velocity += (
                np.where(count > 1, 1 - self.dampening, 1) * grad if self.dampening else grad
            )
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        value -= lr * grad


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """Steps that shrink with each element's sum of squared gradients, as `torch.optim.Adagrad`.

        g += weight_decay · w
        s += g²
        w -= lr / (1 + (t - 1) · lr_decay) · g / (√(s + initial_accumulator_value) + eps)

    >>> W = psvar.shared(np.ones(1), "W", optimizer=psvar.optim.Adagrad(0.1))
    >>> W.push(grad=[2.0])
    >>> W.pull()
    array([0.9])
    """

    lr: _Rate = 0.01
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    slots = 1

    def __post_init__(self) -> None:
        _check_all(self, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        if type(self) is not Adagrad or self.lr_decay:
            return None
        settings = self.eps, self.initial_accumulator_value
        return CompiledRule(RuleKind.ADAGRAD, self.weight_decay, settings)

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        (squares,) = state
        if self.weight_decay:
            grad += self.weight_decay * value
        room = grad * grad
        squares += room
        start = self.initial_accumulator_value
        np.sqrt(squares + start if start else squares, out=room)
        room += self.eps
        grad /= room
        grad *= lr / (1 + (count - 1) * self.lr_decay) if self.lr_decay else lr
        value -= grad


@dataclass(frozen=True)
class RowAdagrad(Optimizer):
    """Adagrad with one number of state for each row of a table, in place of one for each element.

        s += mean(g²)    (over the row)
        w -= lr · g / (√s + eps)

    >>> E = psvar.table("E", (10, 2), optimizer=psvar.optim.RowAdagrad(0.5))
    >>> E.push([3], grad=[[1.0, 7.0]])
    >>> E.pull(3)
    array([-0.1, -0.7], dtype=float32)
    """

    lr: _Rate
    eps: float = 1e-10
    row_slots = 1

    def __post_init__(self) -> None:
        _check_all(self, "lr", "eps")

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        is_plain = type(self) is RowAdagrad
        return CompiledRule(RuleKind.ROW_ADAGRAD, 0, (self.eps,)) if is_plain else None

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        (squares,) = state
        squares += np.mean(grad * grad, axis=1, keepdims=True)
        grad *= lr / (np.sqrt(squares) + self.eps)
        value -= grad


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`. With betas = (β₁, β₂):

        g += weight_decay · w
        m = β₁ · m + (1 - β₁) · g
        v = β₂ · v + (1 - β₂) · g²
        w -= lr · m / (1 - β₁^t) / (√(v / (1 - β₂^t)) + eps)

    With amsgrad, the last line uses the largest v so far.

    >>> W = psvar.shared(np.ones(1), "W", optimizer=psvar.optim.Adam(0.1))
    >>> W.push(grad=[2.0])
    >>> W.pull()
    array([0.9])
    """

    lr: _Rate = 0.001
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False

    def __post_init__(self) -> None:
        _check_all(self, "lr", "eps", "weight_decay")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UsageError(f"betas={self.betas!r} is not valid. Pass two, as in (0.9, 0.999).")
        for beta in self.betas:
            _check(self, "betas", beta, below=1)

    @property
    def slots(self) -> int:
        return 3 if self.amsgrad else 2

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        if type(self) not in (Adam, AdamW) or self.amsgrad:
            return None
        kind = RuleKind.ADAM if type(self) is Adam else RuleKind.ADAMW
        settings = self.eps, *self.betas
        return CompiledRule(kind, self.weight_decay, settings, self._bias_corrections)

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        (mean, squares, *largest), (beta1, beta2) = state, self.betas
        if self.weight_decay:
            self._decay(value, grad, lr)
        mean += (1 - beta1) * (grad - mean)
        squares *= beta2
        squares += (1 - beta2) * grad * grad
        if largest:
            squares = np.maximum(largest[0], squares, out=largest[0])
        root, step = self._bias_corrections(count, lr)
        scale = np.sqrt(squares, out=grad)
        scale /= np.asarray(root, value.dtype)
        scale += self.eps
        value -= np.asarray(step, value.dtype) * np.divide(mean, scale, out=scale)

    def _bias_corrections(self, count: Any, lr: float) -> tuple[Any, Any]:
        beta1, beta2 = self.betas
        return np.sqrt(1 - beta2**count), lr / (1 - beta1**count)

    def _decay(self, value: Array, grad: Array, lr: float) -> None:
        grad += self.weight_decay * value


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

        w *= 1 - lr · weight_decay

    takes the place of the first equation of `Adam`, which describes betas, eps and amsgrad.

    >>> W = psvar.shared(np.ones(1), "W", optimizer=psvar.optim.AdamW(0.1, weight_decay=0.5))
    >>> W.push(grad=[2.0])
    >>> W.pull()
    array([0.85])
    """

    weight_decay: float = 0.01

    def _decay(self, value: Array, grad: Array, lr: float) -> None:
        value *= 1 - lr * self.weight_decay


@dataclass(frozen=True)
class _SparseAdam(Adam):
    """For `psvar.torch.shard`, which puts the bias corrections of `SparseAdam` into the rate."""

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        return CompiledRule(RuleKind.ADAM, 0, (self.eps, *self.betas))

    def _bias_corrections(self, count: Any, lr: float) -> tuple[Any, Any]:
        return 1, lr


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal, from McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).

        z += g - w · (√(n + g²) - √n) / alpha
        n += g²
        w = 0 if |z| ≤ l1, else -(z - sign(z) · l1) / ((beta + √n) / alpha + l2)

    alpha and beta set each element's learning rate, and l1 and l2 the regularisation.

    >>> W = psvar.shared(np.zeros(2), "W", optimizer=psvar.optim.FTRL(alpha=0.3, l1=1))
    >>> W.push(grad=[2.0, 0.5])
    >>> W.pull()
    array([-0.1,  0. ])
    """

    alpha: float
    beta: float = 1
    l1: float = 0
    l2: float = 0
    slots = 2

    def __post_init__(self) -> None:
        _check(self, "alpha", self.alpha, zero=False)
        _check_all(self, "beta", "l1", "l2")

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        settings = self.alpha, self.beta, self.l1, self.l2
        return CompiledRule(RuleKind.FTRL, 0, settings) if type(self) is FTRL else None

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        z, n = state
        root_before = np.sqrt(n)
        n += grad * grad
        root = np.sqrt(n)
        z += grad - (root - root_before) / self.alpha * value
        weight = (np.sign(z) * self.l1 - z) / ((self.beta + root) / self.alpha + self.l2)
        value[...] = np.where(np.abs(z) <= self.l1, 0, weight)


@dataclass(frozen=True)
class DelayCompensation(Optimizer):
    """DC-ASGD (Zheng et al., 2017), for variables in async or stale mode.

    A gradient that was computed at the pulled value p is corrected, and then given to `optimizer`:

        g += strength · g² · (w - p)

    In sync mode it changes nothing.

    >>> rule = psvar.optim.DelayCompensation(psvar.optim.SGD(0.1))
    >>> W = psvar.shared(np.ones(1), "W", optimizer=rule)
    """

    optimizer: Optimizer
    strength: float = 0.04

    def __post_init__(self) -> None:
        _check_all(self, "strength")
        if not isinstance(self.optimizer, Optimizer) or isinstance(self.optimizer, type(self)):
            raise UsageError("DelayCompensation wraps one other optimizer, such as SGD(0.1).")

    @property
    def lr(self) -> Any:
        return getattr(self.optimizer, "lr", None)

    @property
    def slots(self) -> int:
        return self.optimizer.slots

    @property
    def row_slots(self) -> int:
        return self.optimizer.row_slots

    @property
    def _compensation(self) -> float:
        return self.strength

    @property
    def _compiled_rule(self) -> CompiledRule | None:
        return self.optimizer._compiled_rule if type(self) is DelayCompensation else None

    def update(
        self, value: Array, grad: Array, state: Sequence[Array], count: Any, lr: float
    ) -> None:
        self.optimizer.update(value, grad, state, count, lr)


@dataclass(frozen=True)
class LinearDecay:
    """A schedule that goes straight from `start` to `end` in `updates` updates, and stays there.

        lr = start + (end - start) · x,  where x = min((t - 1) / updates, 1)

    >>> schedule = psvar.optim.LinearDecay(start=1.0, end=0.0, updates=100)
    >>> schedule(25)
    0.75
    >>> rule = psvar.optim.SGD(schedule)
    """

    start: float
    end: float
    updates: int

    def __post_init__(self) -> None:
        _check_all(self, "start", "end")
        _check(self, "updates", self.updates, zero=False)

    def __call__(self, done: int) -> float:
        return self.start + (self.end - self.start) * self._shape(min(done / self.updates, 1))

    @staticmethod
    def _shape(progress: float) -> float:
        return progress


@dataclass(frozen=True)
class CosineDecay(LinearDecay):
    """A schedule that goes from `start` to `end` along half a cosine wave, and stays there.

        lr = start + (end - start) · (1 - cos(π · x)) / 2,  where x = min((t - 1) / updates, 1)

    >>> schedule = psvar.optim.CosineDecay(start=1.0, end=0.0, updates=100)
    >>> round(schedule(25), 3)
    0.854
    """

    @staticmethod
    def _shape(progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2
