"""Turns the embeddings of an existing model into tables, and back."""

import copy
import functools
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

import psvar
from psvar import optim
from psvar._adapting import is_integer, storage
from psvar.torch import _row_state
from psvar.torch._embedding import Embedding
from psvar.torch._embedding_bag import EmbeddingBag
from psvar.torch._memory import FLOATS, as_array, as_tensor
from psvar.torch._rates import FollowedRate, rule_of
from psvar.torch._table_module import TableModule
from psvar.torch._waiting_gradients import WaitingGradients

Model = TypeVar("Model", bound=nn.Module)

# What torch's optimizers keep for a parameter, in the order of their twins' state.
_STATES = "momentum_buffer", "sum", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


@functools.cache
def _sharded_class(plain: type) -> type:
    """A subclass keeps its own methods, and its `super().forward` reaches the table."""
    is_bag = issubclass(plain, nn.EmbeddingBag)
    bases = (EmbeddingBag, nn.EmbeddingBag) if is_bag else (Embedding, nn.Embedding)
    # DDP would await a sparse gradient for the anchor.
    own = {"_plain": plain, "sparse": property(lambda _: False)}
    return type(f"Sharded{plain.__name__}", bases if plain in bases else (plain, *bases), own)


def shard(
    model: Model,
    optimizer: torch.optim.Optimizer,
    name: str | None = None,
    *,
    min_rows: int = 0,
    lazy: bool = False,
) -> Model:
    """Turns the model's `nn.Embedding`s and `nn.EmbeddingBag`s into tables, in place.

    They start with worker 0's weights, or with torch's distribution if they are on the meta device.
    Their rows follow the optimizer's rule, settings and learning rate, on the mean of the workers'
    gradients. The other parameters still need `average_gradients`, DDP or `share`.

    Args:
        model: Is returned. Initialise it before this call, and wrap it afterwards.
        optimizer: Torch's SGD, Adagrad, SparseAdam, Adam or AdamW, with the embeddings' weights.
        name: Goes in front of the tables' names, which are those of `state_dict()`.
        min_rows: Smaller embeddings stay as they are.
        lazy: Allows momentum, Adam and weight decay, which then move only the rows of a batch.

    >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 8), torch.nn.Linear(8, 1))
    >>> optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    >>> psvar.torch.shard(model, optimizer)[0].table.name
    '0.weight'
    """
    if not isinstance(model, nn.Module) or not isinstance(optimizer, torch.optim.Optimizer):
        raise psvar.UsageError(
            "shard takes a model, and then the torch optimizer that trains its embeddings, not "
            f"{type(model).__name__} and {type(optimizer).__name__}."
        )
    if not (is_integer(min_rows) and min_rows >= 0 and (name is None or isinstance(name, str))):
        raise psvar.UsageError(
            "shard takes a string as name, and an integer from 0 as min_rows, not "
            f"name={name!r} and min_rows={min_rows!r}."
        )
    places = {
        each: (group, place)
        for group, settings in enumerate(optimizer.param_groups)
        for place, each in enumerate(settings["params"])
    }
    plans = []
    for weight, (path, modules) in _embeddings(model, min_rows).items():
        label = f"{name}.{path}" if name else path
        if storage.is_declared(label):
            raise psvar.UsageError(
                f"{label!r} is already declared. Shard a model before you share it, and give a "
                "second model a name= of its own."
            )
        group = optimizer.param_groups[places[weight][0]] if weight in places else None
        plans.append((weight, label, modules, _rule(optimizer, group, weight, label, lazy)))
    real = next((each.device for each in model.parameters() if not each.is_meta), "cpu")
    for weight, label, modules, rule in plans:
        table = _declare(weight, label, rule, modules[0].padding_idx)
        if rule:
            _carry_state(table, weight, rule, optimizer.state.get(weight, {}))
        device = real if weight.is_meta else weight.device
        waiting = WaitingGradients(table, weight.dtype, device, "optimizer", FollowedRate)
        anchor = waiting.anchor.requires_grad_(weight.requires_grad)
        for module in modules:
            del module.weight
            module.__class__ = _sharded_class(module.__class__)
            module._attach(waiting)
        if weight in places:
            group, place = places[weight]
            optimizer.param_groups[group]["params"][place] = anchor
            if (step := optimizer.state.pop(weight, {}).get("step")) is not None:
                optimizer.state[anchor]["step"] = step
            waiting.rate.join(optimizer, group)
    return model


def _embeddings(model: nn.Module, min_rows: int) -> dict[nn.Parameter, tuple[str, list[Any]]]:
    """Each weight's name, and the modules that have it."""
    found: dict[nn.Parameter, tuple[str, list[Any]]] = {}
    others: dict[nn.Parameter, str] = {}
    for prefix, module in model.named_modules():
        path = f"{prefix}.weight" if prefix else "weight"
        is_plain = isinstance(module, nn.Embedding | nn.EmbeddingBag) and not isinstance(
            module, TableModule
        )
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise psvar.UsageError("shard the model before you wrap it in DistributedDataParallel.")
        if not (is_plain and module.num_embeddings >= min_rows):
            others |= {each: its for its, each in module.named_parameters(prefix, recurse=False)}
            continue
        weight = module._parameters.get("weight")
        if module.max_norm is not None or module.scale_grad_by_freq:
            option = "scale_grad_by_freq" if module.max_norm is None else "max_norm"
            raise _unfit(path, f"has {option}, which tables lack. Remove that")
        if type(weight) is not nn.Parameter:
            raise _unfit(
                path, "is not a plain parameter. Undo any parametrization, pruning or FSDP"
            )
        if weight.dtype not in FLOATS:
            raise _unfit(path, f"is of {weight.dtype}. Convert it to floats")
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            raise _unfit(
                path, "has a hook on its gradient, which the rows would pass by. Remove it"
            )
        found.setdefault(weight, (path, []))[1].append(module)
    for weight in found.keys() & others.keys():
        why = f"is tied to {others[weight]!r}, which needs all its rows. Untie them"
        raise _unfit(found[weight][0], why)
    return found


