"""One rank's share of the job, driven by the messages that reach it."""

from collections.abc import Callable
from typing import get_args

from psvar._node.clocks import Clocks, StaleClocks
from psvar._node.context import Context
from psvar._node.declarations import Declarations
from psvar._node.meetings import Meetings
from psvar._node.monitor import Monitor, Surroundings
from psvar._node.pauses import Pauses
from psvar._node.rounds import Rounds
from psvar._node.row_client import RowClient
from psvar._node.row_server import RowServer
from psvar._node.shards import ShardClient, ShardServer
from psvar._protocol.messages import WatchMessage
from psvar._transport.base import Transport

_NOT_PROGRESS = frozenset(get_args(WatchMessage))
_MOST_IN_A_POLL = 64  # or many busy peers could keep a worker from its own call


class Node:
    def __init__(self, context: Context, transport: Transport, surroundings: Surroundings) -> None:
        self.context = context
        self.transport = transport
        self.has_exchange = False  # whether a sync goes on while the worker computes
        self.row_server = RowServer(context, self._floor)
        self.rows = RowClient(context, self.row_server)
        self.pauses = Pauses(context, self._floor, surroundings.now, self._on_resume)
        self.clocks = Clocks()
        if context.options.mode == "sync":
            self.clocks = Rounds(context, self.row_server, self.pauses, self._on_settled)
        elif context.options.mode == "stale":
            self.clocks = StaleClocks(context)
        self.declarations = Declarations(context, self.row_server)
        self.server = ShardServer(context, self.row_server)
        self.shards = ShardClient(context)
        self.meetings = Meetings(context, self.clocks, self.pauses)
        self.monitor = Monitor(context, self.clocks, self.meetings, self.pauses, surroundings)
        if isinstance(self.clocks, Rounds):
            self.clocks.try_report()  # a dedicated server has no worker to wait for

    def poll(self, until: Callable[[], bool] | None = None) -> bool:
        """Handles what has arrived, or just enough. Returns whether there was anything to do."""
        heard = 0
        while not self.meetings.finished and (delivery := self.transport.receive()):
            kind = type(delivery[1])
            if kind not in _NOT_PROGRESS:
                self.monitor.traffic.count += 1
            self.context.handlers[kind](*delivery)
            heard += 1
            if heard == _MOST_IN_A_POLL or (until and until()):
                break
        if self.server.backlog and not self.meetings.finished:
            self.server.serve()
        if self.row_server.filling and not self.meetings.finished:
            self.row_server.fill_some()
            self.monitor.traffic.count += 1
            return True
        if self.pauses.current and not self.meetings.finished and self.pauses.poll():
            self.monitor.traffic.count += 1
            return True
        return heard > 0

    def tick(self) -> None:
        if not self.meetings.finished:
            self.monitor.tick()
            self.pauses.tick()

    def release_memory(self) -> None:
        self.pauses.chores.close()
        self.clocks.release()
        self.row_server.release()
        self.context.store.release()

    def _floor(self) -> int:
        return self.clocks.floor

    def _on_resume(self, must_stop: bool) -> None:
        if must_stop:
            self.monitor.preempt()
        if isinstance(self.clocks, Rounds):
            self.clocks.try_report()
        self.meetings.pass_on()

    def _on_settled(self) -> None:
        self.meetings.pass_on()
