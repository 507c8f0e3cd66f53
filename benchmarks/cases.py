"""What is measured, and the target for each. To add a case, add a line to CASES."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

KiB, MiB = 2**10, 2**20
STALENESS = 2
QUICK_ROUNDS = 10
MLP_LAYERS = 784, 512, 10
MLP_BYTES = 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(MLP_LAYERS))

Kind = Literal[
    "speed", "delay", "link", "training cost", "training speed", "stragglers", "pull",
    "tenfold", "exact sums", "simulated messages", "simulated bytes",
    "idle", "memory", "flat memory", "save", "load", "checkpoint memory", "overlap", "tracing",
]  # fmt: skip
# The kinds of one family read their figures from the same measurement.
FAMILIES: dict[str, str] = {
    "speed": "exchange",
    "delay": "exchange",
    "link": "exchange",
    "training cost": "training",
    "training speed": "training",
    "stragglers": "stragglers",
    "simulated messages": "simulated",
    "simulated bytes": "simulated",
}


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
            return f"{self.per_host} rank" + "s" * (self.per_host > 1)
        return f"{self.hosts} hosts × {self.per_host}" + (f", {self.link}" if self.link else "")


@dataclass(frozen=True)
class Case:
    """`target` is read by `kind`.

    speed:  at least this many times as fast as the fastest of `peers`
    delay:  at most this many times as long as the fastest of `peers`
    link:   at least this share of the link's nominal rate
    training cost:  one worker's step is at most this many times as long as without psvar
    training speed: two workers train on at least this many times as many samples as one
    stragglers: at most this many times as long as the mode's rule allows
    pull:   at most this many milliseconds, from a host that runs pure Python
    tenfold: time and memory are at most this many times those with a tenth of `grows`
    exact sums: at most this many wrong elements
    simulated messages: the busiest rank's grow at most this many times as fast as log(hosts)
    simulated bytes: a host's are at most this many times the least for any all-reduce
    idle:   at most this share of a core, while waiting
    memory: at most this share of the allowance for a host
    flat memory: at most this share of the growth that counts as flat
    save, load: at most this many times as slow as numpy's, with `fsync`
    checkpoint memory: at most this share of what a save and a load may add to a rank
    overlap: at least this share of the exchange is hidden behind compute that is as long
    tracing: a step with the summary or the timeline is at most this many times as long as without
    """

    name: str
    kind: Kind
    layout: Layout
    variable_bytes: int
    target: float
    variables: int = 1
    mode: str = "sync"
    rounds: int = 5  # In one turn of one contender.
    peers: tuple[str, ...] = ("by hand",)  # Keys of contenders.CONTENDERS.
    in_table: bool = False
    is_cached: bool = False  # Whether the files that are loaded lie in the page cache.
    servers: int | None = None
    grows: str = ""  # The name of one of these fields.

    @property
    def job(self) -> Hashable:
        """Cases that agree in this are measured once, together."""
        family = FAMILIES.get(self.kind)
        if family == "exchange":
            return self.layout, self.variable_bytes, self.variables, self.mode, self.rounds
        return family or self.name

    @property
    def packages(self) -> tuple[str, ...]:
        """What the case imports that psvar does not need."""
        if FAMILIES.get(self.kind) == "training":
            return "mlxtend", "threadpoolctl"
        return ("torch",) if {"gloo", *RPC_PEERS} & set(self.peers) else ()

    def shrunk(self) -> "Case":
        """Just large enough to show that the case runs."""
        family = FAMILIES.get(self.kind)
        if family == "simulated":
            return replace(self, layout=replace(self.layout, hosts=16))
        return replace(
            self,
            variable_bytes=min(
                self.variable_bytes, MLP_BYTES if family == "training" else MiB // 4
            ),
            variables=min(self.variables, 100),
            rounds=min(self.rounds, QUICK_ROUNDS),
        )

    @property
    def model(self) -> str:
        size = self.variable_bytes
        text = f"{size / MiB:.4g} MiB" if size >= MiB else f"{size // KiB} KiB"
        return text if self.variables == 1 else f"{self.variables} × {text}"


PAIR = Layout(hosts=1, per_host=2)
FOUR = Layout(hosts=1, per_host=4)
SIX = Layout(hosts=1, per_host=6)
CLUSTER = Layout(hosts=3, per_host=2)
GIGABIT_CLUSTER = Layout(hosts=3, per_host=2, link="1gbit")
# MPICH spins in a blocking call however crowded the host, so there the second may win.
CROWDED_PEERS = ("by hand", "by hand, yielding")
FUSED_PEERS = ("by hand, fused",)
# TensorPipe's transports. Which is faster depends on the number of cores.
RPC_PEERS = {"torch rpc, tcp": ["uv"], "torch rpc, shm": ["shm", "uv"]}
TENFOLD = 12  # A cost in proportion gives 10, so noise alone would miss that every other time.


def _against_hand_and_gloo(
    name: str, kind: Kind, nbytes: int, target: float, rounds: int, variables: int = 1
) -> tuple[Case, Case]:
    case = Case(name, kind, PAIR, nbytes, target, variables, rounds=rounds)
    return case, replace(case, name=f"{name}-gloo", kind="speed", target=2, peers=("gloo",))


def _against_rpc(name: str, nbytes: int, target: float, rounds: int) -> Case:
    peers = tuple(RPC_PEERS)
    return Case(name, "speed", PAIR, nbytes, target, mode="async", rounds=rounds, peers=peers)


def _crowded(
    name: str, kind: Kind, layout: Layout, nbytes: int, target: float, rounds: int
) -> Case:
    return Case(name, kind, layout, nbytes, target, rounds=rounds, peers=CROWDED_PEERS)


CASES = {
    case.name: case
    for case in [
        *_against_hand_and_gloo("tiny", "delay", 1 * KiB, target=6, rounds=1000),
        *_against_hand_and_gloo("medium", "speed", 1 * MiB, target=1, rounds=100),
        *_against_hand_and_gloo("large", "speed", 64 * MiB, target=1.8, rounds=4),
        *_against_hand_and_gloo("many-small", "speed", 4 * KiB, 2, rounds=100, variables=200),
        Case("many-small-fused", "speed", PAIR, 4 * KiB, 1, 200, rounds=100, peers=FUSED_PEERS),
        _against_rpc("tiny-async", 1 * KiB, target=50, rounds=300),
        _against_rpc("medium-async", 1 * MiB, target=10, rounds=100),
        _against_rpc("large-async", 64 * MiB, target=8, rounds=3),
        _crowded("medium-crowded", "speed", SIX, 1 * MiB, target=1.8, rounds=50),
        _crowded("large-crowded", "speed", SIX, 64 * MiB, target=2.5, rounds=3),
        _crowded("tiny-hosts", "delay", CLUSTER, 1 * KiB, target=3, rounds=300),
        _crowded("medium-hosts", "speed", CLUSTER, 1 * MiB, target=1.5, rounds=30),
        _crowded("gigabit", "speed", GIGABIT_CLUSTER, 16 * MiB, target=2, rounds=3),
        Case("gigabit-link", "link", GIGABIT_CLUSTER, 16 * MiB, target=0.8, rounds=3, peers=()),
        Case("train-alone", "training cost", PAIR, MLP_BYTES, target=1.03, rounds=5),
        Case("train-pair", "training speed", PAIR, MLP_BYTES, target=1.8, rounds=5),
        Case("stragglers-stale", "stragglers", FOUR, 64 * KiB, 1.15, mode="stale", rounds=60),
        Case("stragglers-async", "stragglers", FOUR, 64 * KiB, 1.15, mode="async", rounds=60),
        Case("pull-busy", "pull", Layout(2, 2), 1 * KiB, target=2, rounds=50),
        Case("pull-dedicated", "pull", Layout(2, 2), 1 * KiB, target=2, rounds=50, servers=1),
        Case("grow-bytes", "tenfold", PAIR, 240 * MiB, TENFOLD, rounds=3, grows="variable_bytes"),
        Case("grow-variables", "tenfold", PAIR, KiB, TENFOLD, variables=10_000, grows="variables"),
        Case("grow-steps", "tenfold", PAIR, 1 * KiB, TENFOLD, rounds=20_000, grows="rounds"),
        Case("exact-16-hosts", "exact sums", Layout(16, 2), 1 * MiB, target=0),
        Case("exact-16-per-host", "exact sums", Layout(2, 16), 1 * MiB, target=0),
        Case("simulated-messages", "simulated messages", Layout(256, 8), 64 * KiB, target=1),
        Case("simulated-bytes", "simulated bytes", Layout(256, 8), 32 * MiB, target=1.05),
        Case("idle", "idle", PAIR, 1 * KiB, target=0.05),
        Case("memory", "memory", PAIR, 256 * MiB, target=1),
        Case("memory-hosts", "memory", CLUSTER, 128 * MiB, target=1),
        Case("million", "flat memory", PAIR, 1 * KiB, target=1, rounds=1_000_000),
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
        Case("tracing", "tracing", Layout(1, 1), 1 * KiB, target=3, rounds=50_000),
    ]
}
