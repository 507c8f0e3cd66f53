"""Puts the probe's questions to hosts, by the way in that the launcher would take."""

import contextlib
import json
import os
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from psvar._cli.display import name_some, say
from psvar._cli.hosts import environment, slurm
from psvar._cli.hosts.placement import LOOPBACK_NAMES, Host
from psvar._cli.probing import probe
from psvar._cli.time_limit import run_limited

Questions = dict[str, list[Any]]  # a function of the probe, and its arguments
Answers = dict[str, Any]  # by function; or "error" alone, which says why there is no answer

_HOSTS_AT_ONCE = 64
_QUIET_SECONDS = 4


class Askers(ThreadPoolExecutor):
    """Closing them abandons the questions under way, which Ctrl-C does not reach."""

    def __init__(self) -> None:
        super().__init__(_HOSTS_AT_ONCE)
        self._is_closed = False

    def on_tick(self, _seconds: float) -> None:
        if self._is_closed:
            raise CancelledError

    def close(self) -> None:
        self._is_closed = True
        self.shutdown(cancel_futures=True)


def ask_each(questions: Mapping[Host, Questions], limit: float) -> dict[Host, Answers]:
    with contextlib.closing(Askers()) as pool:
        asked = {h: pool.submit(ask, h, questions[h], limit, pool.on_tick) for h in questions}
        if late := wait(asked.values(), _QUIET_SECONDS).not_done:
            names = name_some(host.name for host in asked if asked[host] in late)
            say(f"psvar: waiting up to {limit:g} s for an answer from {names}")
        return {host: answer.result() for host, answer in asked.items()}


def ask(
    host: Host, questions: Questions, limit: float, on_tick: Callable[[float], None] | None = None
) -> Answers:
    command, shell_lines = _on_host(host)
    source = f"{Path(probe.__file__).read_text()}\nanswer({json.dumps(questions)!r})\n"
    if shell_lines:
        source = f"{shell_lines} <<'END_OF_PROBE'\n{source}END_OF_PROBE\n"
    env = environment.without_secrets(os.environ) if slurm.in_allocation() else None
    with tempfile.TemporaryFile() as stdin:
        stdin.write(os.fsencode(source))
        stdin.seek(0)
        ending = run_limited(command, limit, env=env, stdin=stdin, on_tick=on_tick)
    # A login script may print before the answer.
    _, mark, answer = ending.stdout.rpartition(probe.ANSWER_MARK)
    if ending.status == 0 and mark:
        return dict(json.loads(answer.splitlines()[0]))
    if ending.status is None:
        return {"error": f"no answer within {limit:g} s"}
    return {"error": " ".join(ending.last_lines(2)) or f"it ended with status {ending.status}"}


def _on_host(host: Host) -> tuple[list[str], str]:
    """The command that leads there, and what its shell must read first, if it is one."""
    python = [sys.executable, "-"]
    if is_this_machine(host.name):
        return python, ""
    if slurm.in_allocation():
        return slurm.on_host(host.name, python), ""
    # As input, since all users can read a command line. PATH stays as a plain mpirun finds it.
    names = [name for name in environment.passed_on(os.environ) if name != "PATH"]
    settings = [f"{name}={os.environ[name]}" for name in names if name.isidentifier()]
    lines = [f"command export {shlex.quote(setting)}" for setting in settings]
    target = f"{host.user}@{host.name}" if host.user else host.name
    command = ["ssh", "-x", "-o", "BatchMode=yes", target, "sh"]
    return command, "\n".join([*lines, f"exec {shlex.join(python)}"])


def is_this_machine(name: str) -> bool:
    own = socket.gethostname().lower()
    addresses = [address.partition("/")[0] for address in probe.interfaces().values()]
    return name.lower() in (*LOOPBACK_NAMES, own, own.partition(".")[0], *addresses)
