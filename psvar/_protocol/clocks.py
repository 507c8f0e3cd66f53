"""The lowest clock of the job in stale mode (SSP). Within a group, `_engine/stale_clock.py` has it.

Each group's leader sends the lowest below it up, and the job's comes down. A clock counts only
until the next barrier, after which all workers start from one that every rank knows.
"""

import sys

from psvar._protocol.exchanges import Exchanges
from psvar._protocol.messages import Clock, MinClock
from psvar._protocol.outbox import Outbox

# The clock of a worker that waits in a barrier or has left: it holds nobody back.
INACTIVE = sys.maxsize


class Clocks:
    def __init__(self, out: Outbox, exchanges: Exchanges) -> None:
        self._out = out
        self._exchanges = exchanges
        self._below = self._of_job = Clock(0, 0)
        leaders = out.rank, *out.membership.child_leaders(out.rank)
        self._heard = dict.fromkeys(leaders, self._below)

    @property
    def min_clock(self) -> int:
        """A pull may count on all pushes of the steps before this."""
        barriers, clock = self._of_job
        return clock if barriers == self._exchanges.barriers.decided else self._exchanges.clock

    def on_clock(self, leader: int, clock: Clock) -> None:
        self._heard[leader] = clock
        if (lowest := min(self._heard.values())) > self._below:
            self._below = lowest
            self._out.send_up(lowest, MinClock(lowest))

    def on_min_clock(self, _parent: int, message: MinClock) -> None:
        if message.lowest.clock != INACTIVE:
            self._of_job = message.lowest
            if not self._out.membership.is_one_group:
                self._out.send_down(message)
