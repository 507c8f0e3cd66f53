"""The thread that drives a worker's node between its calls."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable

import numpy as np

from psvar._node.node import Node
from psvar._runtime import exits, gil

# Each time that the thread wakes, it takes the GIL from the user's code.
_SHORTEST_REST = 0.0002
_SERVING_REST = 0.001
_LONGEST_REST = 0.01
# A worker that steps in sync mode answers in its waits, as soon as it holds anyone up.
_STEPPING_REST = 0.05
# Queueing for the turn would slow short calls. Only a long one is worth waiting out.
_MOST_MISSES = 3


class Service:
    def __init__(self, node: Node, try_close: Callable[[], bool]) -> None:
        self.turn = threading.Lock()  # whoever holds it drives the node
        # A call begins with a poll if this is set. It costs the shortest calls a tenth of their
        # time, so where nobody waits for this rank, it is set only as often as the thread wakes.
        self.wants_poll = True
        self._node = node
        self._try_close = try_close
        self._stopping = False
        self._alarm = threading.Lock()  # released to end a rest, at less cost than an Event
        self._alarm.acquire()
        self._has_skipped = False
        self._heard_at = 0.0
        self._misses = 0  # wakes in a row that found a call under way
        self._thread: threading.Thread | None = None
        layout = node.context.layout
        if layout.size > 1 and node.context.rank in layout.worker_id:
            if self._is_awaited():
                gil.hand_over_soon()
            self._thread = threading.Thread(target=self._serve, name="psvar", daemon=True)
            self._thread.start()

    def stand_in(self) -> None:
        """For a call that begins while `wants_poll` is set: does what the thread would."""
        is_shut_out = self._thread is None or self._misses >= _MOST_MISSES
        self.wants_poll = is_shut_out or self._is_awaited()
        if self._node.poll():
            self._heard_at = time.monotonic()
        if self._node.context.options.mode != "sync":  # whose steps would keep it set
            self.wants_poll |= time.monotonic() < self._heard_at + _LONGEST_REST
        if self._has_skipped:
            self._has_skipped = False
            self._node.tick()

    def wake(self) -> None:
        """For a call that leaves work behind."""
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._alarm.release()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _is_awaited(self) -> bool:
        """Whether other workers' calls wait for this rank while its own worker computes."""
        node, context = self._node, self._node.context
        if node.has_exchange or node.pauses.current:
            return True
        if context.options.mode == "async":
            return len(context.layout.worker_islands) > 1 or context.directory.has_open_table
        return context.options.mode == "stale" or context.directory.table_mask != 0

    def _serve(self) -> None:
        np.seterr(all="ignore")
        try:
            self._serve_between_calls()
        except BaseException:
            who = self._node.context.layout.describe(self._node.context.rank)
            exits.abort(1, f"{traceback.format_exc()}psvar: the service thread of {who} failed.")
        finally:
            gil.hand_over_as_usual()

    def _serve_between_calls(self) -> None:
        node, calls, floor, was_woken = self._node, 0, self._node.clocks.floor, False
        while not self._stopping:
            earlier_calls, calls = calls, node.monitor.calls.count
            earlier_floor, floor = floor, node.clocks.floor
            is_stepping = calls > earlier_calls and floor > earlier_floor
            is_calling = is_stepping or calls > earlier_calls + 1
            if is_calling and not was_woken and not self._is_awaited():
                # Such a worker is only slowed by taking turns with this thread.
                self._has_skipped = True
                rest = _STEPPING_REST if is_stepping else _LONGEST_REST
            else:
                self._take_turn()
                rest = self._rest_seconds()
            self.wants_poll = True
            was_woken = self._alarm.acquire(timeout=rest)

    def _take_turn(self) -> None:
        if not self.turn.acquire(blocking=self._misses >= _MOST_MISSES):
            self._misses += 1
            return
        node, self._misses = self._node, 0
        try:
            if self._stopping:
                return
            while node.poll():
                self._heard_at = time.monotonic()
            node.tick()
            if node.meetings.finished and self._try_close():
                self.stop()
            elif node.transport.is_sending() or node.server.backlog:
                self._heard_at = max(self._heard_at, time.monotonic() - 0.004)
        finally:
            self.turn.release()

    def _rest_seconds(self) -> float:
        if is_awaited := self._is_awaited():
            gil.hand_over_soon()
        if self._node.has_exchange:  # the window of chunks keeps a link busy for longer than this
            return _SERVING_REST
        longest = _SERVING_REST if is_awaited else _LONGEST_REST
        return min(max((time.monotonic() - self._heard_at) / 4, _SHORTEST_REST), longest)
