"""Who is in the job now."""

from collections.abc import Iterable

from psvar._protocol.membership import Membership


class View:
    """The membership, less the ranks that are lost. It never changes: a loss brings a new one.

    No other part keeps a record of losses. Each asks the view whom it still has to wait for.
    """

    def __init__(self, membership: Membership, lost: frozenset[int] = frozenset()) -> None:
        self.membership = membership
        self.lost = lost
        self.workers = self.alive(membership.workers)
        self.worker_bits = sum(1 << rank for rank in self.workers)
        self.has_all_workers = len(self.workers) == len(membership.workers)

    def without(self, rank: int) -> "View":
        return View(self.membership, self.lost | {rank})

    def alive(self, ranks: Iterable[int]) -> tuple[int, ...]:
        return tuple(rank for rank in ranks if rank not in self.lost)

    def worker_branches(self, rank: int) -> tuple[int, ...]:
        """Whom this rank hears the workers of its subtree through: itself, then its children."""
        own = [rank] if self.worker_bits >> rank & 1 else []
        return (*own, *filter(self.worker_branches, self.membership.children[rank]))
