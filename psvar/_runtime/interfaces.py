"""How checkpoints and tracing plug into a rank. The runtime imports neither."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from psvar._protocol.calls import Operation, Result
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options


class Label(NamedTuple):
    """Names a call for a monitor."""

    call: str  # sync, push, pull, or the name of any other public function
    subject: str = ""  # the variables, or the name that collective calls match by


class Monitor(Protocol):
    """Watches a rank's calls, and takes no part in them."""

    def observe(self, operation: Operation[Result], label: Label, step: int) -> Operation[Result]:
        """The same operation."""

    def begin_replay(self, step: int) -> Callable[[Label, str], None]:
        """Returns what to call at its end, with what it may have waited for."""

    def follow(
        self, stats: Callable[[], Mapping[str, Any]] | None, waited: Callable[[], float]
    ) -> None:
        """Before any call. A dedicated server has no `stats`.

        `waited` tells the seconds so far with nothing to do in a call.
        """

    def finish(self, has_failed: bool) -> None:
        """Every rank calls this once the job is over."""


# Every rank calls it as a traced job starts: with its number, and the handshake unless it is alone.
MonitorFactory = Callable[[int, Membership, Options, Any], Monitor]
