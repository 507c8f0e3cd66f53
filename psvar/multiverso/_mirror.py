"""Shared copies of arrays that a framework owns, and only hands out or takes as values."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import psvar
from psvar.multiverso import _job


class Mirror:
    """Starts from the master's values. Changes are added up, except at the `averaged` places."""

    def __init__(self, values: Sequence[ArrayLike], averaged: Container[int] = ()) -> None:
        name = _job.session().next_name()
        self.variables = [
            psvar.shared(
                np.array(value), f"{name}/{place}", reduce="mean" if place in averaged else "sum"
            )
            for place, value in enumerate(values)
        ]
        _job.meet(name)  # nobody adds before all have the starting values

    def write(self, values: Sequence[ArrayLike]) -> None:
        if len(values) != len(self.variables):
            raise psvar.UsageError(
                f"the model has {len(values)} parameters, but had {len(self.variables)} when it "
                "was shared. Build all of it before you create its manager or callback."
            )
        for variable, value in zip(self.variables, values, strict=True):
            variable.value = value

    def read(self) -> list[NDArray[Any]]:
        return [variable.value.copy() for variable in self.variables]
