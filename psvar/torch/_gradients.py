"""Averages a model's gradients, so that the workers train as one process would."""

import numpy as np
import torch
from torch import nn

import psvar
from psvar._adapting import storage
from psvar.torch._models import differing, models, summary
from psvar.torch._table_module import TableModule
from psvar.torch._waiting_average import average_waiting
from psvar.torch._waiting_gradients import WaitingGradients, waiting_in


def average_gradients(model: nn.Module, *, weight: float = 1) -> None:
    """Replaces each parameter's gradient by its mean over the workers, as `psvar.average` would.

    Call it after the last backward pass of a step, and before clipping or unscaling. A missing
    gradient counts as zero, and stays None if all workers lack it.

    Args:
        model: Has the same parameters, with the same values, on every worker.
        weight: How much this worker counts, such as the size of its batch. With 0 it only gets the
            others' mean.

    >>> model = torch.nn.Linear(3, 1)
    >>> model(torch.ones(3)).backward()
    >>> psvar.torch.average_gradients(model)
    >>> model.bias.grad
    tensor([1.])
    """
    if not isinstance(model, nn.Module):
        raise psvar.UsageError(f"average_gradients takes a model, not a {type(model).__name__}.")
    anchors = {id(each._anchor) for each in model.modules() if isinstance(each, TableModule)}
    named = {name: each for name, each in model.named_parameters() if id(each) not in anchors}
    tables = waiting_in(model.parameters())
    # The servers average sharded rows anyway, and all workers need them only to clip.
    for each in tables:
        each.is_left_out = each.is_sharded and not isinstance(model, TableModule)
    waiting = [each for each in tables if not each.is_left_out]
    if (is_model := bool(named) or waiting != tables) and model not in models().averaged:
        _check_start(named)
        models().averaged.add(model)
    if waiting:
        average_waiting(waiting, weight)
    if is_model:
        _weigh_other_tables(waiting, weight)
    dense, sparse = _agree_on_gradients(named, weight) if named else ({}, {})
    if not (dense or sparse):
        return
    rows = _agree_on_rows(sparse, weight)
    for parameter in dense.values():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
    gradients = {name: parameter.grad for name, parameter in dense.items()}
    gradients |= {name: _values_of(sparse[name], rows[name], weight) for name in sparse}
    psvar.average(gradients, weight=weight, name="gradients", inplace=True)
    for name, parameter in sparse.items():
        parameter.grad = torch.sparse_coo_tensor(
            rows[name][None], gradients[name], parameter.shape,
            check_invariants=False, is_coalesced=True,
        )  # fmt: skip


def _weigh_other_tables(covered: list[WaitingGradients], weight: float) -> None:
    """The rows beside a model come from the same batch, so unequal weights hold for them too."""
    tables = [
        each
        for each in models().tables
        if each.anchor.requires_grad
        and not (each in covered or each.is_averaged or storage.sums(each.table))
    ]
    if not tables or psvar.num_workers() == 1:
        return
    weight = float(weight)
    mean, square = psvar.average((weight, weight**2), name="average_gradients")
    for each in tables if square > mean**2 * (1 + 1e-12) else ():
        if not weight:  # or a rule with momentum would move its rows
            each.discard()
        each.weighted_by, each.factor = weight, weight / mean


def _check_start(named: dict[str, nn.Parameter]) -> None:
    if psvar.num_workers() == 1 or not named:
        return
    own = {name: summary(each) for name, each in named.items()}
    found = set(differing(own, psvar.average(own, name="average_gradients")))
    shares = psvar.average(np.array([name in found for name in own]), name="average_gradients")
    if shares.any():
        raise psvar.UsageError(
            f"the workers' models differ, as in {list(own)[shares.argmax()]!r}, and equal "
            "gradients would keep them apart. Build them from one seed, with torch.manual_seed, "
            "or call model.load_state_dict(psvar.broadcast(model.state_dict()))."
        )


def _agree_on_gradients(
    named: dict[str, nn.Parameter], weight: float
) -> tuple[dict[str, nn.Parameter], dict[str, nn.Parameter]]:
    """The parameters of which a worker has a dense gradient, and those with only sparse rows."""
    kinds = [_kind(parameter.grad) if weight else None for parameter in named.values()]
    marks = np.array([[kind == "dense", kind == "rows"] for kind in kinds])
    shares, average = storage.average(marks, weight, "average_gradients", needs_all=True)
    dense, sparse = {}, {}
    for (name, parameter), (has_dense, has_rows) in zip(
        named.items(), shares.tolist(), strict=True
    ):
        if has_dense:
            dense[name] = parameter
        elif has_rows:
            sparse[name] = parameter
        elif average.has_weight:  # or this worker alone would step on a gradient that did not count
            parameter.grad = None
    return dense, sparse


def _kind(gradient: torch.Tensor | None) -> str | None:
    if gradient is None:
        return None
    return "rows" if gradient.is_sparse and gradient.sparse_dim() == 1 else "dense"


def _agree_on_rows(sparse: dict[str, nn.Parameter], weight: float) -> dict[str, torch.Tensor]:
    """The rows that any worker has. A sparse optimizer updates those even if they are zero."""
    marks = {}
    for name, parameter in sparse.items():
        marks[name] = torch.zeros(len(parameter), dtype=torch.float32, device=parameter.device)
        if weight and parameter.grad is not None:
            parameter.grad = parameter.grad.coalesce()
            marks[name][parameter.grad.indices()[0]] = 1
    if marks:
        psvar.average(marks, weight=weight, name="rows of gradients", inplace=True)
    return {name: each.nonzero()[:, 0] for name, each in marks.items()}


def _values_of(parameter: nn.Parameter, rows: torch.Tensor, weight: float) -> torch.Tensor:
    values = parameter.new_zeros(len(rows), *parameter.shape[1:])
    if weight and (gradient := parameter.grad) is not None:
        values[torch.searchsorted(rows, gradient.indices()[0])] = gradient.values().detach()
    return values
