"""Ends this job's own `mpirun` if it outlives the job's failure.

Open MPI 5 can hang as it exits if a rank died while connecting to it. And for a host that is cut
off, `mpirun` waits until TCP gives up, a quarter of an hour later. This file also runs as a
script: the watchdog, in a process of its own that the end of the ranks does not reach.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

if __name__ == "__main__":  # An import of psvar would load numpy.
    sys.path.append(os.path.dirname(__file__))
    import linux  # type: ignore[import-not-found]
else:
    from psvar._transport import linux

NAMES = (b"mpirun", b"mpiexec", b"prterun", b"orterun")
_GRACE_SECONDS = 8.0
# A shell waits for the end of its input, so that a watchdog that is never needed costs no Python.
_AT_END_OF_INPUT = ["/bin/sh", "-c", 'read -r _; exec "$@"', "psvar-watchdog"]


def watch() -> None:
    """For a rank that is about to abort."""
    _start_watchdog(subprocess.DEVNULL)


@contextlib.contextmanager
def watching_if_killed() -> Iterator[None]:
    """Calls `watch` for a rank that dies inside this block, and so cannot do it itself."""
    watchdog = _start_watchdog(subprocess.PIPE)
    try:
        yield
    finally:
        if watchdog:
            with watchdog:
                watchdog.kill()


def _start_watchdog(stdin: int) -> "subprocess.Popen[bytes] | None":
    if "OMPI_COMM_WORLD_RANK" not in os.environ or not sys.executable:
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
        handles = []
        for pid in _launcher_and_wrapper():
            # Unlike an id, it can never name another process.
            handles.append(linux.call(linux.PIDFD_OPEN, pid, 0))
            opened.callback(os.close, handles[-1])
        if handles:
            script = [sys.executable, "-I", "-S", __file__, *map(str, [_GRACE_SECONDS, *handles])]
            return subprocess.Popen(
                [*_AT_END_OF_INPUT, *script],
                pass_fds=handles,
                stdin=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
    return None


def _launcher_and_wrapper() -> list[int]:
    """mpirun, if it runs on this host, and then its child, if that is a script around this rank.

    Never the daemon of another host: mpirun exits with status 0 when it loses one.
    """
    pid = os.getppid()
    wrapper: list[int] = []
    while name_of(pid) not in NAMES:
        if b"OMPI_COMM_WORLD_RANK=" not in Path(f"/proc/{pid}/environ").read_bytes():
            return []
        wrapper = [pid]
        pid = parent_of(pid)
    return [pid, *wrapper]


def name_of(pid: int) -> bytes:
    return Path(f"/proc/{pid}/comm").read_bytes().strip().removesuffix(b".openmpi")


def parent_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _any_ends(handles: list[int], seconds: float | None) -> bool:
    poll = select.poll()  # `select` refuses the large descriptors of a rank with many open files
    for handle in handles:
        poll.register(handle, select.POLLIN)
    return bool(poll.poll(None if seconds is None else seconds * 1000))


def _end_unless_it_ends(grace: float, launcher: int, *wrapper: int) -> None:
    if wrapper:  # To the launcher, the rank lives for as long as the script around it does.
        _any_ends([launcher, *wrapper], None)
    # mpirun stops waiting at the third request, and still clears up.
    steps = [(grace, signal.SIGTERM), *[(0.3, signal.SIGTERM)] * 2, (2, signal.SIGKILL)]
    for patience, number in steps:
        if _any_ends([launcher], patience):
            return
        linux.call(linux.PIDFD_SEND_SIGNAL, launcher, number, 0, 0)


if __name__ == "__main__":
    _end_unless_it_ends(float(sys.argv[1]), *map(int, sys.argv[2:]))
