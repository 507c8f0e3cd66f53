"""Reads a checkpoint's files, and checks them against the manifest."""

import contextlib
import io
import math
import os
import resource
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psvar._checkpoint import manifest, series, tensors
from psvar._checkpoint.manifest import DamagedError, Entry, Manifest, Piece, Stretch
from psvar._data.dtypes import Array
from psvar._errors import CheckpointError, Error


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
        crc, checksum, size = 0, tensors.crc32(), size or tensors.BLOCK_BYTES
        room = np.empty(min(size, stretch.nbytes), np.uint8) if out is None else tensors.raw(out)
        for start in range(0, stretch.nbytes, size):
            block = room[0 if out is None else start :][: min(size, stretch.nbytes - start)]
            self.read_into(stretch.offset + start, block)
            crc = checksum(block, crc)
            yield block
        if crc != stretch.crc32:
            raise DamagedError(f"{self._path} has been altered: {what} fails its checksum.")

    def check(self, stretch: Stretch, what: str, out: Array | None = None) -> None:
        for _ in self.blocks(stretch, what, out):
            pass

    def check_piece(self, entry: Entry, piece: Piece) -> None:
        for role in entry.columns():
            for block in self.blocks(piece.arrays[role], entry.label):
                if role == manifest.KEYS:
                    self.check_keys(entry, block.view(np.uint64))

    def check_keys(self, entry: Entry, keys: Array) -> None:
        if entry.kind == manifest.TABLE and len(keys) and int(keys.max()) >= entry.shape[0]:
            raise DamagedError(f"{self._path} has been altered: {entry.label} has a bad row.")


class Source:
    def __init__(self, folder: Path, contents: Manifest) -> None:
        self.folder = folder
        self.manifest = contents
        self._held: dict[int, int] = {}  # descriptors, by the file's number
        self.pieces: list[list[tuple[Entry, Piece]]] = [[] for _ in contents.files]
        self.candidates: list[list[tuple[Entry, Piece]]] = [[] for _ in contents.files]
        for entry in contents.entries:
            for piece in entry.pieces:
                self.pieces[piece.file].append((entry, piece))
            for piece in entry.candidates:
                self.candidates[piece.file].append((entry, piece))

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

    def verify(self, numbers: Iterable[int], on_block: Callable[[], None] = lambda: None) -> None:
        for number in numbers:
            with self.shard(number, on_block) as reader:
                reader.check(self.manifest.files[number].header, "its header")
                for entry, piece in self.pieces[number]:
                    reader.check_piece(entry, piece)
                for entry, piece in self.candidates[number]:
                    for role in manifest.CANDIDATE_COLUMNS:
                        reader.check(piece.arrays[role], entry.label)
