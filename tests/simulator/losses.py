"""Jobs with `min_workers`, whose victims die at any event. `loss_user.py` has the checks.

The news of a death has a lane of its own, so it overtakes any of the victim's last messages. Those
that it overtakes are lost.
"""

import random

from psvar._protocol.events import Died
from psvar._protocol.options import Sizes
from simulator.generate import SIZES
from simulator.loss_user import LossOracle, LossUser
from simulator.network import DATA, DEATHS, Received
from simulator.rank import Process
from simulator.scenario import Op, Scenario, Variable
from simulator.schedules import failing_with_seed, run_schedule
from simulator.small_jobs import MODES
from simulator.violation import Violation
from simulator.world import World, simulating


class Mortal(Process):
    def __init__(self, number, membership, options, network, group, host, oracle):
        super().__init__(number, membership, options, network, group, host, oracle)
        self._known_dead = set()
        self._network, self._oracle = network, oracle
        self._id = membership.script_ranks.index(number) if self.user else None

    def _make_user(self, oracle):
        return LossUser(self.rank, oracle)

    @property
    def is_done(self):
        return self.is_dead or super().is_done

    @property
    def can_poll(self):
        return self.is_dead or super().can_poll

    def own_events(self):
        may_die = self._id in self._oracle.scenario.victims and not self.is_done
        return [] if self.is_dead else super().own_events() + [("die", self.number)] * may_die

    def die(self):
        if any(holder == self.number for holder, _ in self.group.locks):
            raise Violation(f"rank {self.number} may die while it holds a lock")
        self.is_dead = True
        self.cells.unseen.clear()
        self._oracle.dead.add(self._id)
        for server in sorted(self.rank.membership.dedicated):  # the others do nothing with it
            self._network.post(self.number, server, Died(), (), DEATHS)

    def discards(self, sender):
        return self.is_dead or sender in self._known_dead

    def receive(self, sender, lane):
        if self.discards(sender):
            letter = self._network.take(sender, self.number, lane)
            if self.is_dead and lane == DATA and type(letter.message) is not Received:
                self._network.post_data(self.number, sender, Received(letter.message.tag))
            return True
        is_taken = super().receive(sender, lane)
        if is_taken and lane == DEATHS:
            self._known_dead.add(sender)
        return is_taken

    def doing(self):
        return "dead" if self.is_dead else super().doing()


def mortal_world(scenario):
    return World(scenario, LossOracle(scenario), Mortal)


def run_loss_seed(seed, show=None):
    rng = random.Random(seed)
    scenario = generate(rng)
    with failing_with_seed(f"--losses {seed}"), simulating():
        return run_schedule(mortal_world(scenario), rng, show)


def generate(rng):
    hosts = [1 + rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    hosts[0] += hosts == [2]
    workers, has_observer = sum(hosts) - len(hosts), rng.random() < 0.2
    hosts[-1] += has_observer
    variables = {
        "W": Variable(rng.choice([3, 8, 21])),
        "b": Variable(1),
        "T": Variable(rng.randint(1, 3), table="fixed", rows=rng.randint(1, 5)),
    }
    program = [
        Op("declare", (name,), root=rng.randrange(workers))
        for name in rng.sample(list(variables), rng.randint(1, 3))
    ]
    names, is_loop = [op.names[0] for op in program], rng.random() < 0.4
    for _ in range(rng.randint(1, 6)):
        program += _random_lines(rng, names, workers, is_loop)
        program += [Op("gap", amount=rng.choice([0, 1, 1]))] * is_loop
    program += [Op("end")] * is_loop
    program += [Op("barrier"), *(Op("pull", (name,)) for name in names), Op("leave")]
    watched = [Op("declare", ("O",)), Op("pull", ("O",)), Op("pull", ("O",)), Op("leave")]
    victims = rng.sample(range(workers + has_observer), rng.choice([1, 1, 2]))
    if has_observer:  # it would raise if the root died
        root = min(set(range(workers)) - set(victims), default=victims[0])
        victims = [victim for victim in victims if victim != root]
        watched[0] = watched[0]._replace(root=root)
        program[:0] = watched[0], Op("sync", ("O",))
    mode = rng.choice(list(MODES))
    return Scenario(
        tuple(hosts),
        (True,) * len(hosts),
        "per-node",
        mode,
        MODES[mode],
        rng.choice(SIZES),
        variables | {"O": Variable(5)},
        (tuple(program),) * workers,
        observers=(tuple(watched),) * has_observer,
        freezes=False,
        min_workers=rng.choice([1, 1, 1, workers - 1]),
        victims=tuple(victims),
    )


def _random_lines(rng, names, workers, is_loop):
    name, length = (rng.choice(names),), rng.choice([2, 9, 23])
    arrays = tuple(each for each in names if each != "T")
    return rng.choice(
        [
            [Op("sync", arrays)],
            [Op("sync", arrays, barrier=True)],
            [Op("push", name), Op("sync"), Op("pull", name)],
            [Op("push", name), Op("barrier")],
            [Op("allreduce", amount=length)],
            [Op("average", amount=length)],
            [
                Op("refused", amount=length + 1),
                Op(rng.choice(["allreduce", "average"]), amount=length),
            ],
            [Op("broadcast", amount=length, root=rng.randrange(workers))],
            [Op("tasks_loop")],
            [Op("barrier" if is_loop else "save")],
        ]
    )


_DECLARE = Op("declare", ("W",), root=1)
_SMALL_PROGRAMS = {
    "sync": (_DECLARE, Op("sync", ("W",))),
    "declare": (_DECLARE._replace(root=0),),
    "allreduce": (Op("allreduce", amount=3),),
    "average": (Op("average", amount=3),),
    "broadcast": (Op("broadcast", amount=3),),
    "rows": (Op("declare", ("T",), root=1), Op("push", ("T",)), Op("barrier"), Op("pull", ("T",))),
    "save": (Op("save"),),
    "passes": (Op("gap", amount=1), Op("end")),
}
# Two workers beside one server, and worker 0 dies.
SMALL_LOSSES = {
    f"{name}; worker 0 dies; {mode}": Scenario(
        (3,),
        (True,),
        "per-node",
        mode,
        MODES[mode],
        Sizes(16, 16, 16, 64),
        {"W": Variable(3), "T": Variable(1, table="fixed", rows=2)},
        ((*program, Op("leave")),) * 2,
        min_workers=1,
        victims=(0,),
    )
    for name, program in _SMALL_PROGRAMS.items()
    for mode in MODES
}
