"""Finds the other ranks, checks that all mean the same job, and sets up the data paths."""

import contextlib
import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from psvar._data.memory import Memory
from psvar._data.network import Transport
from psvar._errors import MismatchError, UsageError
from psvar._protocol.membership import Membership
from psvar._protocol.options import Options
from psvar._runtime import exits
from psvar._runtime.interfaces import Monitor, MonitorFactory
from psvar._runtime.options import switch
from psvar._runtime.process import pause, warn
from psvar._runtime.start_watchdog import StartWatchdog
from psvar._transport import dead_links, free_memory, launcher, library
from psvar._transport.dead_links import DeadLinks
from psvar._transport.memory import PrivateMemory, SharedMemory
from psvar._version import __version__

if TYPE_CHECKING:
    from psvar._transport.handshake import Handshake

# A rank's children inherit the launcher's variables. This one tells them that they are no rank.
_RANK_PID = "_PSVAR_RANK_PID"


@dataclass
class Connection:
    rank: int
    membership: Membership
    transport: Transport
    memory: Memory  # the group's
    host_memory: Memory  # which observers share too
    free_memory: dict[str, float]  # by host
    worker_comm: Any = None
    script_comm: Any = None  # with the observers, if there are any
    servers_exit: bool = False  # whether a dedicated server's process ends with the job
    monitor: Monitor | None = None
    dead_links: DeadLinks = field(default_factory=lambda: DeadLinks((), ()))


def _is_child() -> bool:
    return os.environ.get(_RANK_PID, str(os.getpid())) != str(os.getpid())


def guard_early() -> None:
    """At import: a rank may fail before `init`, and `sys.exit(main())` looks `exit` up early."""
    launch = launcher.detect(os.environ)
    if launch and launch.size != 1 and not _is_child():
        is_rank = False
        with contextlib.suppress(OSError, UsageError):
            is_on = switch(os.environ, "PSVAR_MPI") is not False
            is_rank = is_on and launcher.detect_in(os.getppid()) is None
        exits.guard(launch.rank, is_rank=is_rank)
        if is_rank:  # in case the script imports mpi4py next, which starts MPI
            os.environ.update(launcher.settings_for_one_host(os.environ))


def wants_mpi(comm: object) -> bool:
    """Also arms the hooks that end the job on a failure, which may be that of `init` itself."""
    forced = switch(os.environ, "PSVAR_MPI")
    launch = launcher.detect(os.environ)
    if comm is None and (forced is False or _is_child()):
        return False
    if comm is None:
        library.refuse_launch_without_mpi()
    if launch and launch.size != 1:
        os.environ[_RANK_PID] = str(os.getpid())
        exits.guard(launch.rank)
        return True
    return comm is not None or library.running() is not None or bool(forced)


def alone(options: Options, make_monitor: MonitorFactory) -> Connection:
    host = socket.gethostname()
    # A spawned child runs its parent's script, with options that were meant for the parent's job.
    roles = (
        (None, 0, 0) if _is_child() else (options.servers, options.observers, options.min_workers)
    )
    membership = Membership([host], [False], *roles)
    is_traced = (options.trace or options.summary) and not _is_child()
    monitor = make_monitor(0, membership, options, None) if is_traced else None
    free = {host: free_memory.available()}
    return Connection(
        0, membership, Transport(), PrivateMemory(), PrivateMemory(), free, monitor=monitor
    )


def over_mpi(
    options: Options, comm: Any, servers_exit: bool, make_monitor: MonitorFactory
) -> Connection:
    share = switch(os.environ, "PSVAR_SHARED_MEMORY") is not False
    launch = launcher.detect(os.environ)
    mpi = library.load()
    from psvar._transport import handshake

    if comm is not None:
        handshake.check_communicator(comm)
    if launch and not library.running() and not switch(os.environ, "PSVAR_MPI"):
        library.check_launcher(launch)
    if options.min_workers:
        library.prepare_fault_tolerance()
    expected = None if comm is None else handshake.world_ranks(comm)
    with StartWatchdog(options, launch.rank if launch else 0, expected) as watchdog:
        with watchdog.watching():
            library.start()
        library.check_running(launch)

        def while_waiting(seconds: float) -> None:
            watchdog.check()
            pause(seconds)

        comm = mpi.COMM_WORLD if comm is None else comm
        library.refuse_dead_ranks(comm)
        greeting = handshake.Handshake(comm, while_waiting)
        try:
            return _connect(greeting, options, share, servers_exit, make_monitor)
        except (MismatchError, UsageError) as error:  # every rank has come to the same verdict
            error._echo = greeting.comm.rank != 0
            greeting.comm.Free()
            raise


