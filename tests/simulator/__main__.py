"""The soak command. Run it in tests/, as `python -m simulator`."""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from collections import Counter

from simulator.explore import explore
from simulator.real_jobs import run_real_jobs
from simulator.schedules import run_seed
from simulator.small_jobs import SMALL_JOBS
from simulator.violation import Violation

SCHEDULES, REAL_JOBS = 100_000, 1_000
_MOST_FAILURES = 5


def replay(seed, order):
    outcome = run_seed(seed, print, order)
    print(f"\nEvery check passed. The job's end: {outcome.ending}.")


def _on_all_cores(function, items, chunk=1):
    """Yields the results in order. A violation comes as its text, so that the others go on."""
    with multiprocessing.Pool(min(len(os.sched_getaffinity(0)), len(items))) as pool:
        failures = 0
        for result in pool.imap(functools.partial(_or_text, function), items, chunk):
            if not isinstance(result, str):
                yield result
                continue
            print(f"FAILED: {result}\n", flush=True)
            if (failures := failures + 1) == _MOST_FAILURES:
                break
    if failures:
        sys.exit(f"{failures} failed")


def _or_text(function, item):
    try:
        return function(item)
    except Violation as violation:
        return str(violation)


def schedules(count=SCHEDULES, first=0):
    endings, events, deaths = Counter(), 0, 0
    for done, outcome in enumerate(_on_all_cores(run_seed, range(first, first + count), 10), 1):
        deaths += outcome.deaths
        endings[outcome.ending] += 1
        events += outcome.events
        if done % 5000 == 0 or done == count:
            ends = ", ".join(f"{number:,} {ending}" for ending, number in endings.most_common())
            print(f"{done:,} schedules, {events:,} events, {deaths:,} deaths: {ends}", flush=True)


def _explore_job(job):
    return job, explore(job.scenario(), slow_waits=job.slow_waits)


def exploration(only=""):
    if not (jobs := [job for job in SMALL_JOBS if only in str(job)]):
        sys.exit(f"No job has {only!r} in its name. Names look like {str(SMALL_JOBS[0])!r}.")
    states = transitions = 0
    for job, census in _on_all_cores(_explore_job, jobs):
        states += census.states
        transitions += census.transitions
        errors = {error for ending in census.endings for error in ending if error}
        ends = ", ".join(sorted(errors)) or "finishes"
        print(f"{job!s:45} {census.states:9,} states  {ends}", flush=True)
    print(f"{len(jobs)} jobs, {states:,} states, {transitions:,} transitions")


def real(count=REAL_JOBS, first=0):
    for line in run_real_jobs(range(first, first + count)):
        print(line, flush=True)
    print(f"{count:,} real jobs passed")


def soak():
    schedules()
    exploration()
    real()


def _parser():
    parser = argparse.ArgumentParser("python -m simulator", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name, action, text):
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(action=action)
        return command

    replaying = add("replay", replay, "print one seed's transcript")
    replaying.add_argument("seed", type=int)
    replaying.add_argument("--order", type=int, default=0, help="another order of its events")
    scheduling = add("schedules", schedules, "simulate one schedule for each seed")
    for command, count in (
        (scheduling, SCHEDULES),
        (add("real", real, "run random programs as MPI jobs on one or two cores"), REAL_JOBS),
    ):
        command.add_argument("count", type=int, nargs="?", default=count, help=f"default {count}")
        command.add_argument("--first", type=int, default=0, help="the first seed")
    command = add("explore", exploration, "visit every state of the small jobs")
    command.add_argument("only", nargs="?", default="", help="a part of the jobs' names")
    add("soak", soak, "schedules, explore and real, each in full")
    return parser


def main():
    arguments = vars(_parser().parse_args())
    began = time.monotonic()
    try:
        arguments.pop("action")(**arguments)
    except Violation as violation:
        if not isinstance(violation.__cause__, Violation | None):
            raise  # a crash, whose traceback is the clue
        sys.exit(f"FAILED: {violation}")
    print(f"{time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
