"""Times each call of `torch.distributed`, and a `fully_shard` step, on psvar's backend and on gloo.

    python benchmarks/collectives.py             2 ranks, on one host and on two
    python benchmarks/collectives.py --hosts 1

It needs torch, and for two hosts tests/testcluster. The status is 0 if all targets are met.
"""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from subprocess import PIPE

from limited import run_limited

HERE = Path(__file__).resolve().parent
TESTCLUSTER = HERE.parent / "tests" / "testcluster"


def target(case: str, hosts: int) -> float:
    """For gloo's time over psvar's."""
    return 1 if hosts > 1 else 1.3 if case.startswith("fully_shard") else 2


def measure(hosts: int, quick: bool) -> dict[str, dict[str, float]]:
    env = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "eth0" if hosts > 1 else "lo",
    }
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), env.get("PYTHONPATH")]))
    launch = f"{shlex.quote(sys.executable)} -m psvar run -n 2"
    script = f"-m ranks.measure_collectives {'--quick' * quick}"
    command = ["sh", "-c", f"exec {launch} {script}"]
    if hosts > 1:
        command = [str(TESTCLUSTER), "-n", "2", "--", "sh", "-c"]
        command.append(f"{launch} --hostfile $HOSTFILE --npernode 1 {script}")
    job = run_limited(command, 540, env=env, stdout=PIPE, text=True)
    job.check_returncode()
    results: dict[str, dict[str, float]] = json.loads(job.stdout.splitlines()[-1])
    return results


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--hosts", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    args, misses = parser.parse_args(), 0
    for hosts in args.hosts:
        load = os.getloadavg()[0]
        print(
            f"2 ranks on {hosts} host(s), with a load of {load:.1f} before. µs of psvar and gloo:"
        )
        for case, seconds in measure(hosts, args.quick).items():
            ours, theirs = seconds["psvar"] * 1e6, seconds["gloo"] * 1e6
            is_met = args.quick or theirs / ours >= target(case, hosts)
            verdict = "" if args.quick else "pass" if is_met else "MISS"
            print(f"  {case:<30} {ours:9,.0f} {theirs:9,.0f} {theirs / ours:6.2f}  {verdict}")
            misses += not is_met
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
