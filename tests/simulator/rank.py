"""One simulated process. It drives a rank as psvar's driver does, one event at a time.

The news of a death has a lane of its own, so it overtakes any of the victim's last messages. Those
that it overtakes are lost.
"""

from psvar._data.store import Store
from psvar._engine.rank import Rank
from psvar._engine.server_votes import ServerVotes
from psvar._errors import Error
from psvar._protocol.calls import POLL
from psvar._protocol.events import Died
from simulator.device import SimulatedBackend
from simulator.memory import SimulatedMemory
from simulator.network import DATA, DEATHS, Received, SimulatedTransport
from simulator.readers import ObserverUser
from simulator.saves import Saves
from simulator.user import User, spec_of
from simulator.violation import Violation

# Longer than a rank waits before it tells of a wait, or judges those that it was told of.
_TIMER_SECONDS = 1.0
_RIGHTFUL_WARNINGS = "the checkpoint after", "GPU arrays", " lost"


class Surroundings:
    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return self.seconds

    def site(self):
        return "the program"

    def seconds_waited(self):
        return 0.0

    def warn(self, text):
        if not any(words in text for words in _RIGHTFUL_WARNINGS):
            raise Violation(f"a report came although warn_after is infinite: {text}")


class Process:
    def __init__(self, number, membership, options, network, group, host, oracle):
        self.number = number
        self.group = group
        self.is_dead = False
        self.should_retry = False  # what a request may wait for has happened
        self.transport = SimulatedTransport(network, number)
        self._surroundings = Surroundings()
        memory = SimulatedMemory(group, number)
        self.cells = memory.barrier
        self.cells.is_watched = len(membership.group_of[number]) > 1
        store = Store(number, membership, options, memory)
        saves, self.host = Saves(store, oracle, group), host
        self.rank = Rank(
            store, self.transport, self._surroundings, saves, SimulatedMemory(host, number)
        )
        self.rank.checkpoints.worker = self.rank.worker
        has_votes = number in membership.dedicated and membership.has_votes
        self._votes = ServerVotes(self.rank) if has_votes else None
        self.backend = self.user = None
        if (worker := membership.worker_id.get(number)) is not None:
            if device := "".join(oracle.scenario.devices[worker : worker + 1]):
                self.backend = SimulatedBackend(group, number, refuses=device != "gpu")
            self.user = User(self.rank, oracle, self.backend)
        elif membership.is_observer(number):
            self.user = ObserverUser(self.rank, oracle, spec_of)
        # Then nobody sees what it does between two polls.
        self._is_alone = len(membership.neighbours_of[number]) == 1
        self._operation = None
        self._block = POLL  # what the worker yielded last; between calls, as after a POLL
        self._is_watched = False
        self._has_left = self.user is None
        self._network, self._oracle, self._known_dead = network, oracle, set()
        self._id = membership.script_ranks.index(number) if self.user else None
        self._is_victim = self._id in oracle.scenario.victims

    @property
    def is_done(self):
        return self.is_dead or (self._has_left and self.rank.is_finished)

    @property
    def can_poll(self):
        """Not between two accesses to shared memory, when the worker's thread holds the rank."""
        return self.is_dead or (self._block is not None and not self.cells.unseen)

    def can_receive(self, lane):
        """A replay moves its data, and looks at no message."""
        if self.is_dead or not (self._block is None or self.cells.unseen):
            return True
        return lane == DATA and self.user and self.user.is_replaying and not self.cells.unseen

    def discards(self, sender):
        return self.is_dead or sender in self._known_dead

    def own_events(self):
        """All that this process can do now, other than receive."""
        if self.is_dead:
            return []
        may_die = self._is_victim and not (self.is_done or self.user.raised)
        return [*self._ways_on(), ("die", self.number)] if may_die else self._ways_on()

    def _ways_on(self):
        rank, block, events = self.rank, self._block, []
        if self.cells.unseen:
            return [("store", self.number)]
        if self.backend and self.backend.kernels:
            events.append(("kernel", self.number))
        if block is None:
            return [*events, ("run", self.number)]
        is_stuck = not (self._has_left or block.ready() or rank.error())
        if not self._has_left and not is_stuck:
            events.append(("run", self.number))
        if rank.is_finished:
            return events
        if self.next_task():
            events.append(("reduce", self.number))
        if self._votes and self._votes.is_due():
            events.append(("vote", self.number))
        cuts = rank.protocol.cuts
        saves, cutting = rank.checkpoints, rank.cutting
        save_can_move = (
            saves.outbox
            or (cutting.has_shards and saves.can_leave)
            or (cuts.current and cutting.can_stand())
        )
        may_run_out = cuts.current and not (cuts.is_standing or cuts.is_overdue)
        if (
            self.should_retry
            or rank.executor.row_server.filling
            or save_can_move
            or (rank.versions.is_busy and rank.versions.can_advance())
            or (rank.open_step.tables and rank.open_step.can_advance())
            or (rank.stale_clock and rank.stale_clock.news())
        ):
            events.append(("retry", self.number))
        if rank.protocol.detector.has_news or may_run_out or (is_stuck and not self._is_watched):
            events.append(("timer", self.number))
        return events

    def next_task(self):
        """Of the oldest reduction, if it can run now. A replay may have ended the last one."""
        if not self.rank.executor.reductions:
            return None
        plan, run = self.rank.executor.reductions[0]
        if run.is_over:
            return "its end"
        task = plan.tasks[run.position]
        return type(task).__name__ if task.is_ready(run) else None

    def run(self):
        """Lets the worker go on until it next yields, or its call returns."""
        if self._is_watched:
            self._is_watched = False
            self.rank.end_wait()
        try:
            if self._operation is None:
                self._operation = self.user.next_call()
                self._raise_failure()
            elif self._block is not None and not self._block.ready():
                self._raise_failure()
            self._block = next(self._operation)
            while self._block is None and self._is_alone and not self.user.is_replaying:
                self._block = next(self._operation)
        except StopIteration:
            self._operation, self._block = None, POLL
            self._has_left = self.rank.worker.is_leaving
        except Error as error:
            self._operation.close()
            self._operation, self._block = self.user.after_error(error), POLL

    def die(self):
        if any(holder == self.number for holder, _ in self.group.locks):
            raise Violation(f"rank {self.number} may die while it holds a lock")
        self.is_dead = True
        self.cells.unseen.clear()
        self._oracle.saving.pop(self.number, None)
        self._oracle.on_death(self._id)
        for server in sorted(self.rank.membership.dedicated):  # the others do nothing with it
            self._network.post(self.number, server, Died(), (), DEATHS)

    def store(self):
        """The event's end shows the others the next store."""

    def vote(self):
        self._votes.vote(0.0, most_tasks=0)

    def kernel(self):
        self.backend.run_kernel()

    def reduce(self):
        self.rank.advance(1)
        self.should_retry |= bool(self.rank.executor.server.backlog)  # a step may have closed

    def receive(self, sender, lane):
        """Returns whether the rank took the letter."""
        if self.is_dead or sender in self._known_dead:
            letter = self._network.take(sender, self.number, lane)
            if self.is_dead and lane == DATA and type(letter.message) is not Received:
                self._network.post_data(self.number, sender, Received(letter.message.tag))
            return True
        if lane == DATA:
            self.transport.deliver_data(sender)
            return True
        self.transport.offered = sender, lane
        if self.rank.is_finished:
            self.transport.receive()  # closing a transport discards what is left
        else:
            self.retry()
        taken, self.transport.offered = self.transport.offered is None, None
        if taken and lane == DEATHS:
            self._known_dead.add(sender)
        return taken

    def retry(self):
        self.should_retry = False
        self.rank.poll()

    def timer(self):
        if not (self._is_watched or self._block.ready() or self.rank.error()):
            self._is_watched = True
            self.rank.begin_wait(self._block, self._surroundings.seconds)
        self._surroundings.seconds += _TIMER_SECONDS
        self.rank.tick()

    def doing(self):
        if self.is_dead:
            return "dead"
        if self._has_left:
            return "done" if self.is_done else "serves"
        if self._operation is None:
            return "between calls"
        if self._block is None or self._block.ready():
            return "in the call"
        return f"waits: {self._block.kind} {self._block.target} {self._block.subject or ''}".strip()

    def _raise_failure(self):
        if error := self.rank.error():
            raise error
