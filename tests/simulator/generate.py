"""Makes a scenario from a source of randomness."""

import dataclasses
import math

from psvar._protocol.options import Sizes
from simulator.model import Model, room_for
from simulator.scenario import Op, Scenario, Variable, make_membership
from simulator.table_variants import with_table_variants

# So small that a few numbers fill the tree, span servers and overflow the window of chunks.
SIZES = [
    Sizes(16, 16, 16, 64),
    Sizes(16, 32, 64, 32),
    Sizes(32, 16, 0, 64),
    Sizes(64, 64, 256, 128),
]
_LENGTHS = [0, 1, 1, 1, 2, 2, 2, 3, 3, 5, 8, 21]
_DEVICES = ["gpu"] * 20 + ["gpu without IPC", ""]
_TYPO = Variable(2)
_TABLE_NAMES = "STUV"


def generate(rng):
    has_deaths = rng.random() < 0.25
    hosts, servers = _hosts_that_outlive_workers(rng) if has_deaths else _hosts_and_servers(rng)
    has_devices = rng.random() < 0.2 and not has_deaths
    suits_devices = has_devices and rng.random() < 0.6  # so that whole steps can stay there
    servers = None if suits_devices else servers
    sharing = tuple(has_deaths or rng.random() < 0.7 for _ in hosts)
    workers = len(make_membership(hosts, sharing, servers).workers)
    observers = rng.randint(0, min(workers - 1, 2)) if rng.random() < 0.3 else 0
    workers -= observers
    mode = "sync" if suits_devices else rng.choice(["sync", "sync", "stale", "async"])
    author = _Author(rng, workers, mode == "sync", suits_devices, has_deaths)
    programs = author.write()
    written = [list(program) for program in programs]
    # Where declarations differ, the loss of a root may strike only some of them.
    mistakes = _MISTAKES if has_deaths else [*_MISTAKES, _different_declaration]
    while rng.random() < (0.1 if has_deaths else 0.25):
        rng.choice(mistakes)(rng, programs)
    has_mistakes = programs != written
    if observers or rng.random() < 0.1:
        _add_versions_and_tasks(rng, programs, has_deaths)
    if rng.random() < (0.35 if has_deaths else 0.2):
        _cut_into_passes(rng, programs)
    names = dict.fromkeys(name for program in programs for op in program for name in op.names)
    scenario = Scenario(
        hosts,
        sharing,
        servers,
        mode,
        rng.randrange(3) if mode == "stale" else None,
        rng.choice(SIZES),
        {
            name: _with_dtype(rng, name, author.variables.get(name, _TYPO), programs, mode)
            for name in names
        },
        tuple(with_lingering([*program, Op("leave")]) for program in programs),
        catches_errors=rng.random() < 0.5,
        overlaps=rng.random() < 0.25 and not suits_devices,
        compresses=rng.random() < 0.25,
        devices=tuple(rng.choices(_DEVICES, k=workers * has_devices)),
        observers=tuple(author.observe(n, not has_mistakes) for n in range(observers)),
    )
    scenario = _with_victims(rng, scenario) if has_deaths else scenario
    scenario = _with_extremes(rng, _with_weights_that_apply(rng, with_table_variants(scenario)))
    programs = [_with_late_merges(rng, each) for each in scenario.programs if scenario.overlaps]
    return dataclasses.replace(scenario, programs=tuple(programs) or scenario.programs)


def _with_extremes(rng, scenario):
    variables = dict(scenario.variables)
    for name, each in variables.items():
        if each.reduce == "sum" and not (each.rule or each.table) and rng.random() < 0.25:
            variables[name] = each._replace(reduce=rng.choice(["min", "max"]))
    return dataclasses.replace(scenario, variables=variables)


def _with_late_merges(rng, program):
    """An overlapped sync mostly goes on over the gaps that follow it, and the loop's end."""
    ops = list(program)
    for place, op in reversed(list(enumerate(program))):
        if op.kind == "sync" and not op.barrier:
            end = place + 1
            while program[end].kind in ("gap", "end", "break"):
                end += 1
            if end > place + 1 and rng.random() < 0.8:
                ops[place] = op._replace(overlaps=True)
                ops.insert(end, Op("merge", op.names))
    return tuple(ops)


def _with_victims(rng, scenario):
    workers, variables = len(scenario.programs), scenario.variables
    everybody = range(workers + len(scenario.observers))
    if scenario.mode != "sync":  # where each server's divisor falls when it hears of a death
        variables = {name: each._replace(reduce="sum") for name, each in variables.items()}
    return dataclasses.replace(
        scenario,
        variables=variables,
        min_workers=rng.choice([1, 1, 1, max(workers - 1, 1)]),
        victims=tuple(rng.sample(everybody, rng.choice([1, 1, 2]) if everybody[2:] else 1)),
    )


