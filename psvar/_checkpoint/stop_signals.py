"""A job with a resumable loop saves and stops on SIGUSR1, and on SIGTERM within a time limit."""

import _thread
import os
import signal
import time
from typing import Any

from psvar._runtime.options import grace_seconds
from psvar._transport import notices
from psvar._transport.early_signal import is_main_thread


class StopSignals:
    def __init__(self, saves: bool) -> None:
        """Not `saves` on an observer, which listens without knowing whether the job resumes."""
        self.have_come = False
        self._saves = saves
        self._previous: dict[int, Any] = {}
        self._grace = grace_seconds(os.environ)
        self._is_counting = self._is_overdue = False

    def listen(self) -> None:
        """Python lets only the main thread do this. A program's own SIGTERM handler stays."""
        if self._previous or not is_main_thread():
            return
        self._previous[signal.SIGUSR1] = (
            signal.signal(signal.SIGUSR1, self._on_usr1) or signal.SIG_DFL
        )
        found = signal.getsignal(signal.SIGTERM)
        if found == signal.SIG_DFL or getattr(found, "__module__", "").startswith("psvar."):
            self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_term)
        if self._saves:
            notices.send(notices.SAVES_ON_SIGNAL)

    def close(self) -> None:
        """From here on SIGUSR1 does nothing, rather than end a program that is nearly done."""
        if self._previous:
            notices.send(notices.SAVES_NO_MORE)
        if not is_main_thread():
            return
        if signal.getsignal(signal.SIGUSR1) == self._on_usr1:
            previous = self._previous[signal.SIGUSR1]
            signal.signal(
                signal.SIGUSR1, (lambda *_: None) if previous == signal.SIG_DFL else previous
            )
        if signal.getsignal(signal.SIGTERM) == self._on_term:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_usr1(self, number: int, frame: object) -> None:
        self.have_come = True
        if callable(previous := self._previous[number]):
            previous(number, frame)

    def _on_term(self, number: int, _frame: object) -> None:
        self.have_come = True
        if self._is_overdue:
            os.write(2, f"psvar: no save has ended within {self._grace:g} s of SIGTERM.\n".encode())
            signal.signal(number, self._previous[number])
            signal.raise_signal(number)
        elif not self._is_counting:
            self._is_counting = True
            _thread.start_new_thread(self._end_after_grace, ())  # `threading` takes locks

    def _end_after_grace(self) -> None:
        time.sleep(self._grace)
        self._is_overdue = True
        os.kill(os.getpid(), signal.SIGTERM)


def _end_child_at_once() -> None:
    """A forked child saves nothing, and its parent may be waiting for SIGTERM to end it."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_end_child_at_once)
