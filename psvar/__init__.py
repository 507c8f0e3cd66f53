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
from psvar._api.functions import current as _current
from psvar._api.functions import init, run, shutdown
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

# Each call is defined once, as a method of `Job`.
allgather = _current.allgather
allreduce = _current.allreduce
average = _current.average
barrier = _current.barrier
batches = _current.batches
broadcast = _current.broadcast
constant = _current.constant
is_observer = _current.is_observer
latest = _current.latest
live_workers = _current.live_workers
load = _current.load
local_id = _current.local_id
num_servers = _current.num_servers
num_workers = _current.num_workers
publish = _current.publish
pull_many = _current.pull_many
push_many = _current.push_many
resumable = _current.resumable
save = _current.save
set_learning_rate = _current.set_learning_rate
shared = _current.shared
stats = _current.stats
step = _current.step
sync = _current.sync
table = _current.table
tasks = _current.tasks
worker_comm = _current.worker_comm
worker_id = _current.worker_id
workers_left = _current.workers_left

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
    hint = ". Write `for step in psvar.resumable(range(total), path)`, which opens its checkpoints"
    raise AttributeError(f"module 'psvar' has no attribute {name!r}{hint * (name == 'resume')}")
