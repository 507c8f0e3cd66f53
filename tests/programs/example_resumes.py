"""Runs examples with checkpoints, and writes down each step's samples: FOLDER RUN COMMAND..."""

import functools
import os
import pickle
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np

import psvar

EXAMPLES = Path(__file__).parents[2] / "examples"
folder, run, *commands = sys.argv[1:]
os.chdir(folder)


def samples_in(item):
    """The first array within it has a row for each."""
    while isinstance(item, tuple | list):
        item = item[isinstance(item[0], int)]
    return [row.tobytes() for row in np.asarray(item)] if np.ndim(item) else []


def watched(name, *arguments, shipped=psvar.resumable, **options):
    def steps(loop, worker):
        seen = []
        for item in loop:
            seen.append(samples_in(item))
            yield item
        Path(f"{name}-{run}-{worker}.pickle").write_bytes(pickle.dumps(seen))

    return steps(shipped(*arguments, **options, keep=99), psvar.worker_id())


for command in commands:
    script, *words = shlex.split(command)
    path = EXAMPLES / script
    psvar.resumable = functools.partial(watched, path.stem)
    sys.argv, sys.path[0] = [script, *words, "--checkpoints", path.stem], str(path.parent)
    runpy.run_path(str(path), run_name="__main__")
