"""A job that loses workers at moments drawn from a seed, and checks its sums.

    losing_job.py MODE SEED VICTIMS FOLDER

Each worker adds 1 to its own row in every step. It keeps in a file how many steps it has begun and
ended, so the survivors know what a lost worker's row may hold.
"""

import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import psvar

STEPS, ITEMS = 8, 12
mode, seed, count, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
psvar.init(mode, staleness=1 if mode == "stale" else None)
me, workers, rng = psvar.worker_id(), psvar.num_workers(), random.Random(seed)
victims = rng.sample(range(workers), count)
survivors = [worker for worker in range(workers) if worker not in victims]
width = rng.choice([3, 2_000, 40_000])
# By victim: after which place it dies, and how long after. With None it raises there.
fates = {
    victim: (rng.randrange(-1, STEPS + 2), rng.choice([None, *[rng.random()] * 5]))
    for victim in victims
}
progress = np.memmap(folder / f"progress{me}", np.int64, "w+", shape=2)
passed_at = time.monotonic() - 0.01


def reach(place):
    """The kernel ends the process when the timer runs out, wherever it is."""
    global passed_at
    last_took, passed_at = time.monotonic() - passed_at, time.monotonic()
    if me in fates and fates[me][0] == place:
        if fates[me][1] is None:
            raise KeyError("planned")
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + fates[me][1] * last_took)


def check_presence(total):
    """Of a sum of 2**id: each part is whole or absent, and no survivor's is absent."""
    assert total.min() == total.max(), total
    assert all(int(total[0]) >> worker & 1 for worker in survivors), total


reach(-1)
rows, done = psvar.table("rows", (None, 2)), psvar.table("done", (ITEMS, 1))
weights = psvar.shared(np.zeros((workers, width)), "weights", root=survivors[0])
for step in psvar.resumable(range(STEPS), folder / "run", every=3):
    reach(step)
    progress[0] += 1
    weights[me] += 1
    rows.push([me], [[1, 1]])
    psvar.sync()
    progress[1] += 1
    rows.pull(survivors)
    if step % 2:
        check_presence(psvar.allreduce(np.full(width, 2.0**me)))
    if step % 3 == 1:
        assert (psvar.average(np.full(width, 5.0)) == 5).all()
reach(STEPS)
repeats = 0
try:
    for item in psvar.tasks(range(ITEMS)):
        done.push([item], [[1]])
        if mode != "sync":
            psvar.sync()
except psvar.Error as error:
    assert "may count twice" in str(error)
    repeats = count
reach(STEPS + 1)
psvar.sync(barrier=True)
psvar.sync(barrier=True)  # by now, a victim of the first has no push on its way

values = np.hstack([weights.value, rows.pull(range(workers))])
for worker, row in enumerate(values):
    begun, ended = np.fromfile(folder / f"progress{worker}", np.int64)
    assert np.isin(row, [ended, begun]).all(), (worker, begun, ended, np.unique(row))
assert (values[survivors] == STEPS).all()
counts = done.pull()
assert 1 <= counts.min() <= counts.max() <= 1 + repeats, counts
heard = psvar.allgather((hashlib.sha1(values.tobytes()).hexdigest(), np.arange(9000) + me))
assert len({heard[worker][0] for worker in survivors}) == 1, heard
assert all((heard[worker][1] == np.arange(9000) + worker).all() for worker in survivors)
if me in victims:
    os.kill(os.getpid(), signal.SIGKILL)
(folder / f"exact{me}").touch()
psvar.shutdown()
(folder / f"ended{me}").touch()
