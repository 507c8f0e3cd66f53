"""Which variables other hosts get: all but secrets, and those that describe a host or a login."""

import re
from collections.abc import Collection, Mapping

_SECRET_WORD = re.compile(r"(?<![a-z0-9])(key|token|secret|password)(?![a-z0-9])", re.IGNORECASE)
_URL_WITH_PASSWORD = re.compile(r"://[^/:\s]*:[^/\s]+@")
_HOST_OR_LOGIN = re.compile(
    r"HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|TMPDIR|TMP|TEMP"
    r"|HOME|USER|USERNAME|LOGNAME|MAIL|SHELL|SHLVL|PWD|OLDPWD|_|TERM|TMUX\w*|STY|SUDO_\w+"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_(RUNTIME_DIR|SESSION_\w+|SEAT|VTNR)|DBUS_\w+"
    r"|SSH_\w+|KRB5CCNAME|GPG_(TTY|AGENT_INFO)"
    # A scheduler, or a launcher around this command, sets these for each host or process.
    r"|SLURM\w+|PBS_(NODENUM|TASKNUM|VNODENUM|MOMPORT)|PMI_\w+|PMIX_(?!MCA_)\w+|OMPI_COMM_\w+"
)
_CARDS = re.compile(r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK")
NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # which leaves out a shell's exported functions


def secrets(environ: Mapping[str, str], sent: Collection[str] = ()) -> list[str]:
    """Those that are held back. `sent` are the names that the user has asked for."""
    return sorted(
        name
        for name, value in environ.items()
        if name not in sent and (_SECRET_WORD.search(name) or _URL_WITH_PASSWORD.search(value))
    )


def passed_on(
    environ: Mapping[str, str], sent: Collection[str] = (), *, is_allocated: bool = False
) -> list[str]:
    """In an allocation, the cards are those that the scheduler has given to each host."""
    names = {
        name
        for name in filter(NAME.fullmatch, environ)
        if not _HOST_OR_LOGIN.fullmatch(name) and not (is_allocated and _CARDS.fullmatch(name))
    }
    return sorted(names.difference(secrets(environ)).union(sent))


def without_secrets(environ: Mapping[str, str], sent: Collection[str] = ()) -> dict[str, str]:
    """For srun and MPICH's launcher, which send all that they have, whatever the ranks get."""
    held_back = secrets(environ, sent)
    return {name: value for name, value in environ.items() if name not in held_back}
