"""The hosts that a scheduler has given to the job that the command runs in."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from psvar._cli.errors import CommandError
from psvar._cli.hosts import slurm
from psvar._cli.hosts.hostfile import check_host_name
from psvar._cli.hosts.placement import Host

_Slots = Iterable[tuple[str, str]]  # a host may come several times


def _line_for_each_slot(path: str) -> _Slots:
    return [(name, "1") for name in Path(path).read_text().split()]


def _names_and_counts(text: str) -> _Slots:
    words = text.split()
    return list(zip(words[::2], words[1::2], strict=True))


def _line_for_each_queue(path: str) -> _Slots:
    """A host, its slots, and then the queue and the cores to bind to."""
    lines = filter(None, map(str.split, Path(path).read_text().splitlines()))
    return [(name, count) for name, count, *_ in lines]


# By variable: how to read it, and whether a slot is a core. One of PBS may have several.
_FORMATS: dict[str, tuple[Callable[[str], _Slots], bool]] = {
    "PBS_NODEFILE": (_line_for_each_slot, False),
    "LSB_MCPU_HOSTS": (_names_and_counts, True),
    "LSB_DJOB_HOSTFILE": (_line_for_each_slot, True),
    "PE_HOSTFILE": (_line_for_each_queue, True),  # Grid Engine
}


def in_allocation() -> bool:
    return slurm.in_allocation() or any(map(os.environ.get, _FORMATS))


def allocated_hosts() -> list[Host]:
    """Under the names that the scheduler uses, which a launcher may compare with its own list."""
    if slurm.in_allocation():
        return slurm.allocated_hosts()
    variable = next(filter(os.environ.get, _FORMATS))
    read, slot_is_core = _FORMATS[variable]
    slots: Counter[str] = Counter()
    try:
        for name, count in read(os.environ[variable]):
            check_host_name(name)
            slots[name] += int(count)
        if not +slots:
            raise ValueError("it names no host")
    except (OSError, ValueError) as error:
        raise CommandError(
            f"cannot read the allocation from {variable}={os.environ[variable][:200]!r}: "
            f"{getattr(error, 'strerror', error)}. Pass --hostfile instead."
        ) from None
    return [Host(name, n, cores=n if slot_is_core else None) for name, n in (+slots).items()]
