"""Reads a hostfile in either MPI's dialect, however it was saved."""

import contextlib
import ipaddress
import json
import math
import re
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from psvar._cli.display import say
from psvar._cli.errors import CommandError
from psvar._cli.hosts.placement import LOOPBACK_NAMES, Host

_LARGEST_MIB = 16
_LONGEST_LINE = 10_000
_MOST_AFTER_A_COLON = 1000
# A file that has just changed may be half written, and more likely so if it stops within a line.
_SETTLE_SECONDS, _UNFINISHED_SECONDS = 1.5, 4
_IF_A_PORT = "If you meant ssh's port, set that in ~/.ssh/config. If not, write slots=N."
# Launchers hand these names to ssh and to a shell: no leading "-", and nothing a shell reads.
_HOST_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,252}")
_USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_SETTINGS = {
    "slots": "slots",
    "cpu": "slots",
    "count": "slots",
    "max_slots": "max_slots",
    "max-slots": "max_slots",
    "user": "user",
    "username": "user",
}


def read_hostfile(path: Path) -> list[Host]:
    """Returns each host once, in the order of first mention, with the slots of all its lines."""
    return _parse(_read_text(path), path)


class FollowedHostfile:
    """One that is edited while a job runs. What cannot be read, or used, changes nothing."""

    def __init__(self, path: Path, hosts: list[Host], check: Callable[[list[Host]], None]) -> None:
        self._path, self._hosts, self._check = path, hosts, check
        self._text: str | None = None
        self._settles_at = math.inf

    def hosts(self) -> list[Host]:
        try:
            text, problem = _read_text(self._path), None
        except CommandError as error:  # some editors move it away as they save
            text, problem = "", error
        if text != self._text:
            self._text = text
            pause = _SETTLE_SECONDS if text.endswith(("\n", "\r")) else _UNFINISHED_SECONDS
            self._settles_at = time.monotonic() + pause
        elif time.monotonic() > self._settles_at:
            self._settles_at = math.inf
            try:
                self._check(hosts := _parse(text, self._path))
                self._hosts = hosts
            except CommandError as error:
                say(f"psvar run: keeping the earlier hosts: {problem or error}")
        return self._hosts


def _parse(text: str, path: Path) -> list[Host]:
    lines: dict[str, Host] = {}
    for entry, (number, repeats) in _entries(text, path).items():
        where = f"{path}, line {number}: {entry[:80]!r}"
        with _blaming(where):
            host = _parse_entry(entry)
        if re.search(r": ?222?( |$)", entry):
            say(f"psvar: warning: {where} gives the host {host.slots} slots. {_IF_A_PORT}")
        most = host.max_slots and host.max_slots * repeats
        lines[where] = replace(host, slots=host.slots * repeats, max_slots=most)
    if not lines:
        raise CommandError(f"the hostfile {path} names no host. Write one on each line.")
    # MPICH would tell the other hosts to call back to "localhost".
    only_loopback = all(host.name in LOOPBACK_NAMES for host in lines.values())
    own_name = "localhost" if only_loopback else socket.gethostname().lower()
    hosts: dict[str, Host] = {}
    for where, host in lines.items():
        name = own_name if host.name in LOOPBACK_NAMES else host.name
        with _blaming(where):
            hosts[name] = _merge(hosts[name], host) if name in hosts else replace(host, name=name)
    return list(hosts.values())


def _entries(text: str, path: Path) -> dict[str, tuple[int, int]]:
    """Each different line, without its comment: where it first stands, and how often."""
    entries: dict[str, tuple[int, int]] = {}
    for number, line in enumerate(re.split(r"\r{0,2}\n|\r", text), start=1):
        if len(line) > _LONGEST_LINE:
            raise CommandError(
                f"{path}, line {number} has {len(line):,} characters, and the limit is "
                f"{_LONGEST_LINE:,}. Write one host on each line."
            )
        # Files that were joined with `cat` have byte order marks in the middle too.
        if entry := " ".join(line.replace("\ufeff", "").partition("#")[0].split()):
            first, repeats = entries.get(entry, (number, 0))
            entries[entry] = first, repeats + 1
    return entries


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read((_LARGEST_MIB << 20) + 1)
    except OSError as error:
        raise CommandError(f"cannot read the hostfile {path}: {error.strerror}") from None
    if len(data) > _LARGEST_MIB << 20:
        raise CommandError(
            f"the hostfile {path} is larger than the limit of {_LARGEST_MIB} MiB. Is it the right "
            "file?"
        )
    # Only a comment can hold more than ASCII, so an unknown code page changes nothing.
    return data.decode(json.detect_encoding(data), errors="replace")


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CommandError(f"{where}: {error}") from None


def _parse_entry(entry: str) -> Host:
    target, *words = re.sub(r" ?([=:]) ?", r"\1", entry).split()
    user, at, address = target.rpartition("@")
    name, count = _split_count(address.lower())
    pairs = [_parse_setting(word) for word in words]
    if at:
        pairs.append(("user", user))
    if count is not None:
        if _parse_count(count) > _MOST_AFTER_A_COLON:
            raise ValueError(f"that would be {count} slots. {_IF_A_PORT}")
        pairs.append(("slots", count))
    settings: dict[str, str] = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"it gives {key} twice")
        settings[key] = value
    return _make_host(name, settings)


def _split_count(address: str) -> tuple[str, str | None]:
    if bracketed := re.fullmatch(r"\[(.*)\](?::(.*))?", address):
        return bracketed[1], bracketed[2]
    if address.count(":") == 1:
        name, count = address.split(":")
        return name, count
    return address, None


def _parse_setting(word: str) -> tuple[str, str]:
    key, equals, value = word.partition("=")
    if not equals:
        raise ValueError("write one host on each line, as `node1`, `node1 slots=2` or `node1:2`")
    if key.lower() not in _SETTINGS:
        raise ValueError(f"psvar reads the settings slots, max_slots and user, but not {key!r}")
    return _SETTINGS[key.lower()], value


def _make_host(name: str, settings: dict[str, str]) -> Host:
    check_host_name(name)
    user = settings.get("user")
    if user is not None and not _USER_NAME.fullmatch(user):
        raise ValueError(f"{user!r} is not a user name")
    most = _parse_count(settings["max_slots"]) if "max_slots" in settings else None
    slots = _parse_count(settings["slots"]) if "slots" in settings else most or 1
    if most is not None and slots > most:
        raise ValueError("slots is more than max_slots")
    return Host(name, slots, most, user)


def check_host_name(name: str) -> None:
    if not _is_host_name(name.lower()) or not name.isascii():
        raise ValueError(f"{name[:80]!r} is not a host name or an IP address")


def _is_host_name(name: str) -> bool:
    if not re.fullmatch(r"[0-9.]+|[0-9a-f.]*:[0-9a-f.:]*", name):
        return _HOST_NAME.fullmatch(name) is not None
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _parse_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,5}", text):
        raise ValueError(f"a number of slots is a whole number from 1 to 999999, not {text!r}")
    return int(text)


def _merge(earlier: Host, later: Host) -> Host:
    if earlier.user and later.user and earlier.user != later.user:
        raise ValueError(f"an earlier line gives {later.name} the user {earlier.user}")
    most = earlier.max_slots or later.max_slots
    if earlier.max_slots and later.max_slots:
        most = earlier.max_slots + later.max_slots
    slots = earlier.slots + later.slots
    return replace(earlier, slots=slots, max_slots=most, user=earlier.user or later.user)
