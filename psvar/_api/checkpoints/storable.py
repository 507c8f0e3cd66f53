"""Turns nested values into JSON and named arrays, and back. Nothing is pickled or imported by name.

`_checkpoint/nodes.py` says what a node is.
"""

import collections
import contextlib
import copy
import importlib
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from psvar._api.tables.table import Table
from psvar._api.values import leaves
from psvar._api.values.structure import imported_jax, is_jax_array, is_leaf, split_by_jax
from psvar._checkpoint import nodes
from psvar._checkpoint.loop_state import EXTRA_PREFIX, Section
from psvar._checkpoint.manifest import ARRAY_DTYPES, Entry
from psvar._checkpoint.tensors import Tensor
from psvar._data.dtypes import Array, dtype_named
from psvar._errors import CheckpointError, UsageError

_DEEPEST = 100  # well within what pickle and json can recurse through
_LEAST_IN_ARRAY = 64  # a list of so many floats or ints is stored as an array
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MUTABLE = np.ndarray, dict, list, set, collections.deque
_DICTS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


def section(prefix: str, values: Mapping[str, Any]) -> Section:
    encoder = Encoder(prefix)
    made = {name: encoder.encode(value, name) for name, value in values.items()}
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

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        """The nodes of one thing that can change, and is at several places, get the same "tie"."""
        node = self._node(value, path, depth)
        if isinstance(value, _MUTABLE) or leaves.is_tensor(value):
            _, first = self._seen.setdefault(id(value), (value, node))
            if first is not node:
                node["tie"] = first.setdefault("tie", next(self._ties))
        return node

    def _node(self, value: Any, path: str, depth: int) -> Any:
        if depth > _DEEPEST:
            raise UsageError(f"{path[:80]!r} contains itself, or is nested over {_DEEPEST} deep.")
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
            return (
                {"type": "strings", "items": [self.encode(value.tolist(), path, depth)]}
                if value.ndim
                else str(value)
            )
        if type(value) in (list, tuple) and (numbers := _as_numbers(value)) is not None:
            return self._array(numbers, path, nodes.LIST_SUFFIX) | {"as": type(value).__name__}
        if leaves.is_tensor(value) and value.is_sparse:
            parts = value._indices(), value._values(), list(value.shape), value.is_coalesced()
            return self.encode(parts, path, depth) | {"type": "sparse tensor"}
        if is_leaf(value) or leaves.is_tensor(value) or type(value) is bytes:
            return self._array(value, path)
        kind, pairs = _taken_apart(value)
        if not kind:
            raise _refusal(value, path)
        pairs = list(pairs)
        items = [self.encode(child, f"{path}/{key}", depth + 1) for key, child in pairs]
        node = {"type": kind, "class": type(value).__name__, "items": items}
        if kind not in _SEQUENCES:
            node["keys"] = [self.encode(key, path, depth + 1) for key, _ in pairs]
        if kind == "deque":
            node["maxlen"] = value.maxlen
        return node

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


def _as_numbers(items: Any) -> Array | None:
    if len(items) >= _LEAST_IN_ARRAY and (kinds := set(map(type, items))) in ({float}, {int}):
        with contextlib.suppress(OverflowError):
            return np.array(items, np.float64 if float in kinds else np.int64)
    return None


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
    else:  # an enum, say
        raise _refusal(value, path)
    array = np.asarray(leaves.read(value, path))
    return kind, array, array.dtype.name


def _taken_apart(value: Any) -> tuple[str, Iterable[tuple[Any, Any]]]:
    """Its type of node, which is empty for what is no container, and its items by key or place."""
    kind = type(value)
    if isinstance(value, dict):
        return "dict", value.items()
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", zip(kind._fields, value, strict=True)
    if kind in _SEQUENCES.values():
        return kind.__name__, enumerate(value)
    if value is not None and (registered := split_by_jax(value)):
        return "pytree", zip(registered.keys, registered.children, strict=True)
    if (kind.__module__, kind.__name__) == ("torch", "Size"):
        return "tuple", enumerate(value)
    return "", ()


