"""Tells the generated jobs that have some trait, to look for a bug where it can show."""

import random
from collections import Counter

from simulator.generate import generate
from simulator.model import Model


def seeds_of_jobs(*traits):
    for seed in range(20_000):
        job = generate(random.Random(seed))
        if all(trait(job) for trait in traits):
            yield seed


def mode(*modes):
    return lambda job: job.mode in modes


def op(*kinds):
    return lambda job: any(each.kind in kinds for program in job.programs for each in program)


def table(*kinds):
    return lambda job: any(each.table in kinds for each in job.variables.values())


def error(name):
    return lambda job: name in Model(job).errors


def deaths(job):
    return job.victims


def no_deaths(job):
    return not job.victims


def devices(job):
    return job.devices


def observers(job):
    return job.observers and job.mode == "sync"


def policy(job):
    return any(each.policy for each in job.variables.values())


def extremes(job):
    return any(each.is_extreme for each in job.variables.values())


def one_group(job):
    return job.sharing == (True,) and len(job.programs) > 1


def no_servers(job):
    return job.servers is None


def three_groups(job):
    return len(set(job.membership().group_of)) > 2


def row_pushed_by(workers, rule=False):
    """In one step, to a table of floats that has a rule or none."""

    def trait(job):
        model = Model(job)
        for name, pushes in model.pushes.items():
            variable = job.variables[name.partition("[")[0]]
            if "[" in name and "float" in variable.dtype and bool(variable.rule) == rule:
                pushers = Counter(
                    step for step, _ in {(p.step, p.worker) for p in pushes if p.amount}
                )
                if max(pushers.values(), default=0) >= workers:
                    return not model.errors
        return False

    return trait


def average_after_a_barrier(job):
    return len(job.programs) > 1 and any(phase for phase, _ in Model(job).averages)


def push_after_a_put(job):
    return any(op.kind == "push" and op.form == "put" for ops in job.programs for op in ops)


def steps_in_a_loop(job):
    return all([op.kind for op in ops[:9]].count("sync") > 2 for ops in job.programs)
