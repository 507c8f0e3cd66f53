"""Where workers may die, each leaves its arrays with its group's leader before it asks for a sum.

The leader stages them in the worker's ring. So a sum has all of a worker's part or none, and never
waits for the rest.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from psvar._data.dtypes import Array, dtype_named
from psvar._data.messages import Deposit
from psvar._data.network import Buffer
from psvar._data.tasks import Copy, Run, Task
from psvar._protocol.calls import ArraySpec


class Deposits:
    def __init__(self) -> None:
        self._by_worker: dict[int, deque[Sequence[Buffer]]] = {}

    def on_deposit(self, worker: int, _message: Deposit, arrays: Sequence[Buffer]) -> None:
        self._by_worker.setdefault(worker, deque()).append(arrays)

    def clear(self) -> None:
        self._by_worker.clear()

    def take(self, workers: Iterable[int], specs: Sequence[ArraySpec]) -> dict[int, list[Array]]:
        """The oldest of each."""
        dtypes = [dtype_named(spec.dtype) for spec in specs]
        return {
            rank: list(map(np.frombuffer, self._by_worker[rank].popleft(), dtypes))
            for rank in (workers if specs else ())
        }


@dataclass
class StageDeposits(Task):
    copies: list[tuple[int, Copy]]  # each with its worker

    def perform(self, run: Run) -> None:
        for worker, (slot, number, part) in self.copies:
            if worker in run.deposits:
                slot[...] = run.deposits[worker][number][part]
