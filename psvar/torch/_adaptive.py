"""Refuses Adam and its kin on a shared model that syncs after every step.

Each worker would scale its own gradient, and the mean of those steps has another fixed point than
the loss of all the data. With several steps between syncs that is local SGD, and meant so.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import psvar
from psvar.torch._models import models

_LINEAR = torch.optim.SGD, torch.optim.ASGD
# One is no pattern: `if step % 10 == 0: sync()` begins so.
_ROUNDS_OF_ONE_STEP = 2

# By optimizer: its models' pulls at each of its steps so far, or None once it is cleared.
_pulls: weakref.WeakKeyDictionary[Any, list[int] | None] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, *_: object) -> None:
    if (earlier := _pulls.get(optimizer, [])) is None or not _is_adaptive(optimizer):
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    shared = [each for each in models().shared if each._wants_sgd and each._has_any(parameters)]
    if not shared:
        return
    pulls = sum(each._pulls for each in shared)
    if earlier[-1:] == [pulls] or models().are_averaged:
        _pulls[optimizer] = None
    elif len(earlier) < _ROUNDS_OF_ONE_STEP:
        _pulls[optimizer] = [*earlier, pulls]
    else:
        raise psvar.UsageError(
            f"{type(optimizer).__name__} runs on each worker's own gradient of a shared model, "
            "which is synced after every step. That trains a worse model than one process would. "
            "In place of share and sync, call psvar.torch.average_gradients(model) before each "
            "step. To average the weights all the same, use LocalSGD(optimizer, model, every=1)."
        )


def _is_adaptive(optimizer: Any) -> bool:
    """torch's own but SGD, and those of other packages that have Adam's settings."""
    bases = set(type(optimizer).__mro__) - {torch.optim.Optimizer}
    is_torchs = any(each.__module__.startswith("torch.optim.") for each in bases)
    return (is_torchs or "betas" in optimizer.defaults) and not isinstance(optimizer, _LINEAR)
