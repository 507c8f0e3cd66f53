"""The optional compiled core. Each of its loops has a twin in numpy, and gives that one's bits.

Only a NaN may differ, in its sign and payload, which follow the compiler's order of operands.
"""

import functools
import importlib
from typing import Any


@functools.cache
def load() -> Any:
    """The extension module, or None where psvar was installed without a compiler."""
    try:
        return importlib.import_module("psvar._native.core")
    except ImportError:
        return None
