"""resumable. A `break` stands for a kill here: neither saves."""

import functools
import itertools
import os
import shutil
import signal
import time
import zlib

import numpy as np
import pytest
from helpers import Signals, lag_behind, triangle
from mpi4py import MPI
from numpy.testing import assert_array_equal
from setups import LARGE

import psvar


@pytest.fixture
def folder(tmp_path):
    """Each rank has its own, and worker 0's counts."""
    return tmp_path


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def train(path, passes=lambda worker: 11, until=None, **options):
    """Between two passes it has unsynced changes, an open push, held rows and a missed step."""
    me = psvar.worker_id()
    rng, adam = np.random.default_rng(me), psvar.optim.Adam(0.1)
    weights = psvar.shared(np.zeros(LARGE, np.float32), "W", reduce="mean", optimizer=adam)
    rare = psvar.shared(np.zeros(3), "rare")
    counts = psvar.shared(np.zeros(LARGE), "counts")
    rows = psvar.table("rows", (None, 2), optimizer=psvar.optim.Adagrad(0.1))
    history, seen = [], {"passes": 0}
    state, local = {"seen": seen}, {"rng": rng, "history": history}
    for step in psvar.resumable(range(passes(me)), path, state=state, local=local, **options):
        if step == until:
            return None
        keys = rng.integers(9, size=4)
        history.append(rows.pull(keys))
        weights += rng.standard_normal(LARGE, np.float32)
        rare += rng.random()
        psvar.sync(*[weights] * (step % 3 == 2), *[rare] * (step % 5 == me), counts)
        counts.push(rng.random(LARGE))
        for _ in range(2):
            rows.push(keys, grad=rng.random((4, 2)))
        seen["passes"] += 1
    psvar.sync(barrier=True)
    arrays = weights.value, rare.value, counts.value, rows.pull(range(9)), *history
    return [array.tobytes() for array in arrays]


@pytest.mark.every_setup
@pytest.mark.only(mode="sync")
def test_a_resumed_loop_has_the_bits_of_one_that_never_saved(setup, folder):
    unbroken = setup.run(lambda: train(folder / "unbroken"))
    for until in (3, 5, 9):
        setup.run(lambda until=until: train(folder / "broken", until=until, every=2))
    for _ in range(2):  # the second finds it finished
        assert setup.run(lambda: train(folder / "broken", every=2)) == unbroken


@pytest.mark.every_setup
def test_each_pass_counts_once_although_the_loops_differ_in_length(setup, folder):
    def count(until=None):
        me, done = psvar.worker_id(), []
        total = psvar.shared(np.zeros(LARGE), "total")
        for step in psvar.resumable(range(3 + 2 * me), folder, every=2, local={"done": done}):
            if step == until:
                break
            done.append(step)
            total += 1
            if step % 2:
                psvar.sync()
        psvar.sync(barrier=True)
        if until is None:
            assert done == list(range(3 + 2 * me))
            assert_array_equal(total.value, setup.workers + 2 * triangle(setup.workers))
        if me == 0 and (setup.mode == "sync" or not until):
            saved = psvar.read_checkpoint(folder)
            lengths = [3 + 2 * worker for worker in range(setup.workers)]
            assert saved.worker_steps == tuple(min(n, 6 if until else n) for n in lengths)

    setup.run(lambda: count(until=6))
    setup.run(count)
    setup.run(count)


@pytest.mark.only(mode="sync")
def test_a_loop_with_no_psvar_calls_saves_at_multiples_and_at_its_end(job, folder):
    assert list(psvar.resumable("abcdefg", folder, every=3, keep=5)) == list("abcdefg")
    if psvar.worker_id() == 0:
        assert saved_steps(folder) == [3, 6, 7]


@pytest.mark.every_setup
def test_a_timed_save_holds_up_no_wait_that_psvar_cannot_see(job, folder):
    signals, me = Signals(), psvar.worker_id()
    for _ in psvar.resumable(range(12), folder, seconds=1e-3 * (1 + me), keep=99):
        time.sleep(2e-3)
        signals.release((me + 1) % job.workers)
        signals.wait((me - 1) % job.workers)
    if me == 0:
        assert len(saved_steps(folder)) > 1
        for path in folder.iterdir():
            assert np.ptp(psvar.read_checkpoint(path).worker_steps) <= (job.mode != "sync") * 3


