"""Tables as arrays, each job beside what one writes by hand with mpi4py and numpy.

A job yields a round by hand and one with psvar. After equal numbers of them, they must agree.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from table_cases import TableCase

import psvar
from ranks.contenders import join
from ranks.measure_tables import compared
from ranks.row_traffic import Array
from ranks.timing import IS_CROWDED, WORLD, Result, in_turns, slowest, wait_yielding

WARM_UP_ROUNDS = 2
BATCHES = 8  # They come in turn.
EDGES_OF_A_NODE = 3
TOKENS = 1_500_000
TOP = 10
CHECKED = -1  # The number of the last round.


class Rounds(NamedTuple):
    """Each gets its number, and returns what the rank has read."""

    by_hand: Callable[[int], Array]
    with_psvar: Callable[[int], Array]


def call(name: str, *arguments: Any) -> None:
    """MPICH spins in a blocking call, however crowded the host."""
    if IS_CROWDED and MPI.get_vendor()[0] != "Open MPI":
        wait_yielding(getattr(WORLD, f"I{name.lower()}")(*arguments))
    else:
        getattr(WORLD, name)(*arguments)


def rows(case: TableCase) -> Rounds:
    """Pulls and pushes. By hand, the push goes where the pull's keys already are."""
    rng, shape = np.random.default_rng(WORLD.rank), (case.width,) * (case.width > 1)
    # Wide rows don't repeat in a batch, or the peer would need numpy's slow `add.at` for them.
    batches = [rng.choice(case.rows, case.batch, replace=not shape) for _ in range(BATCHES)]
    delta = rng.integers(1, 9, (case.batch, *shape)).astype(np.float32)
    share = -(-case.rows // WORLD.size)
    shard = np.zeros((share, *shape), np.float32)
    table = psvar.table("rows", (case.rows, *shape))

    def by_hand(number: int) -> Array:
        keys = batches[number % BATCHES]
        order = (owners := (keys // share).astype(np.uint8)).argsort(kind="stable")
        ours, theirs = np.bincount(owners, minlength=WORLD.size), np.empty(WORLD.size, np.int64)
        call("Alltoall", ours, theirs)
        slots = np.empty(theirs.sum(), np.int64)
        call("Alltoallv", [keys.take(order), ours], [slots, theirs])
        slots -= WORLD.rank * share
        ours, ends, theirs = ours * case.width, theirs.cumsum(), theirs * case.width
        got, pulled, values = np.empty_like(delta), np.empty_like(delta), shard.take(slots, axis=0)
        call("Alltoallv", [values, theirs], [got, ours])
        pulled[order] = got
        call("Alltoallv", [delta.take(order, axis=0), ours], [values, theirs])
        for own, changes in zip(np.split(slots, ends), np.split(values, ends), strict=True):
            if shape:
                shard[own] += changes
            else:
                np.add.at(shard, own, changes)
        return pulled

    def with_psvar(number: int) -> Array:
        pulled = table.pull(keys := batches[number % BATCHES])
        if number == CHECKED:  # Outside sync mode, a pull could hold another rank's next push.
            psvar.barrier()
        table.push(keys, delta)
        return pulled

    return Rounds(by_hand, with_psvar)


def a_slice(case: TableCase) -> Rounds:
    array = np.random.default_rng(0).random((case.rows, case.width), np.float32)
    table, chosen = psvar.table("slice", array.shape, init=array), slice(5, 5 + case.batch)
    return Rounds(lambda _: array[chosen].copy(), lambda _: table.pull(chosen))


def top_k(case: TableCase) -> Rounds:
    table = psvar.table("top", (case.rows, case.width), init=psvar.normal(1))
    query = np.random.default_rng(0).random(case.width, np.float32)
    own = [(keys, values.copy()) for keys, values in table.local()]

    def best(blocks: Any, gather: Callable[[Any], list[Any]]) -> Array:
        found = []
        for keys, values in blocks:
            top = (scores := values @ query).argpartition(-TOP)[-TOP:]
            found += zip(scores[top].tolist(), keys[top].tolist(), strict=True)
        return np.array(sorted(each for its in gather(found) for each in its)[-TOP:])

    return Rounds(
        lambda _: best(own, WORLD.allgather), lambda _: best(table.local(), psvar.allgather)
    )


def pagerank(case: TableCase) -> Rounds:
    """Each rank has the links that leave its own nodes."""
    import scipy.sparse

    rng, share = np.random.default_rng(WORLD.rank), case.rows // WORLD.size
    size, own = share * WORLD.size, slice(WORLD.rank * share, (WORLD.rank + 1) * share)
    sources = np.arange(size)[own].repeat(EDGES_OF_A_NODE)
    links = np.full(len(sources), 0.85 / EDGES_OF_A_NODE)
    targets = rng.integers(size, size=len(sources))
    matrix = scipy.sparse.csr_array((links, (targets, sources)), (size, size))
    ranks, table = np.ones(size), psvar.table("ranks", (size,), "float64", init=1)

    def by_hand(_: int) -> Array:
        call("Reduce_scatter_block", matrix @ ranks, sums := np.empty(share))
        call("Allgather", sums + 0.15, ranks)
        return ranks

    def with_psvar(_: int) -> Array:
        change = matrix @ pulled[0]
        change[own] += 0.15 - pulled[0][own]
        table.push(slice(None), change)
        pulled[0] = table.pull(slice(None))
        return pulled[0]

    pulled = [table.pull()]
    return Rounds(by_hand, with_psvar)


def topic_counts(case: TableCase) -> Rounds:
    """Each rank moves some of its tokens to other topics, and all need the new counts."""
    rng, shape = np.random.default_rng(WORLD.rank), (case.rows, case.width)
    words = (rng.zipf(1.1, TOKENS // WORLD.size) - 1) % case.rows
    table, counts = psvar.table("counts", shape, "int32"), np.zeros(shape, np.int32)
    changes = [np.zeros(shape, np.int32) for _ in range(BATCHES)]
    for forth, back in zip(changes[::2], changes[1::2], strict=True):
        moved = rng.choice(words, case.batch // 2)
        for amount in (1, -1):
            np.add.at(forth, (moved, rng.integers(case.width, size=len(moved))), amount)
        back -= forth
    start = np.zeros(shape, np.int32)
    np.add.at(start, (words, rng.integers(case.width, size=len(words))), 1)
    call("Allreduce", start, counts)
    table.push(slice(None), start)

    def by_hand(number: int) -> Array:
        change = changes[number % BATCHES].reshape(-1)
        places = np.flatnonzero(change != 0)
        ours = np.stack([places.astype(np.int32), change.take(places)])
        call("Allgather", np.array(ours.size), sizes := np.empty(WORLD.size, np.int64))
        call("Allgatherv", ours, [theirs := np.empty(sizes.sum(), np.int32), sizes])
        for each in np.split(theirs, sizes.cumsum()[:-1]):
            np.add.at(counts.reshape(-1), *each.reshape(2, -1))
        return counts

    def with_psvar(number: int) -> Array:
        table.push(slice(None), changes[number % BATCHES])
        return table.pull(slice(None))

    return Rounds(by_hand, with_psvar)


JOBS = {"rows": rows, "slice": a_slice, "top": top_k, "pagerank": pagerank, "lda": topic_counts}


def by_hand(case: TableCase, turns: int) -> Result:
    with join(case.mode):
        rounds = JOBS[case.name.split("-")[1]](case)._asdict()
        numbers: dict[str, Iterator[int]] = {name: iter(range(10**9)) for name in rounds}

        def time_one_turn(name: str) -> float:
            for count in (WARM_UP_ROUNDS, case.rounds):
                psvar.barrier()
                start = time.perf_counter()
                for _ in range(count):
                    rounds[name](next(numbers[name]))
            seconds = time.perf_counter() - start
            psvar.barrier()
            return slowest(seconds / case.rounds)

        seconds = in_turns(rounds, turns, time_one_turn)
        if not np.allclose(*(one_round(CHECKED) for one_round in rounds.values()), 1e-9, 0):
            raise AssertionError(f"{case.name}: wrong result on rank {WORLD.rank}")
    return compared(seconds, "by_hand", "with_psvar")
