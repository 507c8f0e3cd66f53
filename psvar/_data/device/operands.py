"""What a worker brings to a reduction from its device, and the kernels that work on that."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from psvar._data.device.backend import DeviceArray
from psvar._data.device.buckets import Bucket, end_to_end
from psvar._data.device.rings import Rings
from psvar._data.dtypes import Array, dtype_named
from psvar._data.network import Pending
from psvar._protocol.calls import ArraySpec


class Operand(NamedTuple):
    source: DeviceArray
    target: DeviceArray  # which may be the source
    is_mean: bool = True
    # A variable's last pull. Then its change is summed, and the sum is added to this.
    last: DeviceArray | None = None


class Terms(NamedTuple):
    """Of a sum on the device."""

    weights: dict[int, float]  # of the group's workers that count, by rank and in order
    total_weight: float  # of the job


Kernel = Callable[["DeviceOperands", Bucket, int], None]


class DeviceOperands:
    """Each kernel takes a bucket, and the offset of its room in the rings.

    Without `terms` the host does the arithmetic, and the kernels only copy.
    """

    def __init__(self, rings: Rings, operands: Sequence[Operand], ready: Pending | None) -> None:
        """`ready` marks the user's work that writes the sources."""
        self.rings = rings
        self.terms: Terms | None = None
        self.launched: Pending | None = None
        self._backend = rings.backend
        self._operands = operands
        self._ready = ready
        self._on_host: dict[str, Array] = {}

    def make_room_on_host(self, arrays: Sequence[ArraySpec]) -> dict[int, Array]:
        views: dict[int, Array] = {}
        for (name, _), extents in end_to_end(arrays).items():
            dtype = dtype_named(name)
            whole = self._backend.pinned(extents.stops[-1] * dtype.itemsize).view(dtype)
            places = zip(extents.numbers, extents.starts, extents.stops, strict=True)
            views |= {number: whole[start:stop] for number, start, stop in places}
            self._on_host[name] = whole
        return views

    def launch(self, kernels: Sequence[tuple[Kernel, Bucket, int]]) -> None:
        with self._backend.launching():
            if self.launched is None and self._ready:
                self._backend.follow(self._ready)
            for kernel, bucket, offset in kernels:
                kernel(self, bucket, offset)
            self.launched = self._backend.mark()

    def pack(self, bucket: Bucket, offset: int) -> None:
        weight = self.terms.weights.get(self.rings.rank, 0) if self.terms else 1
        if not weight:
            return
        room = self._room(bucket, offset)
        views = [room[in_bucket] for _, _, in_bucket in bucket.parts]
        sources = [self._operands[number].source[part] for number, part, _ in bucket.parts]
        if lasts := self._lasts(bucket):
            self._backend.subtract(views, sources, lasts)
        else:
            self._backend.copy(views, sources)
        for view in self._means(bucket, room) if weight != 1 else ():
            self._backend.multiply(view, weight)

    def sum(self, bucket: Bucket, offset: int) -> None:
        """This worker's share of the bucket, which no other touches meanwhile in any ring."""
        assert self.terms
        workers, size = self.rings.workers, bucket.stop - bucket.start
        place = workers.index(self.rings.rank)
        share = slice(size * place // len(workers), size * (place + 1) // len(workers))
        if not self.terms.weights or share.start == share.stop:
            return
        rooms = {rank: self._room(bucket, offset, rank)[share] for rank in workers}
        first, *others = self.terms.weights
        total = rooms.pop(first)
        for rank in others:
            self._backend.add([total], [rooms[rank]])
        if not self._on_host:  # which else takes the sum from the first ring alone
            self._backend.copy(list(rooms.values()), [total] * len(rooms))

    def download(self, bucket: Bucket, offset: int) -> None:
        if self.is_sender:
            target = self._on_host[bucket.dtype][bucket.start : bucket.stop]
            self._backend.download(target, self._room(bucket, offset))
            self.rings.bytes_to_host += target.nbytes

    def upload(self, bucket: Bucket, offset: int) -> None:
        source = self._on_host[bucket.dtype][bucket.start : bucket.stop]
        self._backend.upload(self._room(bucket, offset), source)

    def unpack(self, bucket: Bucket, offset: int) -> None:
        room, divisor = self._room(bucket, offset), self.terms.total_weight if self.terms else 1
        for view in self._means(bucket, room) if divisor != 1 else ():
            self._backend.divide(view, divisor)
        results = [room[in_bucket] for _, _, in_bucket in bucket.parts]
        if lasts := self._lasts(bucket):
            self._backend.add(lasts, results)
        targets = [self._operands[number].target[part] for number, part, _ in bucket.parts]
        self._backend.copy(targets, lasts or results)

    @property
    def is_sender(self) -> bool:
        """Whether its ring holds what goes to the host: its own arrays, or the group's sum."""
        return not self.terms or self.rings.rank == next(iter(self.terms.weights), None)

    def _room(self, bucket: Bucket, offset: int, rank: int | None = None) -> DeviceArray:
        nbytes = (bucket.stop - bucket.start) * bucket.itemsize
        rank = self.rings.rank if rank is None else rank
        return self.rings.room(rank, offset, nbytes, bucket.dtype)

    def _lasts(self, bucket: Bucket) -> list[DeviceArray]:
        lasts = ((self._operands[number].last, part) for number, part, _ in bucket.parts)
        return [last[part] for last, part in lasts if last is not None]

    def _means(self, bucket: Bucket, room: DeviceArray) -> list[DeviceArray]:
        parts = [part for number, _, part in bucket.parts if self._operands[number].is_mean]
        return [room] if len(parts) == len(bucket.parts) else [room[part] for part in parts]
