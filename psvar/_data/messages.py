"""The requests that workers make of servers. Arrays travel beside a message, not in it.

The data of a reduction needs no message of this kind: both sides know its plan.
"""

from typing import Any, NamedTuple

from psvar._protocol.chunks import Chunk

# What a request asks for. ADD | GET adds and then reads, in one round trip.
ADD, SET, GET = 1, 2, 4
# For tables only: with ADD, SET or DELETE, wait until the step closes; list the keys; count rows.
STAGE, KEYS, CENSUS = 8, 16, 32
# With ADD: send what compression has held back too, and hold nothing back.
IN_FULL = 64
# For open tables: with GET, make no rows; remove rows.
PEEK, DELETE = 128, 256
# Read, or replace, all that a table's shard holds. It travels in the place of the keys.
DUMP, RESTORE = 512, 1024
# With GET, in no message: find the rows' slots, and leave the rows where they are.
LOCATE = 2048
# With GET, for variables: keep a record of the answer; send a patch against the last such record.
KEEP, SINCE = 1 << 20, 1 << 21


class Request(NamedTuple):
    """Worker to server. Arrays: what to add or set, then the last pull for delay compensation."""

    action: int
    spans: Chunk
    version: int  # of the directory, which the server must have before it can act
    mask: int = 0  # with KEEP or SINCE: all variables of the transfer


class Reply(NamedTuple):
    """Server to worker, for its oldest request. Arrays: what was read."""


class RowRequest(NamedTuple):
    """Worker to server, about tables. Arrays: those of each part."""

    parts: tuple[tuple[Any, ...], ...]  # from `Part.pack`
    version: int
    min_clock: int  # the steps that the server must have closed first


class RowReply(NamedTuple):
    """Server to worker, for its oldest request about tables. Arrays: what was read."""


class Deposit(NamedTuple):
    """Worker to its group's leader. Arrays: its part in its next collective call or average."""

    numbers: tuple[int, ...]  # of those, among the call's


class Wrapped(NamedTuple):
    """Arrays: a message that is too long for one frame, and then that one's own."""


class Shards(NamedTuple):
    """Server to observer. Arrays: its shards of these variables, unless there is no clock."""

    mask: int
    clock: int | None


class Bring(NamedTuple):
    """Reader to its host's fetcher: get this version, or a newer one."""

    name: str
    version: int


class FetchVersion(NamedTuple):
    """Fetcher to publisher."""

    name: str
    has: int  # the newest version on its host


class Sending(NamedTuple):
    """Publisher to fetcher: the version's number. Array: its patch, or else it comes as data."""

    name: str
    version: int


class RingHandle(NamedTuple):
    """To another worker of the group: how to open the sender's ring on its device, or None."""

    handle: Any


class NoDevicePath(NamedTuple):
    """To all workers: the check of the devices has failed."""

    cause: str


class Kill(NamedTuple):
    """To the server on a frozen rank's host. Only the transport sees it."""

    rank: int


class Note(NamedTuple):
    """A request with the data of a checkpoint's files, or its answer."""

    kind: str
    content: Any
