"""How the ranks wait for each other, take turns, and agree on a time."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
IS_CROWDED = WORLD.size > len(os.sched_getaffinity(0))

Result = dict[str, Any]  # "figure" is held against the target; "summary" is for the table.
Work = Callable[[], Any]
Cases = dict[str, tuple[Work, Work]]  # psvar's, and its peer's


def wait_yielding(request: MPI.Request) -> None:
    while not request.Test():
        os.sched_yield()


def barrier_asleep() -> None:
    """For ranks that sit a turn out, and must leave the cores to those that are timed."""
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.005)


def slowest(seconds: float) -> float:
    most = np.array(seconds, float)
    wait_yielding(WORLD.Iallreduce(MPI.IN_PLACE, most, MPI.MAX))
    return float(most)


def warm_up_rounds(rounds: int) -> int:
    return 2 + rounds // 10


def mean_seconds(rounds: int, prepare: Callable[[], object], work: Callable[[], object]) -> float:
    """What `work` takes on this rank in a block of calls, as in a loop, once it is warm."""
    times = []
    for _ in range(warm_up_rounds(rounds) + rounds):
        prepare()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.fmean(times[-rounds:])


def in_turns(
    names: Iterable[str], turns: int, time_one_turn: Callable[[str], float]
) -> dict[str, list[float]]:
    """Taking turns spreads any drift in the machine's speed over all contenders."""
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(turns):
        for name, samples in seconds.items():
            samples.append(time_one_turn(name))
    return seconds


def medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}


def in_milliseconds(seconds: dict[str, float], *names: str) -> str:
    return "; ".join(f"{name} {seconds[name] * 1e3:.4g} ms" for name in names)
