"""Draws the results of `psvar scale`. matplotlib is imported only here, and only on use."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psvar._cli.errors import CommandError
from psvar._cli.scale_results import Row


def check(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise CommandError(f"--plot {path}: the name must end in .png, .svg or .pdf.")
    _new_figure()


def _new_figure() -> Any:
    try:
        figures = importlib.import_module("matplotlib.figure")
    except ImportError:
        raise CommandError(
            f"--plot needs matplotlib. Get it with `{sys.executable} -m pip install matplotlib`."
        ) from None
    return figures.Figure(figsize=(9, 3.8), layout="constrained")


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    measured = sorted((row for row in rows if row.efficiency), key=lambda row: row.ranks)
    workers = [row.workers for row in measured]
    figure = _new_figure()
    speed, waiting = figure.subplots(1, 2)
    rates = [row.steps_per_second or 0 for row in measured]
    ideal = [rate / (row.efficiency or 1) for rate, row in zip(rates, measured, strict=True)]
    speed.plot(workers, rates, "o-", label="measured")
    speed.plot(workers, ideal, "--", color="grey", label="linear")
    speed.set(ylabel="steps a second, all workers", ylim=(0, None))
    speed.legend(frameon=False)
    waiting.plot(workers, [100 * (row.waiting or 0) for row in measured], "o-", color="tab:orange")
    waiting.set(ylabel="time spent waiting (%)", ylim=(0, 100))
    for axes in (speed, waiting):
        axes.set(xlabel="workers", xticks=workers)
        axes.grid(alpha=0.3)
    left_out = [f"npernode {row.npernode} {row.result}" for row in rows if row.result != "passed"]
    figure.suptitle(f"{title} ({', '.join(left_out)})" if left_out else title)
    figure.savefig(path, dpi=150)
