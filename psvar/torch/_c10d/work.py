"""What a process group's calls return, and when their futures complete.

A future's callbacks may make further calls, whose order must be the same on all ranks. So in DDP's
hooks a future is complete once Python has it. DDP's own C++ waits only after the backward pass, and
out of psvar's sight, so its futures complete as that pass ends. All others do in the background.
"""

import datetime
import math
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import psvar
from psvar._adapting.peers import Preempted, outside_psvar
from psvar.torch._c10d.progress import Progress, Task

BACKWARD = "_engine_run_backward"  # the function from which torch's C++ runs that pass
# A compiled function's calls into psvar run as they are.
untraced: Callable[[Any], Any] = torch._disable_dynamo

# DDP may wait in a reentrant checkpoint's inner pass, so the end of any pass completes all.
_deferred: deque["Work"] = deque()
_orphans: deque["Work"] = deque(maxlen=4096)


class Future(torch.futures.Future):  # type: ignore[misc]
    work: "Work | None" = None  # until it is complete

    def wait(self) -> Any:
        if work := self.work:
            work.wait()
        return super().wait()


class Work(dist.Work):  # type: ignore[misc]
    _future: Future | None = None
    _was_awaited = _is_orphan = False

    def __init__(self, progress: Progress, tasks: Sequence[Task], results: Sequence[Any]) -> None:
        super().__init__()
        self.tasks, self._progress, self._results = tasks, progress, list(results)

    def __del__(self, orphans: deque["Work"] = _orphans) -> None:
        """C++ may hold it still, and finds these methods only while the Python object lives."""
        if orphans and orphans[-1]._results:
            orphans[-1]._let_go()
        if self._was_awaited:
            self.tasks, self._results, self._future = (), [], None
        self._is_orphan = True
        orphans.append(self)

    @untraced
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """It also completes the future, whose callbacks then run on this thread."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout else math.inf
        for task in self.tasks:
            if not self._progress.wait(task, deadline - time.monotonic()):
                raise psvar.Error(f"{task.goal()[1]} has timed out after {timeout}.")
        self._was_awaited = True
        if future := self._claim_future():
            future.set_result(self._results)
            if self._is_orphan:
                self._let_go()
        return True

    @untraced
    def is_completed(self) -> bool:
        return all(map(self._progress.has_ended, self.tasks))

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return next((task.error for task in self.tasks if task.error), None)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Any]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        self.wait()
        return int(self.tasks[0].value)

    _source_rank = source_rank

    @untraced
    def get_future(self) -> Future:
        if self._future:
            return self._future
        self._future = future = Future()
        future.work, progress = self, self._progress
        if self._was_awaited or threading.get_ident() == progress.thread.ident:
            self.wait()
        elif _is_called_by_reducer():
            _deferred.append(self)
            torch.autograd.Variable._execution_engine.queue_callback(_settle_deferred)
        elif _is_in_hook():
            self.wait()
        elif not self._settle_if_ended():
            progress.errands.append(self._settle_if_ended)
            progress.wake()
        return future

    def _settle_if_ended(self) -> bool:
        if not self.is_completed():
            return False
        try:
            self.wait()
        except (Exception, Preempted) as error:
            if future := self._claim_future():
                future.set_exception(error if isinstance(error, Exception) else psvar.Error(error))
        return True

    def _claim_future(self) -> Future | None:
        """For the first thread that asks."""
        return self._future if self._future and self._future.__dict__.pop("work", None) else None

    def _let_go(self) -> None:
        """C++ asks for a future at once, or else only for the one number that `join` sums."""
        if self._future and self._future.work:
            return
        self._results = [each.detach() for each in self._results[:1] if each.numel() == 1]
        self._future = None


def _is_called_by_reducer() -> bool:
    """Whether C++ makes the call, at a node of the backward pass."""
    caller = outside_psvar(sys._getframe())
    is_from_python = caller is not None and caller.f_code.co_name != BACKWARD
    return not is_from_python and torch._C._current_autograd_node() is not None


def _is_in_hook() -> bool:
    """A rank that has joined runs DDP's hooks with no backward pass."""
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return torch._C._current_graph_task_id() >= 0 or "_match_all_reduce_for_bwd_pass" in names


@untraced
def _settle_deferred() -> None:
    while _deferred:
        _deferred.popleft().wait()
