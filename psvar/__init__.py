"""A parameter server for Python on MPI.

>>> import numpy as np, psvar
>>> with psvar.init():
...     W = psvar.shared(np.zeros(3), name="W")
...     W += 1
...     psvar.sync()

The other docstrings' examples assume these imports and a call of `psvar.init()`. They show what a
job of one worker prints.
"""

from importlib import import_module as _import_module

from psvar import optim
from psvar._api.checkpoints.read_checkpoint import Checkpoint, read_checkpoint
from psvar._api.collectives.averaging import PendingAverage
from psvar._api.functions import (
    allgather,
    allreduce,
    average,
    barrier,
    batches,
    broadcast,
    constant,
    init,
    is_observer,
    latest,
    live_workers,
    load,
    local_id,
    num_servers,
    num_workers,
    publish,
    pull_many,
    push_many,
    resumable,
    run,
    save,
    set_learning_rate,
    shared,
    shutdown,
    stats,
    step,
    sync,
    table,
    tasks,
    worker_comm,
    worker_id,
    workers_left,
)
from psvar._api.job import Job
from psvar._api.tables.hashing import hash_keys
from psvar._api.tables.table import Prefetch, Table
from psvar._api.tables.table_arguments import normal, uniform
from psvar._api.variables.compression import TopK
from psvar._api.variables.syncing import PendingSync
from psvar._api.variables.variable import SharedVariable
from psvar._errors import (
    CheckpointError,
    DeadlockError,
    Error,
    LaunchError,
    MismatchError,
    StallError,
    UsageError,
)
from psvar._trees.shared import SharedTree, share
from psvar._version import __version__

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "DeadlockError",
    "Error",
    "Job",
    "LaunchError",
    "MismatchError",
    "PendingAverage",
    "PendingSync",
    "Prefetch",
    "SharedTree",
    "SharedVariable",
    "StallError",
    "Table",
    "TopK",
    "UsageError",
    "__version__",
    "allgather",
    "allreduce",
    "average",
    "barrier",
    "batches",
    "broadcast",
    "constant",
    "hash_keys",
    "init",
    "is_observer",
    "latest",
    "live_workers",
    "load",
    "local_id",
    "normal",
    "num_servers",
    "num_workers",
    "optim",
    "publish",
    "pull_many",
    "push_many",
    "read_checkpoint",
    "resumable",
    "run",
    "save",
    "set_learning_rate",
    "share",
    "shared",
    "shutdown",
    "stats",
    "step",
    "sync",
    "table",
    "tasks",
    "uniform",
    "worker_comm",
    "worker_id",
    "workers_left",
]


def __getattr__(name: str) -> object:
    """The adapters are imported on first use."""
    if name in ("torch", "multiverso"):
        return _import_module(f"psvar.{name}")
    hint = ". Write `for step in psvar.resumable(range(total), path)`, which opens its checkpoints."
    raise AttributeError(f"module 'psvar' has no attribute {name!r}{hint * (name == 'resume')}")
