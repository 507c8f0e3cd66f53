"""Switches numpy's handling of float errors, at a tenth of the cost of `np.errstate`."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def _switches(**settings: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """One function that sets them, and one that takes its result and puts the old ones back."""
    with np.errstate(**settings):
        context = contextvars.Context()
        context.run(np.seterr, **settings)
    if len(context) != 1:  # numpy 1 keeps its settings in no context variable
        return functools.partial(np.seterr, **settings), lambda old: np.seterr(**old)
    ((variable, value),) = context.items()
    return functools.partial(variable.set, value), variable.reset


ignore_all, restore = _switches(all="ignore")
raise_if_invalid, _ = _switches(all="ignore", invalid="raise")
