"""Plans a leader's part in the first round of a reduction among several groups.

Partial sums go up the tree, and the result comes down. In a vote the coordinator and the leaders
just below it swap their sums instead, and each works out the result, in the same order. That
makes 1 message delay for up to 5 hosts, 3 for 21 and 5 for 85: never more than recursive doubling.
"""

from collections.abc import Iterator, Sequence

from psvar._data import routes
from psvar._data.chunk_sums import OWN_GROUP, OWN_PARTIAL, ChunkSum, Route
from psvar._data.dtypes import Array
from psvar._data.network import Transport
from psvar._data.pieces import Piece
from psvar._data.tasks import Sum, Task, Unpack
from psvar._data.tree_tasks import AwaitRoom, ReceiveFromTree, SendOnTree, TreeLinks
from psvar._data.workspace import HEADER_BYTES, Workspace
from psvar._protocol.membership import HOST_FANOUT, Membership


class TreeRound:
    def __init__(
        self, membership: Membership, rank: int, transport: Transport, workspace: Workspace
    ) -> None:
        def below(leader: int) -> list[int]:
            return list(filter(membership.has_workers, membership.child_leaders(leader)))

        self._membership, self._rank, self._workspace = membership, rank, workspace
        self._parent, self._children = membership.parent.get(rank), below(rank)
        top = [membership.coordinator, *below(membership.coordinator)]
        # A group without workers has no copy of the values.
        may_swap = len(top) <= HOST_FANOUT + 1 and all(map(membership.group_workers, top[1:]))
        self._top = top if may_swap and rank in top else []
        senders = {*self._children, *self._top, self._parent} - {rank, None}
        self.links = TreeLinks(transport, {r: self._room(r) for r in senders if r is not None})

    def tasks(self, pieces: Sequence[Piece], root: int | None, may_swap: bool) -> Iterator[Task]:
        links, parent, swaps = self.links, self._parent, may_swap and bool(self._top)
        children = [] if swaps and parent is None else self._children
        result = self._room("result" if swaps or parent is None else parent)

        def chunk_sum(route: Route, own: str, terms: dict[int, object]) -> ChunkSum:
            rooms = {OWN_GROUP: own, **terms}
            payloads = {key: self._room(name)[HEADER_BYTES:] for key, name in rooms.items()}
            return ChunkSum(route, pieces, payloads, result[HEADER_BYTES:])

        def has_term(leader: int) -> bool:
            if leader == self._membership.coordinator:
                return routes.adds(self._membership, leader, root)
            return routes.order_below(self._membership, leader, root) is not None

        own = OWN_GROUP if routes.adds(self._membership, self._rank, root) else None
        order = routes.in_turn([own, *filter(has_term, children)])
        first = last = chunk_sum(
            Route(parent, tuple(children), order), "partial", {rank: rank for rank in children}
        )
        yield AwaitRoom(links)
        if children:
            yield ReceiveFromTree(links, children, own_place=0)
        above = [] if parent is None else [parent]
        if swaps:
            above = [rank for rank in self._top if rank != self._rank]
        yield Sum(first, 0, is_final=not (above or swaps))
        if above or swaps:
            yield self._send(above, self._room("partial"), first.partials[OWN_GROUP], True)
            yield ReceiveFromTree(links, above, self._top.index(self._rank) if swaps else -1)
        if swaps:
            terms = [OWN_PARTIAL if r == self._rank else r for r in filter(has_term, self._top)]
            route = Route(None, tuple(children), routes.in_turn(terms))
            last = chunk_sum(route, "total", {OWN_PARTIAL: "partial"} | {r: r for r in above})
            yield Sum(last, 0, is_final=True)
        if children:
            yield self._send(children, result, last.result, False)
        if above and not swaps:
            yield Unpack(last)

    def _send(self, receivers: list[int], room: Array, data: Array, is_partial: bool) -> Task:
        patch_room = self._room(("patch", is_partial))
        return SendOnTree(self.links, receivers, room, len(data), patch_room, is_partial)

    def _room(self, purpose: object) -> Array:
        return self._workspace.room(purpose, None, 0)
