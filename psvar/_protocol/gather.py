"""Waiting at one rank of the tree until all workers below it have been heard."""

from typing import Generic, TypeVar

from psvar._protocol.layout import Layout

Item = TypeVar("Item")


class Gather(Generic[Item]):
    def __init__(self, layout: Layout, rank: int) -> None:
        self._speakers = layout.speakers(rank)
        self._items: dict[int, Item] = {}

    def add(self, speaker: int, item: Item) -> None:
        self._items[speaker] = item

    @property
    def complete(self) -> bool:
        return len(self._items) == len(self._speakers) > 0

    def take(self) -> list[Item]:
        """The items in the layout's order, whichever came first. Starts afresh."""
        return [self._items.pop(speaker) for speaker in self._speakers]
