"""Turns nested values into JSON and named arrays, and back. Nothing is pickled or imported by name.

`_checkpoint/nodes.py` says what a node is.
"""

import collections
import copy
import importlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from psvar._api.tables.table import Table
from psvar._api.values import leaves, structure
from psvar._api.values.structure import SEQUENCES, Path, Split, imported_jax, is_jax_array, is_leaf
from psvar._checkpoint import nodes
from psvar._checkpoint.loop_state import EXTRA_PREFIX, Section
from psvar._checkpoint.manifest import ARRAY_DTYPES, Entry
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array, dtype_named
from psvar._errors import CheckpointError, UsageError

_DEEPEST = 100  # well within what pickle and json can recurse through
_LEAST_IN_ARRAY = 64  # a list of so many floats or ints is stored as an array
_MUTABLE = np.ndarray, dict, list, set, collections.deque
_DICTS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


def section(prefix: str, values: Mapping[str, Any]) -> Section:
    encoder = Encoder(prefix)
    made = {name: encoder.encode(value, (name,)) for name, value in values.items()}
    return Section(made, list(encoder.tensors.values()))


def decoded(saved: Mapping[str, Any], arrays: Mapping[str, tuple[Entry, Array]]) -> dict[str, Any]:
    decoder = Decoder(arrays, in_place=False)
    return {name: decoder.decode(node) for name, node in saved.items()}


class Encoder:
    def __init__(self, prefix: str) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._prefix = prefix
        self._ties = itertools.count()
        self._seen: dict[int, tuple[Any, dict[str, Any]]] = {}  # held, so that no id is reused

    def encode(self, value: Any, path: Path) -> Any:
        return structure.fold(value, _split_to_store, self._node, path)

    def _node(self, value: Any, path: Path, parts: Split | None, items: list[Any]) -> Any:
        """The nodes of one thing that can change, and is at several places, get the same "tie"."""
        node = self._container(value, path, parts, items) if parts else self._leaf(value, path)
        if isinstance(node, dict) and (isinstance(value, _MUTABLE) or leaves.is_tensor(value)):
            _, first = self._seen.setdefault(id(value), (value, node))
            if first is not node:
                node["tie"] = first.setdefault("tie", next(self._ties))
        return node

    def _container(self, value: Any, path: Path, parts: Split, items: list[Any]) -> Any:
        node = {"type": parts.kind, "class": type(value).__name__, "items": items}
        if parts.kind not in SEQUENCES:
            node["keys"] = [self.encode(key, (*path, key)) for key in parts.keys]
        return node | {"maxlen": value.maxlen} if parts.kind == "deque" else node

    def _leaf(self, value: Any, path: Path) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if leaves.is_tensor(value) and hasattr(value, "_psvar_table"):  # stands for a table's rows
            value = value._psvar_table
        if isinstance(value, Table):
            return {"type": "table", "name": value.name}
        is_derived = isinstance(value, str | int | float) and not isinstance(value, np.generic)
        if is_derived and self._prefix == EXTRA_PREFIX:  # an entry would come back as another type
            return nodes.of_number(json.loads(json.dumps(value)))
        if type(value) in (float, complex):
            return nodes.of_number(value)
        if isinstance(value, np.ndarray | np.str_) and value.dtype.kind == "U":
            items = self.encode(value.tolist(), path)
            return {"type": "strings", "items": [items]} if value.ndim else items
        if leaves.is_tensor(value) and value.is_sparse:
            parts = value._indices(), value._values(), list(value.shape), value.is_coalesced()
            return self.encode(parts, path) | {"type": "sparse tensor"}
        if type(value) in (list, tuple):  # of numbers
            node = self._array(np.array(value), _text(path), nodes.LIST_SUFFIX)
            return node | {"as": type(value).__name__}
        return self._array(value, _text(path))

    def _array(self, value: Any, path: str, suffix: str = "") -> dict[str, Any]:
        name = self._prefix + path
        while name + suffix in self.tensors:  # as for the keys 1 and "1"
            name += "'"
        node = {"type": "array", "name": name + suffix}
        node["as"], array, dtype = _as_array(value, path)
        if node["as"] == "jax key":
            node["impl"] = str(imported_jax().random.key_impl(value))
        if dtype not in ARRAY_DTYPES:
            raise UsageError(f"{path!r} has dtype {dtype}, which a checkpoint cannot hold.")
        array = np.require(array, array.dtype.newbyteorder("="), "C")
        self.tensors[node["name"]] = Tensor(node["name"], dtype, array.shape, [array].copy)
        return node


