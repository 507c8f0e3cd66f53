"""The arrays that the cases of variables share, and what they must hold afterwards."""

import numpy as np
from cases import Case

from ranks.timing import WORLD


class Model:
    """Arrays whose elements all change in every round, with totals that float32 holds exactly."""

    def __init__(self, case: Case, period: int = 7) -> None:
        self._pattern = (np.arange(case.variable_bytes // 4) % period + 1).astype(np.float32)
        self._my_change = self._pattern * (WORLD.rank + 1)
        self._rounds = 0
        self.arrays = [self._pattern + index for index in range(case.variables)]

    def change(self) -> None:
        self._rounds += 1
        for array in self.arrays:
            array += self._my_change

    def wrong_elements(self) -> int:
        total = self._pattern * (1 + self._rounds * sum(range(1, WORLD.size + 1)))
        return sum(
            int(np.count_nonzero(array != total + index)) for index, array in enumerate(self.arrays)
        )

    def check(self, contender: str) -> None:
        if wrong := self.wrong_elements():
            raise AssertionError(f"{contender}: {wrong} wrong sums on rank {WORLD.rank}")
