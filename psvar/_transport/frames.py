"""Control messages as bytes. They hold plain values and psvar's own records, and no code."""

import enum
import functools
import io
import numbers
import operator
import pickle
import sys
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any

import numpy as np

_PROTOCOL = 5
_VALUES = bool, int, float, complex, str, range, slice, PosixPath
# A user's np.int64, or member of an enum, travels as the plain value that it stands for.
_PLAIN: dict[type, Any] = {
    np.bool_: bool,
    numbers.Integral: int,
    numbers.Real: float,
    np.complexfloating: complex,
    str: str.__str__,
}


def _is_record(kind: type) -> bool:
    return kind.__module__.startswith("psvar.") and issubclass(kind, tuple | enum.Enum)


@functools.cache
def _allowed_class(module: str, name: str) -> type:
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(kind, type) and (kind in _VALUES or _is_record(kind))):
        raise pickle.UnpicklingError(f"a control message holds {module}.{name}, not psvar's own")
    return kind


class _Unpickler(pickle.Unpickler):
    find_class = staticmethod(_allowed_class)


def loads(frame: Any) -> Any:
    return _Unpickler(io.BytesIO(frame)).load()


class _Reducers(dict[type, Any]):
    def __missing__(self, kind: type) -> Any:
        if issubclass(kind, type):  # a class goes by its name
            raise KeyError(kind)
        convert = next((each for base, each in _PLAIN.items() if issubclass(kind, base)), None)
        if convert and not _is_record(kind):
            self[kind] = lambda value: (type(plain := convert(value)), (plain,))
        elif issubclass(kind, enum.Enum):  # which Python 3.11.2 would look up by `getattr`
            self[kind] = lambda member: (kind, (member.value,))
        else:
            self[kind] = operator.methodcaller("__reduce_ex__", _PROTOCOL)
        return self[kind]


class Writer:
    """Keeps its pickler, as making one takes longer than a small message does."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._pickler = pickle.Pickler(SimpleNamespace(write=self._pieces.append), _PROTOCOL)
        self._pickler.dispatch_table = _Reducers()

    def dumps(self, message: Any) -> bytes:
        try:
            self._pickler.dump(message)
            return b"".join(self._pieces)
        finally:
            self._pieces.clear()
            self._pickler.memo = {}
