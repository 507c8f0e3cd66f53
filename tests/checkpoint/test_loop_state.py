"""What a resumable loop stores, in a job of one."""

import collections
import enum
import itertools
import random
import re
import shutil
import sys
import types

import numpy as np
import pytest
from launching import ROOT, run
from numpy.testing import assert_array_equal, assert_equal

import psvar

Point = collections.namedtuple("Point", "x y")
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint-v2"


@pytest.fixture(autouse=True)
def job():
    with psvar.init():
        yield


def run_loop(path, passes=1, **options):
    """In a job of its own."""
    psvar.init()
    return list(psvar.resumable(range(passes), path, **options))


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Stream(Counter):
    """Like a stateful loader, it starts again once it has run out."""

    def __iter__(self):
        self.started_at = self.count
        while self.count < 5:
            self.count += 1
            yield self.count
        self.count = 0


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    saved = {
        "plain": [None, True, 2**80, -0.0, float("inf"), "naïve\n", 1j, b"\0\xff", (1, [2])],
        "keys": {1: np.ones(1), "1": np.zeros(1), (2, "b"): 3, None: 4, Point(1, 2): 5},
        "containers": [
            {1, 2},
            frozenset("a"),
            collections.deque([1], 3),
            collections.Counter("aab"),
        ],
        "arrays": [np.arange(6).reshape(2, 3).T.astype(d) for d in ("?", "u1", "i2", "f2", "c8")],
        "odd arrays": [np.array(2.5), np.zeros((0, 3)), np.float32(0.1), np.float64(0.1)],
        "long": [[n / 3 for n in range(99)], tuple(range(99)), [2**70] * 99, [1, 1.0] * 50],
        "named": Point(1, np.uint64(2**63)),
    }
    run_loop(tmp_path, state={"saved": saved})
    loaded = {"named": Point(0, 0), "gone": 1}
    assert run_loop(tmp_path, state={"saved": loaded}) == []
    assert repr(loaded) == repr(saved)
    assert type(loaded["named"]) is Point
    assert_equal(psvar.read_checkpoint(tmp_path).state["saved"]["keys"], saved["keys"])


def test_arrays_dicts_and_lists_are_restored_in_place_at_any_depth(tmp_path):
    run_loop(tmp_path, state={"a": np.ones(2), "d": {"w": [np.ones(2)], "v": np.full(2, 2.0)}})
    outer, inner = np.zeros(2), np.zeros(2)
    tree = {"w": (holder := [inner]), "v": inner}
    run_loop(tmp_path, state={"a": outer, "d": tree})
    assert tree["w"] is holder
    assert [outer[0], inner[0], holder[0][0], tree["v"][0]] == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (np.random.default_rng, np.random.Generator.random),
        (lambda: np.random.Generator(np.random.Philox()), np.random.Generator.random),
        (np.random.MT19937, np.random.MT19937.random_raw),
        (np.random.RandomState, np.random.RandomState.randn),
        (random.Random, lambda rng: rng.gauss(0, 1)),
        (lambda: random, lambda _: random.random()),
        (lambda: np.random, lambda _: np.random.rand()),
    ],
)
def test_a_generator_goes_on_where_it_was(tmp_path, make, draw):
    draw(rng := make())
    run_loop(tmp_path, local={"rng": rng})
    expected = [draw(rng) for _ in range(3)]
    run_loop(tmp_path, local={"rng": (rng := make())})
    assert [draw(rng) for _ in range(3)] == expected


def test_an_iterable_that_shuffles_with_the_passes_generator_gets_the_same_orders(tmp_path):
    def train(path, seed, until=None):
        rng, log = np.random.default_rng(seed), []
        epochs = (int(item) for _ in range(3) for item in rng.permutation(4))
        psvar.init()
        for item in psvar.resumable(epochs, path, every=1, local={"rng": rng, "log": log}):
            if len(log) == until:
                break
            log.append((item, rng.random()))
        return log

    train(tmp_path / "broken", 0, until=5)
    train(tmp_path / "broken", 1, until=9)
    assert train(tmp_path / "broken", 2) == train(tmp_path / "unbroken", 0)


