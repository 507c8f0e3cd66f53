"""Gathers what it can of the ranks' timelines, when the job fails or is terminated.

By then any rank may be frozen or gone, and the script's thread may be anywhere. So a thread on each
rank listens for the alarm, and nobody waits for longer than a launcher might.
"""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from psvar._transport.early_signal import is_main_thread

_ALARM, _CONTRIBUTION, _DONE = 1, 2, 3  # tags beside the wire's own
_LISTEN_SECONDS = 0.05
_LOOK_SECONDS = 0.002
# Open MPI's launcher kills the ranks a second after it has asked them to end.
_GATHER_SECONDS = 0.5
_LONGEST_SECONDS = 5.0


class Salvage:
    def __init__(
        self,
        comm: Any,
        rank: int,
        collector: int,
        own: Callable[[], Any],
        report: Callable[[Mapping[int, Any]], None],
    ) -> None:
        """The collector calls `report` with what `own` has given on the ranks that answer."""
        self.has_begun = False
        self._comm, self._rank, self._collector = comm, rank, collector
        self._others = [other for other in range(comm.size) if other != rank] if comm else []
        self._own, self._report = own, report
        self._sends: list[Any] = []
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="psvar-salvage", daemon=True)
        self._thread.start()
        if is_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_signal)

    def run(self) -> None:
        """Returns once the collector is done, or has had its time."""
        self.has_begun = True
        self.close()

    def close(self) -> None:
        self._wake.set()
        self._thread.join(_LONGEST_SECONDS)
        if is_main_thread() and signal.getsignal(signal.SIGTERM) == self._on_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_signal(self, number: int, _frame: object) -> None:
        self.run()
        signal.raise_signal(number)

    def _listen(self) -> None:
        with contextlib.suppress(Exception):  # MPI may have lost a rank, or have been ended
            while not self._wake.wait(_LISTEN_SECONDS):
                if self._hears_alarm():
                    self.has_begun = True
                    break
            if self.has_begun:
                self._collect() if self._rank == self._collector else self._contribute()

    def _hears_alarm(self) -> bool:
        """Rank by rank, as a probe for any fails once one has died."""
        for rank in self._others if self._rank == self._collector else [self._collector]:
            with contextlib.suppress(RuntimeError):
                if self._comm.Iprobe(rank, _ALARM):
                    return True
        return False

    def _contribute(self) -> None:
        self._send(self._collector, _ALARM)
        self._send(self._collector, _CONTRIBUTION, self._own())
        end = time.monotonic() + _LONGEST_SECONDS
        while not self._comm.Iprobe(self._collector, _DONE) and time.monotonic() < end:
            time.sleep(_LOOK_SECONDS)

    def _collect(self) -> None:
        for rank in self._others:
            self._send(rank, _ALARM)
        arriving: dict[int, Any] = {}
        heard, end = {self._rank: self._own()}, time.monotonic() + _GATHER_SECONDS
        while len(heard) <= len(self._others) and time.monotonic() < end:
            for rank in set(self._others) - heard.keys():
                with contextlib.suppress(RuntimeError):  # that rank has died
                    if rank not in arriving and (match := self._comm.improbe(rank, _CONTRIBUTION)):
                        arriving[rank] = match.irecv()
                    if rank in arriving and (tested := arriving[rank].test())[0]:
                        heard[rank] = tested[1]
            time.sleep(_LOOK_SECONDS)
        self._sends += arriving.values()  # MPI may still use their buffers
        self._report(heard)
        for rank in self._others:
            self._send(rank, _DONE)

    def _send(self, rank: int, tag: int, value: object = None) -> None:
        with contextlib.suppress(RuntimeError):  # that rank has died
            self._sends.append(self._comm.isend(value, rank, tag))
