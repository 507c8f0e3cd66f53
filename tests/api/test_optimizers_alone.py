"""Optimizers in a job of one. in_job/test_optimizers.py has what depends on the layout."""

import enum
import math
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rules import SignMomentum, adam, tenfold

import psvar
from psvar import optim


@pytest.fixture(autouse=True, params=["sync", "async"])
def _job(_no_settings_from_the_shell, request):
    with psvar.init(request.param):
        yield


def after_each_update(optimizer, updates):
    """The values of a variable that starts at 0, and gets gradients of 1."""
    W, values = psvar.shared(np.zeros(()), "W", optimizer=optimizer), []
    for _ in range(updates):
        W.push(grad=1.0)
        values.append(float(W.pull()))
    return values


def ftrl(grads, alpha, beta, l1, l2):
    """One coordinate, by Algorithm 1 of McMahan et al. (2013)."""
    w = z = n = 0.0
    for g in grads:
        sigma = (math.sqrt(n + g * g) - math.sqrt(n)) / alpha
        z += g - sigma * w
        n += g * g
        w = 0.0 if abs(z) <= l1 else -(z - math.copysign(l1, z)) / ((beta + n**0.5) / alpha + l2)
    return w


@pytest.mark.parametrize("arguments", [(0.1, 1, 0, 0), (0.5, 0.2, 1.5, 0.3), (1, 0, 0, 0)], ids=str)
@pytest.mark.filterwarnings("error")
def test_ftrl_follows_its_papers_equations(arguments):
    grads = np.random.default_rng(0).standard_normal((8, 50))
    grads[:, 0] = 0
    W = psvar.shared(np.zeros(50), "W", optimizer=optim.FTRL(*arguments))
    E = psvar.table("E", (None,), float, optimizer=optim.FTRL(*arguments))
    for grad in grads:
        W.push(grad=grad)
        E.push(np.flatnonzero(grad > -1), grad=grad[grad > -1])
        psvar.step()
    assert_allclose(W.pull(), [ftrl(each, *arguments) for each in grads.T])
    assert_allclose(E.pull(range(50)), [ftrl(each[each > -1], *arguments) for each in grads.T])


def test_sgd_at_rate_1_equals_plain_adding():
    deltas = np.random.default_rng(0).standard_normal((5, 9), np.float32)
    plain = psvar.shared(np.ones(9, np.float32), "plain")
    ruled = psvar.shared(np.ones(9, np.float32), "ruled", optimizer=optim.SGD(1))
    for delta in deltas:
        plain += delta
        ruled += delta
        psvar.sync()
        assert_array_equal(ruled.value, plain.value)


def test_neighbouring_variables_keep_their_own_rules_and_counts():
    first = psvar.shared(np.zeros(2), "first", optimizer=optim.SGD(tenfold))
    psvar.shared(np.zeros(0), "empty", optimizer=optim.SGD(7))
    second = psvar.shared(np.zeros(2), "second", optimizer=optim.SGD(lambda done: 2 + done))
    first.push([0, 0])
    first.sync()
    first -= 1
    second -= 1
    psvar.sync()
    assert_array_equal([first.value, second.value], [[-10, -10], [-2, -2]])


def test_a_schedule_counts_the_tables_updates_and_adam_the_rows():
    table = psvar.table("E", (2,), float, optimizer=optim.Adam(tenfold))
    for rows in ([0], [], [1]):
        table.push(rows, grad=[3.0] * len(rows))
        psvar.step()
    assert_allclose(table.pull(), [adam(0, [3], lr=1), adam(0, [3], lr=100)])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.LinearDecay(1, 0.25, 3), [1, 0.75, 0.5, 0.25, 0.25]),
        (optim.CosineDecay(2, 1, 3), [2, 1.75, 1.25, 1, 1]),
    ],
)
def test_the_built_in_schedules(schedule, rates):
    assert_allclose(after_each_update(optim.SGD(schedule), 5), -np.cumsum(rates))


