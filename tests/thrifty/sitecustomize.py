"""Saves CPU time in each Python process of the tests. `conftest.py` puts it on their path."""

import functools
import gc
import os
import sys
import time


class _FreezeAtImports:
    """Modules live for ever, and their search for cycles is a quarter of torch's import time.

    Only the imports at the top of a script or a test file count. Later there are objects which
    the collector must see.
    """

    @staticmethod
    def find_spec(*_):
        frame = sys._getframe(1)
        while frame:
            code, module = frame.f_code, frame.f_globals.get("__name__", "")
            if code.co_name != "<module>" and not code.co_filename.startswith("<frozen importlib"):
                return
            if module == "__main__" or module.rpartition(".")[2].startswith("test_"):
                gc.freeze()
                return
            frame = frame.f_back


sys.meta_path.insert(0, _FreezeAtImports)

# The tests have more ranks than cores, and Linux does not yield to another session's processes.
# So a rank that spins would only keep those that it waits for from running.
os.sched_yield = functools.partial(time.sleep, 1e-4)
