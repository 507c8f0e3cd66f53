"""Answers questions about the host that it runs on.

The source of this file is piped to `python -` on each host, so it uses only the standard library
and works where psvar is missing. A call of `answer` is appended to it.
"""

import contextlib
import fcntl
import hashlib
import importlib
import ipaddress
import json
import os
import platform
import shutil
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from typing import Any

ANSWER_MARK = "[psvar probe] "

_SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK = 0x8913, 0x8915, 0x891B
_IFF_UP, _IFF_LOOPBACK = 0x1, 0x8
_KNOCK_PORT = 47613  # any port in the range that MPI's own connections use
_KNOCK_SECONDS = 2


def interfaces() -> dict[str, str]:
    """The IPv4 address, as 10.0.0.1/24, of each interface that is up. Linux only."""
    found: dict[str, str] = {}
    if platform.system() != "Linux":
        return found
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                flags, address, mask = (
                    fcntl.ioctl(handle, request, struct.pack("40s", name.encode()))
                    for request in (_SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK)
                )
                if struct.unpack_from("H", flags, 16)[0] & (_IFF_UP | _IFF_LOOPBACK) == _IFF_UP:
                    dotted = f"{socket.inet_ntoa(address[20:24])}/{socket.inet_ntoa(mask[20:24])}"
                    found[name] = str(ipaddress.ip_interface(dotted))
    return found


def machine(folder: str) -> dict[str, Any]:
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    return {
        "hostname": socket.gethostname(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cores": len(affinity) if affinity else os.cpu_count(),
        "has_folder": os.path.isdir(folder),
        "interfaces": interfaces(),
        "python": shutil.which("python"),
    }


def digests(paths: list[str]) -> dict[str, str]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found[path] = hashlib.sha256(file.read()).hexdigest()
    return found


def send_signal(number: int, processes: list[tuple[int, int, str]], if_stopped: bool) -> int:
    """To those of these ids that still have this start time. Returns how many those were."""
    count = 0
    for pid, start, _ in processes:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
            if int(fields[19]) == start and (fields[0] == b"T" or not if_stopped):
                os.kill(pid, number)
                count += 1
    return count


def library() -> dict[str, Any]:
    """The MPI library that mpi4py loads here. This does not start MPI."""
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"
    try:
        vendor, version = importlib.import_module("mpi4py.MPI").get_vendor()
    except (ImportError, RuntimeError) as error:
        return {"error": str(error).splitlines()[0]}
    paths = []
    with contextlib.suppress(OSError), open("/proc/self/maps") as maps:
        paths = [line[line.index("/") :].strip() for line in maps if "/libmpi" in line]
    return {"vendor": vendor, "version": ".".join(map(str, version)), "paths": sorted(set(paths))}


def versions(folder: str) -> dict[str, str | None]:
    with contextlib.suppress(OSError):
        os.chdir(folder)  # ranks start there, and import from there
    mpi = library()
    return {
        "python": platform.python_version(),
        "numpy": _version_of("numpy"),
        "psvar": _version_of("psvar._version"),
        "mpi4py": _version_of("mpi4py"),
        "mpi": None if "error" in mpi else f"{mpi['vendor']} {mpi['version']}",
    }


def _version_of(module: str) -> str | None:
    try:
        return str(importlib.import_module(module).__version__)
    except ImportError:
        return None


def unreachable(addresses: list[str]) -> list[str]:
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(_answers, addresses))
    return [address for address, answered in zip(addresses, answers, strict=True) if not answered]


def _answers(address: str) -> bool:
    """A refusal proves the way there and back, so nobody has to open a port."""
    try:
        socket.create_connection((address, _KNOCK_PORT), _KNOCK_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True


def answer(questions: str) -> None:
    answers = {name: globals()[name](*given) for name, given in json.loads(questions).items()}
    print(ANSWER_MARK + json.dumps(answers))
