"""The real surroundings of a rank: its time, its user's thread and its log."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from psvar._data.network import Transport
from psvar._errors import StallError
from psvar._protocol.options import Options
from psvar._runtime import sites
from psvar._transport import notices
from psvar._transport.dead_links import DeadLinks

logger = logging.getLogger("psvar")

# A longer gap between two looks at the time means that the process was not running.
_LONGEST_GAP = 5.0
# A wait yields the core for this long after the last message, and then sleeps: for a share of
# the time waited, so that sleeping adds little to any wait, and a long one costs next to nothing.
_YIELD_SECONDS = 0.002
_SLEEP_SHARE = 1 / 16
_LONGEST_SLEEP = 0.004


def pause(quiet_seconds: float) -> None:
    if quiet_seconds < _YIELD_SECONDS:
        os.sched_yield()
    else:
        time.sleep(min(quiet_seconds * _SLEEP_SHARE, _LONGEST_SLEEP))


def warn(text: str) -> None:
    logger.warning("psvar: %s", text)


def await_answer(ask: Callable[[], Any], options: Options, trouble: Callable[[int], str]) -> Any:
    """For a wait that the protocol does not see. `trouble` describes one of so many seconds."""
    began, reports = time.monotonic(), 0
    while not (answer := ask()):
        if (waited := time.monotonic() - began) >= options.timeout:
            raise StallError(f"{trouble(round(waited))} Look for a frozen process or a lost host.")
        if waited >= options.warn_after * 2**reports:
            reports += 1
            warn(trouble(round(waited)))
        pause(waited)
    return answer


class Process:
    def __init__(self, transport: Transport, dead_links: DeadLinks) -> None:
        self._dead_links = dead_links
        self._transport = transport
        self.thread = threading.get_ident()  # the last one to call psvar
        self._looked_at = time.monotonic()
        self._suspended = 0.0
        self.seconds_waited: Callable[[], float] = float  # the driver's, once there is one

    def now(self) -> float:
        """Leaves out the time spent suspended, so that a job that Slurm resumes has not stalled."""
        real = time.monotonic()
        self._suspended += max(real - self._looked_at - _LONGEST_GAP, 0.0)
        self._looked_at = real
        return real - self._suspended

    def site(self) -> str:
        main = threading.main_thread().ident or 0
        return sites.of_thread(self.thread) or sites.of_thread(main) or "the end of the script"

    def cut_off_hosts(self) -> frozenset[str]:
        return self._dead_links.hosts()

    def blame(self, ranks: Sequence[int], cause: str) -> None:
        for rank in ranks:
            if cause == "frozen":
                self._transport.kill(rank)
            else:
                notices.send(cause, str(rank))

    def warn(self, text: str) -> None:
        warn(text)
