"""Hosts, and how many ranks go on each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from psvar._cli.errors import CommandError

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int = 1
    max_slots: int | None = None
    user: str | None = None
    cores: int | None = None  # known only where a scheduler says so


Layout = dict[Host, int]  # the number of ranks on each host, in rank order


def local_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def this_machine() -> Host:
    return Host("localhost", slots=local_cores())


def place(hosts: Sequence[Host], ranks: int | None = None, npernode: int | None = None) -> Layout:
    """Fills the hosts in order. With no `ranks`, there is one rank for each slot."""
    room = {host: npernode or host.slots for host in hosts}
    left = sum(room.values()) if ranks is None else ranks
    layout = {}
    for host in hosts:
        layout[host] = min(left, room[host])
        left -= layout[host]
    if left and npernode:
        raise CommandError(
            f"-n {ranks} is more than the {sum(room.values())} ranks that --npernode {npernode} "
            "gives on these hosts. Leave out one of the two."
        )
    _deal_out(left, layout)
    for host, count in layout.items():
        if host.max_slots is not None and count > host.max_slots:
            raise CommandError(
                f"{host.name} would get {count} ranks, but the hostfile gives it "
                f"max_slots={host.max_slots}. Ask for fewer ranks, or raise max_slots."
            )
    return {host: count for host, count in layout.items() if count}


def place_on_fewer(hosts: Sequence[Host], ranks: int | None, npernode: int | None) -> Layout:
    """Like `place`, but gives up the ranks for which `npernode` or max_slots leave no room."""
    if ranks is not None:
        ranks = min(ranks, sum(npernode or host.max_slots or ranks for host in hosts))
    return place(hosts, ranks, npernode)


def limited(layout: Layout, most: int, servers_each: int) -> Layout:
    """Its first ranks: at most so many, beside `servers_each` on each host."""
    kept = {}
    for host, count in layout.items():
        if most > 0:
            kept[host] = min(count, most + servers_each)
            most -= kept[host] - servers_each
    return kept


def host_of_rank(layout: Layout, rank: int) -> Host:
    return [host for host, count in layout.items() for _ in range(count)][rank]


def _deal_out(ranks: int, layout: Layout) -> None:
    """Adds ranks beyond the slots, each to the host that is least crowded."""
    for _ in range(ranks):
        with_room = [host for host in layout if layout[host] != host.max_slots] or list(layout)
        layout[min(with_room, key=lambda host: layout[host] / host.slots)] += 1
