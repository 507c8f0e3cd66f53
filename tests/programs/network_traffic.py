"""Prints how many copies of a variable each host sends in a step: by the kernel, by stats()."""

import json
import socket
from pathlib import Path

import numpy as np

import psvar

STEPS = 4


def bytes_sent_by_this_host():
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if "eth0:" in line]
    return int(line.partition(":")[2].split()[8])


def counts():
    psvar.barrier()
    mine = np.zeros((2, psvar.num_workers()))
    mine[:, psvar.worker_id()] = bytes_sent_by_this_host(), psvar.stats()["network_bytes_sent"]
    return psvar.allreduce(mine)


with psvar.init():
    W = psvar.shared(np.zeros(2**20, np.float32), "W")
    hosts = np.array([psvar.broadcast(socket.gethostname(), w) for w in range(psvar.num_workers())])
    before = counts()
    for _ in range(STEPS):
        W += 1
        psvar.sync()
    kernel, ours = (counts() - before) / (STEPS * W.value.nbytes)
    assert np.all(W.value == STEPS * psvar.num_workers())
    if psvar.worker_id() == 0:
        copies = {host: [kernel[hosts == host][0], ours[hosts == host].sum()] for host in hosts}
        print(json.dumps(copies))
