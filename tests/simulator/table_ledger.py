"""What a table may hold: each row has a ledger of its own, as if it were a variable."""

import numpy as np

from simulator.ledger import make_ledger
from simulator.violation import Violation

OPEN_KEYS = [2**64 - 1, 0, 2**63, 7, 2**53 + 1]


class TableLedger:
    """Programs name rows by small numbers, which in an open table stand for far-flung keys."""

    def __init__(self, scenario, model, name):
        self.name = name
        self.variable = table = scenario.variables[name]
        self.keys = OPEN_KEYS[: table.rows] if table.table == "open" else list(range(table.rows))
        self.rows = [
            make_ledger(scenario, model, name, f"{name}[{row}]", self._factors(row))
            for row in range(table.rows)
        ]
        self._model = model

    def reread(self):
        for row in self.rows:
            row.reread()

    def keys_of(self, rows):
        return np.array([self.keys[row] for row in rows], np.uint64)

    def array(self, rows, level_of, width):
        """`level_of` gets each row's ledger."""
        arrays = [self.rows[row].array(level_of(self.rows[row]), width) for row in rows]
        return np.array(arrays, self.variable.dtype).reshape(-1, width)

    def delta(self, worker, op, width):
        return self.array(op.rows, lambda row: row.delta_level(worker, op.amount), width)

    def starting_rows(self, width):
        return self.array(range(len(self.rows)), lambda row: row.set_level(None), width)

    def starting_number(self):
        """Of a table that does not start from an array."""
        return self.rows[0].array(self.rows[0].set_level(None), 1).item()

    def check_read(self, worker, begun, rows, values):
        for row, read in zip(rows, values, strict=True):
            self.rows[row].check_read(worker, begun, read)

    def is_set_without_lock(self, begun):
        """By writes in `local`, or by a put that a step applies."""
        ops = (ops[count - 1] for ops, count in zip(self._model.programs, begun, strict=True))
        forms = {op.form for op in ops if op.kind == "assign"}
        return "local" in forms or ("put" in forms and self._model.in_rounds)

    def check_keys(self, worker, begun, keys):
        least, most = (sorted(self.keys[row] for row in rows) for rows in self._used(worker, begun))
        if len(set(keys)) < len(keys) or not set(least) <= set(keys) <= set(most):
            raise Violation(f"{self.name} has the keys {keys}, not from {least} to {most}")

    def check_size(self, worker, begun, size):
        least, most = map(len, self._used(worker, begun))
        if not least <= size <= most:
            raise Violation(f"{self.name} has {size} keys, not from {least} to {most}")

    def _factors(self, row):
        # One starting number for all elements leaves no room for factors that differ.
        count = self.variable.size + 1
        return range(row + 1, row + 1 + count) if self.variable.table == "array" else [1] * count

    def _used(self, worker, begun):
        """The rows that must exist for this worker, and those that may. A pull makes rows too."""
        model, least, most = self._model, set(), set()
        visible = model.visible_before(worker, begun)
        for use in [*model.pushes[self.name], *model.visits[self.name]]:
            is_push = use.amount > 0
            if use.index < begun[use.worker] and not (is_push and model.abstains(self.name, use)):
                most.update(use.rows)
                is_certain = model.is_certain(use) or (is_push and model.in_rounds)
                if use.worker == worker or (use.step < visible and is_certain):
                    least.update(use.rows)
        return least, most
