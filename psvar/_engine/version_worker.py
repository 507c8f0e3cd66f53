"""A rank's calls on published versions and constants. Arguments arrive checked."""

from collections.abc import Callable

from psvar._data.dtypes import Array
from psvar._engine.rank import Rank
from psvar._protocol.calls import POLL, Block, Operation, WaitKind
from psvar._protocol.messages import AskNewest, Claim, Lookup, Newest, Topic

Copier = Callable[[Array], Operation[None]]  # to or from the bytes of a slot


class VersionWorker:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._topics = rank.protocol.topics
        self._versions = rank.versions
        self._last_read: dict[str, int] = {}

    def claim(self, claim: Claim) -> Operation[Topic]:
        """The topic of this name, which may be another rank's."""
        if claim.name not in self._topics.by_name:
            self._rank.post(self._rank.membership.coordinator, claim)
            yield Block(lambda: self._knows(claim.name))
        return self._topics.by_name[claim.name]

    def publish(self, topic: Topic, copy_to: Copier) -> Operation[int]:
        slots, version = (
            self._versions.slots[topic.name],
            self._topics.newest[topic.name] + 1,
        )
        try:
            slot = slots.take()
        except OSError as error:
            raise self._versions.no_room(topic, error) from None
        yield from copy_to(slots.data(slot))
        slots.commit(slot, version)
        self._rank.tell(Newest(topic.name, version))
        self._rank.progress.steps.count += 1
        return version

    def find(
        self,
        name: str,
        after: int,
        is_late: Callable[[], bool] | None,
        gives_up: Callable[[], bool] = bool,
    ) -> Operation[Topic | None]:
        """Returns once this host has a version above `after`, or None if none comes in time.

        `gives_up` ends the wait for a silent publisher. Then what this host has must do.
        """
        rank, topics, state = self._rank, self._topics, self._rank.worker
        state.version_waits += 1
        kind: WaitKind = "version or timeout" if is_late else "version"

        def wait_for(is_there: Callable[[], bool]) -> Block:
            def is_over() -> bool:
                return is_there() or name in topics.closed or bool(is_late and is_late())

            return Block(is_over, kind, after, name)

        if name not in topics.by_name:
            rank.tell(Lookup())
            yield Block(lambda: not topics.unanswered)
            if len(rank.membership.script_ranks) > 1:
                yield wait_for(lambda: self._knows(name) or topics.given_up == state.version_waits)
            if name in topics.closed:  # which may have overtaken the topic
                yield Block(lambda: self._knows(name))
        if not self._knows(name):
            return None
        topic, slots = topics.by_name[name], self._versions.slots[name]
        if topic.publisher in rank.membership.neighbours_of[rank.number]:
            if topic.publisher != rank.number:
                yield wait_for(lambda: slots.newest > after)
            return topic if slots.newest > after else None
        heard = 0
        # The publisher tells of one more version only, and that may not be enough.
        while name not in topics.closed:
            if name in topics.asked:  # by a call that gave up
                yield POLL
                yield Block(lambda: name not in topics.asked or bool(is_late and is_late()))
            if name not in topics.asked:
                rank.tell(AskNewest(name, after))
                yield Block(lambda: name not in topics.asked or gives_up())
            if name in topics.asked:
                if (heard := topics.newest[name]) > max(after, slots.newest):
                    self._versions.bring(name, heard)  # for a later call, or none would get it
                return topic if slots.newest > after else None
            if (heard := topics.newest[name]) <= after:
                yield wait_for(lambda: topics.newest[name] > heard)
            if topics.newest[name] > after or (is_late and is_late()):
                break
        heard = topics.newest[name]
        if heard > max(after, slots.newest) and name not in topics.orphaned:
            self._versions.bring(name, heard)
            yield Block(lambda: slots.newest >= heard or name in topics.orphaned)
        return topic if slots.newest > after else None

    def read(self, topic: Topic, copy_from: Copier) -> Operation[int]:
        """After `find`. Returns the version."""
        try:
            version = yield from self._versions.slots[topic.name].read(copy_from)
        except OSError as error:
            raise self._versions.no_room(topic, error) from None
        self._rank.progress.reads.count += 1
        self._rank.progress.new_reads.count += version > self._last_read.get(topic.name, 0)
        self._last_read[topic.name] = version
        return version

    def await_topic(self, name: str, root: int) -> Operation[Topic | None]:
        """For a constant. None if its root is lost."""
        rank, protocol = self._rank.membership.workers[root], self._rank.protocol
        yield Block(
            lambda: self._knows(name) or rank in protocol.view.lost, "declaration", root, name
        )
        if not self._knows(name):  # the news of the loss may have overtaken that of the topic
            self._rank.tell(Lookup())
            yield Block(lambda: not self._topics.unanswered)
        return self._topics.by_name[name] if self._knows(name) else None

    def _knows(self, name: str) -> bool:
        """In a failed job there may be no room for it."""
        return name in self._versions.slots
