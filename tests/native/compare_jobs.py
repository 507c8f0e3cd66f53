"""Runs random programs with the compiled core and without, and compares their bits.

Rank 0 draws each program, and all ranks run it.
"""

import os
import time
import warnings
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from samples import FLOATS, HALVES, bits, misaligned, random_rows

import psvar

WORLD = MPI.COMM_WORLD
STEPS = 4  # The later ones are replays.
PATHS = [{}, {}, {"PSVAR_PRETEND_HOSTS": "2"}, {"PSVAR_SHARED_MEMORY": "0"}]
# As shipped, and so low that a few hundred elements take the paths of large variables.
THRESHOLDS = [{}, {"_PSVAR_SIZES": "256,128,256"}, {"_PSVAR_SIZES": "4096,2048,8192"}]
LAYOUTS = {
    "plain": lambda array: array,
    "strided": lambda array: np.repeat(array, 2, axis=1)[:, ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "misaligned": misaligned,
}


class Variable(NamedTuple):
    shape: tuple
    dtype: str
    layout: str
    reduce: str


class Case(NamedTuple):
    ranks: int
    mode: str
    settings: dict
    variables: list
    weights: list
    is_compiled: list  # for each rank
    has_specials: bool
    is_sparse: bool
    seed: int


def for_each_rank(strategy):
    return st.lists(strategy, min_size=WORLD.size, max_size=WORLD.size)


variables = st.builds(
    Variable,
    shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 3, 7, 8, 33, 257, 513, 1031])),
    dtype=st.sampled_from([*HALVES, *FLOATS, "int32", "int64"]),
    layout=st.sampled_from(["plain", *LAYOUTS]),
    reduce=st.sampled_from(["sum", "mean", "sum", "mean", "min", "max"]),
).filter(lambda each: np.dtype(each.dtype).kind != "c" or each.reduce in ("sum", "mean"))
cases = st.builds(
    Case,
    ranks=st.integers(2, WORLD.size),
    mode=st.sampled_from(["sync", "sync", "async"]),
    settings=st.builds(dict.__or__, st.sampled_from(PATHS), st.sampled_from(THRESHOLDS)),
    variables=st.lists(variables, min_size=1, max_size=4),
    weights=st.just([1] * WORLD.size) | for_each_rank(st.sampled_from([1, 0.3, 7])),
    is_compiled=st.just([True] * WORLD.size) | for_each_rank(st.booleans()),
    has_specials=st.booleans(),
    is_sparse=st.booleans(),
    seed=st.integers(0, 2**32),
)


def barrier(comm):
    """MPI's own would spin, on a machine with fewer cores than ranks."""
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.0002)


def from_rank_0(case):
    barrier(WORLD)
    return WORLD.bcast(case)


def draw(case, rng, variable):
    """With one kind of infinity, as its opposite would end the job."""
    special = [np.nan, np.inf] if case.has_specials else [1.0]
    if np.dtype(variable.dtype).kind == "i":
        rows = rng.integers(-1000, 1000, variable.shape).astype(variable.dtype)
    else:
        rows = random_rows(rng, *variable.shape, variable.dtype, special)
    rows[rng.random(variable.shape) < 0.97 * case.is_sparse] = 0
    return rows


def train(case, comm):
    rng = np.random.default_rng([case.seed, comm.rank])
    arrays = [LAYOUTS[each.layout](draw(case, rng, each)) for each in case.variables]
    for number, (array, each) in enumerate(zip(arrays, case.variables, strict=True)):
        psvar.shared(array, f"v{number}", reduce=each.reduce)
    psvar.shared(0.0, "what takes the weights", reduce="mean")
    barrier(comm)  # or a late declaration would read the first push
    seen = []
    for _ in range(STEPS):
        for array, each in zip(arrays, case.variables, strict=True):
            array += draw(case, rng, each)
        if case.mode == "sync":
            psvar.sync(weight=case.weights[comm.rank])
        else:
            for turn in range(comm.size):  # which fixes the order of the pushes
                if turn == comm.rank:
                    psvar.sync()
                barrier(comm)
        seen += map(bits, arrays)
    for each in case.variables:
        for _ in range(STEPS):
            own = LAYOUTS[each.layout](draw(case, rng, each))
            seen.append(bits(psvar.allreduce(own, each.reduce)))
            if own.dtype.kind != "i":
                seen.append(bits(psvar.average(own, weight=case.weights[comm.rank])))
        seen.append(bits(psvar.broadcast(own, comm.size - 1)))
    return seen


def outcome(case, comm, is_compiled):
    os.environ.update(case.settings, PSVAR_FAST=str(int(is_compiled)))
    try:
        with psvar.init(case.mode, comm=comm, timeout=60):
            assert psvar.stats()["compiled"] == is_compiled
            return train(case, comm)
    finally:
        for name in case.settings:
            del os.environ[name]


def run(case):
    """Returns for each rank whether the two agree."""
    comm = WORLD.Split(WORLD.rank < case.ranks)
    is_same = WORLD.rank >= case.ranks or (
        outcome(case, comm, False) == outcome(case, comm, case.is_compiled[WORLD.rank])
    )
    comm.Free()
    barrier(WORLD)
    return WORLD.gather(is_same)


compared = []


@settings(
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    deadline=None,
    database=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
)
@given(cases)
def compare(case):
    assert all(run(from_rank_0(case)))
    compared.append(case)


def main():
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    if WORLD.rank:
        while case := from_rank_0(None):
            run(case)
    else:
        try:
            compare()
            print(len(compared), "programs agree")
        finally:
            from_rank_0(None)


main()
