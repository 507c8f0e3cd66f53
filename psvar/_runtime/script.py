"""`python -m psvar._runtime.script train.py args…`: how `psvar run` starts each rank.

It runs the script as Python would, but any failure ends the job: one before `psvar.init`, and a
bare `raise SystemExit(3)`, which no hook can see.
"""

import io
import os
import runpy
import sys

from psvar._errors import Preempted
from psvar._runtime import exits
from psvar._transport import launcher


def main() -> None:
    del sys.argv[0]
    path = sys.argv[0]
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Under a launcher this is a pipe, and a job would print nothing for minutes. Whole
        # lines also keep the ranks' output apart.
        sys.stdout.reconfigure(line_buffering=True, write_through=False)
    if (launch := launcher.detect(os.environ)) and launch.size != 1:
        exits.guard(launch.rank)
    try:
        runpy.run_path(path, run_name="__main__")
    except Preempted:
        raise
    except SystemExit as error:
        raise exits.watched(error) from None
    except BaseException as error:
        _hide_own_frames(error, path)
        sys.excepthook(type(error), error, error.__traceback__)
        raise exits.watched(
            SystemExit(130 if isinstance(error, KeyboardInterrupt) else 1)
        ) from None


def _hide_own_frames(error: BaseException, path: str) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != path:
        trace = trace.tb_next
    error.__traceback__ = trace


if __name__ == "__main__":
    main()
