"""Shared copies of arrays that a framework owns, and only hands out or takes as values."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import psvar
from psvar._adapting.storage import Attachment
from psvar.multiverso import _job


class Mirror:
    """Starts from the master's values. Changes are added up, except at the `averaged` places.

    It also follows `psvar.sync()` and `psvar.load`, whose pull its next sync would otherwise undo.
    """

    def __init__(
        self,
        get_values: Callable[[], Sequence[ArrayLike]],
        set_values: Callable[[list[NDArray[Any]]], None],
        averaged: Container[int] = (),
    ) -> None:
        self._get_values, self._set_values = get_values, set_values
        if not (values := get_values()):
            raise psvar.UsageError("the model has no parameters yet. Build it first.")
        name = _job.session().next_name()
        self.variables = [
            psvar.shared(
                np.array(value), f"{name}/{place}", reduce="mean" if place in averaged else "sum"
            )
            for place, value in enumerate(values)
        ]
        _job.barrier_at(name)  # nobody adds before all have the starting values
        self.give()
        # psvar calls all hooks before it reads any array, or after it has written all.
        Attachment(self.variables[0], self._before_push, self._after_pull)

    def take(self) -> None:
        values = self._get_values()
        if len(values) != len(self.variables):
            raise psvar.UsageError(
                f"the model has {len(values)} parameters, but had {len(self.variables)} when it "
                "was shared. Build all of it before you create its manager or callback."
            )
        for variable, value in zip(self.variables, values, strict=True):
            variable.value = value

    def give(self) -> None:
        self._set_values([variable.value.copy() for variable in self.variables])

    def _before_push(self) -> None:
        if not _job.session().is_in_own_call:
            try:
                self.take()
            except Exception as error:  # the model may be gone by the exit, which excuses this kind
                raise psvar.UsageError(f"a shared model cannot be read: {error}") from error

    def _after_pull(self) -> None:
        if not _job.session().is_in_own_call:
            self.give()


def sync(mirrors: Sequence[Mirror]) -> None:
    """In one step."""
    if not mirrors:
        return  # given no variables, psvar.sync would take all of the job's
    for mirror in mirrors:
        mirror.take()
    with _job.session().own_call():
        psvar.sync(*(variable for mirror in mirrors for variable in mirror.variables))
    for mirror in mirrors:
        mirror.give()
