"""What is measured, and the target for each. To add a case, add a line to its group in GROUPS."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

KiB, MiB = 2**10, 2**20
STALENESS = 2
QUICK_ROUNDS = 10
MLP_LAYERS = 784, 512, 10
MLP_BYTES = 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(MLP_LAYERS))

Kind = Literal[
    "sync", "allreduce", "link", "training cost", "training speed", "stragglers", "pull",
    "tenfold", "exact sums", "simulated messages", "simulated bytes", "idle", "memory", "copies",
    "flat memory", "save", "load", "read", "checkpoint memory", "overlap", "tracing",
    "average", "gradients", "version copies", "version link", "readers", "tasks", "constant",
    "loss", "surviving", "save pause", "cut host", "counts", "version changes",
]  # fmt: skip
# The cases of one family read their figures from the same job.
FAMILIES: dict[str, str] = {
    "training cost": "training",
    "training speed": "training",
    "stragglers": "stragglers",
    "simulated messages": "simulated",
    "simulated bytes": "simulated",
}


def size_text(nbytes: int) -> str:
    return f"{nbytes / MiB:.4g} MiB" if nbytes >= MiB else f"{nbytes // KiB} KiB"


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
        rate = f", {self.link.replace('gbit', ' Gbit')}" if self.link else ""
        return f"{self.hosts} hosts × {self.per_host}{rate}"


@dataclass(frozen=True)
class Case:
    """`target` is read by `kind`.

    sync:   at least this many times as fast as the fastest way to average with MPI
    allreduce: at least this many times as fast as the fastest way to sum with MPI
    average: one in place is at least this many times as fast as a sync
    gradients: both of psvar's ways are at least this many times as fast as DDP on gloo
    version copies: `publish` and `latest` take at most this many times as long as a plain copy
    version link: `latest` reaches at least this share of the link's nominal rate
    version changes: `latest` is at least this many times as fast as sending the array whole
    counts: a sync is at least this many times as fast as an `allgather` of only the changes
    readers: a learner's step is at most this many times as long as with no reader
    tasks:  at most this many times as long as a perfect split
    constant: a host holds at most this many copies
    link:   a sync reaches at least this share of the link's nominal rate
    training cost:  one worker's step is at most this many times as long as without psvar
    training speed: two workers train on at least this many times as many samples as one
    stragglers: at most this many times as long as the mode's rule allows
    pull:   at most this many milliseconds, from a host that runs pure Python
    tenfold: time and memory are at most this many times those with a tenth of `grows`
    exact sums: at most this many wrong elements
    simulated messages: the busiest rank's grow at most this many times as fast as log(hosts)
    simulated bytes: a host's are at most this many times the least for any all-reduce
    idle:   at most this share of a core, while waiting
    memory: a sync loop adds to a host at most this many times the model, and 64 MiB for each rank
    copies: an allreduce adds to a rank at most this many times its array, the result included.
            With `in_place` it is an average.
    flat memory: at most this share of the growth that counts as flat
    save, load: at most this many times as slow as numpy's, with `fsync`
    read:   `read_checkpoint` is at most this many times as slow as `np.load`
    save pause: a periodic save holds the training up for at most this many plain copies
    cut host: at most this many seconds from cutting a host off to the first step after the restart
    checkpoint memory: at most this share of what a save and a load may add to a rank
    overlap: at least this share of the exchange is hidden behind compute that is as long
    loss:   at most this many seconds from a worker's death to the end of the survivors' next step
    surviving: a sync with `min_workers` is at most this many times as long as without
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
    numpy_only: bool = False  # Whether the C extension is turned off.
    in_table: bool = False
    is_open: bool = False  # Whether that table has hashed keys.
    in_place: bool = False
    is_cached: bool = False  # Whether the files that are loaded lie in the page cache.
    servers: int | None = None
    grows: str = ""  # The name of one of these fields.

    @property
    def packages(self) -> tuple[str, ...]:
        """What the case imports that psvar does not need."""
        return ("torch",) * (self.kind == "gradients")

    @property
    def job(self) -> Hashable:
        """Cases that agree in this are measured once, together."""
        return FAMILIES.get(self.kind, self.name)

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
        text = size_text(self.variable_bytes)
        return text if self.variables == 1 else f"{self.variables:,} × {text}"


