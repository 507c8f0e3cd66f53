"""The end of a job, once all its workers have left."""

from psvar._protocol.messages import Finish, ObserverLeft, Shutdown, ShutdownAck, WorkersLeft
from psvar._protocol.outbox import Outbox


class Ending:
    def __init__(self, out: Outbox) -> None:
        self.have_workers_left = False  # on the coordinator and the observers
        self.is_finished = False
        self._out = out
        self._has_shut_down = False
        self._observers_left: set[int] = set()
        self._acks: set[int] = set()

    def on_workers_left(self, _coordinator: int, message: WorkersLeft) -> None:
        for observer in () if self.have_workers_left else self._out.observers:
            self._out.send(observer, message)
        self.have_workers_left = True

    def on_observer_left(self, observer: int, _message: ObserverLeft) -> None:
        self._observers_left.add(observer)

    def on_shutdown(self, _parent: int, message: Shutdown) -> None:
        self._out.send_down_to_all(message)
        self._has_shut_down = True
        self._acks.add(self._out.rank)

    def on_ack(self, child: int, _message: ShutdownAck) -> None:
        self._acks.add(child)

    def on_finish(self, _parent: int, message: Finish) -> None:
        self._out.send_down_to_all(message)
        self.is_finished = True

    def pass_on(self) -> None:
        out = self._out
        if self._acks and self._acks.issuperset((out.rank, *out.children, *out.observers)):
            self._acks.clear()
            out.send_up(ShutdownAck(), Finish())
        is_next = self.have_workers_left and out.parent is None and not self._has_shut_down
        if is_next and self._observers_left.issuperset(out.observers):
            out.to_self.append(Shutdown())