def test_a_new_rate_replaces_a_schedule_and_keeps_the_state():
    W = psvar.shared(np.zeros(1), "W", optimizer=optim.DelayCompensation(SignMomentum(tenfold), 0))
    W.push(grad=[1.0])
    psvar.set_learning_rate(0.25)
    W.push(grad=[1.0])
    assert W.pull() == -1 - 0.25 * 2


def test_assign_keeps_the_state():
    W = psvar.shared(np.zeros(1), "W", optimizer=SignMomentum(1))
    E = psvar.table("E", (1,), optimizer=SignMomentum(1))
    for _ in range(2):
        W.assign([100])
        E.assign([0], [100])
        W.push(grad=[1.0])
        E.push([0], grad=[1.0])
    assert W.pull() == E.pull() == 98


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_floats_keep_their_state_in_float32(dtype):
    """The square of this gradient is 0 in float16."""
    E = psvar.table("E", (1,), dtype, optimizer=optim.Adagrad(0.5))
    W = psvar.shared(np.zeros(1, E.dtype), "W", optimizer=optim.Adagrad(0.5))
    E.push([0], grad=np.array([1e-4], E.dtype))
    W.push(grad=np.array([1e-4], E.dtype))
    assert E.pull() == W.pull() == -0.5


def test_alone_a_rule_may_be_defined_after_init_and_keep_its_attributes_in_slots():
    @dataclass(slots=True)
    class Scaled(optim.Optimizer):
        lr: float
        scale: float

        def update(self, value, grad, state, count, lr):
            value -= lr * self.scale * count * grad

    assert after_each_update(Scaled(0.5, 4), 2) == [-2, -6]


class Kind(enum.Enum):
    PLAIN = 1


def declare(optimizer):
    psvar.shared(np.zeros(1), "W", optimizer=optimizer)


MISTAKES = [
    (lambda: optim.SGD(-1), "lr=-1"),
    (lambda: optim.SGD("0.1"), "lr='0.1'"),
    (lambda: optim.SGD(0.1, nesterov=True), "momentum"),
    (lambda: optim.Adagrad(math.nan), "lr=nan"),
    (lambda: optim.Adam(betas=0.9), "betas=0.9"),
    (lambda: optim.AdamW(betas=(0.9, 1)), "betas=1"),
    (lambda: optim.FTRL(0), "alpha=0"),
    (lambda: optim.LinearDecay(1, 0, 0), "updates=0"),
    (lambda: optim.DelayCompensation(0.1), "wraps one other"),
    (lambda: optim.register("", tenfold), "takes a name"),
    (lambda: declare("adam"), "not a psvar optimizer"),
    (lambda: declare(optim.Adam), "instance"),
    (lambda: declare(SignMomentum(np.ones(3))), "holds a ndarray"),
    (lambda: declare(SignMomentum(np.sign)), "holds a ufunc"),
    (lambda: declare(SignMomentum(Kind.PLAIN)), "holds a Kind"),
    (lambda: declare(SignMomentum(namedtuple("Rates", "first")(1))), "holds a Rates"),
    (lambda: declare(SignMomentum("fast")), "lr='fast'"),
    (lambda: psvar.shared([1], "W", optimizer=optim.SGD(1)), "float dtype"),
    (lambda: psvar.table("E", (1,), optimizer=optim.DelayCompensation(optim.SGD(1))), "variables"),
    (lambda: psvar.shared([1.0], "plain").push(grad=[1.0]), "needs an optimizer"),
    (lambda: psvar.set_learning_rate(0.1), "this job has no optimizer"),
    (
        lambda: psvar.set_learning_rate(-1, psvar.shared([1.0], "r", optimizer=optim.SGD(1))),
        "lr=-1 is not valid",
    ),
    (lambda: psvar.set_learning_rate(1, "W"), "str is no variable"),
    (lambda: psvar.set_learning_rate(1, psvar.table("E", (1,), optimizer=optim.FTRL(1))), "'E'"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[text for _, text in MISTAKES])
def test_a_mistake_is_named_and_the_job_goes_on(mistake, message):
    with pytest.raises(psvar.UsageError, match=message):
        mistake()
    assert after_each_update(optim.SGD(2), 1) == [-2]
