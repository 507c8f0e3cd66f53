"""Keeps the published versions on this rank's host, and brings them there from another.

One rank of each host fetches for all of them, straight from the publisher's slot into its own.
"""

from collections.abc import Sequence
from typing import Any

from psvar._data.errors import DataError
from psvar._data.memory import Allocator, Memory
from psvar._data.messages import Bring, FetchVersion, Sending
from psvar._data.network import DATA_TAGS, Buffer, Pending, Transport
from psvar._data.slots import Slots
from psvar._protocol import wording
from psvar._protocol.membership import Membership
from psvar._protocol.messages import Topic

# Fetches are answered in their order, so one tag serves all.
_TAG = DATA_TAGS - 1
# Beyond what a group's allocator hands out, and below the regions of tables.
_FIRST_BYTE = 1 << 46


class Versions:
    def __init__(
        self, rank: int, membership: Membership, memory: Memory, transport: Transport
    ) -> None:
        self.slots: dict[str, Slots] = {}
        self._rank = rank
        self._membership = membership
        self._neighbours = membership.neighbours_of[rank]
        self._hosts = len(set(membership.neighbours_of))
        self._allocator = Allocator(memory, _FIRST_BYTE)
        self._transport = transport
        self._topics: dict[str, Topic] = {}
        self._sources: dict[str, int] = {}  # the publisher, or its heir
        self._wanted: dict[str, int] = {}  # on the fetcher: the highest version asked for
        self._arriving: dict[str, tuple[int, Pending]] = {}  # with the slot
        self._announced: dict[str, int] = {}  # the versions of those
        self._leaving: list[tuple[Slots, int, Pending]] = []
        self.handlers: dict[type, Any] = {
            Bring: self._on_bring,
            FetchVersion: self._on_fetch,
            Sending: self._on_sending,
        }

    @property
    def is_busy(self) -> bool:
        return bool(self._arriving or self._leaving)

    def add(self, topic: Topic) -> None:
        try:
            slots = Slots(self._allocator, topic.nbytes, self._neighbours, self._rank, self._hosts)
        except OSError as error:
            raise self.no_room(topic, error) from None
        self.slots[topic.name], self._topics[topic.name] = slots, topic
        self._sources.setdefault(topic.name, topic.publisher)
        self._fetch_if_wanted(topic.name)

    def no_room(self, topic: Topic, error: Exception) -> DataError:
        return DataError(
            f"{self._membership.describe(self._rank)} cannot make room for {topic.name!r} of "
            f"{wording.size(topic.nbytes)}: {error}. Publish fewer names, or raise "
            "ulimit -f, ulimit -v or vm.max_map_count."
        )

    def bring(self, name: str, version: int) -> None:
        """This version or a newer one will come to this host."""
        if self._neighbours[0] == self._rank:
            self._on_bring(self._rank, Bring(name, version), ())
        else:
            self._transport.send(self._neighbours[0], Bring(name, version))

    def can_advance(self) -> bool:
        arrived = (
            name in self._announced and p.is_done() for name, (_, p) in self._arriving.items()
        )
        return any(arrived) or any(pending.is_done() for _, _, pending in self._leaving)

    def advance(self) -> bool:
        """Returns whether a transfer has ended."""
        if not self.can_advance():
            return False
        for sent in [each for each in self._leaving if each[2].is_done()]:
            self._leaving.remove(sent)
            sent[0].lent[sent[1]] -= 1
        for name, (slot, pending) in list(self._arriving.items()):
            if name in self._announced and pending.is_done():
                del self._arriving[name]
                self.slots[name].commit(slot, self._announced.pop(name))
                self._fetch_if_wanted(name)
        return True

    def forget(self, rank: int) -> None:
        for name in [name for name, source in self._sources.items() if source == rank]:
            self._stop_fetching(name)

    def fetch_from(self, name: str, heir: int) -> None:
        """In place of the publisher. This may come before the news of the topic, or of the loss."""
        self._stop_fetching(name)
        self._sources[name] = heir
        self._fetch_if_wanted(name)

    def _stop_fetching(self, name: str) -> None:
        self._announced.pop(name, None)
        if arriving := self._arriving.pop(name, None):
            self.slots[name].lent[arriving[0]] += 1  # MPI may still write to it

    def release(self) -> None:
        self.slots.clear()
        self._arriving.clear()
        self._leaving.clear()
        self._allocator.memory.close()
        self._allocator = Allocator(self._allocator.memory)  # without its last mapping

    def _on_bring(self, _reader: int, message: Bring, _arrays: Sequence[Buffer]) -> None:
        """It may have overtaken the news of its topic."""
        self._wanted[message.name] = max(self._wanted.get(message.name, 0), message.version)
        self._fetch_if_wanted(message.name)

    def _fetch_if_wanted(self, name: str) -> None:
        slots = self.slots.get(name)
        if slots and name not in self._arriving and self._wanted.get(name, 0) > slots.newest:
            topic = self._topics[name]
            try:
                slot, publisher = slots.take(), self._sources[name]
            except OSError as error:
                raise self.no_room(topic, error) from None
            pending = self._transport.receive_data(publisher, _TAG, slots.data(slot), True)
            self._arriving[name] = slot, pending
            self._transport.send(publisher, FetchVersion(name))

    def _on_fetch(self, fetcher: int, message: FetchVersion, _arrays: Sequence[Buffer]) -> None:
        slots = self.slots[message.name]
        slots.lent[slot := slots.newest_slot] += 1
        self._transport.send(fetcher, Sending(message.name, slots.newest))
        pending = self._transport.send_data(fetcher, _TAG, slots.data(slot), True)
        self._leaving.append((slots, slot, pending))

    def _on_sending(self, publisher: int, message: Sending, _arrays: Sequence[Buffer]) -> None:
        if publisher == self._sources[message.name]:
            self._announced[message.name] = message.version
