"""Follows torch's optimizers, clipping and loss scaling, for the gradients of tables.

Only optimizers have hooks, so the others are wrapped. Nothing changes for a model with no table.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as register_post_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook as register_pre_hook

import psvar
from psvar.torch._models import models
from psvar.torch._rates import count_steps
from psvar.torch._waiting_average import average_waiting
from psvar.torch._waiting_gradients import Anchor, WaitingGradients, send, waiting_for, waiting_in


class Backward:
    is_scaled = False  # whether the pass under way is that of a loss that a GradScaler has scaled


def install() -> None:
    """Also at each lookup, as a script may import accelerate late."""
    _install_in_torch()
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        _install_in_accelerate(accelerator)


@functools.cache
def _install_in_accelerate(accelerator: Any) -> None:
    """It takes the norm by itself, also for Hugging Face's Trainer."""

    def clip(shipped: Callable[..., Any], own: object, *args: Any, **options: Any) -> Any:
        return _clip(functools.partial(shipped, own), *args, **options)

    accelerator.clip_grad_norm_ = _around(accelerator.clip_grad_norm_, clip)


@functools.cache
def _install_in_torch() -> None:
    register_pre_hook(_before_step)
    register_post_hook(_after_step)
    base = torch.optim.Optimizer
    base.add_param_group = _around(base.add_param_group, _add_group)
    for name in ("kaiming_normal_", "kaiming_uniform_", "orthogonal_", "sparse_"):
        setattr(torch.nn.init, name, _around(getattr(torch.nn.init, name), _init))
    scaler = torch.amp.GradScaler
    scaler.scale = _around(scaler.scale, _scale)
    scaler._unscale_grads_ = _around(scaler._unscale_grads_, _unscale)
    scaler.step = _around(scaler.step, _step)
    # A script may have imported these by name already, so they are changed within their decorator.
    for clip in (torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_):
        for cell in clip.__closure__ or ():
            if cell.cell_contents is getattr(clip, "__wrapped__", None):
                cell.cell_contents = _around(clip.__wrapped__, _clip)


def _around(shipped: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(shipped)(lambda *args, **options: wrapper(shipped, *args, **options))


def _judged_together(tables: list[WaitingGradients], is_local: bool) -> list[WaitingGradients]:
    """Those on whose norm and overflow the workers must agree."""
    if not tables or psvar.num_workers() == 1:
        return []
    are_averaged = models().are_averaged
    trained = (each for each in tables if each.anchor.requires_grad)
    return [each for each in trained if are_averaged or (each.is_in_lockstep and not is_local)]


# Optimizers


def _before_step(optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if not (tables := models().tables):
        return None
    earlier = {each: each.stepped for each in waiting_for(optimizer)}
    closure: Callable[[], Any] | None = options.get("closure", (*arguments, None)[1])

    def finish_gradients() -> Any:
        loss = closure and closure()
        for waiting in tables:
            waiting.check_own_changes()
            if waiting in earlier:
                waiting.set_aside(optimizer, earlier[waiting])
            else:
                waiting.note_other_step()
        return loss

    if closure is None:
        return finish_gradients()
    if "closure" in options:
        return arguments, options | {"closure": finish_gradients}
    return (arguments[0], finish_gradients, *arguments[2:]), options


def _after_step(*_: object) -> None:
    count_steps(due := [each for each in models().tables if each.is_due])
    send(due)


def _add_group(shipped: Callable[..., Any], optimizer: Any, *args: Any, **options: Any) -> None:
    """Only here is its rate known, before any scheduler has changed it."""
    place = len(optimizer.param_groups)
    shipped(optimizer, *args, **options)
    for each in optimizer.param_groups[place]["params"]:
        if isinstance(each, Anchor):
            each.waiting.rate.join(optimizer, place)


def _init(shipped: Callable[..., Any], tensor: Any, *args: Any, **options: Any) -> Any:
    """These would pass over a parameter of no elements."""
    return tensor.refuse_init() if isinstance(tensor, Anchor) else shipped(tensor, *args, **options)


# Clipping


def _clip(shipped: Callable[..., Any], parameters: Any, *args: Any, **options: Any) -> Any:
    if isinstance(parameters, torch.Tensor):
        parameters = [parameters]
    given = list(parameters)
    if tables := [each for each in waiting_in(given) if not each.is_averaged]:
        # A shared model's gradients are each worker's own, and so is the norm.
        is_local = any(shared._has_any(given) for shared in models().shared)
        if tables := _judged_together(tables, is_local):
            average_waiting(tables, tables[0].factor, as_applied=True)
    return shipped(given or parameters, *args, **options)


# A GradScaler


def _scale(shipped: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    """It leaves no mark on the gradients, so the scaled loss tells when its backward pass runs."""

    def begin(_: torch.Tensor) -> None:
        Backward.is_scaled = True
        end = functools.partial(setattr, Backward, "is_scaled", False)
        torch.autograd.Variable._execution_engine.queue_callback(end)

    scaled = shipped(scaler, outputs)
    for each in scaled if isinstance(scaled, list | tuple) else [scaled]:
        if scaler.is_enabled() and getattr(each, "requires_grad", False):
            each.register_hook(begin)
    return scaled


def _unscale(shipped: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any) -> Any:
    """Returns, for each device, whether it has an overflow."""
    found, tables = shipped(scaler, optimizer, *args), waiting_for(optimizer)
    if _judged_together(tables, is_local=False):
        own = float(any(each.item() for each in found.values()))
        has_overflow = psvar.average(own, name="a GradScaler's overflow") > 0
        found[args[1].device] = torch.full_like(args[1], has_overflow)
    for waiting in tables:
        waiting.note_unscaled()
    return found


def _step(shipped: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **more: Any) -> Any:
    """A scaler that skips a step tells nobody."""
    judged = waiting_for(optimizer)
    with contextlib.ExitStack() as stack:
        for waiting in judged:
            waiting.is_judged = True
            stack.callback(setattr, waiting, "is_judged", False)
        result = shipped(scaler, optimizer, *args, **more)
    for waiting in judged:
        waiting.discard()
    return result
