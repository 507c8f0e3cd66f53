"""The cases of tables. In a round, each rank pulls a batch of rows and then pushes to them."""

from dataclasses import dataclass, replace
from typing import Literal

from cases import CLUSTER, PAIR, QUICK_ROUNDS, Layout

BATCH, WIDTH = 4096, 64  # The elements are float32.
MILLION = 10**6
FOUR_GIB = 2**32 // (4 * WIDTH)


@dataclass(frozen=True)
class TableCase:
    """`target` is read by `kind`.

    row speed:    at least this many times as fast as a server on torch.distributed.rpc
    row cost:     at most this many times as slow as a fixed table of a million rows
    table memory: at most this share of the allowance for a host
    """

    name: str
    kind: Literal["row speed", "row cost", "table memory"]
    target: float
    layout: Layout = PAIR
    rows: int = MILLION
    mode: str = "async"
    zipf: bool = False
    numba: bool = True
    open: bool = False
    adagrad: bool = False
    memmap: bool = False
    rounds: int = 100  # In one turn of one contender.

    @property
    def model(self) -> str:
        return f"{self.rows / MILLION:.3g}M × {WIDTH}"

    @property
    def job(self) -> str:
        return self.name

    @property
    def packages(self) -> tuple[str, ...]:
        return ("numba",) * self.numba + ("torch",) * (self.kind == "row speed")

    def shrunk(self) -> "TableCase":
        return replace(self, rows=min(self.rows, 2 * MILLION), rounds=QUICK_ROUNDS)


def _cases() -> list[TableCase]:
    cases = []
    for kernels, numba, target in [("numpy", False, 2.5), ("numba", True, 6)]:
        for spread, zipf in [("uniform", False), ("zipf", True)]:
            name = f"{spread}-{kernels}"
            cases += [
                TableCase(f"rows-{name}", "row speed", target, zipf=zipf, numba=numba),
                TableCase(f"open-{name}", "row cost", 3, zipf=zipf, numba=numba, open=True),
            ]
    for mode in ("sync", "stale", "async"):
        for adagrad in (False, True):
            name = f"tenfold-{mode}" + "-adagrad" * adagrad
            cases.append(
                TableCase(name, "row cost", 1.5, rows=10 * MILLION, mode=mode, adagrad=adagrad)
            )
    for name, adagrad, memmap in [
        ("", False, False),
        ("-memmap", False, True),
        ("-adagrad", True, False),
    ]:
        cases.append(
            TableCase(
                f"table-memory{name}", "table memory", 1, CLUSTER, FOUR_GIB,
                adagrad=adagrad, memmap=memmap, rounds=10,
            )
        )  # fmt: skip
    return cases


TABLE_CASES = {case.name: case for case in _cases()}