def test_an_iterable_with_a_state_is_not_skipped_through_and_stays_finished(tmp_path):
    for item in psvar.resumable(Stream(), tmp_path, every=2):
        if item == 4:
            break
    psvar.init()
    assert list(psvar.resumable(stream := Stream(), tmp_path)) == [3, 4, 5]
    assert stream.started_at == 2
    psvar.init()
    assert list(psvar.resumable(Stream(), tmp_path)) == []


def test_what_an_iterables_code_does_to_an_entry_counts_once(tmp_path):
    def train(until=None):
        def batches():
            for _ in range(3):
                yield from range(2)
                epochs.count += 1

        psvar.init()
        epochs = Counter()
        for step, _ in psvar.resumable(
            enumerate(batches()), tmp_path, every=1, state={"e": epochs}
        ):
            assert epochs.count == step // 2
            if step == until:
                break
        return epochs.count

    assert [train(3), train(), train()] == [1, 3, 3]
    assert psvar.read_checkpoint(tmp_path).state == {"e": {"count": 3}}


def test_an_entry_that_the_loop_has_replaced_in_its_variable_is_refused(tmp_path):
    def out_of_reach():
        totals = {"sum": 0}
        for _ in psvar.resumable(range(9), tmp_path, state={"a": totals}):
            totals = {"sum": totals["sum"] + 1}

    def under_its_name():
        model = {"w": (w := np.zeros(2))}
        for _ in psvar.resumable(range(9), tmp_path, state={"model": model}):
            w = w + 1

    def under_another_name():
        state = {"w": (weights := np.zeros(2))}
        for _ in psvar.resumable(range(9), tmp_path, state=state):
            weights = weights + 1

    def in_a_tuple():
        run = {"moments": (moments := Point(np.zeros(2), None))}
        for _ in psvar.resumable(range(9), tmp_path, state={"run": run}):
            moments = Point(moments.x + 1, {})

    for train, path in (
        (in_a_tuple, "state['run']['moments']"),
        (under_another_name, "state['w']"),
        (out_of_reach, "state['a']"),
        (under_its_name, "state['model']['w']"),
    ):
        with pytest.raises(psvar.UsageError, match=re.escape(f"replaced {path} in its variable")):
            train()
    assert not list(tmp_path.iterdir())


def test_entries_that_get_the_new_values_or_need_none_are_not_refused(tmp_path):
    w, v = np.zeros(2), np.zeros(2)
    state = {"w": w, "v": v, "best": w, "settings": {"lr": 0.1}}
    for _ in psvar.resumable(range(4), tmp_path, every=2, state=state):
        w, v = w + 1, v + 1
        state["w"], state["v"][:] = w, v
    assert_equal([psvar.read_checkpoint(tmp_path).state[name] for name in "wv"], [[4, 4]] * 2)


def test_an_entry_may_keep_an_old_value_whose_successor_another_one_has(tmp_path):
    params = np.zeros(1)
    state = {"online": {"params": params}, "target": {"params": params}}
    for _ in psvar.resumable(range(3), tmp_path, state=state):
        state["online"]["params"] = params = params + 1
    assert_equal(psvar.read_checkpoint(tmp_path).state, state)


def test_a_nan_in_a_model_keeps_the_checkpoint_before_and_one_in_a_log_does_not(tmp_path):
    def train(nan_at):
        psvar.init()
        model, log = Counter(), {}
        for step in psvar.resumable(range(6), tmp_path, every=1, state={"m": model, "log": log}):
            model.count, log["loss"] = np.array([np.nan if step >= nan_at else 1]), np.array(np.nan)

    train(nan_at=2)
    assert [path.name[-1] for path in sorted(tmp_path.iterdir())] == ["2", "5", "6"]
    with pytest.raises(psvar.CheckpointError, match="step-000000002"):
        train(nan_at=9)


