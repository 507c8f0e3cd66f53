"""Who publishes each name, and which version of it is the newest. `_data/versions.py` has the data.

The coordinator gives a name to the first rank that claims it, and tells all. A reader that does not
share the publisher's memory asks it for the newest version's number. If that is too old, the
publisher also tells it of the next one. A constant is a topic with one version.

The versions of a lost publisher are still in its host's memory, so the server there is its heir.
"""

from collections import Counter

from psvar._protocol.actions import FetchFrom, Inherit, MakeRoom
from psvar._protocol.messages import (
    AskNewest,
    Claim,
    Closed,
    LookedUp,
    Lookup,
    Newest,
    NoVersion,
    Topic,
)
from psvar._protocol.outbox import Outbox

CONSTANT = "constant/"  # in front of its name, among those of the topics
BATCHES = f"{CONSTANT}batches "  # the arguments of a call of `batches`


class Topics:
    def __init__(self, out: Outbox) -> None:
        self.by_name: dict[str, Topic] = {}
        self.newest = Counter[str]()  # as far as this rank has heard, or published itself
        self.closed: set[str] = set()  # their publishers have left
        self.orphaned: set[str] = set()  # their publishers are lost, and have no heir
        self.unanswered = 0  # of this rank's lookups
        self.asked: set[str] = set()  # the names whose publishers owe it an answer
        self.given_up = 0  # the last of its waits for a name that nobody can publish any more
        self._out = out
        self._waiting: dict[str, set[int]] = {}  # the readers to tell of the next version

    @property
    def published(self) -> tuple[tuple[str, int], ...]:
        """This rank's own topics, each with its newest version."""
        own = (name for name, topic in self.by_name.items() if topic.publisher == self._out.rank)
        return tuple((name, self.newest[name]) for name in own)

    def on_claim(self, publisher: int, claim: Claim) -> None:
        # A second publisher learns of its mistake from the first one's topic.
        if claim.name not in self.by_name:
            self._out.send_to_all(Topic(claim.name, publisher, *claim[1:]))

    def on_topic(self, _coordinator: int, topic: Topic) -> None:
        self.by_name[topic.name] = topic
        self._out.actions.append(MakeRoom(topic))
        if topic.publisher in self._out.lost:
            self._hand_down(topic)

    def on_lookup(self, sender: int, message: Lookup) -> None:
        """The answer follows every topic that the coordinator has announced."""
        if self._out.parent is None:
            self._out.send(sender, LookedUp())
        else:
            self._out.send(self._out.membership.coordinator, message)
        if sender == self._out.rank:
            self.unanswered += 1

    def on_looked_up(self, _coordinator: int, _message: LookedUp) -> None:
        self.unanswered -= 1

    def on_ask(self, reader: int, ask: AskNewest) -> None:
        if reader == self._out.rank:
            self.asked.add(ask.name)
            self._out.send(self.by_name[ask.name].publisher, ask)
            return
        newest = self.newest[ask.name]
        self._out.send(reader, Newest(ask.name, newest, is_answer=True))
        if newest <= ask.after:
            self._waiting.setdefault(ask.name, set()).add(reader)

    def on_newest(self, _publisher: int, message: Newest) -> None:
        """The publisher tells itself too."""
        self.newest[message.name] = max(message.version, self.newest[message.name])
        if message.is_answer:
            self.asked.discard(message.name)
        for reader in sorted(self._waiting.pop(message.name, ())):
            self._out.send(reader, message)

    def on_leave(self) -> None:
        for name, version in self.published:
            self._out.send_to_all(Closed(name, version))

    def take_over_from(self, rank: int) -> None:
        for topic in self.by_name.values():
            if topic.publisher == rank:
                self._hand_down(topic)

    def _hand_down(self, topic: Topic) -> None:
        membership = self._out.membership
        heir = membership.neighbours_of[topic.publisher][0]
        if heir == self._out.rank and heir in membership.dedicated:
            self._out.actions.append(Inherit(topic.name))
        elif heir not in membership.dedicated:
            self.orphaned.add(topic.name)
            self.closed.add(topic.name)
            self.asked.discard(topic.name)

    def on_closed(self, sender: int, message: Closed) -> None:
        self.newest[message.name] = message.version
        self.closed.add(message.name)
        if sender in self._out.membership.dedicated:
            self.asked.discard(message.name)
            self._out.actions.append(FetchFrom(message.name, sender))

    def on_no_version(self, _coordinator: int, message: NoVersion) -> None:
        self.given_up = message.serial
