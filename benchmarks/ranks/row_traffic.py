"""The rounds that the table cases run, and what the rows must hold afterwards."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from table_cases import BATCH, WIDTH, TableCase

from ranks.timing import WORLD, slowest

WARM_UP_ROUNDS = 5
ZIPF_EXPONENT = 1.1
ADAGRAD_RATE = 0.1
CHANGE = (np.arange(WIDTH) % 7 + 1).astype(np.float32)  # Its sums are exact.

Array = NDArray[Any]


class Rows(Protocol):
    def pull(self, rows: Array) -> Array: ...

    def push(self, rows: Array, delta: Array) -> None: ...


class Traffic:
    """Every push adds CHANGE to its rows. Each rank can work out the batches of all."""

    def __init__(self, case: TableCase, table: Rows, barrier: Callable[[], None]) -> None:
        self._case = case
        self._table = table
        self._barrier = barrier
        self._turns = 0

    def time_one_turn(self) -> float:
        """The mean seconds of a round on the slowest rank, until all pushes are applied."""
        batches = self._batches(WORLD.rank, self._turns)
        self._turns += 1
        delta = np.tile(CHANGE, (BATCH, 1))
        for part in (batches[:WARM_UP_ROUNDS], batches[WARM_UP_ROUNDS:]):
            start = time.perf_counter()
            for rows in part:
                self._table.pull(rows)
                self._table.push(rows, delta)
            self._barrier()
        return slowest((time.perf_counter() - start) / self._case.rounds)

    def check(self, starting_rows: Callable[[Array], Array] | None = None) -> None:
        """Compares the rows of this rank's first and last batch."""
        pushed = [
            np.concatenate([self._batches(rank, turn) for turn in range(self._turns)])
            for rank in range(WORLD.size)
        ]
        mine = pushed.pop(WORLD.rank)
        rows = np.unique(mine[[0, -1]])
        my_counts, their_counts = _counts(rows, mine), _counts(rows, np.concatenate(pushed))
        if self._case.adagrad:
            # Where two ranks pushed, the result depends on who came first.
            is_mine = their_counts.sum(axis=0) == 0
            rows, counts = rows[is_mine], my_counts[:, is_mine]
            steps = counts / np.sqrt(np.maximum(np.cumsum(counts**2, axis=0), 1))
            expected = np.outer(ADAGRAD_RATE * steps.sum(axis=0), np.ones(WIDTH))
        else:
            expected = np.outer(my_counts.sum(axis=0) + their_counts.sum(axis=0), CHANGE)
        if starting_rows:
            expected = expected + starting_rows(rows)
        tolerance = 1e-5 if self._case.adagrad else 0
        if not (len(rows) and np.allclose(self._table.pull(rows), expected, tolerance, 0)):
            raise AssertionError(f"{self._case.name}: wrong sums on rank {WORLD.rank}")
        self._barrier()

    def _batches(self, rank: int, turn: int) -> Array:
        rng = np.random.default_rng([rank, turn])
        shape = WARM_UP_ROUNDS + self._case.rounds, BATCH
        if self._case.zipf:
            return (rng.zipf(ZIPF_EXPONENT, shape) - 1) % self._case.rows
        return rng.integers(self._case.rows, size=shape)


def _counts(rows: Array, batches: Array) -> Array:
    """How often each batch names each of these rows."""
    return np.array(
        [batch.searchsorted(rows, "right") - batch.searchsorted(rows) for batch in np.sort(batches)]
    )
