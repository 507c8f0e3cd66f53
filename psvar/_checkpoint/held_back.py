"""What compression holds back on each rank, so that a loop resumes to the same bits.

The saved values already include it. It replaces them only on the layout that saved it.
"""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from psvar._checkpoint.local_shards import LocalShard, VariableShard
from psvar._checkpoint.manifest import VALUES, Entry
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array, dtype_named
from psvar._data.store import Store


class HeldBack:
    def __init__(self, store: Store, shards: Mapping[str, LocalShard]) -> None:
        groups = store.membership.group_of
        self._shards = [
            each
            for each in shards.values()
            if isinstance(each, VariableShard) and each.buffer.feedback and len(set(groups)) > 1
        ]
        places = [
            (store.directory.variables[each.number].spec.compress, each.spans())
            for each in self._shards
        ]
        layout = store.options.mode, groups, store.membership.workers, places
        self.prefix = f"rank{store.rank}:{zlib.crc32(repr(layout).encode()):08x}/"
        self._rank = store.rank

    def tensors(self) -> Iterator[Tensor]:
        """For each role, its spans' arrays end to end, and where those begin and end."""
        for shard in self._shards:
            for role, parts in self._parts(shard).items():
                if arrays := list(parts.values()):
                    name = f"{self.prefix}{shard.number}/{role}"
                    spans = np.array([(start, start + len(part)) for start, part in parts.items()])
                    yield Tensor(name, arrays[0].dtype.name, (sum(map(len, arrays)),), arrays.copy)
                    yield Tensor(f"{name} spans", "int64", spans.shape, [spans].copy)

    def _parts(self, shard: VariableShard) -> dict[str, dict[int, Array]]:
        buffer, feedback = shard.buffer, shard.buffer.feedback
        assert feedback
        starts = [start for _, start, _ in shard.spans()]
        parts = {
            role: {start: held[start] for start in starts if start in held}
            for role, held in feedback.records.items()
        }
        for _, start, stop in shard.spans(self._rank):
            role = "published" if buffer.is_published[start] else VALUES
            parts.setdefault(role, {})[start] = buffer.values[start:stop]
        return parts

    def restore(self, arrays: Mapping[str, tuple[Entry, Array]]) -> int:
        """After a load. Returns the variables that a barrier must flush."""
        mask = 0
        for shard in self._shards:
            buffer, feedback = shard.buffer, shard.buffer.feedback
            assert feedback
            for role in (*feedback.records, "published", VALUES):
                for start, part in _spans(arrays, f"{self.prefix}{shard.number}/{role}"):
                    if role in feedback.records:
                        feedback.records[role][start] = part
                        mask |= 1 << shard.number
                        continue
                    buffer.values[start : start + len(part)] = part
                    buffer.is_published[start] = role == "published"
        return mask


def _spans(arrays: Mapping[str, tuple[Entry, Array]], name: str) -> Iterator[tuple[int, Array]]:
    if name in arrays:
        entry, raw = arrays[name]
        rest = raw.view(dtype_named(entry.dtype))
        for start, stop in arrays[f"{name} spans"][1].view(np.int64).reshape(-1, 2).tolist():
            yield start, rest[: stop - start]
            rest = rest[stop - start :]