def _connect(
    greeting: "Handshake",
    options: Options,
    share: bool,
    exits_after: bool,
    make_monitor: MonitorFactory,
) -> Connection:
    from psvar._transport.mpi import MpiTransport
    from psvar._transport.surviving import SurvivingTransport

    rank = greeting.comm.rank
    settings = {"psvar version": __version__, **options._asdict()}
    del settings["fast"], settings["on_device"]  # they change no result
    facts = greeting.exchange(
        {
            "host": socket.gethostname(),
            "settings": settings,
            "free": free_memory.available(),
            "exits": exits_after,
            "pid": os.getpid(),
        }
    )
    _check_agreement(facts)
    greeting.prepare_original()
    host_of = _hosts([each["host"] for each in facts], options.pretend_hosts)
    memory, shares = _share_memory(greeting, host_of, share)
    membership = Membership(
        host_of, shares, options.servers, options.observers, options.min_workers
    )
    if options.min_workers:
        library.check_fault_tolerance()
    if membership.size > 1:
        exits.guard(rank, membership.describe(rank))
    is_traced = options.trace or options.summary
    monitor = make_monitor(rank, membership, options, greeting) if is_traced else None
    link = greeting.comm, [host != host_of[rank] for host in host_of]
    # Only now has MPI made its connections.
    watches_hosts = options.host_timeout < math.inf and len(membership.hosts) > 1
    addresses = greeting.exchange(dead_links.own_addresses()) if watches_hosts else []
    transport = (
        SurvivingTransport(*link, membership, [each["pid"] for each in facts])
        if options.min_workers
        else MpiTransport(*link)
    )
    return Connection(
        rank,
        membership,
        transport,
        memory if memory and len(membership.group_of[rank]) > 1 else PrivateMemory(),
        memory if memory and len(membership.neighbours_of[rank]) > 1 else PrivateMemory(),
        {host: each["free"] for host, each in zip(host_of, facts, strict=True)},
        greeting.communicator_of(membership.workers),
        greeting.communicator_of(membership.script_ranks) if membership.observers else None,
        any(facts[server]["exits"] for server in membership.dedicated),
        monitor,
        DeadLinks(host_of, addresses),
    )


def _check_agreement(facts: Sequence[dict[str, Any]]) -> None:
    first = facts[0]
    for rank, other in enumerate(facts):
        for name, value in first["settings"].items():
            if (theirs := other["settings"].get(name)) != value:
                fix = "Give psvar.init the same options and PSVAR_* variables on every rank."
                if name == "psvar version":
                    fix = "Install the same psvar on every host."
                raise MismatchError(
                    f"rank 0 on {first['host']} has {name}={_shown(value)}, but rank {rank} on "
                    f"{other['host']} has {name}={_shown(theirs)}. {fix}"
                )


def _shown(value: Any) -> str:
    return "None" if value == math.inf else repr(value)


def _hosts(real: Sequence[str], counts: Sequence[int]) -> list[str]:
    """Deals the ranks out to pretend hosts of these sizes. The last size repeats."""
    if not counts:
        return list(real)
    numbers: list[int] = []
    for number in range(len(real)):
        numbers += [number] * min(counts[min(number, len(counts) - 1)], len(real) - len(numbers))
    return [f"{host}/{number}" for host, number in zip(real, numbers, strict=True)]


def _share_memory(
    greeting: "Handshake", host_of: Sequence[str], wanted: bool
) -> tuple[SharedMemory | None, list[bool]]:
    """A host's first rank makes the memory. Returns it, and which ranks could reach theirs."""
    rank, memory, problem = greeting.comm.rank, None, ""
    maker, host = host_of.index(host_of[rank]), host_of[rank]
    try:
        memory = SharedMemory.create() if wanted and rank == maker else None
    except OSError as error:
        problem = f"rank {rank} on {host} cannot make a memfd ({error})"
    address = greeting.exchange(memory and memory.address)[maker]
    try:
        memory = SharedMemory.open(address) if wanted and address and rank != maker else memory
    except OSError as error:
        problem = f"rank {rank} on {host} cannot open the memory of rank {maker} ({error})"
    outcomes = greeting.exchange((memory is not None, problem if host_of.count(host) > 1 else ""))
    if rank == 0 and (first := next((text for _, text in outcomes if text), None)):
        warn(
            f"{first}, so that host's ranks send each other messages, which is slower. "
            "PSVAR_SHARED_MEMORY=0 does so without this line."
        )
    return memory, [shares for shares, _ in outcomes]
