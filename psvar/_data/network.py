"""What a rank needs from a transport, and the transport of a job of one."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from psvar._data.dtypes import Array

# A received array: its raw bytes, in any object that has the buffer protocol.
Buffer = Any
Delivery = tuple[int, Any, Sequence[Buffer]]  # sender, message, arrays

DATA_TAGS = 1 << 14


class Pending(Protocol):
    def is_done(self) -> bool: ...


class Arriving(Pending, Protocol):
    length: int  # in bytes, once it is done


class Transport:
    """Carries messages, in order between each pair of ranks, and tagged data. No call blocks.

    This base class is complete for a job of one, which has nobody to talk to.
    """

    backlog_sent = 0  # how many had to wait for their turn, and have had it

    def send(self, rank: int, message: Any, arrays: Sequence[Array] = ()) -> None:
        """The arrays are flat, and may be read at any time until the message has arrived."""
        raise AssertionError(f"a job of one has no rank {rank}")

    def receive(self) -> Delivery | None:
        """Moves transfers along, and returns a message if one is whole."""
        return None

    def send_data(self, rank: int, tag: int, data: Array, fills: bool) -> Pending:
        """Sends bytes to a matching `receive_data`.

        With `fills`, no others with their tag follow. They are as long as the room, or else a
        patch, or of odd length: so the receiver can tell their last part.
        """
        raise AssertionError(f"a job of one has no rank {rank}")

    def receive_data(self, rank: int, tag: int, room: Array, fills: bool) -> Arriving:
        """Receives straight into `room`. Tags are below DATA_TAGS."""
        raise AssertionError(f"a job of one has no rank {rank}")

    def compiled(self, core: Any) -> Any:
        """The compiled core's own way to send data, if this transport has one."""
        return None

    def counters(self) -> tuple[int, int, int]:
        """The messages sent, and the bytes to and from other hosts."""
        return 0, 0, 0

    def is_sending(self) -> bool:
        """Whether a message is still on its way out."""
        return False

    def is_sending_to(self, ranks: Iterable[int]) -> bool:
        """As of the last `is_sending`."""
        return False

    def kill(self, rank: int) -> None:
        """In a job that may lose it. Its death is then noticed as any other."""

    def try_close(self) -> bool:
        """Called on every rank until it returns True: then nothing is in flight any more."""
        return True
