"""An optimizer that syncs its model every few steps."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import psvar
from psvar._adapting import is_integer, storage
from psvar.optim import Optimizer
from psvar.torch._models import models
from psvar.torch._module import SharedModule, share
from psvar.torch._waiting_gradients import waiting_for


class LocalSGD(torch.optim.Optimizer):  # type: ignore[misc]
    """Wraps a torch optimizer, and syncs its model every few steps. End training with `flush()`.

    Args:
        optimizer: Takes the local steps. Its state stays on this worker.
        model: Is shared by this call.
        every: The local steps between two syncs.
        outer: One of `psvar.optim`, which the servers run on the workers' mean change. With
            `psvar.optim.SGD(0.7, momentum=0.9, nesterov=True)` that is DiLoCo.
        options: Those of `psvar.torch.share`.

    >>> model = torch.nn.Linear(3, 1)
    >>> optimizer = psvar.torch.LocalSGD(torch.optim.Adam(model.parameters()), model, every=4)
    >>> for batch in torch.randn(8, 16, 3):
    ...     optimizer.zero_grad()
    ...     model(batch).square().mean().backward()
    ...     optimizer.step()
    >>> optimizer.flush()
    >>> psvar.stats()["steps"]
    2
    """

    __module__ = "psvar.torch"
    # With this a GradScaler calls `step` after an overflow too, so that the step can be counted. It
    # sets the attributes `grad_scale` and `found_inf` for that call, and leaves the rest to it.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: nn.Module,
        every: int,
        *,
        outer: Optimizer | None = None,
        **options: Any,
    ) -> None:
        if not (isinstance(optimizer, torch.optim.Optimizer) and isinstance(model, nn.Module)):
            raise psvar.UsageError(
                "LocalSGD takes a torch optimizer and then its model, not a "
                f"{type(optimizer).__name__} and a {type(model).__name__}. A psvar optimizer "
                "goes in outer=."
            )
        if not (is_integer(every) and every >= 1):
            raise psvar.UsageError(f"every={every!r} is not valid. Pass a number of steps, from 1.")
        own = set(model.parameters())
        if any(each not in own for group in optimizer.param_groups for each in group["params"]):
            raise psvar.UsageError(
                "the optimizer has a parameter that is not in the model, and would never be "
                "synced. Put all its modules in one nn.ModuleDict, and pass that."
            )
        # Optimizer.__init__ is left out: the groups, state and hooks are those of `optimizer`.
        self._inner: torch.optim.Optimizer = optimizer
        self._every: int = int(every)
        self._steps: int = 0  # since the last sync
        self._weight: float = 0  # of those steps
        self._shared: SharedModule = share(model, optimizer=outer, **options)
        self._shared._wants_sgd = False
        self._is_stepping: bool = False
        optimizer.register_step_post_hook(self._note_step_of_inner)

    @property
    def shared(self) -> SharedModule:
        """What `psvar.torch.share` returned for the model."""
        return self._shared

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1) -> Any:
        """A local step, and a sync if one is due.

        A step that a `GradScaler` skips counts as one that has changed nothing.

        Args:
            closure: Is passed to the wrapped optimizer.
            weight: In sync mode, a worker counts in the mean by the sum of its steps' weights.

        >>> model = torch.nn.Linear(3, 1)
        >>> optimizer = psvar.torch.LocalSGD(torch.optim.Adam(model.parameters()), model, 4)
        >>> model(torch.randn(16, 3)).mean().backward()
        >>> optimizer.step(weight=16)
        >>> optimizer.flush()
        """
        self._is_stepping = True
        try:
            return self._step(closure, weight)
        except BaseException:
            # The scaler clears these only after a success, and would multiply the next scale in.
            for attribute in ("grad_scale", "found_inf"):
                self.__dict__.pop(attribute, None)
            raise
        finally:
            self._is_stepping = False

    def _step(self, closure: Callable[[], Any] | None, weight: float) -> Any:
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise psvar.UsageError(
                f"weight={weight!r} is not valid. Pass a finite number, 0 or more, such as the "
                "size of this worker's batch."
            )
        if (scale := self.__dict__.get("grad_scale")) is not None:
            self._unscale_gradients(scale)
        loss = None
        if not self.__dict__.get("found_inf"):
            loss = self._inner.step() if closure is None else self._inner.step(closure)
        self._count_step(float(weight))
        if self._steps >= self._every:
            self._shared.sync(weight=self._weight / self._steps)
            self._steps, self._weight = 0, 0.0
        return loss

    def _count_step(self, weight: float) -> None:
        self._drop_steps_that_are_gone()
        self._shared._note_local_step()
        self._steps += 1
        self._weight += weight

    def _note_step_of_inner(self, *_: object) -> None:
        """One that the script has asked of the wrapped optimizer is left for the next sync."""
        if self._is_stepping or self._shared not in models().shared:
            return
        self._count_step(1)
        if self._steps > self._every:
            raise psvar.UsageError(
                f"the optimizer within a LocalSGD has taken more than every={self._every} steps by "
                "itself, which sync nothing. Step the LocalSGD, and give that to a GradScaler."
            )

    def flush(self) -> None:
        """A barrier that syncs the steps that are left, after which all hold the same model.

        >>> model = torch.nn.Linear(3, 1)
        >>> optimizer = psvar.torch.LocalSGD(torch.optim.Adam(model.parameters()), model, 4)
        >>> optimizer.step()
        >>> optimizer.flush()
        """
        self._drop_steps_that_are_gone()
        if not self._steps:  # even a change of zero would make the outer optimizer take a step
            psvar.barrier()
            self._shared.pull()
            return
        if tables := [each.table for each in waiting_for(self) if each.is_in_lockstep]:
            # There each local step is one of the job's, and this sync must meet the others' next.
            storage.end_steps(tables[0], self._every - self._steps)
        is_weighted = self._shared._is_in_sync_mode and self._shared._options["reduce"] == "mean"
        weight = self._weight / (self._every if is_weighted else self._steps)
        self._shared.sync(weight=weight, barrier=True)
        self._steps, self._weight = 0, 0.0

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return dict(self._inner.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def _state_for_resuming(self) -> dict[str, Any]:
        """`psvar.resumable` saves the unsynced changes too, so the round goes on where it was."""
        self._drop_steps_that_are_gone()
        return self.state_dict() | {"round": [self._steps, self._weight]}

    def _resume_from(self, state: dict[str, Any]) -> None:
        self._steps, self._weight = state.pop("round", (0, 0.0))
        self._shared._pulls_due.clear()
        self.load_state_dict(state)

    def _unscale_gradients(self, scale: torch.Tensor) -> None:
        parameters = (each for group in self._inner.param_groups for each in group["params"])
        gradients = [each.grad for each in parameters if each.grad is not None]
        if any(gradient.dtype == torch.float16 for gradient in gradients):
            raise psvar.UsageError(
                "float16 gradients would underflow when they are unscaled. Keep the parameters in "
                "float32, and use torch.autocast."
            )
        factor = 1 / scale.item()
        with torch.no_grad():  # not detach(), through which a sparse gradient stays as it is
            for gradient in gradients:
                gradient.mul_(factor)

    def _drop_steps_that_are_gone(self) -> None:
        """After `psvar.load`, say, a new round begins."""
        if self._shared._is_pulled_since_local_step():
            self._steps, self._weight = 0, 0.0

    def __getattr__(self, attribute: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), attribute)

    def __reduce__(self) -> Any:
        raise psvar.UsageError("LocalSGD cannot be pickled or copied. Save its state_dict().")