@pytest.mark.only(servers=None, mode="sync")
def test_a_save_that_would_deadlock_is_put_off(job, folder, caplog):
    for step in psvar.resumable(range(3), folder, every=1, keep=9):
        if step == (psvar.worker_id() == 1):
            psvar.average(1)
    psvar.barrier()
    assert psvar.allreduce(sum("1 iterations is put off" in text for text in caplog.messages)) == 1
    if psvar.worker_id() == 0:
        assert saved_steps(folder) == [2, 3]


@pytest.mark.every_setup
@pytest.mark.parametrize("at_top", [True, False])
def test_saves_go_on_after_one_has_broken_out(setup, folder, at_top):
    def count(total):
        done = psvar.shared(np.zeros(1), "done")
        for step in psvar.resumable(iter(range(total)), folder, every=2):
            if step >= 3 and psvar.worker_id() == 1 and (at_top or total > 7):
                break
            psvar.sync()
            done += 1
            if step == 2 and psvar.worker_id() == 1 and not at_top:
                break
        psvar.sync(barrier=True)
        assert done[0] == total * (setup.workers - 1) + 3
        if psvar.worker_id() == 0:
            assert psvar.read_checkpoint(folder).worker_steps[:3] == (total, 3, total)

    setup.run(lambda: count(7))
    setup.run(lambda: count(9))


def test_what_precedes_a_break_counts_once(setup, folder):
    def count(total):
        done, log = psvar.shared(np.zeros(1), "done"), []
        for step in psvar.resumable(range(total), folder, every=2, local={"log": log}):
            done += 1
            log.append(step)
            if (psvar.worker_id(), step) == (1, 2):
                break
            psvar.sync()
        psvar.sync(barrier=True)
        assert done[0] == total * (setup.workers - 1) + 3
        assert log == list(range(3 if psvar.worker_id() == 1 else total))

    for total in (6, 8, 10):
        setup.run(lambda total=total: count(total))


def test_the_copies_and_the_lock_go_once_all_have_broken_out(job, folder):
    for _ in psvar.resumable(range(9), folder, local={"model": np.zeros(LARGE)}):
        break
    loop, deadline = psvar._current._context.checkpoints.loop, time.monotonic() + 30
    while psvar.allreduce(int(bool(loop.snapshot or list(folder.glob("*.lock"))))):
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.only(mode="async")
def test_a_save_takes_each_worker_where_it_is(setup, folder):
    """Worker 1 ends its first pass only once another has asked for the save."""

    def count(until=None):
        me, done = psvar.worker_id(), psvar.shared(np.zeros(setup.workers), "done")
        passes = psvar._current._context.session.rank.protocol.passes
        for step in psvar.resumable(range(20), folder, every=10, keep=9):
            if step == until:
                break
            while until and (me, step) == (1, 0) and not passes.is_asked:
                time.sleep(0.001)
            done[me] += 1
            psvar.sync()
        psvar.sync(barrier=True)
        return done.value.tolist()

    setup.run(lambda: count(until=11))
    if MPI.COMM_WORLD.rank == 0:
        first, *later = sorted(folder.glob("step-*"))
        saved = psvar.read_checkpoint(first)
        assert max(saved.worker_steps) >= 10 > saved.worker_steps[1]
        assert tuple(saved["done"]) == saved.worker_steps
        for path in later:
            shutil.rmtree(path)
    assert setup.run(count) in ([20] * setup.workers, None)


