"""`psvar.batches`. The examples' tests resume it on real jobs."""

import itertools
from types import SimpleNamespace
from unittest import mock

import command
import numpy as np
import pytest
from launching import is_open_mpi, run_job, write_script
from numpy.testing import assert_array_equal

import psvar
from psvar._api.checkpoints.batches import Batches


def of_worker(me, workers, *arguments, live=None, epochs=2, shuffle=True, seed=0):
    job = SimpleNamespace(
        worker_id=lambda: me,
        num_workers=lambda: workers,
        live_workers=lambda: live or list(range(workers)),
        is_observer=lambda: False,
        _context=None,
    )
    of_the_job = dict.fromkeys(["_check_alike", "_limit_growth"], mock.DEFAULT)
    with mock.patch.multiple("psvar._api.checkpoints.batches", **of_the_job):
        return Batches(job, *arguments, epochs, shuffle, seed)


@pytest.mark.parametrize(("size", "batch"), [(1, 1), (2, 9), (65, 64), (100, 7), (1437, 64)])
def test_a_batch_is_the_same_on_any_number_of_workers_and_an_epoch_has_each_sample(size, batch):
    whole, count = list(of_worker(0, 1, size, batch)), -(-size // batch)
    assert len(whole) == len(of_worker(0, 1, size, batch)) == 2 * count
    for epoch in whole[:count], whole[count:]:
        assert_array_equal(np.sort(np.concatenate(epoch)), np.arange(size), strict=True)
    smallest, largest = min(map(len, whole)), max(map(len, whole))
    assert largest <= min(smallest + 1, batch)
    for workers in {min(3, smallest), smallest}:
        everyone = [of_worker(me, workers, size, batch) for me in range(workers)]
        for rows, *parts in zip(whole, *everyone, strict=True):
            assert_array_equal(np.concatenate(parts), rows)
            assert np.ptp([*map(len, parts)]) <= 1
    with pytest.raises(psvar.UsageError, match=f"as few as {smallest} sample"):
        of_worker(0, smallest + 1, size, batch)


def test_survivors_split_a_batch_evenly_and_keep_their_own_parts():
    for size, count in itertools.product(range(5, 19), range(1, 5)):
        for live in map(list, itertools.combinations(range(5), count)):
            parts = [next(iter(of_worker(me, 5, size, size, live=live))) for me in live]
            assert sorted(np.concatenate(parts)) == list(range(size))
            assert np.ptp([*map(len, parts)]) <= 1
            for me, part in zip(live, parts, strict=True):
                assert {*next(iter(of_worker(me, 5, size, size)))} <= {*part}


def test_a_job_that_loses_a_worker_sees_every_sample_of_its_later_epochs(tmp_path):
    if not is_open_mpi():
        pytest.skip("only Open MPI survives a death")
    script = """
        import os, signal, numpy as np, psvar
        psvar.init()
        seen = psvar.shared(np.zeros((3, 50)), "seen")
        for step, rows in enumerate(psvar.batches(50, 10, epochs=3)):
            if (psvar.worker_id(), step) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            seen[step // 5, rows] += 1
            psvar.sync()
        if psvar.worker_id() == 0:
            print(seen.value.max(), *seen.value.sum(axis=1))
    """
    options = "-n", 4, "--servers", "per-node", "--min-workers", 2
    outcome = command.psvar("run", *options, write_script(tmp_path, script))
    assert outcome.check().stdout == "1.0 47.0 50.0 50.0\n"  # It died with 3 samples in hand.


def test_workers_that_pass_other_arguments_are_told_and_none_waits(tmp_path):
    script = """
        import psvar
        psvar.init()
        me, comm = psvar.worker_id(), psvar.worker_comm()

        def outcome(size=12, **options):
            try:
                return len(psvar.batches(size, 6, **options))
            except psvar.MismatchError as error:
                return str(error)

        if me == 0:
            assert outcome(30) == 5  # alone, and by the same line of the helper
        else:
            comm.recv(source=0)  # until worker 0 has made all of its calls
        cases = [{"seed": me}, {"size": 12 + me}, {"epochs": 1 + me}, {"size": 18}]
        found = [outcome(**case) for case in [*cases, {"seed": me, "shuffle": False}]]
        if me == 0:
            comm.send(None, 1)
            assert found == [2, 2, 2, 3, 2], found
        else:
            for text, own in zip(found, ["seed=1", "size=13", "epochs=2"]):
                assert own in text and "but worker 0" in text, text
            assert found[3:] == [3, 2], found
        assert psvar.stats()["steps"] == 0
    """
    run_job(2, write_script(tmp_path, script)).check()


def test_every_order_is_as_likely_and_seeds_and_epochs_give_others():
    pairs = [rows[:2] @ [5, 1] for rows in of_worker(0, 1, 5, 5, epochs=2000)]
    counts = np.unique(pairs, return_counts=True)[1]
    assert len(counts) == 20 and 65 < counts.min() < counts.max() < 135
    orders = {(*rows,) for seed in range(3) for rows in of_worker(0, 1, 99, 99, seed=seed)}
    assert len(orders) == 6


def test_the_order_stays_as_it_is_since_checkpoints_depend_on_it():
    orders = [rows.tolist() for rows in of_worker(0, 1, 7, 7, seed=3)]
    assert orders == [[1, 5, 3, 2, 0, 4, 6], [4, 6, 3, 2, 1, 5, 0]]


def test_it_starts_anywhere_in_more_samples_than_fit_the_memory():
    batches = of_worker(0, 1, 10**11, 1000)
    batches.start_at(len(batches) - 2)
    rows = np.concatenate(list(batches))
    assert len({*rows}) == 2000
    assert 0 <= rows.min() < 10**9 < 99 * 10**9 < rows.max() < 10**11


@pytest.mark.parametrize(
    "arguments",
    [{"size": 0}, {"size": [1, 2]}, {"batch_size": 2.0}, {"epochs": -1}, {"seed": None}],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with psvar.init(), pytest.raises(psvar.UsageError, match=f"^{next(iter(arguments))}="):
        psvar.batches(**{"size": 9, "batch_size": 3} | arguments)


def test_data_in_place_of_its_length_is_told_the_cure():
    with psvar.init(), pytest.raises(psvar.UsageError, match=r"as in batches\(len\(X\)"):
        psvar.batches(np.zeros((9, 2)), 3)


@pytest.mark.parametrize("wrap", [lambda loader: loader, enumerate], ids=["loader", "enumerate"])
def test_a_loader_whose_workers_prefetch_resumes_where_the_loop_was(tmp_path, wrap):
    data = pytest.importorskip("torch.utils.data")
    loaded = tmp_path / "loaded"

    def collate(samples):
        with loaded.open("a") as file:
            file.write(".")
        return [*map(int, samples)]

    def run(stop, seed=0):
        loaded.write_text("")
        with psvar.init():
            batches = psvar.batches(20, 3, epochs=2, seed=seed)
            options = {"num_workers": 2, "collate_fn": collate, "multiprocessing_context": "fork"}
            loader = data.DataLoader(range(20), batch_sampler=batches, **options)
            loop = psvar.resumable(wrap(loader), tmp_path / "run", every=1)
            seen = [item[1] if wrap is enumerate else item for item in itertools.islice(loop, stop)]
            loop.close()
            return seen, [rows.tolist() for rows in batches]

    first, whole = run(stop=6)  # which is within the sixth
    with pytest.raises(psvar.Error, match="seed"):
        run(stop=None, seed=1)
    assert first[:5] + run(stop=None)[0] == whole
    assert len(loaded.read_text()) == (14 if wrap is enumerate else 9)
