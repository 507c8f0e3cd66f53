"""torch's `ProcessGroup`, with the overloads of its C++ class.

The default group's `all_reduce` runs on psvar's executor, and all else on MPI. As under gloo, a
call may overtake an earlier one that nobody has waited for, but a barrier does not.
"""

import datetime
import math
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import psvar
from psvar._adapting import Array, dtype_name
from psvar._adapting.peers import Call, Peers
from psvar.torch._c10d.collectives import Collectives, Parts, split
from psvar.torch._c10d.progress import Progress, Steps, Task
from psvar.torch._c10d.sums import Sums
from psvar.torch._c10d.tensors import Staging, op_name
from psvar.torch._c10d.work import Work, untraced

if TYPE_CHECKING:
    from psvar._adapting.peers import Communicator

Tensors = Sequence[Tensor]

_OWN_TAG = -1


class Group(dist.ProcessGroup):  # type: ignore[misc]
    # torch asks these of a group's backend, which here is the group itself.
    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(
        self, progress: Progress, root: "Communicator | None", backend: str, options: Any
    ) -> None:
        """`options` are those that torch gives a backend. It waits for the other members."""
        super().__init__(options.group_rank, options.group_size)
        self._me, self._count = options.group_rank, options.group_size
        self._progress, self._store = progress, options.store
        self._backend, self._name, self._description = backend, options.group_id, ""
        self._is_default = not options.global_ranks_in_group
        ids = list(options.global_ranks_in_group or range(self._count))
        self._ranks = tuple(progress.member.membership.workers[each] for each in ids)
        members = str(zlib.crc32(repr(ids).encode()))
        # Not the name, which torch may make differently on each rank.
        self._channel, self._queue = f"{members} {progress.count(members)}", object()
        self._messages: Counter[str] = Counter()  # those that have ended, by channel
        self._sums = Sums(progress, self._ranks)
        self._batch: list[Task] | None = None
        self._timeout = math.inf
        comm: Communicator | None = None
        if root and self._count > 1:
            call = "dist.init_process_group()" if self._is_default else f"dist.new_group({ids})"
            comm = self._start(call, root.among(ids), True).value
        if not self._is_default and options.timeout < dist.default_pg_timeout:
            self._timeout = options.timeout.total_seconds()  # a longer one is the job's
        self._comm, who = comm, progress.member.who
        self._steps = Collectives(
            comm, self._me, self._count, lambda: f"{who} at {progress.member.site()}"
        )
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, None)

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return str(self._name)

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, _device: torch.device) -> "Group":
        return self

    # Reductions

    @untraced
    def allreduce(
        self, tensors: Any = None, opts: Any = None, timeout: Any = None, **named: Any
    ) -> Work:
        tensors, op = _listed(named.get("tensor", tensors)), _op(named.get("op", opts))
        return self._work([self._all_reduce(each, op, _waits(opts)) for each in tensors], tensors)

    @untraced
    def reduce(
        self,
        tensors: Any = None,
        opts: Any = None,
        op: Any = None,
        timeout: Any = None,
        **named: Any,
    ) -> Work:
        (tensor,), root = _listed(named.get("tensor", tensors)), self._root(named.get("root", opts))
        call = _call("reduce", tensor, op_name(_op(opts if op is None else op), tensor.dtype), root)
        raw = (staging := Staging()).bytes_of(tensor, is_written=root == self._me)
        steps = self._steps.reduce(call, raw, tensor.dtype)
        return self._work([self._start(call, steps, _waits(opts), staging)], [tensor])

    @untraced
    def reduce_scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, op: Any = None
    ) -> Work:
        if isinstance(outputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        tasks, op = [], _op(opts if op is None else op)
        for output, whole in zip(outputs, inputs, strict=True):
            call = _call("reduce_scatter", output, op_name(op, output.dtype), is_sized=False)
            staging = Staging()
            parts = self._parts(call, whole, output, staging.read)
            steps = self._steps.reduce_scatter(call, staging.room(output), parts, output.dtype)
            tasks.append(self._start(call, steps, _waits(opts), staging))
        return self._work(tasks, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work: Work = self.reduce_scatter([output], [input], opts)
        return work

    # Calls that only copy

    @untraced
    def broadcast(
        self, tensors: Any = None, opts: Any = None, timeout: Any = None, **named: Any
    ) -> Work:
        (tensor,), root = _listed(named.get("tensor", tensors)), self._root(named.get("root", opts))
        call, staging = _call("broadcast", tensor, root=root), Staging()
        sent = tensor if self._count > 1 else torch.empty(0, device="cpu")  # which waits for no GPU
        raw = staging.read(sent) if root == self._me else staging.room(tensor)
        steps = self._steps.broadcast(call, raw, root)
        return self._work([self._start(call, steps, _waits(opts), staging)], [tensor])

    @untraced
    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        tasks: list[Task] = []
        results: list[Tensor] = []
        for whole, own in zip(outputs, inputs, strict=True):
            call, staging = _call("all_gather", own, is_sized=False), Staging()
            sent = dict.fromkeys(range(self._count), staging.read(own))
            rooms = self._parts(call, whole, own, staging.room)
            tasks.append(self._exchange(call, sent, rooms, opts, staging))
            results += _listed(whole)
        return self._work(tasks, results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        work: Work = self.allgather([output], [input], opts)
        return work

    def allgather_coalesced(self, output_lists: Any, input_list: Any, opts: Any = None) -> Work:
        """`output_lists` has a list for each rank."""
        work: Work = self.allgather(list(zip(*output_lists, strict=True)), input_list, opts)
        return work

    @untraced
    def gather(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = None
    ) -> Work:
        (own,), root = _listed(inputs), self._root(opts if root is None else root)
        call, staging = _call("gather", own, root=root, is_sized=False), Staging()
        parts = [] if root != self._me else outputs if own is inputs else outputs[0]
        rooms = self._parts(call, parts, own, staging.room) if root == self._me else {}
        task = self._exchange(call, {root: staging.read(own)}, rooms, opts, staging)
        return self._work([task], parts)

    @untraced
    def scatter(
        self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None, root: Any = None
    ) -> Work:
        (own,), root = _listed(outputs), self._root(opts if root is None else root)
        call, staging = _call("scatter", own, root=root, is_sized=False), Staging()
        parts = [] if root != self._me else inputs if own is outputs else inputs[0]
        sent = self._parts(call, parts, own, staging.read) if root == self._me else {}
        task = self._exchange(call, sent, {root: staging.room(own)}, opts, staging)
        return self._work([task], [own])

    @untraced
    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None, timeout: Any = None) -> Work:
        own, staging = inputs[self._me % len(inputs)], Staging()
        call = _call("all_to_all", own, is_sized=False)
        sent = self._parts(call, inputs, own, staging.read)
        rooms = self._parts(call, outputs, own, staging.room)
        return self._work([self._exchange(call, sent, rooms, opts, staging)], outputs)

    @untraced
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        timeout: Any = None,
    ) -> Work:
        call, staging = _call("all_to_all", input, is_sized=False), Staging()
        source, target = staging.read(input), staging.room(output)
        source = source.copy() if np.may_share_memory(source, target) else source
        sent = self._rows(source, input, input_split_sizes)
        rooms = self._rows(target, output, output_split_sizes)
        if output.dtype != input.dtype or len(sent[self._me]) != len(rooms[self._me]):
            raise psvar.UsageError(f"in {call}, what this rank sends to itself does not fit.")
        return self._work([self._exchange(call, sent, rooms, opts, staging)], [output])

    @untraced
    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        def steps(sums: Sequence[Task]) -> Steps:
            yield lambda: all(map(self._progress.is_summed, sums))
            yield from self._steps.agree(call)

        call = Call("dist.barrier")
        return self._work([self._start(call, steps(self._sums.under_way), _waits(opts))], [])

    # torch has had several names for these.
    allreduce_coalesced = allreduce
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced = allgather
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = reduce_scatter
    alltoall_base = all_to_all_single

    def _start_coalescing(self, _device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, _device: torch.device) -> Work:
        tasks, self._batch = self._batch or [], None
        return self._work(tasks, [])

    # Messages

    @untraced
    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        def steps() -> Steps:
            is_received, is_sent = comm.send(raw, dstRank, tag)
            yield from (is_received, None, is_sent)

        (tensor,), comm = tensors, self._link_to(dstRank, tag)
        raw = Staging().read(tensor)
        return self._message(f"dist.send(dst={dstRank}, tag={tag})", steps(), dstRank, True, [])

    @untraced
    def recv(self, tensors: Tensors, srcRank: int | None, tag: int) -> Work:
        def steps() -> Steps:
            sender, nbytes, body_tag = yield from comm.receive_header(srcRank, tag)
            yield None
            fits = nbytes <= len(raw)  # as under gloo, a shorter one fills the start
            yield comm.receive_body(
                raw[:nbytes] if fits else np.empty(nbytes, "u1"), sender, body_tag
            )
            if not fits:
                raise psvar.MismatchError(
                    f"rank {sender} has sent {nbytes} bytes, but {call} has room for {len(raw)}."
                )
            staging.copy_back()
            return sender

        (tensor,), comm = tensors, self._link_to(srcRank or 0, tag)
        call, raw = f"dist.recv(src={srcRank}, tag={tag})", (staging := Staging()).bytes_of(tensor)
        return self._message(call, steps(), srcRank, False, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        work: Work = self.recv(tensors, None, tag)
        return work

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Rank 0 names all ranks that are late."""
        nothing, others = [torch.empty(0, device="cpu")], range(1, self._count)
        if self._me:
            self.send(nothing, 0, _OWN_TAG).wait()
            self.recv(nothing, 0, _OWN_TAG).wait()
            return
        deadline = time.monotonic() + (timeout or dist.default_pg_timeout).total_seconds()
        arrivals = {rank: self.recv(nothing, rank, _OWN_TAG).tasks[0] for rank in others}
        wait = self._progress.wait
        if late := [
            r for r, task in arrivals.items() if not wait(task, deadline - time.monotonic())
        ]:
            raise psvar.Error(
                f"Ranks {', '.join(map(str, late))} failed to pass monitoredBarrier in {timeout}."
            )
        for work in [self.send(nothing, rank, _OWN_TAG) for rank in others]:
            work.wait()

    def _link_to(self, rank: int, tag: int) -> "Communicator":
        self._root(rank)
        if not self._comm:
            raise psvar.UsageError("a group of one rank has nobody to exchange messages with.")
        self._comm.check_tag(tag)
        return self._comm

    def _message(
        self, call: str, steps: Steps, peer: int | None, sends: bool, results: Tensors
    ) -> Work:
        """It cannot end before the peer has begun more messages with this rank than have ended."""

        def counted() -> Steps:
            value = yield from steps
            ended[channel] += 1
            return value

        def goal() -> tuple[int, Peers]:
            if peer is None:
                return 0, Peers(call, ranks)
            return ended[channel], Peers(call, (ranks[peer],), channel)

        ended, ranks = self._messages, self._ranks  # a task must not keep the group alive
        ours, theirs = ("to", "from") if sends else ("from", "to")
        channel = f"{self._channel} {peer} {theirs} {self._me}"
        for rank in range(self._count) if peer is None else [peer]:
            self._progress.count(f"{self._channel} {self._me} {ours} {rank}")
        task = Task(counted(), goal)
        task.timeout = self._timeout
        return self._work([self._progress.start(task)], results)

    # For all calls

    def _work(self, tasks: Sequence[Task], results: Tensors) -> Work:
        if self._batch is not None:
            self._batch += tasks
        return Work(self._progress, tasks, results)

    def _start(self, call: object, steps: Steps, waits: bool, staging: Any = None) -> Task:
        def with_copies() -> Steps:
            yield from steps
            staging.copy_back()

        channel, ranks = self._channel, self._ranks
        number = self._progress.count(channel)
        task = Task(
            with_copies() if staging else steps, lambda: (number, Peers(str(call), ranks, channel))
        )
        task.timeout = self._timeout
        return self._progress.start(task, self._queue, waits)

    def _exchange(self, call: Call, sent: Parts, rooms: Parts, opts: Any, staging: Staging) -> Task:
        return self._start(call, self._steps.exchange(call, sent, rooms), _waits(opts), staging)

    def _all_reduce(self, tensor: Tensor, reduce_op: Any, waits: bool) -> Task:
        op = op_name(reduce_op, tensor.dtype)
        call = _call("all_reduce", tensor, op)
        if tensor.is_sparse and op == "sum":
            call = call._replace(kind="dist.all_reduce of a sparse tensor")
            return self._start(call, self._steps.sum_sparse(call, tensor), waits)
        if self._count == 1:
            return self._start(call, self._steps.agree(call), waits)
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        if not self._is_default or (op == "mean" and not is_inexact):
            raw = (staging := Staging()).bytes_of(tensor)
            return self._start(call, self._steps.reduce(call, raw, tensor.dtype), waits, staging)
        return self._sums.begin(call, tensor, waits)

    def _root(self, opts: Any) -> int:
        root = int(getattr(opts, "rootRank", opts or 0))
        if not 0 <= root < self._count:
            raise psvar.UsageError(f"{root} is no rank of a group of {self._count}.")
        return root

    def _parts(self, call: Call, whole: Tensor | Tensors, own: Tensor, bytes_of: Any) -> Parts:
        """Of a list with a tensor for each rank, or of one tensor that has them in a row."""
        count = self._count
        if isinstance(whole, Tensor):
            if whole.numel() == own.numel() * count and whole.dtype == own.dtype:
                return split(bytes_of(whole), [own.nbytes] * count)
            raise psvar.UsageError(
                f"{call} needs a tensor of {count} times {own.numel()} elements of {own.dtype}, "
                f"and got {whole.numel()} of {whole.dtype}."
            )
        fits = len(whole) == count and whole[self._me].numel() == own.numel()
        if not fits or any(part.dtype != own.dtype for part in whole):
            raise psvar.UsageError(
                f"{call} needs a list of {count} tensors of {own.dtype}, in which this rank's has "
                f"{own.numel()} elements."
            )
        return dict(enumerate(map(bytes_of, whole)))

    def _rows(self, raw: Array, tensor: Tensor, counts: Sequence[int]) -> Parts:
        rows = tensor.shape[0] if tensor.dim() else 1
        counts = counts or [rows // self._count] * self._count
        if len(counts) != self._count or sum(counts) != rows or min(counts) < 0:
            raise psvar.UsageError(
                f"all_to_all_single cannot split {rows} rows into {counts} for {self._count} ranks."
            )
        return split(raw, [count * (len(raw) // (rows or 1)) for count in counts])


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _op(opts: Any) -> Any:
    """torch's own callers pass options, and a direct one may pass the op."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)


def _waits(opts: Any) -> bool:
    return not getattr(opts, "asyncOp", True)


def _call(
    name: str, tensor: Tensor, op: str = "", root: int | None = None, is_sized: bool = True
) -> Call:
    """As under gloo, shapes may differ if their sizes don't."""
    shape = (tensor.numel(),) if is_sized else None
    return Call(f"dist.{name}", "", op, root, shape, dtype_name(tensor.dtype))
