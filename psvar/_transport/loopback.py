"""Closes to other hosts the ports of a job on one host that no setting of MPI's can move.

Both launchers listen on all addresses, and so does Open MPI's TCP transport. A socket filter makes
the kernel drop what has not come over the loopback device.
"""

import contextlib
import ctypes
import os
import socket
import struct
from collections.abc import Iterator

from psvar._transport import launcher, linux, stuck_launcher

_LAUNCHERS = (b"hydra_pmi_proxy", *stuck_launcher.NAMES)
_SO_ATTACH_FILTER = 26
# Classic BPF: load the index of the packet's device; if that is 1, keep all of it, or else nothing.
_PROGRAM = (0x20, 0, 0, 0xFFFFF008), (0x15, 0, 1, 1), (6, 0, 0, 0xFFFFFFFF), (6, 0, 0, 0)


@contextlib.contextmanager
def closing_new_ports() -> Iterator[None]:
    """Those that MPI opens in this block."""
    earlier = _sockets(os.getpid())
    yield
    for link, descriptor in _sockets(os.getpid()).items():
        with contextlib.suppress(OSError):
            # One that Python has made, for a thread of the script, is not inheritable.
            if link not in earlier and os.get_inheritable(descriptor):
                _filter_if_listening(descriptor)


def close_ports_of_launcher() -> None:
    with contextlib.suppress(OSError):
        pid = os.getppid()
        while launcher.detect_in(pid):  # a script around this rank
            pid = stuck_launcher.parent_of(pid)
        if stuck_launcher.name_of(pid) in _LAUNCHERS:
            close_ports_of(pid)


def close_ports_of(pid: int) -> None:
    """Takes Linux 5.6 and the right to trace it, but for the sockets that are inherited from it."""
    own = _sockets(os.getpid())
    for link, descriptor in _sockets(pid).items():
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            if (copy := own.get(link)) is None:
                opened.callback(os.close, process := linux.call(linux.PIDFD_OPEN, pid, 0))
                copy = linux.call(linux.PIDFD_GETFD, process, descriptor, 0)
                opened.callback(os.close, copy)
            _filter_if_listening(copy)


def _sockets(pid: int) -> dict[str, int]:
    return {link: n for link, n in linux.open_files(pid).items() if link.startswith("socket:")}


def _filter_if_listening(descriptor: int) -> None:
    # With this flag, Python leaves the socket's mode alone, whatever its default timeout is.
    port = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        is_listening = port.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        if is_listening and port.family in (socket.AF_INET, socket.AF_INET6):
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in _PROGRAM))
            program = struct.pack("HP", len(_PROGRAM), ctypes.addressof(code))
            port.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    finally:
        port.detach()
