"""Visits every state that a small job can reach, breadth first.

A state is each group's fingerprint and the letters on each link. What an event does depends only
on its group and on the letter that it receives. So the real code runs once for each such
situation, by a replay from the start, and its result is reused. It runs again where the checks
would be stricter: with more arrays lent to sends, or with a worker less far in its program.
"""

import itertools
import operator
from collections import defaultdict, deque
from typing import NamedTuple

from simulator.fingerprint import fingerprint
from simulator.guesses import with_some_guesses
from simulator.network import LANES, MESSAGES
from simulator.oracle import Expectations, Oracle
from simulator.violation import Violation
from simulator.world import World, simulating


class Census(NamedTuple):
    states: int
    transitions: int
    endings: frozenset  # which error each worker raised, in each way that the job can end


class _Local(NamedTuple):
    """A group's state, and what follows from it."""

    fingerprint: bytes
    events: tuple
    polling: tuple  # the ranks that can receive
    begun: tuple
    discarding: tuple  # the links whose letters change nothing, as one end is dead


class _Numbering(dict):
    """Small numbers keep states cheap to hold and to hash."""

    def __init__(self):
        self.things = []

    def __missing__(self, thing):
        self[thing] = len(self.things)
        self.things.append(thing)
        return self[thing]


def explore(scenario, *, slow_waits=False, reuse=True):
    """With `slow_waits` time may pass at any moment, and else only when nothing else can happen."""
    with simulating():
        return _Explorer(scenario, slow_waits, reuse).run()


class _Explorer:
    def __init__(self, scenario, slow_waits, reuse):
        self._scenario, self._slow_waits, self._reuse = scenario, slow_waits, reuse
        self._expectations = None if scenario.victims else Expectations(scenario)
        membership = scenario.membership()
        self._groups = list(dict.fromkeys(membership.neighbours_of))
        self._group_of = [self._groups.index(ranks) for ranks in membership.neighbours_of]
        self._pairs = [
            (*pair, lane)
            for pair in itertools.permutations(range(membership.size), 2)
            for lane in LANES
        ]
        self._link_of = {pair: place for place, pair in enumerate(self._pairs)}
        self._links_from = [
            [link for (sender, *_), link in self._link_of.items() if sender in ranks]
            for ranks in self._groups
        ]
        self._locals, self._letters = _Numbering(), _Numbering()
        self._results, self._checked = {}, defaultdict(list)
        self._came_from = {}

    def run(self):
        world = self._make_world()
        start = tuple(self._local(world, ranks) for ranks in self._groups), self._links(world)
        self._came_from[start] = None
        queue, transitions, endings = deque([start]), 0, set()
        while queue:
            state = queue.popleft()
            moves = self._moves(state)
            transitions += len(moves)
            for event, successor in moves:
                if successor not in self._came_from:
                    self._came_from[successor] = state, event
                    queue.append(successor)
            if all(event[0] == "die" for event, _ in moves):  # a death must not end a hang
                endings.add(tuple(self._replay(self._path(state), to_end=True).raised()))
        return Census(len(self._came_from), transitions, frozenset(endings))

    def _make_world(self, guesses=None):
        return World(self._scenario, Oracle(self._scenario, self._expectations, guesses))

    def _moves(self, state):
        groups = [self._locals.things[number] for number in state[0]]
        events = [event for group in groups for event in group.events]
        discards = []
        for (sender, to, lane), letters in zip(self._pairs, state[1], strict=True):
            if letters and to in groups[self._group_of[to]].polling:
                events.append(event := ("receive", to, sender, lane))
                discards += [event] * ((sender, to) in groups[self._group_of[to]].discarding)
        begun = [count for group in groups for count in group.begun]

        def moves_by(events):
            moves = [(event, self._successor(state, event, begun)) for event in events]
            return [move for move in moves if move[1] != state]

        # Or the tasks of all groups would multiply the states. Schedules cover those orders.
        hidden = (e for e in events if e[0] in ("reduce", "store") and self._is_alone(e[1]))
        if first := next(itertools.chain(discards, hidden), None):
            return moves_by([first])
        if self._slow_waits:
            return moves_by(events)
        moves = moves_by(e for e in events if e[0] != "timer")
        return moves if any(event[0] != "die" for event, _ in moves) else moves_by(events)

    def _is_alone(self, rank):
        return len(self._groups[self._group_of[rank]]) == 1

    def _successor(self, state, event, begun):
        groups, links = state
        group = self._group_of[event[1]]
        incoming = self._link_of[event[2], event[1], event[3]] if event[0] == "receive" else None
        letter = None if incoming is None else links[incoming][0]
        situation, lent = (groups[group], event, letter), self._lent(group, links)
        checked = self._checked[situation]
        if not self._reuse or not any(
            lent <= lent_then and all(map(operator.ge, begun, begun_then))
            for lent_then, begun_then in checked
        ):
            self._results[situation] = self._try_out(state, event, incoming)
            checked.append((lent, begun))
        local, is_taken, sent = self._results[situation]

        links = list(links)
        if is_taken:
            links[incoming] = links[incoming][1:]
        for link, letters in sent:
            links[link] += letters
        return (*groups[:group], local, *groups[group + 1 :]), tuple(links)

    def _lent(self, group, links):
        return {
            (link, letter)
            for link in self._links_from[group]
            for letter in links[link]
            if self._pairs[link][2] == MESSAGES and self._letters.things[letter][1]
        }

    def _try_out(self, state, event, incoming):
        world = self._replay([*self._path(state), event])
        before, after = state[1], self._links(world)
        is_taken = incoming is not None and len(after[incoming]) < len(before[incoming])
        sent = [
            (link, letters[len(before[link]) :])
            for link, letters in enumerate(after)
            if len(letters) > len(before[link])
        ]
        return self._local(world, world.membership.neighbours_of[event[1]]), is_taken, sent

    def _local(self, world, numbers):
        ranks, worker_id = [world.ranks[number] for number in numbers], world.membership.worker_id
        local = _Local(
            fingerprint(world, numbers),
            tuple(event for rank in ranks for event in rank.own_events()),
            tuple(rank.number for rank in ranks if rank.can_poll),
            tuple(world.oracle.begun[worker_id[n]] for n in numbers if n in worker_id),
            tuple(
                {
                    (sender, to)
                    for sender, to, _ in self._pairs
                    if to in numbers and world.ranks[to].discards(sender)
                }
            ),
        )
        return self._locals[local]

    def _links(self, world):
        return tuple(
            tuple(self._letters[str(letter), letter.contents] for letter in letters)
            for letters in (world.network.links.get(pair, ()) for pair in self._pairs)
        )

    def _path(self, state):
        events = []
        while step := self._came_from[state]:
            state, event = step
            events.append(event)
        return events[::-1]

    def _replay(self, events, to_end=False):
        def run(guesses):
            world = self._make_world(guesses)
            for event in events:
                world.apply(event)
            if to_end:
                world.check_end()
            return world

        try:
            return with_some_guesses(run)
        except Exception as error:
            cause = error if isinstance(error, Violation) else f"psvar crashed with {error!r}"
            raise Violation(f"{cause}\n{self._transcript(events)}") from error

    def _transcript(self, events):
        world, lines = self._make_world(), [str(self._scenario), ""]
        try:
            for event in events:
                world.narrate(event, lines.append)
        except Exception as error:
            lines.append(f"... which raises {type(error).__name__}")
        return "\n".join(lines)
