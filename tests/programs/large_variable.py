"""Trains one float32 variable of any size and checks every element: `large_variable.py BYTES`."""

import sys

import numpy as np

import psvar

ROUNDS = 1
BLOCK = 1_000_003  # Works in blocks, to need no second array of the full size.


def blocks(array):
    """Each block with numbers of its own, so that a misplaced chunk shows."""
    ramp = np.arange(BLOCK, dtype=np.float32)
    for index, start in enumerate(range(0, array.size, BLOCK)):
        block = array[start : start + BLOCK]
        yield block, ramp[: block.size] + index


def main():
    value = np.zeros(int(sys.argv[1]) // 4, np.float32)
    if psvar.worker_id() == 0:
        for block, numbers in blocks(value):
            block[:] = numbers
    psvar.shared(value, "large")
    for done in range(1, ROUNDS + 1):
        for block, numbers in blocks(value):
            block += numbers
        psvar.sync()
        for block, numbers in blocks(value):
            assert np.array_equal(block, numbers * (1 + done * psvar.num_workers()))
    print(f"exact in {value.nbytes} bytes, shared memory {psvar.stats()['shared_memory']}")


psvar.run(main, mode="sync")
