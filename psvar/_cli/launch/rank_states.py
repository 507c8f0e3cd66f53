"""Follows the ranks, by the notices that they put on stderr."""

import re
import time
from typing import NamedTuple

from psvar._protocol import wording
from psvar._transport import notices

_NOTICE = re.compile(re.escape(notices.MARK) + rb"([a-z-]+) (\d+) ([\w.-]*)\r?\n")
_LONGEST_NOTICE = 1 << 16
# Notices from two hosts can overtake each other.
_SETTLE_SECONDS = 1.0
# A launcher can be set to send stderr elsewhere, and then no notice ever comes.
_LONGEST_SILENCE = 30.0


class Process(NamedTuple):
    pid: int
    start: int
    host: str  # as it calls itself


class RankStates:
    """One thread calls `take_notices`, and another asks."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._last_start = time.monotonic()
        self._unfinished = b""
        self.started: set[int] = set()
        self._processes: dict[int, Process] = {}
        self._has_joined = False
        self.saving: set[int] = set()  # those that would save on SIGUSR1
        self.handling_sigterm: set[int] = set()
        self._awaited: dict[int, int] = {}  # by the rank that waits: a bit for each rank
        self._exited: dict[int, tuple[str, float]] = {}  # by rank: its host, and when

    def take_notices(self, output: bytes) -> bytes:
        """Returns the rest. What may be the start of a notice is kept for the next call."""
        text = _NOTICE.sub(self._note, self._unfinished + output)
        start = text.rfind(notices.MARK[:1], -_LONGEST_NOTICE)
        if start < 0 or not output or b"\n" in text[start:]:
            start = len(text)
        self._unfinished = text[start:]
        return text[:start]

    def are_starting(self) -> bool:
        is_recent = time.monotonic() - self._last_start < _LONGEST_SILENCE
        return len(self.started) < self._ranks and is_recent

    def processes(self) -> dict[int, Process]:
        """By rank, those that have not exited. Empty unless all have made themselves known."""
        known = self._processes.copy() if len(self._processes) == self._ranks else {}
        return {rank: process for rank, process in known.items() if rank not in self._exited}

    def were_separate(self) -> bool:
        """After the job: whether each of several ranks has run to its end without the others."""
        return len(self._exited) == self._ranks > 1 and not self._has_joined

    def have_all_died(self) -> bool:
        """After the job: whether none got as far as Python's exit."""
        return bool(self.started) and not self._exited

    def endless_wait(self) -> str | None:
        """Says so if a rank waits in `init` for one that has exited."""
        awaited = set(self._awaited.copy().values())
        settled = time.monotonic() - _SETTLE_SECONDS
        gone = {
            rank: host
            for rank, (host, when) in sorted(self._exited.copy().items())
            if when < settled and any(bits >> rank & 1 for bits in awaited)
        }
        if not gone:
            return None
        host = next(iter(gone.values()))
        ranks = wording.numbers(rank for rank in gone if gone[rank] == host)
        return f"rank {ranks} on {host} exited, while other ranks wait for it in psvar.init"

    def _note(self, notice: re.Match[bytes]) -> bytes:
        kind, rank, detail = notice[1].decode(), int(notice[2]), notice[3].decode()
        if kind == notices.STARTED:
            self.started.add(rank)
            self._last_start = time.monotonic()
            if process := re.fullmatch(r"(\d+)-(\d+)-(.*)", detail):
                self._processes[rank] = Process(int(process[1]), int(process[2]), process[3])
        elif kind == notices.JOINED:
            self._has_joined = True
        elif kind == notices.HANDLES_SIGTERM:
            self.handling_sigterm.add(rank)
        elif kind == notices.HANDLES_NO_MORE:
            self.handling_sigterm.discard(rank)
        elif kind == notices.WAITING and re.fullmatch("[0-9a-f]*", detail):
            self._awaited[rank] = int(detail, 16) if detail else -1
        elif kind == notices.DONE_WAITING:
            self._awaited.pop(rank, None)
        elif kind == notices.SAVES_ON_SIGNAL:
            self.saving.add(rank)
        elif kind == notices.SAVES_NO_MORE:
            self.saving.discard(rank)
        elif kind == notices.EXITED:
            self._exited[rank] = detail, time.monotonic()
        return b""