def test_a_wrapper_may_take_a_table_modules_weight_for_a_tensor(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(psvar.torch.Embedding(3, 2, "E", optimizer=psvar.optim.SGD(1)))
    wrapper = types.SimpleNamespace(
        state_dict=lambda: {name: each.cpu() for name, each in model.state_dict().items()},
        load_state_dict=model.load_state_dict,
    )
    psvar.save(tmp_path, {"torch": torch.__version__}, state={"m": wrapper})
    assert psvar.load(tmp_path, state={"m": wrapper}) == {"torch": str(torch.__version__)}
    assert_equal(psvar.read_checkpoint(tmp_path).state["m"]["0.weight"], model[0].table.pull())


def test_export_names_the_tables_that_no_entry_of_version_2_refers_to(tmp_path):
    words = "export", FIXTURE, tmp_path / "model.npz", "--state", "model"
    assert "the tables 'E'" in run([sys.executable, "-m", "psvar", *words]).check().output


def test_a_torch_optimizer_with_state_must_be_reached_by_an_entry(tmp_path):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)

    def train(name, momentum, entry=lambda _: []):
        optimizer = torch.optim.SGD([weight], 1, momentum=momentum)
        for _ in psvar.resumable(range(9), tmp_path / name, state={"e": entry(optimizer)}):
            optimizer.step()
            torch.optim.Adam([weight]).step()  # whose state ends with the iteration

    def wrapper(optimizer):
        return types.SimpleNamespace(state_dict=optimizer.state_dict, load_state_dict=print)

    train("plain", 0)
    train("wrapped", 0.9, wrapper)
    with pytest.raises(psvar.UsageError, match=r"optimizer \(SGD\) that is no entry"):
        train("lost", 0.9)


def test_a_scheduler_that_the_body_steps_must_be_an_entry(tmp_path):
    torch = pytest.importorskip("torch")

    def train(name):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        items = (n and name == "in the iterable" and scheduler.step() for n in range(5))
        state = {"scheduler": scheduler} if name == "entry" else {}
        for _ in psvar.resumable(items, tmp_path / name, state=state):
            optimizer.step()
            if name != "in the iterable":
                scheduler.step()

    train("entry"), train("in the iterable")
    with pytest.raises(psvar.UsageError, match=r"scheduler \(StepLR\) that is no entry"):
        train("forgotten")


def test_a_declaration_within_the_loop_is_refused_before_any_save(tmp_path):
    with pytest.raises(psvar.UsageError, match="table 'late' was declared after the call"):
        for _ in psvar.resumable(range(1), tmp_path, every=1):
            psvar.table("late", (2,))
    assert not list(tmp_path.iterdir())


def test_accumulated_gradients_are_saved_and_spent_ones_are_not(tmp_path):
    torch = pytest.importorskip("torch")

    def train(until=None):
        psvar.init()
        weight = torch.nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([weight], 1)
        state = {"weight": weight, "optimizer": optimizer}
        for step in psvar.resumable(range(4), tmp_path, every=1, keep=9, state=state):
            if step == until:
                break
            if step % 2 == 0:
                optimizer.zero_grad()
            (weight.sum() * 10**step).backward()
            if step % 2:
                optimizer.step()
        return weight.tolist()

    assert [train(3), train()] == [[-11, -11], [-1111, -1111]]
    saved = [psvar.read_checkpoint(path) for path in sorted(tmp_path.iterdir())]
    assert [any("gradients" in name for name in each) for each in saved] == [True, False] * 2


def test_a_path_serves_a_job_again_only_for_a_longer_loop(tmp_path):
    assert list(psvar.resumable(range(2), tmp_path)) == [0, 1]
    assert list(psvar.resumable([0, 1, 2, 3], tmp_path)) == [2, 3]
    for epoch in (range(4), iter("abcde")):
        with pytest.raises(psvar.UsageError, match="would skip 4 items"):
            psvar.resumable(epoch, tmp_path)


def test_nested_loops_are_refused(tmp_path):
    with pytest.raises(psvar.UsageError, match="within another"):
        for _ in psvar.resumable(range(2), tmp_path / "outer"):
            list(psvar.resumable(range(2), tmp_path / "inner"))


