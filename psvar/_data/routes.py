"""Who sends a partial sum to whom, and in which order the sums are added.

Every sum has the order of the tree: a host's workers in turn, then each host below it. `root` is
the only rank that contributes, in a broadcast, or else None.
"""

from collections.abc import Callable, Iterable

from psvar._data.chunk_sums import OWN_GROUP, Order, Route
from psvar._protocol.membership import Membership


def to_owner(membership: Membership, rank: int, owner: int, root: int | None) -> Route:
    """Of a chunk's reducer."""
    group = membership.group_of[rank]

    def sender(leader: int) -> int:
        if leader in group:
            return OWN_GROUP
        return membership.reducer(membership.group_of[leader], owner)

    if owner != rank:
        return Route(owner, (), OWN_GROUP if adds(membership, rank, root) else None)
    senders = [sender(other[0]) for other in membership.worker_groups if other != group]
    return Route(
        None, tuple(senders), order_below(membership, membership.coordinator, root, sender)
    )


def adds(membership: Membership, rank: int, root: int | None) -> bool:
    """Whether this rank's group has a part in the sum."""
    return bool(membership.group_workers(rank)) and root in (None, *membership.group_of[rank])


def order_below(
    membership: Membership, leader: int, root: int | None, name: Callable[[int], int] = int
) -> Order | None:
    below = (order_below(membership, each, root, name) for each in membership.child_leaders(leader))
    return in_turn([name(leader) if adds(membership, leader, root) else None, *below])


def in_turn(orders: Iterable[Order | None]) -> Order | None:
    given = tuple(order for order in orders if order is not None)
    return given if len(given) > 1 else given[0] if given else None
