"""torch's key-value store, kept by worker 0 and reached over MPI. It opens no port."""

import contextlib
import datetime
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from psvar._adapting.peers import Block, Peers, pause
from psvar.torch._c10d.progress import Condition, Progress, Steps, Task

if TYPE_CHECKING:
    from psvar._adapting.peers import Communicator

# A store is used in bursts, as a group starts. Between them its thread takes the GIL seldom.
_BURST_SECONDS, _REST_SECONDS = 1.0, 0.05


def _forwarded(method: str) -> Callable[..., Any]:
    return lambda store, *arguments: store.ask(method, *arguments)


class Store(dist.Store):  # type: ignore[misc]
    def __init__(self, progress: Progress, comm: "Communicator | None") -> None:
        super().__init__()
        self._progress, self._comm = progress, comm
        self._workers = tuple(progress.member.membership.workers)
        self._values = dist.HashStore() if progress.job.worker_id() == 0 else None
        if comm and self._values is not None:
            progress.spawn(functools.partial(self._serve_while_all_live, comm))

    set, add, check = _forwarded("set"), _forwarded("add"), _forwarded("check")
    compare_set, delete_key = _forwarded("compare_set"), _forwarded("delete_key")
    num_keys, list_keys = _forwarded("num_keys"), _forwarded("list_keys")

    def clone(self) -> "Store":
        return self

    def get(self, key: str) -> Any:
        self.wait([key])
        return self.ask("get", key)

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else math.inf)
        peers = Peers(f"the store, for the keys {list(keys)}", self._workers)
        self._progress.member.wait_aside(
            Block(lambda: self.check(keys) or time.monotonic() > deadline, "peers", 0, peers)
        )
        if time.monotonic() > deadline and not self.check(keys):
            raise dist.DistStoreError(f"the wait in {peers} has timed out after {timeout}.")

    def ask(self, *question: Any) -> Any:
        if self._values is not None:
            answer, error = self._answer(*question)
        else:
            task = Task(self._ask(question), lambda: (0, Peers("the store", self._workers[:1])))
            answer, error = self._progress.start(task, "store", waits=True).value
        if error:
            raise dist.DistStoreError(error)
        return answer

    def _ask(self, question: Sequence[Any]) -> Steps:
        comm, reply = self._comm, None

        def has_reply() -> bool:
            nonlocal reply
            return bool(comm and (reply := comm.take(is_reply=True)))

        yield comm.post(question, 0, is_reply=False) if comm else None
        yield has_reply
        return reply and reply[1]

    def _answer(self, method: str, *arguments: Any) -> tuple[Any, str]:
        try:
            return getattr(self._values, method)(*arguments), ""
        except Exception as error:  # the asker's
            return None, repr(error)

    def _serve_while_all_live(self, comm: "Communicator") -> None:
        """Once a worker is lost, MPI refuses to receive from any source."""
        may_fail = [RuntimeError] if self._progress.member.membership.min_workers else []
        with contextlib.suppress(*may_fail):
            self._serve(comm)

    def _serve(self, comm: "Communicator") -> None:
        progress, asked_at = self._progress, time.monotonic()
        replies: list[Condition] = []
        while True:
            with progress.lock:
                if progress.is_over:
                    return
                replies = [is_sent for is_sent in replies if not is_sent()]
                if taken := comm.take(is_reply=False):
                    replies.append(comm.post(self._answer(*taken[1]), taken[0], is_reply=True))
                    asked_at = time.monotonic()
            if (quiet := time.monotonic() - asked_at) < _BURST_SECONDS:
                pause(quiet)
            else:
                time.sleep(_REST_SECONDS)
