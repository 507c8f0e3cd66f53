"""A repeated call takes a short cut, which must do all that the usual way does."""

import weakref

import numpy as np
import pytest
from helpers import Signals, add, assert_all, counters, lag_behind
from setups import LARGE, TIME_LIMIT

import psvar
from psvar._engine.replay import VoteReplay
from psvar._transport.mpi import _FIRST_DATA_TAG


def session():
    return psvar._current._context.session


@pytest.fixture
def replaying(monkeypatch):
    """Left to itself, the service thread has a call poll first, which may end the replay."""
    never = property(lambda _: False, lambda service, _: vars(service).update(wants_poll=True))
    monkeypatch.setattr("psvar._runtime.service.Service.wants_poll", never, raising=False)


@pytest.mark.every_setup
@pytest.mark.only(mode="sync", servers=None)
def test_a_replay_that_has_lost_a_vote_wins_later_ones(job, replaying):
    small, large = variables = counters()
    for step in range(8):
        add(variables, 1)
        if step == 3 and psvar.worker_id():
            psvar.sync(small)
        else:
            lag_behind(0 if step == 3 else None)  # so that it finds the vote lost at once
            psvar.sync()
    assert_all([small, large], 8 * job.workers)


@pytest.mark.every_setup
@pytest.mark.only(mode="sync", servers=None)
def test_a_replay_that_outlives_its_plan_is_handed_over_with_it(job, replaying):
    results = []
    for number in range(6):
        lag_behind(number % job.workers)
        results.append(psvar.allreduce(np.full(LARGE, float(number))))
        if number == 1:  # as after hundreds of other calls
            psvar.allreduce(1)
            session().rank.store.plans.clear()
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result, number * job.workers)


@pytest.mark.every_setup
@pytest.mark.only(mode="sync", servers=None)
def test_each_call_of_a_real_loop_is_replayed_whatever_comes_between(job, replaying, monkeypatch):
    me, n, means = psvar.worker_id(), job.workers, counters(reduce="mean")
    monkeypatch.setattr("psvar._runtime.driver._SECONDS_WITHOUT_POLL", TIME_LIMIT)
    monkeypatch.setattr("psvar._runtime.driver._SECONDS_WITHOUT_ANSWERS", TIME_LIMIT)
    monkeypatch.setattr(session()._driver._service, "_take_turn", lambda: None)
    run, usual_calls = session().run, []
    monkeypatch.setattr(
        session(), "run", lambda *call: usual_calls.append(call[1][0]) or run(*call)
    )
    for step in range(6):
        usual_calls.clear()
        add(means, 1)
        psvar.sync(weight=1 + me + step)
        assert psvar.average(float(step + me), weight=2) == step + (n - 1) / 2
        logged = psvar.average({"b": me, "a": np.float64(step)})
        assert repr(logged) == repr({"b": (n - 1) / 2, "a": np.float64(step)})
        assert psvar.average(np.full(2, float(step))).tolist() == [step] * 2
        assert repr(psvar.allreduce({"n": step, "loss": 0.5})) == repr(
            {"n": n * step, "loss": n / 2}
        )
        assert repr(psvar.allreduce(me, "max")) == repr(n - 1)
        assert repr(psvar.allreduce(me, "mean")) == repr((n - 1) / 2)
        assert psvar.broadcast(np.full(3, step + me), n - 1).tolist() == [step + n - 1] * 3
        assert psvar.allgather({"id": me}) == [{"id": each} for each in range(n)]
        assert psvar.allgather(np.full(LARGE, me))[n - 1][-1] == n - 1
        psvar.barrier()
        means[0].pull()
    assert usual_calls == ["pull"]
    assert_all(means, 6)


@pytest.mark.every_setup
@pytest.mark.only(mode=("sync", "async"), servers=None)
def test_replayed_numbers_meet_those_of_other_kinds_and_sizes(job):
    for odd in [1, 1, 1, 0.5, 0.5, 0.5, 2**70, 1, np.float32(2), 2**53 + 1, 1]:
        lag_behind(0 if odd == 0.5 else None)
        assert psvar.allreduce(odd if psvar.worker_id() == 1 else 1) == odd + job.workers - 1
    for odd, other, op, result in [
        (True, False, "max", True),
        (0, True, "min", 0),
        (True, True, "sum", job.workers),
        (-(2**60), 1, "min", -(2**60)),
        (2.5, 1, "min", 1.0),
        (1j, 0, "mean", 1j / job.workers),
    ]:
        own = odd if psvar.worker_id() == 1 else other
        assert repr(psvar.allreduce({"x": [own, 0.5]}, op)["x"][0]) == repr(result)


