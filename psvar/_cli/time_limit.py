"""Runs a process under a time limit, and ends it if the limit or an interrupt comes first."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 5  # for a launcher to end its ranks on other hosts


@dataclass(frozen=True)
class Ending:
    status: int | None  # None: it ran out of time
    seconds: float
    stdout: str
    stderr: str

    def last_lines(self, count: int) -> list[str]:
        """The end of what it wrote to stderr, or else to stdout, without rules and blank lines."""
        lines = (self.stderr.strip() or self.stdout).splitlines()
        return [line.rstrip() for line in lines if line.strip("-= \t")][-count:]


def run_limited(
    command: Sequence[str],
    limit: float,
    *,
    env: Mapping[str, str] | None = None,
    stdin: IO[bytes] | None = None,
    on_tick: Callable[[float], None] | None = None,
    on_lines: Callable[[str], None] | None = None,
) -> Ending:
    """`on_lines` gets what it writes to either stream, soon after, in whole lines."""
    # Files, because a pipe stays open for as long as any grandchild lives.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        started = time.monotonic()
        try:
            process = subprocess.Popen(
                command,
                env=env,
                stdin=stdin or subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        except OSError as error:
            return Ending(127, 0.0, "", f"cannot start {command[0]}: {error.strerror}")
        followers = [_Follower(stream, on_lines) for stream in (out, err) if on_lines]
        try:
            while process.poll() is None and (seconds := time.monotonic() - started) < limit:
                for follower in followers:
                    follower.show_new()
                if on_tick:
                    on_tick(seconds)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_TICK_SECONDS)
            status, seconds = process.returncode, time.monotonic() - started
        finally:
            _end(process)
            for follower in followers:
                follower.show_new(is_last=True)
        return Ending(status, seconds, _read(out), _read(err))


@dataclass
class _Follower:
    stream: IO[bytes]
    show: Callable[[str], None]
    shown: int = 0

    def show_new(self, *, is_last: bool = False) -> None:
        file = self.stream.fileno()  # whose position the writer shares
        new = os.pread(file, os.fstat(file).st_size - self.shown, self.shown)
        if lines := new if is_last else new[: new.rfind(b"\n") + 1]:
            self.shown += len(lines)
            self.show(_as_text(lines))


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read(stream: IO[bytes]) -> str:
    stream.seek(0)
    return _as_text(stream.read())


def _as_text(output: bytes) -> str:
    return output.replace(b"\0", b"").decode(errors="replace")  # Open MPI ends its messages so
