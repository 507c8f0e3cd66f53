"""The ranks' side of one job: `measure.py ORDER.pickle RESULTS.json`, started by run.py."""

import json
import pickle
import pkgutil
import sys
from pathlib import Path

from cases import FAMILIES
from mpi4py import MPI

import psvar

# By name, so that a job loads only the packages that it needs.
# By family: each takes all cases of the job, and returns their results.
JOINT_MEASURES = {
    "training": "ranks.measure_training:training",
    "stragglers": "ranks.measure_stragglers:stragglers",
    "simulated": "ranks.measure_simulated:simulated",
}
# By kind: each takes the job's one case.
MEASURES = {
    "sync": "ranks.measure_speed:sync",
    "allreduce": "ranks.measure_speed:allreduce",
    "average": "ranks.measure_speed:average",
    "gradients": "ranks.measure_gradients:gradients",
    "version copies": "ranks.measure_readers:copies",
    "version link": "ranks.measure_readers:link",
    "version changes": "ranks.measure_readers:few_changes",
    "counts": "ranks.measure_speed:counts",
    "readers": "ranks.measure_readers:readers",
    "tasks": "ranks.measure_readers:tasks",
    "constant": "ranks.measure_readers:constant",
    "link": "ranks.measure_speed:link",
    "copies": "ranks.measure_resources:copies",
    "pull": "ranks.measure_pull:pull",
    "idle": "ranks.measure_resources:idle",
    "memory": "ranks.measure_resources:memory",
    "flat memory": "ranks.measure_growth:flat_memory",
    "tenfold": "ranks.measure_growth:tenfold",
    "exact sums": "ranks.measure_growth:exact_sums",
    "overlap": "ranks.measure_overlap:overlap",
    "tracing": "ranks.measure_tracing:tracing",
    "loss": "ranks.measure_losses:loss",
    "surviving": "ranks.measure_losses:surviving",
    "save": "ranks.measure_checkpoints:save",
    "load": "ranks.measure_checkpoints:load",
    "read": "ranks.measure_checkpoints:load",
    "checkpoint memory": "ranks.measure_checkpoints:memory",
    "save pause": "ranks.measure_checkpoints:pause",
    "cut host": "ranks.measure_checkpoints:cut_host",
    "row speed": "ranks.measure_tables:speed",
    "by hand": "ranks.measure_arrays:by_hand",
    "row cost": "ranks.measure_tables:cost",
    "table memory": "ranks.measure_tables:memory",
    "bounded": "ranks.measure_embeddings:bounded",
    "key growth": "ranks.measure_embeddings:growth",
    "many tables": "ranks.measure_embeddings:many",
    "bags": "ranks.measure_bags:bags",
    "open bags": "ranks.measure_bags:open_bags",
}


def main(order: str, path: str) -> None:
    cases, turns = pickle.loads(Path(order).read_bytes())
    if family := FAMILIES.get(cases[0].kind):
        results = pkgutil.resolve_name(JOINT_MEASURES[family])(cases, turns)
    else:
        results = [pkgutil.resolve_name(MEASURES[case.kind])(case, turns) for case in cases]
    with psvar.init():
        compiled = psvar.stats()["compiled"]
    if compiled and cases[0].numpy_only:
        raise AssertionError("the C extension was not turned off")
    if MPI.COMM_WORLD.rank == 0:
        library = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
        facts = {"mpi": library, "compiled": compiled}
        Path(path).write_text(json.dumps([{**result, **facts} for result in results]))


if __name__ == "__main__":
    main(*sys.argv[1:])
