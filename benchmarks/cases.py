"""What is measured, and the target for each. To add a case, add a line to CASES."""

from dataclasses import dataclass
from typing import Literal

KiB, MiB = 2**10, 2**20


@dataclass(frozen=True)
class Layout:
    hosts: int  # More than one: a test cluster on this machine.
    per_host: int
    link: str | None = None  # A rate as `tc` writes it; None leaves the links unlimited.

    @property
    def ranks(self) -> int:
        return self.hosts * self.per_host

    def __str__(self) -> str:
        if self.hosts == 1:
            return f"{self.per_host} ranks"
        return f"{self.hosts} hosts × {self.per_host}" + (f", {self.link}" if self.link else "")


@dataclass(frozen=True)
class Case:
    """`target` is read by `kind`.

    speed:  at least this many times as fast as the fastest of `peers`
    idle:   at most this share of a core, while waiting
    memory: at most this share of the allowance for a host
    growth: at most this share of the growth that counts as flat
    save, load: at most this many times as slow as numpy's, with `fsync`
    checkpoint memory: at most this share of what a save and a load may add to a rank
    overlap: at least this share of the exchange is hidden behind compute that is as long
    """

    name: str
    kind: Literal[
        "speed", "idle", "memory", "growth", "save", "load", "checkpoint memory", "overlap"
    ]
    layout: Layout
    variable_bytes: int
    target: float
    variables: int = 1
    mode: str = "sync"
    rounds: int = 5  # In one turn of one contender.
    peers: tuple[str, ...] = ("by hand",)  # Keys of contenders.CONTENDERS.
    in_table: bool = False
    is_cached: bool = False  # Whether the files that are loaded lie in the page cache.

    @property
    def model(self) -> str:
        size = self.variable_bytes
        text = f"{size // MiB} MiB" if size >= MiB else f"{size // KiB} KiB"
        return text if self.variables == 1 else f"{self.variables} × {text}"


PAIR = Layout(hosts=1, per_host=2)
CLUSTER = Layout(hosts=3, per_host=2)
GIGABIT_CLUSTER = Layout(hosts=3, per_host=2, link="1gbit")
# MPICH spins in a blocking call however crowded the host, so there the second may win.
CROWDED_PEERS = ("by hand", "by hand, yielding")

CASES = {
    case.name: case
    for case in [
        Case("large", "speed", PAIR, 64 * MiB, target=1.5),
        Case("many-small", "speed", PAIR, 4 * KiB, target=1, variables=200, rounds=100),
        Case(
            "gigabit", "speed", GIGABIT_CLUSTER, 16 * MiB, target=1.4, rounds=3, peers=CROWDED_PEERS
        ),
        Case("idle", "idle", PAIR, 1 * KiB, target=0.05),
        Case("memory", "memory", PAIR, 256 * MiB, target=1),
        Case("memory-hosts", "memory", CLUSTER, 128 * MiB, target=1),
        Case("million", "growth", PAIR, 1 * KiB, target=1, rounds=1_000_000),
        Case("save", "save", PAIR, 1024 * MiB, target=1.5),
        Case("save-table", "save", PAIR, 1024 * MiB, target=1.5, in_table=True),
        Case("load", "load", PAIR, 1024 * MiB, target=2),
        Case("load-cached", "load", PAIR, 1024 * MiB, target=2, is_cached=True),
        Case("load-table", "load", PAIR, 1024 * MiB, target=2, in_table=True),
        Case("checkpoint-memory", "checkpoint memory", PAIR, 1024 * MiB, target=1),
        Case(
            "checkpoint-memory-table",
            "checkpoint memory",
            PAIR,
            1024 * MiB,
            target=1,
            in_table=True,
        ),
        Case("overlap", "overlap", Layout(2, 1, "1gbit"), 16 * MiB, target=0.7),
        Case("overlap-async", "overlap", Layout(2, 1, "1gbit"), 16 * MiB, target=0.7, mode="async"),
        Case("overlap-crowded", "overlap", GIGABIT_CLUSTER, 16 * MiB, target=0.7),
    ]
}