def circle():
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"best": 0.5}, "'best' is a float, which cannot be restored in place"),
        ({"pair": (np.ones(1),)}, "is a tuple"),
        ({"fixed": np.broadcast_to(1, 2)}, "cannot be restored in place"),
        ({"log": {"file": sys.stdout}}, "'log/file' is a"),
        ({"log": [enum.IntEnum("Phase", "warm").warm]}, "'log/0' is a Phase"),
        ({"log": [random.Random()]}, "an entry of its own"),
        ({"names": np.array([None])}, "has dtype object"),
        ({"mask": np.ma.array([1])}, "masked"),
        ({"circle": circle()}, "contains itself"),
        ([np.ones(1)], "must be a dict"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_the_first_pass(tmp_path, state, cause):
    with pytest.raises(psvar.UsageError, match=cause):
        psvar.resumable(range(3), tmp_path / "run", state=state)
    assert not (tmp_path / "run").exists()


def test_what_cannot_be_stored_later_costs_that_save_and_no_more(tmp_path, caplog):
    log = []
    for step in psvar.resumable(range(3), tmp_path, every=1, keep=9, state={"log": log}):
        log[:] = [object() if step == 1 else step]
    assert "step 2 was NOT saved" in caplog.text
    assert "'log/0' is a object" in caplog.text
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["1", "3"]


def test_other_names_and_shapes_are_refused_unless_they_may_be_skipped(tmp_path):
    run_loop(tmp_path, state={"a": np.ones(2), "b": [1]}, local={"c": [1]})
    for entries, cause in [
        ({"state": {"a": np.ones(2)}, "local": {"c": []}}, "state but not given: 'b'"),
        ({"state": {"a": [], "b": []}, "local": {"c": [], "d": []}}, "given as local .*: 'd'"),
        ({"state": {"a": np.ones(3)}, "strict": False}, r"'a' .* shape \(2,\), .* shape \(3,\)"),
    ]:
        with pytest.raises(psvar.CheckpointError, match=cause):
            run_loop(tmp_path, **entries)
    run_loop(tmp_path, state={"a": (a := np.zeros(2)), "new": []}, strict=False)
    assert_array_equal(a, 1)


def test_a_damaged_file_of_state_gives_way_to_the_checkpoint_before(tmp_path, caplog):
    counter = Counter()
    for _ in psvar.resumable(range(2), tmp_path, every=1, state={"n": counter, "a": np.ones(99)}):
        counter.count += 1
    [file] = (tmp_path / "step-000000002").glob("*00001.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert run_loop(tmp_path, 2, state={"n": counter, "a": np.ones(99)}) == [1]
    assert counter.count == 1
    assert "fails its checksum" in caplog.text


def fixture_loop(path, until=None):
    """The fixture is this loop's checkpoint, with until=2."""
    weights = psvar.shared(np.zeros(2), "W")
    rows = psvar.table("E", (None, 2))
    model, counter, rng = {"w": np.zeros(2, "f4"), "at": Point(0, 0)}, Counter(), random.Random(5)
    state, local = {"model": model, "counter": counter}, {"rng": rng}
    for step in psvar.resumable(range(3), path, every=2, state=state, local=local):
        if step == until:
            break
        psvar.sync()
        weights += 1
        weights.push([10, 20])
        rows.push([7], [[1, rng.random()]])
        model["w"] += step + 1
        model["at"], counter.count = Point(step, b"ab"), counter.count + 1
    psvar.sync()
    return [weights.value, rows.pull(7), model["w"], model["at"], counter.count]


def test_a_checkpoint_of_version_2_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "run" / "step-000000002")
    assert psvar.read_checkpoint(FIXTURE).state["counter"] == {"count": 2}
    rng = random.Random(5)
    total = sum(np.float32(rng.random()) for _ in range(3))
    resumed = fixture_loop(tmp_path / "run")
    assert_equal(resumed, [[33, 63], np.float32([3, total]), [6, 6], (2, b"ab"), 3])


def test_a_checkpoint_of_version_3_resumes_on_another_number_of_workers(tmp_path):
    from fixtures.make_loop_checkpoint import train

    shutil.copytree(fixture := FIXTURE.with_name("checkpoint-v3"), tmp_path / "step-000000002")
    weights, log, own = train(tmp_path)
    assert_equal([weights, own], [[15, 15], [0, 5]])
    assert (log["losses"][98:], log["best"]) == ([24.5, 24.75, 0, 1, 2], float("inf"))
    saved = psvar.read_checkpoint(fixture)
    assert_equal(saved["worker1:state:own"], [1, 5])
    assert_equal(saved.pull("E", [3]), log["rows"].pull([3]))


def test_what_was_one_thing_at_two_places_is_so_again(tmp_path):
    def tree(value):
        weight, log = np.full(2, value), [value]
        return {"in": weight, "out": weight, "logs": [log, log], "best": weight}

    run_loop(tmp_path, state={"tree": tree(1.0) | {"best": np.ones(2)}})
    for loaded in (tree(0.0), {}):
        weight = loaded.get("in")
        run_loop(tmp_path, state={"tree": loaded})
        assert_equal(loaded, tree(1.0))
        assert weight is None or loaded["in"] is weight
        assert loaded["in"] is loaded["out"] is not loaded["best"]
        assert loaded["logs"][0] is loaded["logs"][1]


def test_a_named_tuple_gets_its_fields_by_name(tmp_path):
    run_loop(tmp_path, state={"d": {"at": Point(1, 2)}})
    run_loop(
        tmp_path, state={"d": (loaded := {"at": collections.namedtuple("Point", "y x")(0, 0)})}
    )
    assert (loaded["at"].x, loaded["at"].y) == (1, 2)


def test_arrays_of_text_and_sparse_tensors_are_restored_in_place(tmp_path):
    run_loop(tmp_path, state={"names": np.array(["a", "bc"], "U9"), "one": [np.array("x")] * 2})
    run_loop(tmp_path, state={"names": (names := np.zeros(2, "U9")), "one": (one := [])})
    assert (names.tolist(), one) == (["a", "bc"], ["x", "x"])
    torch = pytest.importorskip("torch")
    psvar.save(tmp_path / "sparse", state={"edges": torch.eye(2).to_sparse()})
    psvar.load(tmp_path / "sparse", state={"edges": (edges := torch.zeros(2, 2).to_sparse())})
    assert edges.to_dense().tolist() == [[1, 0], [0, 1]]


def test_numpy_keys_get_short_names_and_can_be_exported(tmp_path):
    psvar.save(tmp_path, state={"centres": {key: np.full(1, key) for key in np.arange(50)}})
    assert max(map(len, psvar.read_checkpoint(tmp_path))) == len("state:centres/49'")
    words = "export", tmp_path, tmp_path / "out.npz", "--state", "centres"
    run([sys.executable, "-m", "psvar", *words]).check()
    assert_equal(dict(np.load(tmp_path / "out.npz")), {str(key): [key] for key in range(50)})


def test_sets_and_deques_within_an_entry_are_restored_in_place(tmp_path):
    run_loop(tmp_path, state={"d": {"seen": {1}, "window": collections.deque([2], 3)}})
    seen, window = {0}, collections.deque([0], 3)
    run_loop(tmp_path, state={"d": {"seen": seen, "window": window}})
    assert (seen, list(window)) == ({1}, [2])


def test_a_loop_that_ends_at_a_save_stays_finished_if_its_iterable_would_begin_again(tmp_path):
    class Epoch(Counter):
        def __iter__(self):
            self.count %= 4
            while self.count < 4:
                self.count += 1
                yield self.count

    for expected in ([1, 2, 3, 4], [], []):
        psvar.init()
        assert list(psvar.resumable(Epoch(), tmp_path, every=2)) == expected


def test_an_entry_that_the_iterable_advances_goes_on_with_the_right_items(tmp_path):
    def take(until):
        psvar.init()
        stream = Stream()
        items = psvar.resumable(map(str, stream), tmp_path, every=2, local={"stream": stream})
        return list(itertools.takewhile(until.__ne__, items))

    assert [take(until="4"), take(until="")] == [["1", "2", "3"], ["3", "4", "5"]]
