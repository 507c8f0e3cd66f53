"""Mistakes that would give a wrong result raise with the cure. Programs that are right do not."""

import itertools
import sys

import numpy as np
import pytest
from launching import run, write_script

import psvar
from psvar.optim import SGD, Adam


@pytest.fixture(autouse=True)
def job():
    with psvar.init():
        yield


@pytest.mark.parametrize(
    "update", [lambda W: W - 1, lambda W: 0.9 * W + 1, lambda W: np.maximum(W.__isub__(1), -5)]
)
def test_a_variable_that_is_replaced_by_a_plain_array(update):
    W, bias = psvar.shared(np.zeros(2), "W"), psvar.shared(np.zeros(2), "bias")
    for _ in range(8):
        W -= 0.1 * (W - 1)
        psvar.sync()
    bias = update(bias)
    with pytest.raises(psvar.UsageError, match=r"'bias' has been replaced.*W -= d"):
        psvar.sync()


def test_variables_that_are_only_read_or_changed_through_their_arrays(caplog):
    def start():
        scale = psvar.shared(np.ones(2), "scale")
        return scale + 1

    array = start()
    W = psvar.shared(array, "W")
    array += W + 1
    W = W.value
    psvar.sync()
    assert W.tolist() == [5, 5]
    assert not caplog.messages


def test_a_new_variable_may_take_the_name_of_an_old_one():
    for rate in (0.5, 1):
        W = psvar.shared(np.zeros(2), f"W {rate}")
        W -= rate * (W - 2)
        psvar.sync()
        assert (W * W).sum() == 8 * rate**2


def test_first_syncs_that_move_nothing_get_one_warning(caplog):
    psvar.shared(w := np.zeros(2), "w")
    for _ in range(12):
        w = w - 1
        psvar.sync()
    (warning,) = caplog.messages
    assert "found nothing changed" in warning


@pytest.mark.parametrize("read", [len, psvar.Table.keys])
@pytest.mark.parametrize("end", [lambda _: psvar.step(), lambda table: table.pull([1])])
def test_a_count_of_rows_between_two_pushes_of_one_update(read, end):
    table, counts = psvar.table("E", (None,), optimizer=Adam(0.1)), psvar.table("n", (None,))
    for each in (counts, table):  # two steps are as good as one for a sum
        each.push([1], [1.0])
        read(each)
        each.push([1], [1.0])
        if each is table:
            with pytest.raises(psvar.UsageError, match=r"test_mistakes_alone.py.* two updates"):
                end(each)
        end(each)
    for _ in range(3):
        table.pull([1])
        table.push([1], [1.0])
        read(table)
    psvar.step()


def test_an_optimizer_that_is_changed_after_its_declaration():
    class Rule(psvar.optim.Optimizer):
        def __init__(self, lr):
            self.lr = lr

        def update(self, value, grad, state, count, lr):
            value -= lr * grad

    rule = Rule(1)
    W = psvar.shared(np.zeros(1), "W", optimizer=rule)
    rule.lr = 2
    other = psvar.shared(np.zeros(1), "other", optimizer=rule)
    for _ in range(8):
        W += 1
        other += 1
        psvar.sync()
    assert (W[0], other[0]) == (8, 16)
    rule.lr = 3
    for call in (psvar.sync, lambda: W.push([1])):
        with pytest.raises(psvar.UsageError, match=r"lr of a Rule has changed.*set_learning_rate"):
            call()
    psvar.set_learning_rate(rule.lr)
    W.push([1])
    assert W.pull() == 11


@pytest.mark.parametrize(("dtype", "far"), [("float16", 40_000), ("int32", 2 * 10**9)])
def test_a_change_that_its_dtype_cannot_hold(dtype, far):
    W = psvar.shared(np.array([0, -far], dtype), "W", reduce="mean")
    W[1] = far
    with pytest.raises(psvar.UsageError, match=f"'W' goes beyond what {dtype} holds"):
        psvar.sync()
    W[1] = 0
    psvar.sync()
    W.push([-far, 0])
    with pytest.raises(psvar.UsageError, match="goes beyond"):
        W.push([-far, 0])
    assert W.pull().tolist() == [-far, 0]


def test_a_push_that_would_become_infinite_in_float16():
    W = psvar.shared(np.zeros(1, "f2"), "W", optimizer=SGD(0.001))
    table = psvar.table("E", (1,), "f2", optimizer=SGD(0.001))
    for push in (W.push, lambda **values: table.push([0], **values)):
        for name in ("delta", "grad"):
            with pytest.raises(psvar.UsageError, match="goes beyond"):
                push(**{name: [70_000.0]})


@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize("rows", [[[0, 0]], [[0], [0]], [[0], None, [0]]])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("bits", [32, 64])
def test_rows_of_integers_raise_before_they_wrap(monkeypatch, fast, rows, mode, bits):
    monkeypatch.setenv("PSVAR_FAST", fast)
    psvar.init(mode)
    table = psvar.table("n", (1,), f"int{bits}")
    with pytest.raises(psvar.Error, match="'n' would wrap"):
        for some in [*rows, None]:
            table.push(some, [2 ** (bits - 2)] * len(some)) if some else psvar.step()


