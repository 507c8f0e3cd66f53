"""Lays the leaves of a published tree out in one array of bytes, and reads them from there."""

import math
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._api.values import leaves
from psvar._api.values.structure import flatten, split_by_jax
from psvar._api.variables.variable import SharedVariable
from psvar._data.dtypes import Array, dtype_named
from psvar._errors import UsageError
from psvar._protocol import wording
from psvar._protocol.calls import Leaf
from psvar._protocol.chunks import CACHE_LINE

_OBJECT = "object"
_ROOM_FOR_OBJECTS = 4096  # bytes, beyond four times what the first version needs


class _Place(NamedTuple):
    """Stands for a leaf in a tree's structure."""

    path: str


class Tree:
    """Its leaves are ndarrays and tensors, or have been read into ndarrays.

    Text and other objects are pickled together, and follow the arrays with their length in front.
    """

    def __init__(self, tree: Any) -> None:
        self.given, self.rebuild = flatten(tree, "tree", _is_leaf)
        leaves.start_copies(self.given.values())
        self.objects = {path: leaf for path, leaf in self.given.items() if _is_object(leaf)}
        paths = sorted(self.given.keys() - self.objects.keys())
        self.arrays = {path: _array_of(self.given[path], path) for path in paths}
        self.forms: tuple[Leaf, ...] = (
            *((p, tuple(a.shape), leaves.dtype_name(a.dtype)) for p, a in self.arrays.items()),
            *((path, (), _OBJECT) for path in sorted(self.objects)),
        )
        self._array_bytes = sum(_padded(array.nbytes) for array in self.arrays.values())
        self._pickled = b""

    def pickle_objects(self, nbytes: int | None) -> int:
        """Returns the bytes of a version, which are `nbytes` once the first has set them."""
        if not self.objects:
            return self._array_bytes
        try:
            self._pickled = pickle.dumps(self.objects)
        except Exception as error:  # a class's own methods may raise anything
            raise UsageError(f"the tree holds what does not pickle: {error}") from None
        needed = self._array_bytes + 8 + len(self._pickled)
        if nbytes is not None and needed > nbytes:
            raise UsageError(
                f"{wording.some(list(map(repr, self.objects)), 3)} and the like have grown to "
                f"{len(self._pickled)} bytes, and this name has room for "
                f"{nbytes - self._array_bytes - 8}. Publish them under a new name."
            )
        return nbytes or _padded(needed + 3 * len(self._pickled) + _ROOM_FOR_OBJECTS)

    def structure(self) -> bytes:
        """Empty if it does not pickle. Readers then need `out`."""
        try:
            return pickle.dumps(self.rebuild({path: _Place(path) for path in self.given}))
        except Exception:  # a class's own methods may raise anything
            return b""

    def write_to(self, raw: Array) -> None:
        for array, place in self._places(raw):
            _copy(place, array)
        if self.objects:
            data = len(self._pickled).to_bytes(8, "little") + self._pickled
            raw[self._array_bytes :][: len(data)] = np.frombuffer(data, np.uint8)

    def read_from(self, raw: Array) -> None:
        for array, place in self._places(raw):
            _copy(array, place)
        if self.objects:
            length, data = np.split(raw[self._array_bytes :], [8])
            self._pickled = data[: int.from_bytes(length.data, "little")].tobytes()

    def _places(self, raw: Array) -> Iterator[tuple[Any, Any]]:
        start = 0
        for array in self.arrays.values():
            place, start = raw[start : start + array.nbytes], start + _padded(array.nbytes)
            if leaves.is_tensor(array):
                yield array, leaves.tensor_on(place, array.dtype, array.shape)
            else:
                yield array, place.view(array.dtype.newbyteorder("=")).reshape(array.shape)


class Destination(Tree):
    """A tree to fill. A leaf that cannot be written to is replaced by a new one of its kind."""

    def __init__(self, tree: Any) -> None:
        super().__init__(tree)
        self._tree = tree
        self._replaced = [path for path in self.arrays if not _is_writable(self.given[path])]
        for path in self._replaced:
            self.arrays[path] = np.empty_like(self.arrays[path])

    def result(self) -> Any:
        if not (self._replaced or self.objects):
            return self._tree
        new = {path: leaves.like(self.given[path], self.arrays[path]) for path in self._replaced}
        try:
            return self.rebuild(
                self.given | new | (pickle.loads(self._pickled) if self.objects else {})
            )
        except (AttributeError, ImportError) as error:
            raise UsageError(f"the tree cannot be built here: {error}") from None


def empty_tree(name: str, forms: Sequence[Leaf], structure: bytes) -> Any:
    """Of ndarrays."""
    try:
        arrays = {
            path: "" if dtype == _OBJECT else np.empty(shape, dtype_named(dtype))
            for path, shape, dtype in forms
        }
        places, rebuild = flatten(
            pickle.loads(structure), "tree", lambda node: type(node) is _Place
        )
    except (AttributeError, EOFError, ImportError, TypeError) as error:
        raise UsageError(
            f"the tree {name!r} cannot be built here, for a class or a dtype that it has "
            f"({type(error).__name__}: {error}). Pass a tree like it as out."
        ) from None
    return rebuild({path: arrays[place.path] for path, place in places.items()})


def view_of(raw: Array, form: Leaf) -> Array:
    """Of a tree that is one array."""
    _, shape, name = form
    dtype = dtype_named(name)
    return raw[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % CACHE_LINE


def _is_leaf(node: Any) -> bool:
    return leaves.is_array_or_number(node) or _is_object(node)


def _is_object(node: Any) -> bool:
    """A model is none: its `state_dict()` is meant."""
    if isinstance(node, str | bytes):
        return True
    is_known = node is None or isinstance(node, dict | list | tuple) or hasattr(node, "state_dict")
    return not (is_known or leaves.is_array_or_number(node) or split_by_jax(node))


def _is_writable(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return bool(leaf.flags.writeable)
    return leaves.is_tensor(leaf) or isinstance(leaf, SharedVariable)


def _array_of(leaf: Any, path: str) -> Any:
    if not leaves.is_tensor(leaf):
        return leaves.read_numbers(leaf, path)
    if not leaves.is_dense(leaf) or leaf.is_meta:
        raise UsageError(f"leaf {path!r} is no dense tensor. Convert it, or leave it out.")
    return leaf.detach()


def _copy(target: Any, source: Any) -> None:
    if leaves.is_tensor(target):
        target.copy_(source)
    else:
        target[...] = source
