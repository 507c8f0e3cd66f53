"""A worker's averages, and the calls of its process group. They are the same in every mode."""

from psvar._data.tasks import Operands
from psvar._engine.rank import Rank
from psvar._engine.state import Average
from psvar._engine.worker import Worker
from psvar._protocol.calls import ArraySpec, Call, Operation
from psvar._protocol.events import Contribute, Submit


class AverageWorker:
    def __init__(self, rank: Rank, worker: Worker) -> None:
        self._rank = rank
        self._worker = worker

    def average(
        self,
        call: Call,
        arrays: tuple[ArraySpec, ...],
        operands: Operands,
        weight: float = 1.0,
        wait: bool = True,
    ) -> Operation[Average]:
        """Without `wait`, the operands are in use until `finish` has ended."""
        rank, state = self._rank, self._rank.worker
        if weight:  # or a later sum would take it
            operands = rank.executor.deposit(operands)
        average = Average(rank.averages_begun, call, operands)
        state.averages.append(average)
        path = rank.executor.rings.path if operands.device else None
        rank.tell(Submit(Contribute(call, arrays, weight, rank.site(), path)))
        rank.progress.steps.count += 1
        if wait:
            yield from self.finish(average)
        return average

    def finish(self, average: Average) -> Operation[None]:
        yield from self._worker.await_averages(average.number + 1)
        self._rank.progress.steps.count += 1
