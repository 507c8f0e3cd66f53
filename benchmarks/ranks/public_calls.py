"""psvar's calls for calls.py, each beside its plain equivalent. A name begins with its calls."""

import copy
import functools
import importlib
import itertools
import operator
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

import psvar
from ranks.timing import WORLD, Cases, Work

_FOLDER = tempfile.TemporaryDirectory()
_NUMBERS = itertools.count()


def groups(family: str, is_quick: bool) -> list[Callable[[], Cases]]:
    sizes = {"1 KiB": 1 << 8} | ({} if is_quick else {"4 MiB": 1 << 20})  # in float32
    if family == "loop":
        sizes = {"1 KiB": 1 << 8} | ({} if is_quick else {"1 MiB": 1 << 18})
        return [*(functools.partial(real_loop, *size) for size in sizes.items()), numbers]
    makers: list[Callable[..., Cases]] = {
        "numpy": [trees, variables],
        "torch": [trees, models],
        "jax": [trees],
        "tables": [tables],
        "job": [checkpoints],
    }[family]
    of_sizes = [functools.partial(f, family, *size) for f in makers for size in sizes.items()]
    return [*of_sizes, *[rest] * (family == "job")]


def new_name() -> str:
    return f"n{next(_NUMBERS)}"


def new_path() -> Path:
    return Path(WORLD.bcast(_FOLDER.name), new_name())


def quiet(work: Work) -> Work:
    """For a result that the peer's is not compared with."""

    def without_result() -> None:
        work()

    return without_result


def mean_in_place(array: Any) -> None:
    WORLD.Allreduce(MPI.IN_PLACE, array)
    array *= 1 / WORLD.size


def real_loop(label: str, size: int) -> Cases:
    """A weighted step and a logged loss, in a loop that can resume."""
    shared, plain = np.zeros(size, "f4"), np.zeros(size, "f4")
    psvar.shared(shared, "W", reduce="mean")
    steps = psvar.resumable(range(10**12), new_path())
    weight = 32 if psvar.stats()["mode"] == "sync" else None

    def ours() -> float:
        next(steps)
        np.add(shared, 1, shared)
        psvar.sync(weight=weight)
        return psvar.average(0.5)

    def theirs() -> float:
        np.add(plain, 1, plain)
        np.multiply(plain, 32, plain)
        WORLD.Allreduce(MPI.IN_PLACE, plain)
        np.divide(plain, WORLD.allreduce(32), plain)
        return float(WORLD.allreduce(0.5) / WORLD.size)

    return {f"real loop, {label}": (ours, theirs)}


def numbers() -> Cases:
    logged, config = {"loss": 0.5, "hits": 3, "lr": 0.1}, {"seed": 7, "path": "runs/a"}
    counts, wide = np.arange(256), np.empty(256, np.int64)

    def of_counts() -> Any:
        WORLD.Allreduce(counts, wide)
        return wide

    cases: Cases = {
        "barrier": (psvar.barrier, WORLD.Barrier),
        "step": (psvar.step, WORLD.Barrier),
        "allreduce of two numbers": (
            lambda: (psvar.allreduce(0.5), psvar.allreduce(3)),
            lambda: (WORLD.allreduce(0.5), WORLD.allreduce(3)),
        ),
        "allreduce of a maximum": (
            lambda: psvar.allreduce(WORLD.rank, "max"),
            lambda: WORLD.allreduce(WORLD.rank, MPI.MAX),
        ),
        "allreduce of 256 integers": (lambda: psvar.allreduce(counts), of_counts),
        "average of 256 integers": (
            lambda: psvar.average(counts),
            lambda: of_counts() / WORLD.size,
        ),
        "average of a dict of numbers": (
            lambda: list(psvar.average(logged).values()),
            lambda: [WORLD.allreduce(value) / WORLD.size for value in logged.values()],
        ),
        "broadcast of a dict": (
            lambda: len(psvar.broadcast(config)),
            lambda: len(WORLD.bcast(config)),
        ),
        "allgather of a number": (
            lambda: psvar.allgather(WORLD.rank),
            lambda: WORLD.allgather(WORLD.rank),
        ),
    }
    order = random.Random(0).choices(list(cases.values()), k=50)
    ours, theirs = (quiet(lambda n=n: [pair[n]() for pair in order]) for n in (0, 1))
    return cases | {"50 of these, in any order": (ours, theirs)}


