"""The workers' clocks in stale mode (SSP). Those of a group lie in its shared memory."""

from psvar._data.barrier import Barrier
from psvar._protocol.clocks import INACTIVE
from psvar._protocol.machine import Protocol
from psvar._protocol.messages import Clock


class StaleClock:
    def __init__(
        self, protocol: Protocol, barrier: Barrier, is_leader: bool, staleness: int
    ) -> None:
        self.announce = barrier.post_clock
        self._protocol = protocol
        self._exchanges = protocol.exchanges
        self._barrier = barrier
        self._is_leader = is_leader
        self._staleness = staleness
        self._told = Clock(0, 0)
        self._lowest = 0  # as last seen. It only rises.

    def pause(self, clock: int) -> None:
        """The worker enters a barrier, or leaves."""
        self.announce(clock)
        self._barrier.post_pause(self._exchanges.barriers.decided)

    def may_read(self, clock: int, looks: int = 1) -> bool:
        """Whether a worker with this clock is near enough to the slowest."""
        needed, protocol = clock - self._staleness, self._protocol
        if not protocol.view.membership.is_one_group:
            return protocol.clocks.min_clock >= needed
        while self._lowest < needed and looks:
            self._lowest, looks = self._in_group(), looks - 1
        return self._lowest >= needed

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
