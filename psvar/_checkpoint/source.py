"""Reads a checkpoint's files, and checks them against the manifest."""

import bisect
import contextlib
import io
import math
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from psvar._checkpoint import manifest, series, tensors
from psvar._checkpoint.manifest import DamagedError, Entry, Manifest, Patch, Piece, Stretch
from psvar._data.dtypes import Array
from psvar._errors import CheckpointError, Error

_WINDOW = 1 << 23  # slots, for each of which a reader of patches needs a few bytes


def find(path: Path) -> Path:
    """The newest checkpoint at this path."""
    try:
        return next(iter(newest_first(path)), path)
    except FileNotFoundError:
        raise CheckpointError(f"there is no checkpoint at {path}: no such folder.") from None
    except NotADirectoryError:
        raise CheckpointError(f"{path} is a file. Pass the checkpoint's folder.") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None


def newest_first(path: Path) -> list[Path]:
    """The checkpoints of the series in this folder, and one that was saved to the folder itself."""
    steps = series.finished(path)
    if (path / manifest.NAME).exists():
        step = math.inf  # so that its damage is told
        with contextlib.suppress(CheckpointError):
            step = read_manifest(path).step if steps else 0
        steps.insert(sum(number > step for number, _ in steps), (0, path))
    return [each for _, each in steps]


def read_manifest(folder: Path) -> Manifest:
    with _opened(folder, manifest.NAME) as file:
        return manifest.parse(manifest.read(file), str(folder / manifest.NAME))


@contextlib.contextmanager
def _opened(folder: Path, name: str) -> Iterator[io.FileIO]:
    path = folder / name
    with _telling_errors(path):
        if path.is_symlink() and path.resolve().parent != folder.resolve():
            raise CheckpointError(f"{path} links out of its folder. Put the file itself there.")
        if not path.is_file():  # opening a pipe would wait for ever
            raise DamagedError(f"{path} is missing.")
        with io.FileIO(path) as file:
            yield file


@contextlib.contextmanager
def _telling_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Error:  # which is a RuntimeError, as is a loop of links
        raise
    except PermissionError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from None
    except (OSError, RuntimeError) as error:
        raise DamagedError(f"cannot read {path}: {error}.") from None


class ShardReader:
    """It keeps no position in the file, which threads and forked children may share."""

    def __init__(self, path: Path, descriptor: int, on_block: Callable[[], None]) -> None:
        self.descriptor = descriptor
        self._path = path
        self._on_block = on_block
        self.checksums: dict[int, int] = {}  # of arrays that are read in parts, by how far

    def slot(self, slots: Stretch | None, row: int) -> int:
        """That of a patch's row, or else of a piece's."""
        if slots:
            row = int.from_bytes(os.pread(self.descriptor, 8, slots.offset + 8 * row), "little")
        return row

    def read_into(self, offset: int, out: Array) -> None:
        self._on_block()
        rest = tensors.raw(out).data
        while rest:
            if not (count := os.preadv(self.descriptor, [rest], offset)):
                raise DamagedError(f"{self._path} is cut short.")
            offset, rest = offset + count, rest[count:]

    def blocks(
        self, stretch: Stretch, what: str, out: Array | None = None, size: int = 0
    ) -> Iterator[Array]:
        """Yields the bytes, in `out` or in one buffer, and raises at the end if they are wrong."""
        crc = self.checksums.pop(stretch.offset, 0)
        checksum, size = tensors.crc32(), size or tensors.BLOCK_BYTES
        room = np.empty(min(size, stretch.nbytes), np.uint8) if out is None else tensors.raw(out)
        for start in range(0, stretch.nbytes, size):
            block = room[0 if out is None else start :][: min(size, stretch.nbytes - start)]
            self.read_into(stretch.offset + start, block)
            crc = checksum(block, crc)
            yield block
        if stretch.crc32 == manifest.GOES_ON:
            self.checksums[stretch.offset + stretch.nbytes] = crc
        elif crc != stretch.crc32:
            raise DamagedError(f"{self._path} has been altered: {what} fails its checksum.")

    def check(self, stretch: Stretch, what: str, out: Array | None = None) -> None:
        for _ in self.blocks(stretch, what, out):
            pass

    def check_keys(self, entry: Entry, keys: Array) -> None:
        if entry.kind == manifest.TABLE and len(keys) and int(keys.max()) >= entry.shape[0]:
            raise DamagedError(f"{self._path} has been altered: {entry.label} has a bad row.")


