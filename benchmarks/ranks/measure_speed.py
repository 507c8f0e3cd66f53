"""The ranks' side of the cases that time a sync or an allreduce beside MPI's."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
from cases import Case

import psvar
from ranks.contenders import Array, Exchange, join, peers, with_psvar
from ranks.model import AveragedModel, pattern
from ranks.timing import (
    WORLD,
    Result,
    in_milliseconds,
    in_turns,
    mean_seconds,
    medians,
    slowest,
    wait_yielding,
)

BITS_A_SECOND = {"1gbit": 1e9}
# A peer whose turns are this long, and this many times another peer's, gets no more of them.
LONG_TURN_SECONDS, HOPELESS = 0.3, 1.5


def time_averaging(
    model: AveragedModel,
    rounds: int,
    name: str,
    contender: AbstractContextManager[Exchange],
    starts_together: bool = False,
) -> float:
    """The mean seconds that the slowest rank spends in one exchange."""

    def prepare() -> None:
        model.change()
        if starts_together:
            wait_yielding(WORLD.Ibarrier())

    with contender as exchange:
        seconds = mean_seconds(rounds, prepare, exchange)
    model.check(name)
    return slowest(seconds)


def _compared(case: Case, turns: int, time_one_turn: Callable[[str], float]) -> Result:
    names = list(peers(case))
    seconds: dict[str, list[float]] = {name: [] for name in ("psvar", *names)}
    for _ in range(turns):
        for name in ("psvar", *names):
            seconds[name].append(time_one_turn(name))
        best = {name: min(seconds[name]) for name in names}
        most = max(HOPELESS * min(best.values()), LONG_TURN_SECONDS / case.rounds)
        names = [name for name in names if best[name] <= most]
    median = medians(seconds)
    peer = min(names, key=median.__getitem__)
    speed_up = median[peer] / median["psvar"]
    return {
        "figure": speed_up,
        "summary": in_milliseconds(median, "psvar", peer),
        "peer": peer,
        "speed_up": speed_up,
        "seconds_by_turn": seconds,
    }


def sync(case: Case, turns: int) -> Result:
    model = AveragedModel(case)

    def time_one_turn(name: str) -> float:
        if name == "psvar":
            contender = with_psvar(case, model.arrays, "mean")
        else:
            contender = peers(case)[name].averaging(model.arrays)
        # The wait for another rank's arithmetic says nothing of how well a link is used.
        return time_averaging(model, case.rounds, name, contender, case.kind == "link")

    return _compared(case, turns, time_one_turn)


def allreduce(case: Case, turns: int) -> Result:
    """psvar returns a new array each time. MPI fills one that is allocated once."""
    source = pattern(case) + WORLD.rank
    total = np.zeros_like(source)

    def with_new_array() -> None:
        nonlocal total
        total = psvar.allreduce(source)

    def timed(exchange: Exchange) -> float:
        return mean_seconds(case.rounds, lambda: np.add(source, 1, source), exchange)

    def time_one_turn(name: str) -> float:
        if name == "psvar":
            with join(case.mode):
                seconds = timed(with_new_array)
        else:
            seconds = timed(peers(case)[name].summing(source, total))
        if not np.array_equal(total, WORLD.size * (source - WORLD.rank) + sum(range(WORLD.size))):
            raise AssertionError(f"{name}: wrong sums on rank {WORLD.rank}")
        return slowest(seconds)

    return _compared(case, turns, time_one_turn)


def average(case: Case, turns: int) -> Result:
    model = AveragedModel(case)

    @contextlib.contextmanager
    def in_place() -> Iterator[Exchange]:
        with join(case.mode):
            yield functools.partial(psvar.average, *model.arrays, inplace=True)

    def time_one_turn(name: str) -> float:
        contender = in_place() if name == "psvar" else with_psvar(case, model.arrays, "mean")
        return time_averaging(model, case.rounds, name, contender)

    median = medians(seconds := in_turns(["psvar", "sync"], turns, time_one_turn))
    speed_up = median["sync"] / median["psvar"]
    return {
        "figure": speed_up,
        "summary": in_milliseconds(median, "psvar", "sync"),
        "peer": "sync",
        "speed_up": speed_up,
        "seconds_by_turn": seconds,
    }


def link(case: Case, turns: int) -> Result:
    """A host must send all but its own share of the model twice: as changes, and as sums."""
    result, layout = sync(case, turns), case.layout
    assert layout.link
    least_bits = 8 * 2 * case.variable_bytes * (layout.hosts - 1) / layout.hosts
    seconds = medians(result["seconds_by_turn"])["psvar"]
    return {**result, "figure": least_bits / BITS_A_SECOND[layout.link] / seconds}


def counts(case: Case, turns: int) -> Result:
    """Each rank changes 1% of the counts. The peer finds those, and gathers only them."""
    size, rng = case.variable_bytes // 4, np.random.default_rng(WORLD.rank)
    places = [np.unique(rng.integers(0, size, size // 100)) for _ in range(4)]
    arrays, last = (
        {name: np.zeros(size, "i4") for name in ("psvar", "allgather")},
        np.zeros(size, "i4"),
    )

    def by_hand(array: Array = arrays["allgather"]) -> None:
        changed = np.flatnonzero(array != last).astype(np.int32)
        for where, change in WORLD.allgather((changed, array[changed] - last[changed])):
            last[where] += change
            array[where] = last[where]

    def time_one_turn(name: str) -> float:
        array, upcoming = arrays[name], itertools.cycle(places)

        def change() -> None:
            array[next(upcoming)] += 1

        if name != "psvar":
            return slowest(mean_seconds(case.rounds, change, by_hand))
        with with_psvar(case, [array]) as exchange:
            return slowest(mean_seconds(case.rounds, change, exchange))

    median = medians(seconds := in_turns(arrays, turns, time_one_turn))
    if not np.array_equal(*arrays.values()):
        raise AssertionError(f"wrong counts on rank {WORLD.rank}")
    speed_up = median["allgather"] / median["psvar"]
    facts = {"peer": "allgather", "speed_up": speed_up, "seconds_by_turn": seconds}
    return {"figure": speed_up, "summary": in_milliseconds(median, *median), **facts}
