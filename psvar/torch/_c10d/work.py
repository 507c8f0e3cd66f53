"""What a process group's calls return, and when their futures complete.

C++ waits for a future out of psvar's sight, and its callbacks may make further calls, whose order
must be the same on all ranks. So the futures of a backward pass complete in their order as that
ends, before DDP waits for them. Their data moves meanwhile.
"""

import datetime
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

import psvar
from psvar._errors import Preempted
from psvar.torch._c10d.progress import Progress, Task

# A compiled function's calls into psvar run as they are.
untraced: Callable[[Any], Any] = torch._disable_dynamo

# Each with its thread. A reentrant checkpoint's inner pass may be the one in which DDP waits, so
# the end of any pass completes all.
deferred: deque[tuple["Work", int]] = deque()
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
        future.work, thread = self, threading.get_ident()
        if self._was_awaited or thread == self._progress.thread.ident:
            self.wait()
        elif torch._C._current_autograd_node() is not None:
            deferred.append((self, thread))
            torch.autograd.Variable._execution_engine.queue_callback(_settle_deferred)
        elif torch._C._current_graph_task_id() >= 0:  # the pass is ending
            self.wait()
        elif not self._settle_if_ended():
            self.settle_in_background()
        return future

    def settle_in_background(self) -> None:
        self._progress.errands.append(self._settle_if_ended)
        self._progress.wake()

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


@untraced
def _settle_deferred() -> None:
    while deferred:
        deferred.popleft()[0].wait()
