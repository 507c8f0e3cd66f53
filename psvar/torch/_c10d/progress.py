"""Moves the process groups' calls along: on whichever thread waits, or else in the background."""

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from typing import Any

import torch

import psvar
from psvar._adapting import wording
from psvar._adapting.peers import Block, Member, Peers, pause

Condition = Callable[[], bool]
# A call yields what it waits for. None says that its peers have come, so that data now flows.
Steps = Generator[Condition | None, None, Any]

_SPIN_SECONDS = 0.001
# Data flows only while both ends poll. Past this time, the link or a peer is what holds it up.
_FLOW_SECONDS = 1.0
_SLICE_SECONDS = 0.1
# To wake the thread costs a short call much of its time, so it looks for more work for a while.
_LINGER_SECONDS, _REST_SECONDS = 0.05, 0.001
# psvar's threads, autograd's, and those of data loaders and tqdm
_BYSTANDERS = re.compile("^psvar|_DummyThread|QueueFeederThread|_pin_memory_loop|TMonitor")


class Task:
    """A call that has begun."""

    condition: Condition | None = None
    is_done = False
    timeout = math.inf  # its group's, in seconds
    value: Any = None
    error: BaseException | None = None
    # For what psvar's executor runs: its own wait, and what must follow on the caller's stream.
    finish: Callable[[], None] | None = None
    hand_back: Callable[[], object] | None = None

    def __init__(self, steps: Steps, goal: Callable[[], tuple[int, Peers]]) -> None:
        """`goal` describes a wait for it, as its target and subject."""
        self.steps, self.goal = steps, goal


