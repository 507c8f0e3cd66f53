"""The job, as users call it: checks each call, and hands it to the worker."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar._api import arguments, publishing
from psvar._api.checkpoints import checkpoint_calls
from psvar._api.checkpoints.batches import Batches
from psvar._api.checkpoints.entries import Entries
from psvar._api.checkpoints.resumable import Loop
from psvar._api.collectives import averaging, broadcasting, reducing
from psvar._api.collectives.averaging import PendingAverage, Tree
from psvar._api.context import Context, beside_overlap, exclusive
from psvar._api.refusals import refusing_on_all
from psvar._api.tables import many_tables, table_arguments
from psvar._api.tables.table import Table
from psvar._api.tables.table_arguments import Distribution
from psvar._api.tasks import TaskLoop
from psvar._api.values import labels
from psvar._api.variables import checks, syncing
from psvar._api.variables.compression import TopK, with_compression
from psvar._api.variables.syncing import PendingSync
from psvar._api.variables.variable import SharedVariable
from psvar._checkpoint.reader import PathLike
from psvar._data.dtypes import Array
from psvar._errors import Preempted, UsageError
from psvar._protocol import wording
from psvar._protocol.calls import Call
from psvar._protocol.specs import Spec
from psvar._runtime import exits
from psvar.optim import Optimizer

if TYPE_CHECKING:
    from mpi4py import MPI

Item = TypeVar("Item")


class Job:
    """This worker's place in a job. Made by `psvar.init`.

    The functions of `psvar` are these methods, of the current job.

    >>> with psvar.init() as job:
    ...     job.allreduce(2)
    2
    """

    __module__ = "psvar"

    def __init__(self, context: Context) -> None:
        self._context = context

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or isinstance(error, Preempted) or not exits.is_failing(error):
            self.shutdown()
            return
        if self._context.is_live:
            self._context.end().abandon(error, is_in_call=self._context.lock.locked())
        if isinstance(error, SystemExit) and (watched := exits.watched(error)) is not error:
            raise watched from None

    def shutdown(self) -> None:
        """As `psvar.shutdown`, but of this job."""
        context = self._context
        if not context.is_live:
            return
        # In a `finally`, waiting for the others would hide the exception until they finish.
        error = sys.exc_info()[1]
        in_haste, session = exits.is_failing(error), context.session
        if in_haste or not session.is_healthy:
            context.overlap = None
        try:
            with contextlib.suppress(Preempted):
                syncing.merge_now(self)
                if session.rank.worker.averages and not (in_haste or session.has_raised_failure):
                    averaging.finish_all(self)
        except UsageError:
            if not session.is_healthy:  # from a rule, and not from an adapter's hook
                raise
        context.overlap = None
        waiting = context.declared.waiting.values() if session.is_healthy else {}.values()
        self._leave(error if in_haste else None)
        if not in_haste:
            session.raise_if_incomplete()
            for each in waiting:
                each.check_at_end()

    @exclusive
    def _leave(self, error: BaseException | None) -> None:
        context, session = self._context, self._context.session
        if error and session.is_healthy and session.membership.min_workers:
            context.end().leave_once_handled()
            return
        if error and session.is_healthy and session.loops.is_unfinished:
            # Or the others would go on to save steps that lack this worker's part.
            context.end().abandon(error, is_in_call=False)
            return
        if session.is_healthy and not (error or session.is_observer):
            with contextlib.suppress(UsageError):  # a model may have been converted since
                context.declared.before_push(context.declared.select())
            checks.warn_of_unsynced_changes(session)
        context.end().leave(wait=not error or session.membership.size == 1)

    def worker_id(self) -> int:
        """This worker's number, from 0. Observers count on from `num_workers()`.

        >>> psvar.worker_id()
        0
        """
        return self._context.session.worker.id

    def num_workers(self) -> int:
        """How many workers the job began with.

        >>> psvar.num_workers()
        1
        """
        return len(self._context.session.membership.workers)

    def live_workers(self) -> list[int]:
        """The ids of the workers that are not lost. Only a job with `min_workers` loses any.

        >>> psvar.live_workers()
        [0]
        """
        rank = self._context.session.rank
        return [
            n
            for n, each in enumerate(rank.membership.workers)
            if each not in rank.protocol.view.lost
        ]

    def num_servers(self) -> int:
        """How many ranks hold shards.

        >>> psvar.num_servers()
        1
        """
        return len(self._context.session.membership.servers)

    def local_id(self) -> int:
        """This worker's number among the workers of its host, from 0.

        >>> psvar.local_id()
        0
        """
        rank = self._context.session.rank
        host_of, ranks = rank.membership.host_of, rank.membership.script_ranks
        return [each for each in ranks if host_of[each] == host_of[rank.number]].index(rank.number)

    def is_observer(self) -> bool:
        """Whether this rank is one of those that `init(observers=…)` has set aside.

        >>> psvar.is_observer()
        False
        """
        return self._context.session.is_observer

    @exclusive
    def workers_left(self) -> bool:
        """Whether every worker has left the job. It tells an observer when to end its loop.

        >>> psvar.is_observer() and psvar.workers_left()
        False
        """
        context = self._context
        if not context.session.is_observer:
            raise UsageError(
                f"{context.session.who} would wait for itself: workers_left is for observers. Ask "
                "psvar.is_observer() first, and start the job with --observers."
            )
        return context.run(context.session.worker.have_workers_left(), "workers_left")

    @beside_overlap
    def worker_comm(self, *, observers: bool = False) -> "MPI.Intracomm":
        """An mpi4py communicator of the workers, ranked by `worker_id`, for your own messages.

        With `observers` it has those too.

        >>> psvar.worker_comm().gather("hello")
        ['hello']
        """
        if not observers:
            self._context.refuse_on_observer("worker_comm without observers=True")
        comm: MPI.Intracomm = self._context.session.worker_comm(bool(observers))
        return comm

    def stats(self) -> dict[str, Any]:
        """This worker's counters: `steps`, `bytes_sent`, `bytes_received`, `wait_seconds` and more.

        Under "tables" it has each table's rows and bytes, and how many keys were admitted, dropped
        and evicted. It asks the servers of other hosts about open tables, and ends no step.

        >>> psvar.stats()["steps"]
        0
        """
        context = self._context
        if (
            not (context.is_inherited or context.lock.locked())
            and context.session.can_refresh_stats
        ):
            with context.lock:
                context.session.refresh_stats()
        return context.session.stats()

    @exclusive
    def shared(
        self,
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
            reduce: "sum" to add the workers' changes, or "mean" to average them. With "min" or
                "max", each push, and each worker's value at a sync, is a candidate.
            optimizer: One of `psvar.optim`. It runs on the servers, and its gradient is minus the
                combined change.
            compress: "fp16", "bf16", "int8", "sign" or a `TopK`, to shrink what crosses the
                network.
            root: The worker whose starting value counts. The others wait for its declaration.

        >>> psvar.shared(np.zeros(3), name="W", reduce="mean")
        psvar.shared(array([0., 0., 0.]), name='W')
        """
        context, session, declared = self._context, self._context.session, self._context.declared
        name, reduce = declared.new_name(name), arguments.reduce(reduce)
        root = arguments.root(root, len(session.membership.workers))
        if isinstance(value, SharedVariable):
            value = value.value
        if isinstance(value, np.ndarray) and not value.flags.writeable:  # before it is copied
            session.budget.check(Spec(name, value.shape, "", value.itemsize, reduce))
        array = arguments.starting_value(value, name)
        plain = np.asarray(array).view()  # safe from a subclass's arithmetic, or a reshape
        declared.claims.check(plain, name)
        spec = Spec(name, plain.shape, plain.dtype.name, plain.itemsize, reduce, root)
        spec = arguments.with_optimizer(spec, optimizer, session.rank.store.registry)
        spec = with_compression(spec, compress)
        session.budget.check(spec)
        labels.check(context, spec, value)
        declared.add(context.run(session.worker.declare(spec, plain), "declare", name), optimizer)
        self._note_declared(spec)
        return SharedVariable(context, name, array)

    @exclusive
    def table(
        self,
        name: str,
        shape: tuple[int | None, ...],
        dtype: DTypeLike | None = None,
        *,
        init: ArrayLike | Distribution | None = None,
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
            init: A number, `psvar.normal(...)` or `psvar.uniform(...)`. A table of n rows also
                takes an array or memmap. The default is 0, but inf for "min" and -inf for "max".
            reduce: "sum" to add the workers' changes, or "mean" to average them. With "min" or
                "max", each element keeps the lowest or highest value that is pushed.
            optimizer: One of `psvar.optim`, which keeps a state for each row.
            max_rows: The most rows that an open table keeps. With it, pulls make no rows.
            evict: Which go beyond that: those pushed least recently ("lru") or least often ("lfu").
            min_count: A key of an open table gets its row at this push. Earlier ones are dropped.

        >>> E = psvar.table("E", (None, 2), init=1)
        >>> E.pull([2**40])
        array([[1., 1.]], dtype=float32)
        """
        context, session, declared = self._context, self._context.session, self._context.declared
        name, reduce = declared.new_name(name), arguments.reduce(reduce)
        sizes, is_open = table_arguments.shape(shape)
        kind = table_arguments.dtype("float32" if dtype is None else dtype)
        spec = Spec(name, sizes, kind.name, kind.itemsize, reduce, is_table=True, open=is_open)
        if init is None:
            init = {"min": np.inf, "max": -np.inf}.get(reduce, 0)
        start, array = table_arguments.init(init, spec)
        if dtype is None and (session.worker.id == 0 or not isinstance(array, np.memmap)):
            table_arguments.refuse_rounding(init if array is None else array, spec)
        spec, servers = spec._replace(init=start), len(session.membership.servers)
        spec = table_arguments.with_policy(spec, max_rows, evict, min_count, servers)
        spec = arguments.with_optimizer(spec, optimizer, session.rank.store.registry)
        session.budget.check(spec._replace(shape=(1, *sizes[1:])) if is_open else spec)
        blocks = () if array is None else table_arguments.stream(array, spec)
        declared.add(context.run(session.tables.declare(spec, blocks), "declare", name), optimizer)
        self._note_declared(spec)
        return Table(context, spec, has_default_dtype=dtype is None)

    @exclusive
    def pull_many(
        self, pairs: Iterable[tuple[Table, ArrayLike]], *, create: bool = True
    ) -> list[Array]:
        """Pulls from several tables, with one request to each server, and returns a list of rows.

        Each of the `pairs` is (table, rows). `create` is as for `Table.pull`.

        >>> users, items = psvar.table("users", (None, 2)), psvar.table("items", (9,), init=1)
        >>> psvar.pull_many([(users, [7]), (items, [0, 1])])
        [array([[0., 0.]], dtype=float32), array([1., 1.], dtype=float32)]
        """
        return many_tables.pull(self._context, pairs, bool(create))

    @exclusive
    def push_many(
        self, triples: Iterable[tuple[Table, ArrayLike, ArrayLike]], *, grad: bool = False
    ) -> None:
        """Pushes to several tables, with one request to each server.

        Each of the `triples` is (table, rows, values). With `grad=True` the values are gradients.
        Those for one table count as one push.

        >>> users, items = psvar.table("users", (None,)), psvar.table("items", (9,))
        >>> psvar.push_many([(users, [7], [1.0]), (items, [0, 0], [1.0, 2.0])])
        >>> items.pull(0)
        array(3., dtype=float32)
        """
        many_tables.push(self._context, triples, grad)

    @exclusive
    def set_learning_rate(self, lr: float, *targets: SharedVariable | Table) -> None:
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
        context = self._context
        numbers = context.declared.with_rates(map(self._name_of, targets))
        mask = sum(1 << number for number in numbers.values())
        with refusing_on_all(context, "set_learning_rate", name := wording.some(list(numbers), 5)):
            call = Call("set_learning_rate", name, rate=arguments.rate(lr), mask=mask)
        context.run(context.session.worker.set_rate(call), call.kind, call.name)
        context.declared.accept_rates()

    @overload
    def sync(
        self, /, *variables: SharedVariable, weight: float | None = None, wait: Literal[False]
    ) -> PendingSync: ...

    @overload
    def sync(
        self,
        /,
        *variables: SharedVariable,
        weight: float | None = None,
        barrier: bool = False,
        wait: bool = True,
    ) -> PendingSync | None: ...

    @exclusive
    def sync(
        self,
        *variables: SharedVariable,
        weight: float | None = None,
        barrier: bool = False,
        wait: bool = True,
    ) -> PendingSync | None:
        """Pushes each variable's change since its last pull, ends the step, and pulls.

        Args:
            variables: Those to sync. With none: all.
            weight: In sync mode, how much this worker counts in the step's means, such as the size
                of its batch. 0 leaves it out. The default is 1, but a worker that has no change,
                and waits with `barrier=True` while others train on, is left out.
            barrier: Whether to wait for all workers, as in `barrier`, before the pull.
            wait: With False the call returns a `PendingSync`, and the exchange goes on while this
                worker computes.

        >>> W = psvar.shared(np.zeros(2), "W", reduce="mean")
        >>> W += 1
        >>> psvar.sync(weight=32)
        >>> W.value
        array([1., 1.])
        """
        names = tuple(map(self._name_of_variable, variables)) if variables else ()
        return syncing.sync(self._context, names, weight, barrier, wait)

    @exclusive
    def step(self) -> None:
        """Ends the step, and waits for other workers as `sync` would. Leaves local arrays alone.

        >>> psvar.step()
        >>> psvar.stats()["steps"]
        1
        """
        syncing.sync(self._context, None, None, barrier=False, wait=True)

    @exclusive
    def barrier(self) -> None:
        """Returns when all workers have called it. Later pulls see every push made before it.

        Like every collective call, it ends the step if this worker has pushed in it.

        >>> psvar.barrier()
        """
        broadcasting.barrier(self._context)

    @exclusive
    def allreduce(self, x: Any, op: str = "sum", *, name: str | None = None) -> Any:
        """A barrier that combines a value of each worker, and returns the result to all.

        Args:
            x: A tree as for `average`, with the same shapes and dtypes on every worker. The result
                has its structure and kinds of array. Integers are summed in 64 bits, and never
                wrap.
            op: "sum", "mean", "min" or "max". Arrays are combined element by element.
            name: What the workers' calls match by. The default is the calling file and line.

        >>> psvar.allreduce(np.array([1, 2]), "mean")
        array([1., 2.])
        """
        return reducing.allreduce(self._context, x, op, arguments.call_name(name))

    @exclusive
    def broadcast(self, x: Any, root: int = 0, *, name: str | None = None) -> Any:
        """A barrier that returns a copy of one worker's data to all.

        Args:
            x: Anything that pickles.
            root: The worker whose `x` counts.
            name: What the workers' calls match by. The default is the calling file and line.

        >>> psvar.broadcast({"seed": 7} if psvar.worker_id() == 0 else None)
        {'seed': 7}
        """
        return broadcasting.broadcast(self._context, x, root, arguments.call_name(name))

    @exclusive
    def allgather(self, x: Any, *, name: str | None = None) -> list[Any]:
        """A barrier that returns a copy of every worker's data, in the order of their ids.

        Args:
            x: Anything that pickles. Shapes and types may differ between workers.
            name: What the workers' calls match by. The default is the calling file and line.

        >>> psvar.allgather(np.arange(psvar.worker_id() + 2))
        [array([0, 1])]
        """
        return broadcasting.allgather(self._context, x, arguments.call_name(name))

    @overload
    def average(
        self,
        /,
        tree: Tree,
        *,
        weight: float = 1,
        name: str | None = None,
        inplace: bool = False,
        wait: Literal[False],
    ) -> PendingAverage[Tree]: ...

    @overload
    def average(
        self,
        /,
        tree: Tree,
        *,
        weight: float = 1,
        name: str | None = None,
        inplace: bool = False,
        wait: Literal[True] = True,
    ) -> Tree: ...

    @beside_overlap
    def average(
        self,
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
            name: What the workers' calls match by, in their order. The default is the calling file
                and line.
            inplace: Whether to write the mean into the tree's own arrays.
            wait: With False the call returns a `PendingAverage`, whose `wait()` gives the result.

        >>> psvar.average({"loss": 0.25, "hits": np.array([3, 1])}, weight=32)
        {'loss': 0.25, 'hits': array([3., 1.])}
        """
        return averaging.average(
            self._context, tree, weight, arguments.call_name(name), inplace, wait
        )[0]

    @beside_overlap
    def publish(self, tree: Any, name: str = "params") -> int:
        """Stores an exact copy as the next version of `name`, and returns its number, from 1.

        It waits for no other rank's code. One rank publishes each name.

        Args:
            tree: An array, a number, or dicts, lists and pytrees of them, such as a `state_dict()`.
                It may hold a little text, or other values that pickle.
            name: What `latest` asks for.

        >>> psvar.publish({"w": np.ones(2)})
        1
        """
        return publishing.publish(self._context, tree, name)

    @beside_overlap
    def latest(
        self, name: str = "params", *, after: int = 0, timeout: float | None = None, out: Any = None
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
        return publishing.latest(self._context, name, after, timeout, out)

    @overload
    def tasks(self, /, items: int, *, name: str | None = None) -> Iterator[int]: ...

    @overload
    def tasks(
        self, /, items: Sequence[Item] | Array, *, name: str | None = None
    ) -> Iterator[Item]: ...

    @beside_overlap
    def tasks(self, items: Any, *, name: str | None = None) -> Iterator[Any]:
        """Hands each item to exactly one worker, whichever is free. No barrier, and ends no step.

        Args:
            items: A sequence that is the same on every worker, or a count for `range(items)`.
            name: If given, all workers must give the same. Calls match in their order.

        >>> [seed for seed in psvar.tasks(3)]
        [0, 1, 2]
        """
        return TaskLoop(self._context, items, name)

    def batches(
        self, size: int, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
    ) -> Batches:
        """An iterable, with a `len`, of this worker's part of each batch, as int64 indices.

        Batch k has the same samples on any number of workers, and each sample comes once in an
        epoch. `resumable` goes on with it at once, also where it is a DataLoader's `batch_sampler`.
        All workers pass the same arguments. Under `min_workers`, those that live split each batch.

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
        return Batches(Job(self._context), size, batch_size, epochs, shuffle, seed)

    def constant(
        self, value: ArrayLike | Callable[[], ArrayLike] | None, name: str, *, root: int = 0
    ) -> Array:
        """Returns a read-only array, of which each host holds one copy.

        Args:
            value: The array, or a function that makes it. Only the root's counts, and is called.
            name: What ranks match the constant by.
            root: The worker that gives the value. The others wait for it.

        >>> psvar.constant(lambda: np.arange(3), "noise")
        array([0, 1, 2])
        """
        name, root = arguments.name(name), arguments.root(root, self.num_workers())
        if name in self._context.declared.constants:
            raise UsageError(f"the constant {name!r} is already declared. Keep what that returned.")
        # Outside the call, as the function may use psvar itself.
        array = publishing.value_of_constant(value, name) if root == self.worker_id() else None
        return self._constant(array, name, root)

    @beside_overlap
    def _constant(self, array: Array | None, name: str, root: int) -> Array:
        view = publishing.constant(self._context, array, name, root)
        self._context.declared.constants.add(name)
        return view

    @exclusive
    def save(
        self,
        path: PathLike,
        extra: Any = None,
        *,
        state: Mapping[str, Any] | None = None,
        local: Mapping[str, Any] | None = None,
    ) -> None:
        """A barrier that writes all variables and tables, and these entries, to a checkpoint.

        It raises if a worker has changes that it has not synced.

        Args:
            path: A folder. A checkpoint that is already there stays until the new one is whole and
                on the disk.
            extra: Anything that an entry may hold, for `load` to return. Worker 0's `path` and
                `extra` count.
            state: By name, the model, its optimizer and the like. An entry is an array, dict or
                list, a random generator, or has `state_dict` and `load_state_dict`.
            local: The same for what is each worker's own, and means nothing on another number of
                them.

        >>> W = psvar.shared(np.ones(2), "W")
        >>> psvar.save("best", extra={"epoch": 3}, state={"losses": [0.5]})
        """
        checkpoint_calls.save(self._context, path, extra, state, local)

    @exclusive
    def load(
        self,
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
            strict: With False, names that only the job or only the checkpoint has are skipped, and
                a fixed table loads into a longer one.

        >>> W = psvar.shared(np.ones(2), "W")
        >>> psvar.save("best", extra={"epoch": 3})
        >>> W += 1
        >>> psvar.load("best"), W.value
        ({'epoch': 3}, array([1., 1.]))
        """
        return checkpoint_calls.load(self._context, path, state, local, strict)

    def resumable(
        self,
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
        entries = Entries(state, local)
        plan = checkpoint_calls.loop_request(
            path, entries, strict, every, seconds, keep, background
        )
        return Loop(self._context, iterable, entries).begin(plan)

    def _note_declared(self, spec: Spec) -> None:
        self._context.session.budget.add(spec)
        self._context.rebound.clear()  # the script has gone on to something else

    def _name_of_variable(self, variable: SharedVariable) -> str:
        if not isinstance(variable, SharedVariable):
            hint = "With no arguments it syncs all that is shared."
            if isinstance(variable, np.ndarray):
                hint = "`W = W - d` makes a plain array: write `W -= d`."
            elif isinstance(variable, Table):
                hint = "Any sync or step also sends a table's pushes, and it has no copy to pull."
            elif isinstance(variable, list | tuple):
                hint = "To sync a list of them, write psvar.sync(*variables)."
            raise UsageError(
                f"sync takes variables from psvar.shared, not a {type(variable).__name__}. {hint}"
            )
        return self._name_of(variable)

    def _name_of(self, target: SharedVariable | Table) -> str:
        if not isinstance(target, SharedVariable | Table):
            raise UsageError(f"a {type(target).__name__} is no variable or table of psvar.")
        if target._context is not self._context:
            raise UsageError(f"{target.name!r} belongs to a job that has ended. Declare it again.")
        return target.name
