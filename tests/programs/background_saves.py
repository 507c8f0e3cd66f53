"""`background_saves.py SCENE FOLDER [ARGUMENT]`: jobs whose saves are written behind the training.

A scene holds the disk back with a gate, so that what follows certainly runs before the write.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np

import psvar
from psvar._checkpoint import folder as files
from psvar._checkpoint import tensors
from psvar._transport import free_memory

SIZE = 1 << 21  # 16 MiB of float64, the least that is written behind
scene, folder, *arguments = sys.argv[1:]
folder = Path(folder)
gate = threading.Event()


def before_each_file(hook):
    write = tensors.write
    tensors.write = lambda *args: (hook(), write(*args))[1]


def is_saved(step):
    return (folder / f"step-{step:09}" / "manifest.json").exists()


def counter():
    return psvar.shared(np.zeros(SIZE), "W", reduce="mean")


def count(variable):
    variable += 1
    psvar.sync()


def exact():
    """The save after five passes cannot be written until two more are done."""
    runs_script = threading.Event()  # unlike a dedicated server, whose gate nobody would open
    before_each_file(lambda: runs_script.is_set() and gate.wait())
    with psvar.init():
        runs_script.set()
        dense = psvar.shared(np.zeros(SIZE), "W", optimizer=psvar.optim.Adam(0.1))
        rows = psvar.table("E", (None, 4), optimizer=psvar.optim.Adam(0.1), init=psvar.normal(1))
        fixed = psvar.table("F", (50, 4))
        rng, seen = np.random.default_rng(psvar.worker_id()), np.zeros(3)
        entries = {"state": {"seen": seen}, "local": {"rng": rng}}
        for step in psvar.resumable(range(8), folder, every=5, keep=9, **entries):
            if step == 7 and arguments:
                assert not is_saved(5)
                psvar.barrier()
            if step == 7:
                gate.set()
            dense.push(np.full(SIZE, rng.random()))
            rows.push([step, step + 1], rng.random((2, 4)))
            fixed.push([step], rng.random((1, 4)))
            psvar.sync()
            seen += step
        assert is_saved(8)


def promise():
    """A save that may not be written behind is on the disk before the next pass."""
    before_each_file(lambda: time.sleep(0.1))
    with psvar.init():
        variable = counter()
        if arguments == ["no memory"] and psvar.worker_id() == 1:
            free_memory.available = lambda: 24 << 20  # for twice its own copy, but not both
        options = {} if arguments == ["no memory"] else {"background": False}
        for step in psvar.resumable(range(3), folder, every=1, **options):
            assert is_saved(step) or not step
            count(variable)


def last():
    """The job ends right after a save has begun."""
    before_each_file(lambda: time.sleep(0.3))
    with psvar.init():
        variable = counter()
        for step in psvar.resumable(range(9), folder, every=3):
            if step == 3:
                break
            count(variable)


def failing():
    failures = [OSError(28, "No space left on device")]

    def fail_once():
        gate.wait()
        if failures and psvar.worker_id() == 1:
            raise failures.pop()

    before_each_file(fail_once)
    with psvar.init():
        variable = counter()
        for step in psvar.resumable(range(5), folder, every=2, keep=9):
            count(variable)
            if step == 2:
                gate.set()


def killed():
    """One worker dies at its nth call to the disk, or to `sync`, from the second save on."""
    victim, fate = map(int, arguments)
    moments = iter(range(fate))

    def deadly(function):
        def call(*args):
            if is_armed and next(moments, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return call

    is_armed = False
    for owner, name in [(os, "fsync"), (os, "replace"), (os, "unlink"), (files.NewFile, "finish")]:
        setattr(owner, name, deadly(getattr(owner, name)))
    with psvar.init():
        variable, passes, start = counter(), np.zeros(1), None
        for step in psvar.resumable(range(10**6), folder, every=2, state={"passes": passes}):
            assert (variable.value == step).all()
            assert passes == step
            start = step if start is None else start
            is_armed = step > start + 3 and psvar.worker_id() == victim
            passes += 1
            deadly(count)(variable)


globals()[scene]()
