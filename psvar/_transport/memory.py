"""An island's memory: a file that the ranks of a host share, or one rank's own."""

import contextlib
import errno
import fcntl
import mmap
import os
import secrets
import weakref

import numpy as np

from psvar._store.dtypes import Array
from psvar._transport import huge_pages

Address = tuple[int, int, str]  # process, file descriptor, the file's name
_TRY = fcntl.LOCK_EX | fcntl.LOCK_NB


class PrivateMemory:
    """For an island of one rank, whose threads already take turns."""

    def map(self, offset: int, nbytes: int) -> Array:
        return np.zeros(nbytes, np.uint8)

    def use_huge_pages(self, array: Array, start: int, stop: int) -> None:
        pass  # numpy has asked for them

    def try_lock(self, offset: int, nbytes: int) -> bool:
        return True

    def unlock(self, offset: int, nbytes: int) -> None:
        pass

    def close(self) -> None:
        pass


class SharedMemory:
    """A memfd. The size of /dev/shm does not limit it, and it ends with its last user."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.close = weakref.finalize(self, os.close, descriptor)
        self.close.atexit = False  # the job's own exit handler may still need it
        self._descriptor = descriptor
        self.address: Address = (os.getpid(), descriptor, name)

    @classmethod
    def create(cls) -> "SharedMemory | None":
        name = f"psvar-{secrets.token_hex(16)}"
        with contextlib.suppress(AttributeError, OSError):  # memfd is Linux's own
            return cls(os.memfd_create(name), name)._if_usable()
        return None

    @classmethod
    def open(cls, address: Address) -> "SharedMemory | None":
        process, descriptor, name = address
        path = f"/proc/{process}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            # In another container the same path may lead to an unrelated file.
            if name in os.readlink(path):
                return cls(os.open(path, os.O_RDWR), name)._if_usable()
        return None

    def _if_usable(self) -> "SharedMemory":
        """Raises OSError where a sandbox refuses one of the calls that are needed later."""
        self.map(0, 1)
        if self.try_lock(0, 1):
            self.unlock(0, 1)
        return self

    def map(self, offset: int, nbytes: int) -> Array:
        # Unlike ftruncate, this never shrinks a file that another rank has grown further.
        os.posix_fallocate(self._descriptor, offset + nbytes - 1, 1)
        if nbytes >= huge_pages.HUGE_PAGE:
            aligned = huge_pages.map_aligned(self._descriptor, offset, nbytes)
            if aligned is not None:
                return aligned
        return np.frombuffer(mmap.mmap(self._descriptor, nbytes, offset=offset), np.uint8)

    def use_huge_pages(self, array: Array, start: int, stop: int) -> None:
        huge_pages.collapse(array, start, stop)

    def try_lock(self, offset: int, nbytes: int) -> bool:
        """The kernel frees the lock if its holder dies. It keeps out other processes only."""
        try:
            fcntl.lockf(self._descriptor, _TRY, nbytes, offset)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def unlock(self, offset: int, nbytes: int) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN, nbytes, offset)