def trees(family: str, label: str, size: int) -> Cases:
    """The peer takes the same kind of array, and gives one back. It reuses its buffers."""
    host, out = np.ones(size, "f4"), np.empty(size, "f4")
    gathered, lift = np.empty((WORLD.size, size), "f4"), np.asarray
    if family != "numpy":
        module = importlib.import_module(family)
        lift = module.from_numpy if family == "torch" else module.device_put
    read = (lambda x: x.numpy()) if family == "torch" else np.asarray
    x, own, name = lift(host), lift(host.copy()), new_name()
    tree = {f"layer{n}": lift(part.copy()) for n, part in enumerate(np.split(host, 16))}

    def total(x: Any = x, scale: float = 1) -> Any:
        WORLD.Allreduce(read(x), out)
        return lift(out if scale == 1 else np.multiply(out, scale, out))

    def mean_of_tree() -> None:
        mean_in_place(np.concatenate([read(leaf) for leaf in tree.values()], out=out))
        dict(zip(tree, map(lift, np.split(out, 16)), strict=True))

    def mean_meanwhile() -> Any:
        WORLD.Iallreduce(read(x), out).Wait()
        return lift(np.multiply(out, 1 / WORLD.size, out))

    def broadcast() -> Any:
        WORLD.Bcast(out if WORLD.rank else read(x))
        return lift(out) if WORLD.rank else x

    def allgather() -> Any:
        WORLD.Allgather(read(x), gathered)
        return gathered if family == "numpy" else list(map(lift, gathered))

    def publish_and_read() -> None:
        psvar.publish(x, f"{name} of {WORLD.rank}")
        psvar.latest(f"{name} of {WORLD.rank}", out=own)

    cases: Cases = {
        "allreduce": (lambda: psvar.allreduce(x), total),
        "average": (lambda: psvar.average(x), lambda: total(x, 1 / WORLD.size)),
        "average of 16 leaves": (lambda: psvar.average(tree), mean_of_tree),
        "average(wait=False), wait": (lambda: psvar.average(x, wait=False).wait(), mean_meanwhile),
        "broadcast": (lambda: psvar.broadcast(x), broadcast),
        "allgather": (lambda: psvar.allgather(x), allgather),
        "publish, latest": (publish_and_read, lambda: lift(read(x).copy().copy())),
    }
    if family != "jax":
        cases["average(inplace=True)"] = (
            lambda: psvar.average(own, inplace=True),
            lambda: mean_in_place(read(own)),
        )
    if family != "torch":
        handle, turns = psvar.share(tree), itertools.cycle([tree, copy.deepcopy(tree)])
        given = (lambda: None) if family == "numpy" else lambda: next(turns)
        cases["share: sync of 16 leaves"] = (lambda: handle.sync(given()), mean_of_tree)
    return {f"{case} {family} {label}": pair for case, pair in cases.items()}


def variables(_family: str, label: str, size: int) -> Cases:
    plain, delta = np.ones(size, "f4"), np.ones(size, "f4")

    def declare(dtype: str = "f4", **options: Any) -> psvar.SharedVariable:
        return psvar.shared(np.ones(size, dtype), new_name(), reduce="mean", **options)

    def changed(variable: psvar.SharedVariable, **options: Any) -> Any:
        if (array := variable.value).itemsize == 2:  # numpy's float16 loops outlast the sync
            np.bitwise_xor(bits := array.view("u2"), 0x8000, bits)
        else:
            np.negative(array, array)
        return psvar.sync(variable, **options)

    def theirs() -> None:
        mean_in_place(np.negative(plain, plain))

    def push_and_pull(**change: Any) -> None:
        (stepped if "grad" in change else w).push(**change)
        (stepped if "grad" in change else w).pull()

    w, stepped = declare(), declare(optimizer=psvar.optim.SGD(0.1))
    kinds = {"sync": w, "sync of int64": declare("i8"), "sync of float16": declare("f2")}
    kinds |= {f"sync with {each}": declare(compress=each) for each in ("fp16", "int8")}
    kinds["sync with TopK"] = declare(compress=psvar.TopK(0.01))
    cases: Cases = {name: (functools.partial(changed, v), theirs) for name, v in kinds.items()}
    cases |= {
        "sync(wait=False), wait": (lambda: changed(w, wait=False).wait(), theirs),
        "sync(barrier=True)": (lambda: changed(w, barrier=True), theirs),
        "W -= d": (
            quiet(lambda: operator.isub(w, delta)),
            quiet(lambda: operator.isub(plain, delta)),
        ),
        "push, pull": (lambda: push_and_pull(delta=delta), theirs),
        "push(grad=), pull": (lambda: push_and_pull(grad=delta), theirs),
        "assign": (lambda: w.assign(delta), lambda: WORLD.Bcast(plain)),
        "set_learning_rate": (lambda: psvar.set_learning_rate(0.1), WORLD.Barrier),
    }
    return {f"{case} {label}": pair for case, pair in cases.items()}


