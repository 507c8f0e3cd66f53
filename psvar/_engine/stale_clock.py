"""The workers' clocks in stale mode (SSP). Those of a group lie in its shared memory."""

from psvar._data.barrier import Barrier
from psvar._protocol.clocks import INACTIVE
from psvar._protocol.machine import Protocol
from psvar._protocol.messages import Clock

_LOOKS = 48  # at the clocks in shared memory, which cost less than a call that waits


class StaleClock:
    def __init__(self, protocol: Protocol, barrier: Barrier, is_leader: bool) -> None:
        self.announce = barrier.post_clock
        self._protocol = protocol
        self._exchanges = protocol.exchanges
        self._barrier = barrier
        self._is_leader = is_leader
        self._is_one_group = protocol.view.membership.is_one_group
        self.is_awaited = is_leader and not self._is_one_group  # by the other groups, for its news
        self._told = Clock(0, 0)
        self._seen = 0  # the lowest, which only rises

    def pause(self, clock: int) -> None:
        """The worker enters a barrier, or leaves."""
        self.announce(clock)
        self._barrier.post_pause(self._exchanges.barriers.decided)

    def lowest(self) -> int:
        return self._in_group() if self._is_one_group else self._protocol.clocks.min_clock

    def reaches(self, clock: int) -> bool:
        """Whether the lowest does, now or in a moment."""
        if self._seen < clock:
            for _ in range(_LOOKS if self._is_one_group else 1):
                if (seen := self.lowest()) >= clock:
                    self._seen = seen
                    break
        return self._seen >= clock

    def news(self) -> Clock | None:
        """What the group's leader has to tell the protocol."""
        if not self._is_leader or (lowest := self._in_group()) == self._exchanges.clock:
            return None
        clock = Clock(self._exchanges.barriers.decided, lowest)
        return clock if clock > self._told else None

    def take_news(self) -> Clock | None:
        if news := self.news():
            self._told = news
        return news

    def _in_group(self) -> int:
        lowest = self._barrier.lowest_clock(self._exchanges.barriers.decided, INACTIVE)
        return max(lowest, self._exchanges.clock)
