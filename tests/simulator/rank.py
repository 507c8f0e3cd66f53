"""One simulated process. It drives a node as psvar's driver does, one event at a time."""

from psvar._errors import Error
from psvar._node.context import POLL, Context
from psvar._node.node import Node
from psvar._protocol.messages import Waiting
from simulator.memory import SimulatedMemory
from simulator.network import SimulatedTransport
from simulator.saves import Saves
from simulator.user import User
from simulator.violation import Violation

# Longer than the monitor waits before it tells of a wait, or judges those that it was told of.
_TIMER_SECONDS = 1.0


class Surroundings:
    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return self.seconds

    def site(self):
        return "the program"

    def warn(self, text):
        raise Violation(f"a report came although warn_after is infinite: {text}")


class Rank:
    def __init__(self, number, layout, options, network, island, oracle):
        self.number = number
        self.island = island
        self.should_retry = False  # a lock that a request may wait for has been released
        self._transport = SimulatedTransport(network, number)
        self._surroundings = Surroundings()
        memory = SimulatedMemory(island, number)
        self.context = Context(number, layout, options, self._transport, memory)
        self.node = Node(self.context, self._transport, self._surroundings)
        self.user = User(self.node, oracle) if number in layout.worker_id else None
        self.node.pauses.chores = Saves(self.node, oracle)
        self._operation = None
        self._block = POLL  # what the worker yielded last; between calls, as after a POLL
        self._is_watched = False
        self._has_news = False  # of a wait, which the coordinator has yet to judge
        self._has_left = self.user is None
        self._on_waiting = self.context.handlers[Waiting]
        self.context.handle({Waiting: self._note_waiting})

    @property
    def is_done(self):
        return self._has_left and self.node.meetings.finished

    @property
    def can_poll(self):
        """Not between two accesses to shared memory, when the worker's thread holds the node."""
        return self._block is not None

    def own_events(self):
        """All that this rank can do now, other than receive."""
        block, events = self._block, []
        if block is None:
            return [("run", self.number)]
        is_stuck = not (self._has_left or block.ready() or self._error())
        if not self._has_left and not is_stuck:
            events.append(("run", self.number))
        if not self.node.meetings.finished:
            pauses = self.node.pauses
            pause_can_move = pauses.current and (pauses._is_working or pauses._due_still())
            may_run_out = pauses.current and not (pauses.is_still or pauses.is_overdue)
            if self.should_retry or self.node.row_server.filling or pause_can_move:
                events.append(("retry", self.number))
            if self._has_news or may_run_out or (is_stuck and not self._is_watched):
                events.append(("timer", self.number))
        return events

    def run(self):
        """Lets the worker go on until it next yields, or its call returns."""
        if self._is_watched:
            self._is_watched = False
            self.node.monitor.end_wait()
        try:
            if self._operation is None:
                self._operation = self.user.next_call()
                self._raise_failure()
            elif self._block is not None and not self._block.ready():
                self._raise_failure()
            self._block = next(self._operation)
            while self._block is None and len(self.context.island) == 1:
                self._block = next(self._operation)
        except StopIteration:
            self._operation, self._block = None, POLL
            self._has_left = self.user.is_leaving
        except Error as error:
            self._operation, self._block = self.user.after_error(error), POLL

    def receive(self, sender):
        """Returns whether the rank took the letter."""
        self._transport.offered = sender
        if self.node.meetings.finished:
            self._transport.receive()  # closing a transport discards what is left
        else:
            self.retry()
        taken, self._transport.offered = self._transport.offered is None, None
        return taken

    def retry(self):
        self.should_retry = False
        self.node.poll()

    def timer(self):
        if not (self._is_watched or self._block.ready() or self._error()):
            self._is_watched = True
            self.node.monitor.begin_wait(self._block, self._surroundings.seconds)
        self._surroundings.seconds += _TIMER_SECONDS
        self._has_news = False
        self.node.tick()

    def doing(self):
        if self._has_left:
            return "done" if self.is_done else "serves"
        if self._operation is None:
            return "between calls"
        if self._block is None or self._block.ready():
            return "in the call"
        return f"waits: {self._block.kind} {self._block.target} {self._block.subject or ''}".strip()

    def _note_waiting(self, *delivery):
        self._has_news = True
        self._on_waiting(*delivery)

    def _error(self):
        return self.node.monitor.failure and self.node.monitor.error(self.user.is_leaving)

    def _raise_failure(self):
        if error := self._error():
            raise error
