"""Tells a rank that is getting somewhere from one that only looks busy."""

import zlib

from psvar._data.dtypes import Array

_MOST_REMEMBERED = 1 << 16


class _Counter:
    """Cheap to raise. When it last rose is noted only when somebody looks."""

    def __init__(self, now: float) -> None:
        self.count = 0
        self._seen = 0
        self._rose_at = now

    def seconds_still(self, now: float) -> float:
        if self.count != self._seen:
            self._seen, self._rose_at = self.count, now
        return now - self._rose_at


class Progress:
    def __init__(self, now: float) -> None:
        self.calls = 0  # those that have returned
        self.requests = 0  # of readers and for tasks, which may come at any time
        self.steps = _Counter(now)  # and barriers
        self.writes = _Counter(now)  # pushes and declarations
        self.reads = _Counter(now)
        self.new_reads = _Counter(now)
        self.traffic = _Counter(now)
        # Reads are compared only in a step that somebody has had to ask about.
        self._asked_at_step = -1
        self._calls_at_probe = 0
        self._checksums: set[int] = set()

    def note_read(self, number: int, *arrays: Array) -> None:
        """`arrays` are contiguous, and have what was read of that variable or table."""
        self.reads.count += 1
        if self._asked_at_step == self.steps.count:
            checksum = number
            for array in arrays:
                checksum = zlib.crc32(array.reshape(-1).view("u1").data, checksum)
            if len(self._checksums) == _MOST_REMEMBERED:
                self._checksums.clear()
            self.new_reads.count += checksum not in self._checksums
            self._checksums.add(checksum)

    def look(self, now: float) -> tuple[float, float, float, str]:
        """The seconds since a step, since any work and since traffic, and what it is doing."""
        counters = self.steps, self.writes, self.reads, self.new_reads, self.traffic
        step, write, read, new_read, traffic = (each.seconds_still(now) for each in counters)
        doing = "pushes or declares" if write < step / 2 else "pulls" if read < step / 2 else ""
        return step, min(step, write, new_read), traffic, doing

    def on_probe(self, is_free: bool) -> None:
        """`is_free`: an observer after the workers have left, whose own work is progress too."""
        self.new_reads.count += is_free and self.calls == self._calls_at_probe
        self._calls_at_probe = self.calls
        if self._asked_at_step != self.steps.count:
            self._asked_at_step = self.steps.count
            self._checksums.clear()
