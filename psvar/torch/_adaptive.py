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
# Rounds of one step in a row. One is no pattern, as `if step % 10 == 0: sync()` begins so, and a
# loop that has had longer ones may vary their length.
_AT_THE_START, _LATER = 2, 10

# By optimizer: its models' pulls at its last step, and how many more such rounds it may have.
_seen: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Any, *_: object) -> None:
    shared = [each for each in models().shared if each._wants_sgd]
    if not (shared and _is_adaptive(optimizer)) or models().are_averaged:
        return
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    if not (shared := [each for each in shared if each._has_any(parameters)]):
        return
    pulls = sum(each._pulls for each in shared)
    last, left = _seen.get(optimizer, (None, _AT_THE_START + 1))
    _seen[optimizer] = pulls, (left := _LATER if pulls == last else left - 1)
    if left <= 0:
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
