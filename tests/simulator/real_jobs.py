"""Runs the random programs of real jobs on too few cores, where ranks preempt each other."""

import itertools
import os
import sys

from launching import PROGRAMS, mpiexec, run

from simulator.violation import Violation

# Ranks and cores. Launches take these in turn.
_CROWDS = [(2, 1), (3, 2), (4, 1), (6, 2), (3, 1), (2, 2), (6, 1), (4, 2)]
_MOST_SEEDS_PER_LAUNCH = 25


def run_real_jobs(seeds):
    """Yields a line for each launch that has passed."""
    allowed = sorted(os.sched_getaffinity(0))
    batch = max(min(len(seeds) // len(_CROWDS), _MOST_SEEDS_PER_LAUNCH), 1)
    for start, (ranks, cores) in zip(range(0, len(seeds), batch), itertools.cycle(_CROWDS)):
        some, cpus = seeds[start : start + batch], ",".join(map(str, allowed[:cores]))
        pinned = ["taskset", "--cpu-list", cpus, sys.executable, PROGRAMS / "random_job.py"]
        command = [*mpiexec(ranks), *pinned, *some]
        outcome = run(command, limit=120 + 20 * len(some))
        if outcome.status or outcome.survivors or outcome.stdout.count("ok Plan") != len(some):
            raise Violation(f"{outcome.output}\nRerun: {' '.join(map(str, command))}")
        yield f"seeds {some[0]} to {some[-1]} on {ranks} ranks, CPUs {cpus}"
