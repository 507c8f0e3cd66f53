"""Runs a worker's calls on the user's thread, and drives the rank while they wait."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from psvar._data import float_errors
from psvar._data.tasks import Operands
from psvar._engine.rank import Rank
from psvar._engine.replay import Replay
from psvar._engine.server_votes import ServerVotes
from psvar._errors import Error, Preempted, StallError
from psvar._protocol.calls import POLL, Block, Operation, Result
from psvar._protocol.events import Leave, SetTimeout, Submit
from psvar._protocol.messages import Failure, Lost
from psvar._runtime import sites
from psvar._runtime.interfaces import Label, Monitor
from psvar._runtime.process import Process, await_answer, pause
from psvar._runtime.service import Service

_TICK_SECONDS = 0.01
# Where shared memory ends a wait, a look at the messages would only make it later.
_SECONDS_WITHOUT_POLL = 0.001
_SECONDS_WITHOUT_ANSWERS = 0.00005  # the same, where others may be waiting for this rank's
_SECONDS_BETWEEN_VOTES = 0.00001
# A large message moves only while its sender polls, so a wait goes on until its sends are out.
_LINGER_SECONDS = 0.05
_TASKS_BETWEEN_LOOKS = 16
_SPIN_SECONDS = 0.0002  # of compiled tasks, which wait without the GIL


class Driver:
    def __init__(self, rank: Rank, process: Process) -> None:
        self.broken = False  # by a stall, or by an exception that has left the rank half way
        self.has_raised_failure = False
        self.monitor: Monitor | None = None  # while it follows the worker's calls
        self._rank = rank
        self._process = process
        self._service = Service(rank)
        has_votes = rank.number in rank.membership.dedicated and rank.membership.has_votes
        self._votes = ServerVotes(rank) if has_votes else None
        core = rank.store.core
        self._waited_in_core: Callable[[], float] = core.seconds_waited if core else float
        self._waited_here = -self._waited_in_core()
        process.seconds_waited = self.seconds_waited

    def seconds_waited(self) -> float:
        """The time in calls in which there was nothing to do. Sums and copies are not waiting."""
        return self._waited_here + self._waited_in_core()

    def run(self, operation: Operation[Result]) -> Result:
        self._process.thread = threading.get_ident()
        service = self._service
        if self.broken:
            if self._rank.protocol.is_stalled:
                self._raise_failure()
            raise Error("an earlier psvar call was interrupted, so this job cannot go on.")
        service.has_caller = True
        with service.turn:
            service.has_caller = False
            return self._drive(operation, service.wants_poll)

    def _drive(self, operation: Operation[Result], polls_first: bool) -> Result:
        rank, settings = self._rank, float_errors.current()
        try:
            float_errors.ignore_all()
            if polls_first:
                self._service.stand_in()
            if rank.protocol.failure:
                self._raise_failure()
            while True:
                try:  # around this alone: a poll runs the user's rules, which may raise it too
                    block = next(operation)
                except StopIteration as stop:
                    result: Result = stop.value
                    break
                if block is POLL:
                    rank.poll()
                elif block is not None:
                    self._wait(block)
            if rank.is_overlapping:
                self._service.wake()
            return result
        except BaseException as error:
            if not self._is_orderly(error):
                self._break_off(error)
            operation.close()  # it lets go of the user's arrays, before the service thread runs
            raise
        finally:
            float_errors.restore(settings)

    def wait_aside(self, block: Block) -> None:
        """For what goes past the rank. Any thread may call it, also while another is in a call.

        The service thread drives the rank meanwhile, and so reports the wait.
        """
        rank, watch, turn = self._rank, self._rank.protocol.watch, self._service.turn
        began, since, own = time.monotonic(), self._process.now(), None
        try:
            while not block.ready():
                if rank.protocol.failure:
                    self._raise_failure()
                if self.broken:
                    raise Error("an earlier psvar call was interrupted, so this job cannot go on.")
                waited = time.monotonic() - began
                if waited > _TICK_SECONDS and not watch.wait and turn.acquire(blocking=False):
                    try:
                        rank.begin_wait(block, since)
                        own = watch.wait
                    finally:
                        turn.release()
                pause(waited)
        finally:
            self._waited_here += time.monotonic() - began
            while own and watch.wait is own:  # a call's own wait replaces it
                if turn.acquire(timeout=_TICK_SECONDS):
                    try:
                        if watch.wait is own:
                            rank.end_wait()
                    finally:
                        turn.release()

    def replay(self, replay: Replay, operands: Operands | None, weight: float, label: Label) -> Any:
        """Returns False if it does not apply, and else True, or the result of its rest."""
        service = self._service
        if self.broken:
            return False
        service.has_caller = True
        with service.turn:
            service.has_caller = False
            settings = (service.wants_poll or replay.uses_numpy) and float_errors.current()
            try:
                is_brief = replay.is_brief
                if settings:
                    float_errors.ignore_all()
                    is_brief |= service.wants_poll and service.stand_in()
                if not replay.applies():
                    return False
                note = self.monitor and self.monitor.begin_replay(self._rank.worker.steps)
                spin = _SECONDS_WITHOUT_ANSWERS if is_brief else _SPIN_SECONDS
                if (is_done := replay.start(operands, weight, spin)) is None:
                    patience = spin if is_brief else _SECONDS_WITHOUT_POLL
                    is_done = self._go_on_replaying(replay, patience)
                if note:
                    note(label, replay.waits_for)
                if is_done:
                    return True
                self._process.thread = threading.get_ident()
                rest = self.observed(self._rank.call(replay.rest()), label)
            except BaseException as error:
                if not self._is_orderly(error):
                    self._break_off(error)
                raise
            finally:
                if settings:
                    float_errors.restore(settings)
            # A message could make this rank veto a vote that another has seen won.
            return self._drive(rest, polls_first=False) or True

    def observed(self, operation: Operation[Result], label: Label) -> Operation[Result]:
        steps = self._rank.worker.steps
        return self.monitor.observe(operation, label, steps) if self.monitor else operation

    def _go_on_replaying(self, replay: Replay, seconds: float) -> bool | None:
        is_done, deadline = None, time.monotonic() + seconds
        while is_done is None and (now := time.monotonic()) < deadline:
            if not replay.can_proceed():
                os.sched_yield()
                self._waited_here += time.monotonic() - now
            is_done = replay.proceed(min(seconds, _SPIN_SECONDS))
        return is_done

    def plan(self, make: Callable[..., Result], *arguments: Any) -> Result:
        """Plans share the rank's buffers, so the service thread may not make one meanwhile."""
        self._service.has_caller = True
        with self._service.turn:
            self._service.has_caller = False
            return make(*arguments)

    def set_timeout(self, seconds: float) -> None:
        with self._service.turn:
            self._rank.tell(SetTimeout(seconds))

    def interrupt(self, error: BaseException) -> None:
        """For an exception between the operations of one call, or after its last."""
        with self._service.turn:
            self._break_off(error)

    def may_be_lost(self) -> bool:
        """Whether the job would go on without this rank."""
        rank = self._rank
        may_die = rank.membership.min_workers and rank.number not in rank.membership.dedicated
        return bool(may_die) and rank.protocol.failure is None and not rank.is_finished

    def give_up(self) -> None:
        self.broken = True
        self._service.stop()

    def fail_and_depart(self, error: BaseException) -> Operation[None]:
        self._blame(error)
        self._rank.tell(Submit(Leave()))
        yield None

    def close(self) -> None:
        """Once the job has finished: waits until no message is in flight."""
        self._service.stop()
        self._service.join()
        try:
            await_answer(self._service.try_close, self._rank.options, self._describe_silence)
        except StallError:
            self.broken = True
            raise

    def _describe_silence(self, seconds: int) -> str:
        return f"{self._who}: all workers have left, but a rank has not answered for {seconds} s."

    @property
    def _who(self) -> str:
        return self._rank.membership.describe(self._rank.number)

    def _blame(self, error: BaseException) -> None:
        """Fails the job for an exception on this rank, unless it has failed already."""
        rank = self._rank
        if self.may_be_lost():
            rank.post(rank.membership.parent[rank.number], Lost(rank.number))
        elif rank.protocol.failure is None and not rank.is_finished:
            cause = f"{type(error).__name__} at {sites.of_error(error)}: {error}"
            rank.fail_job(Failure("Error", f"{self._who} left the job with {cause}", rank.number))

    def _break_off(self, error: BaseException) -> None:
        self.give_up()
        with contextlib.suppress(Exception):
            self._blame(error)

    def _is_orderly(self, error: BaseException) -> bool:
        """Any other error may have come from a rule or a signal handler, half way through work."""
        if self._rank.protocol.failure is None:
            return isinstance(error, Error) and error._is_callers_own
        return isinstance(error, Error | Preempted) and not isinstance(error, StallError)

    def _raise_failure(self) -> None:
        if error := self._rank.error():
            self.has_raised_failure = True
            try:
                raise error
            finally:
                del error  # or its traceback forms a cycle that keeps the job's memory

    def _wait(self, block: Block) -> None:
        began = time.monotonic()
        if not (block.ready() or self._wait_in_memory(block, began)):
            self._poll_until(block, began)
        if block.kind in ("step", "barrier") and self._is_sending():
            self._linger()

    def _is_sending(self) -> bool:
        """Not to an observer, for which no call waits."""
        transport, membership = self._rank.transport, self._rank.membership
        if not (is_sending := transport.is_sending()) or not membership.observers:
            return is_sending
        return transport.is_sending_to((*membership.workers, *membership.dedicated))

    def _wait_in_memory(self, block: Block, began: float) -> bool:
        """Returns False if the wait needs messages, or is no longer short."""
        rank = self._rank
        reductions, now = rank.executor.reductions, began
        while (block.in_memory or reductions) and not self._service.wants_poll:
            in_core = self._waited_in_core()
            has_moved = reductions and rank.advance(_TASKS_BETWEEN_LOOKS, _SPIN_SECONDS)
            if block.ready():
                return True
            if not has_moved:
                os.sched_yield()
            earlier, now = now, time.monotonic()
            if not has_moved:
                self._waited_here += now - earlier - (self._waited_in_core() - in_core)
            if now > began + _SECONDS_WITHOUT_POLL:
                break
        return False

    def _poll_until(self, block: Block, began: float) -> None:
        rank, ready = self._rank, block.ready
        heard_at, tick_at, watched = began, began + _TICK_SECONDS, False
        try:
            while True:
                polled_at = time.monotonic()
                heard = rank.poll(ready)
                if self._votes and self._votes.is_due():
                    self._serve_votes(self._votes)
                    heard = True
                if ready():
                    return
                if rank.protocol.failure:
                    self._raise_failure()
                now = time.monotonic()
                if now >= tick_at:
                    if not watched:
                        watched = True
                        rank.begin_wait(block, self._process.now() - (now - began))
                    rank.tick()
                    tick_at = now + _TICK_SECONDS
                if heard:
                    heard_at = now
                else:
                    pause(now - heard_at)
                    self._waited_here += time.monotonic() - polled_at
        finally:
            if watched:
                rank.end_wait()

    def _serve_votes(self, votes: ServerVotes) -> None:
        """For as long as they follow each other closely."""
        deadline = time.monotonic() + _SECONDS_WITHOUT_POLL
        while votes.vote(_SECONDS_WITHOUT_ANSWERS) and (voted_at := time.monotonic()) < deadline:
            while not votes.is_due():
                if time.monotonic() > voted_at + _SECONDS_BETWEEN_VOTES:
                    return
                os.sched_yield()

    def _linger(self) -> None:
        rank, began = self._rank, time.monotonic()
        while self._is_sending():
            if (waited := time.monotonic() - began) >= _LINGER_SECONDS:
                self._service.wake()
                return
            if not rank.poll():
                pause(waited)
                self._waited_here += time.monotonic() - began - waited