PAIR = Layout(hosts=1, per_host=2)
FOUR = Layout(hosts=1, per_host=4)
SIX = Layout(hosts=1, per_host=6)
TWO_HOSTS = Layout(hosts=2, per_host=1)
CLUSTER = Layout(hosts=3, per_host=2)
GIGABIT_PAIR = Layout(hosts=2, per_host=1, link="1gbit")
GIGABIT_CLUSTER = Layout(hosts=3, per_host=2, link="1gbit")
TENFOLD = 12  # A cost in proportion gives 10, so noise alone would miss that every other time.
CHECKPOINT_BYTES = 512 * MiB
CACHED_OPEN_TABLE = {"in_table": True, "is_open": True, "is_cached": True}

# For each size, the rounds that make a turn last about a tenth of a second, and at least 3.
ROUNDS = {
    PAIR: {KiB: 5000, 64 * KiB: 2000, MiB: 200, 64 * MiB: 3},
    SIX: {KiB: 500, 64 * KiB: 200, MiB: 40, 64 * MiB: 3},
    TWO_HOSTS: {KiB: 1500, 64 * KiB: 500, MiB: 80, 16 * MiB: 6},
    CLUSTER: {KiB: 200, 64 * KiB: 100, MiB: 20, 16 * MiB: 3},
}


def _by_size(
    name: str, kind: Kind, layout: Layout, targets: list[float | None], mode: str = "sync"
) -> Iterator[Case]:
    """A case for each size of ROUNDS that has a target."""
    for (nbytes, rounds), target in zip(ROUNDS[layout].items(), targets, strict=True):
        if target is not None:
            full_name = f"{name}-{size_text(nbytes).replace(' ', '')}"
            yield Case(full_name, kind, layout, nbytes, target, mode=mode, rounds=rounds)


