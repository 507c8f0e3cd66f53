"""Syncs a whole model of any framework."""

from collections.abc import Container, Iterable
from typing import Any

from numpy.typing import ArrayLike, NDArray

import psvar
from psvar.multiverso import _mirror

__all__ = ["MVModelParamManager"]


class MVModelParamManager:
    """Sets `model` to the master's parameters, and syncs them.

    A subclass gives `get_all_param_values` and `set_all_param_values`. All workers create their
    managers in the same order, and wait for each other as they do.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        for method in ("get_all_param_values", "set_all_param_values"):
            if getattr(type(self), method) is getattr(MVModelParamManager, method):
                raise self._undefined(method)
        self._mirror = _mirror.Mirror(
            self._listed_params, self.set_all_param_values, self._averaged()
        )

    def get_all_param_values(self) -> Iterable[ArrayLike]:
        """The arrays of `self.model`, always in the same order."""
        raise self._undefined("get_all_param_values")

    def set_all_param_values(self, params: list[NDArray[Any]]) -> None:
        """Gives `self.model` these arrays, which it may keep."""
        raise self._undefined("set_all_param_values")

    def sync_all_param(self) -> None:
        """Adds the model's change since its last sync, and sets it to the servers' values."""
        _mirror.sync([self._mirror])

    def _listed_params(self) -> list[ArrayLike]:
        values = self.get_all_param_values()
        if not isinstance(values, Iterable) or isinstance(values, dict):
            raise psvar.UsageError(
                f"get_all_param_values returned a {type(values).__name__}. Return a list of arrays."
            )
        return list(values)

    def _averaged(self) -> Container[int]:
        """The places of the parameters whose changes must not be added up."""
        return ()

    def _undefined(self, method: str) -> psvar.UsageError:
        return psvar.UsageError(f"{type(self).__name__} lacks {method}. Define it in a subclass.")
