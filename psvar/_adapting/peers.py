"""For a process group, whose calls go past the protocol but must never hang in silence."""

# mypy: implicit-reexport
# ruff: noqa: F401
from collections.abc import Callable, Set
from typing import TYPE_CHECKING, Any

from psvar._api.collectives import averaging
from psvar._api.collectives.device_averaging import DeviceLeaves
from psvar._api.job import Job
from psvar._engine.state import Average
from psvar._errors import Preempted, echo_if
from psvar._protocol.calls import Block, Call, Peers
from psvar._protocol.membership import Membership
from psvar._runtime.exits import ECHO_SECONDS, abort
from psvar._runtime.locks import new_lock
from psvar._runtime.process import pause
from psvar._runtime.sites import outside_psvar
from psvar._transport import library
from psvar._transport.launcher import OWN_RUN_ID

if TYPE_CHECKING:
    from psvar._transport.peers import Communicator


class Member:
    """This worker's place in its job. It may be asked from any thread, and after the job's end."""

    def __init__(self, job: Job, call: str) -> None:
        self._job, self._context = job, job._context
        self._context.refuse_on_observer(call)
        self._session = session = self._context.session
        self._rank = rank = session.rank
        self.rank, self.membership, self.who = rank.number, rank.membership, session.who
        self.site, self.timeout = rank.site, rank.options.timeout
        self.set_timeout, self.wait_aside = session.set_timeout, session.wait_aside

    def is_live(self) -> bool:
        return self._context.is_live

    def is_finished(self) -> bool:
        """Whether all ranks are."""
        return self._rank.is_finished

    def has_failed(self) -> bool:
        return self._rank.protocol.failure is not None

    def lost(self) -> Set[int]:
        return self._rank.protocol.view.lost

    def note_progress(self) -> None:
        self._rank.progress.steps.count += 1

    def show_calls(self, tallies: dict[str, int] | None) -> None:
        """For the search for deadlocks: those begun on each channel, or None if that is unsure."""
        self._rank.worker.tallies = tallies

    def before_finalize(self, close: Callable[[], None]) -> None:
        if library.running():
            library.before_finalize(close)

    def copy_communicator(self) -> Any:
        """The steps that make one of the workers."""
        from psvar._transport.peers import Communicator

        return Communicator.copy_of(
            self._job.worker_comm(), lambda: self.is_live() and self._session.is_healthy
        )

    def on_device(self, tensor: Any, waits: bool, is_mean: bool) -> DeviceLeaves | None:
        return DeviceLeaves.of(self._session, {"tensor": tensor}, True, waits, is_mean)

    def is_summed(self, begun: Average) -> bool:
        return self._rank.protocol.averages.done > begun.number

    begin_sum, finish_sum = averaging.reduce_in_place, averaging.finish  # by psvar's executor
