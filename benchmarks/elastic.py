"""What a job under `psvar run --elastic` loses when its processes and hosts are killed.

    python benchmarks/elastic.py                                     in about 12 minutes
    python benchmarks/elastic.py --mib 16 --seconds 24 --period 8    only shows that it runs

3 test hosts, each with a worker and a server, train a table twice for the same time. In the second
run a worker, a server and a whole host are killed in turn. The status is 0 if that run makes 90% of
the first one's steps, and each sample counts exactly once in both. The jobs' output goes to stderr.
Use an idle machine.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ranks import elastic_job

import psvar

TESTCLUSTER = Path(__file__).resolve().parent.parent / "tests" / "testcluster"
HOSTS = 3
TARGET = 0.9
LONGEST_WAIT = 300  # seconds, for the first step and for the last save


def sleep_until(when: float) -> None:
    time.sleep(max(when - time.time(), 0))


def kill(turn: int, folder: Path, down: float) -> str:
    kind, host = ("worker", "server", "host")[turn % 3], f"node{turn % HOSTS + 1}"
    if kind == "host":
        subprocess.run(["power-off", host], check=True)
        time.sleep(down)
        subprocess.run(["bring-back", host], check=True)
        return host
    # A host that is out, or has yet to start again, has left the ids of an earlier job.
    while not (pid := elastic_job.running(folder, host, kind)):
        time.sleep(0.1)
    os.kill(pid, signal.SIGKILL)
    return f"the {kind} on {host}"


def train(folder: Path, args: argparse.Namespace, kills: int) -> None:
    launch = [sys.executable, "-m", "psvar", "run", "--elastic", "--servers", "per-node"]
    launch += ["--hostfile", os.environ["HOSTFILE"], "--npernode", "2", elastic_job.__file__]
    starts, killed = folder / "starts", []
    words = [*launch, str(folder), str(args.mib), str(args.save_seconds)]
    with subprocess.Popen(words, stdout=sys.stderr) as job:
        try:
            deadline = time.time() + LONGEST_WAIT
            while not starts.exists() and job.poll() is None and time.time() < deadline:
                time.sleep(0.01)
            began = time.time()
            for turn in range(kills if starts.exists() else 0):
                sleep_until(began + (turn + 0.5) * args.period)
                killed.append((time.time(), kill(turn, folder, args.down)))
            sleep_until(began + args.seconds * starts.exists())
            job.send_signal(signal.SIGUSR1)
            status = job.wait(LONGEST_WAIT)
        finally:
            job.kill()
    if status != 75:
        sys.exit(f"The job ended with status {status}.")
    times = [float(line) for line in starts.read_text().split()]
    for when, victim in killed:
        pause = min((each - when for each in times if each > when), default=float("nan"))
        print(f"  {victim} killed at {when - began:.0f} s: the next step came after {pause:.1f} s")
    print(f"  {len(times)} start(s)")


def steps_and_miscounted(folder: Path, mib: int) -> tuple[int, int]:
    saved, rows = psvar.read_checkpoint(folder / "saved"), elastic_job.rows_in(mib)
    counts = np.zeros(rows, np.float32)
    with psvar.init():
        for batch in itertools.islice(elastic_job.batches(rows), saved.step):
            counts[batch] += 1
    blocks = np.array_split(np.arange(rows), -(-mib // 64))
    wrong = sum(np.count_nonzero(saved.pull("E", block)[:, 0] != counts[block]) for block in blocks)
    return saved.step, wrong


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--mib", type=int, default=2048, help="the table's size")
    parser.add_argument("--seconds", type=float, default=300, help="the length of each run")
    parser.add_argument("--period", type=float, default=60, help="seconds between two kills")
    parser.add_argument("--down", type=float, default=5, help="seconds until a host is back")
    parser.add_argument("--save-seconds", type=float, default=2, help="between two saves")
    parser.add_argument("--folder", help="where the checkpoints go (default: a temporary one)")
    args = parser.parse_args()
    if "CLUSTER_DIR" not in os.environ:
        os.execv(TESTCLUSTER, [TESTCLUSTER, "-n", str(HOSTS), "--", sys.executable, *sys.argv])
    results = []
    for name, kills in ("Undisturbed", 0), ("With kills", round(args.seconds / args.period)):
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            train(Path(folder), args, kills)
            results.append(steps_and_miscounted(Path(folder), args.mib))
        print("  {:,} steps, and {} samples that do not count exactly once".format(*results[-1]))
    share = results[1][0] / results[0][0]
    print(f"With kills it makes {share:.1%} of the steps. The target is {TARGET:.0%}.")
    return int(share < TARGET or any(wrong for _, wrong in results))


if __name__ == "__main__":
    sys.exit(main())
