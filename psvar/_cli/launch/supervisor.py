"""Runs a launcher as a child that gets this command's signals, and does not outlive it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from psvar._cli.display import say
from psvar._cli.errors import JobError
from psvar._cli.hosts.placement import Layout
from psvar._cli.launch import reaper
from psvar._cli.launch.rank_states import RankStates
from psvar._cli.launch.signals import Job, Relay
from psvar._cli.launch.terminal import TypedInput
from psvar._cli.probing.remote import is_this_machine
from psvar._errors import PREEMPTED_STATUS
from psvar._runtime.options import grace_seconds
from psvar._transport import loopback

_TICK_SECONDS = 0.05
_PATIENCE_SECONDS = 0.4
_BLOCK_BYTES = 1 << 20  # all that a pipe can hold
# Open MPI 5's only sign of a lost host: it ends the job, but may exit with status 0.
_LOST_HOST = b"PRTE has lost communication with a remote daemon"
# How launchers report ranks that SIGUSR1 has killed. MPICH's joins it with the SIGKILL that it has
# sent to the others, and gives 255 on several hosts.
_KILLED_BY_SIGUSR1 = (128 + signal.SIGUSR1, signal.SIGUSR1, signal.SIGUSR1 | signal.SIGKILL, 255)

Watch = Callable[[Job], str | None]  # called often. It returns why the job must end, if it must.


def run_supervised(
    command: Sequence[str],
    env: Mapping[str, str],
    layout: Layout,
    relay: Relay,
    states: RankStates,
    watch: Watch | None,
    *,
    is_fault_tolerant: bool,
    must_join: bool,
) -> int:
    """Returns the job's status, or minus the signal that ended the launcher.

    A job has a `watch` if it may be started again.
    """
    ranks, grace = sum(layout.values()), grace_seconds(env)
    has_needless_ports = len(layout) == 1 and is_this_machine(next(iter(layout)).name)
    with (
        contextlib.closing(_ErrorPipe(states)) as errors,
        _started(command, env, errors) as launcher,
    ):
        job = Job(launcher, layout, states)
        while launcher.poll() is None and not (
            cause := states.endless_wait() or (watch and watch(job))
        ):
            if has_needless_ports and states.started:
                loopback.close_ports_of(launcher.pid)  # which a rank may lack the right to do
                has_needless_ports = False
            for rank in states.take_silent() if watch or is_fault_tolerant else ():
                job.kill_if_stopped(rank)
            relay.pass_on(job, grace)
            time.sleep(_TICK_SECONDS)
        if (code := launcher.returncode) is None:
            _end(launcher)
    if code is None:
        say(f"psvar run: {cause}")
        return 1
    if code == 0 and states.has_lost_host:
        say("psvar run: the launcher lost a host, so the job has failed.")
        return 1
    # With fault tolerance, the launcher takes no rank's death for a failure.
    is_wiped_out = code == 0 and is_fault_tolerant and states.have_all_died()
    if (is_wiped_out or code in _KILLED_BY_SIGUSR1) and relay.stopped_by == signal.SIGUSR1:
        say("psvar run: SIGUSR1 ended the job without a save, as no resumable loop was running.")
        return PREEMPTED_STATUS
    if is_wiped_out:
        say("psvar run: all ranks were killed, so the job has failed.")
        return 1
    if code == 0 and must_join and states.were_separate():
        raise JobError(
            f"none of the {ranks} ranks joined psvar, MPI or a process group, so they ran as "
            f"{ranks} separate programs. Call psvar.init(), or run a script that was written for "
            "torchrun with --torch. If you do want each to run alone, set PSVAR_MPI=0."
        )
    return code


def _end(launcher: subprocess.Popen[bytes]) -> None:
    """Open MPI's waits for a host that is cut off until the third request, and still clears up."""
    for number in (*[signal.SIGTERM] * 3, signal.SIGKILL):
        launcher.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(_PATIENCE_SECONDS)


class _ErrorPipe:
    """Passes the launcher's stderr on. In a thread, so that a slow reader holds up no signal."""

    def __init__(self, states: RankStates) -> None:
        self._states = states
        self.read_end, self.write_end = os.pipe()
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
                self._states.has_lost_host |= _LOST_HOST in recent
                self._show(self._states.take_notices(data))
        self._show(self._states.take_notices(b""))

    def _show(self, data: bytes) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.buffer.write(data.replace(b"\0", b""))  # Open MPI ends its messages so
            sys.stderr.buffer.flush()


@contextlib.contextmanager
def _started(
    command: Sequence[str], env: Mapping[str, str], errors: _ErrorPipe
) -> Iterator[subprocess.Popen[bytes]]:
    """The launcher. Unless it succeeds, nothing that it has started outlives the block."""
    with (
        contextlib.closing(TypedInput()) as typed,
        subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[
                errors.read_end
            ],  # if this process is killed, SIGPIPE must spare the launcher
            start_new_session=True,
        ) as guard,
    ):

        def tell_reaper() -> None:
            """From the child, as this process may be killed before it learns the id."""
            assert guard.stdin
            os.write(guard.stdin.fileno(), str(os.getpid()).encode())

        # In this process group, the launcher would get Ctrl-C twice: directly and from the relay.
        launcher = subprocess.Popen(
            command,
            env=env,
            stdin=typed.read_end if os.isatty(0) else None,
            stderr=errors.write_end,
            close_fds=False,  # for an argument such as <(zcat data.gz)
            start_new_session=True,
            preexec_fn=tell_reaper,
        )
        errors.start()  # only now, as preexec_fn is not safe beside a thread
        if os.isatty(0):
            typed.start()
        yield launcher
        if launcher.returncode == 0:
            guard.kill()  # What a script has left running on purpose may go on.
