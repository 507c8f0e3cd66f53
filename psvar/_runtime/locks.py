"""A lock that `with` gives back, wherever a signal handler raises."""

import _thread
import sys
import threading
from typing import Any

new_lock: Any = threading.Lock

if sys.version_info >= (3, 14):
    # Python 3.14 runs signal handlers between an `__enter__` in C and the block that it guards.
    class _Lock(_thread.RLock):
        def __enter__(self) -> bool:
            try:
                return self.acquire()
            except BaseException:
                if self._is_owned():
                    self.release()
                raise

    new_lock = _Lock
