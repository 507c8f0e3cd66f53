"""A group's memory: a file that the ranks of a host share, or one rank's own."""

import os
import platform
import secrets
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.memory import Lock
from psvar._transport import free_memory, linux, mapping
from psvar._transport.spin_locks import LOCK_BYTES, SpinLocks

Address = tuple[int, int, str]  # process, file descriptor, the file's name


class PrivateMemory:
    """For a group of one rank, whose threads already take turns."""

    needs_fence = False

    def map(self, offset: int, nbytes: int) -> Array:
        return np.zeros(nbytes, np.uint8)

    def cells(self, offset: int, count: int) -> tuple[Any, Any]:
        raw = self.map(offset, 8 * count).data
        return raw.cast("B").cast("q"), raw.cast("B").cast("d")

    def fence(self) -> None:
        pass

    def available(self) -> float:
        return min(free_memory.available(), free_memory.address_space_left())

    def use_huge_pages(self, array: Array, start: int, stop: int) -> None:
        mapping.collapse(array, start, stop)

    def lock(self, keys: Iterable[int]) -> Lock:
        return Lock()

    def close(self) -> None:
        pass


class SharedMemory(PrivateMemory):
    """A memfd. The size of /dev/shm does not limit it, and it ends with its last user."""

    # Only these processors show writes in the order made, and read in order too.
    needs_fence = platform.machine() not in ("x86_64", "AMD64")

    def __init__(self, descriptor: int, name: str, is_new: bool) -> None:
        """Raises OSError where a sandbox refuses one of the calls that are needed later."""
        self._close_file = weakref.finalize(self, os.close, descriptor)
        self._close_file.atexit = False  # the job's own exit handler may still need it
        self._descriptor = descriptor
        self.address: Address = (os.getpid(), descriptor, name)
        self.map(0, 1)
        self._locks: SpinLocks | None = SpinLocks(descriptor, is_new)

    @classmethod
    def create(cls) -> "SharedMemory":
        name = f"psvar-{secrets.token_hex(16)}"
        return cls(linux.memfd_create(name), name, is_new=True)

    @classmethod
    def open(cls, address: Address) -> "SharedMemory":
        process, descriptor, name = address
        path = f"/proc/{process}/fd/{descriptor}"
        if name not in os.readlink(path):
            raise OSError(f"{path} is another file here, as in a container of its own")
        return cls(os.open(path, os.O_RDWR), name, is_new=False)

    def map(self, offset: int, nbytes: int) -> Array:
        offset += LOCK_BYTES
        # Unlike ftruncate, this never shrinks a file that another rank has grown further.
        os.posix_fallocate(self._descriptor, offset + nbytes - 1, 1)
        return mapping.map_shared(self._descriptor, offset, nbytes)

    def fence(self) -> None:
        assert self._locks, "the memory is closed"
        self._locks.fence()

    def lock(self, keys: Iterable[int]) -> Lock:
        assert self._locks, "the memory is closed"
        return self._locks.lock(keys)

    def close(self) -> None:
        self._locks = None  # any mapping keeps the whole file
        self._descriptor = -1  # its number may go to one of the user's files
        self._close_file()
