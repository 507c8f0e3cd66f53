"""A resumed loop sees the items of an unbroken one, or raises. A `break` stands for a kill."""

import dataclasses
import functools
import itertools
import random

import numpy as np
import pytest

import psvar
from psvar._api.checkpoints import generators

Batch = dataclasses.make_dataclass("Batch", ["rows"])


@pytest.fixture(autouse=True)
def _end_job():
    yield
    psvar.shutdown()


def take(items, path, until=None, body=lambda: None, **options):
    """In a job of its own. Returns all that this run and the earlier ones have seen."""
    psvar.init()
    seen = []
    local = {"seen": seen} | options.pop("local", {})
    for item in psvar.resumable(items(), path, local=local, **{"every": 1} | options):
        if len(seen) == until:
            break
        seen.append((np.asarray(item).tolist(), body()))
    return seen


def shuffled(rng, epochs=3):
    return (item for _ in range(epochs) for item in rng.permutation(4).tolist())


def test_the_global_generators_are_saved_unasked(tmp_path):
    def train(path, seed, until=None):
        random.seed(seed), np.random.seed(seed)
        return take(
            lambda: ((n, random.random()) for n in shuffled(np.random)),
            path,
            until,
            lambda: (random.random(), np.random.randn()),
        )

    train(tmp_path / "broken", 0, until=5)
    train(tmp_path / "broken", 1, until=9)
    assert train(tmp_path / "broken", 2) == train(tmp_path / "unbroken", 0)
    assert list(psvar.read_checkpoint(tmp_path / "broken")) == []


@pytest.mark.parametrize("make", [np.random.default_rng, lambda n: np.random.seed(n) or np.random])
def test_the_records_of_an_iterables_draws_stay_few(tmp_path, monkeypatch, make):
    def train(path, seed, until=None):
        rng = make(seed)
        return take(lambda: shuffled(rng, 9), path, until, rng.random, local={"rng": rng}, every=3)

    monkeypatch.setattr(generators, "_MOST_RECORDS", 3)
    for seed, until in enumerate([4, 10, 13, 26]):
        train(tmp_path / "broken", seed, until)
    unbroken = train(tmp_path / "unbroken", 0)
    assert train(tmp_path / "broken", 9) == unbroken
    assert len({draw for _, draw in unbroken}) == 36
    assert len({tuple(item for item, _ in unbroken[n : n + 4]) for n in range(12, 36, 4)}) > 1
    draws = psvar.read_checkpoint(tmp_path / "broken")._reader.manifest.loop.workers[0].iterable
    assert len(draws["draws"]["items"]) == 3


def test_a_cached_normal_number_is_part_of_a_generators_state(tmp_path):
    def train(path, seed, until=None):
        np.random.seed(seed)
        return take(lambda: (np.random.randn(3) for _ in range(9)), path, until, np.random.randn)

    train(tmp_path / "broken", 0, until=5)
    assert train(tmp_path / "broken", 1) == train(tmp_path / "unbroken", 0)


def test_a_finished_loop_that_is_made_longer_shuffles_as_an_unbroken_one(tmp_path):
    def train(path, epochs, seed, until=None):
        np.random.seed(seed)
        return take(lambda: shuffled(np.random, epochs), path, until, np.random.rand)

    train(tmp_path / "broken", 1, 0)
    train(tmp_path / "broken", 3, 1, until=6)
    assert train(tmp_path / "broken", 3, 2) == train(tmp_path / "unbroken", 3, 0)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (lambda: range(9), lambda: range(0, 18, 2), "'step': 1.*'step': 2"),
        (lambda: "abcdefg", lambda: "bacdefg", "items differ"),
        (lambda: iter(np.eye(9)), lambda: iter(np.eye(9)[::-1]), "items differ"),
        (lambda: psvar.batches(9, 1), lambda: psvar.batches(9, 1, seed=1), "'seed': 0.*'seed': 1"),
        (
            lambda: map(list, psvar.batches(12, 1)),
            lambda: map(list, psvar.batches(12, 2)),
            "'batch_size': 1.*'batch_size': 2",
        ),
    ],
)
def test_other_items_raise_unless_that_is_allowed(tmp_path, first, second, cause):
    seen = take(first, tmp_path, until=5)
    with pytest.raises(psvar.CheckpointError, match=f"skip or repeat.*{cause}.*another path"):
        take(second, tmp_path)
    assert take(second, tmp_path, strict=False)[:5] == seen


