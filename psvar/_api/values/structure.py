"""The one walk over trees: takes them apart into leaves, names those, and builds them again.

A tree's form is hashable, and has all that the plan of a call depends on: its containers with their
keys, and each leaf's type, dtype and shape. It keeps no leaf alive.
"""

import collections
import contextlib
import copy
import enum
import functools
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psvar._api.values.convertible import refuse_cuda_array
from psvar._errors import UsageError

Rebuild = Callable[[dict[str, Any]], Any]  # makes a tree of leaves that are given by path
IsLeaf = Callable[[Any], bool]

_STANDARD = (dict, list, tuple, collections.OrderedDict, collections.defaultdict)
_NUMBERS = {float, int}
_UNFIT, _CYCLE = object(), object()  # forms, for which `paths` raises


class _Node(tuple[type, Sequence[Any], tuple[Any, ...]]):
    """The form of a container: its type, its keys and its children's forms."""

    join: Callable[[list[Any]], Any] | None = None  # unless the type makes one of its children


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


def is_tensor(leaf: Any) -> bool:
    """If the program has not imported torch, it has no tensors."""
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_leaf(node: Any) -> bool:
    return isinstance(node, np.ndarray | np.generic | int | float | complex) or is_jax_array(node)


def walk(node: Any, found: list[Any], ends: IsLeaf, ancestors: tuple[int, ...] = ()) -> Any:
    """Returns the tree's form, and adds its leaves to `found`."""
    kind, split = type(node), None
    if kind in _NUMBERS:
        found.append(node)
        return kind
    if kind is np.ndarray:
        found.append(node)
        return kind, node.dtype, node.shape
    if node is None:
        return None
    keys: Sequence[Any]
    if kind is dict:
        keys, children = tuple(node), node.values()
    elif ends(node):
        found.append(node)
        return _form_of_leaf(node)
    elif kind is list or kind is tuple:
        keys, children = range(len(node)), node
    elif split := _split(node):
        keys, children = tuple(split.keys), split.children
    else:
        found.append(node)
        return _UNFIT
    if id(node) in ancestors:
        return _CYCLE
    ancestors += (id(node),)
    form = _Node((kind, keys, tuple([walk(child, found, ends, ancestors) for child in children])))
    if split:
        form.join = split.join
    return form


def _form_of_leaf(leaf: Any) -> Any:
    kind = type(leaf)
    if is_tensor(leaf):
        return kind, leaf.dtype, None if leaf.is_nested else leaf.shape
    if is_jax_array(leaf):
        return kind, leaf.dtype, leaf.shape
    if kind is list or kind is tuple:  # of numbers
        return kind, *map(type, leaf)
    # Only reading it tells what any other is, so it equals none.
    return kind if isinstance(leaf, np.generic | numbers.Number) else object()


def paths(form: Any, found: list[Any], name: str) -> list[str]:
    """Those of the leaves, in their order. It refuses what is no tree."""
    named: dict[str, None] = {}
    _add_paths(form, found, name, named)
    return list(named)


def _add_paths(form: Any, found: list[Any], path: str, named: dict[str, None]) -> None:
    if type(form) is _Node:
        for key, child in zip(form[1], form[2], strict=True):
            _add_paths(child, found, f"{path}/{_key_text(key, path)}", named)
    elif form is _CYCLE:
        raise UsageError(f"{path!r} contains itself, so it is no tree.")
    elif form is _UNFIT:
        raise _refusal(found[len(named)], path)
    elif form is not None:
        if path in named:
            raise UsageError(f"two leaves would both be named {path!r}. Rename a key.")
        named[path] = None


def build(form: Any, made: list[Any]) -> Any:
    """A tree of this form, with these leaves."""
    return _build(form, iter(made)) if type(form) is _Node else made[0] if made else None


def _build(form: Any, made: Iterator[Any]) -> Any:
    kind, keys, forms = form
    children = [
        _build(each, made) if type(each) is _Node else None if each is None else next(made)
        for each in forms
    ]
    return dict(zip(keys, children, strict=True)) if kind is dict else (form.join or kind)(children)


def flatten(tree: Any, name: str, ends: IsLeaf = is_leaf) -> tuple[dict[str, Any], Rebuild]:
    """The leaves by path, and a way to make the same tree of others."""
    found: list[Any] = []
    named = paths(form := walk(tree, found, ends), found, name)
    return dict(zip(named, found, strict=True)), lambda new: build(form, [new[p] for p in named])


def _split(node: Any) -> _Split | None:
    registered = split_by_jax(node)
    if isinstance(node, dict | list | tuple):
        # Its own keys name the leaves wherever they can, whether or not JAX knows the class.
        with contextlib.suppress(Exception):  # a subclass's own methods may raise anything
            plain = _split_plainly(node)
            if type(node) in _STANDARD or _loses_nothing(plain, registered):
                return plain
    return registered


def _refusal(node: Any, path: str) -> UsageError:
    if isinstance(node, dict | list | tuple):
        return UsageError(
            f"{path!r} is a {type(node).__name__}, which psvar cannot build anew from its "
            "items. Use a plain dict, list or tuple, or register the class with JAX."
        )
    refuse_cuda_array(node, repr(path))
    return UsageError(
        f"{path!r} is a {type(node).__name__}, which cannot be shared. A tree holds arrays, "
        "numbers and None, in dicts, lists, tuples and classes registered with JAX."
    )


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
