"""Pushes to rows all over a float16 table and checks them: `large_table.py ROWS WIDTH`."""

import sys

import numpy as np

import psvar


def main():
    size, *row_shape = map(int, sys.argv[1:])
    table = psvar.table("large", (size, *row_shape), "float16", init=1)
    # Those at the end lie past element 2³¹, and would wrap around to those at the start.
    rows = np.r_[0:100, size // 2 : size // 2 + 100, size - 100 : size]
    delta = np.multiply.outer(np.arange(len(rows)), np.ones(row_shape))
    table.push(rows, delta)
    psvar.barrier()
    assert np.array_equal(table.pull(rows), 1 + psvar.num_workers() * delta)
    assert (table.pull([100, size - 101]) == 1).all()
    print(f"exact in {len(table)} rows")


psvar.run(main)