@pytest.mark.every_setup
@pytest.mark.only(mode=("sync", "async"), servers=None)
def test_replayed_pickles_may_grow_shrink_and_be_refused(job):
    me, results, expected = psvar.worker_id(), [], []
    for size in [9, 9, 9, 3, 200, 200, 201, 0, LARGE, 9, 9, 9, -1, 9, 2000, 2000, 2000, LARGE, 9]:
        lag_behind(1 if size == 201 else None)
        for call in (lambda x: [psvar.broadcast(x, 1)], lambda x: psvar.allgather(x)[:2]):
            if size < 0:
                with pytest.raises(psvar.UsageError, match="not pickle"):
                    call((lambda: 0) if me == 1 else 0)
                continue
            results += call(np.arange(size if me == 1 else 1, dtype=np.uint8))
        if size >= 0:
            own = np.arange(size, dtype=np.uint8)
            expected += [own, np.zeros(1, np.uint8), own]
    for result, right in zip(results, expected, strict=True):  # none is a view of a later one
        np.testing.assert_array_equal(result, right, strict=True)
        assert result.flags.writeable


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_a_replay_that_is_handed_over_half_way_goes_on_with_its_vote(job, replaying, monkeypatch):
    def until_the_small_one_is_done(replay, *_):
        start = small[0]
        while small[0] == start and (is_done := proceed(replay, 0, 1)) is None:
            pass
        return is_done

    small, large = counters(optimizer=psvar.optim.SGD(1))
    proceed = VoteReplay.proceed
    monkeypatch.setattr(VoteReplay, "proceed", until_the_small_one_is_done)
    monkeypatch.setattr("psvar._runtime.driver._SECONDS_WITHOUT_POLL", 0)
    for _ in range(5):
        add([small, large], 1)
        psvar.sync()
    assert_all([small, large], 5 * job.workers)


@pytest.mark.only(mode="sync", servers=None)
def test_a_replay_keeps_no_array_of_its_caller(job, replaying):
    for number in range(4):
        lag_behind(0 if number == 2 else None)
        array = np.ones(LARGE)
        result = psvar.allreduce(array)
        references = weakref.ref(array), weakref.ref(result)
        del array, result
        assert all(reference() is None for reference in references)


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_a_variable_that_is_replaced_between_replays_is_named(job, replaying, monkeypatch):
    small, large = counters()
    with monkeypatch.context() as patch:  # no replay hands over
        patch.setattr("psvar._runtime.driver._SECONDS_WITHOUT_POLL", TIME_LIMIT)
        for _ in range(4):
            large += 1
            psvar.sync()
    small = small + 1
    with pytest.raises(psvar.UsageError, match="'n5' has been replaced"):
        psvar.sync()


@pytest.mark.only(mode="sync", servers=None, path="two_hosts")
def test_data_of_lost_votes_does_not_pile_up(job):
    large, signals = psvar.shared(np.zeros(LARGE), "large", reduce="mean"), Signals()
    for _ in range(8):  # The first host disagrees within itself, and the second votes.
        large += 1
        psvar.sync(weight=0 if psvar.worker_id() == 1 else 1)
    if psvar.worker_id():
        signals.wait(0)
    else:
        has_piled_up = session().rank.transport._comm.Iprobe(tag=_FIRST_DATA_TAG)
        signals.release_all()
        assert not has_piled_up


@pytest.mark.only(mode="sync", servers=None)
def test_steps_long_enough_for_the_service_thread_to_wake_are_replayed(job, monkeypatch):
    always = property(lambda _: True, lambda service, _: vars(service).update(wants_poll=True))
    monkeypatch.setattr("psvar._runtime.service.Service.wants_poll", always, raising=False)
    starts, start = [], VoteReplay.start
    monkeypatch.setattr(VoteReplay, "start", lambda *given: starts.append(1) or start(*given))
    variables = counters()
    for _ in range(20):
        add(variables, 1)
        psvar.sync()
    assert_all(variables, 20 * job.workers)
    assert starts


def messages_in(loop):
    """Of all workers, once each call has been made before."""
    loop()
    psvar.barrier()
    before = psvar.stats()["messages_sent"]
    loop()
    return psvar.allreduce(psvar.stats()["messages_sent"] - before)


@pytest.mark.every_setup
@pytest.mark.only(mode=("sync", "stale"), path="shared_memory")
def test_a_loop_on_one_host_needs_no_coordinator(job, untold_waits):
    variables, table = counters(), psvar.table("T", (8, 2))

    def loop():
        for step in range(5):
            add(variables, 1)
            psvar.sync()
            table.push([step], np.ones((1, 2)))
            psvar.sync()
            table.put([], [])  # rows would go in messages
            psvar.sync()
            assert psvar.average(float(step), wait=False).wait() == step
            assert psvar.allreduce(1) == job.workers
            psvar.barrier()

    assert messages_in(loop) == 0
    psvar.sync(barrier=True)
    assert_all(variables, 10 * job.workers)
    assert table.pull([4]).tolist() == [[2 * job.workers] * 2]


@pytest.mark.only(mode="sync", servers=None, path="shared_memory")
def test_after_a_save_no_request_is_expected(job, tmp_path):
    """Or each call of the next second would begin with a poll."""
    counters()
    psvar.save(psvar.broadcast(tmp_path) / "saved")
    assert not session().rank.progress.requests