def models(_family: str, label: str, size: int) -> Cases:
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    shared, plain = (torch.nn.Linear(size // 16, 16, bias=False) for _ in range(2))
    plain.weight.grad, loss = torch.ones_like(plain.weight), torch.tensor(0.5)
    psvar.torch.share(shared)

    def sync() -> None:
        shared.weight.data += 1
        psvar.sync()

    def theirs() -> None:
        plain.weight.data += 1
        mean_in_place(plain.weight.data.numpy())

    return {
        f"torch.share: sync {label}": (sync, theirs),
        f"torch.average_gradients {label}": (
            lambda: psvar.torch.average_gradients(plain),
            lambda: mean_in_place(plain.weight.grad.numpy()),
        ),
        "average of a 0-d tensor": (
            lambda: psvar.average(loss),
            lambda: torch.tensor(WORLD.allreduce(loss.item()) / WORLD.size),
        ),
    }


def tables(_family: str, label: str, size: int) -> Cases:
    """The peer is an array of this process's own, so psvar's time is mostly that of sharing."""
    count, plain = size // 64, np.zeros((1 << 16, 64), "f4")
    rows = np.random.default_rng(WORLD.rank).permutation(len(plain))[:count]
    values, columns, words = np.ones((count, 64), "f4"), rows % 64, [f"word {n}" for n in rows]
    fixed, growing = psvar.table("fixed", plain.shape), psvar.table("open", (None, 64))

    def then_step(work: Work) -> Work:
        return lambda: (work(), psvar.step())[1]

    def add() -> None:
        plain[rows] += values
        WORLD.Barrier()

    def write() -> None:
        plain[rows] = values
        WORLD.Barrier()

    def read() -> None:
        plain[rows]

    cases: Cases = {
        "pull": (lambda: fixed.pull(rows), read),
        "pull of an open table": (lambda: growing.pull(rows), read),
        "prefetch, result": (lambda: fixed.prefetch(rows).result(), read),
        "pull_many": (
            lambda: psvar.pull_many([(fixed, rows), (growing, rows)]),
            lambda: read() or read(),
        ),
        "push": (then_step(lambda: fixed.push(rows, values)), add),
        "push_many": (
            then_step(lambda: psvar.push_many([(fixed, rows, values), (growing, rows, values)])),
            lambda: add() or add(),
        ),
        "delete": (then_step(lambda: growing.delete(rows + len(plain))), write),
        "assign": (lambda: fixed.assign(*[(rows, values), (None, None)][WORLD.rank > 0]), write),
        "keys": (growing.keys, quiet(lambda: np.sort(rows))),
        "hash_keys": (lambda: psvar.hash_keys(words), quiet(lambda: np.array([*map(hash, words)]))),
        "put": (then_step(lambda: fixed.put(rows, values)), write),
        "pull_at": (lambda: fixed.pull_at(rows, columns), quiet(lambda: plain[rows, columns])),
        "push_at": (
            then_step(lambda: fixed.push_at(rows, columns, 1)),
            lambda: (np.add.at(plain, (rows, columns), 1), WORLD.Barrier())[1],
        ),
        "local": (
            quiet(lambda: [block[:count].sum() for _, block in fixed.local()]),
            lambda: (plain[:count].sum(), WORLD.Barrier())[1],
        ),
    }
    return {f"{case}, rows of {label}": pair for case, pair in cases.items()}


def checkpoints(_family: str, label: str, size: int) -> Cases:
    """The peer's file is not synced to the disk, and has no checksum."""
    array, path, own = np.ones(size, "f4"), new_path(), Path(_FOLDER.name, "plain.npy")
    psvar.shared(array, "W")
    psvar.save(path)
    np.save(own, array)
    return {
        f"save {label}": (lambda: psvar.save(path), lambda: np.save(own, array)),
        f"load {label}": (lambda: psvar.load(path), quiet(lambda: np.load(own))),
        f"read_checkpoint {label}": (
            lambda: psvar.read_checkpoint(path)["W"],
            lambda: np.load(own),
        ),
    }


def rest() -> Cases:
    array, count = np.ones(256, "f4"), psvar.num_workers()
    asking = [psvar.worker_id, psvar.num_workers, psvar.num_servers, psvar.local_id]
    asking += [psvar.live_workers, psvar.is_observer, psvar.worker_comm, psvar.stats]

    def batches() -> None:
        for batch in np.split(np.random.default_rng(0).permutation(6400), 100):
            np.array_split(batch, count)

    def broadcast() -> None:
        WORLD.Bcast(array.copy())

    return {call.__name__: (call, quiet(WORLD.Get_rank)) for call in asking} | {
        "shared": (lambda: psvar.shared(array.copy(), new_name()), broadcast),
        "table, normal": (
            lambda: psvar.table(new_name(), (16, 16), init=psvar.normal(0, 1)),
            broadcast,
        ),
        "table, uniform": (
            lambda: psvar.table(new_name(), (16, 16), init=psvar.uniform(0, 1)),
            broadcast,
        ),
        "constant": (lambda: psvar.constant(array, new_name()), broadcast),
        "tasks, 100": (lambda: list(psvar.tasks(100)), quiet(lambda: list(range(0, 100, count)))),
        "batches, 100": (lambda: list(psvar.batches(6400, 64)), batches),
    }
