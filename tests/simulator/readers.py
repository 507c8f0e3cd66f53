"""Plays publishers, readers, takers of tasks and observers, and checks what they get."""

import contextlib
from collections import Counter

import numpy as np

from psvar._engine.local_copy import Selection
from psvar._engine.task_worker import TaskWorker
from psvar._engine.version_worker import VersionWorker
from psvar._errors import Error
from psvar._protocol.calls import Block
from psvar._protocol.messages import Claim, Failure, Items
from psvar._protocol.placement import numbers_in
from psvar._runtime.session import make_worker
from simulator.violation import Violation

TASKS = 4  # in each loop


@contextlib.contextmanager
def unless_root_is_lost():
    """As a script that catches this error, and goes on."""
    try:
        yield
    except Error as error:
        if "was lost before" not in str(error):
            raise


class Records:
    """What all ranks have published and taken."""

    def __init__(self, scenario):
        self.published = Counter()  # by topic: the calls that have returned
        self.taken = Counter()  # by loop and place
        self.loops = {}  # those that a worker has seen the end of, and whether they raised
        self.has_pushed = {}  # by loop and place: tells whether its last taker's changes left it
        self.doubtful = set()  # the loops in which such an item was taken again
        programs = enumerate(scenario.programs + scenario.observers)
        publishes = [(op.topic, who) for who, ops in programs for op in ops if op.kind == "publish"]
        self.final = Counter(topic for topic, _ in publishes)
        self.publisher = dict(publishes)

    def check_end(self, deaths):
        """A lost worker's last items are handed out again."""
        for loop in self.loops:
            counts = [self.taken[loop, place] for place in range(TASKS)]
            if min(counts) < 1 or max(counts) > 1 + deaths:
                raise Violation(f"the tasks of loop {loop} were given {counts} times")
            if not (loop in self.doubtful) <= self.loops[loop] <= bool(deaths):
                raise Violation(f"whether loop {loop} of tasks raised is wrong: {self.loops[loop]}")


class Reader:
    """A version's ends hold its number, and another rank can get between them.

    Its middle never changes. Those of x are so long that they travel as patches.
    """

    def __init__(self, rank, worker, oracle):
        self._versions, self._tasks = VersionWorker(rank), TaskWorker(rank, worker)
        self._oracle, self._rank = oracle, rank
        self._seen = Counter()

    def publish(self, op):
        records = self._oracle.records
        number = records.published[op.topic] + 1

        def write(raw):
            raw[0], raw[len(raw) // 2] = number, 7
            yield None
            raw[-1] = number

        topic = yield from self._versions.claim(Claim(op.topic, 64 if op.topic == "x" else 3))
        if (version := (yield from self._versions.publish(topic, write))) != number:
            raise Violation(f"publish gave {version} for version {number}")
        records.published[op.topic] = number

    def latest(self, op):
        """It waits for `amount` more than it has seen. With none, it does not wait."""
        records, seen, got = self._oracle.records, self._seen[op.topic], []
        after, least = seen + op.amount - 1 if op.amount else 0, records.published[op.topic]

        def read(raw):
            got.append(int(raw[0]))
            yield None
            got.extend([int(raw[-1]), int(raw[len(raw) // 2])])

        topic = yield from self._versions.find(op.topic, after, None if op.amount else lambda: True)
        is_orphan = records.publisher.get(op.topic) in self._oracle.dead
        least *= not is_orphan  # only what this host has is left
        if topic is None:
            # The publisher of y may itself have waited in latest, before its first version.
            may_give_up = is_orphan or not op.amount or (not least and op.topic == "y")
            if least > after or (records.final[op.topic] > after and not may_give_up):
                raise Violation(f"{op} gave None, although a version above {after} comes")
            return
        version = self._seen[op.topic] = yield from self._versions.read(topic, read)
        if got != [version, version, 7]:
            raise Violation(f"a read of version {version} is mixed: {got}")
        if version <= after or version < max(seen, least):
            raise Violation(f"{op} gave the old version {version}, after {max(seen, least, after)}")

    def tasks(self, _):
        request, records = self._tasks.begin(Items("", TASKS, 0), ""), self._oracle.records
        loop, has_raised = request.loop, False
        try:
            while (place := (yield from self._tasks.take(request))) is not None:
                if records.has_pushed.get((loop, place), bool)():
                    records.doubtful.add(loop)
                records.has_pushed[loop, place] = self._watch_open_step()
                yield None
                records.taken[loop, place] += 1
        except Error as error:
            if not (has_raised := "may count twice" in str(error)):
                raise
        if records.loops.setdefault(loop, has_raised) != has_raised:
            raise Violation(f"loop {loop} of tasks raised on some workers only")

    def _watch_open_step(self):
        """In sync mode the pushes of the open step pass for those of the item."""
        rank, steps = self._rank, self._rank.worker.steps
        placed = [rank.store.directory.variables[n] for n in numbers_in(rank.worker.weighed)]
        adds = rank.options.mode == "sync" and any(p.spec.reduce in ("sum", "mean") for p in placed)
        return lambda: adds and rank.worker.steps > steps

    shared_tasks = tasks


class ObserverUser:
    is_replaying = False

    def __init__(self, rank, oracle, declare):
        """`declare` gives the spec of a declaration."""
        self.raised = None
        self._rank, self._oracle, self._declare = rank, oracle, declare
        self._observer = make_worker(rank)
        self._reader = Reader(rank, self._observer, oracle)
        self._program = oracle.scenario.observers[rank.membership.observers.index(rank.number)]
        self._begun = 0
        self._copies = {}
        self._position = (0, 0)  # the earliest that its last read can have been of

    @property
    def current_op(self):
        return self._program[self._begun - 1] if self._begun else None

    def next_call(self):
        self._begun += 1
        op = self.current_op
        self._rank.worker.is_leaving = op.kind == "leave"
        if op.kind == "leave":
            return self._leave()
        play = getattr(self._reader if op.topic else self, op.kind)
        return self._rank.call(play(op))

    def after_error(self, error):
        self._oracle.check_error(self._observer.id, error)
        self.raised, self._rank.worker.is_leaving = type(error).__name__, True
        if self._rank.protocol.failure is None:
            self._rank.fail_job(Failure("Error", "an observer failed", self._rank.number))
        return self._leave()

    def declare(self, op):
        spec = self._declare(self._rank, self._oracle.scenario, op)
        value = np.zeros(spec.shape, spec.dtype)
        with unless_root_is_lost():
            self._copies[spec.name] = yield from self._observer.declare(spec, value)
        self._oracle.on_declared(self._observer.id, op, spec.name in self._copies)
        self._check(op.names)

    def pull(self, op):
        if copies := [self._copies[name] for name in op.names if name in self._copies]:
            yield from self._observer.pull(Selection(copies))
        self._check(op.names)

    def outlast(self, _):
        yield Block(lambda: self._rank.protocol.ending.have_workers_left)
        oracle = self._oracle
        kinds = {oracle.current_op(worker).kind for worker in range(len(oracle.begun))}
        if not (self._rank.protocol.failure or (all(oracle.begun) and kinds <= {"leave", "lost"})):
            raise Violation("an observer heard too soon that the workers have left")

    def _leave(self):
        yield from self._rank.call(self._observer.depart())
        yield from self._rank.call(self._rank.await_end())

    def _check(self, names):
        values = {name: self._copies[name].value for name in names if name in self._copies}
        self._position = self._oracle.check_observed(values, self._position)
