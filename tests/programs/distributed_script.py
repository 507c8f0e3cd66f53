"""A script for torchrun, which knows nothing of psvar. Its last rank ends it by being stuck."""

import datetime
import os
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group
from torch.distributed.device_mesh import init_device_mesh

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == (str(rank), str(size))


def show(what, group=None):
    dist.all_reduce(total := torch.tensor(1.0 + rank), group=group)
    runs_on = (group or dist.group.WORLD).name()
    print(f"{what}: called {dist.get_backend(group)}, on {runs_on}, sum {total:g}", flush=True)


init_process_group("gloo", init_method="tcp://127.0.0.1:1", rank=rank, world_size=size)
show("gloo")
show("a further group", dist.new_group(backend="gloo"))
dist.monitored_barrier()
destroy_process_group()

for backend in (None, "nccl", "cpu:gloo,cuda:nccl"):
    init_process_group(backend=backend)
    show(backend)
    destroy_process_group()

show("a mesh", init_device_mesh("cpu", (size,)).get_group())
destroy_process_group()

init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(f"alone: on {dist.group.WORLD.name()}", flush=True)
destroy_process_group()

# Only the choice is checked here: this torch may have no NCCL, and the test hides its cards.
for cards in ("same", "own"):
    card = mock.Mock(uuid=rank if cards == "own" else 0)
    with (
        mock.patch.object(dist, "is_nccl_available", lambda: True),
        mock.patch.object(dist.distributed_c10d, "is_nccl_available", lambda: False),
        mock.patch.object(torch.cuda, "device_count", lambda: 1),
        mock.patch.object(torch.cuda, "get_device_properties", lambda _, card=card: card),
    ):
        try:
            init_process_group("nccl")
        except RuntimeError as error:
            print(f"{cards} card: {error}", flush=True)
            dist.distributed_c10d._world.group_count = 0
        else:
            show(f"{cards} card")
            destroy_process_group()

# A backend of torch's own, in which nothing can interrupt a wait.
init_process_group(timeout=datetime.timedelta(seconds=float(sys.argv[1])))
own = dist.ProcessGroupGloo(dist.distributed_c10d._get_default_store(), rank, size)
dist.distributed_c10d._world.pg_map[own] = "gloo", None
if rank == size - 1:
    time.sleep(600)
own.barrier().wait()
