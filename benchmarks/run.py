"""Measures psvar beside what one would write by hand, and holds each figure against its target.

    python benchmarks/run.py                    every case
    python benchmarks/run.py large 'memory*'    some, by name
    python benchmarks/run.py --json out.json    with every sample, as data

The status is 0 if all targets are met. Use an idle machine; only ratios from one run count.
"""

import argparse
import dataclasses
import fnmatch
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cases
from table_cases import TABLE_CASES, TableCase

Case = cases.Case | TableCase
CASES: dict[str, Case] = {**cases.CASES, **TABLE_CASES}
# By kind: on which side of its target a figure must lie, and how both are written.
SPEED_UP, SLOW_DOWN, SHARE = (">=", "{:.2f}×"), ("<=", "{:.2f}×"), ("<=", "{:.1%}")
TARGETS = {"speed": SPEED_UP, "row speed": SPEED_UP, "row cost": SLOW_DOWN}
TARGETS |= {"save": SLOW_DOWN, "load": SLOW_DOWN, "overlap": (">=", "{:.1%}")}

HERE = Path(__file__).resolve().parent
TESTCLUSTER = HERE.parent / "tests" / "testcluster"
CORES = len(os.sched_getaffinity(0))
LIMIT_SECONDS = 600
ROW = "{:<25} {:<19} {:<12} {:<54} {:>7} {:>9}  {}"


def command(case: Case, script: list[str]) -> list[str]:
    layout = case.layout
    launch = [sys.executable, "-m", "psvar", "run"]
    if layout.hosts == 1:
        return [*launch, "-n", str(layout.ranks), *script]
    line = f'{shlex.join(launch)} --hostfile "$HOSTFILE" --npernode {layout.per_host}'
    rate = ["-r", layout.link] if layout.link else []
    cluster = [str(TESTCLUSTER), "-n", str(layout.hosts), *rate]
    return [*cluster, "--", "sh", "-c", f"{line} {shlex.join(script)}"]


def measure(case: Case, turns: int) -> dict[str, Any]:
    # Open MPI's own waits are many times quicker on a crowded host if they yield.
    env = {"OMPI_MCA_mpi_yield_when_idle": str(int(case.layout.ranks > CORES)), **os.environ}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        script = [str(HERE / "measure.py"), case.name, str(turns), str(path)]
        limited = ["timeout", "--kill-after=10", str(LIMIT_SECONDS), *command(case, script)]
        job = subprocess.run(limited, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        if job.returncode:
            return {"verdict": "FAILED", "summary": f"the job ended with status {job.returncode}"}
        result = json.loads(path.read_text())
    figure = result["figure"]
    is_floor = TARGETS.get(case.kind, SHARE)[0] == ">="
    met = figure >= case.target if is_floor else figure <= case.target
    return {"verdict": "pass" if met else "MISS", **result}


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
    args = parser.parse_args()
    if args.turns < 1:
        parser.error("--turns must be at least 1")
    chosen: dict[str, Case] = {}
    for pattern in args.names or ["*"]:
        if not (names := fnmatch.filter(CASES, pattern)):
            parser.error(f"no case is named {pattern!r}; there are {', '.join(CASES)}")
        chosen.update({name: CASES[name] for name in names})

    print(ROW.format("case", "layout", "model", "measured", "figure", "target", "").rstrip())
    results = []
    for case in chosen.values():
        result = measure(case, args.turns)
        print(row(case, result), flush=True)
        results.append({**dataclasses.asdict(case), **result})
    if args.json:
        args.json.write_text(json.dumps({"machine": machine(), "cases": results}, indent=2) + "\n")
    return int(any(result["verdict"] != "pass" for result in results))


if __name__ == "__main__":
    sys.exit(main())
