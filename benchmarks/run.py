"""Measures psvar beside what one would write by hand, and holds each figure against its target.

    python benchmarks/run.py                      every case, in about 20 minutes
    python benchmarks/run.py sync 'memory-*'      some groups or cases, by name
    python benchmarks/run.py --quick              small sizes: only shows that the cases run

It prints a line for each case. To benchmark-results/ it writes results.json, those lines as
report.txt, the docs' tables as tables.md, and plots. publish.py puts them into the docs. The status
is 0 if all cases have run and met their targets. Use an idle machine.
"""

import argparse
import dataclasses
import fnmatch
import importlib.util
import json
import os
import pickle
import platform
import shlex
import sys
import tempfile
import textwrap
import time
from collections.abc import Hashable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cases
from doc_tables import all_tables
from limited import run_limited
from table_cases import TABLE_GROUPS, TableCase

Case = cases.Case | TableCase
Result = dict[str, Any]
GROUPS: dict[str, list[Case]] = {**cases.GROUPS, **TABLE_GROUPS}
CASES = {case.name: case for group in GROUPS.values() for case in group}
GROUP_OF = {case.name: name for name, group in GROUPS.items() for case in group}
# By kind: on which side of its target a figure must lie, and how both are written.
SHARE = "<=", "{:.1%}"  # For any kind that is not listed.
TIME = "<=", "{:.2f}× time"
TARGETS = {
    **dict.fromkeys(
        ["sync", "allreduce", "row speed", "training speed", "by hand"], (">=", "{:.2f}×")
    ),
    **dict.fromkeys(
        ["average", "bags", "gradients", "counts", "version changes"], (">=", "{:.2f}×")
    ),
    **dict.fromkeys(["row cost", "save", "load", "read", "stragglers", "tracing"], TIME),
    **dict.fromkeys(["bounded", "many tables", "open bags", "surviving"], TIME),
    **dict.fromkeys(["tenfold", "simulated messages", "simulated bytes"], ("<=", "{:.2f}×")),
    **dict.fromkeys(["overlap", "link", "version link"], (">=", "{:.1%}")),
    **dict.fromkeys(["memory", "copies", "constant"], ("<=", "{:.2f} copies")),
    **dict.fromkeys(["version copies", "readers", "tasks"], TIME),
    "save pause": ("<=", "{:.2f} copies"),
    "cut host": ("<=", "{:.0f} s"),
    "training cost": ("<=", "{:.3f}× time"),
    "pull": ("<=", "{:.2f} ms"),
    "loss": ("<=", "{:.3f} s"),
    "exact sums": ("<=", "{:.0f}"),
}

OUT = Path("benchmark-results")
HERE = Path(__file__).resolve().parent
TESTCLUSTER = HERE.parent / "tests" / "testcluster"
CORES = len(os.sched_getaffinity(0))
LIMIT_SECONDS_A_TURN = 30  # Of a job, which is allowed five turns at least.
NOISY_SHARE = 0.02
INDENTED = {"initial_indent": "  ", "subsequent_indent": "      ", "break_on_hyphens": False}
ROW = "{:<21} {:<20} {:<13} {:<60} {:>12} {:>15}  {}"


def command(case: Case, script: list[str]) -> list[str]:
    layout = case.layout
    launch = [sys.executable, "-m", "psvar", "run"]
    if cases.FAMILIES.get(case.kind) == "simulated":
        return [*launch, "-n", "1", *script]
    if case.kind == "cut host":
        launch += ["--max-restarts", "1"]
    if layout.hosts == 1:
        return [*launch, "-n", str(layout.ranks), *script]
    line = f'{shlex.join(launch)} --hostfile "$HOSTFILE" --npernode {layout.per_host}'
    rate = ["-r", layout.link] if layout.link else []
    cluster = [str(TESTCLUSTER), "-n", str(layout.hosts), *rate]
    return [*cluster, "--", "sh", "-c", f"{line} {shlex.join(script)}"]


def loses_workers(case: Case) -> bool:
    """Such a case needs Open MPI 5, and starts its jobs by itself."""
    return case.kind in ("loss", "surviving")


def has_open_mpi() -> bool:
    from psvar._cli.launch.launcher import OpenMpi, find_launcher

    return isinstance(launcher := find_launcher(), OpenMpi) and launcher.major_version >= 5


def core_ticks() -> tuple[int, int]:
    """Those that a virtual machine's host has given to others, and all."""
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[-1], sum(ticks)


def measure(group: list[Case], turns: int, quick: bool) -> list[Result]:
    """Runs the one job of these cases."""
    # Open MPI's own waits are many times quicker on a crowded host if they yield.
    env = {"OMPI_MCA_mpi_yield_when_idle": str(int(group[0].layout.ranks > CORES)), **os.environ}
    env["OMP_NUM_THREADS"] = "1"  # Each test host believes that it has all the cores.
    if group[0].numpy_only:
        env["PSVAR_FAST"] = "0"
    if quick and group[0].kind == "cut host":
        env["PSVAR_HOST_TIMEOUT"] = "3"
    limit = LIMIT_SECONDS_A_TURN * max(turns, 5)
    with tempfile.TemporaryDirectory() as folder:
        order, path = Path(folder, "order.pickle"), Path(folder, "results.json")
        order.write_bytes(pickle.dumps((group, turns)))
        script = [str(HERE / "measure.py"), str(order), str(path)]
        before, start = core_ticks(), time.monotonic()
        words = [sys.executable, *script] if loses_workers(group[0]) else command(group[0], script)
        job = run_limited(words, limit, env=env, stdout=sys.stderr)
        stolen, total = (now - then for now, then in zip(core_ticks(), before, strict=True))
        if job.returncode:
            summary = f"the job ended with status {job.returncode}"
            return [{"verdict": "FAILED", "summary": summary} for _ in group]
        results = json.loads(path.read_text())
    facts = {"stolen_share": stolen / max(total, 1), "job_seconds": time.monotonic() - start}
    return [
        {"verdict": verdict(case, result["figure"], quick), **facts, **result}
        for case, result in zip(group, results, strict=True)
    ]


