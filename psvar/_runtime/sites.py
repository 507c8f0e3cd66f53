"""Where the user's code is."""

import os
import sys
import sysconfig
import threading
import traceback
from types import CodeType, FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# These keep torch's compiler out of the process group's methods.
_WRAPPERS = "/torch/_compile.py", "/torch/_dynamo/eval_frame.py"
_MOST_NAMES = 1 << 16
# By instruction, as finding a line takes long. Each keeps its code, so that no id is used again.
_names: dict[tuple[int, int], tuple[CodeType, str]] = {}


def outside_psvar(frame: FrameType | None) -> FrameType | None:
    while frame and (
        frame.f_code.co_filename.startswith(_PACKAGE)
        or frame.f_code.co_filename.endswith(_WRAPPERS)
    ):
        frame = frame.f_back
    return frame


def _text(frame: FrameType, line: int = 0) -> str:
    return f"{frame.f_code.co_filename}:{line or frame.f_lineno} in {frame.f_code.co_name}"


def describe(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, and the library function that it is in."""
    innermost = own = outside_psvar(frame)
    if innermost is None:
        return "the end of the script"
    while own and own.f_code.co_filename.startswith((*_LIBRARIES, _PACKAGE, "<frozen")):
        own = own.f_back
    if own is None or own is innermost:
        return _text(innermost)
    return f"{_text(own)} (inside {_text(innermost)})"


def of_thread(thread: int) -> str | None:
    if thread == threading.get_ident():  # or this frame would hold itself, and its callers' arrays
        return caller()
    frame = sys._current_frames().get(thread)
    return describe(frame) if frame else None


def caller() -> str:
    return describe(sys._getframe())


def caller_name(depth: int = 2) -> str:
    """file:line, without the folder, which may differ from host to host.

    The innermost `depth` frames are known to be psvar's.
    """
    try:
        frame: FrameType | None = sys._getframe(depth)
    except ValueError:  # as for a function that `atexit` calls
        return ""
    while frame:
        code = frame.f_code
        if (known := _names.get(key := (id(code), frame.f_lasti))) is None:
            if len(_names) >= _MOST_NAMES:
                _names.clear()
            name = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
            known = _names[key] = code, "" if code.co_filename.startswith(_PACKAGE) else name
        if known[1]:
            return known[1]
        frame = frame.f_back
    return ""


def of_error(error: BaseException) -> str:
    """Where the user's code raised it."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [_text(*each) for each in frames if not each[0].f_code.co_filename.startswith(_PACKAGE)]
    return own[-1] if own else "an unknown place"
