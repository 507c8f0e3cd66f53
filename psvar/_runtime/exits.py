"""Ends the whole job when one rank fails. Left alone, MPI would wait for that rank for ever."""

import atexit
import builtins
import contextlib
import fcntl
import io
import os
import re
import socket
import stat
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from psvar._errors import Error
from psvar._runtime import sites
from psvar._transport import library, notices, stuck_launcher

# Long enough for the rank that shows a shared error to end the job first.
ECHO_SECONDS = 2.5
# A bug in the script usually strikes all ranks together. Rank 0 gets the time to speak alone.
_HEAD_START_SECONDS = 0.5
_TYPED = re.compile("<(stdin|console|python-input)")  # what Python's prompts give as the file
_SYSTEM_EXIT_CODE: Any = SystemExit.__dict__["code"]


class _Guard:
    """The hooks are the process's own, so there is one guard."""

    pid: int | None = None
    rank = 0
    who = ""
    is_rank = False  # for certain, and not just a process that has inherited a launcher's variables
    previous_hook: Any = None
    previous_thread_hook: Any = None


class OfJob:
    """What the current job has set."""

    calling_thread: Callable[[], int] = int  # its failure counts as the rank's
    may_be_lost: Callable[[], bool] = bool  # while that holds, this rank's failure ends only it
    before_abort: Callable[[], None] | None = None  # must end soon, whatever the other ranks do


def guard(rank: int, who: str | None = None, *, is_rank: bool = True) -> None:
    """From now on, an uncaught exception or a non-zero exit here aborts all ranks."""
    _Guard.rank, _Guard.who = rank, who or f"rank {rank} on {socket.gethostname()}"
    _Guard.is_rank = _Guard.is_rank or is_rank
    if _Guard.pid is not None:
        return
    _Guard.pid = os.getpid()
    _Guard.previous_hook, sys.excepthook = sys.excepthook, _on_uncaught
    _Guard.previous_thread_hook, threading.excepthook = threading.excepthook, _on_thread_failure
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(module, name):
            setattr(module, name, _exit)
    # Where Python allows it, before it waits for the user's threads to end.
    with contextlib.suppress(RuntimeError):
        getattr(threading, "_register_atexit", atexit.register)(_check_other_hook)


def is_guarded() -> bool:
    return _Guard.pid == os.getpid() and (_Guard.is_rank or library.running() is not None)


def at_exit(callback: Callable[[], None]) -> None:
    """Runs `callback` as this process ends, and then ends MPI if psvar has started it."""
    pid = os.getpid()

    def finish() -> None:
        if os.getpid() != pid:
            return
        try:
            callback()
        except BaseException as error:
            if not is_guarded():  # Python would show it, and still exit with status 0
                sys.excepthook(type(error), error, error.__traceback__)
                _flush()
                library.finalize()
                os._exit(1)
            _on_uncaught(type(error), error, error.__traceback__)
        notices.send_exit()  # now, as ending MPI waits for ranks that may be in another `init`
        library.finalize()

    atexit.register(finish)


def _check_other_hook() -> None:
    """A hook that has replaced psvar's may have shown an exception."""
    error = getattr(sys, "last_value", None)
    if is_guarded() and sys.excepthook is not _on_uncaught and error and not _was_typed(error):
        abort(1, f"psvar: {_Guard.who} failed.")


