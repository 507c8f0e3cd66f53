"""The cases of tables. In a round, each rank pulls a batch of rows and then pushes to them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from cases import CLUSTER, PAIR, QUICK_ROUNDS, Layout

BATCH, WIDTH = 4096, 64  # The elements are float32.
FEATURES, FEATURE_BATCH = 26, 256
MILLION = 10**6
ALONE = Layout(1, 1)
TWO_GIB = 2**31 // (4 * WIDTH)


@dataclass(frozen=True)
class TableCase:
    """`target` is read by `kind`.

    row speed:    at least this many times as fast as a server on torch.distributed.rpc
    row cost:     at most this many times as slow as the plain case, which has the defaults below
    table memory: at most this share of the allowance for a host
    bounded:      with `rows` as max_rows, at most this many times as slow as with no bound
    key growth:   at most this share of 0.2 s for a step, of 40 bytes a key, and of 60 at the peak
    many tables:  at most this many times as slow as one table with all their rows
    bags:         at least this many times as fast as FBGEMM, or on several ranks as TorchRec
    open bags:    at most this many times as slow as with fixed tables
    by hand:      at least this many times as fast as the job that its name gives, in mpi4py
    """

    name: str
    kind: Literal[
        "row speed", "row cost", "table memory", "bounded", "key growth", "many tables", "bags",
        "open bags",
        "by hand",
    ]  # fmt: skip
    target: float
    label: str = ""  # For the docs.
    layout: Layout = PAIR
    rows: int = MILLION
    mode: str = "async"
    zipf: bool = False
    numpy_only: bool = False  # Whether the C extension is turned off.
    open: bool = False
    adagrad: bool = False
    memmap: bool = False
    evict: str = "lru"
    width: int = WIDTH
    batch: int = BATCH
    rounds: int = 100  # In one turn of one contender.

    @property
    def model(self) -> str:
        return f"{self.rows / MILLION:.3g}M × {1 if self.kind == 'key growth' else self.width}"

    @property
    def job(self) -> str:
        return self.name

    @property
    def packages(self) -> tuple[str, ...]:
        if self.kind == "bags":
            return "torch", "fbgemm_gpu" if self.layout.ranks == 1 else "torchrec"
        return ("torch",) * (self.kind in ("row speed", "open bags"))

    def shrunk(self) -> "TableCase":
        most = BATCH if self.kind == "bounded" else 2 * MILLION
        return replace(self, rows=min(self.rows, most), rounds=QUICK_ROUNDS)


def _memory(name: str, label: str, adagrad: bool = False, memmap: bool = False) -> TableCase:
    case = TableCase(name, "table memory", 1, label, CLUSTER, TWO_GIB, rounds=10)
    return replace(case, adagrad=adagrad, memmap=memmap)


def _bounded(evict: str) -> TableCase:
    rounds = 50 * MILLION // (PAIR.ranks * BATCH)
    return TableCase(f"bounded-{evict}", "bounded", 1.3, f'`"{evict}"`', evict=evict, rounds=rounds)


def _many(name: str, label: str, open: bool = False, mode: str = "async") -> TableCase:
    return TableCase(name, "many tables", 1.5, label, CLUSTER, 40_000, mode, open=open, rounds=40)


def _bags(name: str, target: float, layout: Layout, adagrad: bool = False) -> TableCase:
    label = f"{layout}, `{'Adagrad' if adagrad else 'RowAdagrad'}`"
    return TableCase(
        name, "bags", target, label, layout, 100_000, "sync", adagrad=adagrad, rounds=20
    )


def _rows_by_hand() -> Iterator[TableCase]:
    for name, batch, width, rounds in [
        ("wide", BATCH, WIDTH, 100),
        ("narrow", MILLION // 2, 1, 10),
    ]:
        for layout, target in [(PAIR, 2.5), (Layout(2, 1), 1.5)]:
            for mode in ("sync", "async"):
                label = f"Pull and push of {batch:,} rows × {width}"
                case = _by_hand(f"rows-{name}-{layout.hosts}-{mode}", target, label, layout, rounds)
                yield replace(case, mode=mode, width=width, batch=batch)


def _by_hand(
    name: str, target: float, label: str, layout: Layout, rounds: int, **fields: Any
) -> TableCase:
    case = TableCase(f"hand-{name}", "by hand", target, label, layout, mode="sync", rounds=rounds)
    return replace(case, **fields)


_ALONE, _SLOW = Layout(1, 1), Layout(3, 1, "1gbit")

TABLE_GROUPS: dict[str, list[TableCase]] = {
    "rows": [
        TableCase("rows-uniform", "row speed", 6),
        TableCase("rows-zipf", "row speed", 6, zipf=True),
        TableCase("rows-numpy", "row speed", 2.5, numpy_only=True),
    ],
    "arrays": [
        *_rows_by_hand(),
        _by_hand("slice", 0.7, "A slice of 100,000 rows × 64", _ALONE, 20, batch=100_000),
        _by_hand("top", 0.9, "Top 10 of 600,000 × 64, by `local()`", PAIR, 10, rows=600_000),
        _by_hand(
            "pagerank", 0.8, "PageRank on 2 million nodes", _SLOW, 3, rows=2 * MILLION, width=1
        ),
        _by_hand(
            "lda", 1, "LDA's counts, 2% changed", _SLOW, 8, rows=2**15, width=128, batch=80_000
        ),
    ],
    "row-costs": [
        TableCase("rows-adagrad", "row cost", 1.7, "With Adagrad", adagrad=True),
        TableCase("rows-open", "row cost", 1.7, "Open, with any 64-bit keys", open=True),
        TableCase("rows-sync", "row cost", 1.7, "In `sync` mode", mode="sync"),
        TableCase("rows-tenfold", "row cost", 1.5, "Of ten times the rows", rows=10 * MILLION),
    ],
    "table-memory": [
        _memory("table-memory-plain", "Plain"),
        _memory("table-memory-memmap", "Filled from a memmap", memmap=True),
        _memory("table-memory-adagrad", "With Adagrad's state", adagrad=True),
    ],
    "bounded": [_bounded("lru"), _bounded("lfu")],
    "key-growth": [TableCase("grow-keys", "key growth", 1, rows=30 * MILLION, mode="sync")],
    "many-tables": [
        _many("many-fixed", "Fixed"),
        _many("many-open", "Open", open=True),
        _many("many-sync", "Fixed, in `sync` mode", mode="sync"),
    ],
    "bags": [
        _bags("bags-1-row", 0.7, ALONE),
        _bags("bags-1", 2, ALONE, adagrad=True),
        _bags("bags-2-row", 2, PAIR),
        _bags("bags-2", 2, PAIR, adagrad=True),
        _bags("bags-2x1-row", 1.3, Layout(2, 1)),
        _bags("bags-2x1", 2, Layout(2, 1), adagrad=True),
    ],
    "open-bags": [
        replace(_bags("bags-1-open", 1.3, ALONE), kind="open bags"),
        replace(_bags("bags-2-open", 1.3, PAIR), kind="open bags"),
    ],
}
