"""Starts `torch.distributed` over the workers: by a call, or in torchrun's place."""

import datetime
import functools
import inspect
import itertools
import os
import socket
import sys
import uuid
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist

import psvar
from psvar._adapting import live_job
from psvar._adapting.peers import OWN_RUN_ID, Membership, Peers
from psvar.torch import _trainers

_BACKEND = "psvar"


class _Link:
    """What the process groups of a job share. To make it waits for all workers."""

    current: "_Link | None" = None

    def __init__(self, job: psvar.Job) -> None:
        # Some builds of torch lack the classes that these modules extend.
        from psvar.torch._c10d import progress, store, watcher

        self.job, self.progress, comm = job, progress.Progress(job), None
        self.member = member = self.progress.member
        self.membership, self.rank = member.membership, member.rank
        if job.num_workers() > 1:
            peers = Peers("init_process_group()", tuple(self.membership.workers), "start")
            goal = self.progress.count(peers.channel), peers
            task = progress.Task(member.copy_communicator(), lambda: goal)
            comm = self.progress.start(task, waits=True).value
            self.progress.spawn(functools.partial(watcher.watch, self.progress))
        self.store = store.Store(self.progress, comm)  # torch keeps only its C++ half alive
        self.starts = itertools.count()
        self._comm, self._timeout = comm, member.timeout

    @classmethod
    def make_group(cls, options: Any, _backend_options: Any) -> Any:
        from psvar.torch._c10d.group import Group

        link = cls.current
        assert link is not None
        seconds = options.timeout.total_seconds()
        if options.timeout > dist.default_pg_timeout and seconds > link._timeout:
            link.set_timeout(options.timeout)
        return Group(link.progress, link._comm, _BACKEND, options)

    @functools.cached_property
    def tcp_store(self) -> Any:
        """For torch's own backends. NCCL's threads use it even as Python exits."""
        return next(dist.rendezvous("env://"))[0]

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        if "PSVAR_TIMEOUT" not in os.environ:
            self._timeout = timeout.total_seconds()
            self.member.set_timeout(self._timeout)

    def has_a_card_for_each(self, may_start_cuda: bool) -> bool:
        """Where Slurm gives each worker its own, all call it 0, and only its UUID tells."""
        if not dist.is_nccl_available():
            return False
        own: list[Any] = list(range(torch.cuda.device_count()))
        if may_start_cuda:
            own = [str(torch.cuda.get_device_properties(number).uuid) for number in own]
        membership, cards = self.membership, defaultdict(set)
        seen = dict(zip(membership.workers, self.job.allgather(own, name="cards"), strict=True))
        for rank, names in seen.items():
            cards[membership.host_of[rank]].update(names)
        return all(
            seen[rank]
            and len(cards[membership.host_of[rank]]) >= len(membership.local_workers(rank))
            for rank in seen
        )


def init_process_group(backend: str | None = None, **torch_options: Any) -> None:
    """Joins the job if needed, and starts `torch.distributed` over its workers.

    Call it in place of torch's own, and before a framework's trainer is made. A worker's rank is
    its id.

    Args:
        backend: None for psvar's. With "nccl" or "gloo" it is torch's own, and psvar's tables and
            calls work beside it.
        torch_options: Those of `torch.distributed.init_process_group`.

    >>> psvar.torch.init_process_group()  # doctest: +SKIP
    >>> model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))  # doctest: +SKIP
    """
    if dist.is_initialized():
        raise psvar.UsageError(
            "torch.distributed is already initialized. Call psvar.torch.init_process_group() once, "
            "in place of torch's own, and before anything that calls that."
        )
    link = _join()
    if not _is_for_the_workers(link.job, torch_options):
        raise psvar.UsageError(
            f"this worker has rank={link.job.worker_id()} and world_size={link.job.num_workers()}. "
            "Leave both options out."
        )
    if "nccl" in str(backend).lower() and not link.has_a_card_for_each(may_start_cuda=True):
        # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{link.rank}")
    backend, start = backend or _BACKEND, dist.init_process_group
    _start(link, start, backend, torch_options, backend == _BACKEND)


