"""The optional compiled core. Each of its loops has a twin in numpy, and gives that one's bits.

Only a NaN may differ, in its sign and payload, which follow the compiler's order of operands.
"""

import functools
import importlib
import os
from typing import Any

_PLAN_FORMAT = 15


@functools.cache
def load() -> Any:
    """The extension module, or None where psvar was installed without a compiler."""
    try:
        core = importlib.import_module("psvar._native.core")
    except ImportError:
        return None
    # An older build, left in an editable install, would misread the plans.
    if getattr(core, "PLAN_FORMAT", 0) != _PLAN_FORMAT:
        return None
    threads = os.environ.get("OMP_NUM_THREADS", "")  # `psvar run` sets it to a rank's cores
    core.use_threads(int(threads) if threads.isdecimal() else 1)
    return core
