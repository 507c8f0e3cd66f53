"""The options of a job. Every rank has the same."""

import math
from typing import NamedTuple

from psvar._protocol.membership import Servers

MODES = ("sync", "stale", "async")


class Sizes(NamedTuple):
    """Thresholds in bytes. They shape the traffic, and change no uncompressed result."""

    chunk: int = 256 << 10  # the most that one message carries
    small: int = 64 << 10  # a variable up to this size stays whole; in one group, a quarter of it
    tree: int = 64 << 10  # up to this total, small arrays are summed along the tree
    device: int = 32 << 20  # a slot of a ring on a device


class Options(NamedTuple):
    mode: str = "sync"
    staleness: int | None = None
    servers: Servers = None
    warn_after: float = 30.0
    timeout: float = 1800.0
    check_finite: bool = False
    pretend_hosts: tuple[int, ...] = ()
    sizes: Sizes = Sizes()
    fast: bool = True
    on_device: bool = True
    trace: str = ""  # a file's path
    summary: bool = False
    observers: int = 0
    min_workers: int = 0  # with 0, none may be lost
    host_timeout: float = math.inf
    progress: float | None = None  # seconds between two lines
    elastic: bool = False
