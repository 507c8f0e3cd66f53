"""The ranks' side of the table cases."""

import contextlib
import dataclasses
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from cases import RPC_PEERS, STALENESS, MiB
from table_cases import MILLION, WIDTH, TableCase

import psvar
from ranks.memory_use import peak_bytes, proc_bytes, sum_by_host
from ranks.row_traffic import ADAGRAD_RATE, CHANGE, Array, Traffic
from ranks.timing import WORLD, Result

BLOCK_ROWS = 2**15


def join(case: TableCase) -> psvar.Job:
    if case.numba:
        import numba  # noqa: F401  Without it psvar would quietly use numpy.
    os.environ["PSVAR_FAST"] = str(int(case.numba))
    return psvar.init(case.mode, staleness=STALENESS if case.mode == "stale" else None)


def declare(case: TableCase, init: Any = 0) -> Traffic:
    optimizer = psvar.optim.Adagrad(ADAGRAD_RATE) if case.adagrad else None
    shape = None if case.open else case.rows, WIDTH
    table = psvar.table(case.name, shape, init=init, optimizer=optimizer)
    if case.open and WORLD.rank == 0:  # Makes it as large as the fixed one.
        for start in range(0, case.rows, BLOCK_ROWS):
            table.pull(range(start, min(start + BLOCK_ROWS, case.rows)))
    psvar.barrier()
    return Traffic(case, table, psvar.barrier)


def compared(seconds: dict[str, list[float]], dividend: str, divisor: str) -> Result:
    median = {name: statistics.median(seconds[name]) for name in (divisor, dividend)}
    return {
        "figure": median[dividend] / median[divisor],
        "summary": "; ".join(f"{name} {time * 1e3:.4g} ms" for name, time in median.items()),
        "seconds_by_turn": seconds,
    }


def speed(case: TableCase, turns: int) -> Result:
    from ranks.rpc_table import rpc_table  # Only these cases need torch.

    def checked_turn(traffic: Traffic) -> float:
        time = traffic.time_one_turn()
        traffic.check()
        return time

    # A job for each turn, so that no thread of one contender runs while another is timed.
    seconds: dict[str, list[float]] = {name: [] for name in ("psvar", *RPC_PEERS)}
    for _ in range(turns):
        with join(case):
            seconds["psvar"].append(checked_turn(declare(case)))
        for setting in RPC_PEERS:
            with rpc_table(case.rows, setting) as table:
                seconds[setting].append(checked_turn(Traffic(case, table, table.barrier)))
    peer = min(RPC_PEERS, key=lambda setting: statistics.median(seconds[setting]))
    return compared(seconds, peer, "psvar")


def cost(case: TableCase, turns: int) -> Result:
    plain = dataclasses.replace(case, name="plain", rows=MILLION, open=False)
    names = ("fixed", "open") if case.open else (plain.model, case.model)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    with join(case):
        tables = declare(plain), declare(case)
        for _ in range(turns):
            for name, traffic in zip(names, tables, strict=True):
                seconds[name].append(traffic.time_one_turn())
        for traffic in tables:
            traffic.check()
    return compared(seconds, names[1], names[0])


def pretrained(rows: Array) -> Array:
    return (rows % 65_521).astype(np.float32)[:, None] - CHANGE


@contextlib.contextmanager
def pretrained_file(rows: int) -> Iterator[Array]:
    with tempfile.NamedTemporaryFile() as file:
        if WORLD.rank == 0:
            for start in range(0, rows, BLOCK_ROWS):
                file.write(pretrained(np.arange(start, min(start + BLOCK_ROWS, rows))).data)
            file.flush()
        yield np.memmap(WORLD.bcast(file.name), np.float32, "r", shape=(rows, WIDTH))


def memory(case: TableCase, turns: int) -> Result:
    """Counts all that the processes hold, Python and its libraries included."""
    source = pretrained_file(case.rows) if case.memmap else contextlib.nullcontext(0)
    with source as init, join(case):
        traffic = declare(case, init)
        traffic.time_one_turn()
        traffic.check(pretrained if case.memmap else None)
        by_host = sum_by_host(peak_bytes())
        by_rank = WORLD.allgather(proc_bytes("status", "VmHWM"))

    share = case.rows * WIDTH * 4 / case.layout.hosts
    state = share * case.adagrad
    allowance = 1.2 * share + state + case.layout.per_host * 200 * MiB
    host, rank = max(by_host.values()), max(by_rank)
    return {
        "figure": max(host, rank) / allowance,
        "summary": f"host {host // MiB} MiB, rank {rank // MiB}; {allowance / MiB:.0f} allowed",
        "peak_bytes_by_host": by_host,
        "peak_bytes_by_rank": by_rank,
    }