def _unfit(name: str, why: str) -> psvar.UsageError:
    return psvar.UsageError(f"{name!r} {why}, or leave it out: by min_rows, or shard submodules.")


def _rule(
    optimizer: Any, group: dict[str, Any] | None, weight: nn.Parameter, name: str, lazy: bool
) -> optim.Optimizer | None:
    try:
        if group is None:
            raise _unfit(
                name,
                "requires a gradient, but is not in this optimizer. Pass the one that trains it, "
                "made after any deepcopy or to_empty of the model. Else freeze it",
            )
        rule = rule_of(optimizer, group, name)
        has_momentum = type(rule) in (optim.Adam, optim.AdamW) or group.get("momentum")
        if (has_momentum or group.get("weight_decay")) and not lazy:
            cause = "momentum" if has_momentum else "weight_decay"
            raise psvar.UsageError(
                f"the {cause} of this {type(optimizer).__name__} moves all rows of {name!r} in "
                "every step, and the servers move only those of a batch. Pass lazy=True to accept "
                "that. Plain SGD, Adagrad and SparseAdam give the result of one process."
            )
    except psvar.UsageError:
        if weight.requires_grad:
            raise
        return None  # a frozen one needs no rule
    return rule


def _declare(
    weight: nn.Parameter, name: str, rule: optim.Optimizer | None, padding: int | None
) -> psvar.Table:
    init = psvar.normal(1) if weight.is_meta else as_array(weight.detach().cpu())
    dtype = str(weight.dtype).removeprefix("torch.")
    table = psvar.table(name, tuple(weight.shape), dtype, init=init, reduce="mean", optimizer=rule)
    if weight.is_meta and padding is not None:
        table.assign([padding], np.zeros((1, weight.shape[1])))
    return table


def _carry_state(
    table: psvar.Table, weight: nn.Parameter, rule: optim.Optimizer, state: dict[str, Any]
) -> None:
    """Of an optimizer that has already stepped, or was loaded."""
    arrays = [state[each].to_dense() for each in _STATES if state.get(each) is not None]
    if not (arrays and (steps := int(state.get("step", 1)))):
        return
    if psvar.worker_id() == 0:
        start, kind = getattr(rule, "initial_accumulator_value", 0), type(rule).__name__
        given = {f"{kind}.state{place}": each - start for place, each in enumerate(arrays)}
        counts = torch.full((len(weight), 1), steps)
        _row_state.load(table, given | {"weight": weight, f"{kind}.counts": counts})
    psvar.barrier()


def unshard(model: Model) -> Model:
    """A copy of the model with plain torch modules, which hold all rows of its tables.

    It is for `torch.export`, an average of weights, or serving. One worker may call it alone.

    >>> words = psvar.torch.Embedding(9, 2, "words", optimizer=None, init=1)
    >>> psvar.torch.unshard(words)
    Embedding(9, 2)
    """
    if not isinstance(model, nn.Module):
        raise psvar.UsageError(f"unshard takes a model, not a {type(model).__name__}.")
    copies: dict[int, Any] = {}  # what deepcopy is to use in place of an object, by its id
    modules = [each for each in model.modules() if isinstance(each, TableModule)]
    for module in modules:
        if id(module._anchor) not in copies:
            copies[id(module._anchor)] = _weight_of(module)
        copies |= {id(module.table): None, id(module._waiting): None}
    whole = copy.deepcopy(model, copies)
    for module in modules:
        _make_plain(copies[id(module)])
    return whole


def _weight_of(module: TableModule) -> nn.Parameter:
    if module.num_embeddings is None:
        raise psvar.UsageError(
            f"table {module.table.name!r} takes any 64-bit ids, and no torch module does. To serve "
            "it, save a checkpoint, and read rows with psvar.read_checkpoint(path).pull."
        )
    if not module._plain and type(module).forward not in (Embedding.forward, EmbeddingBag.forward):
        raise psvar.UsageError(
            f"{type(module).__name__} has a forward pass of its own, which a plain copy would "
            "lack. Let it hold its embedding, or derive it from torch's and use psvar.torch.shard."
        )
    with torch.inference_mode(False):
        rows = as_tensor(module.table.pull()).to(module._anchor.device, module._anchor.dtype)
        if module._zero_row is not None:
            rows[module._zero_row] = 0
        return nn.Parameter(rows, module._anchor.requires_grad)


def _make_plain(module: Any) -> None:
    if module._plain:
        module.__class__ = module._plain
    else:
        module.__class__ = nn.Embedding if isinstance(module, Embedding) else nn.EmbeddingBag
        vars(module).update(max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False)
    module.weight = module._parameters.pop("_anchor")
    del module.table, module._waiting
