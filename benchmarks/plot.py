"""Draws how psvar's sync compares with its peers, from the results of run.py.

python benchmarks/run.py --json results.json
python benchmarks/plot.py results.json speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

# By the start of a peer's name: its line in the legend, and its colour.
PEERS = {
    "by hand": ("sync mode, against MPI Allreduce by hand", "#0072b2"),
    "gloo": ("sync mode, against gloo, fused", "#e69f00"),
    "torch rpc": ("async mode, against a server on torch RPC", "#009e73"),
}


def draw(report: dict[str, Any]) -> Figure:
    groups = {
        peer: [case for case in report["cases"] if case.get("peer", "").startswith(peer)]
        for peer in PEERS
    }
    cases = [case for group in groups.values() for case in group]
    if not cases:
        raise ValueError("it holds no case that compares a sync with a peer")
    figure = Figure(figsize=(8, 1.8 + 0.26 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for peer, group in groups.items():
        if group:
            legend, colour = PEERS[peer]
            speed_ups = [case["speed_up"] for case in group]
            rows, widths = list(map(cases.index, group)), [each - 1 for each in speed_ups]
            bars = axes.barh(rows, widths, left=1, color=colour, label=legend)
            axes.bar_label(bars, [f"{each:.{1 + (each < 1)}f}×" for each in speed_ups], padding=3)
    speed_ups = [1, *(case["speed_up"] for case in cases)]
    axes.set_xscale("log")
    axes.set_xlim(min(speed_ups) / 1.8, max(speed_ups) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(cases)), [case["label"] for case in cases])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    machine = report["machine"]
    axes.set_xlabel(f"{machine['processor']}, {machine['cores']} cores; left of 1× psvar is slower")
    caveat = " (quick run: no measurement)" if report["quick"] else ""
    figure.suptitle(f"How many times as fast one psvar.sync() is{caveat}")
    figure.legend(loc="outside lower center", frameon=False, ncols=2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path, help="from run.py --json")
    parser.add_argument("picture", type=Path, help="a .svg, .png or .pdf to write")
    args = parser.parse_args()
    try:
        draw(json.loads(args.results.read_text())).savefig(args.picture, dpi=150)
    except (OSError, ValueError) as error:
        parser.error(f"cannot draw {args.results}: {error}")


if __name__ == "__main__":
    main()
