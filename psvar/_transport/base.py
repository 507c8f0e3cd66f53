"""What the runtime needs from a transport, and the transport of a job of one."""

from collections.abc import Sequence
from typing import Any

from psvar._protocol.messages import Message
from psvar._store.dtypes import Array

# A received array: its raw bytes, in any object that has the buffer protocol.
Buffer = Any
Delivery = tuple[int, Message, Sequence[Buffer]]  # the sender's rank comes first


class Transport:
    """Carries messages, in order between each pair of ranks. No call ever blocks.

    This base class is complete for a job of one, which has nobody to talk to.
    """

    messages_sent = 0
    network_bytes_sent = 0
    network_bytes_received = 0

    def send(self, rank: int, message: Message, arrays: Sequence[Array] = ()) -> None:
        """The arrays are flat, and may be read at any time until the message has arrived."""
        raise AssertionError(f"a job of one has no rank {rank}")

    def receive(self) -> Delivery | None:
        """Moves transfers along, and returns a message if one is whole."""
        return None

    def is_sending(self) -> bool:
        return False

    def try_close(self) -> bool:
        """Called on every rank until it returns True: then nothing is in flight any more."""
        return True
