"""The job's functions."""

import contextlib

import numpy as np

import psvar
from psvar.multiverso import _job


def init(sync: bool = False) -> None:
    """Joins the job, in psvar's mode "async", or "sync" if asked. Every rank works and serves."""
    if not isinstance(sync, int | np.bool_):
        raise psvar.UsageError(f"sync={sync!r} must be True or False.")
    psvar.init("sync" if sync else "async", servers=None)
    _job.current = _job.Session(bool(sync), psvar.worker_id(), psvar.num_workers())
    _job.shared_vars.clear()


def shutdown() -> None:
    """Leaves the job, and serves until all workers have left."""
    with _job.current.own_call() if _job.current else contextlib.nullcontext():
        psvar.shutdown()


def barrier() -> None:
    """Returns when all workers have called it. A later `get` sees every `add` made before it."""
    _job.session()
    psvar.barrier()


def workers_num() -> int:
    """How many ranks the job has."""
    return _job.session().workers


def worker_id() -> int:
    """This worker's number, from 0."""
    return _job.session().worker_id


def server_id() -> int:
    """The same as `worker_id`, as every rank is both."""
    return worker_id()


def is_master_worker() -> bool:
    """Whether this is worker 0, whose starting values count."""
    return worker_id() == 0
