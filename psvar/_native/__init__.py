"""The optional compiled core. Each of its loops has a twin in numpy, and gives that one's bits.

Only a NaN may differ, in its sign and payload, which follow the compiler's order of operands.
"""

import functools
import importlib
from typing import Any

_PLAN_FORMAT = 3


@functools.cache
def load() -> Any:
    """The extension module, or None where psvar was installed without a compiler."""
    try:
        core = importlib.import_module("psvar._native.core")
    except ImportError:
        return None
    # An older build, left in an editable install, would misread the plans.
    return core if getattr(core, "PLAN_FORMAT", 0) == _PLAN_FORMAT else None
