"""Runs the scenario that a seed picks, in the order of events that the same seed picks."""

import contextlib
import dataclasses
import functools
import random
import signal
from bisect import bisect
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from simulator.generate import generate
from simulator.guesses import with_some_guesses
from simulator.oracle import Expectations, Oracle
from simulator.violation import Violation
from simulator.world import World, simulating

_MOST_EVENTS = 100_000
_MOST_SECONDS_FOR_AN_EVENT = 5


class Outcome(NamedTuple):
    events: int
    ending: str  # "finished", or the error that told the cause
    replays: Counter
    loop_saves: set
    device_steps: int
    deaths: int


def run_seed(seed, show=None, order=0):
    """`show` gets the transcript, line by line. Each `order` gives the seed's job other events."""
    scenario = generate(random.Random(seed))

    def run(scenario, expectations=None, guesses=None):
        world = World(scenario, Oracle(scenario, expectations, guesses))
        return run_schedule(world, random.Random(f"{seed} {order} {scenario.sharing}"), show)

    with failing_with_seed(f"{seed} --order {order}" if order else seed), simulating():
        if scenario.victims:
            return with_some_guesses(functools.partial(run, scenario, None))
        outcome = run(scenario, expectations := Expectations(scenario))
        if _has_bits_to_compare(scenario) and outcome.ending == "finished":
            flipped = tuple(not shares for shares in scenario.sharing)
            run(dataclasses.replace(scenario, sharing=flipped), expectations)
    return outcome


@contextlib.contextmanager
def failing_with_seed(seed):
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, Violation) else f"psvar crashed with {error!r}"
        raise Violation(f"{cause}\nReplay in tests/: python -m simulator replay {seed}") from error


def _has_bits_to_compare(scenario):
    # Two terms add up alike in either order.
    has_floats = any("float" in variable.dtype for variable in scenario.variables.values())
    averages = any(op.kind in ("average", "start") for op in scenario.programs[0])
    return (averages or (scenario.mode == "sync" and has_floats)) and len(scenario.programs) > 2


class _Paces(dict):
    """How likely each event is. Some ranks and links are a thousand times slower than others."""

    def __init__(self, rng):
        self._rng = rng
        self._spread = rng.choice([1, 30, 1000])
        self._timers = rng.choice([1e-6, 1e-6, 0.03, 1])

    def __missing__(self, event):
        pace = self._spread ** self._rng.random()
        self[event] = pace * self._timers if event[0] == "timer" else pace
        return self[event]


@contextlib.contextmanager
def _ending_endless_events(world):
    """By the process's CPU time, which does not depend on the machine's load."""
    judged = [-1]

    def look(*_):
        if judged[0] == world.oracle.guesses.judged:
            raise Violation("an event does not end")
        judged[0] = world.oracle.guesses.judged

    handler = signal.signal(signal.SIGVTALRM, look)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1, _MOST_SECONDS_FOR_AN_EVENT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def run_schedule(world, rng, show=None):
    with _ending_endless_events(world):
        return _run_events(world, rng, show)


def _run_events(world, rng, show):
    scenario, paces, refused = world.oracle.scenario, _Paces(rng), set()
    if show:
        show(f"{scenario}\n")
    # A death at a steady pace would nearly always come early.
    dies_at = {
        victim: rng.randrange(12 * sum(map(len, scenario.programs))) for victim in scenario.victims
    }
    dies_at = {world.membership.script_ranks[victim]: at for victim, at in dies_at.items()}
    # From that event on, until the workers have left.
    freezes_at = (
        rng.choice([rng.randrange(300), _MOST_EVENTS])
        if scenario.observers and scenario.freezes
        else _MOST_EVENTS
    )
    for count in range(_MOST_EVENTS):
        events = world.events()
        if dies_at:
            due = [event for event in events if event[0] == "die" and dies_at[event[1]] <= count]
            events = due or [event for event in events if event[0] != "die"]
        if refused:
            events = [event for event in events if event not in refused]
        if count >= freezes_at:
            is_observer = world.membership.is_observer
            if others := [each for each in events if each[0] == "die" or not is_observer(each[1])]:
                events = others
            else:
                world.check_without_observers()
                freezes_at = _MOST_EVENTS
        if not events:
            world.check_end()
            errors = set(world.raised()) - {None}
            ending, oracle = min(errors - {"Error"} or errors, default="finished"), world.oracle
            facts = oracle.replays, oracle.loop_saves, oracle.device_steps
            return Outcome(count, ending, *facts, len(oracle.dead))
        if rng.random() < 0.02:
            paces.clear()
        sums = list(accumulate(map(paces.__getitem__, events)))
        event = events[bisect(sums, rng.random() * sums[-1], 0, len(sums) - 1)]
        if world.narrate(event, show) if show else world.apply(event):
            refused.clear()
        else:
            refused.add(event)
    raise Violation(f"the job is still busy after {_MOST_EVENTS} events")
