"""Shares a tree of arrays, as one variable for each leaf."""

import copy
import enum
import functools
import logging
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import numpy as np

import psvar
from psvar._store.dtypes import SUPPORTED, Array

Tree = TypeVar("Tree")
Rebuild = Callable[[dict[str, Any]], Any]  # makes a tree of leaves that are given by path

# A leaf may be replaced by one of the same or a lower level, in any width.
_NUMBER_LEVELS = {
    name: level
    for level, family in enumerate(["int", "float", "complex"])
    for name in SUPPORTED
    if family in name
}


def share(
    tree: Tree, name: str = "params", *, reduce: str = "mean", **options: Any
) -> "SharedTree[Tree]":
    """Declares each array in nested dicts, lists and tuples as the variable `name/its/path`.

    Writable ndarrays are used in place. With other leaves, such as JAX's, go on from the handle's
    `value`, which holds the root's starting values. `options` are those of `psvar.shared`, but
    integer leaves are never compressed.
    """
    if not isinstance(name, str) or not name:
        raise psvar.UsageError(f"name={name!r} is not valid. Pass a string that is not empty.")
    leaves, rebuild = _flatten(tree, name)
    if not leaves:
        raise psvar.UsageError(f"the tree {name!r} holds no arrays, so there is nothing to share.")
    # A declaration cannot be taken back, so all leaves are checked before the first.
    arrays = {path: _as_array(leaf, path) for path, leaf in leaves.items()}
    _refuse_repeats(leaves)
    chosen = {path: _options_for(array, path, options) for path, array in arrays.items()}
    variables = {
        path: psvar.shared(array, path, reduce=reduce, **chosen[path])
        for path, array in arrays.items()
    }
    return SharedTree(name, variables, leaves, rebuild)