def _with_weights_that_apply(rng, scenario):
    """Mostly. Weights that differ, and reach no mean, fail the job."""
    if rng.random() < 0.3 and not (scenario.devices or scenario.observers):
        return scenario
    programs = list(map(list, scenario.programs))
    for syncs in Model(scenario).unweighted.values():
        for worker, index in syncs.items():
            programs[worker][index] = programs[worker][index]._replace(weight=1)
    return dataclasses.replace(scenario, programs=tuple(map(tuple, programs)))


def _add_versions_and_tasks(rng, programs, has_deaths):
    """Worker 0 publishes. No worker waits for a version, so the programs mean what they did."""
    ops = [(programs[0], Op("publish", topic="x"))] * rng.randint(0, 5)
    for program in programs:
        ops += [(program, Op("latest", topic="x"))] * rng.randint(0, 2)
        ops += [(program, Op("tasks"))] * (0 if has_deaths else rng.choice([0, 0, 1, 2]))
    for program, op in ops:
        program.insert(rng.randint(0, len(program)), op)


def _cut_into_passes(rng, programs):
    """Anywhere, or after each sync. No save may change what the programs mean."""
    every, follows_syncs = rng.choice([1, 2, 9]), rng.random() < 0.5
    for program in programs:
        ops, passes, program[:] = list(program), 0, []
        end = len(ops) if rng.random() < 0.7 else rng.randint(0, len(ops))
        for op in ops[:end]:
            program.append(op)
            if op.kind == "sync" if follows_syncs else rng.random() < 0.25:
                passes += 1
                program.append(
                    Op("gap", amount=2 if rng.random() < 0.2 else int(passes % every == 0))
                )
        program += [Op(kind) for kind in rng.choice([["end"]] * 8 + [["break"], []])] + ops[end:]


def with_lingering(program):
    ops, has_started = [], False
    for op in program:
        if has_started and (op.meeting or op.kind == "leave"):
            ops.append(Op("linger" if op.meeting else "finish"))
        waits = op.meeting or op.kind in ("average", "finish")
        has_started = op.kind == "start" or (has_started and not waits)
        ops.append(op)
    return tuple(ops)


