"""The job, as users call it: checks each call, and hands it to the worker."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar._api import arguments, publishing
from psvar._api.checkpoints import checkpoint_calls
from psvar._api.checkpoints.batches import Batches
from psvar._api.checkpoints.entries import Entries
from psvar._api.checkpoints.resumable import Loop
from psvar._api.collectives import averaging, broadcasting, reducing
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
from psvar._engine.local_copy import NARROW
from psvar._errors import Preempted, UsageError
from psvar._protocol import wording
from psvar._protocol.calls import Call
from psvar._protocol.specs import Spec
from psvar._runtime import exits
from psvar.optim import Optimizer

if TYPE_CHECKING:
    from mpi4py import MPI


class Job:
    """This worker's place in a job. Made by `psvar.init`.

    The functions of `psvar` call the methods of the current job, and are documented there.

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
        """See `psvar.shutdown`."""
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
        must_tell = session.loops.is_unfinished or session.membership.min_workers
        if error and session.is_healthy and must_tell:
            # Or the others would go on to save steps that lack this worker's part, or wait for it.
            context.end().abandon(error, is_in_call=False)
            return
        if session.is_healthy and not (error or session.is_observer):
            with contextlib.suppress(UsageError):  # a model may have been converted since
                context.declared.before_push(context.declared.select())
            checks.warn_of_unsynced_changes(session)
        context.end().leave(wait=not error or session.membership.size == 1)

    def worker_id(self) -> int:
        """See `psvar.worker_id`."""
        return self._context.session.worker.id

    def num_workers(self) -> int:
        """See `psvar.num_workers`."""
        return len(self._context.session.membership.workers)

    def live_workers(self) -> list[int]:
        """See `psvar.live_workers`."""
        rank = self._context.session.rank
        return [
            n for n, each in enumerate(rank.membership.workers) if each not in rank.protocol.lost
        ]

    def num_servers(self) -> int:
        """See `psvar.num_servers`."""
        return len(self._context.session.membership.servers)

    def local_id(self) -> int:
        """See `psvar.local_id`."""
        rank = self._context.session.rank
        host_of, ranks = rank.membership.host_of, rank.membership.script_ranks
        return [each for each in ranks if host_of[each] == host_of[rank.number]].index(rank.number)

    def is_observer(self) -> bool:
        """See `psvar.is_observer`."""
        return self._context.session.is_observer

    @exclusive
    def workers_left(self) -> bool:
        """See `psvar.workers_left`."""
        context = self._context
        if not context.session.is_observer:
            raise UsageError(
                f"{context.session.who} would wait for itself: workers_left is for observers. Ask "
                "psvar.is_observer() first, and start the job with --observers."
            )
        return context.run(context.session.worker.have_workers_left(), "workers_left")

    @beside_overlap
    def worker_comm(self, *, observers: bool = False) -> "MPI.Intracomm":
        """See `psvar.worker_comm`."""
        if not observers:
            self._context.refuse_on_observer("worker_comm without observers=True")
        comm: MPI.Intracomm = self._context.session.worker_comm(bool(observers))
        return comm

    def stats(self) -> dict[str, Any]:
        """See `psvar.stats`."""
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
        """See `psvar.shared`."""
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
        init: ArrayLike | Distribution = 0,
        reduce: str = "sum",
        optimizer: Optimizer | None = None,
        max_rows: int | None = None,
        evict: str = "lru",
        min_count: int = 1,
    ) -> Table:
        """See `psvar.table`."""
        context, session, declared = self._context, self._context.session, self._context.declared
        name, reduce = declared.new_name(name), arguments.reduce(reduce)
        sizes, is_open = table_arguments.shape(shape)
        kind = table_arguments.dtype("float32" if dtype is None else dtype)
        spec = Spec(name, sizes, kind.name, kind.itemsize, reduce, is_table=True, open=is_open)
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
        """See `psvar.pull_many`."""
        return many_tables.pull(self._context, pairs, bool(create))

    @exclusive
    def push_many(
        self, triples: Iterable[tuple[Table, ArrayLike, ArrayLike]], *, grad: bool = False
    ) -> None:
        """See `psvar.push_many`."""
        many_tables.push(self._context, triples, grad)

    @exclusive
    def set_learning_rate(self, lr: float, *targets: SharedVariable | Table) -> None:
        """See `psvar.set_learning_rate`."""
        context = self._context
        numbers = context.declared.with_rates(map(self._name_of, targets))
        mask = sum(1 << number for number in numbers.values())
        with refusing_on_all(context, "set_learning_rate", name := wording.some(list(numbers), 5)):
            call = Call("set_learning_rate", name, rate=arguments.rate(lr), mask=mask)
        context.run(context.session.worker.set_rate(call), call.kind, call.name)
        context.declared.accept_rates()

    def sync(
        self,
        *variables: SharedVariable,
        weight: float | None = None,
        barrier: bool = False,
        wait: bool = True,
    ) -> PendingSync | None:
        """See `psvar.sync`."""
        names = tuple(map(self._name_of_variable, variables)) if variables else ()
        return syncing.sync_or_replay(self, names, weight, barrier, wait)

    @exclusive
    def step(self) -> None:
        """See `psvar.step`."""
        syncing.sync(self._context, None, None, barrier=False, wait=True)

    def barrier(self) -> None:
        """See `psvar.barrier`."""
        broadcasting.barrier(self)

    def allreduce(self, x: Any, op: str = "sum", *, name: str | None = None) -> Any:
        """See `psvar.allreduce`."""
        return reducing.allreduce(self, x, op, broadcasting.call_name(name))

    @exclusive
    def broadcast(self, x: Any, root: int = 0, *, name: str | None = None) -> Any:
        """See `psvar.broadcast`."""
        return broadcasting.broadcast(self._context, x, root, broadcasting.call_name(name))

    @exclusive
    def allgather(self, x: Any, *, name: str | None = None) -> list[Any]:
        """See `psvar.allgather`."""
        return broadcasting.allgather(self._context, x, broadcasting.call_name(name))

    def average(
        self,
        tree: Any,
        *,
        weight: float = 1,
        name: str | None = None,
        inplace: bool = False,
        wait: bool = True,
    ) -> Any:
        """See `psvar.average`."""
        return averaging.average(self, tree, weight, name, inplace, wait)

    @beside_overlap
    def publish(self, tree: Any, name: str = "params") -> int:
        """See `psvar.publish`."""
        return publishing.publish(self._context, tree, name)

    @beside_overlap
    def latest(
        self, name: str = "params", *, after: int = 0, timeout: float | None = None, out: Any = None
    ) -> tuple[int, Any] | None:
        """See `psvar.latest`."""
        return publishing.latest(self._context, name, after, timeout, out)

    @beside_overlap
    def tasks(self, items: Any, *, name: str | None = None) -> Iterator[Any]:
        """See `psvar.tasks`."""
        return TaskLoop(self._context, items, name)

    def batches(
        self, size: int, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
    ) -> Batches:
        """See `psvar.batches`."""
        return Batches(self, size, batch_size, epochs, shuffle, seed)

    def constant(self, value: Any, name: str, *, root: int = 0) -> Array:
        """See `psvar.constant`."""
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
        """See `psvar.save`."""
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
        """See `psvar.load`."""
        return checkpoint_calls.load(self._context, path, state, local, strict)

    def resumable(
        self,
        iterable: Iterable[Any],
        path: PathLike,
        *,
        every: int | None = None,
        seconds: float | None = None,
        keep: int = 2,
        state: Mapping[str, Any] | None = None,
        local: Mapping[str, Any] | None = None,
        strict: bool = True,
        background: bool = True,
    ) -> Iterator[Any]:
        """See `psvar.resumable`."""
        entries = Entries(state, local)
        plan = checkpoint_calls.loop_request(
            path, entries, strict, every, seconds, keep, background
        )
        return Loop(self._context, iterable, entries).begin(plan)

    def _note_declared(self, spec: Spec) -> None:
        self._context.session.budget.add(spec)
        self._context.replays.clear()  # a bare sync now stands for more
        self._context.rebound.clear()  # the script has gone on to something else
        self._context.checks_changes |= spec.dtype in NARROW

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
