"""Ends this job's own `mpirun` if it outlives the job's abort.

Open MPI's launcher waits for every host to confirm an abort. For a host that is cut off, it
waits until TCP gives up, a quarter of an hour later. This file also runs as a script, in a
process of its own that the abort does not reach.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun")
_GRACE_SECONDS = 8.0


def watch() -> None:
    """For a rank that is about to abort. Does nothing unless mpirun is its parent."""
    parent = os.getppid()
    with contextlib.suppress(AttributeError, OSError):
        name = Path(f"/proc/{parent}/comm").read_text()
        if "OMPI_COMM_WORLD_RANK" in os.environ and name.startswith(_LAUNCHERS):
            handle = os.pidfd_open(parent)  # unlike an id, it can never name another process
            subprocess.Popen(
                [sys.executable, "-I", "-S", __file__, str(handle)],
                pass_fds=[handle],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def _end_unless_it_ends(handle: int) -> None:
    # mpirun stops waiting at the third request, and still clears up.
    steps = [(_GRACE_SECONDS, signal.SIGTERM), *[(0.3, signal.SIGTERM)] * 2, (2, signal.SIGKILL)]
    for patience, number in steps:
        if select.select([handle], [], [], patience)[0]:
            return
        signal.pidfd_send_signal(handle, number)


if __name__ == "__main__":
    _end_unless_it_ends(int(sys.argv[1]))
