"""Lets the service thread have the GIL soon, while the user's thread runs pure Python.

An answer takes a dozen calls of MPI and numpy. Each gives the GIL up, and by default Python takes
5 ms to hand it back.
"""

import os
import sys

_DEFAULT_MICROSECONDS = 5000
_SHORT_MICROSECONDS = 50


class _State:
    has_looked = False  # in this job, so that what the program sets later stays too
    has_lowered = False


def hand_over_soon() -> None:
    if not _State.has_looked:
        _State.has_looked = True
        _State.has_lowered = _replace_interval(_DEFAULT_MICROSECONDS, _SHORT_MICROSECONDS)


def hand_over_as_usual() -> None:
    if _State.has_lowered:
        _replace_interval(_SHORT_MICROSECONDS, _DEFAULT_MICROSECONDS)
    _State.has_looked = _State.has_lowered = False


def _replace_interval(old: int, new: int) -> bool:
    if is_unchanged := round(sys.getswitchinterval() * 1e6) == old:
        sys.setswitchinterval((new + 0.5) / 1e6)  # Python rounds down to microseconds
    return is_unchanged


os.register_at_fork(after_in_child=hand_over_as_usual)
