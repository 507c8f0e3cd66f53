"""Measures psvar beside what one would write by hand, and holds each figure against its target.

    python benchmarks/run.py                    every case
    python benchmarks/run.py large 'memory*'    some, by name
    python benchmarks/run.py --json out.json    with every sample, as data
    python benchmarks/run.py --plot out.svg     with a plot of the speed-ups
    python benchmarks/run.py --quick            tiny sizes: only shows that the cases run

The status is 0 if all targets are met. Use an idle machine; only ratios from one run count.
The peers gloo and RPC need torch, and the training cases need mlxtend.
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
import subprocess
import sys
import tempfile
from collections.abc import Hashable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cases
from table_cases import TABLE_CASES, TableCase

Case = cases.Case | TableCase
CASES: dict[str, Case] = {**cases.CASES, **TABLE_CASES}
# By kind: on which side of its target a figure must lie, and how both are written.
SPEED_UP, SLOW_DOWN, SHARE = (">=", "{:.2f}×"), ("<=", "{:.2f}×"), ("<=", "{:.1%}")
HIGH_SHARE = ">=", "{:.1%}"
TARGETS = {"speed": SPEED_UP, "row speed": SPEED_UP, "row cost": SLOW_DOWN}
TARGETS |= {"save": SLOW_DOWN, "load": SLOW_DOWN, "overlap": HIGH_SHARE, "link": HIGH_SHARE}
TARGETS |= {"delay": SLOW_DOWN, "training cost": ("<=", "{:.3f}×"), "training speed": SPEED_UP}
TARGETS |= {"stragglers": SLOW_DOWN, "pull": ("<=", "{:.2f} ms"), "exact sums": ("<=", "{:.0f}")}
TARGETS |= dict.fromkeys(["tenfold", "simulated messages", "simulated bytes"], SLOW_DOWN)

HERE = Path(__file__).resolve().parent
TESTCLUSTER = HERE.parent / "tests" / "testcluster"
CORES = len(os.sched_getaffinity(0))
LIMIT_SECONDS = 600
ROW = "{:<25} {:<19} {:<13} {:<66} {:>8} {:>10}  {}"


def command(case: Case, script: list[str]) -> list[str]:
    layout = case.layout
    launch = [sys.executable, "-m", "psvar", "run"]
    if cases.FAMILIES.get(case.kind) == "simulated":
        return [*launch, "-n", "1", *script]
    if layout.hosts == 1:
        return [*launch, "-n", str(layout.ranks), *script]
    line = f'{shlex.join(launch)} --hostfile "$HOSTFILE" --npernode {layout.per_host}'
    rate = ["-r", layout.link] if layout.link else []
    cluster = [str(TESTCLUSTER), "-n", str(layout.hosts), *rate]
    return [*cluster, "--", "sh", "-c", f"{line} {shlex.join(script)}"]


def measure(group: list[Case], turns: int, quick: bool) -> list[dict[str, Any]]:
    """Runs the one job of these cases."""
    # Open MPI's own waits are many times quicker on a crowded host if they yield.
    env = {"OMPI_MCA_mpi_yield_when_idle": str(int(group[0].layout.ranks > CORES)), **os.environ}
    env["OMP_NUM_THREADS"] = "1"  # Each test host believes that it has all the cores.
    with tempfile.TemporaryDirectory() as folder:
        order, path = Path(folder, "order.pickle"), Path(folder, "results.json")
        order.write_bytes(pickle.dumps((group, turns)))
        script = [str(HERE / "measure.py"), str(order), str(path)]
        limited = ["timeout", "--kill-after=10", str(LIMIT_SECONDS), *command(group[0], script)]
        job = subprocess.run(limited, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        if job.returncode:
            summary = f"the job ended with status {job.returncode}"
            return [{"verdict": "FAILED", "summary": summary} for _ in group]
        results = json.loads(path.read_text())
    return [
        {"verdict": verdict(case, result["figure"], quick), **result}
        for case, result in zip(group, results, strict=True)
    ]


def verdict(case: Case, figure: float, quick: bool) -> str:
    if quick and case.kind != "exact sums":
        return "ran"
    is_floor = TARGETS.get(case.kind, SHARE)[0] == ">="
    met = figure >= case.target if is_floor else figure <= case.target
    return "pass" if met else "MISS"


def row(case: Case, result: dict[str, Any]) -> str:
    sign, number = TARGETS.get(case.kind, SHARE)
    figure = number.format(result["figure"]) if "figure" in result else ""
    target = f"{sign} {number.format(case.target)}"
    cells = case.name, str(case.layout), case.model, result["summary"], figure, target
    return ROW.format(*cells, result["verdict"])


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": CORES,
        "python": platform.python_version(),
        **{package: version(package) for package in ("psvar", "numpy", "mpi4py")},
    }


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--turns", type=int, default=5, help="turns of each contender (5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .svg, .png or .pdf")
    parser.add_argument("--quick", action="store_true", help="one tiny turn, with no verdict")
    args = parser.parse_args()
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    for path in filter(None, (args.json, args.plot)):  # now, and not after an hour
        if not path.parent.is_dir() or path.is_dir():
            parser.error(f"cannot write {path}: name a file in a folder that exists")
    if args.plot and args.plot.suffix not in (".svg", ".png", ".pdf"):
        parser.error(f"--plot {args.plot} must end in .svg, .png or .pdf")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib, which the extra [benchmarks] brings")
    chosen: dict[str, Case] = {}
    for pattern in args.names or ["*"]:
        if not (names := fnmatch.filter(CASES, pattern)):
            parser.error(f"no case is named {pattern!r}; there are {', '.join(CASES)}")
        chosen.update({name: CASES[name] for name in names})
    jobs: dict[Hashable, list[Case]] = {}
    for case in chosen.values():
        jobs.setdefault(case.job, []).append(case.shrunk() if args.quick else case)

    print(ROW.format("case", "layout", "model", "measured", "figure", "target", "").rstrip())
    results = []
    for group in jobs.values():
        measured = measure(group, 1 if args.quick else args.turns, args.quick)
        for case, result in zip(group, measured, strict=True):
            print(row(case, result), flush=True)
            label = f"{case.layout}, {case.model}"
            results.append({**dataclasses.asdict(case), "label": label, **result})
    report = {"machine": machine(), "quick": args.quick, "cases": results}
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    if args.plot:
        from plot import draw

        try:
            draw(report).savefig(args.plot, dpi=150)
        except (OSError, ValueError) as error:
            parser.error(f"cannot draw {args.plot}: {error}")
    return int(any(result["verdict"] in ("MISS", "FAILED") for result in results))


if __name__ == "__main__":
    sys.exit(main())
