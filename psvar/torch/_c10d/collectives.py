"""The steps of a group's calls on MPI. Arrays are bytes, and are keyed by the rank in the group."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

import psvar
from psvar._adapting import Array, wording
from psvar._adapting.peers import Call, echo_if
from psvar.torch._c10d.progress import Steps
from psvar.torch._c10d.tensors import Staging, fold

if TYPE_CHECKING:
    from psvar._adapting.peers import Communicator

Parts = Mapping[int, Array]

_NONE: Parts = {}
_TEXT_BYTES = 1024


@functools.lru_cache(maxsize=4096)
def _digest(*facts: object) -> int:
    """Python's hash of a tuple is so nearly linear that two differences would cancel."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little")


def split(raw: Array, sizes: Sequence[int]) -> dict[int, Array]:
    ends = itertools.accumulate(sizes, initial=0)
    return {rank: raw[start:end] for rank, (start, end) in enumerate(itertools.pairwise(ends))}


class Collectives:
    def __init__(
        self, comm: "Communicator | None", rank: int, size: int, whereabouts: Callable[[], str]
    ) -> None:
        """A group of one has no communicator."""
        self.comm, self._rank, self._size, self._whereabouts = comm, rank, size, whereabouts

    def agree(self, call: Call, sent: Parts = _NONE, rooms: Parts = _NONE) -> Steps:
        """A barrier. Given calls or sizes that differ, MPI would hang or return wrong data."""
        if not self.comm:
            return
        me = self._rank  # Each term that one rank adds, another takes away, if they agree.
        share = _digest(call, me) - _digest(call, (me + 1) % self._size)
        for rank, raw in sent.items():
            share += _digest(me, rank, len(raw))
        for rank, raw in rooms.items():
            share -= _digest(rank, me, len(raw))
        total = np.array([share % (1 << 64)], np.uint64)
        yield self.comm.add_up(total)
        yield None
        if total[0]:
            yield from self._raise_mismatch(call, sent, rooms)

    def broadcast(self, call: Call, raw: Array, root: int) -> Steps:
        yield from self.agree(call)
        if self.comm:
            yield self.comm.broadcast(raw, root)

    def exchange(self, call: Call, sent: Parts, rooms: Parts) -> Steps:
        yield from self.agree(call, sent, rooms)
        yield from self._move(sent, rooms)

    def reduce_scatter(self, call: Call, result: Array, parts: Parts, dtype: torch.dtype) -> Steps:
        """Each part goes straight to the rank that sums it."""
        me, own = self._rank, parts[self._rank]
        sent = {rank: part for rank, part in parts.items() if rank != me}
        is_free = not any(np.may_share_memory(result, part) for part in parts.values())
        first = next(iter(sent), None) if is_free else None
        rooms = {rank: result if rank == first else np.empty_like(own) for rank in sent}
        yield from self.exchange(call, sent, rooms)
        if first is None:
            result[...] = own
        fold(result, [own if rank == first else rooms[rank] for rank in sent], call.op, dtype)

    def reduce(self, call: Call, raw: Array, dtype: torch.dtype) -> Steps:
        """To the call's root, or else to all."""
        count, size = len(raw) // dtype.itemsize, self._size
        parts = split(raw, [(count + rank) // size * dtype.itemsize for rank in range(size)])
        is_receiver = call.root in (None, self._rank)
        own = parts[self._rank] if is_receiver else np.empty_like(parts[self._rank])
        yield from self.reduce_scatter(call, own, parts, dtype)
        receivers = range(size) if call.root is None else [call.root]
        yield from self._move(dict.fromkeys(receivers, own), parts if is_receiver else {})

    def sum_sparse(self, call: Call, tensor: torch.Tensor) -> Steps:
        mine, everyone, staging = tensor.detach().cpu().coalesce(), range(self._size), Staging()
        counts, gathered = np.full((self._size, 1), len(mine.values())), []
        rooms = dict(enumerate(counts.view(np.uint8)))
        yield from self.exchange(call, dict.fromkeys(everyone, rooms[self._rank]), rooms)
        for own in (mine.indices().t(), mine.values()):
            gathered.append(whole := own.new_empty(int(counts.sum()), *own.shape[1:]))
            rooms = dict(enumerate(map(staging.room, whole.split(counts[:, 0].tolist()))))
            yield from self.exchange(call, dict.fromkeys(everyone, staging.read(own)), rooms)
        indices, values = gathered
        total = torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=False)
        with torch.no_grad():  # not detach(), through which a sparse tensor stays as it is
            tensor.copy_(total.coalesce().to(tensor.device))

    def _move(self, sent: Parts, rooms: Parts) -> Steps:
        is_done = self.comm.exchange(sent, rooms) if self.comm else None
        if self._rank in rooms:
            rooms[self._rank][...] = sent[self._rank]
        yield is_done

    def _raise_mismatch(self, call: Call, sent: Parts, rooms: Parts) -> Steps:
        text = f"{self._whereabouts()} called {call}"
        for what, parts in (("sends", sent), ("expects", rooms)):
            sizes = {rank: len(raw) for rank, raw in parts.items() if rank != self._rank}
            text += f", {what} the bytes {sizes}" if sizes else ""
        own = np.frombuffer(text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES), np.uint8)
        texts = np.empty((self._size, _TEXT_BYTES), np.uint8)
        yield from self._move(dict.fromkeys(range(self._size), own), dict(enumerate(texts)))
        lines = "\n".join(f"  {each.tobytes().decode(errors='replace').strip()}" for each in texts)
        error = psvar.MismatchError(
            "the ranks of a process group must make the same calls in the same order, with the "
            f"same op, root, dtype and sizes. But:\n{lines}\n{wording.UNDER_DDP}"
        )
        raise echo_if(self._rank > 0, error)
