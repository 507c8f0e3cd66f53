"""What a rank tells `psvar run` of its start, its end, and the ranks that it misses.

Output is the only way back that every launcher offers, so a notice is a marked line on stderr,
which the command takes out again. This file also runs where psvar is not imported, so it uses only
the standard library, and keeps its state in the environment.
"""

import atexit
import contextlib
import os

WANTED = "_PSVAR_NOTICES_WANTED"  # set by a command that reads them
ELASTIC = "_PSVAR_ELASTIC"  # by one that must also know which rank has died first
EARLIER_SAVES = "_PSVAR_EARLIER_SAVES"  # by an elastic one: the details of its jobs' SAVED
MARK = b"\x1epsvar "

STARTED = "started"  # The detail is the process's id, its start time and its host.
JOINED = "joined"  # psvar, MPI or a process group
WAITING = "waiting"  # in `init`. The detail has a bit for each awaited rank, or is empty for all.
DONE_WAITING = "done-waiting"
SAVES_ON_SIGNAL = "saves-on-signal"
SAVES_NO_MORE = "saves-no-more"
HANDLES_SIGTERM = "handles-sigterm"  # with a handler of the program's own
HANDLES_NO_MORE = "handles-no-more"
EXITED = "exited"  # The detail is the host.
ENDED = "ended"  # Its process is gone.
RESUMES = "resumes"  # The detail is the position of a loop that has just begun.
SAVED = "saved"  # The detail is a mark for a loop's folder, and the host that has it.
MOST_RANKS = "most-ranks"  # The detail is their number, and the servers that each host may add.
FAILED = "failed"  # by an exception or an exit of the program's
# Here the detail is another rank.
LOST = "lost"
CUT_OFF = "cut-off"  # with its host
SILENT = "silent"  # frozen, or only busy

_CHANNEL = "_PSVAR_NOTICES"


def open_channel(rank: int) -> bool:
    """On a copy of stderr, as many scripts redirect that of all ranks but one."""
    if is_wanted := bool(os.environ.pop(WANTED, None)):
        copy = os.dup(2)
        os.environ[_CHANNEL] = f"{os.getpid()} {rank} {copy} {os.fstat(copy).st_ino}"
        os.register_at_fork(after_in_child=_close_channel)
        atexit.register(send_exit)  # the first, so it runs after the script's threads and handlers
        if os.environ.get(ELASTIC):
            _report_end(rank)
    return is_wanted


def _report_end(rank: int) -> None:
    """A shell waits for the end of a pipe. It is no child, and a launcher's signals miss it."""
    read_end, write_end = os.pipe()
    words = [
        "sh",
        "-c",
        'exec 3<&0; (read -r _ <&3; echo "$0" >&2) &',
        _line(ENDED, rank)[:-1].decode(),
    ]
    with_pipe = [(os.POSIX_SPAWN_DUP2, read_end, 0)]
    with contextlib.suppress(OSError, NotImplementedError):
        shell = os.posix_spawn("/bin/sh", words, {}, file_actions=with_pipe, setpgroup=0)
        os.waitpid(shell, 0)
    os.close(read_end)
    os.register_at_fork(after_in_child=os.fdopen(write_end, "wb", buffering=0).close)


def _line(kind: str, rank: int | str, detail: str = "") -> bytes:
    return MARK + f"{kind} {rank} {detail}\n".encode()


def send(kind: str, detail: str = "") -> None:
    if channel := _channel():
        pid, rank, descriptor = channel
        if pid == os.getpid():
            with contextlib.suppress(OSError):
                os.write(descriptor, _line(kind, rank, detail))


def send_joined() -> None:
    """Also from a child, to which the script has left the rank's work."""
    with contextlib.suppress(KeyError, OSError):
        pid, rank, descriptor, inode = os.environ[_CHANNEL].split()
        if int(pid) == os.getpid():
            send(JOINED)
        elif os.stat(path := f"/proc/{pid}/fd/{descriptor}").st_ino == int(inode):
            with open(path, "ab") as channel:
                channel.write(_line(JOINED, rank))


def send_exit() -> None:
    send(EXITED, os.uname().nodename)


def _close_channel() -> None:
    """Or the launcher would wait for a child that has become a daemon."""
    if channel := _channel():
        os.close(channel[2])


def _channel() -> tuple[int, int, int] | None:
    with contextlib.suppress(KeyError, OSError):
        pid, rank, descriptor, inode = map(int, os.environ[_CHANNEL].split())
        if os.fstat(descriptor).st_ino == inode:  # The script may have closed and reused it.
            return pid, rank, descriptor
    return None
