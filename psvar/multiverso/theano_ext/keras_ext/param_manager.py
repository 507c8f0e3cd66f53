"""The parameter manager for Keras."""

from collections.abc import Container
from typing import Any

from numpy.typing import NDArray

import psvar
from psvar.multiverso.theano_ext.param_manager import MVModelParamManager

__all__ = ["KerasParamManager"]

_STATISTICS = ("moving_mean", "moving_variance")


class KerasParamManager(MVModelParamManager):
    """Syncs the weights of a built Keras model."""

    def get_all_param_values(self) -> list[NDArray[Any]]:
        if not hasattr(self.model, "get_weights"):
            raise psvar.UsageError(f"model is a {type(self.model).__name__}. Pass a Keras model.")
        return list(self.model.get_weights())

    def set_all_param_values(self, params: list[NDArray[Any]]) -> None:
        self.model.set_weights(params)

    def _averaged(self) -> Container[int]:
        # Every worker moves these the same way, so a sum overshoots: a variance can turn negative.
        weights = getattr(self.model, "weights", ())
        return {place for place, weight in enumerate(weights) if weight.name in _STATISTICS}
