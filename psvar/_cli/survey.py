"""Puts the probe's questions to hosts, by the way in that the launcher would take."""

import json
import os
import shlex
import socket
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from psvar._cli import probe, slurm
from psvar._cli.hosts import Host
from psvar._cli.limited import run_limited

Questions = dict[str, list[Any]]  # a function of the probe, and its arguments
Answers = dict[str, Any]  # by function; or "error" alone, which says why there is no answer

_HOSTS_AT_ONCE = 64


def ask_each(questions: Mapping[Host, Questions], limit: float) -> dict[Host, Answers]:
    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        answers = pool.map(lambda host: ask(host, questions[host], limit), questions)
        return dict(zip(questions, answers, strict=True))


def ask(host: Host, questions: Questions, limit: float) -> Answers:
    command = _on_host(host, [sys.executable, "-", json.dumps(questions)])
    with open(probe.__file__, "rb") as source:
        ending = run_limited(command, limit, stdin=source)
    # A login script may print before the answer.
    _, mark, answer = ending.stdout.rpartition(probe.ANSWER_MARK)
    if ending.status == 0 and mark:
        return dict(json.loads(answer.splitlines()[0]))
    if ending.status is None:
        return {"error": f"no answer within {limit:g} s"}
    return {"error": " ".join(ending.last_lines(2)) or f"it ended with status {ending.status}"}


def _on_host(host: Host, command: list[str]) -> list[str]:
    if _is_this_machine(host.name):
        return command
    if slurm.in_allocation():
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host.name}", "--overlap", "--whole"]
        return ["srun", *step, "--mpi=none", *command]
    search_paths = [
        f"{name}={os.environ[name]}"
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
        if name in os.environ
    ]
    target = f"{host.user}@{host.name}" if host.user else host.name
    return [
        "ssh",
        "-x",
        "-o",
        "BatchMode=yes",
        target,
        shlex.join(["env", *search_paths, *command]),
    ]


def _is_this_machine(name: str) -> bool:
    own = socket.gethostname().lower()
    addresses = [address.partition("/")[0] for address in probe.interfaces().values()]
    return name.lower() in ("localhost", "127.0.0.1", "::1", own, own.partition(".")[0], *addresses)
