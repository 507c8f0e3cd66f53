"""Trees of numpy arrays in a job of one. test_jax.py has JAX, and several workers."""

import collections
import enum
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import psvar

Layer = collections.namedtuple("Layer", "weight bias")
Part = enum.Enum("Part", "HEAD")


class Row(tuple):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class Several(list):
    def __init__(self, *items):
        super().__init__(items)


@pytest.fixture(autouse=True)
def _job(_no_settings_from_the_shell):
    with psvar.init():
        yield


def frozen(*numbers):
    array = np.array(numbers, float)
    array.flags.writeable = False
    return array


def test_leaves_are_named_by_their_paths():
    tree = {"layers": [Layer(np.ones(2), None)], 3: (1.5,), ("a", 0): 1, Part.HEAD: 2, "no": {}}
    names = ["net/layers/0/weight", "net/3/0", "net/a/0", "net/HEAD"]
    variables = psvar.share(tree, "net").variables
    assert list(variables) == [variable.name for variable in variables.values()] == names
    assert list(psvar.share(np.ones(2)).variables) == ["params"]


def test_containers_and_numbers_come_back_as_they_were_given():
    tree = collections.OrderedDict(
        z=Layer(1.5, None),
        counts=collections.Counter(cat=2),
        row=Row([1.0, 2]),
        lists=collections.defaultdict(list, a=[np.float32(2), (), 1j]),
    )
    merged = psvar.share(tree).sync(tree)
    assert merged is not tree
    assert repr(merged) == repr(tree)
    assert type(merged["row"]) is Row
    assert type(merged["lists"]["a"][0]) is np.float32


def test_writable_arrays_are_shared_in_place():
    tree = {"w": np.zeros((2, 3), order="F"), "b": np.zeros(())}
    handle = psvar.share(tree, optimizer=psvar.optim.SGD(0.5))
    tree["w"] += 2
    psvar.sync()
    assert (tree["w"] == 1).all()
    tree["w"] += 2
    assert handle.sync()["w"] is tree["w"]
    merged = handle.sync({"b": tree["b"] + 8, "w": tree["w"] + 2})
    assert list(merged) == ["b", "w"]
    assert merged["b"] is tree["b"]
    assert (tree["b"], tree["w"][1, 2]) == (4, 3)


def test_other_arrays_come_back_as_copies_and_are_not_kept():
    given = frozen(1, 2)
    handle, reference = psvar.share({"w": given}), weakref.ref(given)
    del given
    gc.collect()
    assert reference() is None
    first = handle.value["w"]
    second = handle.sync({"w": first + 1})["w"]
    second += 10
    assert (first.tolist(), handle.value["w"].tolist()) == ([1, 2], [2, 3])


def test_a_leaf_may_move_to_another_path():
    tree = {"now": np.array([1.0]), "before": np.array([0.0])}
    merged = psvar.share(tree).sync({"now": tree["now"] + 1, "before": tree["now"][:]})
    assert merged == {"now": 2, "before": 1}


def test_value_shows_what_other_calls_have_pulled_and_sends_nothing():
    handle = psvar.share([frozen(1)])
    handle.variables["params/0"].assign([5])
    assert handle.value == [5]
    handle.value = (np.array([7], np.float32),)
    assert handle.value == (7,)
    assert handle.variables["params/0"].pull() == 5


def test_a_sync_is_one_step_of_this_tree_alone():
    handle, other = psvar.share([1.0, 2.0]), psvar.shared(np.zeros(1), "other")
    other += 1
    assert handle.sync([3.0, 4.0]) == [3, 4]
    assert psvar.stats()["steps"] == 1
    assert other.pull() == 0
    assert handle.sync([5.0, 6.0], weight=0) == [3, 4]


def test_integer_leaves_are_not_compressed_and_take_no_optimizer():
    tree = {"w": 1.0, "count": 1}
    with pytest.raises(psvar.UsageError, match="leaf 'params/count' is int64"):
        psvar.share(tree, optimizer=psvar.optim.SGD(1))
    assert psvar.share(tree, compress="int8").sync({"w": 2.0, "count": 2}) == {"w": 2, "count": 2}


def test_a_tree_from_before_a_pull_is_refused_if_it_would_undo_that(tmp_path):
    def train(total, goes_on_from_handle):
        psvar.init()
        handle = psvar.share(tree := [0.0])
        steps = psvar.resumable(range(total), tmp_path)
        tree = handle.value if goes_on_from_handle else tree
        for _ in steps:
            psvar.sync()  # which changes nothing
            tree = handle.sync([tree[0] + 1])
        return tree

    assert train(5, False) == [5]
    with pytest.raises(psvar.UsageError, match="would undo that"):
        train(6, False)
    assert train(6, True) == [6]


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({1: 0.0, "1": 0.0}, "both be named 'params/bad/1'"),
        ({"a/b": 0.0, "a": {"b": 0.0}}, "both be named 'params/bad/a/b'"),
        ({object(): 0.0}, "'params/bad' has the key <object"),
        ("text", "'params/bad' is a str"),
        (Pair(1.0, 2.0), "'params/bad' is a Pair, which psvar cannot build anew"),
        (Several(1.0), "'params/bad' is a Several, which psvar cannot build anew"),
        ({1.0}, "'params/bad' is a set"),
        (True, "'params/bad' has dtype bool"),
        (np.zeros(2, np.uint32), "'params/bad' has dtype uint32"),
        (np.ma.zeros(2), "'params/bad' is a masked array"),
        ([np.zeros(2)] * 2, "'params/bad/0' and 'params/bad/1' are the same array"),
        (looped(), "'params/bad/0' contains itself"),
    ],
)
def test_a_bad_tree_declares_nothing(bad, message):
    with pytest.raises(psvar.UsageError, match=message):
        psvar.share({"good": np.ones(2), "bad": bad})
    assert_array_equal(psvar.share({"good": np.zeros(2)}).value["good"], [0, 0])


def test_bad_arguments():
    with pytest.raises(psvar.UsageError, match="holds no arrays"):
        psvar.share({"a": None, "b": []})
    with pytest.raises(psvar.UsageError, match="name=3"):
        psvar.share([1.0], 3)
    with pytest.raises(psvar.UsageError, match="reduce='avg'"):
        psvar.share([1.0], reduce="avg")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ({}, "has changed: it lacks 'params/n'\\."),
        ({"n": None}, "it lacks 'params/n'\\."),
        ({"n": [1] * 5}, "lacks 'params/n' and has gained 'params/n/0', .* and 2 more"),
        ({"n": np.array([1])}, r"'params/n' has shape \(1,\), but its variable needs shape"),
        ({"n": 0.5}, "'params/n' has dtype float64, which does not fit .* int32"),
        ({"n": 2**40}, "'params/n' holds numbers beyond the range"),
    ],
)
def test_a_changed_tree_is_refused_whole(rest, message):
    handle = psvar.share({"w": 1.0, "n": np.int32(1)})
    with pytest.raises(psvar.UsageError, match=message):
        handle.sync({"w": 2.0, **rest})
    assert handle.sync() == {"w": 1, "n": 1}
