"""Numbers the exchanges, and starts one without the coordinator if all workers agree on it.

In a training loop all workers make the same call. So a worker proposes its call as the next
exchange, and the executor compares the proposals as it moves the first data. If all are equal,
the exchange runs, and no control message is sent. Otherwise nothing has changed, and every worker
offers its call to the coordinator (`exchanges.py`).

A worker that cannot take part vetoes the vote. It never withdraws a proposal, so a vote that one
rank sees won is lost on none.
"""

from collections import deque

from psvar._protocol.actions import PostVeto, Propose
from psvar._protocol.events import Leave, Proposal, Submit, VoteLost
from psvar._protocol.messages import Decision, Expect, Veto
from psvar._protocol.outbox import Outbox


class Votes:
    def __init__(self, out: Outbox) -> None:
        membership = out.membership
        self.next = 1  # the number of the exchange that can be voted on
        self.agreed = 0  # how many `Agree`s have won theirs
        self.proposal: Proposal | None = None
        self.waiting: deque[Proposal | Leave] = deque()
        self.early: deque[tuple[int, object]] = deque()  # messages that wait for the vote's end
        self._out = out
        self.are_possible = membership.has_votes and not membership.is_observer(out.rank)
        self.vetoed = 0  # the last exchange whose vote was
        leader, *members = membership.group_of[out.rank]
        is_leader = leader == out.rank
        # The one that this worker tells of its calls.
        self._server = (
            leader if leader in membership.dedicated and members[:1] == [out.rank] else None
        )
        above = [] if out.parent is None else [out.parent]
        self._other_leaders = [*above, *membership.child_leaders(out.rank)] if is_leader else []

    def is_early(self, message: object) -> bool:
        """The others go on without a server whose workers are all lost, even while it votes."""
        is_later_veto = isinstance(message, Veto) and message.exchange > self.next + 1
        return is_later_veto or isinstance(message, Decision)

    def on_submit(self, _own: int, event: Submit) -> None:
        self.waiting.append(event.call)

    def propose(self, call: Proposal) -> None:
        self.proposal = call
        self._out.actions.append(Propose(self.next, call))

    def veto_next(self) -> None:
        """While this rank has no proposal."""
        self._veto(self.next)

    def on_lost(self, _own: int, event: VoteLost) -> None:
        if self.proposal and event.exchange == self.next:
            self.waiting.appendleft(self.proposal)
            if self._server is not None:
                self._out.send(self._server, Expect(self.proposal))
            self.proposal = None
            self._veto(self.next)

    def on_veto(self, sender: int, message: Veto) -> None:
        self._veto(message.exchange, sender)

    def _veto(self, exchange: int, heard_from: int | None = None) -> None:
        if self.are_possible and exchange > self.vetoed:
            self.vetoed = exchange
            self._out.actions.append(PostVeto(exchange))
            for leader in self._other_leaders:
                if leader != heard_from:
                    self._out.send(leader, Veto(exchange))
