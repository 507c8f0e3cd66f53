"""The ranks' side of the cases of tables that run for long: bounds, growth and many features."""

import time
from collections.abc import Iterator

import numpy as np
from cases import MiB
from table_cases import BATCH, FEATURE_BATCH, FEATURES, WIDTH, TableCase

import psvar
from ranks.contenders import join
from ranks.measure_tables import compared
from ranks.memory_use import forget_peak, peak_bytes, proc_bytes
from ranks.row_traffic import CHANGE, ZIPF_EXPONENT, Array
from ranks.timing import WORLD, Result, in_turns, slowest

STRETCH = 100  # The rounds that one contender runs before the other's turn.
GROWTH_BATCH = 2**15


def host_bytes() -> int:
    WORLD.Barrier()  # A page's share depends on how many ranks have it mapped.
    return WORLD.allreduce(proc_bytes("smaps_rollup", "Pss"))


def zipf_stretches(case: TableCase) -> Iterator[Array]:
    rng = np.random.default_rng(WORLD.rank)
    for _ in range(-(-case.rounds // STRETCH)):
        yield rng.zipf(ZIPF_EXPONENT, (min(STRETCH, case.rounds), BATCH))


def time_rounds(table: psvar.Table, batches: Array) -> float:
    delta = np.tile(CHANGE, (BATCH, 1))
    psvar.barrier()
    start = time.perf_counter()
    for rows in batches:
        table.pull(rows)
        table.push(rows, delta)
    psvar.barrier()
    return slowest((time.perf_counter() - start) / len(batches))


def declare_bounded(case: TableCase) -> psvar.Table:
    return psvar.table("bounded", (None, WIDTH), max_rows=case.rows, evict=case.evict)


def bounded(case: TableCase, turns: int) -> Result:
    """Both tables get the same stream, a stretch at a time. Only rounds that evict count."""
    with join(case.mode):  # Alone at first, so that all memory that is added is its own.
        table, full = declare_bounded(case), []
        for batches in zipf_stretches(case):
            time_rounds(table, batches)
            if len(table) == case.rows:
                full.append(host_bytes())
    if not full:
        raise AssertionError(f"{case.name}: the table has not filled")
    with join(case.mode):
        tables = {"bounded": declare_bounded(case), "unbounded": psvar.table("all", (None, WIDTH))}
        seconds: dict[str, list[float]] = {name: [] for name in tables}
        ones = 0
        for batches in zipf_stretches(case):
            ones += WORLD.allreduce(int((batches == 1).sum()))
            for name, each in tables.items():
                seconds[name].append(time_rounds(each, batches))
        # The commonest key is never evicted. Its sums are exact below 2**24.
        if any(each.pull(1)[0] != ones for each in tables.values()):
            raise AssertionError(f"{case.name}: wrong sums on rank {WORLD.rank}")
        rows = len(tables["unbounded"])
    means = {name: [float(np.mean(each[-len(full) :]))] for name, each in seconds.items()}
    result = compared(means, "bounded", "unbounded")
    result["summary"] += f"; {full[0] // MiB} to {max(full) // MiB} MiB"
    return result | {"full_bytes": full[0], "most_bytes": max(full), "unbounded_rows": rows}


def growth(case: TableCase, turns: int) -> Result:
    """Each step pushes new keys of one float. The memory is all that the host's ranks add."""
    with join(case.mode):
        table, longest = psvar.table(case.name, (None,)), 0.0
        ones, before = np.ones(GROWTH_BATCH, np.float32), host_bytes()
        forget_peak()
        for start in range(0, case.rows, GROWTH_BATCH * WORLD.size):
            keys = start + np.arange(GROWTH_BATCH) * WORLD.size + WORLD.rank
            began = time.perf_counter()
            table.push(keys, ones)
            psvar.step()
            longest = max(longest, time.perf_counter() - began)
        psvar.barrier()
        rows, peak = len(table), WORLD.allreduce(peak_bytes())
        level, most = (host_bytes() - before) / rows, (peak - before) / rows
        if rows < case.rows or (table.pull(keys) != 1).any():
            raise AssertionError(f"{case.name}: wrong rows on rank {WORLD.rank}")
    longest = slowest(longest)
    return {
        "figure": max(longest / 0.2, level / 40, most / 60),
        "summary": f"longest step {longest * 1e3:.0f} ms; {level:.1f} B a key, {most:.1f} at peak",
        "longest_seconds": longest,
        "bytes_for_a_key": level,
        "peak_bytes_for_a_key": most,
    }


def many(case: TableCase, turns: int) -> Result:
    """The one table has the rows of all the others, and gets the same keys."""
    rng, starts = np.random.default_rng(WORLD.rank), np.arange(FEATURES)[:, None] * case.rows
    delta = np.tile(CHANGE, (FEATURES, FEATURE_BATCH, 1))
    with join(case.mode):
        first = None if case.open else FEATURES * case.rows
        one = psvar.table("one", (first, WIDTH))
        tables = [psvar.table(str(n), (first and case.rows, WIDTH)) for n in range(FEATURES)]
        batches = rng.integers(case.rows, size=(case.rounds, FEATURES, FEATURE_BATCH))

        def round_of_many(keys: Array) -> None:
            psvar.pull_many(zip(tables, keys, strict=True))
            psvar.push_many(zip(tables, keys, delta, strict=True))

        def round_of_one(keys: Array) -> None:
            one.pull(rows := keys + starts)
            one.push(rows, delta)

        rounds = {"many": round_of_many, "one": round_of_one}

        def time_one_turn(name: str) -> float:
            psvar.barrier()
            start = time.perf_counter()
            for keys in batches:
                rounds[name](keys)
            psvar.barrier()
            return slowest((time.perf_counter() - start) / case.rounds)

        in_turns(rounds, 1, time_one_turn)  # Makes the rows, and maps their pages.
        seconds = in_turns(rounds, turns, time_one_turn)
        pulled = np.array(psvar.pull_many(zip(tables, batches[0], strict=True)))
        if not (pulled.all() and (pulled == one.pull(batches[0] + starts)).all()):
            raise AssertionError(f"{case.name}: wrong sums on rank {WORLD.rank}")
    return compared(seconds, "many", "one")
