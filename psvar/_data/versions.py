"""Keeps the published versions on this rank's host, and brings them there from another.

One rank of each host fetches for all of them, straight from the publisher's slot into its own.
The publisher keeps the version that it last sent there, so that the next can go as a patch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psvar._data import patches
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


@dataclass
class _Fetch:
    slot: int
    has_base: bool = False  # whether the newest version has been copied there
    version: int = 0  # of the data, if it comes whole
    data: Pending | None = None


class Versions:
    def __init__(
        self, rank: int, membership: Membership, memory: Memory, transport: Transport, core: Any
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
        self._core = core
        self._arriving: dict[str, _Fetch] = {}
        self._patched: set[str] = set()  # the topics whose last version came as a patch
        self._sent: dict[tuple[str, int], tuple[int, int]] = {}  # by fetcher: a slot, its version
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
        arrived = (fetch.data and fetch.data.is_done() for fetch in self._arriving.values())
        return any(arrived) or any(pending.is_done() for _, _, pending in self._leaving)

    def advance(self) -> bool:
        """Returns whether a transfer has ended."""
        if not self.can_advance():
            return False
        for sent in [each for each in self._leaving if each[2].is_done()]:
            self._leaving.remove(sent)
            sent[0].lent[sent[1]] -= 1
        for name, fetch in list(self._arriving.items()):
            if fetch.data and fetch.data.is_done():
                self._commit(name, fetch.version)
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
        if (fetch := self._arriving.pop(name, None)) and fetch.data:
            self.slots[name].lent[fetch.slot] += 1  # MPI may still write to it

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
            self._arriving[name] = fetch = _Fetch(slot)
            self._transport.send(publisher, FetchVersion(name, slots.newest))
            if name in self._patched:  # while the publisher compares
                self._copy_base(slots, fetch)

    def _on_fetch(self, fetcher: int, message: FetchVersion, _arrays: Sequence[Buffer]) -> None:
        name, slots = message.name, self.slots[message.name]
        slot, sending = slots.newest_slot, Sending(name, slots.newest)
        patch = data = slots.data(slot)
        if earlier := self._sent.get((name, fetcher)):
            slots.lent[earlier[0]] -= 1
            if earlier[1] == message.has:
                patch = patches.encode(data, self._core, slots.data(earlier[0]))
        self._sent[name, fetcher] = slot, sending.version
        slots.lent[slot] += 1
        self._transport.send(fetcher, sending, [] if patch is data else [patch])
        if patch is data:
            slots.lent[slot] += 1
            self._leaving.append(
                (slots, slot, self._transport.send_data(fetcher, _TAG, data, True))
            )

    def _on_sending(self, publisher: int, message: Sending, arrays: Sequence[Buffer]) -> None:
        name, slots = message.name, self.slots[message.name]
        if publisher != self._sources[name] or not (fetch := self._arriving.get(name)):
            return
        if not arrays:
            self._patched.discard(name)
            fetch.version = message.version
            fetch.data = self._transport.receive_data(publisher, _TAG, slots.data(fetch.slot), True)
            return
        self._patched.add(name)
        self._copy_base(slots, fetch)
        patches.read(slots.data(fetch.slot), np.frombuffer(arrays[0], np.uint8), True, self._core)
        self._commit(name, message.version)

    def _copy_base(self, slots: Slots, fetch: _Fetch) -> None:
        if not fetch.has_base:
            slots.data(fetch.slot)[...], fetch.has_base = slots.data(slots.newest_slot), True

    def _commit(self, name: str, version: int) -> None:
        self.slots[name].commit(self._arriving.pop(name).slot, version)
        self._fetch_if_wanted(name)
