"""The job, as users call it: checks each call, and hands it to the worker."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from psvar import _arguments, _checkpoint_calls, _guards, _table_arguments
from psvar._caller import OneCaller
from psvar._checkpoint.reader import PathLike
from psvar._compression import TopK, with_compression
from psvar._declared import Declared, Mirror
from psvar._errors import Preempted, UsageError
from psvar._node import payloads
from psvar._pending import PendingSync
from psvar._protocol import wording
from psvar._protocol.messages import Call
from psvar._protocol.placement import Spec
from psvar._runtime import exits, sites
from psvar._runtime.member import Member
from psvar._store import kernels
from psvar._store.table import StoredTable
from psvar._table import Table
from psvar._table_arguments import Distribution
from psvar._variable import SharedVariable
from psvar._worker.replica import Selection, select
from psvar._worker.worker import BARRIER, NO_VARIABLES
from psvar.optim import Optimizer

if TYPE_CHECKING:
    from mpi4py import MPI


class Job:
    """This worker's place in a job. Made by `psvar.init`.

    The functions of `psvar` call the methods of the current job, and are documented there.
    """

    __module__ = "psvar"

    def __init__(self, member: Member) -> None:
        self._caller = OneCaller(member)
        self._declared = Declared(self)
        self._idle_syncs = 0
        self._dropped: list[str] = []

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or isinstance(error, Preempted) or not exits.is_failing(error):
            self.shutdown()
            return
        if self._is_live:
            self._forget().abandon(error, is_in_call=self._caller.is_taken)
        if isinstance(error, SystemExit) and (watched := exits.watched(error)) is not error:
            raise watched from None

    def shutdown(self) -> None:
        if not self._is_live:
            return
        # In a `finally`, waiting for the others would hide the exception until they finish.
        error = sys.exc_info()[1]
        in_haste = exits.is_failing(error)
        member = self._caller.live_member()
        if in_haste or not member.is_healthy:
            self._caller.pending = None
        try:
            with contextlib.suppress(Preempted):
                self._merge()
        except UsageError:
            if not member.is_healthy:  # from a rule, and not from an adapter's hook
                raise
        self._caller.pending = None
        with self._caller as member:
            if error and in_haste and member.is_healthy and member.keeper.keeps_series:
                # Or the others would go on to save steps that lack this worker's part.
                self._forget().abandon(error, is_in_call=False)
                return
            if member.is_healthy and not in_haste:
                with contextlib.suppress(UsageError):  # a model may have been converted since
                    self._declared.before_push(self._declared.select())
                _guards.warn_of_unsynced_changes(
                    member, _guards.with_local_changes(member), "leaves"
                )
            self._forget().leave(wait=not in_haste or member.layout.size == 1)
        if not in_haste:
            member.raise_if_preempted()

    def worker_id(self) -> int:
        return self._caller.live_member().worker.id

    def num_workers(self) -> int:
        return len(self._caller.live_member().layout.workers)

    def num_servers(self) -> int:
        return len(self._caller.live_member().layout.servers)

    def local_id(self) -> int:
        member = self._caller.live_member()
        return member.layout.local_workers(member.rank).index(member.rank)

    def worker_comm(self) -> "MPI.Intracomm":
        with self._caller as member:
            comm: MPI.Intracomm = member.worker_comm()
            return comm

    def stats(self) -> dict[str, Any]:
        return self._caller.live_member().stats()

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
        with self._caller as member:
            name, reduce = self._declared.new_name(name), _arguments.reduce(reduce)
            root = _arguments.root(root, len(member.layout.workers))
            if isinstance(value, SharedVariable):
                value = value.value
            if isinstance(value, np.ndarray) and not value.flags.writeable:  # before it is copied
                member.headroom.check(Spec(name, value.shape, "", value.itemsize, reduce))
            array = _arguments.starting_value(value, name)
            plain = np.asarray(array).view()  # safe from a subclass's arithmetic, or a reshape
            self._declared.claims.check(plain, name)
            spec = Spec(name, plain.shape, plain.dtype.name, plain.itemsize, reduce, root)
            spec = _arguments.with_optimizer(spec, optimizer, member.catalog)
            spec = with_compression(spec, compress)
            member.headroom.check(spec)
            self._declared.add(member.run(member.worker.declare(spec, plain)), optimizer)
            self._note_declared(member, spec)
            return SharedVariable(self, name, array)

    def table(
        self,
        name: str,
        shape: tuple[int | None, ...],
        dtype: DTypeLike = "float32",
        *,
        init: ArrayLike | Distribution = 0,
        reduce: str = "sum",
        optimizer: Optimizer | None = None,
    ) -> Table:
        with self._caller as member:
            name, reduce = self._declared.new_name(name), _arguments.reduce(reduce)
            sizes, is_open = _table_arguments.shape(shape)
            kind = _table_arguments.dtype(dtype)
            spec = Spec(name, sizes, kind.name, kind.itemsize, reduce, is_table=True, open=is_open)
            start, array = _table_arguments.init(init, spec)
            spec = _arguments.with_optimizer(spec._replace(init=start), optimizer, member.catalog)
            member.headroom.check(spec)
            blocks = () if array is None else _table_arguments.stream(array, spec)
            self._declared.add(member.run(member.tables.declare(spec, blocks)), optimizer)
            self._note_declared(member, spec)
            return Table(self, spec)

    def set_learning_rate(self, lr: float, *targets: SharedVariable | Table) -> None:
        with self._caller as member:
            rate = _arguments.rate(lr)
            numbers = self._declared.with_rates(targets)
            mask = sum(1 << number for number in numbers.values())
            call = Call("set_learning_rate", wording.some(list(numbers), 5), rate=rate, mask=mask)
            member.run(member.worker.set_rate(call))

    def sync(
        self,
        *variables: SharedVariable,
        weight: float = 1,
        barrier: bool = False,
        wait: bool = True,
    ) -> PendingSync | None:
        return self._sync(variables, weight, barrier, wait)

    def step(self) -> None:
        with self._caller as member:
            member.run(member.worker.sync(NO_VARIABLES, 1, barrier=False))

    def barrier(self) -> None:
        with self._caller as member:
            member.run(member.worker.meet(BARRIER))

    def allreduce(self, x: Any, op: str = "sum", *, name: str | None = None) -> Any:
        with self._caller as member:
            call, payload = payloads.pack_allreduce(x, op, self._call_name(name))
            result = member.run(member.worker.meet(call, payload))
        # Out here, an overflow that the user has numpy raise does not end the job.
        return payloads.unpack_allreduce(call, result, len(member.layout.workers))

    def broadcast(self, x: Any, root: int = 0, *, name: str | None = None) -> Any:
        with self._caller as member:
            root = _arguments.root(root, len(member.layout.workers))
            call = Call("broadcast", self._call_name(name), root=root)
            payload = payloads.pack_broadcast(x) if root == member.worker.id else payloads.NOTHING
            return payloads.unpack_broadcast(member.run(member.worker.meet(call, payload)))

    def save(self, path: PathLike, extra: Any = None) -> None:
        with self._caller as member:
            _checkpoint_calls.save(member, self._declared, path, extra)

    def load(self, path: PathLike, *, strict: bool = True) -> Any:
        with self._caller as member:
            return _checkpoint_calls.load(member, self._declared, path, strict)

    def resume(
        self,
        path: PathLike,
        *,
        every: int | None = None,
        seconds: float | None = None,
        keep: int = 2,
        strict: bool = True,
    ) -> int:
        with self._caller as member:
            request = _checkpoint_calls.resume_request(path, every, seconds, keep, strict)
            return _checkpoint_calls.resume(member, self._declared, request)

    def _sync(
        self, variables: Sequence[SharedVariable], weight: float, barrier: bool, wait: bool
    ) -> PendingSync | None:
        if (barrier := bool(barrier)) and not wait:
            raise UsageError("a sync with barrier=True must wait. Leave out one of the two.")
        with self._caller as member:
            declared, worker = self._declared, member.worker
            selection = declared.select(variables)
            if type(weight) is not int or weight != 1:
                weight = self._checked_weight(member, weight, selection)
            if declared.mirrors or self._dropped or member.options.check_finite:
                self._before_sync(member, selection)
            if not wait:
                return self._start_sync(member, selection, weight)
            member.run(worker.sync(selection, weight, barrier))
            if declared.mirrors:
                declared.after_pull(selection)
            if not worker.has_seen_change and selection.nbytes:
                self._idle_syncs += 1
                if self._idle_syncs == _guards.IDLE_SYNCS_BEFORE_WARNING:
                    worker.has_seen_change = True
                    _guards.warn_of_idle_syncs()
            return None

    def _before_sync(self, member: Member, selection: Selection) -> None:
        self._declared.before_push(selection)
        for replica in selection.replicas if member.options.check_finite else ():
            changes = kernels.changes(replica.value, replica.last)
            _guards.check_finite(member, replica.spec, (change for (change,) in changes))
        while self._dropped:
            _guards.warn_if_replaced(member, self._declared.replicas[self._dropped.pop()])

    def _start_sync(self, member: Member, selection: Selection, weight: float) -> PendingSync:
        handle = PendingSync(self)
        member.run(member.worker.start_sync(selection, weight))
        self._merge_in_next_call(selection, handle)
        return handle

    def _merge_in_next_call(self, selection: Selection, handle: PendingSync) -> None:
        def merge(member: Member) -> None:
            self._declared.before_push(selection)  # if a hook refuses, the merge stays due
            member.run(member.worker.finish_sync(selection))
            self._caller.pending = None
            self._declared.after_pull(selection)
            handle._is_merged = True

        self._caller.pending = merge

    def _merge(self) -> None:
        with self._caller:
            pass

    def _push(
        self, variable: SharedVariable, delta: ArrayLike | None, grad: ArrayLike | None
    ) -> None:
        with self._caller as member:
            replica = self._declared.replica_of(variable)
            dtype = replica.pulled.dtype
            change = _arguments.change(delta, grad, replica.value.shape, dtype, replica.spec)
            if member.options.check_finite:
                rounded = (part.astype(dtype) for (part,) in kernels.blocks(change))
                _guards.check_finite(member, replica.spec, rounded)
            member.run(member.worker.push(replica, change))

    def _pull(self, variable: SharedVariable) -> None:
        with self._caller as member:
            selection = self._declared.select([variable])
            member.run(member.worker.pull(selection))
            self._declared.after_pull(selection)

    def _assign(self, variable: SharedVariable, x: ArrayLike | None, root: int) -> None:
        with self._caller as member:
            replica = self._declared.replica_of(variable)
            root = _arguments.root(root, len(member.layout.workers))
            value, array = replica.value, None
            if root == member.worker.id:
                array = _arguments.fitting(x, value.shape, value.dtype, "x", replica.spec.label)
            member.run(member.worker.assign(replica, array, root))
            self._declared.after_pull(select(replica))

    def _mirror(self, variable: SharedVariable, *hooks: Callable[[], None]) -> None:
        self._declared.mirrors[self._declared.replica_of(variable)] = Mirror(*hooks)

    @property
    def _is_live(self) -> bool:
        return self._caller.member is not None and not self._caller.is_inherited

    def _forget(self) -> Member:
        """Variables outlive the job, and must not keep its memory alive."""
        member, self._caller.member = self._caller.live_member(), None
        self._caller.pending = None
        self._declared = Declared(self)
        return member

    def _stored(self, table: Table) -> StoredTable:
        return self._declared.tables[table.name]

    @staticmethod
    def _note_declared(member: Member, spec: Spec) -> None:
        member.headroom.add(spec)
        if member.keeper.keeps_series and member.worker.id == spec.root:
            _guards.warn_of_late_declaration(spec)

    @staticmethod
    def _call_name(name: str | None) -> str:
        return sites.caller_name() if name is None else _arguments.name(name)

    def _checked_weight(self, member: Member, weight: float, selection: Selection) -> float:
        weight, mode = _arguments.weight(weight), member.options.mode
        if weight != 1 and mode != "sync":
            pushed = [
                each
                for each in self._declared.tables.values()
                if member.worker.has_pushed(each.number)
            ]
            for spec in [each.spec for each in selection.replicas] + [each.spec for each in pushed]:
                if spec.reduce == "mean":
                    raise UsageError(
                        f"weight={weight:g} needs mode 'sync': in mode {mode!r}, the mean of "
                        f"{spec.name!r} divides by num_workers(). Leave weight out."
                    )
        return weight
