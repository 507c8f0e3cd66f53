"""The one codec of nested values: takes them apart into leaves, names those, and builds them again.

`split` and `split_by_jax` say what a container is, and `fold` walks by them, for checkpoints and
checksums. `walk` does so for the calls that carry trees, where each microsecond counts. It gives a
tree's form, which is hashable, and has all that the plan of a call depends on: its containers with
their keys, and each leaf's type, dtype and shape. It keeps no leaf alive.
"""

import argparse
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from types import NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from psvar._api.values.convertible import refuse_cuda_array
from psvar._errors import UsageError

Rebuild = Callable[[dict[str, Any]], Any]  # makes a tree of leaves that are given by path
IsLeaf = Callable[[Any], bool]
Path = tuple[Any, ...]  # the keys that lead to a node
Join = Callable[[list[Any]], Any]  # makes a container like another from new children
Result = TypeVar("Result")

SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_STANDARD = {dict, list, tuple, collections.OrderedDict, collections.defaultdict, NoneType}
_NUMBERS = {float, int}
_UNFIT, _CYCLE = object(), object()  # forms, for which `paths` raises


class _Node(tuple[type, Sequence[Any], tuple[Any, ...]]):
    """The form of a container: its type, its keys and its children's forms."""

    join: Join | None = None  # unless the type makes one of its children


class Split(NamedTuple):
    """One container."""

    kind: str  # of `SEQUENCES`, or "dict", "namedtuple", "pytree", "mapping" or "record"
    keys: Iterable[Any]
    children: Iterable[Any]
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


def split(node: Any) -> Split | None:
    """By its own items or fields, or None if it has none. It copies nothing that may be long."""
    kind = type(node)
    if kind is list or kind is tuple:
        return Split(kind.__name__, range(len(node)), node)
    if isinstance(node, tuple) and hasattr(kind, "_fields"):
        return Split("namedtuple", kind._fields, node)
    if isinstance(node, (dict, Mapping)):
        return Split("dict" if isinstance(node, dict) else "mapping", node.keys(), node.values())
    if isinstance(node, (list, tuple, collections.deque, Set)):
        names = (name for name, base in SEQUENCES.items() if isinstance(node, base))
        return Split(next(names, "set"), range(len(node)), node)
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(node) if field.compare]
        return Split("record", fields, [getattr(node, name, None) for name in fields])
    if isinstance(node, SimpleNamespace | argparse.Namespace):
        return Split("mapping", vars(node).keys(), vars(node).values())
    return None


def split_by_jax(node: Any) -> Split | None:
    """None unless the node's class is registered with JAX."""
    if type(node) in _STANDARD or not (jax := imported_jax()):
        return None
    found, form = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    if not all(keys for keys, _ in found):  # what JAX takes for a leaf has no key
        return None
    keys = [_plain_key(key) for (key,), _ in found]
    return Split("pytree", keys, [child for _, child in found], form)


def fold(
    node: Any,
    take_apart: Callable[[Any, Path], Split | None],
    combine: Callable[[Any, Path, Split | None, list[Result]], Result],
    path: Path = (),
) -> Result:
    """What `combine` makes of the node, given what it has made of each child."""
    if not (parts := take_apart(node, path)):
        return combine(node, path, None, [])
    pairs = zip(parts.keys, parts.children, strict=False)
    made = [fold(child, take_apart, combine, (*path, key)) for key, child in pairs]
    return combine(node, path, parts, made)


def sample(value: Any, depth: int, most: int | None = None) -> dict[Path, Any]:
    """Its leaves down to that depth, among the first `most` children of each container."""
    found: dict[Path, Any] = {}

    def take_apart(node: Any, path: Path) -> Split | None:
        is_end = len(path) == depth or is_leaf(node) or isinstance(node, str | Set)  # has no order
        if not is_end and (parts := split(node) or split_by_jax(node)):
            return parts._replace(keys=itertools.islice(parts.keys, most))
        found[path] = node
        return None

    fold(value, take_apart, lambda *_: None)
    return found


def walk(node: Any, found: list[Any], ends: IsLeaf, ancestors: tuple[int, ...] = ()) -> Any:
    """Returns the tree's form, and adds its leaves to `found`."""
    kind, join = type(node), None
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
    elif parts := _split_to_join(node):
        keys, children, join = tuple(parts.keys), parts.children, _joiner(node, parts)
    else:
        found.append(node)
        return _UNFIT
    if id(node) in ancestors:
        return _CYCLE
    ancestors += (id(node),)
    form = _Node((kind, keys, tuple([walk(child, found, ends, ancestors) for child in children])))
    if join:
        form.join = join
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


def _split_to_join(node: Any) -> Split | None:
    """None unless it can be built again."""
    registered = split_by_jax(node)
    if isinstance(node, dict | list | tuple) and (plain := split(node)):
        # Its own keys name the leaves wherever they can, whether or not JAX knows the class.
        with contextlib.suppress(Exception):  # a subclass's own methods may raise anything
            if type(node) in _STANDARD or _loses_nothing(node, plain, registered):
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


def _joiner(node: Any, parts: Split) -> Join:
    if parts.kind == "dict":
        return functools.partial(_refilled, _refilled(node, [None] * len(node)))
    kind = type(node)._make if parts.kind == "namedtuple" else type(node)
    join: Join = parts.form.unflatten if parts.kind == "pytree" else kind
    return join


def _loses_nothing(node: Any, plain: Split, registered: Split | None) -> bool:
    """Whether a subclass is no more than its items. Its constructor may take anything."""
    again = split(twin := _joiner(node, plain)(list(plain.children)))
    if not again or list(map(type, again.children)) != list(map(type, plain.children)):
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
