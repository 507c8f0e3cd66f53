"""The one map from ranges to servers, for the elements of variables and the rows of tables.

Items are dealt out in rounds, and each server gets one range of a round. A variable is a single
round, so that its shards are whole. A fixed table has many short ones, as its users seldom spread
their calls evenly over its rows. These functions take numbers, and arrays of them.
"""

from typing import Any, NamedTuple


def turn(rounds: Any) -> Any:
    """Which server begins a round. It is a hash, so that no stride favours one, and 0 at first."""
    mixed = rounds * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15) * 0x85EBCA6B & 0xFFFFFFFF
    return mixed ^ mixed >> 16


class RangeMap(NamedTuple):
    servers: int
    length: int  # of a round
    grain: int = 1  # within a round, ranges begin at multiples of it

    def start(self, place: int, rounds: Any = 0) -> Any:
        """Of this server's range."""
        offset = (place - turn(rounds)) % self.servers * self.length // self.servers
        return rounds * self.length + offset - offset % self.grain
