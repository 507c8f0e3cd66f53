"""Reads the JSON that stands for a nested value. `_api/checkpoints/storable.py` writes it.

A node is a number, string, boolean or null, or an object whose "type" says what it stands for.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from psvar._data.dtypes import Array

LIST_SUFFIX = " (list)"  # of the name of an array that stands for a long list of numbers


def of_number(number: complex) -> Any:
    """JSON has no complex numbers, infinities or NaN."""
    if isinstance(number, complex):
        return {"type": "complex", "items": [of_number(number.real), of_number(number.imag)]}
    is_plain = not isinstance(number, float) or math.isfinite(number)
    return number if is_plain else {"type": "float", "items": [repr(float(number))]}


# By type: what is made from a node's items alone.
ATOMS: dict[str, Callable[..., Any]] = {"float": float, "complex": complex, "strings": np.array}
# By what an array is restored as, where that needs no framework.
_OF_ARRAY: dict[str, Callable[[Array], Any]] = {
    "bytes": lambda array: array.tobytes(),
    "numpy scalar": lambda array: array[()],
    "list": lambda array: array.tolist(),
    "tuple": lambda array: tuple(array.tolist()),
}


def plain(node: Any, read: Callable[[str], Array], is_key: bool = False) -> Any:
    """As dicts, lists, tuples and ndarrays. `read` gives an array or a table's rows by name."""
    if not isinstance(node, dict):
        return node
    if (kind := node["type"]) == "json":
        return node["value"]
    if kind in ("array", "table"):
        return _OF_ARRAY.get(node.get("as", ""), np.asarray)(read(node["name"]))
    items = [plain(item, read, is_key) for item in node["items"]]
    if "keys" in node and not is_key:
        return dict(zip((plain(key, read, True) for key in node["keys"]), items, strict=True))
    if kind in ATOMS:
        return ATOMS[kind](*items)
    return tuple(items) if is_key or kind in ("tuple", "frozenset") else items


def leaves(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The nodes within it that have no items, each with the nodes of its keys."""
    if not (isinstance(node, dict) and "items" in node):
        yield path, node
        return
    for key, item in zip(node.get("keys", range(len(node["items"]))), node["items"], strict=True):
        yield from leaves(item, (*path, key))


def is_named(node: Any) -> bool:
    """Whether it was an array or a table."""
    return isinstance(node, dict) and "name" in node and node.get("as") not in ("list", "tuple")
