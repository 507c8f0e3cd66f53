"""Lets the service thread have the GIL soon, while the user's thread runs pure Python.

An answer takes a dozen calls of MPI and numpy. Each gives the GIL up, and by default Python takes
5 ms to hand it back.
"""

import math
import sys

_DEFAULT_SECONDS = 0.005
_SHORT_SECONDS = 0.00005


def hand_over_soon() -> None:
    _replace_interval(_DEFAULT_SECONDS, _SHORT_SECONDS)


def hand_over_as_usual() -> None:
    _replace_interval(_SHORT_SECONDS, _DEFAULT_SECONDS)


def _replace_interval(old: float, new: float) -> None:
    """An interval that the program has chosen stays."""
    if math.isclose(sys.getswitchinterval(), old, rel_tol=0.1):
        sys.setswitchinterval(new)
