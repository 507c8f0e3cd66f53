"""The entries of a resumable loop's `state` and `local`: how each kind is read and restored."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from psvar._api import leaves
from psvar._api.storable import Decoder
from psvar._checkpoint.manifest import Entry
from psvar._data.dtypes import Array
from psvar._errors import CheckpointError, UsageError

_OF_GENERATORS = ("get_state", "set_state"), ("getstate", "setstate")
# The first is for psvar's own classes, whose public state_dict lacks what a resumed run needs.
_OF_OBJECTS = ("_state_for_resuming", "_resume_from"), ("state_dict", "load_state_dict")


_thread = threading.local()


def is_checkpointing() -> bool:
    """Whether psvar is calling an entry's `state_dict` or `load_state_dict`.

    A table module then has its `Table` in place of the rows, which the checkpoint holds anyway.
    """
    return getattr(_thread, "is_checkpointing", False)


@contextlib.contextmanager
def _checkpointing() -> Iterator[None]:
    _thread.is_checkpointing = True
    try:
        yield
    finally:
        _thread.is_checkpointing = False


class Access(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def checked(entries: Any, argument: str) -> Mapping[str, Any]:
    if entries is None:
        return {}
    if not (isinstance(entries, Mapping) and all(isinstance(key, str) and key for key in entries)):
        raise UsageError(f'{argument} must be a dict with names as keys, as in {{"model": model}}.')
    return entries


def of_generator(item: Any) -> Access | None:
    if isinstance(item, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(item, "bit_generator", item)
        return Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None if of_object(item) else _through(item, _OF_GENERATORS)


def of_object(item: Any) -> Access | None:
    return _through(item, _OF_OBJECTS)


def _through(item: Any, pairs: tuple[tuple[str, str], ...]) -> Access | None:
    for names in pairs:
        if all(callable(getattr(item, name, None)) for name in names):
            return Access(*(getattr(item, name) for name in names))
    return None


@_checkpointing()
def value_of(item: Any, name: str) -> Any:
    if access := of_object(item) or of_generator(item):
        return access.get()
    is_writable = isinstance(item, np.ndarray) and item.flags.writeable
    if is_writable or isinstance(item, dict | list) or leaves.is_tensor(item):
        return item
    raise UsageError(
        f"the entry {name!r} is a {type(item).__name__}, which cannot be restored in place. Keep "
        "it in a dict, pass that dict, and read and write it there in the loop. Other entries are "
        "lists, writable arrays, generators, and objects with state_dict and load_state_dict."
    )


@_checkpointing()
def restore(item: Any, name: str, node: Any, arrays: Mapping[str, tuple[Entry, Array]]) -> None:
    try:
        if access := of_object(item) or of_generator(item):
            access.set(Decoder(arrays, in_place=False).decode(node, access.get()))
        elif (value := Decoder(arrays, in_place=True).decode(node, item)) is not item:
            raise CheckpointError(f"it was saved as {_form(value)}, but is now {_form(item)}.")
    except Exception as error:  # an object's own method may raise anything
        raise CheckpointError(f"the entry {name!r} cannot be restored: {error}") from error


def _form(value: Any) -> str:
    shape = f" of {value.dtype} and shape {tuple(value.shape)}" if hasattr(value, "dtype") else ""
    return f"a {type(value).__name__}{shape}"
