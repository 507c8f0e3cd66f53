"""Random psvar programs, and a plain numpy oracle of what each of their pulls may return.

A program is a list of phases with a barrier between them. In a phase every worker has calls of
its own: their number, their variables and their weights all differ. The last phase ends with
no barrier, so workers leave while others go on. No program can deadlock, since a variable's
root declares it first thing in a step, and the others in that step or a later one.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import psvar

SUM_DTYPES = ["float16", "float32", "float64", "complex64", "complex128", "int32", "int64"]
MEAN_DTYPES = ["float32", "float64", "complex128", "int32", "int64"]
SMALL_SHAPES = [(), (0,), (1,), (3,), (4, 5), (33,), (7, 3, 11), (1000,)]
LARGE_SHAPES = [(20_011,), (300, 401)]


@dataclass(frozen=True)
class Variable:
    name: str
    start: np.ndarray
    reduce: str
    root: int


@dataclass(frozen=True)
class Call:
    """kind: declare, change, push, pull, sync, step, barrier, allreduce or assign."""

    kind: str
    names: tuple[str, ...] = ()
    array: Any = None  # What is added, pushed or assigned.
    weight: int = 1
    barrier: bool = False
    root: int = 0

    @property
    def reads(self):
        """The variables that this call fetches."""
        return self.names if self.kind in ("declare", "pull", "sync", "assign") else ()

    def __str__(self):
        return f"{self.kind}({', '.join(self.names)})"


@dataclass
class Program:
    mode: str
    staleness: int | None
    workers: int
    variables: dict[str, Variable] = field(default_factory=dict)
    phases: list[list[list[Call]]] = field(default_factory=list)  # By phase, then by worker.

    def calls(self, worker):
        return [call for phase in self.phases for call in phase[worker]]


def generate(seed, workers, mode, staleness=None, *, large=False, rough=False):
    """A random program.

    Its deltas are small whole numbers from 0 up, so sums are exact and only ever grow. With
    `rough` they are floats whose sum depends on its order, which the oracle cannot predict.
    With `large`, some variables span several chunks of the default size.
    """
    return _Generator(seed, Program(mode, staleness, workers), large, rough).generate()


class _Generator:
    def __init__(self, seed, program, large, rough):
        self._rng = np.random.default_rng(seed)
        self._program = program
        self._shapes = SMALL_SHAPES + (LARGE_SHAPES * 2 if large else [])
        self._rough = rough
        self._ends_no_sync = set()  # the workers whose last step another call has ended
        self._declared = [set() for _ in range(program.workers)]

    def generate(self):
        for _ in range(self._rng.integers(1, 4)):
            self._close_phase(self._train())
        # With nobody pushing, the bounds of every mode meet: each push must be there once.
        audit = self._new_phase()
        for worker, calls in enumerate(audit):
            for name in self._program.variables:
                calls += [*self._declare(worker, name), Call("pull", (name,))]
            calls.append(Call("barrier"))
        self._train()
        return self._program

    def _new_phase(self):
        self._program.phases.append([[] for _ in range(self._program.workers)])
        return self._program.phases[-1]

    def _train(self):
        phase = self._new_phase()
        lengths = self._rng.integers(0, 7, len(phase))
        lengths[self._rng.integers(len(phase))] += 1
        for step in range(lengths.max()):
            active = np.flatnonzero(lengths > step).tolist()
            while len(self._program.variables) < 2 or self._chance(0.15):
                root = self._pick(active)
                phase[root] += self._declare(root, self._new_variable(root))
            for worker in active:
                phase[worker] += self._step(worker, may_stay_open=step == lengths[worker] - 1)
        return phase

    def _step(self, worker, may_stay_open):
        names = self._some(self._program.variables)
        calls = [call for name in names for call in self._declare(worker, name)]
        if self._chance(0.3):
            calls.append(Call("pull", (self._pick(names),)))
        calls += [Call("change", (name,), self._delta(name)) for name in self._some(names)]
        pushed = [self._pick(names) for _ in range(self._rng.integers(3))]
        calls += [Call("push", (name,), self._delta(name)) for name in pushed]

        if may_stay_open and self._chance(0.4):
            self._ends_no_sync.add(worker)
            return calls
        if pushed and self._chance(0.3):
            self._ends_no_sync.add(worker)
            return [*calls, Call("pull", (pushed[0],))]
        if self._chance(0.2):
            return [*calls, Call("step")]
        return [*calls, Call("sync", self._some(names), weight=self._weight(worker))]

    def _close_phase(self, phase):
        kind = self._pick(["barrier", "allreduce", "assign", "sync"])
        known_to_all = sorted(set.intersection(*self._declared))
        if kind == "assign" and known_to_all:
            name, root = self._pick(known_to_all), self._pick(range(len(phase)))
            assignment = Call("assign", (name,), self._delta(name), root=root)
            for calls in phase:
                calls.append(assignment)
            return
        for worker, calls in enumerate(phase):
            if kind == "sync" and self._declared[worker]:
                names = self._some(sorted(self._declared[worker]))
                calls.append(Call("sync", names, weight=self._weight(worker), barrier=True))
            else:
                calls.append(Call("allreduce" if kind == "allreduce" else "barrier"))

    def _new_variable(self, root):
        name = f"v{len(self._program.variables)}"
        reduce = self._pick(["sum", "mean"])
        dtype = self._pick(SUM_DTYPES if reduce == "sum" else MEAN_DTYPES)
        start = self._values(self._pick(self._shapes), np.dtype(dtype))
        self._program.variables[name] = Variable(name, start, reduce, root)
        return name

    def _declare(self, worker, name):
        if name in self._declared[worker]:
            return []
        self._declared[worker].add(name)
        return [Call("declare", (name,))]

    def _delta(self, name):
        start = self._program.variables[name].start
        return self._values(start.shape, start.dtype)

    def _values(self, shape, dtype):
        if self._rough and dtype.kind != "i":
            real, imaginary = self._rng.standard_normal((2, *shape))
        else:
            real, imaginary = self._rng.integers(0, 4, (2, *shape))
        return np.array(real + 1j * imaginary if dtype.kind == "c" else real, dtype)

    def _weight(self, worker):
        """Weights that differ, and reach no mean, would fail the job."""
        has_mean = any(self._program.variables[n].reduce == "mean" for n in self._declared[worker])
        applies = has_mean and worker not in self._ends_no_sync and self._program.mode == "sync"
        self._ends_no_sync.discard(worker)
        return self._pick([0, 1, 1, 2, 3]) if applies else 1

    def _chance(self, probability):
        return self._rng.random() < probability

    def _pick(self, choices):
        return list(choices)[self._rng.integers(len(choices))]

    def _some(self, choices):
        """At least one of them, in any order."""
        return tuple(self._rng.permutation(list(choices))[: self._rng.integers(1, 5)].tolist())


def execute(program, before_call=lambda: None):
    """Runs this worker's calls in the live job, and yields a copy of each value it fetches."""
    me, shared = psvar.worker_id(), {}
    for call in program.calls(me):
        before_call()
        name = call.names[0] if call.names else None
        match call.kind:
            case "declare":
                variable = program.variables[name]
                start = variable.start.copy()
                if me != variable.root:
                    start += 50  # Only the root's value may count.
                shared[name] = psvar.shared(start, name, reduce=variable.reduce, root=variable.root)
            case "change":
                shared[name] += call.array
            case "push":
                shared[name].push(call.array)
            case "pull":
                shared[name].pull()
            case "sync":
                variables = [shared[name] for name in call.names]
                psvar.sync(*variables, weight=call.weight, barrier=call.barrier)
            case "step":
                psvar.step()
            case "barrier":
                psvar.barrier()
            case "allreduce":
                assert psvar.allreduce(me) == sum(range(program.workers))
            case "assign":
                shared[name].assign(call.array if me == call.root else call.array * 0, call.root)
        for name in call.reads:
            yield shared[name].value.copy()


