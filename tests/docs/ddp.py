"""The ddp.py of the manual, which knows nothing of psvar."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([1.0 + 2 * dist.get_rank()])).backward()
if dist.get_rank() == 0:
    print(dist.get_world_size(), model.module.weight.grad.item())
dist.destroy_process_group()
