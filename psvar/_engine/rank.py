"""One rank: feeds messages to its protocol and its executor, and carries out the actions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from psvar import _errors
from psvar._data.dtypes import Array
from psvar._data.errors import DataError
from psvar._data.executor import Executor
from psvar._data.memory import Memory
from psvar._data.messages import Bring, FetchVersion, Note
from psvar._data.network import Transport
from psvar._data.store import Store
from psvar._data.tasks import NO_OPERANDS
from psvar._data.versions import Versions
from psvar._engine.cutting import Cutting
from psvar._engine.interfaces import Checkpoints, Surroundings
from psvar._engine.open_step import OpenStep
from psvar._engine.progress import Progress
from psvar._engine.stale_clock import StaleClock
from psvar._engine.state import WorkerState
from psvar._protocol import actions, events, messages
from psvar._protocol.calls import Block, Kind, Operation, Result, Wait
from psvar._protocol.machine import PREEMPTION, Protocol
from psvar._protocol.messages import Failure
from psvar._protocol.steps import union

# Bounds on one poll, or busy peers could keep a worker from its own call.
_MESSAGES_IN_A_POLL = 64
_TASKS_IN_A_POLL = 16
_SECONDS_TO_FAIL = 2.0  # from an exception to the end of the job
_NOT_PROGRESS = {messages.Waiting, messages.Probe, messages.Status, messages.Reported, Failure}
_NOT_PROGRESS |= {messages.AskPace, messages.Pace, messages.AskNewest, messages.Lookup}
_REQUESTS = {messages.TakeTicket, messages.AskNewest, messages.Snapshot, Bring, FetchVersion}


class Rank:
    def __init__(
        self,
        store: Store,
        transport: Transport,
        surroundings: Surroundings,
        checkpoints: Checkpoints,
        host_memory: Memory,
    ) -> None:
        """`host_memory` is what this rank shares with its neighbours, observers included."""
        self.number = store.rank
        self.membership = store.membership
        self.options = store.options
        self.store = store
        self.transport = transport
        self.checkpoints = checkpoints
        self.protocol = Protocol(self.number, self.membership, self.options, store.directory)
        self.executor = Executor(store, transport)
        self.versions = Versions(self.number, self.membership, host_memory, transport, store.core)
        self.worker = WorkerState()
        self.open_step = OpenStep(self.worker, self.protocol)
        self.progress = Progress(surroundings.now())
        self.cutting = Cutting(self.protocol, store, self.executor, self.worker, checkpoints)
        self.stale_clock: StaleClock | None = None
        if self.options.mode == "stale" and not self.membership.is_observer(self.number):
            is_leader = self.number == store.group[0]
            self.stale_clock = StaleClock(
                self.protocol, self.executor.barrier, is_leader, self.options.staleness or 0
            )
        # A `break` out of a resumable loop, and when. An exception looks the same at first, and no
        # save may hold that worker. So the others hear of it only at a further call, or in a while.
        self.quit: tuple[messages.Quit, float] | None = None
        self.site, self.now = surroundings.site, surroundings.now
        self._surroundings = surroundings
        self._began = surroundings.now()
        self._perform: dict[type, Callable[[Any], None]] = {
            actions.Send: lambda action: transport.send(*action),
            actions.Allocate: self._allocate,
            actions.ChangeRate: self._change_rate,
            actions.Propose: self._propose,
            actions.PostVeto: lambda action: self.executor.barrier.veto(action.exchange),
            actions.RunExchange: self._run_exchange,
            actions.CountAverage: self._count_average,
            actions.RunCheckpoint: self.cutting.run,
            actions.TellCheckpoint: lambda told: checkpoints.on_message(self.number, told[0], ()),
            actions.DescribePasses: self._describe_passes,
            actions.MakeRoom: lambda action: self.versions.add(action.topic),
            actions.Inherit: self._inherit,
            actions.FetchFrom: lambda action: self.versions.fetch_from(*action),
            actions.ChangeView: self._change_view,
            actions.DescribePace: self._describe_pace,
            actions.DescribeActivity: self._describe_activity,
            actions.Blame: lambda action: surroundings.blame(*action),
            actions.Warn: lambda action: surroundings.warn(action.text),
            actions.Abort: lambda _: self.executor.abort(),
        }
        self._carry_out(self.protocol.start())

    @property
    def is_finished(self) -> bool:
        return self.protocol.ending.is_finished

    @property
    def averages_begun(self) -> int:
        """By the worker, with those that it has missed."""
        return self.protocol.averages.decided + len(self.worker.averages)

    @property
    def is_overlapping(self) -> bool:
        """Whether an exchange goes on while the worker computes."""
        return self.worker.is_overlapping or self.protocol.averages.done < self.averages_begun

    # Input

    def tell(self, event: Any) -> None:
        """Gives the protocol an event, after all that has come of the executor's work."""
        if self.executor.outcomes:
            self._pass_on_outcomes()
        self._carry_out(self.protocol.handle(self.number, event))

    def post(self, rank: int, message: Any, arrays: Sequence[Array] = ()) -> None:
        """To any rank, this one included. Arrays go only to others."""
        if rank == self.number:
            self.tell(message)
        else:
            self.transport.send(rank, message, arrays)

    def advance(self, most_tasks: int, spin_seconds: float = 0.0) -> bool:
        """Works on the reductions alone. Returns whether anything could be done."""
        try:
            has_moved = self.executor.advance(most_tasks, spin_seconds)
        except DataError as error:
            self.fail_for(error)
            return True
        if self.executor.outcomes:
            self._pass_on_outcomes()
        self.progress.traffic.count += has_moved
        return has_moved

    def poll(self, until: Callable[[], bool] = bool) -> bool:
        """Does what can be done, or just enough. Returns whether there was anything."""
        executor, backlog_sent = self.executor, self.transport.backlog_sent
        has_moved = bool(executor.reductions) and self.advance(_TASKS_IN_A_POLL)
        try:
            for _ in range(_MESSAGES_IN_A_POLL):
                if (has_moved and until()) or self.is_finished:
                    return has_moved
                is_served = executor.server.backlog and self._serve()
                if not (is_served or self._receive()):
                    break
                has_moved = True
            self._pass_on_clock()  # which is no sign that anybody waits for this rank
            if self.open_step.tables and self.open_step.can_advance():
                self.open_step.advance()
                self._pass_on_outcomes()
                has_moved = True
            if self.versions.is_busy and self.versions.advance():
                self.progress.traffic.count += 1
                has_moved = True
            if executor.row_server.filling:
                executor.row_server.fill_some()
                self._pass_on_outcomes()
                self.progress.traffic.count += 1
                has_moved = True
        except DataError as error:
            self.fail_for(error)
        has_checkpoint = self.protocol.cuts.current or self.checkpoints.is_writing
        try:
            if has_checkpoint and not self.is_finished and self.cutting.poll(self.post):
                self.progress.traffic.count += 1
                return True
        except DataError as error:  # a loaded table has outgrown its memory
            self.cutting.has_shards = False
            self.fail_for(error)
            return True
        return has_moved or self.transport.backlog_sent > backlog_sent

    def announce_clock(self) -> None:
        """In stale mode, once the servers have the worker's pushes."""
        assert self.stale_clock
        self.stale_clock.announce(self.worker.clock)
        if not self.membership.is_one_group:
            self._pass_on_clock()

    def _pass_on_clock(self) -> None:
        if news := self.stale_clock and self.stale_clock.take_news():
            self.tell(news)

    def tick(self) -> None:
        if self.is_finished:
            return
        self.progress.look(now := self._surroundings.now())
        self.tell(events.Tick(now))
        if self.quit and now - self.quit[1] > _SECONDS_TO_FAIL:
            self._tell_of_quit()
        if not (self.protocol.passes.may_save or self.protocol.cuts.current):
            self.checkpoints.end_loop()
        if self.checkpoints.stop_is_wanted and not self.protocol.passes.is_asked:
            self.tell(messages.RequestStop())

    def _tell_of_quit(self) -> None:
        told, self.quit = self.quit, None
        if told and not self.protocol.failure:
            self.tell(told[0])

    def describe_wait(self, block: Block) -> Wait:
        # Such a worker is about to end its step, perhaps by way of an average.
        is_ahead = isinstance(self.protocol.votes.proposal, events.Agree)
        counts = self.protocol.barriers.decided, self.averages_begun + is_ahead
        clock = self.worker.clock + is_ahead
        versions = (
            self.protocol.topics.published,
            self.worker.version_waits * block.kind.startswith("version"),
        )
        tallies = None if (begun := self.worker.tallies) is None else tuple(begun.copy().items())
        goal = block.kind, block.target, block.subject
        return Wait(*goal, clock, self.site(), *counts, *versions, tallies, self.open_step.is_open)

    def begin_wait(self, block: Block, since: float) -> None:
        if block.kind == "step" and (tables := self.open_step.awaited):
            self.post(self.membership.coordinator, messages.Hurry(block.target, tables))
        self.tell(events.WaitBegan(self.describe_wait(block), since))

    def end_wait(self) -> None:
        self.tell(events.WaitEnded())

    # The worker's calls

    def call(self, operation: Operation[Result]) -> Operation[Result]:
        """The same operation, but held back by cuts.

        Between calls a cut goes first, unless a step is open. Within a call, the operation
        never goes on while this rank stands at one.
        """
        cuts = self.protocol.cuts
        if self.open_step.tables:
            operation = self.open_step.beside(operation)
        if self.quit:
            self._tell_of_quit()
        try:
            if cuts.current:
                yield from self.cutting.sit_out()
            while True:
                try:  # around this alone: a poll runs the user's rules, which may raise it too
                    block = next(operation)
                except StopIteration as stop:
                    result: Result = stop.value
                    break
                if self.executor.outcomes:
                    self._pass_on_outcomes()
                yield block
                if cuts.is_standing:
                    yield from self.cutting.sit_out()
        except DataError as error:
            self.fail_for(error)
            yield Block(bool)  # which the failure ends
        finally:
            operation.close()
        if self.executor.outcomes:
            self._pass_on_outcomes()
        if cuts.current:
            yield from self.cutting.sit_out()
        self.progress.calls += 1
        return result

    def await_end(self) -> Operation[None]:
        only_serves = self.number in self.membership.dedicated
        yield Block(lambda: self.is_finished, "serve" if only_serves else "leave")

    def error(self) -> BaseException | None:
        """What a call must raise. Leaving works in a failed job, unless a rank is stuck."""
        failure = self.protocol.failure
        if failure is None or (self.worker.is_leaving and not self.protocol.is_stalled):
            return None
        if failure is PREEMPTION:
            return _errors.Preempted(_errors.PREEMPTED_STATUS)
        kind: type[_errors.Error] = getattr(_errors, failure.error)
        return _errors.echo_if(failure.speaker != self.number, kind(failure.text))

    def fail_job(self, failure: Failure) -> None:
        for rank in range(self.membership.size):
            self.post(rank, failure)

    def fail_for(self, error: DataError) -> None:
        workers = self.protocol.view.workers
        speaker = self.number if self.number in workers or not workers else workers[0]
        self.fail_job(Failure("Error", str(error), speaker, spoils_values=True))

    def release_memory(self) -> None:
        self.checkpoints.close()
        self.executor.release()
        self.versions.release()
        self.store.release()
        self.worker.copies.clear()
        self.worker.on_device.clear()
        self.worker.averages.clear()

    # Polling

    def _receive(self) -> bool:
        if (delivery := self.transport.receive()) is None:
            return False
        sender, message, buffers = delivery
        if sender in self.protocol.view.lost:
            return True
        kind = type(message)
        self.progress.traffic.count += kind not in _NOT_PROGRESS
        topic = type(message.task) if kind is messages.Cut else kind
        self.progress.requests += topic in _REQUESTS or self.membership.is_observer(sender)
        if kind is Note:
            self.checkpoints.on_message(*delivery)
        elif kind in self.versions.handlers:
            self.versions.handlers[kind](*delivery)
        elif kind not in self.executor.handlers:
            self._carry_out(self.protocol.handle(sender, message))
        elif not self.protocol.failure:
            self.executor.handlers[kind](sender, message, buffers)
        if self.executor.outcomes:
            self._pass_on_outcomes()
        return True

    def _serve(self) -> bool:
        if self.cutting.has_shards:  # observers do not stop for a checkpoint
            return False
        return self.executor.server.serve(self.protocol.steps.done)

    def _pass_on_outcomes(self) -> None:
        outcomes = self.executor.outcomes
        while outcomes:
            rank, message = outcomes.pop(0)
            if rank == self.number:
                self._carry_out(self.protocol.handle(rank, message))
            else:
                self.transport.send(rank, message)

    # Actions

    def _carry_out(self, todo: list[Any]) -> None:
        for action in todo:
            try:
                self._perform[type(action)](action)
            except DataError as error:  # such as a lack of memory
                self.fail_for(error)

    def _allocate(self, action: actions.Allocate) -> None:
        if self.protocol.failure:
            return
        self.store.add(action.placed)
        if action.placed.spec.is_table:
            self.executor.row_server.fill(self.store.tables[action.placed.number])

    def _change_rate(self, action: actions.ChangeRate) -> None:
        if not self.protocol.failure:
            self.store.set_rate(*action)

    def _propose(self, action: actions.Propose) -> None:
        worker, operands = self.worker, self.worker.operands
        if isinstance(action.call, events.EndStep):
            worker.before_step(action.call.mask)
            operands = worker.step_operands
        elif isinstance(action.call, events.Contribute) and worker.averages:
            operands = worker.averages[0].operands
        self.executor.propose(*action, operands)

    def _run_exchange(self, action: actions.RunExchange) -> None:
        if self.protocol.failure:
            return
        worker, offer, operands = self.worker, action.decision.offer, NO_OPERANDS
        if offer.kind is Kind.STEP:
            worker.before_step(pushed := union(offer.push_sets))
            self.open_step.note_close(pushed, self.store.directory.table_mask)
            operands = worker.step_operands
        elif offer.kind is Kind.BARRIER:
            operands = worker.operands
        elif worker.averages:
            average, alive = worker.averages.popleft(), self.protocol.view.worker_bits
            operands, average.operands = average.operands, NO_OPERANDS
            average.present = (alive & offer.present).bit_count()
            average.has_weight, average.refusal = action.decision.moves_arrays, offer.call.refusal
        self.executor.run(action.decision, operands)

    def _count_average(self, _action: actions.CountAverage) -> None:
        if self.worker.averages:  # a dedicated server has none
            average = self.worker.averages.popleft()
            average.operands, average.present = NO_OPERANDS, len(self.membership.workers)

    def _describe_passes(self, _action: actions.DescribePasses) -> None:
        if begun := self.worker.passes_begun:
            self.tell(messages.Reached(self.number, begun))

    def _inherit(self, action: actions.Inherit) -> None:
        if slots := self.versions.slots.get(action.name):  # a failed job may have had no room
            closed = messages.Closed(action.name, slots.finish_commit())
            for rank in range(self.membership.size):
                self.post(rank, closed)

    def _change_view(self, action: actions.ChangeView) -> None:
        self.store.view = action.view
        self.executor.forget(action.lost)
        self.versions.forget(action.lost)
        self.checkpoints.forget(action.lost)

    def _describe_pace(self, _action: actions.DescribePace) -> None:
        around = self._surroundings
        facts = (
            around.now() - self._began,
            self.worker.steps,
            around.seconds_waited(),
            around.site(),
        )
        self.post(self.membership.coordinator, messages.Pace(*facts))

    def _describe_activity(self, action: actions.DescribeActivity) -> None:
        now, site = self._surroundings.now(), self._surroundings.site()
        is_done = self.protocol.ending.have_workers_left and not self.protocol.watch.wait
        self.progress.on_probe(is_free=is_done and self.membership.is_observer(self.number))
        seen = self.progress.look(now)
        watches_hosts = action.prober == self.number and self.options.host_timeout < math.inf
        cut_off = self._surroundings.cut_off_hosts() if watches_hosts else frozenset()
        facts = *seen, self.checkpoints.doing, cut_off
        self.tell(events.Activity(action.prober, now, self.worker.clock, site, *facts))