def stand_in_for_torchrun() -> None:
    """For `psvar run --torch`, before the script: torch's own calls then choose the backend."""
    link, c10d = _join(), dist.distributed_c10d
    start, make_group = c10d.init_process_group, c10d._new_process_group_helper
    is_ours = has_cards = False

    def is_replaced(backend: object) -> bool:
        names = {pair.rpartition(":")[2] for pair in str(backend).lower().split(",")}
        is_known = names <= {"none", "undefined", "gloo", "nccl", "mpi"}
        return is_ours and is_known and not ("nccl" in names and has_cards)

    @functools.wraps(start)
    def start_default_group(*arguments: Any, **named: Any) -> None:
        nonlocal is_ours, has_cards
        options = inspect.signature(start).bind(*arguments, **named).arguments
        if not dist.is_initialized():
            is_ours = link.member.is_live() and _is_for_the_workers(link.job, options)
        if dist.is_initialized() or not is_ours:
            start(**options)
            return
        backend = options.pop("backend", None)
        has_cards = link.has_a_card_for_each(may_start_cuda="nccl" in str(backend).lower())
        if is_replaced(backend):
            options.pop("device_id", None)  # from which torch would choose a backend
        _start(link, start, backend, options, is_replaced(backend))

    def make_any_group(
        size: Any, rank: Any, ranks: Any, backend: Any, *more: Any, **named: Any
    ) -> Any:
        if not is_replaced(backend):
            return make_group(size, rank, ranks, backend, *more, **named)
        group, store = make_group(size, rank, ranks, _BACKEND, *more, **named | {"device_id": None})
        if store is not None and backend != dist.Backend.UNDEFINED:
            c10d._world.pg_map[group] = backend, store  # scripts and torch branch on this name
        return group, store

    for name, module in list(sys.modules.items()):  # as `device_mesh`, which has imported it
        if name.startswith("torch.distributed") and vars(module).get("init_process_group") is start:
            vars(module)["init_process_group"] = start_default_group
    c10d._new_process_group_helper = make_any_group


def _is_for_the_workers(job: psvar.Job, options: dict[str, Any]) -> bool:
    ours = {"rank": job.worker_id(), "world_size": job.num_workers()}
    return all(options.get(name, -1) in (-1, None, value) for name, value in ours.items())


def _start(link: _Link, start: Any, backend: Any, options: dict[str, Any], is_own: bool) -> None:
    options = options | {"rank": link.job.worker_id(), "world_size": link.job.num_workers()}
    if options.get("timeout"):
        link.set_timeout(options["timeout"])
    if is_own or options.get("init_method") == "env://":
        options["init_method"] = None
    if options.get("store") is None and options.get("init_method") is None:
        # A prefix, or a later group would find the addresses of an earlier one. torch's store
        # even outlives the job, if one of its groups does.
        prefix = f"{link.store.get('token').decode()} {next(link.starts)}"
        options["store"] = dist.PrefixStore(prefix, link.store if is_own else link.tcp_store)
    start(backend, **options)
    _trainers.note_group()


def _join() -> _Link:
    job = live_job() or psvar.init()
    link = _Link.current
    if _BACKEND not in dist.Backend.backend_list:
        dist.Backend.register_backend(_BACKEND, _Link.make_group, True, ["cpu", "cuda"])
        from psvar.torch._c10d import gaps

        gaps.fill()
    if link is None or link.job is not job:
        link = _Link.current = _Link(job)
        if job.worker_id() == 0:
            link.store.set("token", uuid.uuid4().hex)
            with socket.socket() as probe:
                probe.bind(("", 0))
                link.store.set("port", str(probe.getsockname()[1]))
    hosts = list(dict.fromkeys(link.membership.host_of[rank] for rank in link.membership.workers))
    real_hosts = list(dict.fromkeys(host.partition("/")[0] for host in hosts))
    os.environ.update(_as_under_torchrun(link.membership, link.rank, hosts))
    os.environ.setdefault("MASTER_ADDR", real_hosts[0] if real_hosts[1:] else "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", link.store.get("port").decode())
    _trainers.adapt(link.membership, job.worker_id())
    return link


def _as_under_torchrun(membership: Membership, rank: int, hosts: list[str]) -> dict[str, str]:
    neighbours = membership.local_workers(rank)
    values = {
        "RANK": membership.worker_id[rank],
        "WORLD_SIZE": len(membership.workers),
        "LOCAL_RANK": neighbours.index(rank),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": hosts.index(membership.host_of[rank]),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": membership.worker_id[rank],
        "ROLE_WORLD_SIZE": len(membership.workers),
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # It tells Lightning that the processes exist, and that it need not start them.
        "TORCHELASTIC_RUN_ID": OWN_RUN_ID,
    }
    return {name: str(value) for name, value in values.items()}
