"""What the tests of the suite have in common."""

import time

import numpy as np
from setups import LARGE, SMALL, TIME_LIMIT

import psvar

_SIGNAL = 77


def declare_counters(dtype=np.float64, **options):
    """Two variables of zeros: one that stays whole on a server and one that is sharded."""
    return [psvar.shared(np.zeros(size, dtype), f"n{size}", **options) for size in (SMALL, LARGE)]


def counters(dtype=np.float64, **options):
    """The same, once all workers have them: a late declaration could see a first push."""
    variables = declare_counters(dtype, **options)
    psvar.barrier()
    return variables


def add(variables, amount):
    for variable in variables:
        variable += amount


def assert_all(variables, expected):
    for variable in variables:
        np.testing.assert_array_equal(variable.value, expected)


def triangle(n):
    return n * (n + 1) // 2


def lag_behind(worker):
    """Makes one worker late, so that a call which should wait for it, and doesn't, shows."""
    if psvar.worker_id() == worker:
        time.sleep(0.01)


def wait_for(request):
    """Unlike `request.Wait()`, leaves the core to the other ranks and has a time limit."""
    deadline = time.monotonic() + 2 * TIME_LIMIT
    while not request.Test():
        assert time.monotonic() < deadline, "another rank never got this far"
        time.sleep(1e-4)


class Signals:
    """Orders the workers by plain MPI messages, which psvar knows nothing about.

    A worker in `wait` runs the user's code as far as psvar can tell. So if the worker that is
    to `release` it gets that far, none of its calls has waited for the first.
    """

    def __init__(self):
        self._comm = psvar.worker_comm()

    def release(self, *workers):
        for worker in workers:
            wait_for(self._comm.Isend(b"", worker, _SIGNAL))

    def release_all(self):
        self.release(*(w for w in range(self._comm.size) if w != self._comm.rank))

    def wait(self, worker):
        wait_for(self._comm.Irecv(bytearray(), worker, _SIGNAL))
