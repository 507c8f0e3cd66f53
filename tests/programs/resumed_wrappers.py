"""`resumed_wrappers.py FOLDER`: accelerate's loader and a sharded optimizer resume exactly."""

import sys

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import psvar
import psvar.torch

psvar.torch.init_process_group()

from accelerate import Accelerator  # noqa: E402


def train(name, until=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 2)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = Accelerator().prepare(DataLoader(torch.arange(24.0)[:, None], 2, shuffle=True))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    for step, x in enumerate(
        psvar.resumable(loader, f"{sys.argv[1]}/{name}", every=2, state=state)
    ):
        if step == until:
            break
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return model.weight.tolist(), model.bias.tolist()


train("broken", until=3)
assert train("broken") == train("unbroken")
