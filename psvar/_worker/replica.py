"""A worker's copy of a variable, and sets of them."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from psvar._protocol.placement import Placed
from psvar._store.bank import Bank
from psvar._store.dtypes import Array


class Replica:
    """The user's array, beside this variable's part of each of its bank's arrays."""

    __slots__ = ("last", "number", "outgoing", "pulled", "sent", "shared", "spec", "value")

    def __init__(self, placed: Placed, bank: Bank, value: Array) -> None:
        _, start, stop = placed.span
        self.number = placed.number
        self.spec = placed.spec
        self.value = value
        self.outgoing = bank.outgoing[start:stop].reshape(value.shape)
        self.pulled = bank.pulled[start:stop].reshape(value.shape)
        self.shared = bank.values[start:stop].reshape(value.shape)
        self.last = self.pulled  # what the last pull gave: local changes count from here
        self.sent: Array | None = None  # the value when a sync that does not wait began


# What a replica's local change is written to, and made from.
OPERANDS = operator.attrgetter("outgoing", "value", "last")


class Selection(NamedTuple):
    replicas: Sequence[Replica]
    mask: int
    nbytes: int


def select(*replicas: Replica) -> Selection:
    distinct = list(dict.fromkeys(replicas))
    mask = nbytes = 0
    for replica in distinct:
        mask |= 1 << replica.number
        nbytes += replica.value.nbytes
    return Selection(distinct, mask, nbytes)
