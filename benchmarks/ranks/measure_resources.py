"""The ranks' side of the cases that ask what psvar takes of a core and of memory."""

import time

from cases import Case, MiB

import psvar
from ranks.contenders import with_psvar
from ranks.memory_use import forget_peak, peak_bytes, sum_by_host
from ranks.model import Model
from ranks.timing import WORLD, Result

IDLE_SECONDS = 5


def idle(case: Case, turns: int) -> Result:
    model = Model(case)
    with with_psvar(case, model.arrays) as exchange:
        model.change()
        psvar.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        if WORLD.rank == 0:
            time.sleep(IDLE_SECONDS)
        exchange()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    model.check("psvar")
    cpu, wall = max(WORLD.allgather((cpu, wall))[1:])
    return {"figure": cpu / wall, "summary": f"{cpu * 1e3:.0f} ms of CPU in a wait of {wall:.1f} s"}


def memory(case: Case, turns: int) -> Result:
    model = Model(case)
    forget_peak()
    before = peak_bytes()
    with with_psvar(case, model.arrays) as exchange:
        for _ in range(case.rounds):
            model.change()
            exchange()
            psvar.barrier()  # A worker may need its own copy of the last pull only after one.
        added = peak_bytes() - before
    model.check("psvar")

    by_host = sum_by_host(added)
    most, ranks = max(by_host.values()), case.layout.per_host
    allowance = (2 * ranks + 2) * case.variables * case.variable_bytes + ranks * 64 * MiB
    return {
        "figure": most / allowance,
        "summary": f"adds {most / MiB:.0f} MiB to a host; {allowance / MiB:.0f} MiB allowed",
        "added_bytes_by_host": by_host,
    }
