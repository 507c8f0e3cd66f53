"""What no exchange can beat: a copy in memory on one host, and the links between several."""

import math

import numpy as np
from cases import Case

from ranks.timing import WORLD, barrier_asleep, mean_seconds, slowest, wait_yielding

BITS_A_SECOND = {"1gbit": 1e9}


def limit_name(case: Case) -> str:
    return "copy" if case.layout.hosts == 1 else "link"


def link_bytes(case: Case) -> int:
    """The least that a host must send: all but its own share, once as changes and once as sums."""
    hosts = case.layout.hosts
    return 2 * case.variables * case.variable_bytes * (hosts - 1) // hosts


def nominal_link_seconds(case: Case) -> float:
    assert case.layout.link
    return 8 * link_bytes(case) / BITS_A_SECOND[case.layout.link]


def time_limit(case: Case) -> float:
    """Every rank copies the model; or one rank of each host sends `link_bytes` round a ring."""
    is_copy, per_host = limit_name(case) == "copy", case.layout.per_host
    nbytes = case.variables * case.variable_bytes if is_copy else link_bytes(case)
    source = np.zeros(math.ceil(nbytes / 4), np.float32)
    arrived = np.zeros_like(source)

    def change() -> None:
        np.add(source, 1, out=source)

    def copy() -> None:
        arrived[...] = source

    def pass_on() -> None:
        receive = WORLD.Irecv(arrived, (WORLD.rank - per_host) % WORLD.size)
        wait_yielding(WORLD.Isend(source, (WORLD.rank + per_host) % WORLD.size))
        wait_yielding(receive)

    seconds = 0.0
    wait_yielding(WORLD.Ibarrier())
    if is_copy or WORLD.rank % per_host == 0:
        seconds = mean_seconds(case.rounds, change, copy if is_copy else pass_on)
        if not np.array_equal(arrived, source):
            raise AssertionError(f"{limit_name(case)}: wrong values on rank {WORLD.rank}")
    barrier_asleep()
    return slowest(seconds)
