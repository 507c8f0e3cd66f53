"""Tells a host that is cut off from one whose ranks are only busy: its kernel still answers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from psvar._transport import linux

_LEAST_RETRIES = 3
# Columns of the kernel's table. It probes where the other side has no room, as after a long call.
_LOCAL, _REMOTE, _RETRIES, _UNANSWERED_PROBES, _INODE = 1, 2, 6, 8, 9
_IPV4_IN_IPV6 = "0000000000000000FFFF0000"


class DeadLinks:
    def __init__(self, host_of: Sequence[str], addresses: Sequence[list[str]]) -> None:
        """Each rank's host, and its `own_addresses` if the hosts are watched."""
        hosts = defaultdict(set)
        for host, its_addresses in zip(host_of, addresses, strict=False):
            for address in its_addresses:
                hosts[address].add(host)
        # Loopback and Docker's bridge have the same address everywhere.
        self._host_at = {address: min(each) for address, each in hosts.items() if len(each) == 1}

    def hosts(self) -> frozenset[str]:
        """Those to which this process has sent the same data over TCP again and again."""
        own = linux.open_files()
        unanswered = {
            _address(row[_REMOTE])
            for row in _connections()
            if max(int(row[_RETRIES], 16), int(row[_UNANSWERED_PROBES])) >= _LEAST_RETRIES
            and f"socket:[{row[_INODE]}]" in own
        }
        return frozenset(self._host_at[each] for each in unanswered & self._host_at.keys())


def own_addresses() -> list[str]:
    """Those that this host's connections use, as the kernel writes them."""
    return list({_address(row[_LOCAL]) for row in _connections()})


def _connections() -> Iterator[list[str]]:
    tables = Path("/proc/self/net").glob("tcp*")
    return (line.split() for table in tables for line in table.read_text().splitlines()[1:])


def _address(endpoint: str) -> str:
    return endpoint.partition(":")[0].removeprefix(_IPV4_IN_IPV6)
