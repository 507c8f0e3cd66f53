"""Tells the coordinator when every rank has said the same thing."""

from collections.abc import Callable

from psvar._node.context import Context
from psvar._protocol.messages import Message


class RollCall:
    def __init__(self, context: Context, message: Message, on_complete: Callable[[], None]) -> None:
        self._context = context
        self._message = message
        self._on_complete = on_complete
        self._heard = 0
        context.handle({type(message): self.answer})

    def answer(self, *_delivery: object) -> None:
        """For this rank, or for a child and all below it."""
        context = self._context
        self._heard += 1
        if self._heard <= len(context.children):
            return
        self._heard = 0
        if context.parent is None:
            self._on_complete()
        else:
            context.send(context.parent, self._message)
