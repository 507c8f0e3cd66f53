"""The train.py of the manual's commands. Each worker adds 1 in each step."""

import os
import socket
import time

import numpy as np

import psvar

STEPS = int(os.environ.get("STEPS", 3))

with psvar.init():
    total = psvar.shared(np.zeros(1), name="total")
    on_node2 = psvar.allreduce(int(socket.gethostname() == "node2"))
    steps = range(STEPS)
    loop = psvar.resumable(steps, "run1", every=2) if "RESUME" in os.environ else steps
    for _ in loop:
        time.sleep(float(os.environ.get("SECONDS_PER_STEP", 0)))
        total += 1
        psvar.sync()
    if psvar.worker_id() == 0:
        workers = psvar.num_workers()
        print(f"{workers} workers, {on_node2} on node2: {total[0]:g}")