@pytest.mark.parametrize("fast", ["0", "1"])
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("how", ["pushes", "push and change", "change", "closing change"])
def test_a_variable_of_int64_raises_before_it_wraps(monkeypatch, fast, mode, reduce, how):
    monkeypatch.setenv("PSVAR_FAST", fast)
    psvar.init(mode)
    count = psvar.shared(np.array([0, 1, -(2**63)]), "n", reduce=reduce)
    count += [2**63 - 1, 0, 1]
    psvar.sync()
    count -= [2**62 - 1, 0, 1]
    psvar.sync()
    assert count.value.tolist() == [2**62, 1, -(2**63)]
    with pytest.raises(psvar.Error, match=r"'n' would wrap.*int64"):
        for _ in range({"pushes": 4, "push and change": 1}.get(how, 0)):
            count.push([2**62, 0, 0])
        count += [2**62 * (how != "pushes"), 0, 0]
        psvar.sync(barrier=how == "closing change")


@pytest.mark.parametrize("init", [[123456789], 123456789, [1e-50], [1e300]])
def test_a_start_that_the_default_dtype_would_spoil(init):
    with pytest.raises(
        psvar.UsageError, match=r"float32 by default. Declare it with dtype='(int|float)64'"
    ):
        psvar.table("E", (1,), init=init)
    assert psvar.table("E", (1,), np.array(init).dtype, init=init).pull() == init
    rounded = psvar.table("rounded", (2,), init=[0.1, 7])
    assert rounded.pull().dtype == np.float32
    with pytest.raises(psvar.UsageError, match="123456789 would become 123456792"):
        rounded.assign([0], [123456789])


HUGE = 10**400


@pytest.mark.parametrize(
    "call",
    [
        lambda: psvar.sync(weight=HUGE),
        lambda: psvar.average(HUGE),
        lambda: psvar.average(1, weight=HUGE),
        lambda: psvar.allreduce(HUGE, "mean"),
        lambda: psvar.publish(HUGE),
        lambda: psvar.latest(timeout=HUGE),
        lambda: psvar.tasks(HUGE),
        lambda: psvar.tasks(range(HUGE)),
        lambda: psvar.shared(HUGE, "W"),
        lambda: psvar.shared(range(2**62), "W"),
        lambda: psvar.shared([0.0], "W").push([HUGE]),
        lambda: psvar.shared([0.0], "W", optimizer=SGD(HUGE)),
        lambda: psvar.shared([0.0], "W", optimizer=Adam(eps=HUGE)),
        lambda: psvar.set_learning_rate(HUGE),
        lambda: psvar.table("E", (HUGE, 2)),
        lambda: psvar.table("E", (2**62, 2**62)),
        lambda: psvar.table("E", (None, 2**50)),
        lambda: psvar.table("E", (2,), init=HUGE),
        lambda: psvar.table("E", (2,), "int64", init=2**63),
        lambda: psvar.table("E", (2,)).pull(range(2**50)),
        lambda: psvar.table("E", (None,)).pull(range(2**50)),
        lambda: psvar.table("E", (None,)).pull(range(HUGE)),
        lambda: psvar.table("E", (None, 2**20)).pull(np.zeros(2**24, int)),
        lambda: psvar.average(np.broadcast_to(1.0, 2**50)),
        lambda: psvar.allreduce(np.broadcast_to(1.0, 2**50)),
        lambda: psvar.broadcast(np.broadcast_to(1.0, 2**50)),
        lambda: psvar.normal(HUGE),
        lambda: psvar.uniform(0, HUGE),
        lambda: psvar.init(timeout=HUGE),
        lambda: psvar.init(warn_after=HUGE),
    ],
)
def test_huge_numbers_and_sizes(call):
    try:
        call()
    except psvar.UsageError:
        assert psvar.allreduce(1) == 1
    else:
        pytest.fail("it was accepted")


def test_any_two_views_are_refused_exactly_if_they_overlap():
    cuts = [np.s_[:], np.s_[1], np.s_[1:3], np.s_[::2], np.s_[::-3], np.s_[3:]]
    picks = [lambda m, a=a, b=b: m[a, b, None] for a in cuts for b in cuts]
    picks += [lambda m: m.ravel()[3:7], lambda m: m.T[1:], lambda m: m.ravel()[2::7]]
    for number, (first, second) in enumerate(itertools.combinations(picks, 2)):
        matrix = np.zeros((4, 5))
        psvar.shared(first(matrix), f"first {number}")
        if np.shares_memory(first(matrix), second(matrix)):
            with pytest.raises(psvar.UsageError, match=f"same memory as variable 'first {number}'"):
                psvar.shared(second(matrix), "second")
        else:
            psvar.shared(second(matrix), f"second {number}")


def test_columns_are_not_compared_with_each_other(monkeypatch):
    monkeypatch.setattr(np, "shares_memory", lambda *_: pytest.fail("two columns were compared"))
    for number, column in enumerate(np.zeros((8, 100)).T):
        psvar.shared(column, f"column {number}")


def test_an_extra_that_is_nested_too_deep_is_refused(tmp_path):
    extra = [0]
    for _ in range(300):
        extra = [extra]
    with pytest.raises(psvar.UsageError, match="nested"):
        psvar.save(tmp_path / "deep", extra)


def test_tasks_reads_an_array_once_that_all_items_hold():
    class Counted(np.ndarray):
        reads = 0

        def tobytes(self):
            Counted.reads += 1
            return b""

    weights = np.ones(2).view(Counted)
    assert len(list(psvar.tasks([(weights, seed) for seed in range(50)]))) == 50
    assert Counted.reads == 1


def test_an_error_at_the_exit_of_a_job_of_one_gives_status_1(tmp_path):
    source = """
        import psvar

        class Rule(psvar.optim.Optimizer):
            def update(self, value, grad, state, count, lr):
                raise ValueError("planted")

        psvar.init()
        psvar.shared([0.0], "W", optimizer=Rule()).push([1])
        """
    outcome = run([sys.executable, write_script(tmp_path, source)])
    assert (outcome.status, "ValueError: planted" in outcome.stderr) == (1, True)
