"""Where workers may die, each leaves its arrays with its group's leader before it asks for a sum.

The leader stages them in the worker's ring. So a sum has all of a worker's part or none, and never
waits for the rest.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psvar._data.dtypes import Array, dtype_named
from psvar._data.messages import Deposit
from psvar._data.network import Buffer
from psvar._data.tasks import Copy, Run, Task
from psvar._protocol.calls import Kind
from psvar._protocol.messages import Decision


class Deposits:
    def __init__(self) -> None:
        self._by_worker: dict[int, deque[Sequence[Buffer]]] = {}

    def on_deposit(self, worker: int, _message: Deposit, arrays: Sequence[Buffer]) -> None:
        self._by_worker.setdefault(worker, deque()).append(arrays)

    def take(self, decision: Decision) -> dict[int, list[Array]]:
        """The oldest of each worker that counts in it."""
        offer, queues = decision.offer, self._by_worker
        if offer.kind is Kind.STEP or not (queues and offer.arrays):
            return {}
        taken = {rank: queues[rank].popleft() for rank, *_ in decision.shares if queues.get(rank)}
        if not decision.moves_arrays:
            return {}
        dtypes = [dtype_named(spec.dtype) for spec in offer.arrays]
        return {rank: list(map(np.frombuffer, each, dtypes)) for rank, each in taken.items()}


@dataclass
class StageDeposits(Task):
    copies: list[tuple[int, Copy]]  # each with its worker

    def perform(self, run: Run) -> None:
        for worker, (slot, number, part) in self.copies:
            if worker in run.deposits:
                slot[...] = run.deposits[worker][number][part]
