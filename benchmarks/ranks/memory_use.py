"""How much memory the ranks and their hosts use."""

import socket
from pathlib import Path

from cases import KiB

from ranks.timing import WORLD, wait_yielding


def proc_bytes(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) * KiB for line in lines if line.startswith(f"{field}:"))


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    """This rank's share of its host's memory (PSS), plus all it has freed since its peak."""
    wait_yielding(WORLD.Ibarrier())  # A page's share depends on how many ranks have it mapped.
    freed = proc_bytes("status", "VmHWM") - proc_bytes("status", "VmRSS")
    share = proc_bytes("smaps_rollup", "Pss")
    wait_yielding(WORLD.Ibarrier())
    return share + freed


def sum_by_host(size: int) -> dict[str, int]:
    by_host: dict[str, int] = {}
    for host, each in WORLD.allgather((socket.gethostname(), size)):
        by_host[host] = by_host.get(host, 0) + each
    return by_host
