"""Opens the rings of a group, and sums known values through them before any others.

It runs once, ahead of an exchange that all workers take part in and that goes through the host.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psvar._data.barrier import OPENED
from psvar._data.device import tasks
from psvar._data.device.operands import DeviceOperands, Operand, Terms
from psvar._data.device.rings import SLOTS, Rings
from psvar._data.dtypes import Array
from psvar._data.tasks import Operands, Run, Task
from psvar._protocol.calls import ArraySpec

_MOST_RING_BYTES = 8192


class Check:
    def __init__(self, rings: Rings) -> None:
        self._rings = rings
        self._nbytes = min(SLOTS * rings.slot_bytes, _MOST_RING_BYTES)
        self._size = self._nbytes // 4
        self._values = rings.backend.empty(self._size, "float32")
        self._device = DeviceOperands(rings, [Operand(self._values, self._values)], None)
        weights = {rank: 1 / (3 + place) for place, rank in enumerate(rings.workers)}
        self._device.terms = self._terms = Terms(weights, 7.0)
        self.operands = Operands({}, {}, self._device)

    def tasks(self) -> list[Task]:
        arrays = [ArraySpec(self._size, "float32")]
        summing = tasks.in_one_group(arrays, self._nbytes, has_peers=True)
        rings, skipped = self._rings, len(summing) + 1

        def skip_unless_open(run: Run) -> None:
            run.position += 0 if run.barrier.have_opened(run.number, 2) else skipped

        return [
            _Step(self._export),
            _Step(self._open, lambda _: rings.has_all_handles),
            _Step(skip_unless_open, lambda run: run.barrier.have_opened(run.number, 1)),
            *summing,
            _Step(lambda _: self.compare(), tasks.AwaitKernels().is_ready),
        ]

    def _export(self, _run: Run) -> None:
        backend = self._rings.backend
        with backend.launching():
            backend.upload(self._values, self._values_of(self._rings.rank))
            backend.drain()
        self._rings.export()

    def _open(self, run: Run) -> None:
        self._rings.open()
        run.barrier.post(OPENED, run.number, 1 + self._rings.are_all_open)

    def compare(self) -> None:
        backend, found = self._rings.backend, np.empty(self._size, np.float32)
        with backend.launching():
            backend.download(found, self._values)
            backend.drain()
        total = sum(self._values_of(rank) * weight for rank, weight in self._terms.weights.items())
        if np.array_equal(found, total / self._terms.total_weight):
            self._rings.is_checked = True
        else:
            self._rings.refuse("got a wrong sum of known values on its GPU")

    def _values_of(self, rank: int) -> Array:
        return np.sqrt(np.arange(self._size, dtype=np.float32) + 2 + rank)


@dataclass
class _Step(Task):
    action: Callable[[Run], None]
    condition: Callable[[Run], bool] = lambda _: True

    def is_ready(self, run: Run) -> bool:
        return self.condition(run)

    def perform(self, run: Run) -> None:
        self.action(run)
