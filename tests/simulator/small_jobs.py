"""The jobs whose every interleaving is explored: each program, on each layout, in each mode."""

import itertools
from typing import NamedTuple

from psvar._protocol.placement import Sizes
from simulator.scenario import Op, Scenario, Variable

MODES = {"sync": None, "stale": 1, "async": None}
# W spans two servers. In sync mode, b travels on the tree.
_SIZES = Sizes(chunk=16, small=16, tree=16)
_VARIABLES = {"W": Variable(3), "b": Variable(1, reduce="mean")}

# The hosts' ranks, whether they share memory, and the dedicated servers.
LAYOUTS = {
    "2 workers, 2 hosts": ((1, 1), False, None),
    "2 workers, 1 host": ((2,), True, None),
    "2 workers, 2 servers": ((2, 2), True, 2),
    "3 workers, 2 servers": ((2, 2, 1), True, 2),
}

# Worker 0's program, worker 1's, and worker 2's where there is one.
PROGRAMS = {
    "train": ("declare W; change W; sync W", "declare W; push W; pull W", "step"),
    "barrier": ("declare W; push W; barrier", "declare W; barrier; pull W", "barrier"),
    "late root": ("step; declare b 1; change b; sync b", "declare b 1; push b", ""),
    "missed barrier": ("barrier", "step", "barrier"),
    "circle": ("step; step; declare b", "declare b", ""),
}


class SmallJob(NamedTuple):
    program: str
    layout: str
    mode: str

    def __str__(self):
        return f"{self.program}; {self.layout}; {self.mode}"

    @property
    def slow_waits(self):
        """News of waits multiplies the states, so it races with all else in few jobs only."""
        return self.layout == "2 workers, 2 hosts" and self.program != "train"

    def scenario(self):
        hosts, shares, servers = LAYOUTS[self.layout]
        texts = PROGRAMS[self.program][: sum(hosts) - (servers or 0)]
        return Scenario(
            hosts,
            (shares,) * len(hosts),
            servers,
            self.mode,
            MODES[self.mode],
            _SIZES,
            _VARIABLES,
            tuple(map(parse, texts)),
        )


SMALL_JOBS = [SmallJob(*choice) for choice in itertools.product(PROGRAMS, LAYOUTS, MODES)]


def parse(text):
    """Each op is written as its kind, then its variable and its root if it has them."""
    ops = []
    for kind, *words in map(str.split, filter(None, text.split(";"))):
        amount, root = int(kind in ("change", "push")), int(words[1]) if words[1:] else 0
        ops.append(Op("sync" if kind == "step" else kind, tuple(words[:1]), amount, root=root))
    return (*ops, Op("leave"))
