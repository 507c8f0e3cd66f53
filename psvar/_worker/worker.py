"""A worker's calls, as far as they are the same in every mode. Arguments arrive checked."""

import abc
import functools

import numpy as np

from psvar._errors import MismatchError
from psvar._node.context import POLL, Block, Operation
from psvar._node.node import Node
from psvar._node.payloads import NOTHING, Payload
from psvar._protocol.messages import ADD, IN_FULL, SET, Call, Standing
from psvar._protocol.placement import Placed, Spec, numbers_in
from psvar._store import kernels
from psvar._store.dtypes import Array
from psvar._worker.replica import Replica, Selection, select

BARRIER = Call("barrier")
NO_VARIABLES = select()


class Worker(abc.ABC):
    def __init__(self, node: Node) -> None:
        self.id = node.context.layout.worker_id[node.context.rank]
        self.clock = 0
        self.steps = 0  # unlike the clock, not raised by a barrier
        self.bytes_pushed = 0
        self.bytes_pulled = 0
        self.replicas: dict[int, Replica] = {}
        self.has_seen_change = self.id != 0  # worker 0 looks out for a job that moves nothing
        self._node = node
        self._shards = node.shards
        self._rows = node.rows
        self._pushed = 0  # in the open step
        self._declared = 0
        self._is_parked = False
        self._pauses = node.pauses
        node.monitor.clock = self._read_clock
        node.pauses.standing = self._standing

    @abc.abstractmethod
    def push(self, replica: Replica, delta: Array) -> Operation[None]: ...

    @abc.abstractmethod
    def pull(self, selection: Selection) -> Operation[None]: ...

    @abc.abstractmethod
    def sync(self, selection: Selection, weight: float, barrier: bool) -> Operation[None]: ...

    @abc.abstractmethod
    def _start_exchange(self, selection: Selection, weight: float) -> Operation[None]:
        """The part of a sync that reads the user's arrays and ends the step."""

    @abc.abstractmethod
    def _finish_exchange(self, selection: Selection) -> Operation[None]:
        """The rest, up to where the result is each replica's last pull."""

    @abc.abstractmethod
    def end_step_if_pushed(self, number: int) -> Operation[None]:
        """What a pull of a table must do before it reads."""

    @abc.abstractmethod
    def _park(self, for_good: bool = False) -> None:
        """Ends the open step if it holds pushes, and stops holding the others back."""

    @abc.abstractmethod
    def _start_from(self, replica: Replica) -> None:
        """On the root: takes the starting value as the last one pulled."""

    @abc.abstractmethod
    def _fetch(self, replica: Replica) -> Operation[None]:
        """Pulls a variable that has just been declared or assigned."""

    def agree(self, spec: Spec) -> Operation[Placed]:
        """Waits until the root's declaration is in the directory, and compares this one to it."""
        node, name = self._node, spec.name
        declared = node.context.directory.by_name
        if spec.root == self.id:
            node.declarations.declare(spec)
            yield Block(lambda: name in declared)
        else:
            yield Block(lambda: name in declared, "declaration", spec.root, name)
        if declared[name].spec != spec:
            raise self._mismatch(spec, declared[name].spec)
        return declared[name]

    def declare(self, spec: Spec, value: Array) -> Operation[Replica]:
        node = self._node
        placed = yield from self.agree(spec)
        replica = Replica(placed, node.context.store.banks[placed.span[0]], value)
        self.replicas[placed.number] = replica
        if spec.root == self.id:
            replica.outgoing[...] = value
            announce = functools.partial(node.declarations.filled, placed.number)
            yield from self._shards.transfer(SET, 1 << placed.number, announce)
            self._start_from(replica)
        else:
            yield Block(lambda: placed.number in node.declarations.ready)
            yield from self._fetch(replica)
        self.note_declared(placed.number)
        return replica

    def start_sync(self, selection: Selection, weight: float) -> Operation[None]:
        """The worker's next call must be `finish_sync` or `depart`."""
        self.has_seen_change = self._node.has_exchange = True
        yield from self._start_exchange(selection, weight)
        for replica in selection.replicas:
            if replica.sent is None:
                replica.sent = np.empty_like(replica.value)
            replica.sent[...] = replica.value
            yield POLL

    def finish_sync(self, selection: Selection) -> Operation[None]:
        yield from self._finish_exchange(selection)
        self._node.has_exchange = False
        for replica in selection.replicas:
            assert replica.sent is not None
            kernels.rebase(replica.value, replica.sent, replica.last)
        self.bytes_pulled += selection.nbytes
        yield from self.sit_out_pause()

    def meet(self, call: Call, payload: Payload = NOTHING) -> Operation[Payload]:
        yield from self._settle()
        if self._shards.held_back:
            yield from self._send_held_back()
            yield from self._flush()
        self._before_waiting()
        self._park()
        return (yield from self._arrive(call, payload))

    def assign(self, replica: Replica, value: Array | None, root: int) -> Operation[None]:
        call = Call("assign", replica.spec.name, root=root)
        yield from self.meet(call)  # earlier pushes are in
        if value is not None:
            yield from self.sit_out_pause()
            replica.outgoing[...] = value
            yield from self._shards.transfer(SET, 1 << replica.number)
        yield from self.meet(call)  # the servers have the value
        yield from self._fetch_assigned(replica, call)

    def meet_for_chore(self, call: Call, chore: object, unchanged: int) -> Operation[None]:
        """A barrier, and then a pause for worker 0's chore. `unchanged` is a mask of variables."""
        pauses = self._pauses
        before = pauses.asked_for
        yield from self._meet_sparingly(call, unchanged)
        if self.id == 0:
            pauses.ask_for(chore)
        yield Block(lambda: pauses.asked_for > before, "checkpoint")

    @abc.abstractmethod
    def refetch(self, call: Call) -> Operation[None]:
        """Pulls all variables after a load."""

    def sit_out_pause(self) -> Operation[None]:
        """Comes right before whatever may change a shard. A pause lets an open step end first."""
        pauses = self._pauses
        while pauses.current and (not self._pushed or pauses.is_overdue):
            # If the pause ends the job, this call must raise.
            yield Block(lambda: not (pauses.current or self._node.monitor.failure), "checkpoint")

    def note_declared(self, number: int) -> None:
        self._declared |= 1 << number

    def has_pushed(self, number: int) -> bool:
        return bool(self._pushed >> number & 1)

    def note_push(self, number: int, nbytes: int) -> None:
        self._pushed |= 1 << number
        self.bytes_pushed += nbytes
        self.has_seen_change = True

    def set_rate(self, call: Call) -> Operation[None]:
        """No second meeting is needed: a server holds back a request that is ahead of it."""
        declarations = self._node.declarations
        before = declarations.rate_changes
        yield from self.meet(call)
        if self.id == 0 and call.rate is not None:
            declarations.set_rate(call.mask, call.rate)
        yield Block(lambda: declarations.rate_changes > before)

    def leave(self) -> Operation[None]:
        yield from self.depart()
        yield from self._node.meetings.await_end()

    def depart(self) -> Operation[None]:
        monitor, meetings = self._node.monitor, self._node.meetings
        if monitor.failure is None:
            yield from self._rows.send_held(1.0, self.clock)
        is_ready = Block(lambda: self._is_idle() or monitor.failure is not None)
        yield is_ready
        if monitor.failure is None and self._shards.held_back:
            yield from self._send_held_back()
            yield is_ready
        if monitor.failure is None:
            self._park(for_good=True)
        self._is_parked = True
        meetings.depart()

    def release(self) -> None:
        """Lets go of the job's memory."""
        self.replicas.clear()

    def _among(self, mask: int) -> list[Replica]:
        return [self.replicas[number] for number in numbers_in(mask)]

    def _send_held_back(self) -> Operation[None]:
        """Outside sync mode, where each worker compresses its own pushes."""
        pauses, monitor, mask = self._pauses, self._node.monitor, self._shards.held_back
        while pauses.is_still and not monitor.failure:
            yield Block(lambda: not pauses.is_still or monitor.failure is not None, "checkpoint")
        for replica in self._among(mask):
            replica.outgoing.fill(0)
        yield from self._shards.transfer(ADD | IN_FULL, mask)

    def _meet_sparingly(self, call: Call, unchanged: int) -> Operation[None]:
        yield from self.meet(call)

    def _standing(self) -> Standing | None:
        if (self._pushed and not self._pauses.is_overdue) or not self._is_idle():
            return None
        clock = max(self.clock, self._node.meetings.level)  # a barrier may just have ended
        return Standing(self.id, clock, self._is_parked, self._declared)

    def _before_waiting(self) -> None:  # noqa: B027
        """The worker is about to wait in a barrier, while the others' steps may go on."""

    def _fetch_assigned(self, replica: Replica, call: Call) -> Operation[None]:
        yield from self._fetch(replica)
        yield from self.meet(call)  # nobody pushes before all have read

    def _arrive(self, call: Call, payload: Payload = NOTHING) -> Operation[Payload]:
        meetings = self._node.meetings
        before = meetings.released
        self._is_parked = True
        meetings.arrive(call, self.clock, payload)
        yield Block(lambda: meetings.released > before, "barrier", before, call)
        self.clock, self._is_parked = meetings.level, False
        return meetings.take_result()

    def _flush(self) -> Operation[None]:
        if not self._is_idle():
            yield Block(self._is_idle)

    def _settle(self, weight: float = 1.0) -> Operation[None]:
        """Before a step ends: all that this worker has pushed or asked for is with the servers."""
        if self._rows.held:
            yield from self._rows.send_held(weight, self.clock)
        if not self._is_idle():
            yield Block(self._is_idle)

    def _is_idle(self) -> bool:
        return self._shards.is_idle() and self._rows.is_idle()

    def _count_step(self) -> None:
        self.clock += 1
        self.steps += 1
        self._pushed = 0
        self._pauses.on_step(self.clock)

    def _wait_for_floor(self, clock: int) -> Block:
        clocks = self._node.clocks
        return Block(lambda: clocks.floor >= clock, "step", clock)

    def _look_for_change(self, selection: Selection) -> None:
        self.has_seen_change = bool(self._pushed) or any(
            kernels.differ(replica.value, replica.last) for replica in selection.replicas
        )

    def _hand_over(self, selection: Selection) -> None:
        """Writes what was pulled into the user's arrays."""
        for replica in selection.replicas:
            replica.value[...] = replica.last
        self.bytes_pulled += selection.nbytes

    def _read_clock(self) -> int:
        return self.clock

    def _mismatch(self, ours: Spec, theirs: Spec) -> MismatchError:
        layout = self._node.context.layout
        error = MismatchError(
            f"{layout.describe(layout.workers[self.id])} declared {ours.name!r} with {ours}, but "
            f"{layout.describe(layout.workers[theirs.root])} declared it with {theirs}. Declare "
            "it alike on every worker, or give different variables different names."
        )
        error._is_of_declaration = True
        return error