def _hosts_that_outlive_workers(rng):
    hosts = [rng.choice([2, 2, 3, 3, 4]) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    return (3,) if hosts == [2] else tuple(hosts), "per-node"


def _hosts_and_servers(rng):
    if rng.random() < 0.03:  # a tree of hosts two deep
        hosts = [1] * rng.randint(6, 7)
        hosts[rng.randrange(len(hosts))] += rng.randrange(2)
    else:
        hosts = [rng.choice([1, 1, 2, 2, 3]) for _ in range(rng.choice([1, 2, 2, 2, 3]))]
    choices = [None] * 4 + [count for count in (1, 2) if count < sum(hosts)]
    return tuple(hosts), rng.choice(choices + ["per-node"] * (len(hosts) < sum(hosts)))


def _with_dtype(rng, name, variable, programs, mode):
    dtypes = ["float64", "int64"]
    # Outside sync mode a value has a digit for each worker, and all must fit the mantissa.
    digits = math.prod(room_for(program, name) for program in programs)
    if mode == "sync" or 8 * (variable.size + variable.rows + 1) * len(programs) * digits < 2**24:
        dtypes += ["float32", "float32", "int32"]
    dtype = rng.choice([dtype for dtype in dtypes if "float" in dtype or not variable.rule])
    return variable._replace(dtype=dtype, reduce=rng.choice(["sum", "mean"]))


class _Author:
    """Writes programs that can all finish, although their calls and their lengths differ."""

    def __init__(self, rng, workers, has_weights, suits_devices, has_deaths):
        self._has_deaths = has_deaths
        self._suits_devices = suits_devices
        self._rng = rng
        self._weights = [0, 1, 1, 2, 3] if has_weights else [1]
        self._programs = [[] for _ in range(workers)]
        self._known = [[] for _ in range(workers)]
        self._roots = {}
        self._prefetched = [[] for _ in range(workers)]
        self._table_share = rng.choice([0, 0, 0.5, 1])
        self._average_share = rng.choice([0, 0, 0.4, 0.7])
        self.variables = {}

    def write(self):
        # Many short schedules find more than a few long ones, and are easier to read.
        is_long = len(self._programs) <= 4 and self._rng.random() < 0.15
        if len(self._programs) <= 4 and (self._suits_devices or self._rng.random() < 0.2):
            self._loop()
        for _ in range(self._rng.randrange(3 if is_long else 2) + self._has_deaths):
            self._train(most_steps=3 if is_long else 1)
            self._meet()
        self._train(most_steps=4 if is_long else 2)
        return self._programs

    def observe(self, number, declares):
        """An observer's program. The first one publishes too, for the second."""
        rng, program = self._rng, []
        names = self._some(self._dense(self._roots)) if declares and rng.random() < 0.8 else ()
        program += [Op("declare", (name,), root=self._roots[name]) for name in names]
        for _ in range(rng.randint(0, 7)):
            reading = Op(
                "latest", amount=rng.choice([0, 1, 1, 2]), topic=rng.choice("xy"[: 1 + number])
            )
            choices = [Op("pull", names)] * 3 * bool(names) + [reading] * 2
            program.append(rng.choice(choices + [Op("publish", topic="y")] * (number == 0)))
        return (*program, *[Op("outlast")] * (declares and rng.random() < 0.3), Op("leave"))

    def _loop(self):
        """All workers repeat one call, which psvar then replays."""
        rng, workers = self._rng, range(len(self._programs))
        while not self._roots or (len(self._roots) < 2 and rng.random() < 0.3):
            self._invent(workers)
        names = tuple(self._dense(self._roots))
        step = [*(Op("change", (name,), 1) for name in names[:1]), Op("sync", names)]
        steps = rng.randint(2, 3) + self._suits_devices  # the first ones check the devices
        loop = step * steps if rng.random() < 0.75 or self._suits_devices else [Op("allreduce")] * 5
        if rng.random() < self._average_share:
            loop = [Op("average", needs_all=rng.random() < 0.3)] * 4
        for worker in workers:
            for name in names:
                self._declare(worker, name)
            self._programs[worker] += loop

    def _train(self, most_steps):
        rng = self._rng
        lengths = [rng.randint(0, most_steps) for _ in self._programs]
        lengths[rng.randrange(len(lengths))] = rng.randint(1, most_steps)
        for step in range(max(lengths)):
            active = [worker for worker, length in enumerate(lengths) if length > step]
            while not self._roots or (len(self._roots) < 4 and rng.random() < 0.25):
                self._invent(active)
            while rng.random() < self._average_share:
                self._average(active)
            for worker in active:
                self._step(worker, may_stay_open=step == lengths[worker] - 1)

    def _average(self, active):
        """Those whose steps have run out are absent, once they get to a barrier or leave."""
        rng = self._rng
        needs_all = len(active) == len(self._programs) and rng.random() < 0.2
        has_arrays = rng.random() < (0.5 if len(active) == len(self._programs) else 0.02)
        refuser = rng.choice(active) if not needs_all and rng.random() < 0.1 else None
        kinds = rng.choice([["average"], ["start"], ["average", "start"]])
        for worker in active:
            weight = 1 if needs_all else rng.choice([0, 0.1, 1, 1, 1, 3])
            program = self._programs[worker]
            program += [Op("finish")] * (rng.random() < 0.2)
            op = Op(rng.choice(kinds), weight=weight, needs_all=needs_all, has_arrays=has_arrays)
            program.append(Op("start", weight=0, refuses=True) if worker == refuser else op)

    def _invent(self, active):
        rng, number = self._rng, len(self._roots)
        rule = rng.choice(["", "", "", "constant", "schedule"])
        if self._suits_devices and not number:
            name, root, variable = "A", rng.choice(active), Variable(rng.choice(_LENGTHS[1:]))
        elif 0 in active and rng.random() < self._table_share:  # a table's root is worker 0
            name, root, kind = _TABLE_NAMES[number], 0, rng.choice(["fixed", "array", "open"])
            variable = Variable(rng.randint(1, 2), rule=rule, table=kind, rows=rng.randint(1, 5))
        else:
            name, root = "ABCD"[number], rng.choice(active)
            variable = Variable(rng.choice(_LENGTHS), rule=rule)
        self.variables[name], self._roots[name] = variable, root
        self._declare(root, name)

    def _declare(self, worker, name):
        if name not in self._known[worker]:
            self._known[worker].append(name)
            self._programs[worker].append(Op("declare", (name,), root=self._roots[name]))

    def _step(self, worker, may_stay_open):
        rng, program = self._rng, self._programs[worker]
        names = self._some(list(self._roots))
        for name in names:
            self._declare(worker, name)
        dense = self._dense(names)
        if rng.random() < (0.15 if len(dense) == len(names) else 0.4):
            self._read(worker, rng.choice(names))
        program += [Op("change", (name,), rng.randint(1, 2)) for name in self._some(dense)]
        pushed = rng.choices(names, k=rng.choice([0, 0, 1, 2] if dense else [1, 1, 2, 3, 5]))
        program += [Op("push", (n,), rng.randint(1, 2), rows=self._rows(n)) for n in pushed]
        self._collect(worker)
        if may_stay_open and rng.random() < 0.3:
            return
        if pushed and rng.random() < 0.4:
            self._read(worker, pushed[0])
        else:
            synced = self._some(dense) if rng.random() < 0.85 else ()
            program.append(Op("sync", synced, weight=rng.choice(self._weights)))
            for name in names:
                if name not in dense and rng.random() < 0.6:
                    self._read(worker, name)
        self._collect(worker)

    def _read(self, worker, name):
        kinds = ["pull", "prefetch"] if self.variables[name].table else ["pull"]
        kind = self._rng.choice(kinds + ["keys", "len"] * (self.variables[name].table == "open"))
        rows = self._rows(name) if kind in kinds else ()
        self._programs[worker].append(Op(kind, (name,), rows=rows))
        if kind == "prefetch":
            self._prefetched[worker].append(name)

    def _collect(self, worker):
        """Some results are asked for at once, some steps later, and some never."""
        while self._prefetched[worker] and self._rng.random() < 0.6:
            self._programs[worker].append(Op("result", (self._prefetched[worker].pop(0),)))

    def _meet(self):
        rng = self._rng
        with_rate = [name for name, variable in self.variables.items() if variable.rule]
        kinds = ["barrier", "sync", "sync", "allreduce", "broadcast", "assign", "assign", "save"]
        kinds += ["allreduce", "shared_tasks"] * self._has_deaths
        kind = rng.choice(kinds + ["set_rate"] * 7 * bool(with_rate))
        root = rng.randrange(len(self._programs)) if kind in ("broadcast", "assign") else 0
        op = Op("barrier" if kind == "sync" else kind, root=root)
        if kind == "assign":
            name = rng.choice(list(self._roots))
            op = op._replace(names=(name,), rows=self._rows(name))
        elif kind == "set_rate":
            op = op._replace(names=self._some(with_rate), amount=rng.choice([64, 256, 1024]))
        refuser = rng.randrange(4 * len(self._programs)) if kind == "allreduce" else None
        for worker, program in enumerate(self._programs):
            for name in op.names:
                self._declare(worker, name)
            if kind == "sync" and self._known[worker]:
                names = self._some(self._dense(self._known[worker]))
                program.append(Op("sync", names, weight=rng.choice(self._weights), barrier=True))
            else:
                program.append(op._replace(refuses=worker == refuser))

    def _dense(self, names):
        return [name for name in names if not self.variables[name].table]

    def _rows(self, name):
        rows = range(self.variables[name].rows)
        if self._rng.random() < 0.3:
            return tuple(rows)
        return tuple(self._rng.choices(rows, k=self._rng.randint(0, 4))) if rows else ()

    def _some(self, names):
        return tuple(self._rng.sample(names, self._rng.randint(1, len(names)))) if names else ()


# A mistake need not be fatal. The model says what must come of it.


def _insert(rng, programs, op):
    program = rng.choice(programs)
    program.insert(rng.randint(0, len(program)), op)


def _stray_collective(rng, programs):
    _insert(rng, programs, Op(rng.choice(["barrier", "allreduce"])))


def _stray_average(rng, programs):
    changes = rng.choice([{}, {}, {"needs_all": True}, {"extra_size": 1}])
    _insert(rng, programs, Op(rng.choice(["average", "start"]), **changes))


def _misspelt_name(rng, programs):
    name = f"typo{sum(map(len, programs))}"
    if not any(name in op.names for program in programs for op in program):
        _insert(rng, programs, Op("declare", (name,), root=rng.randrange(len(programs))))


def _early_exit(rng, programs):
    program = rng.choice(programs)
    del program[rng.randint(0, len(program)) :]


def _declarations(programs):
    return [
        (program, place)
        for program in programs
        for place, op in enumerate(program)
        if op.kind == "declare"
    ]


def _early_declaration(rng, programs):
    if found := _declarations(programs):
        program, place = rng.choice(found)
        program.insert(rng.randint(0, place), program.pop(place))


def _late_declaration(rng, programs):
    if found := _declarations(programs):
        program, place = rng.choice(found)
        program[place:place] = [Op("sync")] * rng.randint(1, 3)


def _different_declaration(rng, programs):
    if found := _declarations(programs):
        program, place = rng.choice(found)
        root = 0 if program[place].names[0] in _TABLE_NAMES else rng.randrange(len(programs))
        change = rng.choice([{"extra_size": 1}, {"root": root}])
        program[place] = program[place]._replace(**change)


_MISTAKES = [
    _stray_collective,
    _stray_average,
    _misspelt_name,
    _early_exit,
    _early_declaration,
    _late_declaration,
]
