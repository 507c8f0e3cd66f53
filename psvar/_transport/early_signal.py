"""Sees to it that a SIGUSR1 is not lost before the program listens for it.

As it starts, MPICH takes that signal for itself, and then only calls the handler that it has found.
With none, a scheduler's one warning would do nothing between `init` and a resumable loop.
"""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable

_LOOK_SECONDS = 0.02
_is_kept = threading.Lock()


def is_main_thread() -> bool:
    """Python lets no other set a signal's handler."""
    return threading.current_thread() is threading.main_thread()


def stay_fatal() -> None:
    """While MPI starts, there is nothing to save yet."""
    _take_unless_taken(_die)


def keep() -> None:
    """Repeats the signal once the program has a handler, which some ranks may never have."""
    _take_unless_taken(_on_signal)


def _take_unless_taken(handler: Callable[[int, object], None]) -> None:
    if is_main_thread() and signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, _die):
        signal.signal(signal.SIGUSR1, handler)


def _die(number: int, _frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _on_signal(_number: int, _frame: object) -> None:
    is_chained = signal.getsignal(signal.SIGUSR1) is not _on_signal  # by the handler that followed
    if not is_chained and _is_kept.acquire(blocking=False):
        _thread.start_new_thread(_repeat_for_next_handler, ())  # `threading` takes locks


def _repeat_for_next_handler() -> None:
    while signal.getsignal(signal.SIGUSR1) is _on_signal:
        time.sleep(_LOOK_SECONDS)
    _is_kept.release()
    os.kill(os.getpid(), signal.SIGUSR1)
