"""Changes a checkpoint's folder so that it holds the old checkpoint or the new at every moment.

New shards get new names, and the renaming of the manifest switches from one set to the other.
"""

import contextlib
import errno
import io
import json
import os
import secrets
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from psvar._checkpoint import manifest
from psvar._checkpoint.lock import locked
from psvar._checkpoint.manifest import OWN_FILE, DamagedError, ShardFile
from psvar._checkpoint.replacing import create_like
from psvar._data.network import Buffer
from psvar._errors import CheckpointError

_WRITE_BACK_BYTES = 16 << 20


def shard_name(token: str, number: int) -> str:
    return f"psvar-{token}-{number:05}.safetensors"


def pending_name(token: str) -> str:
    """The new manifest until it is renamed. Who can see it can see the folder."""
    return f"psvar-{token}.pending"


def own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if OWN_FILE.fullmatch(path.name)]


class NewFile:
    def __init__(self, path: Path, like: Path) -> None:
        """It gets the permissions of the file `like`, if that exists."""
        self._file = create_like(path, like, buffering=0)
        self._written = self._written_back = 0

    def write(self, data: Buffer) -> None:
        rest = memoryview(data)
        self._written += len(rest)
        while rest:
            rest = rest[self._file.write(rest) :]
        if self._written - self._written_back >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk now, and leaves little for fsync to wait for.
            os.posix_fadvise(self._file.fileno(), self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = self._written

    def finish(self) -> None:
        os.fsync(self._file.fileno())
        self._file.close()

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class Draft:
    """A save under way, on the rank that has the folder."""

    def __init__(self, folder: Path, follows: Path | None = None) -> None:
        """It is no more readable than the checkpoint that it replaces, or `follows` in a series."""
        self.folder = folder
        self._follows = follows
        self.token = secrets.token_hex(16)
        self._held = contextlib.ExitStack()
        self._new_folders: list[Path] = []
        self._pending: NewFile | None = None
        self._taken_over: list[Path] = []
        self._is_committed = False

    def begin(self) -> None:
        self._new_folders = _missing(self.folder)
        make_folder(self.folder)
        self._held.enter_context(locked(self.folder))
        in_use = _files_in_use(self.folder)
        old = self.folder
        if self._follows and self._new_folders:
            old = self._follows
            with contextlib.suppress(OSError):
                self.folder.chmod(old.stat().st_mode & 0o7777 | 0o700)
        self._pending = NewFile(self.folder / pending_name(self.token), _most_private_file(old))
        if in_use is not None:
            _remove_all_but(self.folder, {*in_use, pending_name(self.token)})

    def take_over(self, source: Path, files: Iterable[ShardFile]) -> bool:
        """Those that earlier saves have written. Returns False if it had to copy any."""
        has_links = True
        for file in (each for each in files if self.token not in each.name):
            old, new = source / file.name, self.folder / file.name
            if old.stat().st_size != file.nbytes:
                raise CheckpointError(f"{old}, which this save builds on, is cut or altered.")
            if new.exists() and new.samefile(old):
                continue
            new.unlink(missing_ok=True)  # a copy, in a checkpoint that was passed over as damaged
            self._taken_over.append(new)
            try:
                os.link(old, new)
            except OSError:
                has_links = False
                with old.open("rb") as original, create_like(new, old) as copy:
                    shutil.copyfileobj(original, copy)
                    copy.flush()
                    os.fsync(copy.fileno())
        return has_links

    def commit(self, new: manifest.Manifest) -> None:
        assert self._pending is not None
        try:
            self._pending.write(manifest.dump(new))
            self._pending.finish()
            flush_folder(self.folder)  # the shards' names last before anything refers to them
            os.replace(self.folder / pending_name(self.token), self.folder / manifest.NAME)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
            # Where a mount keeps locks to one host, this is how a second job shows.
            raise CheckpointError(
                f"the files of this save were removed from {self.folder}, perhaps because another "
                "job is saving there. Give each job a path of its own."
            ) from None
        self._is_committed = True
        flush_folder(self.folder)
        _remove_all_but(self.folder, {file.name for file in new.files})

    def close(self) -> None:
        """Takes back what a failed save has written."""
        if self._pending and not self._is_committed:
            self._pending.abandon()
            with contextlib.suppress(OSError):
                own = [path for path in own_files(self.folder) if self.token in path.name]
                _remove(own + self._taken_over)
        self._held.close()
        if not self._is_committed:
            _remove_if_empty(self._new_folders)


def remove_checkpoint(folder: Path) -> None:
    """If this is cut short, the folder looks like that of an unfinished save."""
    with locked(folder):
        _files_in_use(folder)
        with contextlib.suppress(FileNotFoundError):
            os.replace(folder / manifest.NAME, folder / pending_name(secrets.token_hex(16)))
        _remove(own_files(folder))
    _remove_if_empty([folder])


def make_folder(folder: Path) -> None:
    missing = _missing(folder)
    if not missing and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file, and a checkpoint is a folder. Use a new path.")
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # which some network mounts answer
            raise
    finally:
        os.close(descriptor)


def _most_private_file(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        files = [folder / manifest.NAME, *own_files(folder)]
        return min(files, key=lambda path: (path.stat().st_mode & 0o077).bit_count())
    return folder / manifest.NAME


def _missing(folder: Path) -> list[Path]:
    """The folders on this path that do not exist, the innermost first."""
    return [path for path in (folder, *folder.parents) if not os.path.exists(path)]


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _files_in_use(folder: Path) -> set[str] | None:
    """Those of the standing checkpoint; None if it is damaged. Refuses a stranger's manifest."""
    path = folder / manifest.NAME
    if not os.path.lexists(path):
        return set()
    if path.is_file():
        try:
            with io.FileIO(path) as file:
                data = manifest.read(file)
            if json.loads(data)["format"] == manifest.FORMAT:
                return {match[0] for match in OWN_FILE.finditer(data.decode(errors="replace"))}
        except (LookupError, TypeError):
            pass
        except (ValueError, RecursionError, DamagedError):
            if own_files(folder):
                return None
    raise CheckpointError(
        f"{path} was not written by psvar, which will not replace it. Save to another folder."
    )


def _remove_all_but(folder: Path, names: Collection[str]) -> None:
    _remove([path for path in own_files(folder) if path.name not in names])


def _remove(paths: list[Path]) -> None:
    # The pending file goes last, as it marks the others as unfinished.
    for path in sorted(paths, key=lambda path: path.suffix == ".pending"):
        with contextlib.suppress(OSError):
            path.unlink()
