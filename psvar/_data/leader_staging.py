"""Where workers may die, each leaves its arrays with its group's leader before it asks for a sum.

The leader stages them in the worker's ring. So a sum has all of a worker's part or none, and never
waits for the rest.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psvar._data.messages import Deposit
from psvar._data.network import Buffer
from psvar._data.tasks import Copy, Run, Task
from psvar._protocol.calls import Kind
from psvar._protocol.messages import Decision


class Deposits:
    def __init__(self) -> None:
        self._by_worker: dict[int, deque[dict[int, Buffer]]] = {}

    def on_deposit(self, worker: int, message: Deposit, arrays: Sequence[Buffer]) -> None:
        by_number = dict(zip(message.numbers, arrays, strict=True))
        self._by_worker.setdefault(worker, deque()).append(by_number)

    def take(self, decision: Decision) -> dict[int, dict[int, Buffer]]:
        """The oldest of each worker that counts in it."""
        offer, queues = decision.offer, self._by_worker
        if offer.kind is Kind.STEP or not (queues and offer.arrays):
            return {}
        taken = {rank: queues[rank].popleft() for rank, *_ in decision.shares if queues.get(rank)}
        return taken if decision.moves_arrays else {}


@dataclass
class StageDeposits(Task):
    copies: list[tuple[int, Copy]]  # each with its worker

    def perform(self, run: Run) -> None:
        for worker, (slot, number, part) in self.copies:
            if number in run.deposits.get(worker, ()):
                slot[...] = np.frombuffer(run.deposits[worker][number], slot.dtype)[part]
