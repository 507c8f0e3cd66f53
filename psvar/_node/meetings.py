"""The points that all workers pass together: collective calls, and the end of the job."""

from collections.abc import Sequence

import numpy as np

from psvar._node import payloads
from psvar._node.clocks import Clocks
from psvar._node.context import Block, Context, Operation
from psvar._node.pauses import Pauses
from psvar._node.payloads import NOTHING, Payload
from psvar._node.roll_call import RollCall
from psvar._protocol.gather import Gather
from psvar._protocol.messages import Arrive, Call, Depart, Finish, LastCall, Present, Release
from psvar._transport.base import Buffer


def _payload(value: object, buffers: Sequence[Buffer]) -> Payload:
    return Payload(value, [np.frombuffer(buffer, np.uint8) for buffer in buffers])


class Meetings:
    def __init__(self, context: Context, clocks: Clocks, pauses: Pauses) -> None:
        self.released = 0
        self.level = 0  # the clock of all workers after the last release
        self.finished = False
        self._result = NOTHING
        self._context = context
        self._clocks = clocks
        self._pauses = pauses
        self._failed = False
        self._present = RollCall(context, Present(), self._on_finish)
        self._arrivals: Gather[tuple[Call, int, Payload]] = Gather(context.layout, context.rank)
        self._departures: Gather[None] = Gather(context.layout, context.rank)
        context.handle(
            {
                Arrive: self._on_arrive,
                Release: self._on_release,
                Depart: self._on_depart,
                LastCall: self._on_last_call,
                Finish: self._on_finish,
            }
        )

    def arrive(self, call: Call, clock: int, payload: Payload) -> None:
        self._arrivals.add(self._context.rank, (call, clock, payload))
        self.pass_on()

    def take_result(self) -> Payload:
        result, self._result = self._result, NOTHING
        return result

    def depart(self) -> None:
        self._on_depart(self._context.rank, Depart(), ())

    def await_end(self) -> Operation[None]:
        is_worker = self._context.rank in self._context.layout.worker_id
        yield Block(lambda: self.finished, "leave" if is_worker else "serve")

    def fail(self) -> None:
        """The open step may never close, and the job's end must not wait for it."""
        self._failed = True
        self.pass_on()

    def pass_on(self) -> None:
        """Passes up what is complete. The coordinator first lets the last step or pause end."""
        parent = self._context.parent
        may_pass = parent is not None or (self._clocks.settled and not self._pauses.current)
        if may_pass and self._arrivals.complete:
            self._pass_on_call()
        if (may_pass or self._failed) and self._departures.complete:
            self._departures.take()
            if parent is None:
                self._on_last_call(self._context.rank, LastCall(), ())
            else:
                self._context.send(parent, Depart())

    def _pass_on_call(self) -> None:
        calls, clocks, data = zip(*self._arrivals.take(), strict=True)
        if len(set(calls)) > 1:
            return  # the callers will tell the coordinator of their waits, and it names both sides
        result = payloads.combine(calls[0], data)
        if self._context.parent is None:
            self._release(max(clocks), result)
        else:
            arrive = Arrive(calls[0], max(clocks), result.value)
            self._context.send(self._context.parent, arrive, result.parts)

    def _on_arrive(self, child: int, arrive: Arrive, buffers: Sequence[Buffer]) -> None:
        self._arrivals.add(child, (arrive.call, arrive.clock, _payload(arrive.value, buffers)))
        self.pass_on()

    def _on_release(self, _parent: int, release: Release, buffers: Sequence[Buffer]) -> None:
        self._release(release.clock, _payload(release.value, buffers))

    def _release(self, clock: int, result: Payload) -> None:
        context = self._context
        for child in context.children:
            data = result if context.layout.has_workers(child) else NOTHING
            context.send(child, Release(clock, data.value), data.parts)
        if context.rank in context.layout.worker_id:
            self._result = result
        self.level = clock
        self.released += 1
        self._clocks.level(clock)

    def _on_depart(self, speaker: int, _message: Depart, _: object) -> None:
        self._departures.add(speaker, None)
        self.pass_on()

    def _on_last_call(self, _parent: int, message: LastCall, _: object) -> None:
        self._pauses.close()
        self._context.send_down(message)
        self._present.answer()

    def _on_finish(self, *_delivery: object) -> None:
        self._context.send_down(Finish())
        self.finished = True
