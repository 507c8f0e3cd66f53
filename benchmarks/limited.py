"""Runs a job so that neither a hang nor Ctrl-C leaves its processes behind."""

import subprocess
from typing import Any


def run_limited(
    command: list[str], seconds: int, **options: Any
) -> "subprocess.CompletedProcess[Any]":
    limited = ["timeout", "--kill-after=10", str(seconds), *command]
    with subprocess.Popen(limited, stdin=subprocess.DEVNULL, **options) as job:
        try:
            output = job.communicate()
        except BaseException:
            job.terminate()  # Ctrl-C misses the process group of `timeout`, which passes this on.
            job.wait()
            raise
    return subprocess.CompletedProcess(limited, job.returncode, *output)
