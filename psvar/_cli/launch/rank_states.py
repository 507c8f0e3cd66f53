"""Follows the ranks, by the notices that they put on stderr."""

import math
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
_LAST_WORDS_SECONDS = 1.0  # for a job to show the error about a host that is cut off
_SUSPICION_SECONDS = 10.0  # between two looks at a silent rank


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
        self.resumed_at: set[str] = set()  # the positions at which its loops have begun
        self.saves: set[str] = set()
        self.limits: set[tuple[int, int]] = set()  # as `placement.limited` takes them
        self.lost: set[int] = set()
        self.has_lost_host = False
        self._first_trouble: tuple[str, int] | None = None  # a notice's kind, and the rank
        self._cut_off: dict[int, float] = {}  # with the time of the first notice
        self._silent: set[int] = set()
        self._suspected_at: dict[int, float] = {}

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

    def are_connecting(self) -> bool:
        return len(self.started) < self._ranks or bool(self._awaited)

    def cut_off(self, at_once: bool = False) -> list[int]:
        """A rank of each such host."""
        before = time.monotonic() - _LAST_WORDS_SECONDS
        return [rank for rank, when in self._cut_off.copy().items() if at_once or when < before]

    def take_silent(self) -> list[int]:
        now, silent, self._silent = time.monotonic(), self._silent, set()
        before = now - _SUSPICION_SECONDS
        due = [rank for rank in silent.copy() if self._suspected_at.get(rank, -math.inf) < before]
        self._suspected_at |= dict.fromkeys(due, now)
        return due

    def was_loss(self) -> bool:
        """After a failed job: whether it has lost a rank or a host, or else the program failed."""
        if self._first_trouble and not self.has_lost_host:
            return self._first_trouble[0] != notices.FAILED
        return len(self._exited) < self._ranks

    @property
    def culprit(self) -> int | None:
        """The rank that was first in trouble. Rank 0 also speaks for a bug that strikes all."""
        trouble = None if self.has_lost_host else self._first_trouble
        return trouble[1] if trouble and trouble != (notices.FAILED, 0) else None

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
        return (
            f"rank {ranks} on {host} exited, while other ranks wait for it in psvar.init. "
            "Every rank must call it, so the job has been ended."
        )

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
        elif kind == notices.RESUMES:
            self.resumed_at.add(detail)
        elif kind == notices.SAVED:
            self.saves.add(detail)
        elif kind == notices.MOST_RANKS and (limit := re.fullmatch(r"(\d+)-([01])", detail)):
            self.limits.add((int(limit[1]), int(limit[2])))
        elif kind == notices.FAILED or (kind == notices.ENDED and rank not in self._exited):
            self._first_trouble = self._first_trouble or (kind, rank)
        elif detail.isdecimal() and int(detail) < self._ranks:
            self._note_missed(kind, int(detail))
        return b""

    def _note_missed(self, kind: str, rank: int) -> None:
        if kind == notices.SILENT:
            self._silent.add(rank)
            return
        self._first_trouble = self._first_trouble or (kind, rank)
        if kind == notices.CUT_OFF:
            self._cut_off.setdefault(rank, time.monotonic())
        elif kind == notices.LOST:
            self.lost.add(rank)
