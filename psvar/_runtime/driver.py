"""Runs a worker's calls on the user's thread, and drives the node while they wait."""

import contextlib
import os
import threading
import time

from psvar._errors import Error, MismatchError, Preempted, StallError
from psvar._node.context import POLL, Block, Operation, Result
from psvar._node.node import Node
from psvar._protocol.messages import Failure
from psvar._runtime import sites
from psvar._runtime.process import Process
from psvar._runtime.service import Service
from psvar._store import float_errors

# A wait yields the core for this long after the last message, and then sleeps: for a share of
# the time waited, so that sleeping adds little to any wait, and a long one costs next to nothing.
_YIELD_SECONDS = 0.002
_SLEEP_SHARE = 1 / 16
_LONGEST_SLEEP = 0.004
_TICK_SECONDS = 0.01
# Where shared memory ends a wait, a poll would only make it later.
_SECONDS_WITHOUT_POLL = 0.001
# A large message moves only while its sender polls, so a wait goes on until its sends are out.
_LINGER_SECONDS = 0.05


def pause(quiet_seconds: float) -> None:
    if quiet_seconds < _YIELD_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(quiet_seconds * _SLEEP_SHARE, _LONGEST_SLEEP))


class Driver:
    def __init__(self, node: Node, process: Process) -> None:
        self.wait_seconds = 0.0
        self.leaving = False
        self.broken = False  # by a stall, or by an exception that has left the node half way
        self._closed = False
        self._node = node
        self._process = process
        self._service = Service(node, self._try_close)

    def run(self, operation: Operation[Result]) -> Result:
        self._process.thread = threading.get_ident()
        if self.broken:
            if self._node.monitor.stalled:
                self._raise_failure()
            raise Error("an earlier psvar call was interrupted, so this job cannot go on.")
        node, service = self._node, self._service
        with service.turn:
            settings = float_errors.ignore_all()
            try:
                if service.wants_poll:
                    service.stand_in()
                if node.monitor.failure:
                    self._raise_failure()
                while True:
                    try:  # around this alone: a poll runs the user's rules, which may raise it too
                        block = next(operation)
                    except StopIteration as stop:
                        result: Result = stop.value
                        break
                    if block is POLL:
                        node.poll()
                    elif block is not None:
                        self._wait(block)
                node.monitor.calls.count += 1
                if node.has_exchange:
                    service.wake()
                return result
            except BaseException as error:
                if not self._is_orderly(error):
                    self._break_off(error)
                operation.close()  # it lets go of the user's arrays, before the service thread runs
                raise
            finally:
                float_errors.restore(settings)

    def interrupt(self, error: BaseException) -> None:
        """For an exception between the operations of one call, or after its last."""
        with self._service.turn:
            self._break_off(error)

    def give_up(self) -> None:
        self.broken = True
        self._service.stop()

    def blame(self, error: BaseException) -> None:
        """Fails the job for an exception on this rank, unless it has failed already."""
        node = self._node
        if node.monitor.failure is None and not node.meetings.finished:
            text = (
                f"{node.context.layout.describe(self._rank)} left the job with "
                f"{type(error).__name__} at {sites.of_error(error)}: {error}"
            )
            node.monitor.fail_job(Failure("Error", text, self._rank))

    def close(self) -> None:
        """Once the job has finished: waits until no message is in flight."""
        self._service.stop()
        self._service.join()
        options, began, reports = self._node.context.options, time.monotonic(), 0
        while not self._try_close():
            waited = time.monotonic() - began
            trouble = f"all workers have left, but a rank has not answered for {waited:.0f} s"
            if waited >= options.timeout:
                self.broken = True
                raise StallError(f"{trouble}. Look for a frozen process or a lost host.")
            if waited >= options.warn_after * 2**reports:
                reports += 1
                self._process.warn(f"{self._node.context.layout.describe(self._rank)}: {trouble}.")
            pause(waited)

    @property
    def _rank(self) -> int:
        return self._node.context.rank

    def _try_close(self) -> bool:
        self._closed = self._closed or self._node.transport.try_close()
        return self._closed

    def _break_off(self, error: BaseException) -> None:
        self.give_up()
        with contextlib.suppress(Exception):
            self.blame(error)

    def _is_orderly(self, error: BaseException) -> bool:
        """Any other error may have come from a rule or a signal handler, half way through work."""
        if self._node.monitor.failure is None:
            return isinstance(error, MismatchError) and error._is_of_declaration
        return isinstance(error, Error | Preempted) and not isinstance(error, StallError)

    def _raise_failure(self) -> None:
        if self._node.monitor.failure and (error := self._node.monitor.error(self.leaving)):
            try:
                raise error
            finally:
                del error  # or its traceback forms a cycle that keeps the job's memory

    def _wait(self, block: Block) -> None:
        began = time.monotonic()
        while not block.ready():
            may_skip_polls = block.in_memory and not self._service.wants_poll
            if not may_skip_polls or time.monotonic() > began + _SECONDS_WITHOUT_POLL:
                self._poll_until(block, began)
                break
            os.sched_yield()
        if block.kind in ("step", "barrier") and self._node.transport.is_sending():
            self._linger()
        self.wait_seconds += time.monotonic() - began

    def _poll_until(self, block: Block, began: float) -> None:
        node, ready = self._node, block.ready
        heard_at, tick_at, watched = began, began + _TICK_SECONDS, False
        try:
            while True:
                heard = node.poll(ready)
                if ready():
                    return
                if node.monitor.failure:
                    self._raise_failure()
                now = time.monotonic()
                if now >= tick_at:
                    if not watched:
                        watched = True
                        node.monitor.begin_wait(block, self._process.now() - (now - began))
                    node.tick()
                    tick_at = now + _TICK_SECONDS
                if heard:
                    heard_at = now
                else:
                    pause(now - heard_at)
        finally:
            if watched:
                node.monitor.end_wait()

    def _linger(self) -> None:
        node, began = self._node, time.monotonic()
        while node.transport.is_sending():
            if (waited := time.monotonic() - began) >= _LINGER_SECONDS:
                self._service.wake()
                return
            if not node.poll():
                pause(waited)
