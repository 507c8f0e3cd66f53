"""The jobs whose every interleaving is explored: each program, on each layout, in each mode."""

import itertools
from typing import NamedTuple

from psvar._protocol.options import Sizes
from simulator.generate import with_lingering
from simulator.scenario import Op, Policy, Scenario, Variable

MODES = {"sync": None, "stale": 1, "async": None}
# W spans two servers. In sync mode, b travels on the tree.
_SIZES = Sizes(chunk=16, small=16, tree=16, device=64)
# In two rounds only, as a death in each of a dozen makes too many states.
_COLLECTIVE_SIZES = Sizes(chunk=128, small=16, tree=16, device=64)
_VARIABLES = {
    "W": Variable(3),
    "b": Variable(1, reduce="mean"),
    "T": Variable(1, table="fixed", rows=2),
    "U": Variable(1, reduce="mean", rule="schedule", table="open", rows=2),
    "V": Variable(1, rule="constant", table="array", rows=2),
    "S": Variable(1, table="open", rows=3, policy=Policy(1, "lfu", 2)),
}

# The hosts' ranks, whether they share memory, and the dedicated servers.
LAYOUTS = {
    "2 workers, 2 hosts": ((1, 1), False, None),
    "2 workers, 1 host": ((2,), True, None),
    "2 workers, 2 servers": ((2, 2), True, 2),
    "3 workers, 2 servers": ((2, 2, 1), True, 2),
    "worker 0 of 2 dies": ((3,), True, "per-node"),
}

# Worker 0's program, worker 1's, and worker 2's where there is one.
PROGRAMS = {
    "train": ("declare W; change W; sync W", "declare W; push W; pull W", "step"),
    "barrier": ("declare W; push W; barrier", "declare W; barrier; pull W", "barrier"),
    "late root": ("step; declare b 1; change b; sync b", "declare b 1; push b", ""),
    "missed barrier": ("barrier", "step", "barrier"),
    "circle": ("step; step; declare b", "declare b", ""),
    "average": ("start; step", "step; average", "start; step"),
    "passes": ("gap; step; gap; end", "step; gap; end", "end"),
    "average or step": ("average; step; step", "step; step; average", "average"),
}
TABLE_PROGRAMS = {
    "rows": ("declare T; push T; pull T", "declare T; prefetch T; step; result T"),
    "old rows": ("declare T; push T; step", "declare T; step; step; pull T"),
    "new rate": ("declare U; set_rate U; push U", "declare U; set_rate U"),
    "streamed": ("declare V", "declare V; push V"),
    "bounded": ("declare S; delete S; push S", "declare S; push S; pull S"),
}
# Its later syncs are replays, and the last is one that worker 1 does not join.
LOOP_PROGRAMS = {
    "loop": ("declare W; sync W; change W; sync W; sync W", "declare W; sync W; sync W")
}
# A save finds a push under way, and a worker that has broken out.
SAVE_PROGRAMS = {"saved push": ("declare W; break; push W", "declare W; push W; gap; end")}
# Each of the two workers runs it.
LOSS_PROGRAMS = {
    name: (text, text)
    for name, text in {
        "sync": "declare W 1; change W; sync W",
        "declare": "declare W",
        "allreduce": "allreduce",
        "mean": "average",
        "broadcast": "broadcast",
        "push": "declare T; push T; barrier; pull T",
        "save": "save",
        "loop's save": "gap; end",
    }.items()
}
_ALL_PROGRAMS = PROGRAMS | TABLE_PROGRAMS | LOOP_PROGRAMS | SAVE_PROGRAMS | LOSS_PROGRAMS
_DEADLOCKS = "missed barrier", "circle", "average or step"
_WITH_3_WORKERS = "barrier", "missed barrier", "circle"


class SmallJob(NamedTuple):
    program: str
    layout: str
    mode: str

    def __str__(self):
        return f"{self.program}; {self.layout}; {self.mode}"

    @property
    def slow_waits(self):
        """News of waits multiplies the states, so it races with all else in few jobs only."""
        return self.layout == "2 workers, 2 hosts" and self.program in _DEADLOCKS

    def scenario(self):
        hosts, shares, servers = LAYOUTS[self.layout]
        dies = servers == "per-node"
        texts = _ALL_PROGRAMS[self.program][: sum(hosts) - (len(hosts) if dies else servers or 0)]
        return Scenario(
            hosts,
            (shares,) * len(hosts),
            servers,
            self.mode,
            MODES[self.mode],
            _COLLECTIVE_SIZES if self.program in ("allreduce", "broadcast") else _SIZES,
            _VARIABLES,
            tuple(map(parse, texts)),
            min_workers=int(dies),
            victims=(0,) * dies,
        )


SMALL_JOBS = [
    *itertools.starmap(
        SmallJob, itertools.product(PROGRAMS | TABLE_PROGRAMS, list(LAYOUTS)[:3], MODES)
    ),
    *itertools.starmap(SmallJob, itertools.product(LOOP_PROGRAMS, list(LAYOUTS)[:2], MODES)),
    *itertools.starmap(SmallJob, itertools.product(SAVE_PROGRAMS, list(LAYOUTS)[:2], MODES)),
    *itertools.starmap(SmallJob, itertools.product(_WITH_3_WORKERS, list(LAYOUTS)[3:4], MODES)),
    *itertools.starmap(SmallJob, itertools.product(LOSS_PROGRAMS, list(LAYOUTS)[4:], MODES)),
]
SMALL_JOBS.remove(SmallJob("barrier", "3 workers, 2 servers", "sync"))  # it has too many states


def parse(text):
    """Each op is written as its kind, then its variable and its root if it has them.

    A call on a table names all of its rows, but a delete only the first.
    """
    ops = []
    for kind, *words in map(str.split, filter(None, text.split(";"))):
        amount = {"change": 1, "push": 1, "set_rate": 64, "gap": 2}.get(kind, 0)
        names, root = tuple(words[:1]), int(words[1]) if words[1:] else 0
        rows = range(_VARIABLES[names[0]].rows) if kind in ("push", "pull", "prefetch") else ()
        rows = [0] if kind == "delete" else rows
        ops.append(Op("sync" if kind == "step" else kind, names, amount, root=root, rows=(*rows,)))
    return with_lingering([*ops, Op("leave")])
