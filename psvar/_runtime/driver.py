"""Runs a node: from the user's thread during a call, and from a service thread between calls."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable

import numpy as np

from psvar._errors import Error, Preempted, StallError
from psvar._protocol.messages import Failure
from psvar._runtime import exits, gil, sites
from psvar._runtime.context import POLL, Block, Operation, Result
from psvar._runtime.node import Node
from psvar._runtime.process import Process
from psvar._store import float_errors

# A wait yields the core for this long after the last message, and then sleeps: for a share of
# the time waited, so that sleeping adds little to any wait, and a long one costs next to nothing.
_YIELD_SECONDS = 0.002
_YIELDS_WITHOUT_POLL = 200
_SLEEP_SHARE = 1 / 16
_LONGEST_SLEEP = 0.004
_TICK_SECONDS = 0.01
# A large message moves only while its sender polls, so a wait goes on until its sends are out.
_LINGER_SECONDS = 0.05
# Each time that the service thread wakes, it takes the GIL from the user's code.
_SHORTEST_REST = 0.0002
_SERVING_REST = 0.001
_LONGEST_REST = 0.01


def pause(quiet_seconds: float) -> None:
    if quiet_seconds < _YIELD_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(quiet_seconds * _SLEEP_SHARE, _LONGEST_SLEEP))


def _comes_soon(ready: Callable[[], bool]) -> bool:
    for _ in range(_YIELDS_WITHOUT_POLL):
        os.sched_yield()
        if ready():
            return True
    return False


class Driver:
    def __init__(self, node: Node, process: Process) -> None:
        self.wait_seconds = 0.0
        self.leaving = False
        self.broken = False  # by a stall, or by an exception that has left the node half way
        self._closed = False
        self._node = node
        self._process = process
        self._turn = threading.Lock()  # whoever holds it drives the node
        self._stopping = False
        self._should_poll = True  # as the next call begins; else the service thread will say when
        self._thread: threading.Thread | None = None
        layout = node.context.layout
        if layout.size > 1 and node.context.rank in layout.worker_id:
            if self._is_asked():
                gil.hand_over_soon()
            self._thread = threading.Thread(target=self._serve, name="psvar", daemon=True)
            self._thread.start()

    def run(self, operation: Operation[Result]) -> Result:
        self._process.thread = threading.get_ident()
        if self.broken:
            if self._node.monitor.stalled:
                self._raise_failure()
            raise Error("an earlier psvar call was interrupted, so this job cannot go on.")
        with self._turn:
            return float_errors.ignoring().run(self._drive, operation)

    def _drive(self, operation: Operation[Result]) -> Result:
        node = self._node
        try:
            if self._should_poll:
                self._should_poll = self._thread is None or self._is_asked()
                node.poll()
            if node.monitor.failure:
                self._raise_failure()
            while True:
                block = next(operation)
                if block is POLL:
                    node.poll()
                elif block is not None:
                    self._wait(block)
        except StopIteration as stop:
            node.monitor.calls.count += 1
            result: Result = stop.value
            return result
        except BaseException as error:
            if isinstance(error, StallError) or not isinstance(error, Error | Preempted):
                self.give_up()
                with contextlib.suppress(Exception):
                    self.blame(error)
            operation.close()  # it must let go of the user's arrays before the service thread runs
            raise

    def give_up(self) -> None:
        self.broken = self._stopping = True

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
        self._stopping = True
        if self._thread:
            self._thread.join()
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

    def _raise_failure(self) -> None:
        if self._node.monitor.failure and (error := self._node.monitor.error(self.leaving)):
            raise error

    def _wait(self, block: Block) -> None:
        began = time.monotonic()
        if not (block.ready() or (block.in_memory and _comes_soon(block.ready))):
            self._poll_until(block, began)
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
        while (
            node.transport.is_sending() and (waited := time.monotonic() - began) < _LINGER_SECONDS
        ):
            if not node.poll():
                pause(waited)

    def _serve(self) -> None:
        np.seterr(all="ignore")
        try:
            self._serve_between_calls()
        except BaseException:
            who = self._node.context.layout.describe(self._rank)
            exits.abort(1, f"{traceback.format_exc()}psvar: the service thread of {who} failed.")
        finally:
            gil.hand_over_as_usual()

    def _is_asked(self) -> bool:
        """Whether other workers' calls wait for this rank while its own worker computes."""
        context = self._node.context
        if context.options.mode == "async":
            return len(context.layout.worker_islands) > 1 or context.directory.has_open_table
        return context.options.mode == "stale" or context.directory.table_mask != 0

    def _rest(self, quiet_seconds: float) -> None:
        is_awaited = self._is_asked() or self._node.has_exchange or self._node.pauses.current
        if is_awaited:
            gil.hand_over_soon()
        if self._node.has_exchange:  # the window of chunks keeps a link busy for longer than this
            time.sleep(_SERVING_REST)
            return
        longest = _SERVING_REST if is_awaited else _LONGEST_REST
        time.sleep(min(max(quiet_seconds / 4, _SHORTEST_REST), longest))

    def _serve_between_calls(self) -> None:
        node, heard_at, misses = self._node, 0.0, 0
        while not self._stopping and not self._closed:
            # Queueing for the turn would slow short calls. Only a long one is worth waiting out.
            if self._turn.acquire(blocking=misses >= 3):
                misses = 0
                try:
                    if self._stopping:
                        return
                    while node.poll():
                        heard_at = time.monotonic()
                    node.tick()
                    if node.meetings.finished:
                        self._try_close()
                    if node.transport.is_sending() or node.server.backlog:
                        heard_at = max(heard_at, time.monotonic() - 0.004)
                finally:
                    self._turn.release()
            else:
                misses += 1
            self._should_poll = True
            self._rest(time.monotonic() - heard_at)
