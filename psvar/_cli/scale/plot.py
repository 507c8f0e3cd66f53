"""Draws the results of `psvar scale`. matplotlib is imported only here, and only on use."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psvar._cli.errors import CommandError
from psvar._cli.scale.results import Row, rule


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
    return figures.Figure(figsize=(12, 3.8), layout="constrained")


def draw(rows: Sequence[Row], title: str, fixed_work: bool) -> Any:
    passed = sorted((row for row in rows if row.result == "passed"), key=lambda row: row.npernode)
    figure = _new_figure()
    seconds, speed_up, waiting = figure.subplots(1, 3)
    settings = [row.npernode for row in passed]
    seconds.plot(settings, [row.seconds for row in passed], "o-", color="tab:green")
    seconds.set(ylabel="seconds", ylim=(0, None))
    rated = [row for row in passed if row.efficiency]
    linear = [(row.speed_up or 0) / (row.efficiency or 1) for row in rated]
    rated_settings = [row.npernode for row in rated]
    speed_up.plot(rated_settings, [row.speed_up for row in rated], "o-", label="measured")
    speed_up.plot(rated_settings, linear, "--", color="grey", label="linear")
    speed_up.set(ylabel=f"speed-up, by {rule(fixed_work)}", ylim=(0, None))
    speed_up.legend(frameon=False)
    waiting.plot(settings, [100 * (row.waiting or 0) for row in passed], "o-", color="tab:orange")
    waiting.set(ylabel="time spent waiting (%)", ylim=(0, 100))
    for axes in figure.axes:
        axes.set(xlabel="ranks per host (--npernode)", xticks=settings)
        axes.grid(alpha=0.3)
    left_out = [f"npernode {row.npernode} {row.result}" for row in rows if row.result != "passed"]
    title = title.replace("$", r"\$")  # or it would be read as a formula
    figure.suptitle(f"{title} ({', '.join(left_out)})" if left_out else title)
    return figure