# A group is one table of docs/performance.md.
GROUPS: dict[str, list[Case]] = {
    "sync": [
        *_by_size("sync-2", "sync", PAIR, [0.5, 1.5, 1.3, 2.5]),
        Case("sync-2-many", "sync", PAIR, 4 * KiB, target=2, variables=200, rounds=200),
        *_by_size("async-2", "sync", PAIR, [0.7, 2, 1.8, 1.8], mode="async"),
        *_by_size("sync-6", "sync", SIX, [1, 2, 2, 2.5]),
        *_by_size("sync-2x1", "sync", TWO_HOSTS, [0.5, 0.77, 0.77, 0.8]),
        *_by_size("sync-3x2", "sync", CLUSTER, [0.83, 1, 1.2, 2]),
    ],
    "link": [Case("gigabit", "link", GIGABIT_CLUSTER, 16 * MiB, target=0.9, rounds=2)],
    "counts": [Case("counts-3x1", "counts", Layout(3, 1, "1gbit"), 16 * MiB, target=1, rounds=10)],
    "allreduce": [
        *_by_size("allreduce-2", "allreduce", PAIR, [0.25, None, 1, 1]),
        *_by_size("allreduce-3x2", "allreduce", CLUSTER, [0.25, None, 1, 1]),
    ],
    "average": [
        *_by_size("average-2", "average", PAIR, [1, None, 1, 1]),
        *_by_size("average-3x2", "average", CLUSTER, [1, None, 1, 1]),
    ],
    "gradients": [
        Case("gradients-2", "gradients", PAIR, MiB // 2, target=2, variables=200, rounds=4),
        Case("gradients-3x2", "gradients", GIGABIT_CLUSTER, MiB // 2, 1, variables=200, rounds=1),
    ],
    "readers": [
        Case("versions-copy", "version copies", PAIR, 64 * MiB, target=1.5),
        Case("versions-link", "version link", GIGABIT_PAIR, 64 * MiB, target=0.85),
        Case("versions-changes", "version changes", GIGABIT_PAIR, 256 * MiB, target=10),
        Case("versions-readers", "readers", Layout(1, 5), MLP_BYTES, target=1.05, rounds=30),
        Case("tasks", "tasks", CLUSTER, KiB, target=1.05, rounds=2000),
        Case("constant", "constant", FOUR, 256 * MiB, target=1.1),
    ],
    # These targets are the speed-ups of psvar 0.2.0, which had no extension.
    "numpy": [
        replace(case, numpy_only=True)
        for case in (
            *_by_size("numpy-2", "sync", PAIR, [0.12, None, 0.9, 1.6]),
            *_by_size("numpy-2x1", "sync", TWO_HOSTS, [0.15, None, 0.46, None]),
        )
    ],
    "training": [
        Case("train-alone", "training cost", PAIR, MLP_BYTES, target=1.01),
        Case("train-pair", "training speed", PAIR, MLP_BYTES, target=1.8),
    ],
    "memory": [
        Case("memory-4", "memory", FOUR, 512 * MiB, target=1.25),
        Case("memory-async", "memory", FOUR, 256 * MiB, target=10, mode="async"),
        Case("memory-3x2", "memory", CLUSTER, 128 * MiB, target=2),
        Case("copies-24", "copies", Layout(1, 24), 64 * MiB, target=3, rounds=2),
        Case("copies-3x2", "copies", CLUSTER, 64 * MiB, target=3, rounds=2),
        Case("copies-average", "copies", CLUSTER, 256 * MiB, 0.25, rounds=2, in_place=True),
    ],
    "costs": [
        Case("idle", "idle", PAIR, KiB, target=0.05),
        Case("million", "flat memory", PAIR, KiB, target=1, rounds=1_000_000),
        Case("save-memory", "checkpoint memory", PAIR, CHECKPOINT_BYTES, target=1),
        Case("save-memory-table", "checkpoint memory", PAIR, CHECKPOINT_BYTES, 1, in_table=True),
    ],
    "tracing": [Case("tracing", "tracing", Layout(1, 1), KiB, target=3, rounds=20_000)],
    "overlap": [
        Case("overlap-crowded", "overlap", GIGABIT_CLUSTER, 16 * MiB, target=0.7, rounds=2),
        Case("overlap-sync", "overlap", GIGABIT_PAIR, 16 * MiB, target=0.7, rounds=2),
        Case("overlap-async", "overlap", GIGABIT_PAIR, 16 * MiB, 0.7, mode="async", rounds=2),
    ],
    "stragglers": [
        Case(f"stragglers-{mode}", "stragglers", FOUR, 64 * KiB, 1.15, mode=mode, rounds=40)
        for mode in ("sync", "stale", "async")
    ],
    "pulls": [
        Case("pull-busy", "pull", Layout(2, 2), KiB, target=2, mode="async", rounds=30),
        Case("pull-dedicated", "pull", Layout(2, 2), KiB, 2, mode="async", rounds=30, servers=1),
    ],
    "checkpoints": [
        Case("save", "save", PAIR, CHECKPOINT_BYTES, target=1.5),
        Case("save-table", "save", PAIR, CHECKPOINT_BYTES, target=1.5, in_table=True),
        Case("load", "load", PAIR, CHECKPOINT_BYTES, target=2),
        Case("load-table", "load", PAIR, CHECKPOINT_BYTES, target=2, in_table=True),
        Case("load-cached", "load", PAIR, CHECKPOINT_BYTES, target=2, is_cached=True),
        Case("load-open", "load", PAIR, CHECKPOINT_BYTES, 10, **CACHED_OPEN_TABLE),
        Case("read-open", "read", PAIR, CHECKPOINT_BYTES, 3, **CACHED_OPEN_TABLE),
    ],
    "lost-workers": [
        Case("loss", "loss", Layout(2, 3), MiB, target=1),
        Case("surviving-3", "surviving", Layout(1, 3), 16 * MiB, target=2, rounds=12),
        Case("surviving-2x3", "surviving", Layout(2, 3), 16 * MiB, target=2, rounds=6),
    ],
    "pauses": [
        Case("pause", "save pause", PAIR, 1024 * MiB, target=2),
        Case("pause-table", "save pause", PAIR, 1024 * MiB, target=2, in_table=True),
    ],
    "cut-host": [Case("cut-host-3x2", "cut host", CLUSTER, MiB, target=20)],
    "growth": [
        Case("grow-bytes", "tenfold", PAIR, 240 * MiB, TENFOLD, rounds=3, grows="variable_bytes"),
        Case("grow-variables", "tenfold", PAIR, KiB, TENFOLD, variables=5000, grows="variables"),
    ],
    "exact": [
        Case("exact-16x2", "exact sums", Layout(16, 2), MiB, target=0),
        Case("exact-2x16", "exact sums", Layout(2, 16), MiB, target=0),
    ],
    "simulated": [
        Case("simulated-messages", "simulated messages", Layout(64, 8), 64 * KiB, target=1),
        Case("simulated-bytes", "simulated bytes", Layout(64, 8), 32 * MiB, target=1.05),
    ],
}
