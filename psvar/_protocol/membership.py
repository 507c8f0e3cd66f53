"""The ranks of a job: their roles, their shared-memory groups, and the tree that joins them."""

import enum
from collections.abc import Sequence
from typing import Literal

from psvar._errors import UsageError

Servers = int | Literal["per-node"] | None

# Part of the results: the tree fixes the order of every sum.
HOST_FANOUT = 4


class Role(enum.Flag):
    WORKER = enum.auto()  # runs the script, and has a clock
    SERVER = enum.auto()  # holds shards
    OBSERVER = enum.auto()  # runs the script, and only reads


class Membership:
    """Every rank computes the same one, and none changes it.

    Each host has a leader, which is the parent of the host's other ranks and of some other
    hosts' leaders: see `branches`. The tree's root is the coordinator. A group is a set of ranks
    that share memory: a whole host, or one rank where its host cannot share. Its first rank
    leads it.

    Observers are in no tree and no group, so that nothing waits for them. They hear from the
    coordinator, and share with their neighbours only the memory for published versions.
    """

    def __init__(
        self,
        host_of: Sequence[str],
        shares: Sequence[bool],
        servers: Servers,
        observers: int = 0,
        min_workers: int = 0,
    ) -> None:
        self.size = len(host_of)
        self.min_workers = min_workers  # if above 0, nothing that others need may rest on a worker
        self.host_of = tuple(host_of)
        by_name: dict[str, list[int]] = {}
        for rank, name in enumerate(host_of):
            by_name.setdefault(name, []).append(rank)

        self.roles = _with_observers(_assign_roles(list(by_name.values()), servers), observers)
        self.workers = self._with_role(Role.WORKER)
        self.servers = self._with_role(Role.SERVER)
        self.observers = self._with_role(Role.OBSERVER)
        self.script_ranks = self.workers + self.observers  # by id
        self.dedicated = frozenset(self.servers).difference(self.workers)
        self.worker_id = {rank: worker for worker, rank in enumerate(self.workers)}
        self.server_id = {rank: server for server, rank in enumerate(self.servers)}

        # A dedicated server leads where there is one, as it is never busy with the user's code.
        self.hosts = [
            tuple(
                sorted(ranks, key=lambda rank: (rank not in self.dedicated, self.is_observer(rank)))
            )
            for ranks in by_name.values()
        ]
        in_tree = ([rank for rank in ranks if not self.is_observer(rank)] for ranks in self.hosts)
        tree = list(filter(None, map(tuple, in_tree)))
        self.coordinator = tree[0][0]
        self.children: list[list[int]] = [[] for _ in range(self.size)]
        self.group_of: list[tuple[int, ...]] = [(rank,) for rank in range(self.size)]
        self.neighbours_of = self.group_of.copy()
        for ranks in self.hosts:
            for rank in ranks if all(shares[rank] for rank in ranks) else ():
                self.neighbours_of[rank] = ranks
        for ranks in tree:
            self.children[ranks[0]] = list(ranks[1:])
            if all(shares[rank] for rank in ranks):
                for rank in ranks:
                    self.group_of[rank] = ranks
        self.host_leaders = [ranks[0] for ranks in tree]
        self._join(self.host_leaders)
        self.parent = {
            child: rank for rank, children in enumerate(self.children) for child in children
        } | dict.fromkeys(self.observers, self.coordinator)
        self.worker_groups = list(dict.fromkeys(self.group_of[rank] for rank in self.workers))
        self.is_one_group = len(self.group_of[self.coordinator]) == self.size - observers
        # A dedicated server takes part in a vote as the leader of workers whose proposals it sees.
        self.has_votes = all(
            self.group_of[rank][0] == rank and self.group_workers(rank) for rank in self.dedicated
        )
        if min_workers:
            self._check_that_workers_may_die()

    def is_observer(self, rank: int) -> bool:
        return self.roles[rank] is Role.OBSERVER

    def has_workers(self, rank: int) -> bool:
        """Whether this rank, or one below it, is a worker."""
        return rank in self.worker_id or any(map(self.has_workers, self.children[rank]))

    def child_leaders(self, rank: int) -> list[int]:
        """The children that lead groups of their own."""
        return [child for child in self.children[rank] if child not in self.group_of[rank]]

    def group_workers(self, rank: int) -> list[int]:
        return [member for member in self.group_of[rank] if member in self.worker_id]

    def local_workers(self, rank: int) -> list[int]:
        return [other for other in self.workers if self.host_of[other] == self.host_of[rank]]

    def reducer(self, group: tuple[int, ...], owner: int) -> int:
        """The rank that sums `group`'s share of the chunks of the server `owner`."""
        if self.min_workers and owner not in group:
            return group[0]
        return owner if owner in group else group[self.server_id[owner] % len(group)]

    def describe(self, rank: int) -> str:
        if rank in self.dedicated:
            return f"the server at rank {rank} on {self.host_of[rank]}"
        return f"{self.role_and_id(rank)} on {self.host_of[rank]}"

    def role_and_id(self, rank: int) -> str:
        """Of a rank that runs the script."""
        if self.is_observer(rank):
            return f"observer {self.script_ranks.index(rank)}"
        return f"worker {self.worker_id[rank]}"

    def _join(self, leaders: Sequence[int]) -> None:
        """The first becomes the root of them all."""
        parts = branches(leaders) if len(leaders) > 1 else []
        for part in parts:
            self._join(part)
        self.children[leaders[0]] += [part[0] for part in parts[1:]]

    def _check_that_workers_may_die(self) -> None:
        if self.min_workers > len(self.workers):
            raise UsageError(
                f"min_workers={self.min_workers}, but the job has {len(self.workers)} worker(s)."
            )
        for leader, *_ in self.worker_groups:
            if leader not in self.dedicated:
                raise UsageError(
                    "min_workers needs a dedicated server on each host that has workers, and "
                    f"memory that they share. {self.host_of[leader]} lacks one of these. Pass "
                    "servers='per-node' (psvar run --servers per-node)."
                )

    def _with_role(self, role: Role) -> list[int]:
        return [rank for rank, roles in enumerate(self.roles) if role in roles]


