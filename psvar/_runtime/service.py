"""The thread that drives a worker's rank between its calls."""

import contextlib
import math
import threading
import time
import traceback

import numpy as np

from psvar._engine.rank import Rank
from psvar._runtime import exits, gil, locks

# Each time that the thread wakes, it takes the GIL from the user's code.
_SHORTEST_REST = 0.0002
_SERVING_REST = 0.001
_LONGEST_REST = 0.01
# A worker that steps in sync mode answers in its waits, as soon as it holds anyone up.
_STEPPING_REST = 0.05
# Queueing for the turn would slow short calls. Only a long one is worth waiting out.
_MOST_MISSES = 3
_LONGEST_TURN = 0.05
# After a reader's request or one for a task, the next is expected for so long.
_EXPECTANT_SECONDS = 1.0


class Service:
    def __init__(self, rank: Rank) -> None:
        self.turn = locks.new_lock()  # whoever holds it drives the rank
        self.has_caller = False  # whether a call of the worker is waiting for its turn
        # A call begins with a poll if this is set. It costs the shortest calls a tenth of their
        # time, so where nobody waits for this rank, it is set only as often as the thread wakes.
        self.wants_poll = True
        self._rank = rank
        self._is_closed = False
        self._stopping = False
        self._alarm = threading.Lock()  # released to end a rest, at less cost than an Event
        self._alarm.acquire()
        self._has_skipped = False
        self._heard_at = 0.0
        self._requests, self._asked_at = 0, -math.inf
        self._misses = 0  # wakes in a row that found a call under way
        self._thread: threading.Thread | None = None
        membership = rank.membership
        if (
            membership.size > 1 or rank.options.progress
        ) and rank.number not in membership.dedicated:
            if self.is_awaited():
                gil.hand_over_soon()
            self._thread = threading.Thread(target=self._serve, name="psvar", daemon=True)
            self._thread.start()

    def stand_in(self) -> bool:
        """For a call that begins while `wants_poll` is set: does what the thread would.

        Returns whether others may be waiting for this rank.
        """
        is_shut_out = self._thread is None or self._misses >= _MOST_MISSES
        is_awaited = self._thread is not None and self.is_awaited()
        self.wants_poll = is_shut_out or is_awaited
        if self._rank.poll():
            self._heard_at = time.monotonic()
        if self._rank.options.mode != "sync":  # whose steps would keep it set
            self.wants_poll |= time.monotonic() < self._heard_at + _LONGEST_REST
        if self._has_skipped:
            self._has_skipped = False
            self._rank.tick()
        return is_awaited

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

    def try_close(self) -> bool:
        self._is_closed = self._is_closed or self._rank.transport.try_close()
        return self._is_closed

    def is_awaited(self) -> bool:
        """Whether other workers' calls wait for this rank while its own worker computes."""
        rank, directory = self._rank, self._rank.store.directory
        if (
            rank.is_overlapping
            or rank.protocol.cuts.current
            or rank.versions.is_busy
            or rank.checkpoints.is_writing
        ):
            return True
        if requests := rank.progress.requests:
            if requests > self._requests:
                self._requests, self._asked_at = requests, time.monotonic()
            if time.monotonic() < self._asked_at + _EXPECTANT_SECONDS:
                return True
        mode, membership = rank.options.mode, rank.membership
        if directory.has_open_table or rank.open_step.tables:
            return True
        if mode == "stale":  # the leaders pass on the clocks
            return not membership.is_one_group
        return len(membership.worker_groups) > 1 and (mode == "async" or directory.table_mask != 0)

    def _serve(self) -> None:
        np.seterr(all="ignore")
        try:
            self._serve_between_calls()
        except BaseException:
            who = self._rank.membership.describe(self._rank.number)
            exits.abort(1, f"{traceback.format_exc()}psvar: the service thread of {who} failed.")
        finally:
            gil.hand_over_as_usual()

    def _serve_between_calls(self) -> None:
        rank, calls, clock, was_woken = self._rank, 0, self._rank.protocol.steps.done, False
        while not self._stopping:
            earlier_calls, calls = calls, rank.progress.calls
            earlier_clock, clock = clock, rank.protocol.steps.done
            is_stepping = calls > earlier_calls and clock > earlier_clock
            is_calling = is_stepping or calls > earlier_calls + 1
            if is_calling and not was_woken and not self.is_awaited():
                # Such a worker is only slowed by taking turns with this thread.
                self._has_skipped, self._misses = True, 0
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
        rank, self._misses = self._rank, 0
        try:
            if self._stopping:
                return
            until = time.monotonic() + _LONGEST_TURN
            while rank.poll(self._must_yield):
                self._heard_at = time.monotonic()
                if self._heard_at > until or self._must_yield():
                    break
            rank.tick()
            if rank.is_finished and self.try_close():
                self.stop()
            elif rank.transport.is_sending() or rank.executor.server.backlog:
                self._heard_at = max(self._heard_at, time.monotonic() - 0.004)
        finally:
            self.turn.release()

    def _must_yield(self) -> bool:
        return self.has_caller or self._stopping

    def _rest_seconds(self) -> float:
        if is_awaited := self.is_awaited():
            gil.hand_over_soon()
        if self._rank.is_overlapping:  # the window of chunks keeps a link busy for longer than this
            return _SERVING_REST
        longest = _SERVING_REST if is_awaited else _LONGEST_REST
        return min(max((time.monotonic() - self._heard_at) / 4, _SHORTEST_REST), longest)