def _was_typed(error: BaseException) -> bool:
    """Whether it comes of a line at a prompt, after which the process goes on."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    files += [error.filename or ""] if isinstance(error, SyntaxError) else []
    return hasattr(sys, "ps1") and (not files or any(map(_TYPED.match, files)))


def _on_thread_failure(failure: threading.ExceptHookArgs) -> None:
    error = failure.exc_value
    is_caller = threading.get_ident() == OfJob.calling_thread()
    is_fatal = error and not isinstance(error, SystemExit) and not _was_typed(error)
    if is_caller and is_guarded() and error and is_fatal:
        _on_uncaught(type(error), error, error.__traceback__)
    _Guard.previous_thread_hook(failure)


class WatchedExit(SystemExit):
    """Aborts the job if it is not caught.

    Python shows a SystemExit to no hook. But to exit it reads `code`, and it is the only reader
    with no Python frame below it.
    """

    site = ""

    @property
    def code(self) -> Any:
        code = _SYSTEM_EXIT_CODE.__get__(self)
        if sys._getframe().f_back is None and is_failure(code) and is_guarded():
            status, said = (code, "") if isinstance(code, int) else (1, f"{code}\n")
            cause = f"psvar: {_Guard.who} exited with status {status} at {self.site}."
            abort(status, f"{said}{cause}")
        return code

    @code.setter
    def code(self, code: Any) -> None:
        _SYSTEM_EXIT_CODE.__set__(self, code)


def is_failure(code: object) -> bool:
    return code is not None and not (isinstance(code, int) and code == 0)


def is_failing(error: BaseException | None) -> bool:
    return error is not None and (not isinstance(error, SystemExit) or is_failure(error.code))


def watched(error: SystemExit) -> SystemExit:
    """The same exit, but one that ends the job if it fails and nobody catches it."""
    if isinstance(error, WatchedExit) or not is_guarded():
        return error
    replacement = WatchedExit(error.code)
    replacement.site = sites.of_error(error)
    return replacement


def _exit(code: object = None) -> NoReturn:
    if not is_failure(code) or not is_guarded():
        raise SystemExit(code)
    error = WatchedExit(code)
    error.site = sites.caller()
    raise error


def _on_uncaught(kind: type, error: BaseException, trace: TracebackType | None) -> None:
    if not is_guarded() or _was_typed(error):
        _Guard.previous_hook(kind, error, trace)
        return
    interrupted = isinstance(error, KeyboardInterrupt)
    shown = io.StringIO()  # one write, which the launcher does not mix with another rank's
    try:
        _flush()
        if isinstance(error, Error) and error._echo and not OfJob.may_be_lost():
            _let_another_rank_speak(ECHO_SECONDS)
        elif _Guard.rank and not OfJob.may_be_lost():
            _let_another_rank_speak(_HEAD_START_SECONDS)
        with contextlib.redirect_stderr(shown):
            _Guard.previous_hook(kind, error, trace)
    finally:
        what = "was interrupted" if interrupted else "failed with the error above"
        cause = f"{shown.getvalue()}psvar: {_Guard.who} {what}."
        abort(130 if interrupted else 1, cause, is_own=kind.__module__ != "mpi4py.MPI")


def _let_another_rank_speak(seconds: float) -> None:
    # The rank that speaks may be on another host, from where it cannot watch the launcher.
    with stuck_launcher.watching_if_killed():
        time.sleep(seconds)


def abort(status: int, cause: str, is_own: bool = True) -> NoReturn:
    """Not `is_own` if the network has failed, and not the program."""
    is_alone = OfJob.may_be_lost()
    if is_own:
        notices.send(notices.FAILED)
    try:
        _flush()
        os.write(2, f"{cause}{'' if is_alone else ' Ending the job.'}\n".encode(errors="replace"))
        if OfJob.before_abort and not is_alone:
            OfJob.before_abort()
        _let_launcher_read()
    finally:
        if is_alone:  # to Open MPI, an exit with a status would be the job's failure
            library.kill_with_children(os.getpid())
        library.abort(status % 256 or 1)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _let_launcher_read() -> None:
    """A launcher that is told to abort drops what it has not yet read from the pipes."""
    deadline = time.monotonic() + 0.5
    for pipe in (1, 2):
        while stat.S_ISFIFO(os.fstat(pipe).st_mode) and time.monotonic() < deadline:
            if not any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4))):
                break
            time.sleep(0.005)
