"""Runs random programs against the oracle: `random_job.py SEED...`, on any number of ranks.

A seed picks the mode, the roles, the hosts, the data path and the program. In sync mode a
second program, of floats that don't add up exactly, must give the same bits in a rerun and on
the other data path. Worker 0 prints a line for each seed that passes; a failure names its seed.
"""

import logging
import os
import random
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psvar

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from random_programs import execute, generate, predict


@dataclass(frozen=True)
class Plan:
    seed: int
    mode: str
    staleness: int | None
    servers: int | None
    hosts: str
    shared_memory: bool
    thresholds: str | None  # None: those that users get, with variables large enough for them.

    @classmethod
    def from_seed(cls, seed, ranks):
        rng = random.Random(seed)
        mode = rng.choice(["sync", "sync", "stale", "async"])
        cuts = sorted(rng.sample(range(1, ranks), rng.randrange(ranks)))
        sizes = [end - start for start, end in zip([0, *cuts], [*cuts, ranks], strict=True)]
        return cls(
            seed,
            mode,
            staleness=rng.randrange(4) if mode == "stale" else None,
            servers=rng.randint(1, ranks // 2) if ranks > 1 and rng.random() < 0.4 else None,
            hosts=",".join(map(str, sizes)),
            shared_memory=rng.random() < 0.7,
            thresholds=rng.choice(
                ["256,128,256", "256,128,256", "1024,16,64", "512,512,4096", None]
            ),
        )

    def run(self, main):
        os.environ["PSVAR_PRETEND_HOSTS"] = self.hosts
        os.environ["PSVAR_SHARED_MEMORY"] = str(int(self.shared_memory))
        os.environ.pop("_PSVAR_SIZES", None)
        if self.thresholds:
            os.environ["_PSVAR_SIZES"] = self.thresholds
        options = {"mode": self.mode, "staleness": self.staleness, "servers": self.servers}
        return psvar.run(main, timeout=60, **options)

    def program(self, rough=False):
        workers, large = psvar.num_workers(), self.thresholds is None
        return generate(self.seed, workers, self.mode, self.staleness, large=large, rough=rough)


def dawdle():
    """Unseeded, so that no two runs have the same timing."""
    if random.random() < 0.03:
        time.sleep(0.002)


def check_against_oracle(plan):
    def main():
        program = plan.program()
        predictions = predict(program, psvar.worker_id())
        for value, bounds in zip(execute(program, dawdle), predictions, strict=True):
            bounds.check(value)
        return psvar.worker_id()

    return plan.run(main)


def check_same_bits(plan):
    def bits():
        return [value.tobytes() for value in execute(plan.program(rough=True), dawdle)]

    def compare(complaint):
        assert bits() == first, f"worker {psvar.worker_id()} got other bits {complaint}"

    first = plan.run(bits)
    plan.run(lambda: compare("in a rerun"))
    replace(plan, shared_memory=not plan.shared_memory).run(lambda: compare("on the other path"))


def main(seeds):
    logging.getLogger("psvar").setLevel(logging.ERROR)  # Programs leave changes unsynced.
    ranks = psvar.run(psvar.num_workers, servers=None)
    for seed in seeds:
        plan = Plan.from_seed(seed, ranks)
        try:
            worker = check_against_oracle(plan)
            if plan.mode == "sync":
                check_same_bits(plan)
        except Exception:
            print(f"FAILED on {ranks} ranks: {plan}", file=sys.stderr, flush=True)
            raise
        if worker == 0:
            print(f"ok {plan}", flush=True)


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]])
