"""A call that was made before finds its plan, in a job of one."""

import collections
import importlib
from unittest import mock

import numpy as np
import pytest

import psvar
from psvar._data.plan_cache import PlanCache
from psvar._data.plans import Planner
from psvar._runtime.driver import Driver

Pair = collections.namedtuple("Pair", "a b")


def assert_second_pass_is_replayed(calls):
    calls()
    with mock.patch.object(PlanCache, "keep") as keep, mock.patch.object(Driver, "_drive") as drive:
        calls()
    assert not (keep.called or drive.called)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_there_is_no_cliff_at_many_different_calls(mode):
    def calls():
        for number, variable in enumerate(variables):
            variable += 1
            variable.sync()
            assert psvar.allreduce(np.ones(number + 1), name="n").sum() == number + 1

    with psvar.init(mode):
        variables = [psvar.shared(np.zeros(1), f"v{number}") for number in range(300)]
        assert_second_pass_is_replayed(calls)
        assert all(variable[0] == 2 for variable in variables)


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
@pytest.mark.parametrize("summary", ["0", "1"])
def test_trees_of_any_arrays_are_replayed_traced_or_not(library, summary, monkeypatch):
    def calls():
        tree = {"pair": Pair(ones(2), [ones(()), 3]), "ordered": collections.OrderedDict(a=ones(9))}
        for call in (psvar.average, psvar.allreduce, psvar.broadcast):
            result = call(tree)
            assert type(result["pair"].a) is type(ones(2)) and result["pair"].b[1] == 3
            assert type(result["ordered"]) is collections.OrderedDict
        (large,) = psvar.allgather(ones((90, 100)).T)
        assert (type(large), large.shape, large.sum()) == (type(ones(2)), (100, 90), 9000)

    pytest.importorskip(library)
    ones = importlib.import_module(library).ones
    monkeypatch.setenv("PSVAR_SUMMARY", summary)
    with psvar.init():
        psvar.table("T", (3, 2))
        assert_second_pass_is_replayed(calls)


def test_no_plan_is_made_while_the_service_thread_could_make_one(monkeypatch):
    def plan(*arguments, plan=Planner._plan):
        is_held.append(job._context.session._driver._service.turn.locked())
        return plan(*arguments)

    monkeypatch.setattr(Planner, "_plan", plan)
    is_held = []
    with psvar.init() as job:
        psvar.shared(np.zeros(1), "W").sync()
        psvar.average(1.0)
    assert is_held == [True, True]


def test_the_cache_is_bounded_by_memory_but_holds_a_few_plans_of_any_size():
    cache = PlanCache()
    for key in range(100):
        cache.keep(key, "plan", 0, 1 << 20)
    assert 0 < len(cache) <= 41
    for key in "abcdefg":
        cache.keep(key, "plan", 10**7)
    assert set("abcdefg") <= set(cache)
