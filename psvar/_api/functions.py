"""The functions of `psvar`: a thin front on the current job."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from numpy.typing import ArrayLike, DTypeLike

from psvar._api.checkpoints.batches import Batches
from psvar._api.collectives import averaging
from psvar._api.collectives.averaging import PendingAverage, Tree
from psvar._api.job import Job
from psvar._api.lifecycle import Lifecycle
from psvar._api.tables.table import Table
from psvar._api.tables.table_arguments import Distribution
from psvar._api.variables.compression import TopK
from psvar._api.variables.syncing import PendingSync, sync_or_replay
from psvar._api.variables.variable import SharedVariable
from psvar._checkpoint.reader import PathLike
from psvar._data.dtypes import Array
from psvar._errors import UsageError
from psvar._runtime.options import UNSET, Unset
from psvar.optim import Optimizer

if TYPE_CHECKING:
    from mpi4py import MPI

Item = TypeVar("Item")
Result = TypeVar("Result")

_current = Lifecycle()


def current_job() -> Job:
    """For the adapters."""
    return _current.job


def live_job() -> Job | None:
    return _current.live_job


def init(
    mode: str | Unset = UNSET,
    *,
    staleness: int | Unset | None = UNSET,
    servers: int | Literal["per-node"] | Unset | None = UNSET,
    observers: int | Unset = UNSET,
    min_workers: int | Unset | None = UNSET,
    warn_after: float | Unset | None = UNSET,
    timeout: float | Unset | None = UNSET,
    host_timeout: float | Unset | None = UNSET,
    check_finite: bool = False,
    comm: "MPI.Intracomm | None" = None,
) -> Job:
    """Joins the job, and returns it as a context manager that shuts down.

    The first eight options can also be set by variables: PSVAR_MODE and so on. An argument wins.

    Args:
        mode: "sync" (BSP, the default), "stale" (SSP) or "async".
        staleness: In mode "stale", how many steps a worker may run ahead of the slowest.
        servers: With None, the default, every rank works and holds shards. With a count or
            "per-node", that many ranks only serve: on them this call serves until the job ends,
            and then exits with status 0.
        observers: How many of the last ranks only read and publish, as evaluators or actors do.
        min_workers: Lets the job go on when workers die, while so many remain. It needs dedicated
            servers, and Open MPI 5.
        warn_after: Seconds until a wait is reported. The default is 30.
        timeout: Seconds without progress until StallError. The default is 1800, and None is never.
        host_timeout: Seconds until a host that is down or cut off ends the job. The default is
            None, or 60 under `psvar run --max-restarts`.
        check_finite: Whether pushing a NaN or an infinity raises UsageError.
        comm: An mpi4py communicator, to limit the job to its ranks.

    >>> with psvar.init("stale", staleness=2):
    ...     psvar.stats()["mode"]
    'stale'
    """
    arguments = {
        "mode": mode,
        "staleness": staleness,
        "servers": servers,
        "observers": observers,
        "min_workers": min_workers,
        "host_timeout": host_timeout,
        "warn_after": warn_after,
        "timeout": timeout,
        "check_finite": check_finite,
    }
    job = _current.join(arguments, comm, servers_exit=True)
    if job is None:
        raise SystemExit(0)
    return job


def run(main: Callable[[], Result], **options: Any) -> Result | None:
    """Calls `init(**options)`, `main()` and `shutdown()`, and returns what `main` does.

    A dedicated server skips `main` and returns None, so it can take part in a further job.

    >>> psvar.run(psvar.num_workers, mode="async")
    1
    """
    defaults = {"mode": UNSET, **(init.__kwdefaults__ or {})}
    if not callable(main):
        raise UsageError(f"main={main!r} cannot be called. Pass the function, not its result.")
    if unknown := options.keys() - defaults.keys():
        raise UsageError(f"{min(unknown)} is not an option. Use one of {', '.join(defaults)}.")
    job = _current.join(defaults | options, options.get("comm"), servers_exit=False)
    if job is None:
        return None
    with job:
        return main()


def shutdown() -> None:
    """Ends a step that holds pushes, and leaves. Serves shards until all workers have left.

    Runs by itself at a normal exit. A second call does nothing.

    >>> psvar.shutdown()
    """
    _current.shutdown()


def shared(
    value: ArrayLike,
    name: str,
    *,
    reduce: str = "sum",
    optimizer: Optimizer | None = None,
    compress: str | TopK | None = None,
    root: int = 0,
) -> SharedVariable:
    """Declares a variable, of which every worker has a copy.

    Args:
        value: The starting value. A writable ndarray is used in place; anything else is copied.
        name: What workers match the variable by.
        reduce: "sum" to add the workers' changes, or "mean" to average them.
        optimizer: One of `psvar.optim`. It runs on the servers, and its gradient is minus the
            combined change.
        compress: "fp16", "bf16", "int8", "sign" or a `TopK`, to shrink what crosses the network.
        root: The worker whose starting value counts. The others wait for its declaration.

    >>> psvar.shared(np.zeros(3), name="W", reduce="mean")
    psvar.shared(array([0., 0., 0.]), name='W')
    """
    return _current.job.shared(
        value, name, reduce=reduce, optimizer=optimizer, compress=compress, root=root
    )


def table(
    name: str,
    shape: tuple[int | None, ...],
    dtype: DTypeLike | None = None,
    *,
    init: ArrayLike | Distribution = 0,
    reduce: str = "sum",
    optimizer: Optimizer | None = None,
    max_rows: int | None = None,
    evict: str = "lru",
    min_count: int = 1,
) -> Table:
    """Declares a table, whose rows live only on the servers. The others wait for worker 0.

    Args:
        name: What workers match the table by.
        shape: (n, d) for the rows 0 to n - 1. With (None, d), rows are any 64-bit keys, and are
            created on first use.
        dtype: The type of the elements. The default is float32.
        init: A number, `psvar.normal(...)` or `psvar.uniform(...)`. A table of n rows also takes
            an array or memmap.
        reduce: "sum" to add the workers' changes, or "mean" to average them.
        optimizer: One of `psvar.optim`, which keeps a state for each row.
        max_rows: The most rows that an open table keeps. With it, pulls make no rows.
        evict: Which go beyond that: those pushed least recently ("lru") or least often ("lfu").
        min_count: A key of an open table gets its row at this push. Earlier ones are dropped.

    >>> E = psvar.table("E", (None, 2), init=1)
    >>> E.pull([2**40])
    array([[1., 1.]], dtype=float32)
    """
    return _current.job.table(
        name, shape, dtype, init=init, reduce=reduce, optimizer=optimizer,
        max_rows=max_rows, evict=evict, min_count=min_count,
    )  # fmt: skip


def pull_many(pairs: Iterable[tuple[Table, ArrayLike]], *, create: bool = True) -> list[Array]:
    """Pulls from several tables, with one request to each server, and returns a list of rows.

    Each of the `pairs` is (table, rows). `create` is as for `Table.pull`.

    >>> users, items = psvar.table("users", (None, 2)), psvar.table("items", (9,), init=1)
    >>> psvar.pull_many([(users, [7]), (items, [0, 1])])
    [array([[0., 0.]], dtype=float32), array([1., 1.], dtype=float32)]
    """
    return _current.job.pull_many(pairs, create=create)


def push_many(triples: Iterable[tuple[Table, ArrayLike, ArrayLike]], *, grad: bool = False) -> None:
    """Pushes to several tables, with one request to each server.

    Each of the `triples` is (table, rows, values). With `grad=True` the values are gradients.
    Those for one table count as one push.

    >>> users, items = psvar.table("users", (None,)), psvar.table("items", (9,))
    >>> psvar.push_many([(users, [7], [1.0]), (items, [0, 0], [1.0, 2.0])])
    >>> items.pull(0)
    array(3., dtype=float32)
    """
    _current.job.push_many(triples, grad=grad)


def set_learning_rate(lr: float, *targets: SharedVariable | Table) -> None:
    """A barrier that sets the learning rate of the servers' optimizers.

    Args:
        lr: The rate from now on. It replaces a schedule.
        targets: The variables and tables to set it for. With none: all that have a rate.

    >>> W = psvar.shared(np.zeros(1), "W", optimizer=psvar.optim.SGD(0.1))
    >>> psvar.set_learning_rate(0.5, W)
    >>> W.push(grad=[1.0])
    >>> W.pull()
    array([-0.5])
    """
    _current.job.set_learning_rate(lr, *targets)


@overload
def sync(
    *variables: SharedVariable, weight: float | None = None, wait: Literal[False]
) -> PendingSync: ...


@overload
def sync(
    *variables: SharedVariable,
    weight: float | None = None,
    barrier: bool = False,
    wait: bool = True,
) -> PendingSync | None: ...


def sync(
    *variables: SharedVariable,
    weight: float | None = None,
    barrier: bool = False,
    wait: bool = True,
) -> PendingSync | None:
    """Pushes each variable's change since its last pull, ends the step, and pulls.

    Args:
        variables: Those to sync. With none: all.
        weight: In sync mode, how much this worker counts in the step's means, such as the size of
            its batch. 0 leaves it out. The default is 1, but a worker that has no change, and
            waits with `barrier=True` while others train on, is left out.
        barrier: Whether to wait for all workers, as in `barrier`, before the pull.
        wait: With False the call returns a `PendingSync`, and the exchange goes on while this
            worker computes.

    >>> W = psvar.shared(np.zeros(2), "W", reduce="mean")
    >>> W += 1
    >>> psvar.sync(weight=32)
    >>> W.value
    array([1., 1.])
    """
    if not variables:  # the commonest call of all, where a microsecond counts
        return sync_or_replay(_current.job, (), weight, barrier, wait)
    return _current.job.sync(*variables, weight=weight, barrier=barrier, wait=wait)


def step() -> None:
    """Ends the step, and waits for other workers as `sync` would. Leaves the local arrays alone.

    >>> psvar.step()
    >>> psvar.stats()["steps"]
    1
    """
    _current.job.step()


@overload
def average(
    tree: Tree,
    *,
    weight: float = 1,
    name: str | None = None,
    inplace: bool = False,
    wait: Literal[False],
) -> PendingAverage[Tree]: ...


@overload
def average(
    tree: Tree,
    *,
    weight: float = 1,
    name: str | None = None,
    inplace: bool = False,
    wait: Literal[True] = True,
) -> Tree: ...


def average(
    tree: Any,
    *,
    weight: float = 1,
    name: str | None = None,
    inplace: bool = False,
    wait: bool = True,
) -> Any:
    """Returns the weighted mean of the workers' trees. It is no barrier, and ends no step.

    Numbers go on without a worker that has left or waits in a barrier. Arrays need all workers.

    Args:
        tree: A number, a numpy, torch or JAX array, or dicts, lists and pytrees of them.
        weight: How much this worker counts. With 0 it only gets the others' mean.
        name: What the workers' calls match by, in their order. The default is the calling file and
            line.
        inplace: Whether to write the mean into the tree's own arrays.
        wait: With False the call returns a `PendingAverage`, whose `wait()` gives the result.

    >>> psvar.average({"loss": 0.25, "hits": np.array([3, 1])}, weight=32)
    {'loss': 0.25, 'hits': array([3., 1.])}
    """
    return averaging.average(_current.job, tree, weight, name, inplace, wait)


def barrier() -> None:
    """Returns when all workers have called it. Later pulls see every push made before it.

    Like every collective call, it ends the step if this worker has pushed in it.

    >>> psvar.barrier()
    """
    _current.job.barrier()


def allreduce(x: Any, op: str = "sum", *, name: str | None = None) -> Any:
    """A barrier that combines a value of each worker, and returns the result to all.

    Args:
        x: A tree as for `average`, with the same shapes and dtypes on every worker. The result has
            its structure and kinds of array. Integers are summed in 64 bits, and never wrap.
        op: "sum", "mean", "min" or "max". Arrays are combined element by element.
        name: What the workers' calls match by. The default is the calling file and line.

    >>> psvar.allreduce(np.array([1, 2]), "mean")
    array([1., 2.])
    """
    return _current.job.allreduce(x, op, name=name)


def broadcast(x: Any, root: int = 0, *, name: str | None = None) -> Any:
    """A barrier that returns a copy of one worker's data to all.

    Args:
        x: Anything that pickles.
        root: The worker whose `x` counts.
        name: What the workers' calls match by. The default is the calling file and line.

    >>> psvar.broadcast({"seed": 7} if psvar.worker_id() == 0 else None)
    {'seed': 7}
    """
    return _current.job.broadcast(x, root, name=name)


def allgather(x: Any, *, name: str | None = None) -> list[Any]:
    """A barrier that returns a copy of every worker's data, in the order of their ids.

    Args:
        x: Anything that pickles. Shapes and types may differ between workers.
        name: What the workers' calls match by. The default is the calling file and line.

    >>> psvar.allgather(np.arange(psvar.worker_id() + 2))
    [array([0, 1])]
    """
    return _current.job.allgather(x, name=name)


def publish(tree: Any, name: str = "params") -> int:
    """Stores an exact copy as the next version of `name`, and returns its number, from 1.

    It waits for no other rank's code. One rank publishes each name.

    Args:
        tree: An array, a number, or dicts, lists and pytrees of them, such as a `state_dict()`. It
            may hold a little text, or other values that pickle.
        name: What `latest` asks for.

    >>> psvar.publish({"w": np.ones(2)})
    1
    """
    return _current.job.publish(tree, name)


def latest(
    name: str = "params", *, after: int = 0, timeout: float | None = None, out: Any = None
) -> tuple[int, Any] | None:
    """Returns the number of the newest version and its tree, or None if none can come.

    Args:
        name: That of `publish`.
        after: It waits for a version above this one.
        timeout: Seconds after which it stops waiting for one, and returns None.
        out: A tree like the published one, to fill. Without it the leaves are new ndarrays.

    >>> _ = psvar.publish({"w": np.ones(2)})
    >>> psvar.latest()
    (1, {'w': array([1., 1.])})
    >>> psvar.latest(after=1) is None
    True
    """
    return _current.job.latest(name, after=after, timeout=timeout, out=out)


@overload
def tasks(items: int, *, name: str | None = None) -> Iterator[int]: ...


@overload
def tasks(items: Sequence[Item] | Array, *, name: str | None = None) -> Iterator[Item]: ...


def tasks(items: Any, *, name: str | None = None) -> Iterator[Any]:
    """Hands each item to exactly one worker: whichever is free. It is no barrier, and ends no step.

    Args:
        items: A sequence that is the same on every worker, or a count for `range(items)`.
        name: If given, all workers must give the same. Calls match in their order.

    >>> [seed for seed in psvar.tasks(3)]
    [0, 1, 2]
    """
    return _current.job.tasks(items, name=name)


def batches(
    size: int, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
) -> Batches:
    """An iterable, with a `len`, of this worker's part of each batch, as int64 indices.

    Batch k has the same samples on any number of workers, and each sample comes once in an epoch.
    `resumable` goes on with it at once, also where it is a DataLoader's `batch_sampler`. All
    workers pass the same arguments. Under `min_workers`, those that live split each batch.

    Args:
        size: The number of samples.
        batch_size: The most samples in a batch, of all workers together. An epoch has
            `ceil(size / batch_size)` batches, whose sizes differ by at most one, as do their
            parts. Each needs a sample for every worker.
        epochs: How often each sample comes.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides those orders.

    >>> [rows.tolist() for rows in psvar.batches(5, 3, shuffle=False)]
    [[0, 1], [2, 3, 4]]
    """
    return _current.job.batches(size, batch_size, epochs=epochs, shuffle=shuffle, seed=seed)


def constant(
    value: ArrayLike | Callable[[], ArrayLike] | None, name: str, *, root: int = 0
) -> Array:
    """Returns a read-only array, of which each host holds one copy.

    Args:
        value: The array, or a function that makes it. Only the root's counts, and is called.
        name: What ranks match the constant by.
        root: The worker that gives the value. The others wait for it.

    >>> psvar.constant(lambda: np.arange(3), "noise")
    array([0, 1, 2])
    """
    return _current.job.constant(value, name, root=root)


def save(
    path: PathLike,
    extra: Any = None,
    *,
    state: Mapping[str, Any] | None = None,
    local: Mapping[str, Any] | None = None,
) -> None:
    """A barrier that writes all variables and tables, and these entries, to a checkpoint.

    It raises if a worker has changes that it has not synced.

    Args:
        path: A folder. A checkpoint that is already there stays until the new one is whole and on
            the disk.
        extra: Anything that an entry may hold, for `load` to return. Worker 0's `path` and `extra`
            count.
        state: By name, the model, its optimizer and the like. An entry is an array, dict or list, a
            random generator, or has `state_dict` and `load_state_dict`.
        local: The same for what is each worker's own, and means nothing on another number of them.

    >>> W = psvar.shared(np.ones(2), "W")
    >>> psvar.save("best", extra={"epoch": 3}, state={"losses": [0.5]})
    """
    _current.job.save(path, extra, state=state, local=local)


def load(
    path: PathLike,
    *,
    state: Mapping[str, Any] | None = None,
    local: Mapping[str, Any] | None = None,
    strict: bool = True,
) -> Any:
    """A barrier that restores the declared variables and tables, and returns the saved `extra`.

    Local changes are discarded, and the global random generators are left alone.

    Args:
        path: A checkpoint, or the folder of a loop for its newest.
        state: Entries as for `save`, which are restored in place.
        local: The same.
        strict: With False, names that only the job or only the checkpoint has are skipped, and a
            fixed table loads into a longer one.

    >>> W = psvar.shared(np.ones(2), "W")
    >>> psvar.save("best", extra={"epoch": 3})
    >>> W += 1
    >>> psvar.load("best"), W.value
    ({'epoch': 3}, array([1., 1.]))
    """
    return _current.job.load(path, state=state, local=local, strict=strict)


def resumable(
    iterable: Iterable[Item],
    path: PathLike,
    *,
    every: int | None = None,
    seconds: float | None = None,
    keep: int = 2,
    state: Mapping[str, Any] | None = None,
    local: Mapping[str, Any] | None = None,
    strict: bool = True,
    background: bool = True,
) -> Iterator[Item]:
    """A barrier that loads the newest checkpoint, and returns the items that are not yet done.

    The loop saves between iterations and at its end. On SIGUSR1 or SIGTERM it saves, and exits
    with status 75.

    Args:
        iterable: Is skipped through, or restored if it has `state_dict` and `load_state_dict`.
        path: The folder for this loop's checkpoints.
        every: Save after each so many iterations.
        seconds: Save when the last save is so old. With no `every` either, it is 600.
        keep: How many checkpoints to keep.
        state: Entries as for `save`, which are restored in place.
        local: The same.
        strict: As for `load`. False also lets a loop go on whose items have changed.
        background: Whether a large save is copied, and written while the training goes on.

    >>> totals = {"sum": 0}
    >>> for number in psvar.resumable(range(5), "run1", every=2, state={"totals": totals}):
    ...     totals["sum"] += number
    >>> psvar.read_checkpoint("run1").state
    {'totals': {'sum': 10}}
    """
    return _current.job.resumable(
        iterable, path, every=every, seconds=seconds, keep=keep, state=state, local=local,
        strict=strict, background=background,
    )  # fmt: skip


def worker_id() -> int:
    """This worker's number, from 0. Observers count on from `num_workers()`.

    >>> psvar.worker_id()
    0
    """
    return _current.job.worker_id()


def num_workers() -> int:
    """How many workers the job began with.

    >>> psvar.num_workers()
    1
    """
    return _current.job.num_workers()


def live_workers() -> list[int]:
    """The ids of the workers that are not lost. Only a job with `min_workers` loses any.

    >>> psvar.live_workers()
    [0]
    """
    return _current.job.live_workers()


def num_servers() -> int:
    """How many ranks hold shards.

    >>> psvar.num_servers()
    1
    """
    return _current.job.num_servers()


def local_id() -> int:
    """This worker's number among the workers of its host, from 0.

    >>> psvar.local_id()
    0
    """
    return _current.job.local_id()


def is_observer() -> bool:
    """Whether this rank is one of those that `init(observers=…)` has set aside.

    >>> psvar.is_observer()
    False
    """
    return _current.job.is_observer()


def workers_left() -> bool:
    """Whether every worker has left the job. It tells an observer when to end its loop.

    >>> psvar.is_observer() and psvar.workers_left()
    False
    """
    return _current.job.workers_left()


def worker_comm(*, observers: bool = False) -> "MPI.Intracomm":
    """An mpi4py communicator of the workers, ranked by `worker_id`, for your own messages.

    With `observers` it has those too.

    >>> psvar.worker_comm().gather("hello")
    ['hello']
    """
    return _current.job.worker_comm(observers=observers)


def stats() -> dict[str, Any]:
    """This worker's counters: `steps`, `bytes_sent`, `bytes_received`, `wait_seconds` and more.

    Under "tables" it has each table's rows and bytes, and how many keys were admitted, dropped
    and evicted. It asks the servers of other hosts about open tables, and ends no step.

    >>> psvar.stats()["steps"]
    0
    """
    return _current.job.stats()
