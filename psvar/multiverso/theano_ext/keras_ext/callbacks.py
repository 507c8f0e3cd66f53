"""Syncs a Keras model during `fit`. Importing this module imports Keras."""

import importlib
from typing import Any

from psvar.multiverso import _job
from psvar.multiverso.theano_ext.keras_ext.param_manager import KerasParamManager

__all__ = ["MVCallback"]

_Callback: Any = importlib.import_module("keras").callbacks.Callback


class MVCallback(_Callback):  # type: ignore[misc]
    """Sets `model` to the master's weights, and syncs them after every `freq` training batches.

    `kpm` is its KerasParamManager.
    """

    def __init__(self, model: Any, freq: int = 1) -> None:
        super().__init__()
        self.freq = _job.positive_count(freq, "freq")
        self.kpm = KerasParamManager(model)
        self._batches = 0

    def on_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        self._batches += 1
        if self._batches % self.freq == 0:
            # On JAX, `fit` holds the weights outside the model until a callback asks for it.
            _ = self.model
            self.kpm.sync_all_param()
