"""A dedicated server's part in votes. It runs no script, and so makes its group's call its own.

It finds a call by the signature that its group's workers have proposed. It vetoes one that it does
not know, and a worker then tells it of that call.
"""

from collections.abc import Sequence

from psvar._data.network import Buffer
from psvar._engine.rank import Rank
from psvar._engine.replay import ALL_TASKS, VoteReplay
from psvar._protocol.calls import Operation
from psvar._protocol.events import Enter, Submit
from psvar._protocol.messages import Expect, Veto


class ServerVotes:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._protocol = rank.protocol
        self._barrier = rank.executor.barrier
        self._replays = rank.store.plans  # by signature
        rank.executor.handlers[Expect] = self._on_expect

    def is_due(self) -> bool:
        protocol = self._protocol
        is_free = protocol.can_vote_at_once() and not self._rank.executor.reductions
        return is_free and self._barrier.have_staged(protocol.votes.next, 1)

    def vote(self, spin: float, most_tasks: int = ALL_TASKS) -> bool:
        """When it is due. Returns whether the exchange is done, rather than left to the rank."""
        rank, protocol, replays = self._rank, self._protocol, self._replays
        signature, clock = self._barrier.first_proposal(protocol.votes.next)
        if not (replay := replays.get(signature)):  # a barrier's has the workers' clock in it
            rank.worker.clock = max(clock, protocol.steps.done, protocol.exchanges.clock)
            replay = replays.get(signature ^ rank.worker.clock)
        if not (replay and replay.applies()):
            rank.tell(Veto(protocol.votes.next))
        elif replay.start(None, 1.0, spin, most_tasks):
            return True
        else:
            next(replay.rest(), None)
        return False

    def _on_expect(self, _worker: int, expect: Expect, _buffers: Sequence[Buffer]) -> None:
        rank, call = self._rank, expect.call

        def usual(*_: object) -> Operation[None]:
            own = call._replace(clock=rank.worker.clock) if isinstance(call, Enter) else call
            rank.tell(Submit(own))
            yield None

        self._replays.keep(
            rank.executor.plan_vote(call).signature, VoteReplay(rank, call, usual), 1
        )