def _refusal(value: Any, path: str) -> UsageError:
    return UsageError(
        f"{path!r} is a {type(value).__name__}, which a checkpoint cannot hold. It holds arrays, "
        "tensors, numbers, strings, bytes and None, in dicts, lists, tuples, sets and JAX pytrees. "
        "A generator, or an object with a state_dict, must be an entry of its own."
    )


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
            value = self._array(node, like)
            return self._list(value, like) if node["as"] == "list" else value
        if kind == "json":
            return node["value"]
        if kind == "table":  # whose rows are loaded as any table's
            return like
        keys = [self.decode(key) for key in node["keys"]] if "keys" in node else None
        places = range(len(node["items"])) if keys is None else keys
        likes = {} if kind.endswith("set") else dict(_taken_apart(like)[1])
        items = [self.decode(i, likes.get(k)) for k, i in zip(places, node["items"], strict=True)]
        if kind in nodes.ATOMS:
            return nodes.ATOMS[kind](*items)
        if kind == "sparse tensor":
            return _torch().sparse_coo_tensor(
                *items[:3], is_coalesced=items[3], check_invariants=True
            )
        is_alike = type(like).__name__ == node["class"]
        if kind == "dict":
            return self._dict(node, dict(zip(places, items, strict=True)), like)
        if kind == "list":
            return self._list(items, like)
        fits = is_alike and getattr(like, "maxlen", None) == node.get("maxlen")
        if kind in ("set", "deque") and fits and self._may_fill(like):
            like.clear()
            (like.update if kind == "set" else like.extend)(items)
            return like
        if kind == "namedtuple":
            return (type(like) if is_alike else collections.namedtuple(node["class"], keys or []))(
                *items
            )
        if kind != "pytree":
            return _SEQUENCES[kind](items, *[node["maxlen"]] if kind == "deque" else [])
        if not (is_alike and (split := split_by_jax(like)) and list(split.keys) == keys):
            raise CheckpointError(f"it holds a {node['class']}, and the script has none like it.")
        return split.join(items)

    def _list(self, items: list[Any], like: Any) -> list[Any]:
        if isinstance(like, list) and self._may_fill(like):
            like[:] = items
            return like
        return items

    def _dict(self, node: dict[str, Any], items: dict[Any, Any], like: Any) -> Any:
        if isinstance(like, dict) and self._may_fill(like):
            made = like
        else:  # a copy keeps a subclass's own state, such as a default factory
            made = copy.copy(like) if isinstance(like, dict) else _DICTS.get(node["class"], dict)()
        made.clear()
        for key, item in items.items():
            made[key] = item
        return made

    def _may_fill(self, like: Any) -> bool:
        """What the script has at two places may have been two things when it was saved."""
        is_first = id(like) not in self._filled
        self._filled.add(id(like))
        return self._in_place and is_first

    def _array(self, node: dict[str, Any], like: Any) -> Any:
        (entry, raw), kind = self._arrays[node["name"]], node["as"]
        if kind == "tensor":
            return self._tensor(entry, raw, like)
        array = raw.view(dtype_named(entry.dtype)).reshape(entry.shape)
        if kind == "numpy":
            fits = isinstance(like, np.ndarray) and like.flags.writeable
            if fits and (like.shape, like.dtype.name) == entry[2:4] and self._may_fill(like):
                like[...] = array
                return like
            return array
        if kind in nodes.OF_ARRAY:
            return nodes.OF_ARRAY[kind](array)
        jax = importlib.import_module("jax")
        if kind == "jax key":
            array = jax.random.wrap_key_data(array, impl=node["impl"])
        elif kind == "weak jax":
            array = leaves.weakly_typed(jax.numpy.asarray(array.dtype.type(0).item()))(array)
        return jax.device_put(
            array, like.sharding if is_jax_array(like) and like.committed else None
        )

    def _tensor(self, entry: Entry, raw: Array, like: Any) -> Any:
        tensor = leaves.tensor_on(raw, getattr(_torch(), entry.dtype), entry.shape)
        if not (self._in_place and leaves.is_tensor(like)):
            return tensor
        if (like.shape, like.dtype) == (tensor.shape, tensor.dtype) and self._may_fill(like):
            like.detach().copy_(tensor)
            return like
        return tensor.to(like.device)
