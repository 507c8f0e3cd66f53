"""Open files, and the system calls that a Python for an old C library lacks, as conda's does."""

import contextlib
import ctypes
import errno
import os
import platform
import sys
from pathlib import Path

# Calls since Linux 5.1 have one number on all processors.
PIDFD_SEND_SIGNAL, PIDFD_OPEN, PIDFD_GETFD = 424, 434, 438
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}.get(platform.machine())
_MFD_CLOEXEC = 1


def call(number: int | None, *arguments: int | bytes) -> int:
    if sys.platform != "linux" or number is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    return call(_MEMFD_CREATE, name.encode(), _MFD_CLOEXEC)


def open_files(pid: int | str = "self") -> dict[str, int]:
    """A descriptor for each, by the kernel's name for it. Empty for another user's process."""
    found = {}
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found[os.readlink(path)] = int(path.name)
    return found
