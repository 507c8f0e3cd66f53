"""Replaces a file so that it is whole at every moment, and no more readable than it was."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def create_like(path: Path, old: Path, buffering: int = -1) -> BinaryIO:
    """A new file, with the group and permissions of `old` if that exists. It follows no link."""
    try:
        status = old.stat()
    except FileNotFoundError:
        return open(path, "xb", buffering)
    # Private at first, as whoever opened it now could read all that is written later.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    mode = status.st_mode & 0o777
    try:
        os.fchown(descriptor, -1, status.st_gid)
    except OSError:  # so another group must not get that one's rights
        mode &= ~0o070
    with contextlib.suppress(OSError):  # some file systems have no permissions
        os.fchmod(descriptor, mode)
    return open(descriptor, "wb", buffering)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` at the end, unless there is an exception."""
    unfinished = path.with_name(f"psvar-{secrets.token_hex(8)}.unfinished")
    try:
        with create_like(unfinished, path) as file:
            yield file
        os.replace(unfinished, path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()
