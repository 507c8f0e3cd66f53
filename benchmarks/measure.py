"""The ranks' side of one case: `measure.py CASE TURNS RESULT.json`, started by run.py."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure_checkpoints
import measure_tables
import numpy as np
from cases import CASES, Case, MiB
from contenders import CONTENDERS, wait_yielding, with_psvar
from memory_use import peak_bytes, proc_bytes, sum_by_host
from mpi4py import MPI
from table_cases import TABLE_CASES

import psvar

WORLD = MPI.COMM_WORLD
WARM_UP_ROUNDS = 2
IDLE_SECONDS = 5
FLAT_BYTES = 1 * MiB  # About a byte for each of a million syncs.

Result = dict[str, Any]  # "figure" is held against the target; "summary" is for the table.


class Model:
    """Arrays whose elements all change in every round, with totals that float32 holds exactly."""

    def __init__(self, case: Case, period: int = 7) -> None:
        self._pattern = (np.arange(case.variable_bytes // 4) % period + 1).astype(np.float32)
        self._my_change = self._pattern * (WORLD.rank + 1)
        self._rounds = 0
        self.arrays = [self._pattern + index for index in range(case.variables)]

    def change(self) -> None:
        self._rounds += 1
        for array in self.arrays:
            array += self._my_change

    def check(self, contender: str) -> None:
        total = self._pattern * (1 + self._rounds * sum(range(1, WORLD.size + 1)))
        for index, array in enumerate(self.arrays):
            if not np.array_equal(array, total + index):
                raise AssertionError(f"{contender}: wrong sum in array {index}, rank {WORLD.rank}")


def time_one_turn(case: Case, contender: str) -> float:
    """The mean seconds that the slowest rank spends in one exchange."""
    model = Model(case)
    times = []
    with CONTENDERS[contender](case, model.arrays) as exchange:
        for _ in range(WARM_UP_ROUNDS + case.rounds):
            model.change()
            start = time.perf_counter()
            exchange()
            times.append(time.perf_counter() - start)
    model.check(contender)
    wait_yielding(WORLD.Ibarrier())
    return float(WORLD.allreduce(statistics.mean(times[WARM_UP_ROUNDS:]), MPI.MAX))


def speed(case: Case, turns: int) -> Result:
    # Taking turns spreads any drift in the machine's speed over all contenders.
    seconds: dict[str, list[float]] = {name: [] for name in ("psvar", *case.peers)}
    for _ in range(turns):
        for name, samples in seconds.items():
            samples.append(time_one_turn(case, name))
    median = {name: statistics.median(samples) for name, samples in seconds.items()}
    peer = min(case.peers, key=median.__getitem__)
    return {
        "figure": median[peer] / median["psvar"],
        "summary": "; ".join(f"{name} {median[name] * 1e3:.4g} ms" for name in ("psvar", peer)),
        "seconds_by_turn": seconds,
    }


def idle(case: Case, turns: int) -> Result:
    model = Model(case)
    with with_psvar(case, model.arrays) as exchange:
        model.change()
        psvar.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        if WORLD.rank == 0:
            time.sleep(IDLE_SECONDS)
        exchange()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    model.check("psvar")
    cpu, wall = max(WORLD.allgather((cpu, wall))[1:])
    return {"figure": cpu / wall, "summary": f"{cpu * 1e3:.0f} ms of CPU in a wait of {wall:.1f} s"}


def memory(case: Case, turns: int) -> Result:
    model = Model(case)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = peak_bytes()
    with with_psvar(case, model.arrays) as exchange:
        for _ in range(case.rounds):
            model.change()
            exchange()
            psvar.barrier()  # A worker may need its own copy of the last pull only after one.
        added = peak_bytes() - before
    model.check("psvar")

    by_host = sum_by_host(added)
    most, ranks = max(by_host.values()), case.layout.per_host
    allowance = (2 * ranks + 2) * case.variables * case.variable_bytes + ranks * 64 * MiB
    return {
        "figure": most / allowance,
        "summary": f"adds {most / MiB:.0f} MiB to a host; {allowance / MiB:.0f} MiB allowed",
        "added_bytes_by_host": by_host,
    }


def growth(case: Case, turns: int) -> Result:
    model = Model(case, period=3)
    resident = []
    with with_psvar(case, model.arrays) as exchange:
        for rounds in (case.rounds // 100, case.rounds):  # The first is the warm-up.
            for _ in range(rounds):
                model.change()
                exchange()
            resident.append(proc_bytes("status", "VmRSS"))
    model.check("psvar")
    by_rank = WORLD.allgather(resident)
    warm, end = max(by_rank, key=lambda sizes: sizes[1] - sizes[0])
    return {
        "figure": (end - warm) / FLAT_BYTES,
        "summary": f"RSS {warm / MiB:.2f} MiB after the warm-up, {end / MiB:.2f} at the end",
        "resident_bytes_by_rank": by_rank,
    }


def compute_for(seconds: float) -> Callable[[], None]:
    """A fixed number of matrix products; or a sleep, where the ranks outnumber the cores."""
    if WORLD.size > len(os.sched_getaffinity(0)):
        return lambda: time.sleep(seconds)
    matrix, products, start = np.ones((400, 400), np.float32), 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        np.dot(matrix, matrix)
        products += 1

    def compute() -> None:
        for _ in range(products):
            np.dot(matrix, matrix)

    return compute


def overlap(case: Case, turns: int) -> Result:
    model = Model(case)

    def timed(work: Callable[[], object]) -> float:
        total = 0.0
        for _ in range(case.rounds):
            model.change()
            start = time.perf_counter()
            work()
            total += time.perf_counter() - start
        return float(psvar.allreduce(total / case.rounds, "max"))

    def both() -> None:
        handle = psvar.sync(wait=False)
        compute()
        handle.wait()

    seconds: dict[str, list[float]] = {"exchange": [], "compute": [], "both": []}
    with with_psvar(case, model.arrays) as exchange:
        timed(exchange)
        compute = compute_for(timed(exchange))
        for _ in range(turns):
            for samples, work in zip(seconds.values(), (exchange, compute, both), strict=True):
                samples.append(timed(work))
    model.check("psvar")
    median = {name: statistics.median(samples) for name, samples in seconds.items()}
    return {
        "figure": (median["exchange"] + median["compute"] - median["both"]) / median["exchange"],
        "summary": "; ".join(f"{name} {time * 1e3:.0f} ms" for name, time in median.items()),
        "seconds_by_turn": seconds,
    }


MEASURES: dict[str, Callable[[Any, int], Result]] = {
    "speed": speed,
    "idle": idle,
    "memory": memory,
    "growth": growth,
    "overlap": overlap,
    "save": measure_checkpoints.save,
    "load": measure_checkpoints.load,
    "checkpoint memory": measure_checkpoints.memory,
    "row speed": measure_tables.speed,
    "row cost": measure_tables.cost,
    "table memory": measure_tables.memory,
}


def main(name: str, turns: str, path: str) -> None:
    case = (CASES | TABLE_CASES)[name]
    result = MEASURES[case.kind](case, int(turns))
    if WORLD.rank == 0:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
        Path(path).write_text(json.dumps({**result, "mpi": library}))


if __name__ == "__main__":
    main(*sys.argv[1:])
