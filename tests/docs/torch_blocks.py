"""Runs the manual's blocks for PyTorch on two workers, which so import torch only once."""

import os
import sys
from types import SimpleNamespace as Fake

import torch
from blocks import block, execute
from torch.testing import assert_close

import psvar.torch
from psvar._cli.main import main as psvar_command

MODULES = {"psvar": psvar, "torch": torch}
sys.path.insert(0, os.getcwd())


def weights_of_one_process(text):
    """Those of a script that trains alone, on whole batches."""
    for ours, plain in [
        ("psvar.resumable(", "joined("),
        ("psvar.torch.average_gradients(model, weight=len(rows))", ""),
        ("psvar.torch.shard(model, optimizer)", ""),
    ]:
        text = text.replace(ours, plain)

    def joined(batches, *_, **__):
        return (torch.cat(psvar.allgather(torch.from_numpy(rows))) for rows in batches)

    weights = execute(text, joined=joined)["model"].state_dict()
    psvar.shutdown()
    return weights


class Distance(torch.nn.Module):
    """Its output is a loss, as the fragment on LocalSGD assumes."""

    def __init__(self, start):
        super().__init__()
        self.point = torch.nn.Parameter(torch.full((2,), float(start)))

    def forward(self, batch):
        return (self.point - batch).sum()


with block("# train_torch.py") as text:
    alone, names = weights_of_one_process(text), execute(text)
    assert_close(names["model"].state_dict(), alone, atol=1e-3, rtol=0)
    assert (names["model"](names["X"]) - names["y"]).square().mean() < 0.05

with block("# model.py") as text:
    assert "Model" in execute(text)

with block("# train_clicks.py") as text:
    alone = weights_of_one_process(text)
    execute(text.replace("epochs=2", "epochs=1"))
    psvar.shutdown()
    model = execute(text)["model"]  # resumes
    assert psvar.read_checkpoint("clicks").step == 80
    assert_close(psvar.torch.unshard(model).state_dict(), alone, atol=1e-3, rtol=0)
    rows = psvar.read_checkpoint("clicks").pull("users.weight", range(1000))
    assert (rows == model.users.table.pull()).all()

with block("psvar export") as text, psvar.init():
    assert psvar.worker_id() or not psvar_command(text.split()[1:])
    psvar.barrier()

with block("# serve.py") as text:
    likes, dislikes = execute(text.replace("print(", "chances = ("))["chances"]
    assert likes > 0.9 > 0.1 > dislikes

with block("EmbeddingCollection") as text, psvar.init():
    users, tags = torch.tensor([2**40, psvar.worker_id()]), torch.tensor([5, 6, 7])
    names = execute(text, **MODULES, users=users, tags=tags, offsets=torch.tensor([0, 2]))
    features, rows = names["features"], names["rows"]
    assert rows["user"].shape == rows["tags"].shape == (2, 64)
    model = torch.nn.ModuleList([features, head := torch.nn.Linear(64, 1)])
    head.load_state_dict(psvar.broadcast(head.state_dict()))
    optimizer = torch.optim.Adagrad(model.parameters())  # The page's loop works on.
    head(rows["user"] + rows["tags"]).sum().backward()
    psvar.torch.average_gradients(model, weight=2)
    optimizer.step()
    assert features["user"].table.keys().tolist() == [0, 1, 2**40]

with block("LocalSGD") as text, psvar.init():
    model = Distance(psvar.worker_id())
    optimizer = torch.optim.SGD(model.parameters(), 1 + 2 * psvar.worker_id())
    execute(text, **MODULES, model=model, optimizer=optimizer, batches=[0] * 60)
    assert model.point.tolist() == [-120, -120]
    assert psvar.stats()["steps"] == 2

# tests/programs/torch_trainers.py gives these two to the real trainers.
with block("class LightningTables") as text, psvar.init():
    callback = execute(text, **MODULES, L=Fake(Callback=object))["LightningTables"]()
    table, checkpoint = psvar.table("rows", (1,), init=3), {}
    callback.on_save_checkpoint(Fake(default_root_dir=".", global_step=5), None, checkpoint)
    table.push([0], [1])
    callback.on_load_checkpoint(None, None, checkpoint)
    assert table.pull(0) == 3

with block("class TrainerTables") as text, psvar.init():
    callback = execute(text, **MODULES, transformers=Fake(TrainerCallback=object))[
        "TrainerTables"
    ]()
    table, arguments = (
        psvar.table("rows", (1,), init=3),
        (Fake(output_dir="."), Fake(global_step=5)),
    )
    callback.on_save(*arguments, None)
    table.push([0], [1])
    callback.on_train_begin(*arguments, None)
    assert table.pull(0) == 3
