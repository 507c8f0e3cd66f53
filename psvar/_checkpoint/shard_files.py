"""What a server writes of its shards: each one whole, or a patch with the rows that have changed.

A patch names slots and not keys, so it holds deletes and evictions too. Large tables lie in a file
apart, which the loop's later checkpoints link to. Once there is too much to link to, the patches
are merged: the tables are written whole again.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from psvar._checkpoint import tensors
from psvar._checkpoint.local_shards import LocalShard, RowSet, VariableShard
from psvar._checkpoint.manifest import (
    KEYS,
    TABLE,
    VALUES,
    Manifest,
    Patch,
    Piece,
    ShardFile,
    Stretch,
)
from psvar._checkpoint.tensors import Tensor

_LEAST_BYTES_APART = 1 << 20  # a smaller table is written as quickly as it is linked
MOST_GROWTH = 1.4  # of a checkpoint over one with no patch, which bounds the disk and a load
_MOST_FILES = 64

Key = tuple[str, bool]  # a shard's name, and whether these are its candidates
Write = Callable[[Sequence[Tensor], bool], tuple[ShardFile, dict[str, Stretch]]]  # apart or not


class Written(NamedTuple):
    """One server's share of a checkpoint. Its pieces count `all_files` from 0."""

    files: tuple[ShardFile, ...] = ()  # those apart
    pieces: Mapping[Key, Piece] = {}
    updates: Mapping[str, int] = {}
    with_nan: frozenset[str] = frozenset()
    main_file: ShardFile | None = None  # with all else

    @property
    def all_files(self) -> list[ShardFile]:
        return [*self.files, *filter(None, [self.main_file])]


class ShardFiles:
    def __init__(self, shards: Mapping[str, LocalShard], last: Written | None) -> None:
        """`last` is what the loop's previous save has written, and None for a save by hand."""
        self._parts: dict[Key, VariableShard | RowSet] = {
            (name, is_waiting): part
            for name, shard in shards.items()
            for is_waiting, part in ((False, shard.contents), (True, shard.candidates))
            if part and part.size
        }
        self._places = {key: (part.start, part.size) for key, part in self._parts.items()}
        self._updates = {name: shard.updates for name, shard in shards.items()}
        self._whole = {key: part.tensors() for key, part in self._parts.items()}
        self._apart = {key: part for key, part in self._parts.items() if isinstance(part, RowSet)}
        if last is None or _nbytes(map(self._whole.__getitem__, self._apart)) < _LEAST_BYTES_APART:
            self._apart = {}
        self.whole_bytes = _nbytes(self._whole.values())
        self._last = last or Written()
        self.patches: dict[Key, dict[str, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return _nbytes((self._whole | self.patches).values())

    def find_changes(self) -> None:
        """It clears the rows' marks, so a save that fails from here on leaves nothing to patch."""
        linkable = self._last.files
        for key, rows in self._apart.items():
            patch, earlier = rows.tensors(rows.take_changed()), self._last.pieces.get(key)
            is_small = 2 * _nbytes([patch]) <= _nbytes([self._whole[key]])
            if earlier and earlier.file < len(linkable) and is_small:
                self.patches[key] = patch
        new = _nbytes(self.patches.get(key, self._whole[key]) for key in self._apart)
        room = MOST_GROWTH * _nbytes(map(self._whole.__getitem__, self._apart))
        if len(linkable) >= _MOST_FILES or new + sum(file.nbytes for file in linkable) > room:
            self.patches.clear()

    def copy(self) -> None:
        for by_role in (self._whole | self.patches).values():
            by_role.update({role: tensor.copied() for role, tensor in by_role.items()})

    def write(self, write: Write) -> Written:
        files = list(self._last.files if self.patches else ())
        with_nan = {name for name, _ in self.patches} & self._last.with_nan
        pieces = {key: self._last.pieces[key] for key in self.patches}
        chosen = {
            key: by_role
            for key, by_role in (self._whole | self.patches).items()
            if key not in pieces or _nbytes([by_role]) or pieces[key].rows != self._places[key][1]
        }
        for is_apart in True, False:
            own = {key: each for key, each in chosen.items() if (key in self._apart) == is_apart}
            if is_apart and not own:
                continue
            arrays = [
                each.finding_nan(partial(with_nan.add, name)) if role == VALUES else each
                for (name, _), by_role in own.items()
                for role, each in by_role.items()
            ]
            file, where = write(arrays, is_apart)
            for key, by_role in own.items():
                (start, size), count = self._places[key], next(iter(by_role.values())).shape[0]
                stretches = {role: where[each.name] for role, each in by_role.items()}
                if old := pieces.get(key):
                    patch = Patch(len(files), size, count, stretches)
                    pieces[key] = old._replace(patches=(*old.patches, patch))
                else:
                    pieces[key] = Piece(len(files), start, size, stretches)
            files.append(file)
        return Written(tuple(files[:-1]), pieces, self._updates, frozenset(with_nan), files[-1])


def as_loaded(shards: Mapping[str, LocalShard], saved: Manifest, with_nan: set[str]) -> Written:
    """Lets a resumed loop patch what it has just loaded, where the rows have their old slots."""
    numbers: dict[int, int] = {}
    pieces = {}
    for entry in saved.entries:
        shard = shards.get(entry.name)
        if not (shard and isinstance(rows := shard.contents, RowSet)):
            continue
        if not shard.shares_state_with(entry) or entry.evict != shard.entry.evict:
            continue
        keys = rows.size, tensors.checksum(rows.tensors()[KEYS])
        for piece in entry.pieces:
            is_in_order = entry.kind == TABLE or not piece.patches
            if is_in_order and (piece.size, piece.arrays[KEYS].crc32) == keys:
                rows.take_changed()
                pieces[entry.name, False] = piece.renumbered(
                    lambda file: numbers.setdefault(file, len(numbers))
                )
    return Written(tuple(saved.files[each] for each in numbers), pieces, {}, frozenset(with_nan))


def _nbytes(parts: Iterable[Mapping[str, Tensor]]) -> int:
    return sum(tensor.nbytes for by_role in parts for tensor in by_role.values())
