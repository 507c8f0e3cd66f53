"""Plans a leader's part in the first round of a reduction among several groups.

In a vote the hosts' leaders work as in recursive doubling, but four at a time. In each stage a
leader swaps its sum with one leader of each branch beside its own, and all add those in the tree's
order. So each ends with the same result, after 1 message delay for 4 hosts, 2 for 16, 3 for 64.

Where only the coordinator can make the result, the sums go up the tree, and that comes down.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psvar._data import routes
from psvar._data.chunk_sums import OWN_GROUP, OWN_PARTIAL, ChunkSum, Route
from psvar._data.dtypes import Array
from psvar._data.network import Transport
from psvar._data.pieces import Piece
from psvar._data.tasks import Sum, Task, Unpack
from psvar._data.tree_tasks import AwaitRoom, ReceiveFromTree, SendOnTree, TreeLinks
from psvar._data.workspace import HEADER_BYTES, Workspace
from psvar._protocol.membership import HOST_FANOUT, Membership, branches


class _Stage(NamedTuple):
    sources: dict[int, Sequence[int]]  # for each branch: who brings its sum, and all its leaders
    receivers: list[int]


def _stages(leaders: Sequence[int], rank: int) -> Iterator[_Stage]:
    if len(leaders) > 1 and rank in leaders:
        parts = branches(leaders)
        own = next(part for part in parts if rank in part)
        yield from _stages(own, rank)
        place = own.index(rank)
        receivers = [each for part in parts if part is not own for each in part[place :: len(own)]]
        yield _Stage({part[place % len(part)]: part for part in parts}, receivers)


class TreeRound:
    def __init__(
        self, membership: Membership, rank: int, transport: Transport, workspace: Workspace
    ) -> None:
        self._membership, self._rank, self._workspace = membership, rank, workspace
        self._parent = membership.parent.get(rank)
        self._children = list(filter(membership.has_workers, membership.child_leaders(rank)))
        # Ranks that share no memory leave the swaps to their host's leader, unless they are few.
        leaders = [group[0] for group in membership.worker_groups]
        if len(leaders) > HOST_FANOUT or len(membership.host_leaders) > 1:
            leaders = membership.host_leaders
        self._leaders = leaders if membership.has_votes and rank in leaders else []
        self._stages = list(_stages(self._leaders, rank))
        senders = {*self._children, *(each for stage in self._stages for each in stage.sources)}
        senders = (senders | {rank if self._parent is None else self._parent}) - {rank}
        self.links = TreeLinks(transport, {sender: self._room(sender) for sender in senders})

    def tasks(self, pieces: Sequence[Piece], may_swap: bool) -> Iterator[Task]:
        roots = {piece.root for piece in pieces}
        root = roots.pop() if len(roots) == 1 else None  # the others' sums are then zeros
        membership, links, rank = self._membership, self.links, self._rank
        leaders = self._leaders if may_swap else []
        stages, parent = (self._stages, None) if leaders else ([], self._parent)
        children = [child for child in self._children if child not in leaders]
        result = self._room("result" if parent is None else parent)

        def chunk_sum(number: int, terms: list[int], senders: Sequence[int]) -> ChunkSum:
            names = {OWN_GROUP: ("sum", number), OWN_PARTIAL: ("sum", number - 1)}
            rooms = {key: self._room(names.get(key, key)) for key in (*names, *senders)}
            payloads = {key: room[HEADER_BYTES:] for key, room in rooms.items()}
            route = Route(parent, tuple(children), routes.in_turn(terms))
            return ChunkSum(route, pieces, payloads, result[HEADER_BYTES:])

        def has_term(part: Sequence[int]) -> bool:
            leader = root
            while leader is not None and leader not in leaders:
                leader = membership.parent[leader]
            return leader is None or leader in part

        terms = [OWN_GROUP] * routes.adds(membership, rank, root)
        terms += [c for c in children if routes.order_below(membership, c, root) is not None]
        last = chunk_sum(0, terms, children)
        yield AwaitRoom(links)
        if children:
            yield ReceiveFromTree(links, children, own_place=0)
        for number, (sources, receivers) in enumerate(stages):
            senders = [each for each in sources if each != rank]
            yield from self._send_partial(last, number, receivers)
            yield ReceiveFromTree(links, senders, own_place=list(sources).index(rank))
            terms = [OWN_PARTIAL if r == rank else r for r in sources if has_term(sources[r])]
            last = chunk_sum(number + 1, terms, senders)
        if parent is None:
            yield Sum(last, 0, is_final=True)
        else:
            yield from self._send_partial(last, 0, [parent])
            yield ReceiveFromTree(links, [parent], own_place=-1)
        if children:
            yield SendOnTree(links, children, result, len(last.result), self._room("patch"), False)
        if parent is not None:
            yield Unpack(last)

    def _send_partial(self, made: ChunkSum, number: int, receivers: list[int]) -> Iterator[Task]:
        room, patch_room = self._room(("sum", number)), self._room(("patch", number))
        yield Sum(made, 0, is_final=False)
        yield SendOnTree(
            self.links, receivers, room, len(made.partials[OWN_GROUP]), patch_room, True
        )

    def _room(self, purpose: object) -> Array:
        return self._workspace.room(purpose, None, 0)
