"""Which rank plays which role, and the tree that joins them."""

from collections.abc import Sequence
from typing import Literal

from psvar._errors import UsageError

Servers = int | Literal["per-node"] | None

# Part of the results: the tree fixes the order of every sum.
HOST_FANOUT = 4


class Layout:
    """The roles of a job's ranks. Every rank computes the same one.

    Each host has a leader, which is the parent of the host's other ranks and of the leaders of
    up to HOST_FANOUT further hosts. The tree's root is the coordinator. An island is a set of
    ranks that share memory: a whole host, or one rank where its host cannot share.
    """

    def __init__(self, host_of: Sequence[str], shares: Sequence[bool], servers: Servers) -> None:
        self.size = len(host_of)
        self.host_of = tuple(host_of)
        by_name: dict[str, list[int]] = {}
        for rank, name in enumerate(host_of):
            by_name.setdefault(name, []).append(rank)

        self.dedicated = _pick_dedicated(list(by_name.values()), servers)
        self.workers = [rank for rank in range(self.size) if rank not in self.dedicated]
        self.servers = sorted(self.dedicated) or self.workers
        self.worker_id = {rank: worker for worker, rank in enumerate(self.workers)}
        self._place = {rank: place for place, rank in enumerate(self.servers)}
        # A dedicated server leads where there is one, as it is never busy with the user's code.
        self.hosts = [
            tuple(sorted(ranks, key=lambda rank: rank not in self.dedicated))
            for ranks in by_name.values()
        ]
        self.coordinator = self.hosts[0][0]

        self.children: list[list[int]] = [[] for _ in range(self.size)]
        self.island: list[tuple[int, ...]] = [(rank,) for rank in range(self.size)]
        for number, ranks in enumerate(self.hosts):
            below = self.hosts[number * HOST_FANOUT + 1 : (number + 1) * HOST_FANOUT + 1]
            self.children[ranks[0]] = [*ranks[1:], *(host[0] for host in below)]
            if all(shares[rank] for rank in ranks):
                for rank in ranks:
                    self.island[rank] = ranks
        self.parent = {
            child: rank for rank, children in enumerate(self.children) for child in children
        }
        self.worker_islands = list(dict.fromkeys(self.island[rank] for rank in self.workers))

    def has_workers(self, rank: int) -> bool:
        """Whether this rank, or one below it, is a worker."""
        return rank in self.worker_id or any(map(self.has_workers, self.children[rank]))

    def speakers(self, rank: int) -> list[int]:
        """Who speaks for the workers of this rank's subtree: itself, then its children."""
        own = [rank] if rank in self.worker_id else []
        return own + [child for child in self.children[rank] if self.has_workers(child)]

    def local_workers(self, rank: int) -> list[int]:
        return [other for other in self.workers if self.host_of[other] == self.host_of[rank]]

    def relay(self, island: tuple[int, ...], owner: int) -> int:
        """The rank that speaks for `island` to the server `owner` while a step closes."""
        return island[self._place[owner] % len(island)]

    def describe(self, rank: int) -> str:
        if rank in self.dedicated:
            return f"the server at rank {rank} on {self.host_of[rank]}"
        return f"worker {self.worker_id[rank]} on {self.host_of[rank]}"


def _pick_dedicated(hosts: list[list[int]], servers: Servers) -> frozenset[int]:
    """Takes the last ranks of each host in turn, so that rank 0 stays a worker if it can."""
    if servers is None:
        return frozenset()
    in_turn = [
        ranks[-depth]
        for depth in range(1, max(map(len, hosts)) + 1)
        for ranks in hosts
        if depth <= len(ranks)
    ]
    count = len(hosts) if servers == "per-node" else servers
    if count >= len(in_turn):
        raise UsageError(
            f"servers={servers!r} leaves no worker in a job of {len(in_turn)} rank(s) on "
            f"{len(hosts)} host(s). Start at least {count + 1} ranks, or pass servers=None "
            "so that the workers hold the shards."
        )
    return frozenset(in_turn[:count])