def test_batches_that_are_dataclasses_are_compared_too(tmp_path):
    def train(rows):
        psvar.init()
        loop = psvar.resumable(map(Batch, rows), tmp_path, every=1)
        return [batch.rows.argmax() for batch in itertools.islice(loop, 3)]

    assert [train(np.eye(9)), train(np.eye(9))] == [[0, 1, 2], [2, 3, 4]]
    with pytest.raises(psvar.CheckpointError, match="items differ"):
        train(np.eye(9)[::-1])


def test_a_long_loop_is_compared_by_a_sample_that_leaves_out_rates(tmp_path):
    take(lambda: ((n, 0.5) for n in range(900)), tmp_path, until=700, every=350)
    with pytest.raises(psvar.CheckpointError, match="items differ"):
        take(lambda: ((min(n, 600), 0.5) for n in range(900)), tmp_path)
    assert len(take(lambda: ((n, 0.25) for n in range(900)), tmp_path, every=350)) == 900


def test_a_loop_that_is_made_shorter_than_its_run_says_so(tmp_path):
    take(lambda: range(5), tmp_path)
    with pytest.raises(psvar.CheckpointError, match=r"already past the end.* 5 .* 3 items"):
        take(lambda: range(3), tmp_path)
    assert len(take(lambda: range(3), tmp_path, strict=False)) == 5


def test_batches_go_on_at_once_and_may_get_more_epochs(tmp_path, monkeypatch):
    take(lambda: psvar.batches(6, 2), tmp_path)
    drawn, part = [], type(psvar.batches(6, 2))._own_part
    monkeypatch.setattr(
        type(psvar.batches(6, 2)), "_own_part", lambda *a: drawn.append(1) or part(*a)
    )
    seen = take(lambda: psvar.batches(6, 2, epochs=2), tmp_path)
    assert len(drawn) == 3
    assert [rows for rows, _ in seen] == [rows.tolist() for rows in psvar.batches(6, 2, epochs=2)]


class Loader:
    """As torchdata's: a loaded state is for the next epoch, and the last one begins anew."""

    collate_fn = None

    def __init__(self, size):
        self.size, self.done, self.loaded = size, 0, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.done, self.loaded = self.loaded, 0
        while self.done < self.size:
            self.done += 1
            yield self.done
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.loaded = state["done"]


def test_a_stateful_loader_that_is_made_longer_goes_on(tmp_path):
    for size in (3, 3, 5, 5):
        seen = take(functools.partial(Loader, size), tmp_path)
        assert [item for item, _ in seen] == [*range(1, size + 1)]


def test_a_stateful_loader_that_is_an_entry_and_is_skipped_through_loses_nothing(tmp_path):
    def train(until=None):
        loader = Loader(3)
        epochs = itertools.chain.from_iterable([loader] * 3)
        return take(lambda: epochs, tmp_path, until, local={"loader": loader})

    train(until=2)
    assert [item for item, _ in train()] == [1, 2, 3] * 3


def test_an_unseeded_torch_loader_keeps_its_order(tmp_path):
    torch = pytest.importorskip("torch")

    def train(until=None):
        torch.seed()
        loader = torch.utils.data.DataLoader(range(20), shuffle=True)
        return take(lambda: loader, tmp_path, until, lambda: torch.rand(1).item(), every=5)

    train(until=12)
    assert sorted(item for [item], _ in train()) == list(range(20))