def _text(path: Path) -> str:
    return "/".join(map(format, path))


def _split_to_store(value: Any, path: Path) -> Split | None:
    if len(path) > _DEEPEST + 1:
        raise UsageError(
            f"{_text(path)[:80]!r} contains itself, or is nested over {_DEEPEST} deep."
        )
    if type(value) in (list, tuple) and len(value) >= _LEAST_IN_ARRAY:
        kinds = set(map(type, value))
        if kinds == {float} or (kinds == {int} and -(2**63) <= min(value) <= max(value) < 2**63):
            return None
    return _split(value)


def _split(value: Any) -> Split | None:
    """The containers that a checkpoint holds. Another subclass would come back as its base."""
    if value is None or type(value) is str or is_leaf(value):
        return None
    parts, kind = structure.split(value), type(value)
    is_plain = kind in SEQUENCES.values() or (kind.__module__, kind.__name__) == ("torch", "Size")
    is_held = parts and (is_plain or parts.kind in ("dict", "namedtuple"))
    return parts if is_held else structure.split_by_jax(value)


def _as_array(value: Any, path: str) -> tuple[str, Array, str]:
    """What it is, its values or at least their bytes, and their dtype."""
    if leaves.is_tensor(value):
        dtype = leaves.dtype_name(value.dtype)
        bits = value.detach().view(_torch().int16) if dtype == "bfloat16" else value
        return "tensor", leaves.read(bits, path), dtype
    if is_jax_array(value):
        jax = imported_jax()
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        kind = "jax key" if is_key else "weak jax" if value.weak_type else "jax"
        value = jax.random.key_data(value) if is_key else value
    elif type(value) is bytes:
        kind, value = "bytes", np.frombuffer(value, np.uint8)
    elif isinstance(value, np.ndarray | np.generic):
        kind = "numpy" if isinstance(value, np.ndarray) else "numpy scalar"
    else:
        raise UsageError(
            f"{path!r} is a {type(value).__name__}, which a checkpoint cannot hold. It holds "
            "arrays, tensors, numbers, strings, bytes and None, in dicts, lists, tuples, sets and "
            "JAX pytrees. A generator, or an object with a state_dict, must be an entry of its own."
        )
    array = np.asarray(leaves.read(value, path))
    return kind, array, array.dtype.name


def _torch() -> Any:
    return importlib.import_module("torch")


