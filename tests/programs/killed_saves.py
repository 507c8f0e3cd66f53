"""Saves again and again to one path until it is killed. Each save's values all equal its `extra`.

killed_saves.py FOLDER RANK CALL     that rank dies at its CALL-th change to the file system
killed_saves.py FOLDER RANK -SEED    it dies at a random moment
"""

import itertools
import os
import random
import signal
import sys
import threading
from pathlib import Path

import numpy as np

import psvar
from psvar._checkpoint.folder import NewFile

ROWS = range(50)


def declare():
    dense = psvar.shared(np.zeros(150_000), "dense", optimizer=psvar.optim.SGD(1))
    return dense, [psvar.table(f"rows{size}", (size, 2)) for size in (len(ROWS), None)]


def load_and_check(folder, dense, tables):
    number = psvar.load(folder)
    for values in (dense.value, *(table.pull(ROWS) for table in tables)):
        assert (values == number).all(), f"save {number} holds {np.unique(values)}"
    return number


def save(folder, number, dense, tables):
    dense.assign(np.full(dense.shape, number))
    for table in tables:
        table.assign(ROWS, np.full((len(ROWS), 2), number))
    psvar.save(folder, number)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at_call(fatal):
    calls = itertools.count(1)

    def counted(function):
        return lambda *args: die() if next(calls) == fatal else function(*args)

    for owner, names in [(NewFile, ["__init__", "write"]), (os, ["fsync", "replace", "unlink"])]:
        for name in names:
            setattr(owner, name, counted(getattr(owner, name)))


def main(folder, victim, fate):
    """Goes on from what the last victim left, and leaves the number of the last finished save."""
    psvar.init()
    model, finished = declare(), Path(f"{folder}.finished")
    number = 0
    if finished.exists():
        number = load_and_check(folder, *model)
        assert number - finished.stat().st_size in (0, 1), "neither the old one nor the new"
    else:
        save(folder, number, *model)
    psvar.barrier()
    if psvar.worker_id() == 0:
        finished.touch()
        os.truncate(finished, number)
    psvar.barrier()
    if psvar.worker_id() == victim and fate > 0:
        die_at_call(fate)
    elif psvar.worker_id() == victim:
        threading.Timer(random.Random(fate).uniform(0, 0.04 * psvar.num_workers()), die).start()
    for number in itertools.count(number + 1) if fate < 0 else [number + 1]:  # noqa: B020
        save(folder, number, *model)
        if psvar.worker_id() == 0:
            os.truncate(finished, number)
    psvar.shutdown()


def many(folder, fates):
    """A job of one for each fate, forked so that hundreds are cheap. Prints how each ended."""
    for fate in fates:
        if not (child := os.fork()):
            main(folder, 0, fate)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    if sys.argv[2] == "forked":
        many(sys.argv[1], map(int, sys.argv[3:]))
    else:
        main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