@dataclass(frozen=True)
class Bounds:
    """What one fetch may return: between `low` and `high` in every element."""

    where: str
    low: np.ndarray
    high: np.ndarray
    rounds: bool  # A mean of floats. Everything else is exact.

    def check(self, value):
        seen = _as_reals(value)
        slack = 64 * np.finfo(value.dtype).eps * (self.high + 1) if self.rounds else 0
        wrong = np.flatnonzero(~((self.low - slack <= seen) & (seen <= self.high + slack)))
        if wrong.size:
            i = wrong[0]
            raise AssertionError(
                f"{self.where}: {wrong.size} of {seen.size} numbers are wrong. "
                f"Number {i} is {seen[i]}, not from {self.low[i]} to {self.high[i]}"
            )


def _as_reals(array):
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(wide).reshape(-1).view(np.float64)


def predict(program, worker):
    """The bounds of each value that `execute` yields on this worker, in order."""
    pushes, weights, reads = _trace(program)
    values = {name: _as_reals(variable.start) for name, variable in program.variables.items()}
    bounds = []
    for phase, calls in enumerate(program.phases):
        effects = {
            name: list(_effects(program, variable, pushes[phase, name], weights[phase]))
            for name, variable in program.variables.items()
        }
        for clock, call, name in reads[phase, worker]:
            variable = program.variables[name]
            where = f"worker {worker}, phase {phase}, clock {clock}, {name} in {call}"
            low, high = values[name].copy(), values[name].copy()
            for pusher, step, effect in effects[name]:
                must, may = _visibility(program, pusher == worker, step, clock)
                low += must * effect
                high += may * effect
            if variable.start.dtype.kind == "i":
                # The nudge undoes the rounding of thirds and sevenths in these sums.
                low, high = np.floor(low + 1e-9), np.floor(high + 1e-9)
            rounds = variable.reduce == "mean" and variable.start.dtype.kind != "i"
            bounds.append(Bounds(where, low, high, rounds))
        for name in values:
            values[name] = values[name] + sum(effect for _, _, effect in effects[name])
        if calls[0] and (last := calls[0][-1]).kind == "assign":
            values[last.names[0]] = _as_reals(last.array)
    return bounds


