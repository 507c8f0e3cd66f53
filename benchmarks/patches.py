"""Incremental saves of a table of which 1% changes: `psvar run -n 2 benchmarks/patches.py [MiB]`.

The files go to the temporary folder. It exits with 1 if a figure misses its target.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import psvar
from psvar._data.tables.marked_rows import MarkedRows

WIDTH, SHARE = 64, 0.01
SAVES = 38  # which ends just before a merge, where a load is slowest


def timed(work: Callable[[], object]) -> float:
    psvar.barrier()
    start = time.perf_counter()
    work()
    return float(psvar.allreduce(time.perf_counter() - start, "max"))


def sizes_in(folder: Path) -> dict[str, int]:
    """A name is one file, however many folders link to it."""
    return {file.name: file.stat().st_size for file in folder.glob("*/*.safetensors")}


def cost_of_marks(table: psvar.Table, rng: np.random.Generator, count: int) -> float:
    """Pushes with the marks and without, in turn."""
    ways = [MarkedRows.changing, lambda rows, _: rows._writable]
    delta, seconds = np.ones((count, *table.shape[1:]), np.float32), np.zeros((400, 2))
    for turn, way in np.ndindex(seconds.shape):
        MarkedRows.changing = ways[way]  # type: ignore[method-assign]
        keys = rng.integers(0, table.shape[0], count)
        seconds[turn, way] = timed(lambda: (table.push(keys, delta), psvar.step()))  # noqa: B023
    MarkedRows.changing = ways[0]  # type: ignore[method-assign]
    return float(np.median(seconds[:, 0] / seconds[:, 1])) - 1


def measure(folder: Path, nbytes: int) -> list[tuple[str, float, float]]:
    rows, rng = nbytes // 4 // WIDTH, np.random.default_rng(psvar.worker_id())
    table = psvar.table("E", (rows, WIDTH), init=psvar.uniform(0, 1))
    delta = np.ones((int(rows * SHARE / psvar.num_workers()), WIDTH), np.float32)
    pauses, written, on_disk, known, start = [], [], [], set[str](), 0.0
    for step in psvar.resumable(range(SAVES), folder / "loop", every=1):
        if step:
            pauses.append(float(psvar.allreduce(time.perf_counter() - start, "max")))
            # Saves are seconds apart, so one does not wait for the last.
            saved = [folder / "loop" / f"step-{each:09}" for each in (step, step - 2)]
            while not (saved[0] / "manifest.json").exists() or saved[1].exists():
                time.sleep(0.01)
            sizes = sizes_in(folder / "loop")
            written.append(sum(size for name, size in sizes.items() if name not in known))
            on_disk.append(sum(sizes.values()))
            known |= sizes.keys()
        table.push(rng.integers(0, rows, len(delta)), delta)
        psvar.barrier()
        start = time.perf_counter()
    psvar.save(folder / "whole")
    some = table.pull(range(0, rows, 101))
    loads = [
        [timed(lambda: psvar.load(folder / name)) for name in ("whole", "loop")]  # noqa: B023
        for _ in range(3)
    ]
    if not np.array_equal(table.pull(range(0, rows, 101)), some):
        raise AssertionError("the patches hold wrong values")
    whole = np.ones(nbytes, np.uint8) if psvar.worker_id() == 0 else np.ones(0)
    copy = statistics.median(timed(whole.copy) for _ in range(3))
    narrow = psvar.table("narrow", (rows,))
    return [
        ("Written, over the table's bytes", max(written[1:]) / nbytes, 0.03),
        ("Pause, over a plain copy", statistics.median(pauses[1:]) / copy, 0.1),
        ("Pause, over that of a whole save", statistics.median(pauses[1:]) / pauses[0], 0.1),
        ("Load, over that of a whole save", statistics.median(b / a for a, b in loads), 2),
        ("On the disk, over the table's bytes", max(on_disk) / nbytes, 3),
        (f"Marks in a push of 4,096 × {WIDTH}", cost_of_marks(table, rng, 4096), 0.05),
        (f"Marks in a push of 16 × {WIDTH}", cost_of_marks(table, rng, 16), 0.05),
        ("Marks in a push of 65,536 × 1", cost_of_marks(narrow, rng, 65_536), 0.05),
    ]


def main() -> None:
    nbytes = int(sys.argv[1] if sys.argv[1:] else 1024) << 20
    with tempfile.TemporaryDirectory() as own, psvar.init():
        figures = measure(Path(psvar.broadcast(own)), nbytes)
        is_first = psvar.worker_id() == 0
        psvar.barrier()
    if is_first:
        print("| Figure | psvar | At most |\n| --- | --- | --- |")
        for label, figure, target in figures:
            print(f"| {label} | {figure:.3g} | {target} |")
        sys.exit(int(any(figure > target for _, figure, target in figures)))


if __name__ == "__main__":
    main()
