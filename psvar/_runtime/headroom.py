"""Refuses a variable that the hosts' memory cannot hold, before the kernel kills a rank for it."""

import contextlib
import math
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from psvar._errors import UsageError
from psvar._protocol.layout import Layout
from psvar._protocol.placement import Spec
from psvar._protocol.wording import size

_WORTH_A_LOOK = 16 << 20  # for a smaller variable, the figure from the job's start will do
# For cgroup v2 and v1: the mount, the limit, the use, and the part of the use that is cache.
_CGROUPS = {
    "": ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}  # fmt: skip


def _fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _cgroup_room(root: Path) -> Iterator[int]:
    """The room under each limit of this process's control group and those above it."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, use, cache = _CGROUPS[controller]
        for level in (Path(group), *Path(group).parents):
            folder = root / mount.lstrip("/") / level.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                counters = _fields(folder / "memory.stat")
                yield room + counters[cache] + counters[cache.replace("inactive", "active")]


def available(root: Path = Path("/")) -> float:
    """Bytes that this host, or the container or Slurm job, can still give. Infinite if unknown."""
    room = math.inf
    with contextlib.suppress(OSError, ValueError, KeyError):
        memory = _fields(root / "proc/meminfo")
        room = 1024 * (memory["MemAvailable"] + memory["SwapFree"])
        room = min([room, *_cgroup_room(root)])
    return room


def _process_bytes() -> tuple[int, int]:
    """This process's address space and resident memory, or zeros if they are unknown."""
    with contextlib.suppress(OSError):
        mapped, resident = map(int, Path("/proc/self/statm").read_text().split()[:2])
        return mapped * resource.getpagesize(), resident * resource.getpagesize()
    return 0, 0


def _address_space_left() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return math.inf if limit == resource.RLIM_INFINITY else limit - _process_bytes()[0]


class Headroom:
    def __init__(self, layout: Layout, rank: int, at_start: Mapping[str, float]) -> None:
        """`at_start` has each host's available memory when the job began."""
        self._at_start = at_start
        self._host = layout.host_of[rank]
        self._stages = len(layout.island[rank])
        self._local_workers = len(layout.local_workers(rank))
        # For each host: how many copies of a variable it keeps, and its share of all shards.
        self._copies = dict.fromkeys(at_start, 0.0)
        self._share = dict.fromkeys(at_start, 0.0)
        for server in layout.servers:
            self._share[layout.host_of[server]] += 1 / len(layout.servers)
        for island in dict.fromkeys(layout.island):
            workers = sum(member in layout.worker_id for member in island)
            shards = len(island) / len(layout.servers)
            self._copies[layout.host_of[island[0]]] += 3 * workers + 1 if workers else shards
        self._copied_bytes = self._sharded_bytes = 0
        self._resident_at_start = _process_bytes()[1]

    def add(self, spec: Spec) -> None:
        copied, sharded = _bytes_of(spec)
        self._copied_bytes += copied
        self._sharded_bytes += sharded

    def check(self, spec: Spec) -> None:
        for place, needed, free in self._needs(*_bytes_of(spec)):
            if needed > free:
                raise UsageError(
                    f"{spec.label} of {size(spec.nbytes)} does not fit in memory: with it the job "
                    f"needs {size(needed)} on {place}, where {size(free)} is available. A "
                    "variable takes up to three copies for each worker and one for each host; "
                    "tables and optimizer state are split among the servers. Use more hosts or "
                    "fewer workers on each, a smaller dtype, or more memory."
                )

    def _needs(self, copied: int, sharded: int) -> Iterator[tuple[str, float, float]]:
        all_copied, all_sharded = self._copied_bytes + copied, self._sharded_bytes + sharded
        # The user's own arrays may have been made, and counted as used, before the job began.
        counted = min(all_copied, self._resident_at_start) * self._local_workers
        for host, free in self._at_start.items():
            needed = self._copies[host] * all_copied + self._share[host] * all_sharded
            yield host, needed, free + counted
        if copied + sharded >= _WORTH_A_LOOK:
            # Other ranks may have taken their part already, so this counts only this rank's.
            yield self._host, 2 * copied, available()
            mapped = (3 + self._stages) * copied + self._share[self._host] * sharded
            yield "this rank (ulimit -v)", mapped, _address_space_left()


def _bytes_of(spec: Spec) -> tuple[int, int]:
    """The bytes that every worker has a copy of, and those that the servers share out."""
    state = (spec.slots or 0) * math.prod(spec.shape) * max(spec.itemsize, 4)
    if not spec.is_table:
        return spec.nbytes, state
    return 0, spec.nbytes + state + (8 * spec.shape[0] if spec.optimizer else 0)