def _visibility(program, own, step, clock):
    """Whether a pull at `clock` must see a push of `step`, and whether it may."""
    if own or program.mode == "sync":
        return step < clock, step < clock
    if program.mode == "stale":
        # Nobody gets to a step that is further ahead of the reader than the staleness.
        return step < clock - program.staleness, step <= clock + program.staleness
    return False, True


def _effects(program, variable, pushes, weights):
    """Yields (worker, step, what that worker's pushes of that step add to the value)."""
    for (worker, step), delta in pushes.items():
        if variable.reduce == "sum":
            share = 1
        elif program.mode != "sync":
            share = 1 / program.workers
        else:
            total = sum(weights.get(key, 1) for key in pushes if key[1] == step)
            share = weights.get((worker, step), 1) / total if total else 0
        yield worker, step, delta * share


def _trace(program):
    """Follows each worker's clock, which here counts from the last barrier."""
    pushes = defaultdict(lambda: defaultdict(int))  # [phase, name][worker, step]: a delta
    weights = defaultdict(dict)  # [phase][worker, step]
    reads = defaultdict(list)  # [phase, worker]: each (clock, call, name)
    for worker in range(program.workers):
        unsynced = {}
        phase = clock = 0
        for call in program.calls(worker):
            for name in call.names:
                if call.kind == "change":
                    unsynced[name] = unsynced[name] + _as_reals(call.array)
                elif call.kind == "push":
                    pushes[phase, name][worker, clock] += _as_reals(call.array)
                elif call.kind == "sync":
                    pushes[phase, name][worker, clock] += unsynced[name]
                    weights[phase][worker, clock] = call.weight

            pulls_own_push = call.kind == "pull" and (worker, clock) in pushes[phase, call.names[0]]
            if call.barrier or call.kind in ("barrier", "allreduce", "assign"):
                phase, clock = phase + 1, 0
            elif call.kind in ("sync", "step") or pulls_own_push:
                clock += 1
            for name in call.reads:
                reads[phase, worker].append((clock, call, name))
                unsynced[name] = 0
    return pushes, weights, reads
