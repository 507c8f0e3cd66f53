"""Gives every rank the same directory: the coordinator puts its changes in order."""

import functools
from collections import Counter

from psvar._node.context import Context
from psvar._node.row_server import RowServer
from psvar._protocol.messages import Declare, Declared, Filled, Ready, SetRate
from psvar._protocol.placement import Spec, numbers_in
from psvar._store.dtypes import dtype_named
from psvar._store.updates import Update


class Declarations:
    def __init__(self, context: Context, row_server: RowServer) -> None:
        self.ready: set[int] = set()
        self.rate_changes = 0
        self._context = context
        self._row_server = row_server
        self.updates: dict[int, Update] = {}
        self._filled: Counter[int] = Counter()
        context.handle(
            {
                Declare: self._on_declare,
                Declared: self._on_declared,
                Filled: self._on_filled,
                Ready: self._on_ready,
                SetRate: self._on_set_rate,
            }
        )

    def declare(self, spec: Spec) -> None:
        self._context.post(self._context.layout.coordinator, Declare(spec))

    def filled(self, number: int) -> None:
        self._context.post(self._context.layout.coordinator, Filled(number))

    def set_rate(self, mask: int, rate: float) -> None:
        self._context.post(self._context.layout.coordinator, SetRate(mask, rate))

    def _on_declare(self, sender: int, message: Declare, _: object) -> None:
        # A second root of one name learns of its mistake from the first one's declaration.
        if message.spec.name not in self._context.directory.by_name:
            self._on_declared(sender, Declared(message.spec), ())

    def _on_declared(self, _sender: int, message: Declared, _: object) -> None:
        context, spec = self._context, message.spec
        context.send_down(message)
        placed = context.directory.add(spec)
        context.store.extend(context.directory.segments)
        if spec.optimizer is None and not spec.is_table:
            return
        optimizer = context.catalog.build(spec.optimizer)
        update = Update(dtype_named(spec.dtype), spec.reduce == "mean", optimizer)
        self.updates[placed.number] = update
        context.nonlinear_mask |= (not update.is_linear) << placed.number
        if spec.is_table:
            self._row_server.add(placed, update, functools.partial(self.filled, placed.number))
        else:
            context.store.banks[placed.span[0]].use(update, placed.span[1])

    def _on_filled(self, sender: int, message: Filled, _: object) -> None:
        context, number = self._context, message.number
        is_table = context.directory.variables[number].spec.is_table
        self._filled[number] += 1
        if self._filled[number] == 1 + is_table * len(context.layout.servers):
            del self._filled[number]
            self._on_ready(sender, Ready(number), ())

    def _on_ready(self, _sender: int, message: Ready, _: object) -> None:
        self._context.send_down(message)
        self.ready.add(message.number)

    def _on_set_rate(self, _sender: int, message: SetRate, _: object) -> None:
        self._context.send_down(message)
        for number in numbers_in(message.mask):
            self.updates[number].set_rate(message.rate)
        self._context.directory.version += 1
        self.rate_changes += 1
