"""Lets one saver at a time into a checkpoint's folder, as two would clear each other's files.

The lock is a POSIX record lock on a regular file. NFS and Lustre hold that across hosts, but keep
a lock on a directory to one host. It ends with its process, and a forked child does not inherit it
as it would an flock, so a data loader that outlives a killed job blocks nothing.
"""

import contextlib
import errno
import fcntl
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from psvar._errors import CheckpointError
from psvar._runtime import process

NAME = "psvar.lock"
OF_LOOP = "psvar-loop.lock"  # in the folder of a series, for as long as its loop runs

# The job before a restart may still be ending, and NFS keeps a dead host's lock for 90 s.
_RESTART_SECONDS = 120
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
_TAKEN = (errno.EAGAIN, errno.EACCES)
_REMOVED = (errno.ENOENT, errno.ESTALE)

# By process, device, inode and name. The process id keeps a forked child from inheriting a claim.
_claims: dict[tuple[int, int, int, str], object] = {}


@contextlib.contextmanager
def locked(folder: Path, name: str = NAME) -> Iterator[None]:
    """Raises CheckpointError if another saver has the folder. The file is gone afterwards."""
    path = folder / name
    with _claimed_in_this_process(folder, name), contextlib.ExitStack() as stack:
        is_restart = os.environ.get("PSVAR_RESTART_COUNT", "0") != "0"
        deadline = time.monotonic() + _RESTART_SECONDS * is_restart
        while True:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, descriptor)
            if _acquire(descriptor, path):
                break
            if time.monotonic() >= deadline:
                raise CheckpointError(
                    f"another job is saving to {folder}. Give each job a path of its own. If that "
                    f"job's host has crashed, delete {path}."
                )
            stack.close()
            time.sleep(0.1)
        owner = os.getpid()
        with contextlib.suppress(OSError):
            # If this job is killed, whoever may write to the folder can take the file over.
            os.fchmod(descriptor, folder.stat().st_mode & 0o666)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if os.getpid() == owner and _is_at(descriptor, path):  # and no forked child
                    path.unlink()


@contextlib.contextmanager
def _claimed_in_this_process(folder: Path, name: str) -> Iterator[None]:
    """A process's record locks never conflict, and closing a second descriptor would end them."""
    status, claim = folder.stat(), object()
    key = os.getpid(), status.st_dev, status.st_ino, name
    if _claims.setdefault(key, claim) is not claim:
        raise CheckpointError(
            f"another job is saving to {folder}, from this same process. Give each job a path of "
            "its own."
        )
    try:
        yield
    finally:
        del _claims[key]


def _acquire(descriptor: int, path: Path) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return _is_at(descriptor, path)  # its last holder may have removed it since it was opened
    except OSError as error:
        if error.errno in (*_TAKEN, *_REMOVED):
            return False
        if error.errno not in _NO_LOCKS:
            raise
        _warn_once_of_no_locks(error.strerror)
        return True


def _is_at(descriptor: int, path: Path) -> bool:
    return os.path.samestat(os.fstat(descriptor), path.stat())


@functools.cache
def _warn_once_of_no_locks(cause: str | None) -> None:
    process.warn(
        f"the checkpoint's file system has no locks ({cause}), so psvar cannot keep another job "
        "from saving to the same path. Give each job a path of its own."
    )
