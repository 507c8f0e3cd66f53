"""Trains a model with a table for so many steps, of two accumulated parts each, with clipping.

A table that is not persistent is saved by the callbacks of docs/reference/pytorch.md.
"""

import re
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.nn.functional import cross_entropy

import psvar

PAGE = Path(__file__).resolve().parents[2] / "docs" / "reference" / "pytorch.md"


def callbacks_for(model, name):
    [text] = re.findall(rf"```py\n(class {name}\(.*?)```", PAGE.read_text(), re.S)
    exec(text, names := {"L": L, "transformers": transformers, "psvar": psvar})
    return [] if model[0].persistent else [names[name]()]


def with_lightning(model, optimizer, examples, folder, steps, resumes):
    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, ids):
            return cross_entropy(model(ids), ids[:, 0] % 5)

        def configure_optimizers(self):
            return optimizer

    trainer = L.Trainer(
        accelerator="cpu", max_epochs=1 + resumes, accumulate_grad_batches=2,
        gradient_clip_val=0.05, use_distributed_sampler=False, logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        callbacks=callbacks_for(model, "LightningTables"), default_root_dir=folder,
    )  # fmt: skip
    own = examples[12 * (steps - 3) : 12 * steps][psvar.worker_id() :: psvar.num_workers()]
    path = folder / "last.ckpt"
    trainer.fit(Module(), torch.utils.data.DataLoader(own, 2), ckpt_path=path if resumes else None)
    trainer.save_checkpoint(path)


def with_hugging_face(model, optimizer, examples, folder, steps, resumes):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids):
            return {"loss": cross_entropy(model(ids), ids[:, 0] % 5)}

    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=2, gradient_accumulation_steps=2,
        max_grad_norm=0.05, save_steps=3, lr_scheduler_type="constant", use_cpu=True,
        train_sampling_strategy="sequential", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    transformers.Trainer(
        Module(), arguments, train_dataset=[{"ids": ids} for ids in examples],
        optimizers=(optimizer, None), callbacks=callbacks_for(model, "TrainerTables"),
    ).train(resume_from_checkpoint=resumes or None)  # fmt: skip
