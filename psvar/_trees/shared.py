"""Shares a tree of arrays, as one variable for each leaf."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import numpy as np

from psvar._adapting import (
    SUPPORTED,
    Array,
    Rebuild,
    SharedVariable,
    UsageError,
    checked_name,
    current,
    fitting,
    flatten,
    imported_jax,
    is_jax_array,
    like,
    read,
    start_copies,
    weakly_typed,
    wording,
)
from psvar._adapting.storage import Attachment

Tree = TypeVar("Tree")


def share(
    tree: Tree, name: str = "params", *, reduce: str = "mean", **options: Any
) -> "SharedTree[Tree]":
    """Declares each array of a tree as a variable, and returns a handle for them all.

    Args:
        tree: Nested dicts, lists, tuples and JAX pytrees. Writable ndarrays are used in place. With
            other leaves, go on from the handle's `value`, which has the root's starting values.
        name: A leaf's variable is named `name/its/path`.
        reduce: "mean" to average the workers' changes, or "sum" to add them.
        options: Those of `psvar.shared`. Integer leaves are never compressed.

    >>> handle = psvar.share({"layers": [np.zeros(2)], "scale": 1.0})
    >>> list(handle.variables)
    ['params/layers/0', 'params/scale']
    """
    leaves, rebuild = flatten(tree, checked_name(name))
    if not leaves:
        raise UsageError(f"the tree {name!r} holds no arrays, so there is nothing to share.")
    # A declaration cannot be taken back, so all leaves are checked before the first.
    arrays = {path: _as_array(leaf, path) for path, leaf in leaves.items()}
    _refuse_repeats(leaves)
    chosen = {path: _options_for(array, path, options) for path, array in arrays.items()}
    variables = {
        path: current.shared(array, path, reduce=reduce, **chosen[path])
        for path, array in arrays.items()
    }
    return SharedTree(name, variables, leaves, rebuild)


class SharedTree(Generic[Tree]):
    """The variables of a tree. Made by `psvar.share`.

    >>> handle = psvar.share({"scale": 1.0})
    >>> handle.value
    {'scale': 1.0}
    """

    __module__ = "psvar"

    def __init__(
        self,
        name: str,
        variables: dict[str, SharedVariable],
        leaves: dict[str, Any],
        rebuild: Rebuild,
    ) -> None:
        self._name = name
        self._variables = variables
        self._in_place = {path for path, leaf in leaves.items() if variables[path].value is leaf}
        self._owners = {id(_owner(variable.value)) for variable in variables.values()}
        self._remember_form(leaves, rebuild)
        self._has_unread_pull = self._is_syncing = False
        self._copied = [each for path, each in variables.items() if path not in self._in_place]
        self._before: list[Array] | None = None  # their values before another call's pull
        if self._copied:
            Attachment(self._copied[0], self._note_values, self._note_pull)

    @property
    def variables(self) -> Mapping[str, SharedVariable]:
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
            arrays = imported_jax().device_put(
                [leaves[path] for path in places], list(places.values())
            )
            leaves.update(zip(places, arrays, strict=True))
        tree: Tree = self._rebuild(leaves)
        return tree

    @value.setter
    def value(self, tree: Tree) -> None:
        leaves, rebuild = flatten(tree, self._name)
        self._check_paths(leaves)
        start_copies(leaves.values())
        arrays = {path: self._incoming(leaf, path) for path, leaf in leaves.items()}
        if self._has_unread_pull and not all(
            np.array_equal(array, self._variables[path].value) for path, array in arrays.items()
        ):
            raise UsageError(
                f"the tree {self._name!r} is from before its last pull, and would undo that. After "
                "a load, the call of resumable, psvar.sync() or the merge of an overlapped sync, "
                "go on from the handle's value."
            )
        for path, array in arrays.items():
            self._variables[path].value = array
        self._before = None
        self._remember_form(leaves, rebuild)

    def sync(
        self, tree: Tree | None = None, *, weight: float | None = None, barrier: bool = False
    ) -> Tree:
        """Takes this worker's new tree, syncs all leaves in one step, and returns the merged tree.

        Leave `tree` out if its arrays were changed in place. `weight` and `barrier` are those of
        `psvar.sync`.

        >>> handle = psvar.share({"scale": 1.0})
        >>> handle.sync({"scale": 1.5})
        {'scale': 1.5}
        """
        if tree is not None:
            self.value = tree
        self._is_syncing = True
        try:
            current.sync(*self._variables.values(), weight=weight, barrier=barrier)
        finally:
            self._is_syncing = False
        return self.value

    def __repr__(self) -> str:
        return f"<psvar.SharedTree {self._name!r} of {len(self._variables)} variables>"

    def _note_values(self) -> None:
        if not (self._is_syncing or self._has_unread_pull):
            self._before = [each.value.copy() for each in self._copied]

    def _note_pull(self) -> None:
        before, self._before = self._before, None
        now = (each.value for each in self._copied)
        self._has_unread_pull |= before is None or not all(map(np.array_equal, before, now))

    def _remember_form(self, leaves: dict[str, Any], rebuild: Rebuild) -> None:
        self._rebuild = rebuild
        self._converters = {
            path: _converter(leaf, path in self._in_place) for path, leaf in leaves.items()
        }
        self._jax_places = {
            path: leaf.sharding if leaf.committed else None
            for path, leaf in leaves.items()
            if is_jax_array(leaf)
        }

    def _check_paths(self, leaves: dict[str, Any]) -> None:
        if leaves.keys() == self._variables.keys():
            return
        differences = {
            "lacks": self._variables.keys() - leaves.keys(),
            "has gained": leaves.keys() - self._variables.keys(),
        }
        said = [
            f"{verb} {wording.some(sorted(map(repr, paths)), 3)}"
            for verb, paths in differences.items()
            if paths
        ]
        raise UsageError(
            f"the structure of the tree {self._name!r} has changed: it {' and '.join(said)}. Pass "
            "the leaves that were shared, and share new ones under another name."
        )

    def _incoming(self, leaf: Any, path: str) -> Array:
        variable, array = self._variables[path], _as_array(leaf, path)
        if array is variable.value:
            return array
        array = fitting(array, variable.shape, variable.dtype, f"leaf {path!r}", "its variable")
        # As in {"now": new, "before": tree["now"]}, where one write would spoil the next.
        return array.copy() if id(_owner(array)) in self._owners else array


def _as_array(leaf: Any, path: str) -> Array:
    array = read(leaf, path)
    if array.dtype.name not in SUPPORTED:
        raise UsageError(
            f"leaf {path!r} has dtype {array.dtype}, which cannot be shared. Leave it out of the "
            f"tree, or convert it to one of {', '.join(SUPPORTED)}."
        )
    if array is not leaf:
        array = array.view()
        array.flags.writeable = False  # so that psvar takes a copy
    return array


def _options_for(array: Array, path: str, options: dict[str, Any]) -> dict[str, Any]:
    if array.dtype.kind != "i":
        return options
    if options.get("optimizer") is not None:
        raise UsageError(
            f"an optimizer needs a float dtype, but leaf {path!r} is {array.dtype}. Share the "
            "integers as a tree of their own."
        )
    return options | {"compress": None}


def _owner(array: Array) -> object:
    return array if array.base is None else array.base


def _refuse_repeats(leaves: dict[str, Any]) -> None:
    first_paths: dict[int, str] = {}
    for path, leaf in leaves.items():
        in_place = isinstance(leaf, np.ndarray) and leaf.flags.writeable and leaf.size
        if in_place and (first := first_paths.setdefault(id(leaf), path)) != path:
            raise UsageError(
                f"leaves {first!r} and {path!r} are the same array, so its changes would count "
                "twice. Put None in place of one, or pass a copy."
            )


def _converter(leaf: Any, in_place: bool) -> Callable[[Array], Any]:
    """What turns a variable's array into a leaf like this one, or into what JAX makes one of."""
    if is_jax_array(leaf):
        # JAX may keep the memory that it is given, or read it later, so it gets a copy.
        copy = functools.partial(np.array, dtype=leaf.dtype)
        if not leaf.weak_type:
            return copy
        convert = weakly_typed(leaf)
        return lambda array: convert(copy(array))
    if in_place:
        return lambda array: array
    return np.array if isinstance(leaf, np.ndarray) else functools.partial(like, leaf)