def branches(leaders: Sequence[int]) -> list[Sequence[int]]:
    """Cuts several hosts into near-equal runs, as few as keep the tree at its least depth."""
    size, largest = len(leaders), 1
    while largest * HOST_FANOUT < size:
        largest *= HOST_FANOUT
    count = -(-size // largest)
    return [leaders[n * size // count : (n + 1) * size // count] for n in range(count)]


def _assign_roles(hosts: list[list[int]], servers: Servers) -> tuple[Role, ...]:
    """Dedicates the last ranks of each host in turn, so that rank 0 stays a worker if it can."""
    in_turn = [
        ranks[-depth]
        for depth in range(1, max(map(len, hosts)) + 1)
        for ranks in hosts
        if depth <= len(ranks)
    ]
    if servers is None:
        return (Role.WORKER | Role.SERVER,) * len(in_turn)
    count = len(hosts) if servers == "per-node" else servers
    if count >= len(in_turn):
        raise UsageError(
            f"servers={servers!r} leaves no worker in a job of {len(in_turn)} rank(s) on "
            f"{len(hosts)} host(s). Start at least {count + 1} ranks, or pass servers=None "
            "so that the workers hold the shards."
        )
    dedicated = set(in_turn[:count])
    return tuple(Role.SERVER if rank in dedicated else Role.WORKER for rank in range(len(in_turn)))


def _with_observers(roles: tuple[Role, ...], count: int) -> tuple[Role, ...]:
    workers = [rank for rank, role in enumerate(roles) if Role.WORKER in role]
    if count >= len(workers):
        raise UsageError(
            f"observers={count} leaves no worker in a job of {len(roles)} rank(s). Start at least "
            f"{len(roles) - len(workers) + count + 1} ranks, or ask for fewer observers."
        )
    observers = set(workers[len(workers) - count :])
    return tuple(Role.OBSERVER if rank in observers else role for rank, role in enumerate(roles))
