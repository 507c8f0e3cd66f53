"""`python -m psvar._runtime.script train.py args…`: how `psvar run` starts each rank.

It runs the script as Python would, but any failure ends the job: one before `psvar.init`, and a
bare `raise SystemExit(3)`, which no hook can see.
"""

import io
import os
import runpy
import sys

from psvar._runtime import exits
from psvar._transport import launcher


def main() -> None:
    del sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under a launcher this is a pipe, and a job would print nothing for minutes.
        sys.stdout.reconfigure(line_buffering=True)
    if (launch := launcher.detect(os.environ)) and launch.size != 1:
        exits.guard(launch.rank)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        raise exits.watched(error) from None


if __name__ == "__main__":
    main()
