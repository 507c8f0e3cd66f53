"""A pull that copies no row: its reader gets them where they lie, in shards and in replies."""

import math

import numpy as np

from psvar._data.dtypes import Array
from psvar._data.tables.bundles import Bundle
from psvar._data.tables.row_kernels import Totals
from psvar._data.tables.table import Route


class Loan:
    """Shards are read `in_place` with no lock, which needs them to stand still meanwhile."""

    def __init__(self, bundle: Bundle, route: Route, in_place: bool) -> None:
        like = bundle.like
        self.bundle, self.route, self.in_place = bundle, route, in_place
        self.nbytes = math.prod(route.shape(like)) * like.dtype.itemsize
        self.missing = 0
        self._answers: dict[int, Array] = {}  # by server: its rows, or else their slots
        self._loads: dict[int, list[int]] = {}  # by server: as they were under its lock

    def is_done(self) -> bool:
        return not self.missing

    def receive(self, place: int, answer: Array) -> None:
        self._answers[place] = answer
        if answer.ndim == 1:
            self._loads[place] = self.bundle.at(place).loads()
        self.missing -= 1

    def is_outdated(self) -> bool:
        """Another worker's `load_state_dict` waits for no step, and gives the slots other keys."""
        return any(self.bundle.at(place).loads() != then for place, then in self._loads.items())

    def rows(self) -> Totals:
        """One for each key of the route. They are valid until this rank's next wait."""
        like, route = self.bundle.like, self.route
        parts, sources = [np.empty((0, like.width), like.dtype)], [np.empty(0, np.int64)]
        for place, answer in sorted(self._answers.items()):
            own, within = (answer,), np.arange(len(answer))
            if answer.ndim == 1:
                keys = route.keys[route.parts[place]]
                own, within = self.bundle.at(place).rows_at(route.sizes[place], keys, answer)
            sources.append(within + sum(map(len, parts)))
            parts += own
        return Totals(tuple(parts), np.concatenate(sources))
