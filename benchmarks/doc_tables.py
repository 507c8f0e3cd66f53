"""Turns the results of run.py into the Markdown tables of docs/performance.md."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cases import STALENESS, KiB, MiB

Measured = dict[str, Any]  # A case's fields and its result, as in results.json.
Rows = Iterator[list[str]]


def digits(number: float) -> str:
    """Two significant digits, or all those before the point."""
    return f"{number:,.0f}" if abs(number) >= 9.95 else f"{number:#.2g}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:#.3g}".rstrip(".") + f" {unit}"


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / MiB:,.{int(nbytes < 10 * MiB)}f} MiB"


def _time(case: Measured, contender: str) -> str:
    return duration(statistics.median(case["seconds_by_turn"][contender]))


def layout(case: Measured) -> str:
    return case["layout_text"] + (f", `{case['mode']}`" if case["mode"] != "sync" else "")


def _speed(case: Measured) -> Rows:
    peer = _time(case, case["peer"]) + ", two-level" * case["peer"].startswith("two-level")
    share = [f"{case['figure']:.0%}"] * (case["kind"] == "link")
    times = _time(case, "psvar"), peer
    yield [layout(case), case["model"], *times, digits(case["speed_up"]), *share]


def _gradients(case: Measured) -> Rows:
    yield [layout(case), case["model"], *map(duration, case["added_seconds"].values())]


def _training(case: Measured) -> Rows:
    if case["kind"] == "training cost":
        label, ours, theirs = "One worker, against the loop without psvar", "1 worker", "no psvar"
    else:
        label = "Two workers, against two loops that only wait for each other"
        ours, theirs = "2 workers", "2 in step"
    pairs = zip(case["seconds_by_turn"][ours], case["seconds_by_turn"][theirs], strict=True)
    ratio = statistics.median(one / other for one, other in pairs)
    yield [label, _time(case, ours), _time(case, theirs), f"{ratio:.3f}"]


def _memory(case: Measured) -> Rows:
    call, place = ("`sync`", "host") if case["kind"] == "memory" else ("`allreduce`", "rank")
    call = "`average` in place" if case.get("in_place") else call
    added = f"{mebibytes(case['added_bytes'])} to a {place}"
    yield [call, layout(case), case["model"], added, f"{case['models']:.2f}"]


def _costs(case: Measured) -> Rows:
    if case["kind"] == "idle":
        yield ["A rank that waits for another", f"{case['figure']:.1%} of a core"]
        return
    if case["kind"] == "flat memory":
        label = f"{case['rounds']:,} syncs of {case['model']}"
    else:
        label = f"Saving and loading a {_holder(case)} of {case['model']}"
    yield [label, f"{mebibytes(max(0, case['added_bytes']))} more on a rank"]


def _tracing(case: Measured) -> Rows:
    times = (_time(case, setting) for setting in ("off", "summary", "trace"))
    written = f"{mebibytes(case['written_bytes'])} in {duration(case['ending_seconds'])}"
    yield [f"{case['rounds']:,}", *times, mebibytes(case["added_bytes"]), written]


def _overlap(case: Measured) -> Rows:
    times = (_time(case, name) for name in ("exchange", "compute", "both"))
    yield [layout(case), case["compute"], *times, f"{case['figure']:.0%}"]


def _stragglers(case: Measured) -> Rows:
    mode = f"`{case['mode']}`" + f", with `staleness={STALENESS}`" * (case["mode"] == "stale")
    least = duration(case["allowed_seconds"])
    yield [mode, _time(case, case["mode"]), least, f"{case['figure']:.2f}"]


def _pulls(case: Measured) -> Rows:
    server = "A dedicated server" if case["servers"] else "That worker's service thread"
    yield [server, duration(case["figure"] / 1e3), duration(case["high_seconds"])]


def _holder(case: Measured) -> str:
    return "table" if case["in_table"] else "variable"


def _checkpoints(case: Measured) -> Rows:
    source = " from the page cache" if case["is_cached"] else " from the disk"
    holder = "an open table" if case.get("is_open") else f"a {_holder(case)}"
    label = f"{case['kind'].title()} {holder}" + source * (case["kind"] != "save")
    times = (_time(case, name) for name in case["seconds_by_turn"])
    yield [label, case["model"], *times, digits(1 / case["figure"])]


def _pauses(case: Measured) -> Rows:
    times = (_time(case, name) for name in case["seconds_by_turn"])
    yield [f"A {_holder(case)}", case["model"], *times, digits(case["figure"])]


def _cut_host(case: Measured) -> Rows:
    yield [layout(case), duration(case["figure"])]


def _growth(case: Measured) -> Rows:
    grown = "bytes" if case["grows"] == "variable_bytes" else case["grows"]
    yield [f"{grown}, to {case['model']}", *(f"{each:.1f}×" for each in case["ratios"].values())]


def _exact(case: Measured) -> Rows:
    yield [layout(case), *map(str, case["wrong_by_mode"].values())]


def _simulated(case: Measured) -> Rows:
    is_small = case["kind"] == "simulated messages"
    model, unit, size = ("small", "KiB", KiB) if is_small else ("large", "MiB", MiB)
    counts = [each[model] for each in case["simulated_by_hosts"].values()]
    for label, field, scale in [
        ("Messages at the busiest rank", "rank_messages", 1),
        (f"{unit} at the busiest rank", "rank_bytes", size),
        (f"{unit} at the busiest host", "host_bytes", size),
    ]:
        yield [case["model"], label, *(f"{each[field] / scale:,.0f}" for each in counts)]


def _rows(case: Measured) -> Rows:
    label = "By Zipf's law" if case["zipf"] else "Uniformly"
    times = _time(case, "psvar"), _time(case, case["peer"])
    yield [label + ", without the extension" * case["numpy_only"], *times, digits(case["figure"])]


def _arrays(case: Measured) -> Rows:
    times = _time(case, "with_psvar"), _time(case, "by_hand")
    yield [case["label"], layout(case), *times, digits(case["figure"])]


def _row_costs(case: Measured) -> Rows:
    times = _time(case, "changed"), _time(case, "plain")
    yield [case["label"], *times, f"{case['figure']:.2f}"]


def _table_memory(case: Measured) -> Rows:
    yield [case["label"], mebibytes(case["share_bytes"]), mebibytes(case["peak_bytes"])]


def _against(case: Measured) -> Rows:
    """The first contender's time, and then that of the one that it is held against."""
    times = (_time(case, name) for name in case["seconds_by_turn"])
    memory = [mebibytes(case[field]) for field in ("full_bytes", "most_bytes") if field in case]
    yield [case["label"], *times, f"{case['figure']:.2f}", *memory]


