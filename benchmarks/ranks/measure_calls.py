"""The ranks' side of calls.py. Each group of cases has a job of its own."""

import fnmatch
import importlib
import json
import random
import statistics
import sys
import time

import numpy as np

import psvar
from ranks.timing import WORLD, Cases, Work, slowest

_SECONDS_OF_A_TURN = 0.004


def seconds(work: Work, rounds: int) -> float:
    work()  # so that all ranks begin together, and warm
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(rounds):
        work()
    return slowest((time.perf_counter() - start) / rounds)


def compare(cases: Cases, turns: int) -> dict[str, list[float]]:
    """Where both return values, they must agree."""
    for name, (ours, theirs) in cases.items():
        if (result := ours()) is not None and (expected := theirs()) is not None:
            np.testing.assert_allclose(np.asarray(result), np.asarray(expected), err_msg=name)
    works = {(name, side): pair[side] for name, pair in cases.items() for side in (0, 1)}
    rounds = {key: 1 + int(_SECONDS_OF_A_TURN / seconds(work, 2)) for key, work in works.items()}
    order, samples = [*works] * turns, {key: list[float]() for key in works}
    random.Random(0).shuffle(order)
    for key in order:
        samples[key].append(seconds(works[key], rounds[key] if turns > 1 else 1))
    return {name: [statistics.median(samples[name, side]) for side in (0, 1)] for name in cases}


def main(pattern: str, turns: str, is_quick: str, *families: str) -> None:
    results = {}
    for family in families:
        module = "distributed_calls" if family == "distributed" else "public_calls"
        for group in importlib.import_module(f"ranks.{module}").groups(family, is_quick == "1"):
            with psvar.init():
                cases = {n: pair for n, pair in group().items() if fnmatch.fnmatchcase(n, pattern)}
                results |= compare(cases, int(turns))
                psvar.sync(barrier=True)
    if "job" in families and fnmatch.fnmatchcase(name := "init, run and shutdown", pattern):
        results |= compare({name: (lambda: psvar.run(bool), lambda: WORLD.Dup().Free())}, 1)
    if WORLD.rank == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
