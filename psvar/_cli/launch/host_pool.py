"""The hosts that a job may start again on: they are listed, answer, and don't keep failing."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from psvar._cli.display import say
from psvar._cli.hosts.placement import Host
from psvar._cli.launch.preflight import ANSWER_SECONDS
from psvar._cli.probing.remote import Askers

# For a host that is out. A try that hangs would not see it come back, so most are short.
_TRY_SECONDS = (ANSWER_SECONDS, *[4] * 9)
_LONGEST_REST = 10  # between tries
_TRUSTED_SECONDS = 10  # after an answer
_GATHER_SECONDS = 3  # so that hosts which are added together cost one restart
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 600
_FORGIVEN_SECONDS = 600


@dataclass
class _Record:
    is_ready: bool = False
    is_silent: bool = False  # so that a restart would wait for its answer
    trouble: str | None = None  # as last said
    failures: int = 0
    is_blamed: bool = False  # since it was last admitted
    paused_until: float = -math.inf
    tries: int = 0
    try_at: float = -math.inf  # when its next check is due, or that under way has begun
    answer: Future[str | None] | None = None


class HostPool:
    def __init__(
        self,
        listed: list[Host],
        check: Callable[[list[Host]], list[Host]],
        trouble_of: Callable[[Host, float, Callable[[float], None]], str | None],
    ) -> None:
        """`check` returns those that are sound, and raises CommandError if they are too few."""
        self.listed = listed
        self._check, self._trouble_of = check, trouble_of
        self._records: dict[str, _Record] = defaultdict(_Record)
        self._pool = Askers()
        self.close = self._pool.close

    @property
    def ready(self) -> list[Host]:
        return [host for host in self.listed if self._records[host.name].is_ready]

    @property
    def is_settled(self) -> bool:
        """False for a moment after hosts were added."""
        since = time.monotonic() - _GATHER_SECONDS
        new = (r for r in self._records.values() if r.answer and not (r.tries or r.is_ready))
        return all(record.try_at < since for record in new)

    def is_silent(self, host: Host) -> bool:
        return self._records[host.name].is_silent

    def admit(self, hosts: Iterable[Host]) -> None:
        for host in hosts:
            record = self._records[host.name]
            record.is_ready, record.is_silent, record.is_blamed = True, False, False
            record.trouble, record.tries, record.answer = None, 0, None

    def choose(self, among: list[Host]) -> list[Host]:
        """Checks these now, and returns the sound ones. Only they are ready then."""
        for host in self.listed:
            self._records[host.name].is_ready = False
        self.admit(sound := self._check(among))
        for host in set(among).difference(sound):
            self.blame(host)
            self.leave_out(host)
        return sound

    def leave_out(self, host: Host) -> None:
        """Until it answers."""
        record = self._records[host.name]
        record.is_ready, record.is_silent, record.tries, record.answer = False, True, 1, None
        record.trouble, record.try_at = "", time.monotonic()

    def blame(self, host: Host) -> None:
        """For a failure. Two are bad luck, and after that it sits out twice as long each time."""
        record, now = self._records[host.name], time.monotonic()
        if record.is_blamed:
            return
        is_forgiven = now > record.paused_until + _FORGIVEN_SECONDS
        record.failures = 1 if is_forgiven else record.failures + 1
        record.paused_until, record.is_blamed = now, True
        if record.failures > 2 and len(self.ready) > record.is_ready:
            pause = min(_FIRST_PAUSE << record.failures - 3, _LONGEST_PAUSE)
            say(
                f"psvar run: {host.name} has failed {record.failures} times: it sits out {pause} s."
            )
            record.paused_until += pause
            self.leave_out(host)

    def end_pauses(self) -> None:
        for record in self._records.values():
            record.paused_until = min(record.paused_until, time.monotonic())

    def poll(self, listed: list[Host], doubted: Collection[Host]) -> None:
        """Checks, in the background, the doubted hosts and all that are not ready."""
        for name in {host.name for host in self.listed} - {host.name for host in listed}:
            del self._records[name]
        self.listed, now = listed, time.monotonic()
        for host in listed:
            record = self._records[host.name]
            limit = _TRY_SECONDS[record.tries % len(_TRY_SECONDS)]
            is_due = not record.answer and now >= max(record.try_at, record.paused_until)
            if is_due and (host in doubted or not record.is_ready):
                record.try_at = now
                record.answer = self._pool.submit(self._trouble_of, host, limit, self._pool.on_tick)
            elif record.answer and record.answer.done():
                if (trouble := record.answer.result()) is None:
                    self.admit([host])
                    record.try_at = now + _TRUSTED_SECONDS
                    continue
                if record.trouble is None:
                    say(f"psvar run: leaving out {host.name}: {trouble}")
                record.is_ready, record.is_silent = False, now - record.try_at >= limit
                record.trouble, record.tries, record.answer = trouble, record.tries + 1, None
                record.try_at = now + min(record.tries / 4, _LONGEST_REST)
