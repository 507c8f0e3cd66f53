"""A caller's mistake raises UsageError, names what was wrong, and changes nothing."""

import pickle

import numpy as np
import pytest
from helpers import add, assert_all, counters
from setups import LARGE, RANKS, TIME_LIMIT

import psvar

# Each is a mistake on the variables `floats` and `ints`, and what its message must say.
MISTAKES = {
    "push of a wrong shape": (lambda f, i: f.push(np.ones(7)), r"floats.*\(7,\)|\(7,\).*floats"),
    "push that would broadcast": (lambda f, i: f.push(1.0), "shape"),
    "push of complex to float": (lambda f, i: f.push(np.ones(LARGE, complex)), "complex"),
    "push of float to int": (lambda f, i: i.push(np.ones(3)), "float64"),
    "push of text": (lambda f, i: i.push(["a", "b", "c"]), "ints"),
    "push of a ragged list": (lambda f, i: i.push([1, [2, 3], 4]), "ints"),
    "value of a wrong shape": (lambda f, i: setattr(f, "value", np.ones(7)), "shape"),
    "value of a wrong dtype": (lambda f, i: setattr(i, "value", np.ones(3)), "float64"),
    "name declared twice": (lambda f, i: psvar.shared(np.ones(LARGE), "floats"), "floats"),
    "name that is no string": (lambda f, i: psvar.shared(np.ones(3), 5), "name"),
    "same memory twice": (lambda f, i: psvar.shared(f.value, "alias"), "floats"),
    "overlapping memory": (lambda f, i: psvar.shared(f.value[5::2], "alias"), "floats"),
    "unsupported dtype": (lambda f, i: psvar.shared(np.ones(3, bool), "new"), "bool"),
    "value of objects": (lambda f, i: psvar.shared({"a": 1}, "new"), "new"),
    "unknown reduce": (lambda f, i: psvar.shared([1.0], "new", reduce="avg"), "reduce.*mean"),
    "root that is no worker": (lambda f, i: psvar.shared([1.0], "new", root=RANKS), "root"),
    "negative root": (lambda f, i: psvar.shared([1.0], "new", root=-1), "root"),
    "sync of a plain array": (lambda f, i: psvar.sync(f, f - 1), "shared"),
    "negative weight": (lambda f, i: psvar.sync(weight=-1), "weight"),
    "NaN weight": (lambda f, i: psvar.sync(weight=np.nan), "weight"),
    "weight that is no number": (lambda f, i: psvar.sync(weight="2"), "weight"),
    "shared dict": (lambda f, i: psvar.shared({"a": np.ones(2)}, "d"), "dict.*psvar.share"),
}
# All workers make these.
COLLECTIVE_MISTAKES = {
    "assign of a wrong shape": (lambda f, i: f.assign(np.ones(7), root=1), "shape"),
    "assign from no worker": (lambda f, i: f.assign(np.ones(LARGE), root=RANKS), "root"),
    "unknown op": (lambda f, i: psvar.allreduce(1, "product"), "op.*sum"),
    "allreduce of text": (lambda f, i: psvar.allreduce("one"), "str.*numbers"),
    "allreduce of a dict with text": (
        lambda f, i: psvar.allreduce({"tag": "a"}),
        "'x/tag' is a str",
    ),
    "broadcast from no worker": (lambda f, i: psvar.broadcast(1, root=RANKS), "root"),
    "broadcast of a lambda": (lambda f, i: psvar.broadcast(lambda: 0, root=1), "not pickle"),
}


def test_each_mistake_is_named_and_the_job_goes_on(job):
    floats, ints = psvar.shared(np.zeros(LARGE), "floats"), psvar.shared([0, 0, 0], "ints")
    psvar.barrier()
    add([floats, ints], 1)
    mistakes = (MISTAKES if psvar.worker_id() == 1 else {}) | COLLECTIVE_MISTAKES
    for mistake, message in mistakes.values():
        with pytest.raises(psvar.UsageError, match=f"(?s){message}"):
            mistake(floats, ints)
    assert_all([floats, ints], 1)
    assert (psvar.stats()["steps"], psvar.stats()["bytes_sent"]) == (0, 0)
    psvar.sync(barrier=True)
    assert_all([floats, ints], job.workers)
    assert_all([psvar.shared([2.0], "new")], 2)


@pytest.mark.only(mode=("stale", "async"))
def test_a_mean_takes_no_weight_outside_sync_mode(job):
    total, means = psvar.shared(np.zeros(3), "total"), counters(reduce="mean")
    add([total, *means], 12)
    with pytest.raises(psvar.UsageError, match=r"(?s)weight.*sync"):
        psvar.sync(weight=2)
    psvar.sync(barrier=True)
    assert_all([total], 12 * job.workers)
    assert_all(means, 12)


def assert_init_still_works():
    assert psvar.run(lambda: psvar.allreduce(1), timeout=TIME_LIMIT) == RANKS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "bsp"}, "mode.*async"),
        ({"mode": "stale"}, "staleness"),
        ({"mode": "stale", "staleness": -1}, "staleness"),
        ({"mode": "stale", "staleness": 1.5}, "staleness"),
        ({"mode": "sync", "staleness": 2}, "staleness"),
        ({"servers": RANKS}, "servers.*worker"),
        ({"servers": RANKS + 1}, "servers.*worker"),
        ({"servers": -1}, "servers"),
        ({"servers": "all"}, "servers.*per-node"),
        ({"timeout": -1}, "timeout"),
        ({"warn_after": "soon"}, "warn_after"),
        ({"comm": "world"}, "comm"),
    ],
    ids=str,
)
def test_a_bad_option_of_init(options, message):
    with pytest.raises(psvar.UsageError, match=f"(?s){message}"):
        psvar.init(**options)
    assert_init_still_works()


def test_a_server_per_node_that_leaves_no_worker(monkeypatch):
    monkeypatch.setenv("PSVAR_PRETEND_HOSTS", "1")
    with pytest.raises(psvar.UsageError, match=r"(?s)servers.*worker"):
        psvar.init(servers="per-node")
    assert_init_still_works()


@pytest.mark.parametrize("name", ["MODE", "STALENESS", "SERVERS", "WARN_AFTER", "TIMEOUT"])
def test_a_bad_setting_in_the_environment_is_named(monkeypatch, name):
    monkeypatch.setenv("PSVAR_MODE", "stale")
    monkeypatch.setenv("PSVAR_STALENESS", "1")
    monkeypatch.setenv(f"PSVAR_{name}", "lots")
    with pytest.raises(psvar.UsageError, match=f"PSVAR_{name}"):
        psvar.init()


def test_every_call_needs_a_live_job():
    assert_init_still_works()
    calls = [psvar.worker_id, psvar.num_workers, psvar.num_servers, psvar.local_id]
    calls += [psvar.sync, psvar.step, psvar.barrier, psvar.worker_comm, psvar.stats]
    calls += [lambda: psvar.allreduce(1), lambda: psvar.broadcast(1)]
    for call in [*calls, lambda: psvar.shared([1.0], "W")]:
        with pytest.raises(psvar.UsageError, match="init"):
            call()


def test_a_function_pickles_by_name_and_a_job_keeps_to_itself():
    with psvar.init() as first:
        assert pickle.loads(pickle.dumps(psvar.worker_id)) == psvar.worker_id
    with psvar.init(), pytest.raises(psvar.UsageError, match="shut down"):
        first.barrier()
