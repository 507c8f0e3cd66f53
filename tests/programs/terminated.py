"""`terminated.py SCENE FOLDER`: trains without end, and has SIGTERM sent in its third pass.

The signal goes to the Slurm job, or else to `psvar run`, or else to this process.
"""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import psvar

scene, folder = sys.argv[1:]


def terminate(lines=1):
    """Once the command has shown these ranks' lines, it has read whether they would save."""
    command = os.environ.get("PSVAR_TEST_COMMAND")
    while command and Path(f"/proc/{command}/fd/2").read_text().count("ready") < lines:
        time.sleep(0.01)
    if job := os.environ.get("SLURM_JOB_ID"):
        subprocess.run(["scancel", *os.environ.get("SCANCEL_FLAGS", "").split(), job], check=True)
        return
    for _ in range(2):
        os.kill(int(command or os.getpid()), signal.SIGTERM)
        time.sleep(0.1)  # or the two would be one


if scene == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
with psvar.init():
    is_first = psvar.worker_id() == 0
    if psvar.is_observer():
        time.sleep(600)
    counter = psvar.shared(np.zeros(4), "W")
    if scene == "no saves":
        steps = itertools.count()
    else:
        steps = psvar.resumable(range(1 if scene == "after the job" else 10**9), folder)
    if scene == "child":  # as at the end of `with multiprocessing.Pool()`
        fork = multiprocessing.get_context("fork")
        has_begun = fork.Event()
        child = fork.Process(target=lambda: (has_begun.set(), time.sleep(600)))
        child.start()
        has_begun.wait()
        child.terminate()
        child.join()
        sys.exit(child.exitcode + signal.SIGTERM)
    for step in steps:
        if step == 2 and is_first:
            os.write(2, b"ready\n")
            terminate()
            time.sleep(600 * (scene == "long pass"))
        counter += 1
        psvar.sync()
        time.sleep(0.01)
os.write(2, b"ready\n")
if is_first:
    terminate(lines=2)
time.sleep(600)
