"""A job to simulate: its hosts, its options and each worker's program."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from psvar._protocol.membership import Membership
from psvar._protocol.options import Options, Sizes


class Policy(NamedTuple):
    """Of an open table whose pulls make no rows, and whose rows may be deleted."""

    share: int | None  # of max_rows, for each server
    evict: str
    min_count: int


class Variable(NamedTuple):
    """A shared variable, or a table whose rows have `size` elements."""

    size: int
    dtype: str = "float64"
    reduce: str = "sum"
    rule: str = ""  # an optimizer's rate: "constant" or "schedule"
    table: str = ""  # "fixed", "array" (fixed, and streamed in) or "open"
    rows: int = 0  # how many of a table's rows the programs use
    policy: Policy | None = None
    is_sparse: bool = False  # most of its elements stay 0, so that it travels as patches

    @property
    def is_extreme(self):
        return self.reduce in ("min", "max")


# What kinds of op have in common. `docs/internals/verification.md` says how to add one.
MEETINGS = "allreduce", "broadcast", "assign", "set_rate", "save", "shared_tasks", "local"
PULLS = "pull", "prefetch", "keys", "len"  # each ends a step that has pushed what it reads


class Op(NamedTuple):
    """One line of a program.

    kind: declare, change, push, pull, sync, barrier, allreduce, broadcast, assign, set_rate, save
    or leave; for tables also prefetch, result, keys, len, delete and local.
    A push or pull may name
    several tables. A change is local, a sync of no variables is a step, and the amount of a
    set_rate is its rate.

    A gap lies between two passes of a resumable loop: with an amount of 1 the worker stops there,
    and with 2 it also asks the others to. An end finishes the loop, and a break quits it.

    A sync that overlaps returns at once. Only those three come between it and its merge.

    An average waits, a start does not, and a finish waits for the last start. A linger stands
    for the finish that a collective call makes by itself.

    A publish, a latest and a tasks are in `readers.py`, and so is an observer's outlast. Under
    `min_workers` a loop of tasks ends in a barrier, and is a shared_tasks.

    A death rewrites the programs. The victim's ends in a lost, and a skip replaces an op that has
    come to nothing.
    """

    kind: str
    names: tuple[str, ...] = ()
    amount: int = 0
    weight: int = 1
    barrier: bool = False
    root: int = 0
    overlaps: bool = False
    extra_size: int = 0  # a declaration's departure from the variable's size
    rows: tuple[int, ...] = ()  # of a table
    needs_all: bool = False  # an average that nobody may miss, as in a process group
    has_arrays: bool = False  # an average that only a lost worker may miss
    refuses: bool = False  # the worker finds fault with its arguments, or has lost the root
    topic: str = ""  # of a publish or a latest
    left_open: bool = False  # a step's last push, after which any worker's pull may end it
    form: str = ""  # another way to the same effect on a table: see `table_variants.py`

    @property
    def meeting(self):
        """What the other workers must call to meet this call, if it is a collective one."""
        if self.kind == "barrier" or self.barrier:
            return ("barrier",)
        if self.kind in MEETINGS:
            return self.kind, self.names, self.root, self.amount
        return None

    @property
    def reads(self):
        is_read = self.kind in ("declare", "pull", "sync", "merge", "assign")
        return self.names if is_read and not (self.refuses or self.overlaps) else ()

    def __str__(self):
        options = [
            f"{field}={getattr(self, field)}"
            for field in self._fields[2:]
            if getattr(self, field) != self._field_defaults[field]
        ]
        return f"{self.kind}({', '.join([*self.names, *options])})"


@dataclass(frozen=True)
class Scenario:
    hosts: tuple[int, ...]  # how many ranks each has
    sharing: tuple[bool, ...]  # whether each host's ranks share memory
    servers: int | str | None
    mode: str
    staleness: int | None
    sizes: Sizes
    variables: dict[str, Variable]
    programs: tuple[tuple[Op, ...], ...]  # each ends with leave
    catches_errors: bool = False  # whether workers answer a failed job with a plain shutdown
    overlaps: bool = False  # whether a sync starts in one call and ends in the next
    compresses: bool = False  # plain float sums do, with a fraction that leaves nothing out
    devices: tuple[str, ...] = ()  # each worker's: "gpu", "gpu without IPC" or ""
    observers: tuple[tuple[Op, ...], ...] = ()  # their programs
    # The model knows nothing of a worker's wait for a version, so such a job says what comes of it.
    fails_with: str = ""
    freezes: bool = True  # whether observers may, as no worker waits for their versions
    min_workers: int = 0
    victims: tuple[int, ...] = ()  # the ids of those that may die, at any event

    def membership(self):
        roles = self.servers, len(self.observers), self.min_workers
        return make_membership(self.hosts, self.sharing, *roles)

    def options(self):
        # With no time limit, a wait that nothing ends shows as a hang, not as a StallError.
        return Options(
            self.mode,
            self.staleness,
            self.servers,
            math.inf,
            math.inf,
            sizes=self.sizes,
            fast=False,
            min_workers=self.min_workers,
        )

    def __str__(self):
        membership = self.membership()
        lines = [
            f"mode={self.mode} staleness={self.staleness} {self.sizes}",
            f"overlaps={self.overlaps} compresses={self.compresses}",
            f"devices={self.devices} min_workers={self.min_workers} victims={self.victims}",
            f"hosts={self.hosts} sharing={self.sharing} dedicated={sorted(membership.dedicated)}",
            *(f"{name}: {variable}" for name, variable in self.variables.items()),
        ]
        for worker, (rank, program) in enumerate(
            zip(membership.workers, self.programs, strict=True)
        ):
            lines.append(f"worker {worker} (rank {rank}): {'; '.join(map(str, program))}")
        for rank, program in zip(membership.observers, self.observers, strict=True):
            lines.append(f"observer (rank {rank}): {'; '.join(map(str, program))}")
        return "\n".join(lines)


def make_membership(hosts, sharing, servers, *roles):
    numbers = [number for number, ranks in enumerate(hosts) for _ in range(ranks)]
    return Membership([f"host{n}" for n in numbers], [sharing[n] for n in numbers], servers, *roles)
