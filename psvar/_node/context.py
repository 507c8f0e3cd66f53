"""What all parts of one rank have in common."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from psvar._node.options import Options
from psvar._protocol.layout import Layout
from psvar._protocol.messages import Call, Message, WaitKind
from psvar._protocol.placement import Directory, Span
from psvar._store.bank import Store
from psvar._store.dtypes import Array
from psvar._store.recipes import Catalog
from psvar._store.region import Memory
from psvar._transport.base import Buffer, Transport

Handler = Callable[[int, Any, Sequence[Buffer]], None]  # sender, message, arrays
Result = TypeVar("Result")


class Block(NamedTuple):
    """What an operation must wait for. `ready` may be asked any number of times."""

    ready: Callable[[], bool]
    kind: WaitKind = "servers"
    target: int = 0
    subject: Call | str | None = None
    in_memory: bool = False  # whether it ends by a write to shared memory, not by a message


# A pause in long work, for moving messages along.
POLL = Block(lambda: True)

# A call of the worker, run by the driver or the simulator. It yields None where another process
# could get between two accesses to shared memory; only the simulator makes use of that.
Operation = Generator[Block | None, None, Result]


class Context:
    def __init__(
        self, rank: int, layout: Layout, options: Options, transport: Transport, memory: Memory
    ) -> None:
        self.rank = rank
        self.layout = layout
        self.options = options
        self.parent = layout.parent.get(rank)
        self.children = layout.children[rank]
        self.island = layout.island[rank]
        in_rounds = options.mode == "sync"
        self.directory = Directory(layout, options.sizes, use_tree=in_rounds)
        stagers = [member for member in self.island if in_rounds and member in layout.worker_id]
        self.store = Store(memory, stagers, rank)
        self.catalog = Catalog(alone=layout.size == 1)
        self.nonlinear_mask = 0  # the variables whose optimizer cannot take a change in parts
        self.handlers: dict[type, Handler] = {}
        self.send = transport.send

    def handle(self, handlers: dict[type, Handler]) -> None:
        self.handlers.update(handlers)

    def post(self, rank: int, message: Message) -> None:
        """Like `send`, to a rank that may be this one."""
        if rank == self.rank:
            self.handlers[type(message)](rank, message, ())
        else:
            self.send(rank, message)

    def send_down(self, message: Message, arrays: Sequence[Array] = ()) -> None:
        for child in self.children:
            self.send(child, message, arrays)

    def as_values(self, spans: Sequence[Span], buffers: Sequence[Buffer]) -> list[Array]:
        banks = self.store.banks
        return [
            banks[segment].received(buffer, stop - start, banks[segment].dtype)
            for (segment, start, stop), buffer in zip(spans, buffers, strict=True)
        ]
