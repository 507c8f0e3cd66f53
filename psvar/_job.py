"""The job, as users call it: checks each call, and hands it to the worker."""

import os
import threading
from collections.abc import Iterable
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from psvar import _arguments
from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._protocol.messages import Call
from psvar._protocol.placement import Spec
from psvar._runtime import exits, payloads, process, sites
from psvar._runtime.member import Member
from psvar._runtime.replica import Replica, Selection, select
from psvar._runtime.worker import BARRIER, NO_VARIABLES
from psvar._store import kernels
from psvar._store.dtypes import Array
from psvar._variable import SharedVariable

if TYPE_CHECKING:
    from mpi4py import MPI

_IDLE_SYNCS_BEFORE_WARNING = 5


class _OneCaller:
    """Lets one thread at a time into a live job. A second is refused rather than left to wait."""

    def __init__(self, member: Member) -> None:
        self.member: Member | None = member
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def live_member(self) -> Member:
        if self.member is None:
            raise UsageError(
                "this job has been shut down. Its variables keep their last values; to go on, "
                "call psvar.init() and share them again."
            )
        return self.member

    def __enter__(self) -> Member:
        if self.is_inherited:
            raise UsageError(
                "this process is a child of a worker, and no part of the job. Return the result "
                "to the worker, and call psvar there."
            )
        member = self.live_member()
        if not self._lock.acquire(blocking=False):
            raise UsageError(
                "another thread of this worker is in a psvar call. A worker has one clock: call "
                "psvar from one thread, or take turns with a lock."
            )
        if self.member is None:  # another thread has just shut it down
            self._lock.release()
            self.live_member()
        return member

    def __exit__(self, *_: object) -> None:
        self._lock.release()