@pytest.mark.every_setup
@pytest.mark.only(mode="sync")
@pytest.mark.parametrize("compress", [None, psvar.TopK(0.05)], ids=["overlap", "compression"])
def test_overlap_and_compression_resume_to_the_bits_of_a_run_with_no_saves(setup, folder, compress):
    def train(steps, until=None):
        me, options = psvar.worker_id(), {"reduce": "mean", "compress": compress}
        plain = psvar.shared(np.zeros(LARGE), "plain", **options)
        ruled = psvar.shared(np.zeros(LARGE), "ruled", optimizer=psvar.optim.Adam(0.1), **options)
        for step in steps():
            if step == until:
                return None
            for variable in (plain, ruled):
                variable += np.sin(variable.value + np.arange(LARGE) * (step + me))
            psvar.sync(wait=bool(compress))
        psvar.sync(barrier=True)
        return zlib.crc32(plain.value), zlib.crc32(ruled.value)  # a diff of bytes takes minutes

    def loop():
        return psvar.resumable(range(7), folder, every=2)

    unsaved = setup.run(lambda: train(lambda: range(7)))
    for until in (3, 5):
        setup.run(lambda until=until: train(loop, until))
    # The second finds it finished. A server, which checks nothing, must not begin a job alone.
    assert [setup.run(lambda: train(loop)) for _ in range(2)] == [unsaved] * 2


@pytest.mark.only(mode="async", servers=None)
def test_another_number_of_workers_leaves_out_what_the_faster_ones_had_done(setup, folder):
    def count(until=None, wrap=lambda batches: batches):
        """Worker 1 ends its first batch only once another has asked for the save."""
        passes = psvar._current._context.session.rank.protocol.passes
        seen = psvar.shared(np.zeros(2400), "seen")
        loop = psvar.resumable(wrap(psvar.batches(2400, 60)), folder, every=until or 3, keep=99)
        for step, rows in enumerate(loop):
            while until and (psvar.worker_id(), step) == (1, 0) and not passes.is_asked:
                time.sleep(0.001)
            seen[rows] += 1
            psvar.sync()
        psvar.sync(barrier=True)
        assert_array_equal(seen.value, 1)

    def keep_first(count):
        """As if the job had been killed after so many saves."""
        for path in sorted(folder.glob("step-*"))[count:]:
            shutil.rmtree(path)

    def refused():
        with pytest.raises(psvar.CheckpointError, match="trained on twice"):
            count(wrap=iter)

    setup.run(lambda: count(until=20))
    keep_first(1)
    psvar.run(refused, mode="async", servers=1)
    psvar.run(count, mode="sync", servers=1)
    keep_first(2)
    psvar.run(count, mode="sync", servers=2)


@pytest.mark.only(mode="sync", servers=None)
@pytest.mark.parametrize("servers", [(2, None), (None, 2)], ids=["more", "fewer"])
def test_open_pushes_count_once_on_another_number_of_workers(setup, folder, servers):
    def train(total):
        rows = psvar.table("E", (1,), "f8", reduce="mean", optimizer=psvar.optim.SGD(0.5))
        for _ in psvar.resumable(range(total), folder):
            gradient = rows.pull([0]) - 1
            psvar.average(0)
            rows.push([0], grad=gradient)
        psvar.barrier()
        assert rows.pull([0]) == 1 - 0.5**total

    psvar.run(lambda: train(2), servers=servers[0])
    psvar.run(lambda: train(9), servers=servers[1])


@pytest.mark.only(mode="sync")
def test_puts_and_patches_of_an_open_step_resume(setup, folder):
    def count(path, total):
        me, table = psvar.worker_id(), psvar.table("E", (300, 3), "uint64")
        for step in psvar.resumable(range(total), path):
            seen = table.pull(slice(None))
            table.push(slice(None), 1)
            table.put(me, seen[me + 1, :2] * 2, slice(2))
            if step % 2:
                table.push_at([me, 299], 1, step)
            table.put([9], step)
        psvar.barrier()
        return table.pull().tolist()

    for total in (1, 2):
        setup.run(functools.partial(count, folder / "broken", total))
    resumed = setup.run(lambda: count(folder / "broken", 4))
    assert resumed == setup.run(lambda: count(folder / "whole", 4))


@pytest.mark.only(mode="sync", servers=None)
def test_a_further_worker_may_draw_samples_of_its_own(setup, folder):
    def draw(total):
        rng = np.random.default_rng(psvar.worker_id())
        return len(list(psvar.resumable((rng.random(8) for _ in range(total)), folder)))

    psvar.run(lambda: draw(3), servers=1)
    assert setup.run(lambda: draw(5)) == 2