class Decoder:
    """`like` is what the script now has in a value's place. It lends its class and its device."""

    def __init__(self, arrays: Mapping[str, tuple[Entry, Array]], in_place: bool) -> None:
        """With `in_place`, it also keeps its dicts, lists and arrays, and they get the values."""
        self._arrays = arrays
        self._in_place = in_place
        self._filled: set[int] = set()
        self._tied: dict[int, Any] = {}

    def decode(self, node: Any, like: Any = None) -> Any:
        if not isinstance(node, dict):
            return node
        if "tie" not in node:
            return self._value(node, like)
        if node["tie"] not in self._tied:
            self._tied[node["tie"]] = self._value(node, like)
        return self._tied[node["tie"]]

    def _value(self, node: dict[str, Any], like: Any) -> Any:
        kind = node["type"]
        if kind == "array":
            return self._kept(self._array(node, like), like)
        if kind == "table":  # whose rows are loaded as any table's
            return like
        if kind == "json" or kind in nodes.ATOMS:
            return self._kept(nodes.plain(node, np.array), like)
        keys = list(map(self.decode, node.get("keys", range(len(node["items"])))))
        own = None if kind.endswith("set") else _split(like)
        likes = dict(zip(own.keys, own.children, strict=True)) if own else {}
        items = [self.decode(i, likes.get(k)) for k, i in zip(keys, node["items"], strict=True)]
        if kind == "sparse tensor":
            make = _torch().sparse_coo_tensor
            return self._kept(make(*items[:3], is_coalesced=items[3], check_invariants=True), like)
        if kind in SEQUENCES:
            more = [node["maxlen"]] if kind == "deque" else []
            return self._kept(SEQUENCES[kind](items, *more), like)
        by_key, is_alike = dict(zip(keys, items, strict=True)), type(like).__name__ == node["class"]
        if kind == "dict":
            return self._dict(node, by_key, like)
        if kind == "namedtuple":
            return (type(like) if is_alike else collections.namedtuple(node["class"], keys))(
                **by_key
            )
        if not (is_alike and own and own.form and list(own.keys) == keys):
            raise CheckpointError(f"it holds a {node['class']}, and the script has none like it.")
        return own.form.unflatten(items)

    def _dict(self, node: dict[str, Any], items: dict[Any, Any], like: Any) -> Any:
        if isinstance(like, dict) and self._may_fill(like):
            made = like
        else:  # a copy keeps a subclass's own state, such as a default factory
            made = copy.copy(like) if isinstance(like, dict) else _DICTS.get(node["class"], dict)()
        made.clear()
        for key, item in items.items():
            made[key] = item
        return made

    def _kept(self, value: Any, like: Any) -> Any:
        """In place, `like` takes the value if it can hold that."""
        if not (self._in_place and _can_hold(like, value) and self._may_fill(like)):
            is_moved = self._in_place and leaves.is_tensor(like) and leaves.is_tensor(value)
            return value.to(like.device) if is_moved else value
        if leaves.is_tensor(like):
            with _torch().no_grad():  # not detach(), through which a sparse tensor stays as it is
                like.copy_(value)
        elif isinstance(like, np.ndarray):
            like[...] = value
        else:
            like.clear()
            (like.update if isinstance(like, set) else like.extend)(value)
        return like

    def _may_fill(self, like: Any) -> bool:
        """What the script has at two places may have been two things when it was saved."""
        is_first = id(like) not in self._filled
        self._filled.add(id(like))
        return self._in_place and is_first

    def _array(self, node: dict[str, Any], like: Any) -> Any:
        (entry, raw), kind = self._arrays[node["name"]], node["as"]
        if kind == "tensor":
            return leaves.tensor_on(raw, getattr(_torch(), entry.dtype), entry.shape)
        array = raw.view(dtype_named(entry.dtype)).reshape(entry.shape)
        if "jax" not in kind:
            return nodes.plain(node, lambda _: array)
        jax = importlib.import_module("jax")
        if kind == "jax key":
            array = jax.random.wrap_key_data(array, impl=node["impl"])
        elif kind == "weak jax":
            array = leaves.weakly_typed(jax.numpy.asarray(array.dtype.type(0).item()))(array)
        return jax.device_put(
            array, like.sharding if is_jax_array(like) and like.committed else None
        )


def _can_hold(like: Any, value: Any) -> bool:
    if leaves.is_tensor(like) and leaves.is_tensor(value):
        return all(getattr(like, n) == getattr(value, n) for n in ("shape", "dtype", "layout"))
    if isinstance(like, np.ndarray) and isinstance(value, np.ndarray):
        has_room = like.dtype.kind == value.dtype.kind == "U" and like.itemsize >= value.itemsize
        is_alike = like.shape == value.shape and (has_room or like.dtype.name == value.dtype.name)
        return is_alike and like.flags.writeable
    is_alike = isinstance(value, list | set | collections.deque) and isinstance(like, type(value))
    return is_alike and getattr(like, "maxlen", None) == getattr(value, "maxlen", None)
