"""The part of a sync that stays on the device. The rest of its variables, and the step, follow."""

from collections.abc import Callable, Mapping

from psvar._data.device.backend import DeviceArray
from psvar._data.device.operands import DeviceOperands, Operand
from psvar._data.network import Pending
from psvar._data.tasks import Operands
from psvar._engine.average_worker import AverageWorker
from psvar._engine.device_copy import DeviceCopy
from psvar._engine.local_copy import LocalCopy
from psvar._engine.rank import Rank
from psvar._protocol.calls import ArraySpec, Block, Call, Operation, Path
from psvar._protocol.events import Agree, Submit

_MOST_PATIENCE = 1.0  # seconds


class DeviceWorker:
    def __init__(self, rank: Rank, averages: AverageWorker) -> None:
        self._rank = rank
        self._averages = averages
        self._rings = rank.executor.rings
        self._were_finite: Callable[[], bool] | None = None  # the values after the last step
        self._patience = _MOST_PATIENCE

    def adopt(self, copy: LocalCopy) -> DeviceCopy | None:
        """Unless each of its steps needs the host."""
        rank, membership, adopted = self._rank, self._rank.membership, DeviceCopy(copy, self._rings)
        # The servers carry the remainder of an integer mean, but one worker's leaves none.
        suits = adopted.is_float or (copy.spec.dtype == "int64" and len(membership.workers) == 1)
        is_plain = suits and copy.value.size and not (copy.spec.optimizer or copy.buffer.feedback)
        is_plain = is_plain and not copy.buffer.extreme
        are_all_workers = not (membership.dedicated or membership.is_observer(rank.number))
        if (
            rank.options.mode != "sync"
            or rank.options.check_finite
            or not (is_plain and are_all_workers)
        ):
            return None
        rank.worker.on_device[copy.number] = adopted
        return adopted

    def can_sync(self, number: int) -> bool:
        """A change must count from the shared value, and no push may be waiting."""
        state = self._rank.worker
        if state.missed_weight:  # whether that is a mistake depends on the changes
            return False
        is_current = (state.aliased & ~state.pushed) >> number & 1
        return bool(is_current and self._rings.path) and state.on_device[number].is_finite

    def look_at_last_step(self) -> None:
        """Before `can_sync`."""
        were_finite, self._were_finite = self._were_finite, None
        if were_finite and not were_finite():
            self._rank.worker.unload()

    def await_open_averages(self) -> Operation[None]:
        """Before `sync`, whose vote is lost while an average that did not wait is undecided.

        The wait has a limit, as the others may begin that average only after their sync.
        """
        state, deadline = self._rank.worker, self._rank.now() + self._patience
        yield Block(lambda: not state.averages or self._rank.now() > deadline)
        self._patience = self._patience / 2 if state.averages else _MOST_PATIENCE

    def sync(
        self, arrays: Mapping[int, DeviceArray], weight: float, ready: Pending | None
    ) -> Operation[bool]:
        """Returns False, with nothing changed, unless all workers bring these variables."""
        state, path, backend = self._rank.worker, self._rings.path, self._rings.backend
        numbers = sorted(arrays)
        call = Call("sync", path.name, "sum", mask=sum(1 << number for number in numbers))
        if not (path and (yield from self._agree(call))):
            return False
        copies = [state.on_device[number] for number in numbers] if path is Path.DEVICE else []
        with backend.launching():
            lasts = [each.load() for each in copies]
        operands = [
            Operand(arrays[number], arrays[number], each.is_float and each.copy.buffer.mean, last)
            for number, each, last in zip(numbers, copies, lasts, strict=False)
        ]
        specs = tuple(ArraySpec(each.copy.value.size, each.copy.spec.dtype) for each in copies)
        device = Operands({}, {}, DeviceOperands(self._rings, operands, ready))
        yield from self._averages.average(call, specs, device, weight)
        if not copies:  # the exchange has only checked the path
            return False
        with backend.launching():
            floats = [x for x, each in zip(lasts, copies, strict=True) if each.is_float]
            self._were_finite = backend.check_finite(floats) if floats else None
        for each in copies:
            each.is_ahead = True
            state.bytes_pushed += each.copy.value.nbytes
            state.bytes_pulled += each.copy.value.nbytes
        return True

    def _agree(self, call: Call) -> Operation[bool]:
        protocol, state = self._rank.protocol, self._rank.worker
        votes, before = protocol.votes, protocol.votes.agreed
        self._rank.tell(Submit(Agree(call)))
        yield Block(lambda: not (votes.proposal or protocol.failure), "step", state.clock + 1)
        return votes.agreed > before
