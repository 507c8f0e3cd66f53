"""Refuses a variable that the hosts' memory cannot hold, before the kernel kills a rank for it."""

import contextlib
import math
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

from psvar._errors import UsageError
from psvar._protocol.layout import Layout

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


def _address_space_left() -> float:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    with contextlib.suppress(OSError):
        if limit != resource.RLIM_INFINITY:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            return limit - used
    return math.inf


def _size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.1f} MiB"


class Headroom:
    def __init__(self, layout: Layout, rank: int, at_start: Mapping[str, float]) -> None:
        """`at_start` has each host's available memory when the job began."""
        self._at_start = at_start
        self._host = layout.host_of[rank]
        self._mapped_copies = 3 + len(layout.island[rank])
        self._copies = dict.fromkeys(at_start, 0.0)  # of the model, that psvar keeps on each host
        for island in dict.fromkeys(layout.island):
            workers = sum(member in layout.worker_id for member in island)
            shards = len(island) / len(layout.servers)
            self._copies[layout.host_of[island[0]]] += 2 * workers + 1 if workers else shards
        self._tightest = min(at_start, key=lambda host: at_start[host] / self._copies[host])

    def check(self, name: str, nbytes: int, model_bytes: int) -> None:
        """`model_bytes` is the size of the variables declared before."""
        host = self._tightest
        needs = [(host, self._copies[host] * (model_bytes + nbytes), self._at_start[host])]
        if nbytes >= _WORTH_A_LOOK:
            needs.append((self._host, 2 * nbytes, available()))
            needs.append(
                ("this rank (ulimit -v)", self._mapped_copies * nbytes, _address_space_left())
            )
        for place, needed, free in needs:
            if needed > free:
                raise UsageError(
                    f"variable {name!r} of {_size(nbytes)} does not fit in memory: with it psvar "
                    f"needs {_size(needed)} on {place}, where {_size(free)} is available. It keeps "
                    "up to two copies of the model for each worker and one for each host. Run "
                    "fewer workers on a host, use a smaller dtype, or ask for more memory."
                )
