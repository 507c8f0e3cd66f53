"""Runs a launcher as a child that gets this command's signals, and does not outlive it."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from psvar._cli import keeper
from psvar._cli.signals import Relay

_TICK_SECONDS = 0.05


def run_supervised(command: Sequence[str], env: Mapping[str, str], relay: Relay) -> int:
    """Returns the status, or minus the signal that ended the launcher."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", keeper.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as guard:

        def tell_keeper() -> None:
            """From the child, as this process may be killed before it learns the id."""
            assert guard.stdin
            os.write(guard.stdin.fileno(), str(os.getpid()).encode())

        # In this process group, the launcher would get Ctrl-C twice: directly and from the relay.
        # Outside it, nothing would stop it from taking what is typed for the shell.
        launcher = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL if os.isatty(0) else None,
            start_new_session=True,
            preexec_fn=tell_keeper,
        )
        while launcher.poll() is None:
            relay.pass_on(launcher.send_signal)
            time.sleep(_TICK_SECONDS)
        return launcher.returncode
