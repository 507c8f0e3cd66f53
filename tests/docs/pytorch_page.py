"""Runs the blocks of docs/pytorch.md on two workers, which so import torch only once."""

from types import SimpleNamespace as Fake

import torch
from page_job import block, execute
from torch.testing import assert_close

import psvar.torch

MODULES = {"psvar": psvar, "torch": torch}


class Distance(torch.nn.Module):
    """Its output is a loss, as the fragment on LocalSGD assumes."""

    def __init__(self, start):
        super().__init__()
        self.point = torch.nn.Parameter(torch.full((2,), float(start)))

    def forward(self, batch):
        return (self.point - batch).square().sum()


def count_a_step(model):
    with torch.no_grad():
        model.point += 2 * psvar.worker_id()  # 1 on average
    psvar.sync()


def diloco_by_hand(rounds):
    """What two workers should reach, by torch's optimizers alone. Their batches are 1 and 2."""
    merged, models = Distance(0), [Distance(0), Distance(0)]
    outer = torch.optim.SGD(merged.parameters(), 0.7, momentum=0.9, nesterov=True)
    adams = [torch.optim.AdamW(model.parameters(), lr=1e-3) for model in models]
    for steps in rounds:
        for batch, model, adam in zip((1, 2), models, adams, strict=True):
            model.load_state_dict(merged.state_dict())
            for _ in range(steps):
                adam.zero_grad()
                model(batch).backward()
                adam.step()
        merged.point.grad = (merged.point - (models[0].point + models[1].point) / 2).detach()
        outer.step()
    return merged.point


with block('"run1"') as text:
    text = text.replace("...", "count_a_step(model)")
    for start, total in [(0, 501), (-7, 502)]:  # The second job resumes.
        with psvar.init():
            model = Distance(start)
            model.frozen = torch.nn.Parameter(torch.tensor(start), requires_grad=False)
            given = {"total": total, "count_a_step": count_a_step}
            optimizer = torch.optim.SGD(model.parameters())
            execute(text, **MODULES, model=model, optimizer=optimizer, **given)
            assert (model.point.tolist(), model.frozen) == ([total, total], 0)

with block("# in any mode") as text, psvar.init():
    model = Distance(8 * psvar.worker_id())
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    execute(text, **MODULES, model=model, optimizer=optimizer, batches=[8 * psvar.worker_id()] * 2)
    assert model.point.tolist() == [3, 3]  # each step goes half the way to the mean batch

with block("LocalSGD") as text, psvar.init():
    model = Distance(psvar.worker_id())
    execute(text, **MODULES, model=model, batches=[psvar.worker_id() + 1] * 60)
    assert_close(model.point, diloco_by_hand(rounds=[50, 10]))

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

with block("psvar.torch.shard(") as text, psvar.init():
    model = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False)
    names = execute(text, **MODULES, model=model, batches=[torch.tensor(psvar.worker_id())])
    assert_close(names["plain"].weight[:, 0], torch.tensor([-0.1, -0.1, 0]))

with block("EmbeddingCollection") as text, psvar.init():
    users = torch.tensor([2**40, psvar.worker_id()])
    batch = users, torch.tensor([5, 6, 7]), torch.tensor([0, 2]), torch.tensor([1.0, 0.0])
    names = execute(text, **MODULES, batches=[batch] * 20)
    assert names["scores"][0] > 1 > -1 > names["scores"][1]
    assert psvar.stats()["steps"] == 20
    assert names["features"]["user"].table.keys().tolist() == [0, 1, 2**40]

with block("psvar.torch.device()") as text, psvar.init():  # The test hides any GPU.
    model = Distance(5 + psvar.worker_id())
    assert execute(text, **MODULES, model=model)["device"] == torch.device("cpu")
    count_a_step(model)
    assert model.point.tolist() == [6, 6]

with block("import psvar.torch") as text:  # A whole script with its own check. It must come last.
    execute(text)
