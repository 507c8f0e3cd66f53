"""A GPU whose kernels run one at a time, each as an event of its own, long after their launch."""

import contextlib
from collections import deque

import numpy as np

from psvar._data.device.backend import Refused
from psvar._data.device.operands import DeviceOperands, Operand
from psvar._data.tasks import Operands
from psvar._engine.device_worker import DeviceWorker
from psvar._engine.local_copy import Selection


class _Mark:
    is_reached = False

    def is_done(self):
        return self.is_reached


def _copy(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target[...] = source


def _each(ufunc, targets, *operands):
    for target, *inputs in zip(targets, *operands, strict=True):
        ufunc(*inputs, out=target)


class SimulatedBackend:
    card = "simulated"
    lock = contextlib.nullcontext()

    def __init__(self, group, rank, refuses):
        self.kernels = deque()
        self._group, self._rank, self._refuses = group, rank, refuses

    def run_kernel(self):
        function, *arguments = self.kernels.popleft()
        function(*arguments)

    def empty(self, size, dtype):
        return np.empty(size, dtype)

    def view(self, raw, dtype):
        return raw.view(dtype)

    def pinned(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def export(self, array):
        self._group.exported[self._rank] = array
        return self._rank

    def open(self, handle):
        if self._refuses:
            raise Refused("as planned")
        return self._group.exported[handle]

    def launching(self):
        return contextlib.nullcontext()

    def copy(self, targets, sources):
        self.kernels.append((_copy, targets, sources))

    def add(self, targets, terms):
        self.kernels.append((_each, np.add, targets, targets, terms))

    def subtract(self, targets, values, bases):
        self.kernels.append((_each, np.subtract, targets, values, bases))

    def multiply(self, target, factor):
        self.kernels.append((_each, np.multiply, [target], [target], [factor]))

    def divide(self, target, divisor):
        self.kernels.append((_each, np.divide, [target], [target], [divisor]))

    def download(self, target, source):
        self.copy([target], [source])

    upload = download

    def check_finite(self, arrays):
        return lambda: all(np.isfinite(array).all() for array in arrays)

    def mark(self):
        self.kernels.append((setattr, mark := _Mark(), "is_reached", True))
        return mark

    def drain(self):
        while self.kernels:
            self.run_kernel()


class DeviceUser:
    """Keeps a worker's arrays on its device, as psvar.torch does."""

    def __init__(self, rank, averages, backend, oracle):
        self.tensors = {}  # by local copy
        self._rank, self._backend, self._oracle = rank, backend, oracle
        self._worker = DeviceWorker(rank, averages)
        rank.executor.rings.use(backend, spare_bytes=400 * (rank.number % 3))

    def operands(self, source, target):
        rings = self._rank.executor.rings
        return Operands({}, {}, DeviceOperands(rings, [Operand(source, target)], None))

    def hand_back(self):
        self._backend.drain()

    def adopt(self, copy):
        if self._worker.adopt(copy):
            self.tensors[copy] = copy.value.copy()

    def before_push(self, copies):
        for copy in filter(self.tensors.__contains__, copies):
            self._rank.worker.write_back(1 << copy.number)
            copy.value[...] = self.tensors[copy]

    def after_pull(self, copies):
        for copy in filter(self.tensors.__contains__, copies):
            self.tensors[copy][...] = copy.value

    def sync(self, selection, weight):
        """Returns what is left for the host."""
        self._worker.look_at_last_step()
        taken = [
            c for c in selection.copies if c in self.tensors and self._worker.can_sync(c.number)
        ]
        arrays = {copy.number: self.tensors[copy] for copy in taken}
        if not (taken and (yield from self._rank.call(self._worker.sync(arrays, weight, None)))):
            return selection
        self.hand_back()
        self._oracle.device_steps += 1
        return Selection(copy for copy in selection.copies if copy not in taken)
