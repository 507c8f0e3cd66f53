"""A rank's side of `psvar run`: what it takes from the command, and what it tells it.

The runner loads this file without the package around it, so it uses only the standard library.
"""

import atexit
import contextlib
import os
import signal
import sys
from typing import Any

# The command's host, its id, and the names that it has kept from the launcher, joined by "=".
SECRETS = "_PSVAR_HELD_BACK"
RENAMED = "_PSVAR_SET_"  # before the name of a variable that could not pass the launcher as it is


def attach(notices: Any, rank: int) -> None:
    """`notices` is that module of `_transport`."""
    for name in [name for name in os.environ if name.startswith(RENAMED)]:
        os.environ[name.removeprefix(RENAMED)] = os.environ.pop(name)
    if SECRETS in os.environ:
        _take_secrets(*os.environ.pop(SECRETS).split("="))
    if notices.open_channel(rank):
        _report_sigterm_handlers(notices)
        atexit.register(_on_exit, notices)
        notices.send(notices.STARTED, _identity())


def _take_secrets(host: str, command: str, *names: str) -> None:
    """Ranks on the command's own host have them, as they have in a job on that host alone."""
    if host == os.uname().nodename:
        with contextlib.suppress(OSError), open(f"/proc/{command}/environ", "rb") as file:
            entries = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0"))
            os.environ.update({name: value for name, _, value in entries if name in names})


def _identity() -> str:
    """With its start time, an id can never name another process."""
    with contextlib.suppress(OSError), open("/proc/self/stat", "rb") as file:
        start = int(file.read().rpartition(b")")[2].split()[19])
        return f"{os.getpid()}-{start}-{os.uname().nodename}"
    return ""


def _report_sigterm_handlers(notices: Any) -> None:
    """Python has no hook for a new handler, and the command must know before the signal comes."""
    core = vars(sys.modules["_signal"])  # which `signal.signal` calls, however it was imported
    install = core["signal"]

    def install_and_report(number: int, handler: Any) -> Any:
        previous = install(number, handler)
        if number == signal.SIGTERM:
            is_psvars = str(getattr(handler, "__module__", "")).startswith("psvar._")
            is_own = callable(handler) and not is_psvars
            notices.send(notices.HANDLES_SIGTERM if is_own else notices.HANDLES_NO_MORE)
        return previous

    core["signal"] = install_and_report


def _on_exit(notices: Any) -> None:
    # Python is about to drop its handlers, and a request to stop may reach this rank last.
    for number in (signal.SIGUSR1, signal.SIGTERM):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_IGN)
    wants_no_job = os.environ.get("PSVAR_MPI", "").strip().lower() in ("0", "off", "false", "no")
    if wants_no_job or _has_started_mpi() or _has_had_process_group():
        notices.send_joined()


def _has_started_mpi() -> bool:
    if mpi := sys.modules.get("mpi4py.MPI"):
        return bool(mpi.Is_initialized())
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return b"/libmpi" in maps.read()  # another binding, which cannot be asked
    return False


def _has_had_process_group() -> bool:
    """Both marks outlast the group, which a tidy script has destroyed by now."""
    torch = sys.modules.get("torch.distributed.distributed_c10d")
    jax = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return bool(
        getattr(torch, "_backend", None) not in (None, "undefined")
        or getattr(jax, "coordinator_address", None)
    )
