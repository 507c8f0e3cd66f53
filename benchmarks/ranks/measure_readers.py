"""The ranks' side of the cases on published versions, tasks and constants."""

import time

import numpy as np
from cases import Case
from doc_tables import duration, mebibytes

import psvar
from ranks.memory_use import proc_bytes
from ranks.mlp import Images, starting_weights
from ranks.timing import WORLD, Result, barrier_asleep, in_turns, mean_seconds, medians, slowest

LINK_BYTES_A_SECOND = 1e9 / 8
POLL_SECONDS = 0.01


def _result(label: str, ours: str, against: str, figure: float) -> Result:
    return {"figure": figure, "summary": f"{ours}; {against}", "cells": [label, ours, against]}


def copies(case: Case, turns: int) -> Result:
    """Rank 0 publishes, and rank 1 reads into an array of its own. They take turns."""
    array, other = (np.ones(case.variable_bytes, np.uint8) for _ in range(2))
    calls = {
        "publish": (0, lambda: psvar.publish(array)),
        "latest": (1, lambda: psvar.latest(out=other)),
        "a plain copy": (0, lambda: np.copyto(other, array)),
    }

    def time_one_turn(name: str) -> float:
        rank, call = calls[name]
        seconds = mean_seconds(case.rounds, bool, call) if WORLD.rank == rank else 0.0
        barrier_asleep()
        return slowest(seconds)

    with psvar.init(observers=1):
        seconds = medians(in_turns(calls, turns, time_one_turn))
    plain = seconds.pop("a plain copy")
    ours = " and ".join(map(duration, seconds.values()))
    label = f"`publish` of {case.model}, and `latest` into `out`"
    return _result(label, ours, f"a plain copy: {duration(plain)}", max(seconds.values()) / plain)


def link(case: Case, turns: int) -> Result:
    array = np.zeros(case.variable_bytes, np.uint8)

    def time_one_turn(_: str) -> float:
        if WORLD.rank == 0:
            psvar.publish(np.add(array, 1, array))
        barrier_asleep()
        start = time.perf_counter()
        if WORLD.rank == 1:
            psvar.latest(out=array)
        seconds = time.perf_counter() - start
        barrier_asleep()
        return slowest(seconds)

    with psvar.init(observers=1):
        (seconds,) = medians(in_turns(["latest"], turns, time_one_turn)).values()
    least = case.variable_bytes / LINK_BYTES_A_SECOND
    label = f"`latest` of {case.model} from another host, at 1 Gbit"
    return _result(label, duration(seconds), f"the link's rate: {duration(least)}", least / seconds)


def few_changes(case: Case, turns: int) -> Result:
    """In each version 1% of the 16-bit weights are new."""
    rng = np.random.default_rng(0)
    weights = rng.integers(0, 2**16, case.variable_bytes // 2, np.uint16)
    out = np.empty_like(weights)

    def time_one_turn(name: str) -> float:
        weights[rng.integers(0, len(weights), len(weights) // 100)] += 1
        if WORLD.rank == 0 and name == "latest":
            psvar.publish(weights)
        barrier_asleep()
        start = time.perf_counter()
        if name == "whole":
            WORLD.Bcast(out if WORLD.rank else weights)
        elif WORLD.rank:
            psvar.latest(out=out)
        seconds = time.perf_counter() - start
        barrier_asleep()
        if WORLD.rank and not np.array_equal(out, weights):
            raise AssertionError(f"{name}: wrong weights")
        return slowest(seconds * WORLD.rank)

    with psvar.init(observers=1):
        in_turns(["latest"], 2, time_one_turn)  # which fills the slots
        seconds = in_turns(["latest"], turns, time_one_turn)
    seconds = medians(seconds | in_turns(["whole"], 1, time_one_turn))
    ours, whole = seconds.values()
    label = f"`latest` of {case.model}, 1% changed, at 1 Gbit"
    return _result(label, duration(ours), f"sending it whole: {duration(whole)}", whole / ours)


def readers(case: Case, turns: int) -> Result:
    """The learner publishes after each step, whether or not anybody reads."""
    weights, images = starting_weights(), Images()

    def step() -> None:
        images.descend(weights, 0, [0])
        psvar.publish(weights)

    def time_one_turn(name: str) -> float:
        seconds = 0.0
        if WORLD.rank == 0:
            seconds = mean_seconds(case.rounds, bool, step)
        ended = WORLD.Ibarrier()
        while not ended.Test():
            if name == "readers" and WORLD.rank:
                psvar.latest(out=weights)
            time.sleep(POLL_SECONDS if name == "readers" else 0.1)
        return slowest(seconds)

    with psvar.init(observers=WORLD.size - 1):
        by_turn = in_turns(["readers", "none"], 4 * turns, time_one_turn)
    ours, alone = medians(by_turn).values()
    label = f"A learner's step, with {WORLD.size - 1} readers that poll every 10 ms"
    return _result(label, duration(ours), f"with none: {duration(alone)}", ours / alone)


def tasks(case: Case, _turns: int) -> Result:
    lengths = np.random.default_rng(0).uniform(0.001, 0.05, case.rounds)
    with psvar.init():
        psvar.barrier()
        start = time.perf_counter()
        for length in psvar.tasks(lengths):
            time.sleep(length)
        seconds = psvar.allreduce(time.perf_counter() - start, "max")
    perfect = lengths.sum() / WORLD.size
    label = f"{case.rounds:,} tasks of 1 to 50 ms, on {case.layout}"
    return _result(
        label, duration(seconds), f"a perfect split: {duration(perfect)}", seconds / perfect
    )


def constant(case: Case, _turns: int) -> Result:
    def held() -> int:
        psvar.barrier()  # A page's share depends on how many ranks have it mapped.
        return int(psvar.allreduce(proc_bytes("smaps_rollup", "Pss")))

    with psvar.init():
        before = held()
        table = psvar.constant(lambda: np.ones(case.variable_bytes, np.uint8), "table")
        if table.sum() != case.variable_bytes:
            raise AssertionError("the constant is wrong")
        added = held() - before
    label = f"Memory for a constant, on {case.layout} that read it all"
    return _result(label, mebibytes(added), f"its size: {case.model}", added / case.variable_bytes)
