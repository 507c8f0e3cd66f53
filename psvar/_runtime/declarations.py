"""Gives every rank the same list of variables: the coordinator numbers them as they come."""

from psvar._protocol.messages import Declare, Declared, Filled, Ready
from psvar._protocol.placement import Spec
from psvar._runtime.context import Context


class Declarations:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.ready: set[int] = set()
        context.handle(
            {
                Declare: self._on_declare,
                Declared: self._on_declared,
                Filled: self._on_ready,
                Ready: self._on_ready,
            }
        )

    def declare(self, spec: Spec) -> None:
        self._context.post(self._context.layout.coordinator, Declare(spec))

    def filled(self, number: int) -> None:
        self._context.post(self._context.layout.coordinator, Filled(number))

    def _on_declare(self, sender: int, message: Declare, _: object) -> None:
        # A second root of one name learns of its mistake from the first one's declaration.
        if message.spec.name not in self._context.directory.by_name:
            self._on_declared(sender, Declared(message.spec), ())

    def _on_declared(self, _sender: int, message: Declared, _: object) -> None:
        context = self._context
        context.send_down(message)
        context.directory.add(message.spec)
        context.store.extend(context.directory.segments)

    def _on_ready(self, _sender: int, message: Filled | Ready, _: object) -> None:
        self._context.send_down(Ready(message.number))
        self.ready.add(message.number)
