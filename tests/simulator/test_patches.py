"""The generated jobs, with variables that are long enough, and sparse enough, for patches."""

import dataclasses
import itertools
import random
from collections import Counter

import pytest

from psvar._data import patches
from psvar._data.chunk_sums import ChunkSum
from psvar._data.versions import Versions
from psvar._protocol.options import Sizes
from simulator import schedules
from simulator.generate import generate
from simulator.hints import catch


def generate_sparse(rng):
    job = generate(rng)
    variables = {
        name: each if each.table else each._replace(size=16 * each.size, is_sparse=True)
        for name, each in job.variables.items()
    }
    sizes = Sizes(*(16 * size for size in job.sizes))
    return dataclasses.replace(job, variables=variables, sizes=sizes)


def seeds(is_wanted, count):
    found = (seed for seed in range(5000) if is_wanted(generate(random.Random(seed))))
    return itertools.islice(found, count)


def crosses_hosts(job):
    return len(job.hosts) > 1 and not job.victims


def publishes(job):
    calls = [op for ops in job.programs + job.observers for op in ops if op.topic == "x"]
    return crosses_hosts(job) and sum(op.kind == "latest" for op in calls) > 3


@pytest.fixture(autouse=True)
def sparse_jobs(monkeypatch):
    monkeypatch.setattr(schedules, "generate", generate_sparse)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_patches_with_and_without_a_base_give_the_right_values(monkeypatch, mode):
    read, by_base = patches.read, Counter()
    monkeypatch.setattr(patches, "read", lambda *args: by_base.update([args[2]]) or read(*args))
    for seed in seeds(lambda job: crosses_hosts(job) and job.mode == mode, 12):
        schedules.run_seed(seed)
    assert by_base[True] > 0 < by_base[False]


def test_a_patch_against_the_wrong_base_is_caught(monkeypatch):
    def messages(chunk_sum, shipped=ChunkSum.messages):
        if chunk_sum.fills and chunk_sum.route.parent is None:
            chunk_sum.spare[: len(chunk_sum.result)] = chunk_sum.result
        return shipped(chunk_sum)

    monkeypatch.setattr(ChunkSum, "messages", messages)
    wanted = seeds(lambda job: crosses_hosts(job) and job.mode == "sync", 100)
    catch("a patch against the wrong base", "exactly the earlier pushes", wanted)


def test_a_version_that_lacks_its_base_is_caught(monkeypatch):
    monkeypatch.setattr(Versions, "_copy_base", lambda *_: None)
    catch("a version that lacks its base", "is mixed", seeds(publishes, 40))