class Source:
    def __init__(self, folder: Path, contents: Manifest) -> None:
        self.folder = folder
        self.manifest = contents
        self._held: dict[int, int] = {}  # descriptors, by the file's number
        # By the file that each begins in, with whether it has candidates.
        self.pieces: list[list[tuple[Entry, Piece, bool]]] = [[] for _ in contents.files]
        for entry in contents.entries:
            for pieces, are_candidates in (entry.pieces, False), (entry.candidates, True):
                for piece in pieces:
                    self.pieces[piece.file].append((entry, piece, are_candidates))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": {}}  # a descriptor means nothing in another process

    def hold_files(self) -> None:
        """Keeps them open, so that they stay readable when a job removes them."""
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2  # the rest is the program's
        for number, file in enumerate(self.manifest.files):
            with self.shard(number) as reader:
                reader.check(file.header, "its header")
                descriptor = os.dup(reader.descriptor)
            if descriptor < most:
                self._held[number] = descriptor
                weakref.finalize(self, os.close, descriptor).atexit = False
            else:
                os.close(descriptor)

    def has(self, number: int) -> bool:
        """Whether this host sees that shard file, whole and readable."""
        with contextlib.suppress(CheckpointError), self.shard(number):
            return True
        return False

    @contextlib.contextmanager
    def shard(
        self, number: int, on_block: Callable[[], None] = lambda: None
    ) -> Iterator[ShardReader]:
        expected = self.manifest.files[number]
        path = self.folder / expected.name
        with contextlib.ExitStack() as stack:
            if (descriptor := self._held.get(number)) is None:
                descriptor = stack.enter_context(_opened(self.folder, expected.name)).fileno()
            stack.enter_context(_telling_errors(path))
            if (nbytes := os.fstat(descriptor).st_size) != expected.nbytes:
                raise DamagedError(
                    f"{path} is cut or altered: it has {nbytes} bytes, not {expected.nbytes}."
                )
            yield ShardReader(path, descriptor, on_block)

    def layers(
        self, entry: Entry, piece: Piece, on_block: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[ShardReader, Piece, Array | None]]:
        """Window by window of its slots: its patches from the newest on, and then itself.

        Each of its rows counts in one. With each comes which those are, or None with no patch.
        """
        if not piece.patches:
            with self.shard(piece.file, on_block) as reader:
                yield reader, piece, None
            return
        layers: list[Piece | Patch] = [*reversed(piece.patches), piece]
        wanted, done, checksums = 0, [0] * len(layers), [dict[int, int]() for _ in layers]
        for start in range(0, max(piece.size, *(each.rows for each in piece.patches)), _WINDOW):
            is_free = np.zeros(_WINDOW, bool)
            is_free[: (wanted := min(max(piece.rows - start, 0), _WINDOW))] = True
            for number, layer in enumerate(layers):
                with self.shard(layer.file, on_block) as reader:
                    reader.checksums = checksums[number]
                    slots, first = layer.arrays.get(manifest.SLOTS), done[number]
                    stop = bisect.bisect_left(
                        range(layer.size), start + _WINDOW, first, key=partial(reader.slot, slots)
                    )
                    if stop == first:
                        continue
                    part, done[number] = manifest.part_of(layer, first, stop), stop
                    counts = is_free[: part.size]
                    if slots:
                        counts = _take(
                            reader.blocks(part.arrays[manifest.SLOTS], entry.label), start, is_free
                        )
                    if (wanted := wanted - int(np.count_nonzero(counts))) < 0:
                        break
                    yield reader, part, counts
            if wanted:
                break
        if wanted or done != [layer.size for layer in layers]:
            raise DamagedError(f"{self.folder} has been altered: {entry.label} lacks rows.")

    def verify(self, numbers: Iterable[int], on_block: Callable[[], None] = lambda: None) -> None:
        """These files' headers, and the pieces that begin in them."""
        for number in numbers:
            with self.shard(number, on_block) as reader:
                reader.check(self.manifest.files[number].header, "its header")
            for entry, piece, are_candidates in self.pieces[number]:
                for reader, layer, _ in self.layers(entry, piece, on_block):
                    for role in manifest.CANDIDATE_COLUMNS if are_candidates else entry.columns():
                        for block in reader.blocks(layer.arrays[role], entry.label):
                            if role == manifest.KEYS:
                                reader.check_keys(entry, block.view(np.uint64))


def _take(slots: Iterable[Array], start: int, is_free: Array) -> Array:
    """Which of them were free, in the window from `start` on."""
    were_free = []
    for block in slots:
        places = (block.view(np.int64) - start).clip(0, len(is_free) - 1)
        were_free.append(is_free[places])
        is_free[places] = False
    return np.concatenate(were_free)