class Job:
    """This worker's place in a job. Made by `psvar.init`.

    The functions of `psvar` call the methods of the current job, and are documented there.
    """

    __module__ = "psvar"

    def __init__(self, member: Member) -> None:
        self._caller = _OneCaller(member)
        self._replicas: dict[str, Replica] = {}
        self._everything: Selection | None = None
        self._claims = _arguments.Claims()
        self._model_bytes = 0
        self._idle_syncs = 0

    def __enter__(self) -> "Job":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not exits.is_failure(error.code)):
            self.shutdown()
            return
        if self._is_live:
            self._forget().abandon(error)
        if isinstance(error, SystemExit) and (watched := exits.watched(error)) is not error:
            raise watched from None

    def shutdown(self) -> None:
        if not self._is_live:
            return
        with self._caller as member:
            if member.is_healthy:
                self._warn_of_unsynced_changes(member)
            self._forget().leave()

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
        self, value: ArrayLike, name: str, *, reduce: str = "sum", root: int = 0
    ) -> SharedVariable:
        with self._caller as member:
            name = _arguments.name(name)
            if name in self._replicas:
                raise UsageError(
                    f"name={name!r} is already declared on this worker. Use the variable that "
                    "the first call returned, or pick another name."
                )
            if not isinstance(reduce, str) or reduce not in ("sum", "mean"):
                raise UsageError(f"reduce={reduce!r} is not known. Use 'sum' or 'mean'.")
            root = _arguments.root(root, len(member.layout.workers))
            if isinstance(value, SharedVariable):
                value = value.value
            if isinstance(value, np.ndarray):  # before a read-only one is copied
                member.headroom.check(name, value.nbytes, self._model_bytes)
            array = _arguments.starting_value(value, name)
            plain = np.asarray(array).view()  # safe from a subclass's arithmetic, or a reshape
            self._claims.check(plain, name)
            spec = Spec(name, plain.shape, plain.dtype.name, plain.itemsize, str(reduce), root)
            self._replicas[name] = member.run(member.worker.declare(spec, plain))
            self._claims.add(plain, name)
            self._model_bytes += plain.nbytes
            self._everything = None
            return SharedVariable(self, name, array)

    def sync(self, *variables: SharedVariable, weight: float = 1, barrier: bool = False) -> None:
        with self._caller as member:
            if variables:
                selection = select(*map(self._replica_of, variables))
            else:
                selection = self._everything = self._everything or select(*self._replicas.values())
            if type(weight) is not int or weight != 1:
                weight = self._checked_weight(member, weight, selection)
            if member.options.check_finite:
                for replica in selection.replicas:
                    changes = kernels.changes(replica.value, replica.last)
                    self._check_finite(member, replica, (change for (change,) in changes))
            member.run(member.worker.sync(selection, weight, bool(barrier)))
            if not member.worker.has_seen_change and selection.nbytes:
                self._count_idle_sync(member)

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
            return payloads.unpack_allreduce(call, result, len(member.layout.workers))

    def broadcast(self, x: Any, root: int = 0, *, name: str | None = None) -> Any:
        with self._caller as member:
            root = _arguments.root(root, len(member.layout.workers))
            call = Call("broadcast", self._call_name(name), root=root)
            payload = payloads.pack_broadcast(x) if root == member.worker.id else payloads.NOTHING
            return payloads.unpack_broadcast(member.run(member.worker.meet(call, payload)))

    def _push(self, variable: SharedVariable, delta: ArrayLike) -> None:
        with self._caller as member:
            replica = self._replica_of(variable)
            array = _arguments.fitting(delta, replica.value, "delta", variable.name)
            if member.options.check_finite:
                rounded = (part.astype(replica.pulled.dtype) for (part,) in kernels.blocks(array))
                self._check_finite(member, replica, rounded)
            member.run(member.worker.push(replica, array))
            member.worker.has_seen_change = True

    def _pull(self, variable: SharedVariable) -> None:
        with self._caller as member:
            member.run(member.worker.pull(select(self._replica_of(variable))))

    def _assign(self, variable: SharedVariable, x: ArrayLike | None, root: int) -> None:
        with self._caller as member:
            replica = self._replica_of(variable)
            root = _arguments.root(root, len(member.layout.workers))
            is_root = root == member.worker.id
            array = _arguments.fitting(x, replica.value, "x", variable.name) if is_root else None
            member.run(member.worker.assign(replica, array, root))

    @property
    def _is_live(self) -> bool:
        return self._caller.member is not None and not self._caller.is_inherited

    def _forget(self) -> Member:
        """Variables outlive the job, and must not keep its memory alive."""
        member, self._caller.member = self._caller.live_member(), None
        self._replicas, self._everything, self._claims = {}, None, _arguments.Claims()
        return member

    def _replica_of(self, variable: SharedVariable) -> Replica:
        if not isinstance(variable, SharedVariable):
            hint = "`W = W - d` makes a plain array: write `W -= d`."
            if isinstance(variable, list | tuple):
                hint = "To sync a list of them, write psvar.sync(*variables)."
            raise UsageError(
                f"sync takes variables from psvar.shared, not a {type(variable).__name__}. {hint}"
            )
        if variable._job is not self:
            raise UsageError(
                f"variable {variable.name!r} belongs to a job that has ended. Share its value "
                "again with psvar.shared."
            )
        return self._replicas[variable._name]

    @staticmethod
    def _call_name(name: str | None) -> str:
        return sites.caller_name() if name is None else _arguments.name(name)

    @staticmethod
    def _checked_weight(member: Member, weight: float, selection: Selection) -> float:
        weight, mode = _arguments.weight(weight), member.options.mode
        if weight != 1 and mode != "sync":
            for replica in selection.replicas:
                if replica.spec.reduce == "mean":
                    raise UsageError(
                        f"weight={weight:g} needs mode 'sync': in mode {mode!r}, the mean of "
                        f"{replica.spec.name!r} divides by num_workers(). Leave weight out."
                    )
        return weight

    @staticmethod
    def _check_finite(member: Member, replica: Replica, blocks: Iterable[Array]) -> None:
        with np.errstate(all="ignore"):
            if not all(np.isfinite(block).all() for block in blocks):
                raise UsageError(
                    f"{member.layout.describe(member.rank)} would push a NaN or an infinity to "
                    f"variable {replica.spec.name!r} at step {member.worker.clock}. Nothing was "
                    "sent. Check the learning rate and the data; pull() discards a local change."
                )

    def _count_idle_sync(self, member: Member) -> None:
        self._idle_syncs += 1
        if self._idle_syncs == _IDLE_SYNCS_BEFORE_WARNING:
            member.worker.has_seen_change = True
            process.warn(
                f"the first {self._idle_syncs} syncs found nothing changed, at {sites.caller()}. "
                "`W = W - d` makes a plain array that is not shared: write `W -= d`."
            )

    def _warn_of_unsynced_changes(self, member: Member) -> None:
        with np.errstate(all="ignore"):
            changed = [
                repr(name)
                for name, replica in self._replicas.items()
                if kernels.differ(replica.value, replica.last)
            ]
        if changed:
            process.warn(
                f"{member.layout.describe(member.rank)} leaves with local changes that were never "
                f"synced, to {wording.some(changed, 5)}. Call psvar.sync() first to share them."
            )