def _key_growth(case: Measured) -> Rows:
    sizes = (f"{case[field]:.0f}" for field in ("bytes_for_a_key", "peak_bytes_for_a_key"))
    yield [f"{case['rows']:,}", duration(case["longest_seconds"]), *sizes]


def _readers(case: Measured) -> Rows:
    yield [*case["cells"], f"{case['figure']:.2f}"]


def _losses(case: Measured) -> Rows:
    if case["kind"] == "loss":
        cells = "From a death to the next step, at worst", duration(case["figure"]), "", ""
    else:
        cells = "A sync", _time(case, "with"), _time(case, "without"), f"{case['figure']:.2f}"
    yield [cells[0], layout(case), case["model"], *cells[1:]]


class Table(NamedTuple):
    head: str  # No two are alike, so that a table can be found in the page by its first line.
    rows: Callable[[Measured], Rows]


TABLES = {
    "sync": Table("Layout | Model | `psvar.sync` | `Allreduce` | Speed-up", _speed),
    "link": Table("Layout | Model | `psvar.sync` | `Allreduce` | Speed-up | Link used", _speed),
    "counts": Table("Layout | Counts | `psvar.sync` | `allgather` of changes | Speed-up", _speed),
    "allreduce": Table("Layout | Array | `psvar.allreduce` | `Allreduce` | Speed-up", _speed),
    "average": Table("Layout | Array | `psvar.average` | `psvar.sync` | Speed-up", _speed),
    "gradients": Table(
        "Layout | Model | `average_gradients` | DDP on psvar | DDP on gloo", _gradients
    ),
    "readers": Table("Case | psvar | Against | Ratio", _readers),
    "numpy": Table("Layout | Model | `psvar.sync` in numpy | `Allreduce` | Speed-up", _speed),
    "training": Table("Training step | With psvar | Without | Times as long", _training),
    "memory": Table("Loop of | Layout | Size | Memory added | Times the size", _memory),
    "costs": Table("What happens | What it takes", _costs),
    "tracing": Table("Steps | Off | `--summary` | `--trace` | Memory added | Written", _tracing),
    "overlap": Table("Layout | Kind of compute | Exchange | Compute | Both | Hidden", _overlap),
    "stragglers": Table("Mode | Time | Least time | Times as long", _stragglers),
    "pulls": Table("Who answers | Mean | 95% within", _pulls),
    "checkpoints": Table("Checkpoint | Size | psvar | numpy | Speed-up", _checkpoints),
    "lost-workers": Table(
        "Time of | Layout | Model | With `min_workers` | Without | Times as long", _losses
    ),
    "pauses": Table("Saved | Size | Pause | Without `background` | Plain copy | Copies", _pauses),
    "cut-host": Table("Layout | From the cut to the next step", _cut_host),
    "growth": Table("Ten times the | Declaring | Syncing | Memory", _growth),
    "exact": Table("Layout | Wrong elements in `sync` | In `stale` | In `async`", _exact),
    "simulated": Table("Model | Simulated count | 4 hosts | 16 | 64", _simulated),
    "rows": Table("Rows drawn | psvar | RPC server | Speed-up", _rows),
    "arrays": Table("Job | Layout | psvar | By hand | Speed-up", _arrays),
    "row-costs": Table("Table | Round | Plain round | Times as long", _row_costs),
    "table-memory": Table("Table | A host's share | Memory of the fullest host", _table_memory),
    "bounded": Table(
        "`evict` | Round | With no bound | Times as long | Memory when full | At most", _against
    ),
    "key-growth": Table("Keys | Longest step | Bytes a key | At the peak", _key_growth),
    "many-tables": Table("Tables | Round of 26 | Round of one | Times as long", _against),
    "bags": Table("Layout and rule | psvar | Peer | Speed-up", _against),
    "open-bags": Table("Layout and rule | Open | Fixed | Times as long", _against),
}


def table(group: str, cases: list[Measured]) -> str:
    head, rows_of = TABLES[group]
    rule = ["---"] * (head.count("|") + 1)
    rows = [[head], rule, *(row for case in cases for row in rows_of(case))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def by_group(cases: list[Measured]) -> dict[str, list[Measured]]:
    """Without the cases that have failed or were skipped."""
    groups: dict[str, list[Measured]] = {}
    for case in cases:
        if "figure" in case:
            groups.setdefault(case["group"], []).append(case)
    return groups


def all_tables(cases: list[Measured]) -> str:
    return "\n".join(
        f"## {name}\n\n{table(name, group)}" for name, group in by_group(cases).items()
    )
