"""The learning rate that a table's pushes carry, which follows a torch optimizer's."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

import psvar
from psvar import optim
from psvar._adapting import storage

_SETTINGS: dict[type, tuple[Any, ...]] = {
    torch.optim.SGD: (optim.SGD, "momentum", "nesterov", "weight_decay", "dampening"),
    torch.optim.Adagrad: (optim.Adagrad, "weight_decay", "initial_accumulator_value", "eps"),
    torch.optim.SparseAdam: (optim._SparseAdam, "betas", "eps"),
    torch.optim.Adam: (optim.Adam, "betas", "eps", "weight_decay", "amsgrad"),
    torch.optim.AdamW: (optim.AdamW, "betas", "eps", "weight_decay", "amsgrad"),
}


def rule_of(optimizer: Any, group: dict[str, Any], name: str) -> optim.Optimizer:
    """The servers' twin of a torch optimizer, without what the rate carries."""
    if type(optimizer) not in _SETTINGS or group.get("maximize"):
        raise psvar.UsageError(
            f"the servers have no rule like this {type(optimizer).__name__}, for {name!r}. They "
            f"have torch's {', '.join(kind.__name__ for kind in _SETTINGS)}, without maximize. "
            "Give the embeddings one of those, and the rest an optimizer of its own."
        )
    kind, *settings = _SETTINGS[type(optimizer)]
    kind = optim.AdamW if group.get("decoupled_weight_decay") else kind
    values = {each: np.asarray(group[each]).tolist() for each in settings}
    rule: optim.Optimizer = kind(float(group.get("initial_lr", group["lr"])), **values)
    return rule


class ScaledRate:
    """A table's own constant rate keeps its ratio to that of the group that has its parameter."""

    def __init__(self, table: psvar.Table, anchor: torch.Tensor) -> None:
        self._table, self._anchor = table, anchor
        self._groups: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()
        self._last: weakref.ref[Any] | None = None

    def join(self, optimizer: Any, place: int) -> None:
        """That group of the optimizer has just taken the parameter."""
        lr = optimizer.param_groups[place].get("lr")
        self._groups[optimizer] = place, lr if lr is None else float(lr)
        self._last = weakref.ref(optimizer)

    def note_step(self, optimizer: Any) -> None:
        if optimizer in self._groups:
            self._last = weakref.ref(optimizer)

    def now(self) -> float | None:
        """None stands for the table's own."""
        optimizer, group = self._followed()
        if not optimizer or (first := self._groups[optimizer][1]) is None:
            return None
        if (lr := float(group["lr"])) == first or not (own := storage.constant_rate(self._table)):
            return None
        # As under OneCycleLR, which ignores the first rate. The rows' might grow a hundredfold.
        if own != first and lr > first * (1 + 1e-6):
            raise psvar.UsageError(
                f"the rate of table {self._table.name!r} follows that of its torch optimizer by "
                f"their ratio, but that was made with lr={first:g}, and now has {lr:g}. Make it "
                "with its highest rate, or fix the rows' with psvar.set_learning_rate."
            )
        return lr if own == first else own * lr / first

    def _followed(self) -> tuple[Any, dict[str, Any]]:
        optimizer = self._last and self._last()
        return optimizer, optimizer.param_groups[self._groups[optimizer][0]] if optimizer else {}


class FollowedRate(ScaledRate):
    """That of a sharded module is the optimizer's own, with what depends on its count of steps."""

    _checked: list[Any] | None = None  # the last settings that were found to be the servers'

    def note_step(self, optimizer: Any) -> None:
        super().note_step(optimizer)
        (optimizer, group), name = self._followed(), self._table.name
        if not optimizer:
            return
        if optimizer.state.get(self._anchor, {}).keys() - {"step"}:
            raise psvar.UsageError(
                f"the optimizer has loaded a state for {name!r}, which is now a table, and would "
                "not get it. Load a plain model's optimizer before psvar.torch.shard."
            )
        if storage.constant_rate(self._table) is None:
            raise psvar.UsageError(
                f"psvar.set_learning_rate has reached {name!r}, which follows its torch optimizer. "
                "Set that one's rate, and name the targets of set_learning_rate."
            )
        settings = [type(optimizer), *(v for k, v in group.items() if k not in ("lr", "params"))]
        if settings != self._checked:
            own, now = storage.rule(self._table), rule_of(optimizer, group, name)
            if type(now) is not type(own) or _without_rate(now) != _without_rate(own):
                raise psvar.UsageError(
                    f"the optimizer of {name!r} has become {now}, but its servers have {own}. Only "
                    "the rate may change: give OneCycleLR or CyclicLR cycle_momentum=False."
                )
            self._checked = settings

    @property
    def counts_steps(self) -> bool:
        optimizer, group = self._followed()
        return isinstance(optimizer, torch.optim.SparseAdam) or bool(group.get("lr_decay"))

    def count_step(self) -> None:
        """It lies where torch keeps it, and so is saved with the optimizer."""
        state = self._followed()[0].state[self._anchor]
        state["step"] = state.get("step", 0) + 1

    def now(self) -> float | None:
        optimizer, group = self._followed()
        if not self.counts_steps:
            return float(group["lr"]) if optimizer else None
        step = max(int(optimizer.state.get(self._anchor, {}).get("step", 0)), 1)
        lr = float(group["lr"])
        if "lr_decay" in group:
            return lr / (1 + (step - 1) * float(group["lr_decay"]))
        beta1, beta2 = map(float, group["betas"])
        return lr * math.sqrt(1 - beta2**step) / (1 - beta1**step)


def count_steps(tables: Sequence[Any]) -> None:
    """After an optimizer's step. As in torch, one in which no worker has a gradient is none."""
    if counted := [each for each in tables if each.is_sharded and each.rate.counts_steps]:
        are_used = np.array([bool(each.stepped) for each in counted], float)
        if psvar.num_workers() > 1 and counted[0].is_in_lockstep:
            are_used = storage.average(are_used, 1, "a step of sharded rows")[0]
        for place in np.flatnonzero(are_used):
            counted[place].rate.count_step()


def _without_rate(rule: Any) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in vars(rule).items() if name != "lr"}
