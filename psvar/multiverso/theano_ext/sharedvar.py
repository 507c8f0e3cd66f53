"""Shared variables of PyTensor, kept alike on all workers."""

import importlib
import operator
import sys
from typing import Any

import psvar
from psvar.multiverso import _job, _mirror
from psvar.multiverso.theano_ext._holder import Holder

__all__ = ["MVSharedVariable", "mv_shared", "sync_all_mv_shared_vars"]


class MVSharedVariable:
    """Sets a shared variable to the master's value, and syncs it. Has its attributes too.

    All workers wrap their variables in the same order, and wait for each other as they do.
    """

    def __init__(self, var: Any) -> None:
        if not (hasattr(var, "get_value") and hasattr(var, "set_value")):
            raise psvar.UsageError(
                f"MVSharedVariable takes a shared variable, not a {type(var).__name__}. To make "
                "one of an array, call mv_shared."
            )
        self._var = var
        self._mirror = _mirror.Mirror(
            lambda: [var.get_value(borrow=True)],
            lambda values: var.set_value(values[0], borrow=True),
        )

    def mv_sync(self) -> None:
        """Adds the variable's change since its last sync, and sets it to the servers' value."""
        _mirror.sync([self._mirror])

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._var, attribute)

    def __reduce__(self) -> Any:
        """A pickled or copied wrapper is the plain shared variable: it belongs to no job."""
        return operator.getitem, ([self._var], 0)


class _MVShared:
    """A function with an attribute, in a form that type checkers can follow."""

    def __init__(self) -> None:
        self.shared_vars: list[MVSharedVariable] = _job.shared_vars

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Returns `pytensor.shared(*args, **kwargs)`, and adds its wrapper to `shared_vars`."""
        var = _constructor()(*args, **kwargs)
        self.shared_vars.append(MVSharedVariable(var))
        return var


mv_shared = _MVShared()


def sync_all_mv_shared_vars() -> None:
    """Syncs all variables from `mv_shared`, in one step."""
    _mirror.sync([wrapper._mirror for wrapper in mv_shared.shared_vars])


def _constructor() -> Any:
    if theano := sys.modules.get("theano"):  # a script that still has it builds its graphs there
        return theano.shared
    try:
        return importlib.import_module("pytensor").shared
    except ModuleNotFoundError as error:
        if error.name != "pytensor":
            raise
        return Holder
