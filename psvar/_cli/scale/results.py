"""Turns what the workers of each run printed into the figures of `psvar scale`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from psvar._cli.time_limit import Ending
from psvar._protocol.wording import columns

_STATS = re.compile(r"\[psvar stats\] (\{.*?\})\r?$\n?", re.MULTILINE)
_OUTPUT_LINES = 30


@dataclass(frozen=True)
class Row:
    npernode: int
    ranks: int
    result: str  # passed, failed or timed out
    workers: int | None = None
    seconds: float | None = None
    steps_per_second: float | None = None  # of all workers together
    speed_up: float | None = None
    efficiency: float | None = None
    waiting: float | None = None  # as a share of the workers' time
    reason: str | None = None
    output: str | None = None  # the last lines of a run that did not pass


def without_figures(output: str) -> str:
    return _STATS.sub("", output)


def measure(npernode: int, ranks: int, ending: Ending) -> Row:
    def not_passed(result: str, reason: str) -> Row:
        output = "\n".join(ending.last_lines(_OUTPUT_LINES))
        return Row(npernode, ranks, result, reason=reason, output=output)

    if ending.status is None:
        return not_passed("timed out", f"it was ended after {ending.seconds:.0f} s (--time-limit)")
    if ending.status != 0:
        return not_passed("failed", f"it ended with status {ending.status}")
    reports = [json.loads(text) for text in _STATS.findall(ending.stdout)]
    if not reports:
        return not_passed("failed", "no worker reported. Does the script call psvar.init()?")
    # A script that joins several jobs in turn reports once for each.
    seconds: Counter[int] = Counter()
    for report in reports:
        seconds[report["worker"]] += report["seconds"]
    workers = max(report["workers"] for report in reports)
    if len(seconds) != workers:
        return not_passed("failed", f"only {len(seconds)} of {workers} workers reported")
    return Row(
        npernode,
        ranks,
        "passed",
        workers,
        seconds=max(seconds.values()),
        steps_per_second=sum(report["steps"] for report in reports) / max(seconds.values()),
        waiting=sum(report["wait_seconds"] for report in reports) / sum(seconds.values()),
    )


def compared(rows: Sequence[Row], fixed_work: bool = False) -> list[Row]:
    """Adds speed-up and efficiency, against the first run that has a speed."""

    if any(row.steps_per_second for row in rows):
        rows = [_without_work(row) if row.steps_per_second == 0 else row for row in rows]

    def speed(row: Row) -> float:
        if fixed_work:
            return 1 / row.seconds if row.seconds else 0
        return row.steps_per_second or 0

    base = next(filter(speed, rows), None)

    def against_base(row: Row) -> Row:
        if not (base and base.workers and row.workers and speed(row)):
            return row
        speed_up = speed(row) / speed(base)
        return replace(row, speed_up=speed_up, efficiency=speed_up * base.workers / row.workers)

    return [against_base(row) for row in rows]


def _without_work(row: Row) -> Row:
    reason = (
        "it took no step, although another setting did. If it resumed a finished run, give each "
        "setting a checkpoint folder of its own."
    )
    return Row(row.npernode, row.ranks, "failed", reason=reason)


def rule(fixed_work: bool) -> str:
    """The column that the speed-up comes from."""
    return "seconds" if fixed_work else "steps/s"


def as_table(rows: Sequence[Row], fixed_work: bool = False) -> str:
    shown = {
        "npernode": ("npernode", "d"),
        "ranks": ("ranks", "d"),
        "workers": ("workers", "d"),
        "result": ("result", "s"),
        "seconds": ("seconds", ".2f"),
        "steps/s": ("steps_per_second", ",.1f"),
        f"speed-up({rule(fixed_work)})": ("speed_up", ".2f"),
        "efficiency": ("efficiency", ".0%"),
        "waiting": ("waiting", ".0%"),
    }
    lines = [list(shown)]
    for row in rows:
        cells = [(getattr(row, name), form) for name, form in shown.values()]
        lines.append(["-" if value is None else format(value, form) for value, form in cells])
    return columns(lines, justify=str.rjust)
