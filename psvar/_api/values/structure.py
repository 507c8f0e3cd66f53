"""Takes a tree apart into leaves that are named by their paths, and puts it together again."""

import collections
import contextlib
import copy
import enum
import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._api.values.foreign import refuse_cuda_array
from psvar._errors import UsageError

Rebuild = Callable[[dict[str, Any]], Any]  # makes a tree of leaves that are given by path
IsLeaf = Callable[[Any], bool]

_STANDARD = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)


class _Split(NamedTuple):
    """One container."""

    keys: Sequence[Any]
    children: list[Any]
    join: Callable[[list[Any]], Any]  # makes one like it from new children
    form: Any = None  # JAX's account of it, which includes its static data


def imported_jax() -> Any:
    """JAX if the program has imported it. If it has not, no tree holds anything of JAX's."""
    return sys.modules.get("jax")


def is_jax_array(leaf: Any) -> bool:
    return imported_jax() is not None and isinstance(leaf, imported_jax().Array)


def is_leaf(node: Any) -> bool:
    return isinstance(node, np.ndarray | np.generic | int | float | complex) or is_jax_array(node)


def flatten(tree: Any, name: str, ends: IsLeaf = is_leaf) -> tuple[dict[str, Any], Rebuild]:
    """The leaves by path, and a way to make the same tree of other leaves that keeps none alive."""
    leaves: dict[str, Any] = {}
    return leaves, _collect(tree, name, leaves, (), ends)


def _collect(
    node: Any, path: str, leaves: dict[str, Any], ancestors: tuple[int, ...], ends: IsLeaf
) -> Rebuild:
    if node is None:
        return lambda _: None
    if ends(node):
        if path in leaves:
            raise UsageError(f"two leaves would both be named {path!r}. Rename a key.")
        leaves[path] = node
        return lambda by_path: by_path[path]
    if id(node) in ancestors:
        raise UsageError(f"{path!r} contains itself, so it is no tree.")
    keys, children, join, _ = _split(node, path)
    parts = [
        _collect(child, f"{path}/{_key_text(key, path)}", leaves, (*ancestors, id(node)), ends)
        for key, child in zip(keys, children, strict=True)
    ]
    return lambda by_path: join([part(by_path) for part in parts])


def _split(node: Any, path: str) -> _Split:
    registered = split_by_jax(node)
    if isinstance(node, dict | list | tuple):
        # Its own keys name the leaves wherever they can, whether or not JAX knows the class.
        with contextlib.suppress(Exception):  # a subclass's own methods may raise anything
            plain = _split_plainly(node)
            if type(node) in _STANDARD or _loses_nothing(plain, registered):
                return plain
        if registered is None:
            raise UsageError(
                f"{path!r} is a {type(node).__name__}, which psvar cannot build anew from its "
                "items. Use a plain dict, list or tuple, or register the class with JAX."
            )
    if registered is None:
        refuse_cuda_array(node, repr(path))
        raise UsageError(
            f"{path!r} is a {type(node).__name__}, which cannot be shared. A tree holds arrays, "
            "numbers and None, in dicts, lists, tuples and classes registered with JAX."
        )
    return registered


def _split_plainly(node: Any) -> _Split:
    kind = type(node)
    if isinstance(node, dict):
        blank = _refilled(node, [None] * len(node))
        return _Split(list(node), list(node.values()), functools.partial(_refilled, blank))
    if isinstance(node, tuple) and hasattr(kind, "_fields"):
        return _Split(kind._fields, list(node), kind._make)
    return _Split(range(len(node)), list(node), kind)


def split_by_jax(node: Any) -> _Split | None:
    """None unless the node's class is registered with JAX."""
    if type(node) in _STANDARD or not (jax := imported_jax()):
        return None
    found, form = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    if not all(keys for keys, _ in found):  # what JAX takes for a leaf has no key
        return None
    keys = [_plain_key(key) for (key,), _ in found]
    return _Split(keys, [child for _, child in found], form.unflatten, form)


def _loses_nothing(plain: _Split, registered: _Split | None) -> bool:
    """Whether a subclass is no more than its items. Its constructor may take anything."""
    twin = plain.join(plain.children)
    if list(map(type, _split_plainly(twin).children)) != list(map(type, plain.children)):
        return False
    if registered is None:
        return True
    has_same_children = sorted(map(id, plain.children)) == sorted(map(id, registered.children))
    rebuilt = split_by_jax(twin)
    return has_same_children and rebuilt is not None and bool(rebuilt.form == registered.form)


def _refilled(original: dict[Any, Any], children: list[Any]) -> dict[Any, Any]:
    refilled = copy.copy(original)  # keeps a subclass's state, such as a default factory
    for key, child in zip(original, children, strict=True):
        refilled[key] = child
    return refilled


def _plain_key(jax_key: Any) -> Any:
    fields = (getattr(jax_key, name) for name in ("key", "name", "idx") if hasattr(jax_key, name))
    return next(fields, str(jax_key))


def _key_text(key: Any, path: str) -> str:
    if isinstance(key, enum.Enum):
        return key.name
    if isinstance(key, str | int | numbers.Integral):
        return str(key)
    if isinstance(key, tuple):
        return "/".join(_key_text(part, path) for part in key)
    raise UsageError(
        f"{path!r} has the key {key!r}, which may not read the same on every worker. Use strings, "
        "integers, enums or tuples of those."
    )