class Progress:
    """There is one for a job."""

    def __init__(self, job: psvar.Job) -> None:
        self.job, self.member = job, Member(job, "init_process_group")
        self.lock = threading.RLock()  # held for MPI's calls, and never for a wait
        self.home = threading.get_ident()
        # Each returns whether it is done. They are the futures that no thread of the user's ends.
        self.errands: list[Condition] = []
        self._queues: dict[Hashable, deque[Task]] = {}  # of each, only the first task runs
        self._abandoned: list[Task] = []  # whose memory MPI may still write to
        self._flows_until = self._moved_at = 0.0
        self._waiters: list[None] = []
        self._alarm = threading.Event()
        self._is_closed = self._has_side_calls = self._is_alone = False
        self._tallies: dict[str, int] = {}
        self._thread_count = 0
        self.thread = self.spawn(self._work_in_background)
        self.member.before_finalize(self._close)

    @property
    def is_over(self) -> bool:
        """A worker that has left still ends its calls, and serves the store."""
        return self._is_closed or self.member.is_finished()

    def spawn(self, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, name="psvar-torch", daemon=True)
        thread.start()
        return thread

    def count(self, channel: str) -> int:
        """Notes that a call begins there, for the search for deadlocks. Returns its number."""
        if not self.member.is_live():
            raise psvar.UsageError(
                "this process group's job has been shut down, or belongs to the parent process."
            )
        self._has_side_calls |= (
            threading.get_ident() != self.home and torch._C._current_graph_task_id() < 0
        )
        self._tallies[channel] = (number := self._tallies.get(channel, 0)) + 1
        if self._has_side_calls or threading.active_count() != self._thread_count:
            self._look_at_threads()
        return number

    def _look_at_threads(self) -> None:
        """Another thread may yet make the call that a peer waits for, so no deadlock is certain."""
        threads = threading.enumerate()
        is_alone = not self._has_side_calls and all(
            each.ident == self.home or _BYSTANDERS.search(f"{each.name} {type(each).__name__}")
            for each in threads
        )
        self._thread_count = len(threads)
        self._is_alone = is_alone
        self.member.show_calls(self._tallies if is_alone else None)

    def start(self, task: Task, queue: Hashable = None, waits: bool = False) -> Task:
        """The tasks of a queue run in their order."""
        with self.lock:
            self._queues.setdefault(queue or task, deque()).append(task)
            self._advance_queue(queue or task)
        if waits:
            self.wait(task)
        elif not task.is_done:
            self.wake()
        return task

    def wake(self) -> None:
        if not self._alarm.is_set():
            self._alarm.set()

    def advance(self, task: Task) -> bool:
        """Returns whether it has ended."""
        with self.lock:
            for queue in list(self._queues):
                self._advance_queue(queue)
            return self._step(task) if task.finish else task.is_done

    def is_summed(self, task: Task) -> bool:
        """For one of the executor's. It moves no other task, so a task's own steps may ask."""
        with self.lock:
            return self._step(task)

    def has_ended(self, task: Task) -> bool:
        """In any way, so that `wait` would not."""
        return self.advance(task) or bool(self.member.has_failed() or self._lost(task))

    def wait(self, task: Task, seconds: float = math.inf) -> bool:
        """Returns False if the time has run out."""
        if not task.is_done:
            if task.finish and seconds == math.inf:
                task.finish()  # while the background thread moves the other calls
            self._waiters.append(None)
            try:
                self._wait(task, time.monotonic() + min(seconds, task.timeout))
            finally:
                self._waiters.pop()
            if not task.is_done and task.timeout < seconds:
                raise psvar.Error(f"{task.goal()[1]} has timed out after {task.timeout:g} s.")
        if task.error:
            raise task.error
        if task.is_done and (hand_back := task.hand_back):
            task.hand_back = None
            hand_back()
        return task.is_done

    def _wait(self, task: Task, deadline: float) -> None:
        def has_ended(spin_seconds: float = 0.0) -> bool:
            began = time.monotonic()
            while not self.advance(task) and (now := time.monotonic()) < deadline:
                if now >= began + (_SLICE_SECONDS if now < self._flows_until else spin_seconds):
                    return bool(self._lost(task))
                os.sched_yield()
            return True

        if not has_ended(_SPIN_SECONDS):
            self._look_at_threads()
            target, peers = task.goal()
            if deadline < math.inf or not self._is_alone:
                target, peers = 0, peers._replace(channel="")
            self.member.wait_aside(Block(has_ended, "peers", target, peers))
        if not task.is_done and (lost := self._lost(task)):
            who = wording.ranks(self.member.membership, lost)
            raise psvar.Error(f"{task.goal()[1]} needs {who}, which the job has lost.")

    def _lost(self, task: Task) -> set[int]:
        lost = self.member.lost()
        return {rank for rank in task.goal()[1].ranks if rank in lost} if lost else set()

    def _advance_queue(self, key: Hashable) -> None:
        queue = self._queues.get(key)
        while queue and self._step(queue[0]):
            queue.popleft()
        if not queue:
            self._queues.pop(key, None)

    def _step(self, task: Task) -> bool:
        if task.is_done or self._is_closed:
            return task.is_done
        try:
            while not task.condition or task.condition():
                task.condition, self._moved_at = next(task.steps), time.monotonic()
                if task.condition is None:
                    self._flows_until = self._moved_at + _FLOW_SECONDS
            return False
        except StopIteration as stop:
            task.value, task.condition = stop.value, None
        except psvar.Error as error:
            task.error = error
        except BaseException as error:
            task.error = psvar.Error(f"{task.goal()[1]} has failed: {str(error) or repr(error)}")
            task.error.__cause__, task.is_done = error, True
            self._abandoned.append(task)
            if not isinstance(error, Exception):
                raise
        task.is_done, self._flows_until = True, 0.0
        self.member.note_progress()
        return True

    def _work_in_background(self) -> None:
        busy_at = 0.0
        while not self.is_over:
            now = time.monotonic()
            if not (self._queues or self.errands):
                if now < busy_at + _LINGER_SECONDS:
                    time.sleep(_REST_SECONDS)
                elif self._alarm.wait(1.0):
                    self._alarm.clear()
                    busy_at = time.monotonic()
                continue
            busy_at = now
            if not self._waiters:  # which would only lose the GIL to this thread
                with self.lock:
                    for queue in list(self._queues):
                        self._advance_queue(queue)
            for errand in list(self.errands):
                if errand():
                    self.errands.remove(errand)
            if self._waiters:
                time.sleep(_REST_SECONDS)
            else:
                pause(0.0 if now < self._flows_until else now - self._moved_at)

    def _close(self) -> None:
        with self.lock:
            self._is_closed = True
