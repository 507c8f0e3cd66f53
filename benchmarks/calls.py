"""Times every public call, small and large, beside what a user would write without psvar.

    python benchmarks/calls.py                  2 ranks, on one host and on two
    python benchmarks/calls.py numpy --hosts 1 --only 'allreduce*'
    python benchmarks/calls.py loop --mode stale --traced

The peer is mpi4py or numpy, and gloo for `torch.distributed`. All take turns in one job, in an
order that varies. The ratio is the peer's time over psvar's, and the worst comes first. Two hosts
need tests/testcluster. The status is 0 if all targets are met.
"""

import argparse
import fnmatch
import json
import os
import shlex
import sys
from pathlib import Path
from subprocess import PIPE

from limited import run_limited

HERE = Path(__file__).resolve().parent
TESTCLUSTER = HERE.parent / "tests" / "testcluster"
FAMILIES = ["loop", "numpy", "tables", "job", "torch", "jax", "distributed"]
# On one host and on two, in sync mode. The first pattern that fits counts.
TARGETS = {
    "real loop, 1 KiB": (1, 2),
    "real loop, 1 MiB": (1.5, 1.5),
    "allreduce of two numbers": (1, 2),
    "broadcast numpy 1 KiB": (0.25, 0.6),
    "allgather numpy 1 KiB": (0.3, 0.7),
    "broadcast numpy 4 MiB": (1, 1),
    "allgather numpy 4 MiB": (1, 1),
    "barrier": (0.15, 0.7),
    "dist fully_shard step": (1.3, 1),
    "dist *": (2, 1),
}


def measure(hosts: int, args: argparse.Namespace) -> dict[str, list[float]]:
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "eth0" if hosts > 1 else "lo",
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    mode = ["--mode", args.mode, *["--staleness", "2"] * (args.mode == "stale")]
    launch = shlex.join([sys.executable, "-m", "psvar", "run", "-n", "2", *mode])
    launch += " --summary" * args.traced
    turns = 1 if args.quick else args.turns
    words = [args.only, str(turns), str(int(args.quick)), *(args.families or FAMILIES)]
    script = shlex.join(["-m", "ranks.measure_calls", *words])
    command = ["sh", "-c", f"exec {launch} {script}"]
    if hosts > 1:
        command = [str(TESTCLUSTER), "-n", "2", "--", "sh", "-c"]
        command.append(f"{launch} --hostfile $HOSTFILE --npernode 1 {script}")
    job = run_limited(command, 900, env=env, stdout=PIPE, stderr=PIPE, text=True)
    if job.returncode:
        sys.exit(f"{job.stderr}The job has ended with status {job.returncode}.")
    results: dict[str, list[float]] = json.loads(job.stdout.splitlines()[-1])
    return results


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="*", help=f"of {', '.join(FAMILIES)}")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="of the cases' names")
    parser.add_argument("--hosts", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--mode", choices=["sync", "stale", "async"], default="sync")
    parser.add_argument("--traced", action="store_true", help="with psvar run --summary")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=9, metavar="N")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    args, misses = parser.parse_args(), 0
    if unknown := set(args.families) - set(FAMILIES):
        parser.error(f"{min(unknown)} is no family")
    has_targets = args.mode == "sync" and not (args.quick or args.traced)
    for hosts in args.hosts:
        load = os.getloadavg()[0]
        print(f"2 ranks on {hosts} host(s), with a load of {load:.1f}. µs of psvar and its peer:")
        results = measure(hosts, args)
        for case, (ours, theirs) in sorted(results.items(), key=lambda row: row[1][1] / row[1][0]):
            ratio, verdict = theirs / ours, ""
            fitting = (pair for name, pair in TARGETS.items() if fnmatch.fnmatchcase(case, name))
            if has_targets and (pair := next(fitting, None)):
                verdict = f"{'pass' if ratio >= pair[hosts - 1] else 'MISS'} {pair[hosts - 1]}"
                misses += ratio < pair[hosts - 1]
            print(f"  {case:<42} {ours * 1e6:11,.1f} {theirs * 1e6:11,.1f} {ratio:7.3f}  {verdict}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
