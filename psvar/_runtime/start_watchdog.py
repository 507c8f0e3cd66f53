"""Explains a long wait in `init`, when the ranks cannot talk to each other yet.

A rank that is in `init` holds an empty, named memfd open. So the ranks of one host can see in
/proc which of their neighbours are missing, with no port and no file left behind.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from psvar._errors import StallError
from psvar._protocol import wording
from psvar._protocol.options import Options
from psvar._runtime import exits, process
from psvar._transport import launcher, library, linux, notices, stuck_launcher

_MARKER = "psvar-in-init"
_LOOK_SECONDS = 0.5
# MPI itself needs time to start. Short limits allow for it, unless a rank is known to be late.
_USUAL_START = 4.0
_LONGEST_START = 15.0


class _Neighbour(NamedTuple):
    parent: int
    rank: int


def _launched_processes() -> dict[int, _Neighbour]:
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            if folder.stat().st_uid != os.getuid():
                continue
            if launch := launcher.detect_in(int(folder.name)):
                parent = stuck_launcher.parent_of(int(folder.name))
                found[int(folder.name)] = _Neighbour(parent, launch.rank)
    return found


def _ranks_in_init() -> dict[int, bool]:
    """For each rank of this launch on this host, whether it is in `init`."""
    processes = _launched_processes()

    def daemon_of(pid: int) -> int:
        rank = processes[pid].rank
        while pid in processes and processes[pid].rank == rank:
            pid = processes[pid].parent
        return pid

    present: dict[int, bool] = {}
    for pid, (_, rank) in processes.items() if os.getpid() in processes else ():
        if daemon_of(pid) == daemon_of(os.getpid()):
            is_in_init = any(_MARKER in name for name in linux.open_files(pid))
            present[rank] = present.get(rank, False) or is_in_init
    return present


class StartWatchdog:
    def __init__(self, options: Options, rank: int, expected: Collection[int] | None) -> None:
        """`rank` and `expected` count as the launcher does. None: all ranks of the launch."""
        self._options = options
        self._rank = rank
        self._expected = expected
        self._began = time.monotonic()
        self._next_look = _LOOK_SECONDS
        self._here = {rank}
        self._reports = 0
        self._marker: int | None = None
        self._has_given_notice = False

    def __enter__(self) -> "StartWatchdog":
        with contextlib.suppress(OSError):
            self._marker = linux.memfd_create(_MARKER)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if self._has_given_notice:
            notices.send(notices.DONE_WAITING)
        # After a stall the marker stays, or the other ranks would take this one for late.
        if self._marker is not None and kind is not StallError:
            os.close(self._marker)

    def check(self) -> None:
        """Reports the wait when that is due, and raises StallError at the timeout."""
        waited = time.monotonic() - self._began
        if waited < self._next_look:
            return
        self._next_look = waited + _LOOK_SECONDS
        if not self._has_given_notice:
            self._has_given_notice = True
            awaited = sum(1 << rank for rank in self._expected or ())
            notices.send(notices.WAITING, f"{awaited:x}" if awaited else "")
        late = self._take_roll()
        speaks = self._rank == min(self._here)
        if waited >= max(self._options.timeout, 0 if late else _LONGEST_START):
            advice = "If it is only slow, raise timeout or PSVAR_TIMEOUT."
            error = StallError(f"{self._situation(waited, late)} {advice}")
            error._echo = not (speaks and late)
            raise error
        if waited >= max(self._options.warn_after, 0 if late else _USUAL_START) * 2**self._reports:
            # Hosts that can name nobody join in one after another, so that the screen stays clear.
            if speaks and (late or self._rank < 4**self._reports):
                process.warn(self._situation(waited, late))
            self._reports += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Checks from a thread, around a call that blocks."""
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done.wait,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _watch(self, is_done_within: Callable[[float], bool]) -> None:
        try:
            while not is_done_within(0.05):
                self.check()
        except StallError as error:
            if not is_done_within(exits.ECHO_SECONDS + self._rank / 10 if error._echo else 0):
                exits.abort(1, f"psvar.StallError: {error}")

    def _take_roll(self) -> set[int]:
        """Returns the ranks of this host that are late."""
        local = {
            rank: present
            for rank, present in _ranks_in_init().items()
            if self._expected is None or rank in self._expected
        }
        self._here |= {rank for rank, present in local.items() if present}
        return local.keys() - self._here

    def _situation(self, waited: float, late: set[int]) -> str:
        host = socket.gethostname()
        opening = f"still waiting in psvar.init after {waited:.0f} s"
        if late:
            return f"{opening}: rank {wording.numbers(late)} on {host} has not called it."
        return (
            f"{opening}: rank {wording.numbers(self._here)} on {host} has called it. A rank has "
            "exited without calling it, one on another host is late, or the hosts cannot reach "
            "each other: `psvar doctor` tests that. "
            + library.advice_for_a_shell(launcher.detect(os.environ))
        ).rstrip()