def results(chosen: Iterable[Case], turns: int, quick: bool) -> Iterator[tuple[Case, Result]]:
    jobs: dict[Hashable, list[Case]] = {}
    for case in chosen:
        if missing := [name for name in case.packages if not importlib.util.find_spec(name)]:
            yield case, {"verdict": "SKIPPED", "summary": f"needs: pip install {' '.join(missing)}"}
        elif loses_workers(case) and not has_open_mpi():
            yield case, {"verdict": "SKIPPED", "summary": "needs Open MPI 5"}
        else:
            jobs.setdefault(case.job, []).append(case.shrunk() if quick else case)
    for group in jobs.values():
        yield from zip(group, measure(group, 1 if quick else turns, quick), strict=True)


def is_floor(case: Case) -> bool:
    return TARGETS.get(case.kind, SHARE)[0] == ">="


def verdict(case: Case, figure: float, quick: bool) -> str:
    if quick and case.kind != "exact sums":
        return "ran"
    met = figure >= case.target if is_floor(case) else figure <= case.target
    return "pass" if met else "MISS"


def row(case: Case, result: Result) -> str:
    sign, number = TARGETS.get(case.kind, SHARE)
    figure = number.format(result["figure"]) if "figure" in result else ""
    target = f"{sign} {number.format(case.target)}"
    cells = case.name, str(case.layout), case.model, result["summary"], figure, target
    stolen = result.get("stolen_share", 0)
    remark = f" (noisy: the host took {stolen:.0%} of the cores)" * (stolen > NOISY_SHARE)
    if result.get("compiled") is False and not case.numpy_only:
        remark += " (without the C extension)"
    return ROW.format(*cells, result["verdict"] + remark)


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": CORES,
        "python": platform.python_version(),
        **{package: version(package) for package in ("psvar", "numpy", "mpi4py")},
    }


def named(pattern: str) -> list[Case]:
    """The cases whose name, or whose group's, matches."""
    return [
        case
        for name, case in CASES.items()
        if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(GROUP_OF[name], pattern)
    ]


def record(case: Case, result: Result) -> Result:
    facts = {"group": GROUP_OF[case.name], "layout_text": str(case.layout), "model": case.model}
    return {**dataclasses.asdict(case), **facts, "is_floor": is_floor(case), **result}


def draw(report: dict[str, Any], folder: Path) -> list[Path]:
    if not importlib.util.find_spec("matplotlib"):
        print("No plots: pip install matplotlib")
        return []
    from plot import draw_all

    return draw_all(report, folder)


def main() -> int:
    listing = "\n".join(
        textwrap.fill(f"{name}: {' '.join(case.name for case in group)}", 100, **INDENTED)
        for name, group in GROUPS.items()
    )
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups and their cases:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="a group, a case or a pattern")
    parser.add_argument("--turns", type=int, default=5, help="turns of each contender (5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--out", type=Path, default=OUT, metavar="FOLDER", help=f"default {OUT}")
    parser.add_argument("--quick", action="store_true", help="one small turn, with no verdict")
    args = parser.parse_intermixed_args()
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    chosen: dict[str, Case] = {}
    for pattern in args.names or ["*"]:
        if not (matches := named(pattern)):
            parser.error(f"no group or case is named {pattern!r}; --help lists them")
        chosen.update({case.name: case for case in matches})
    report = {"machine": machine(), "quick": args.quick, "cases": []}
    json_files = [args.out / "results.json", *filter(None, [args.json])]
    text_file, tables_file = args.out / "report.txt", args.out / "tables.md"
    files = [*json_files, text_file, tables_file]
    try:  # Now, and not after minutes of measuring.
        args.out.mkdir(parents=True, exist_ok=True)
        for file in files:
            file.open("a").close()
    except OSError as error:
        parser.error(f"cannot write the results: {error}")

    lines = [ROW.format("case", "layout", "model", "measured", "figure", "target", "").rstrip()]
    print(lines[0], flush=True)
    for case, result in results(chosen.values(), args.turns, args.quick):
        lines.append(row(case, result))
        print(lines[-1], flush=True)
        report["cases"].append(record(case, result))
        for file in json_files:  # After each case, so that a run may be cut short.
            file.write_text(json.dumps(report, indent=2) + "\n")
        text_file.write_text("\n".join(lines) + "\n")
        tables_file.write_text(all_tables(report["cases"]))
    print("Wrote", ", ".join(map(str, files + draw(report, args.out))))
    return int(any(case["verdict"] not in ("pass", "ran") for case in report["cases"]))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
