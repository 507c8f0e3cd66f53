"""The parameter manager for Lasagne."""

import importlib
from typing import Any

from numpy.typing import NDArray

from psvar.multiverso.theano_ext.param_manager import MVModelParamManager

__all__ = ["LasagneParamManager"]


class LasagneParamManager(MVModelParamManager):
    """Syncs a Lasagne network, given as its output layer or a list of them."""

    def get_all_param_values(self) -> list[NDArray[Any]]:
        return list(_layers().get_all_param_values(self.model))

    def set_all_param_values(self, params: list[NDArray[Any]]) -> None:
        _layers().set_all_param_values(self.model, params)


def _layers() -> Any:
    return importlib.import_module("lasagne").layers