@pytest.mark.only(mode="sync", servers=None)
def test_batches_resume_on_another_number_of_workers_and_split_data_raises(setup, folder, capsys):
    def count(name, until=None):
        me, workers = psvar.worker_id(), psvar.num_workers()
        items = {
            "batches": lambda: psvar.batches(48, 12),
            "wrapped": lambda: (rows for rows in psvar.batches(48, 12)),
            "each batch split": lambda: (
                rows[me::workers] for rows in np.arange(48).reshape(4, 12)
            ),
            "by id": lambda: range(me, 48, workers),
            "by id, counted": lambda: range(48 // workers),
            "by id, of no length": lambda: iter(np.arange(48)[me::workers].reshape(-1, 4)),
        }[name]()
        seen = psvar.shared(np.zeros(48), "seen")
        for step, rows in enumerate(psvar.resumable(items, folder / name, every=2)):
            if step == until:
                return
            psvar.sync()
            seen[rows] += 1  # which the save finds unsynced
        psvar.sync(barrier=True)
        assert_array_equal(seen.value, 1)

    def refused(name):
        with pytest.raises(psvar.CheckpointError, match="would skip or repeat data"):
            count(name)

    for name in (
        "batches",
        "wrapped",
        "each batch split",
        "by id",
        "by id, counted",
        "by id, of no length",
    ):
        setup.run(lambda name=name: count(name, until=2))
        psvar.run(lambda name=name: (refused if "by id" in name else count)(name), servers=1)
    assert "local=" not in capsys.readouterr().err


def test_what_follows_a_finished_loop_may_meet_the_others_passes(job, folder):
    passes = 1 if psvar.worker_id() == 0 else 3
    last = np.zeros(1)
    for step in psvar.resumable(range(passes), folder, every=2, local={"last": last}):
        last[0] = step + 1
        psvar.barrier()
    last[0] = -1
    for _ in range(3 - passes):
        psvar.barrier()
    psvar.barrier()
    if psvar.worker_id() == 0:
        saved = psvar.read_checkpoint(folder)
        assert (saved["worker0:local/last"], saved["worker1:local/last"]) == (1, 3)


@pytest.mark.every_setup
def test_sigusr1_on_one_worker_saves_and_stops_all(setup, folder):
    def count(signals_at):
        total = {"sum": 0}
        for step in psvar.resumable(range(30), folder, state={"total": total}):
            total["sum"] += psvar.average(step)
            if step == signals_at and psvar.worker_id() == 1:
                os.kill(os.getpid(), signal.SIGUSR1)
        return total["sum"]

    with pytest.raises(SystemExit) as stopped:
        setup.run(lambda: count(signals_at=4))
    assert stopped.value.code == 75
    assert setup.run(lambda: count(signals_at=None)) in (triangle(29), None)


@pytest.mark.only(mode="async")
def test_a_signal_brings_workers_of_any_pace_to_one_position(setup, folder):
    def train():
        for step in psvar.resumable(range(10**9), folder):
            time.sleep(0.001 + 0.01 * (psvar.worker_id() == 1))
            if (step, psvar.worker_id()) == (30, 0):
                os.kill(os.getpid(), signal.SIGUSR1)

    with pytest.raises(SystemExit):
        setup.run(train)
    if MPI.COMM_WORLD.rank == 0:
        assert len(set(psvar.read_checkpoint(folder).worker_steps)) == 1


@pytest.mark.only(servers=None, mode="sync")
def test_another_number_of_workers_takes_the_lowest_unfinished_position(setup, folder, capsys):
    def first():
        me, model = psvar.worker_id(), np.zeros(2)
        state, local = {"model": model}, {"own": [me]}
        for step in psvar.resumable(
            range(9 if me else 1), folder, every=4, state=state, local=local
        ):
            if step == 5:
                break
            model += 1

    def second():
        model, own = np.zeros(2), ["new"]
        steps = psvar.resumable(range(9), folder, state={"model": model}, local={"own": own})
        assert (model.tolist(), own, list(steps)) == ([5, 5], ["new"], [5, 6, 7, 8])
        assert psvar.allreduce(capsys.readouterr().err.count("4 worker(s), whose local=")) == 1

    setup.run(first)
    psvar.run(second, mode="async", servers=1)


@pytest.mark.every_setup
def test_a_finished_workers_changes_are_saved_until_a_step_has_taken_them(setup, folder):
    def count():
        total = psvar.shared(np.zeros(LARGE), "total")
        for _ in psvar.resumable(range(3 if psvar.worker_id() else 1), folder, every=2):
            total += 1
            psvar.average(0)  # which lets worker 0 go on to a sync that the others have yet to join
        psvar.sync(barrier=True)
        assert_array_equal(total.value, 3 * setup.workers - 2)

    setup.run(count)
    setup.run(count)


@pytest.mark.only(mode="async")
def test_a_barrier_after_a_finished_loop_is_not_taken_for_a_sync(setup, folder):
    def count():
        me, total = psvar.worker_id(), psvar.shared(np.zeros(LARGE), "total")
        has_met = False
        for step in psvar.resumable(range(2 if me else 1), folder):
            total += 1
            if step == 1:
                psvar.sync()
                psvar.barrier()
                has_met = True
        if not has_met:
            psvar.barrier()
        psvar.barrier()
        psvar.sync(barrier=True)
        assert_array_equal(total.value, 2 * setup.workers - 1)

    setup.run(count)
    setup.run(count)


@pytest.mark.only(mode=("sync", "async"))
def test_a_finished_worker_that_syncs_one_variable_keeps_its_changes_to_another(setup, folder):
    def count():
        me = psvar.worker_id()
        often, rare = (psvar.shared(np.zeros(LARGE), name) for name in ("often", "rare"))
        for step in psvar.resumable(range(2 if me else 1), folder):
            often += 1
            rare += 1
            if step == 1:
                psvar.sync(often)
                psvar.average(0)
        if me == 0:
            psvar.sync(often)
        psvar.barrier()
        psvar.sync(barrier=True)
        assert_array_equal([often.value, rare.value], 2 * setup.workers - 1)

    setup.run(count)
    setup.run(count)


@pytest.mark.only(mode="sync", servers=None)
def test_a_save_waits_for_an_average_that_is_writing_to_an_entry(job, folder):
    model = np.full(100 * LARGE, float(psvar.worker_id()))
    for _ in psvar.resumable(range(1), folder, state={"model": model}):
        handle = psvar.average(model, inplace=True, wait=False)
    handle.wait()
    if psvar.worker_id() == 0:
        assert_array_equal(psvar.read_checkpoint(folder).state["model"], model)


@pytest.mark.only(mode="sync")
@pytest.mark.parametrize("breaks", [True, False])
def test_a_save_meets_an_overlapped_step_that_another_worker_has_not_made(job, folder, breaks):
    W, is_first = psvar.shared(np.zeros(1), "W"), psvar.worker_id() == 0
    for step in psvar.resumable(range(2), folder, every=1):
        if is_first and step == 1:
            if breaks:
                lag_behind(0)
                break
            continue
        W += 1
        psvar.sync(wait=False)
    psvar.sync(barrier=True)
    assert W[0] == 2 * job.workers - 1


@pytest.mark.parametrize("lengths", [(2, 2), (1, 3)])
def test_no_copy_of_the_entries_outlives_the_last_save(job, folder, lengths):
    passes = lengths[psvar.worker_id() > 0]
    for _ in psvar.resumable(range(passes), folder, every=2, local={"model": np.zeros(LARGE)}):
        psvar.average(0)
    psvar.barrier()
    assert psvar._current._context.checkpoints.loop.snapshot is None


@pytest.mark.only(servers=None)
def test_a_short_loop_that_is_made_longer_resumes_from_its_newer_saves(setup, folder):
    def steps(short, until=None):
        loop = psvar.resumable(range(short if psvar.worker_id() else 10), folder, every=2)
        seen = list(itertools.takewhile(lambda step: step != until, loop))
        loop.close()
        return psvar.allgather(seen)[1]

    assert setup.run(lambda: steps(3)) == [0, 1, 2]
    for until, expected in ((5, [3, 4]), (7, [5, 6]), (None, [7, 8])):
        assert setup.run(lambda until=until: steps(9, until)) == expected
