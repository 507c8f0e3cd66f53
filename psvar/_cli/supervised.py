"""Runs a launcher as a child that gets this command's signals, and does not outlive it."""

import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence

from psvar._cli import reaper
from psvar._cli.display import say
from psvar._cli.signals import Relay

_TICK_SECONDS = 0.05
_BLOCK_BYTES = 1 << 20  # all that a pipe can hold
# Open MPI 5's only sign of a lost host: it ends the job, but may exit with status 0.
_LOST_HOST = b"PRTE has lost communication with a remote daemon"


def run_supervised(command: Sequence[str], env: Mapping[str, str], relay: Relay) -> int:
    """Returns the job's status, or minus the signal that ended the launcher."""
    with contextlib.closing(_ErrorPipe()) as errors:
        code = _run(command, env, relay, errors)
    if code == 0 and errors.told_of_lost_host:
        say("psvar run: the launcher lost a host, so the job has failed.")
        return 1
    return code


class _ErrorPipe:
    """Passes the launcher's stderr on. In a thread, so that a slow reader holds up no signal."""

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe()
        self.told_of_lost_host = False
        self._is_closing = False
        self._thread = threading.Thread(target=self._copy, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Waits for what was written, but not for the pipe's end, which a stray ssh may hold."""
        self._is_closing = True
        os.close(self.write_end)
        if self._thread.is_alive():
            self._thread.join()
        os.close(self.read_end)

    def _copy(self) -> None:
        recent, is_last = b"", False
        while not is_last:
            is_last = self._is_closing
            if select.select([self.read_end], [], [], _TICK_SECONDS)[0]:
                data = os.read(self.read_end, _BLOCK_BYTES)
                recent = recent[-len(_LOST_HOST) :] + data
                self.told_of_lost_host |= _LOST_HOST in recent
                with contextlib.suppress(OSError):
                    sys.stderr.buffer.write(data)
                    sys.stderr.buffer.flush()


def _run(command: Sequence[str], env: Mapping[str, str], relay: Relay, errors: _ErrorPipe) -> int:
    with subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[errors.read_end],  # if this process is killed, SIGPIPE must spare the launcher
        start_new_session=True,
    ) as guard:

        def tell_reaper() -> None:
            """From the child, as this process may be killed before it learns the id."""
            assert guard.stdin
            os.write(guard.stdin.fileno(), str(os.getpid()).encode())

        # In this process group, the launcher would get Ctrl-C twice: directly and from the relay.
        # Outside it, nothing would stop it from taking what is typed for the shell.
        launcher = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL if os.isatty(0) else None,
            stderr=errors.write_end,
            start_new_session=True,
            preexec_fn=tell_reaper,
        )
        errors.start()  # only now, as preexec_fn is not safe beside a thread
        while launcher.poll() is None:
            relay.pass_on(launcher.send_signal)
            time.sleep(_TICK_SECONDS)
        return launcher.returncode