class SharedTree(Generic[Tree]):
    """The variables of a tree. Made by `psvar.share`."""

    __module__ = "psvar"

    def __init__(
        self,
        name: str,
        variables: "dict[str, psvar.SharedVariable]",
        leaves: dict[str, Any],
        rebuild: Rebuild,
    ) -> None:
        self._name = name
        self._variables = variables
        self._in_place = {path for path, leaf in leaves.items() if variables[path].value is leaf}
        self._owners = {id(_owner(variable.value)) for variable in variables.values()}
        self._remember_form(leaves, rebuild)
        self._has_unread_pull = self._has_warned = False
        if copied := [each for path, each in variables.items() if path not in self._in_place]:
            copied[0]._mirror(lambda: None, self._note_pull)

    @property
    def variables(self) -> "Mapping[str, psvar.SharedVariable]":
        """The variable of each leaf, by its name."""
        return MappingProxyType(self._variables)

    @property
    def value(self) -> Tree:
        """The local tree, in the form last given. Assigning copies in. Neither sends anything."""
        self._has_unread_pull = False
        leaves = {
            path: convert(self._variables[path].value) for path, convert in self._converters.items()
        }
        if places := self._jax_places:  # in one call, which halves the cost of many small leaves
            arrays = _jax().device_put([leaves[path] for path in places], list(places.values()))
            leaves.update(zip(places, arrays, strict=True))
        tree: Tree = self._rebuild(leaves)
        return tree

    @value.setter
    def value(self, tree: Tree) -> None:
        leaves, rebuild = _flatten(tree, self._name)
        self._check_paths(leaves)
        arrays = {path: self._incoming(leaf, path) for path, leaf in leaves.items()}
        if self._has_unread_pull:
            self._warn_of_older_tree()
        for path, array in arrays.items():
            self._variables[path].value = array
        self._remember_form(leaves, rebuild)

    def sync(self, tree: Tree | None = None, *, weight: float = 1, barrier: bool = False) -> Tree:
        """Takes this worker's new tree, syncs all leaves in one step, and returns the merged tree.

        Leave `tree` out if its arrays were changed in place. The options are `psvar.sync`'s.
        """
        if tree is not None:
            self.value = tree
        psvar.sync(*self._variables.values(), weight=weight, barrier=barrier)
        return self.value

    def __repr__(self) -> str:
        return f"<psvar.SharedTree {self._name!r} of {len(self._variables)} variables>"

    def _note_pull(self) -> None:
        self._has_unread_pull = True

    def _warn_of_older_tree(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("psvar").warning(
                "psvar: the tree %r was set to values from before its last pull, which undoes that "
                "pull. After a load, a resume, psvar.sync() or the merge of an overlapped sync, go "
                "on from the handle's value.",
                self._name,
            )

    def _remember_form(self, leaves: dict[str, Any], rebuild: Rebuild) -> None:
        self._rebuild = rebuild
        self._converters = {
            path: _converter(leaf, path in self._in_place) for path, leaf in leaves.items()
        }
        self._jax_places = {
            path: leaf.sharding if leaf.committed else None
            for path, leaf in leaves.items()
            if _is_jax_array(leaf)
        }

    def _check_paths(self, leaves: dict[str, Any]) -> None:
        if leaves.keys() == self._variables.keys():
            return
        differences = {
            "lacks": self._variables.keys() - leaves.keys(),
            "has gained": leaves.keys() - self._variables.keys(),
        }
        said = [f"{verb} {_some(paths)}" for verb, paths in differences.items() if paths]
        raise psvar.UsageError(
            f"the structure of the tree {self._name!r} has changed: it {' and '.join(said)}. Pass "
            "the leaves that were shared, and share new ones under another name."
        )

    def _incoming(self, leaf: Any, path: str) -> Array:
        variable, array = self._variables[path], _as_array(leaf, path)
        if array is variable.value:
            return array
        fits = array.dtype == variable.dtype or _level(array) <= _level(variable.value)
        if array.shape != variable.shape or not fits:
            raise psvar.UsageError(
                f"leaf {path!r} is {array.dtype} of shape {array.shape}, but was shared as "
                f"{variable.dtype} of shape {variable.shape}. Keep its shape and kind of number."
            )
        # As in {"now": new, "before": tree["now"]}, where one write would spoil the next.
        return array.copy() if id(_owner(array)) in self._owners else array


def _some(paths: Iterable[str]) -> str:
    names = sorted(map(repr, paths))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _jax() -> Any:
    """JAX if the program has imported it. If it has not, no tree holds anything of JAX's."""
    return sys.modules.get("jax")


def _is_jax_array(leaf: Any) -> bool:
    return _jax() is not None and isinstance(leaf, _jax().Array)


def _is_leaf(node: Any) -> bool:
    return isinstance(node, np.ndarray | np.generic | int | float | complex) or _is_jax_array(node)


def _flatten(tree: Any, name: str) -> tuple[dict[str, Any], Rebuild]:
    """The leaves by path, and a way to make the same tree of other leaves that keeps none alive."""
    leaves: dict[str, Any] = {}
    return leaves, _collect(tree, name, leaves, ())


def _collect(node: Any, path: str, leaves: dict[str, Any], ancestors: tuple[int, ...]) -> Rebuild:
    if node is None:
        return lambda _: None
    if _is_leaf(node):
        if path in leaves:
            raise psvar.UsageError(f"two leaves would both be named {path!r}. Rename a key.")
        leaves[path] = node
        return lambda by_path: by_path[path]
    if id(node) in ancestors:
        raise psvar.UsageError(f"{path!r} contains itself, so it is no tree.")
    children, join = _split(node, path)
    parts = [
        _collect(child, f"{path}/{_key_text(key, path)}", leaves, (*ancestors, id(node)))
        for key, child in children
    ]
    return lambda by_path: join([part(by_path) for part in parts])


def _split(node: Any, path: str) -> tuple[Iterable[tuple[Any, Any]], Callable[[list[Any]], Any]]:
    """A container's keys and children, and what makes one like it from new children."""
    kind: Any = type(node)
    if isinstance(node, dict):
        blank = _refilled(node, [None] * len(node))
        return node.items(), lambda children: _refilled(blank, children)
    if isinstance(node, tuple) and hasattr(kind, "_fields"):
        return zip(kind._fields, node, strict=True), kind._make
    if isinstance(node, list | tuple):
        return enumerate(node), kind
    if jax := _jax():
        found, form = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
        if all(keys for keys, _ in found):  # what JAX takes for a leaf has no key
            return [(_plain_key(key), child) for (key,), child in found], form.unflatten
    raise psvar.UsageError(
        f"{path!r} is a {kind.__name__}, which cannot be shared. A tree holds numpy arrays, JAX "
        "arrays, numbers and None, in dicts, lists, tuples and classes registered with JAX."
    )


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
    raise psvar.UsageError(
        f"{path!r} has the key {key!r}, which may not read the same on every worker. Use strings, "
        "integers, enums or tuples of those."
    )


def _as_array(leaf: Any, path: str) -> Array:
    if _is_jax_array(leaf) and isinstance(leaf, _jax().core.Tracer):
        raise psvar.UsageError(
            f"leaf {path!r} is being traced, and has no value. Call psvar outside jit and grad."
        )
    if isinstance(leaf, np.ma.MaskedArray):
        raise psvar.UsageError(f"leaf {path!r} is a masked array. Pass x.filled().")
    try:
        array: Array = np.asanyarray(leaf)
    except (TypeError, RuntimeError) as error:  # a random key, or a donated array
        raise psvar.UsageError(f"leaf {path!r} cannot be read: {error}") from None
    if array.dtype.name not in _NUMBER_LEVELS:
        raise psvar.UsageError(
            f"leaf {path!r} has dtype {array.dtype}, which cannot be shared. Leave it out of the "
            f"tree, or convert it to one of {', '.join(_NUMBER_LEVELS)}."
        )
    if array is not leaf:
        array = array.view()
        array.flags.writeable = False  # so that psvar takes a copy
    return array


def _options_for(array: Array, path: str, options: dict[str, Any]) -> dict[str, Any]:
    if array.dtype.kind != "i":
        return options
    if options.get("optimizer") is not None:
        raise psvar.UsageError(
            f"an optimizer needs a float dtype, but leaf {path!r} is {array.dtype}. Share the "
            "integers as a tree of their own."
        )
    return options | {"compress": None}


def _level(array: Array) -> int:
    return _NUMBER_LEVELS[array.dtype.name]


def _owner(array: Array) -> object:
    return array if array.base is None else array.base


def _refuse_repeats(leaves: dict[str, Any]) -> None:
    first_paths: dict[int, str] = {}
    for path, leaf in leaves.items():
        in_place = isinstance(leaf, np.ndarray) and leaf.flags.writeable and leaf.size
        if in_place and (first := first_paths.setdefault(id(leaf), path)) != path:
            raise psvar.UsageError(
                f"leaves {first!r} and {path!r} are the same array, so its changes would count "
                "twice. Put None in place of one, or pass a copy."
            )


def _converter(leaf: Any, in_place: bool) -> Callable[[Array], Any]:
    """What turns a variable's array into a leaf like this one, or into what JAX makes one of."""
    if _is_jax_array(leaf):
        # JAX may keep the memory that it is given, or read it later, so it gets a copy.
        return functools.partial(np.array, dtype=leaf.dtype)
    if in_place:
        return lambda array: array
    if isinstance(leaf, np.ndarray):
        return np.array
    if isinstance(leaf, np.generic):
        return lambda array: array[()]
    return lambda array: array.item()
