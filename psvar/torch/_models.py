"""What is done with a job's models: which are shared, and which have their gradients averaged."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import psvar
from psvar._adapting import live_job
from psvar.torch._memory import Array


@dataclass
class Models:
    shared: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)  # SharedModules
    averaged: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    tables: list[Any] = field(default_factory=list)  # WaitingGradients, in order

    @property
    def are_averaged(self) -> bool:
        """Whether several workers keep their dense parameters alike by averaging the gradients."""
        group = torch.distributed
        if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
            return True
        return bool(self.averaged) and psvar.num_workers() > 1


_by_job: weakref.WeakKeyDictionary[object, Models] = weakref.WeakKeyDictionary()


def models() -> Models:
    """Those of the current job, and none if it has ended."""
    job = live_job()
    return _by_job.setdefault(job, Models()) if job else Models()


def summary(tensor: torch.Tensor) -> Array:
    """A sum and a norm, by which workers can compare a tensor that stays on its device."""
    total = torch.zeros(2, dtype=torch.float64)
    for block in tensor.detach().reshape(-1).split(1 << 22):
        real = (torch.view_as_real(block) if block.is_complex() else block).float()
        real = real.nan_to_num(nan=0, posinf=1, neginf=-1)
        total += torch.stack([real.sum(), real.norm()]).cpu()
    array: Array = total.numpy()
    return array


def differing(own: dict[str, Array], means: dict[str, Array]) -> Iterable[str]:
    """The names whose summaries differ from the workers' mean by more than rounding."""
    return (name for name in own if (abs(own[name] - means[name]) > 1e-4 * means[name][1]).any())
