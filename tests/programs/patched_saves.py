"""`patched_saves.py FOLDER CALL…`: a loop whose saves are patches and merges.

It is killed in turn at each of these changes to the file system, and prints how each run has ended.
With no CALL it made checkpoint-v3-patched, as `psvar run -n 2 patched_saves.py FOLDER`.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np

import psvar
from psvar._checkpoint import folder, saving, shard_files

ROWS, PASSES = 60, 5


def expected(passes):
    """The fixed table, and the open one's keys. Each of those has the value of its key."""
    fixed = np.zeros((ROWS, 2), np.float32)
    fixed[:passes] = 1
    return fixed, np.array([*range(2 * passes, ROWS), *range(100, 100 + passes)])


def check(path):
    saved = psvar.read_checkpoint(path)
    fixed, keys = expected(saved.step)
    assert np.array_equal(saved["fixed"], fixed)
    assert np.array_equal(saved.row_keys("open"), keys)
    assert np.array_equal(saved["open"], keys)


def train(path, passes=PASSES):
    fixed, grown = psvar.table("fixed", (ROWS, 2)), psvar.table("open", (None,))
    grown.assign(range(ROWS), range(ROWS))
    for step in psvar.resumable(range(passes), path, every=1):
        assert np.array_equal(fixed.pull(), expected(step)[0])
        if psvar.worker_id() == 0:
            fixed.push([step], [[1, 1]])
            grown.push([100 + step], [100 + step])
            grown.delete([2 * step, 2 * step + 1])
        psvar.barrier()


def die_at_call(fatal):
    calls = itertools.count(1)

    def counted(function):
        def call(*args):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return call

    os.fsync = lambda _: None  # a kill loses nothing that was written
    for name in "mkdir", "link", "fsync", "replace", "unlink", "rmdir":
        setattr(os, name, counted(getattr(os, name)))
    folder.NewFile.__init__ = counted(folder.NewFile.__init__)


def run(path, fatal):
    if not (child := os.fork()):
        die_at_call(fatal)
        with psvar.init():
            train(path)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    shard_files._LEAST_BYTES_APART = saving._LEAST_BYTES_BEHIND = 0
    path = Path(sys.argv[1])
    # The headers outweigh so few rows, so only the number of files may bring a merge.
    shard_files.MOST_GROWTH, shard_files._MOST_FILES = 9, 3
    with psvar.init():  # which also spares the children their imports
        train(path, 3)
    for fatal in map(int, sys.argv[2:]):
        shutil.rmtree(path, ignore_errors=True)
        print(status := run(path, fatal), flush=True)
        for manifest in path.glob("*/manifest.json"):
            check(manifest.parent)
        if not status:
            break
        if fatal % 3 == 0:
            assert run(path, 0) == 0
            assert psvar.read_checkpoint(path).step == PASSES
            check(path)
