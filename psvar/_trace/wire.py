"""Messages between two ranks, on a communicator that only the trace uses."""

from collections.abc import Callable
from typing import Any

from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._runtime.process import await_answer


class Wire:
    def __init__(self, comm: Any, membership: Membership, options: Options) -> None:
        self.comm = comm
        self._membership = membership
        self._options = options
        self._awaited: Any = None  # after a stall, MPI may still use this request's buffer

    def send(self, rank: int, value: Any) -> None:
        self._wait(self.comm.isend(value, rank).Test, rank)

    def receive(self, rank: int) -> Any:
        request = self._wait(lambda: self.comm.improbe(rank, tag=0), rank).irecv()
        return self._wait(lambda: (tested := request.test())[0] and tested, rank)[1]

    def close(self) -> None:
        if self.comm is not None:
            self.comm.Free()

    def _wait(self, ask: Callable[[], Any], rank: int) -> Any:
        self._awaited, who = ask, self._membership.describe(rank)
        return await_answer(ask, self._options, lambda s: f"the trace has waited {s} s for {who}.")
