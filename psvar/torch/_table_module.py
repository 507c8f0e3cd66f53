"""What the modules over a table have in common: they pull rows, and take their gradients."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

import psvar
from psvar._api import storage
from psvar._protocol import wording
from psvar.optim import Optimizer
from psvar.torch import _hooks, _row_state
from psvar.torch._memory import FLOATS, Array, StagingBuffer, as_array
from psvar.torch._recomputation import RememberedRows, is_in_backward, running_regions
from psvar.torch._waiting_gradients import UPDATES, Anchor, WaitingGradients, send

Method = TypeVar("Method")

_STANDARD_NORMAL = psvar.normal(1)
# torch.compile would trace into psvar, and take its numpy calls for tensor operations.
not_compiled: Callable[[Method], Method] = torch.compiler.disable

_TABLE_OPTIONS = "max_rows", "evict", "min_count"
# Of torch's modules. The gradients are always sparse, and a norm matters only to max_norm.
_IDLE_OPTIONS = "sparse", "norm_type"
_UNSUPPORTED_OPTIONS = {
    "max_norm": "A pull never changes the rows. Limit the norm of the output, as with "
    "torch.renorm, or that of the rows in your own psvar.optim.Optimizer.",
    "scale_grad_by_freq": "Leave it out. psvar.optim.Adagrad also gives frequent ids small steps.",
    "_weight": "Pass the tensor as init.",
    "_freeze": "Pass optimizer=None.",
}


class Lookup(NamedTuple):
    module: "TableModule"
    ids: Array
    finish: Callable[[torch.Tensor], torch.Tensor]  # makes the module's output of the rows


class TableModule(nn.Module):  # type: ignore[misc]
    """`Embedding` describes the arguments."""

    _most_inputs = 1  # of its forward pass

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        name: str,
        *,
        optimizer: Optimizer | None,
        init: Any = _STANDARD_NORMAL,
        reduce: str = "mean",
        padding_idx: int | None = None,
        update: str = "optimizer",
        persistent: bool = True,
        dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = _for_table(options)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        if dtype not in FLOATS:
            allowed = ", ".join(map(str, FLOATS))
            raise psvar.UsageError(f"dtype={dtype!r} is not valid. Use one of {allowed}.")
        if update not in UPDATES:
            raise psvar.UsageError(
                f"update={update!r} is not known. Use 'optimizer', 'step' or 'backward'."
            )
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.persistent = bool(persistent)
        self.padding_idx = _checked_padding(padding_idx, num_embeddings)
        # Stands in for the weight: .to() and requires_grad_() act on it, and autograd follows it.
        self._anchor = Anchor(
            torch.empty(0, 1, dtype=dtype, device=device), requires_grad=optimizer is not None
        )
        self._staging = StagingBuffer(dtype)
        self._remembered = RememberedRows()
        self.table = psvar.table(
            name,
            (num_embeddings, embedding_dim),
            str(dtype).removeprefix("torch."),
            init=as_array(init.cpu()) if isinstance(init, torch.Tensor) else init,
            reduce=reduce,
            optimizer=optimizer,
            **options,
        )
        update = "backward" if optimizer is None else update  # nothing has to wait
        self._waiting = WaitingGradients(self.table, self._anchor, update, self._staging)
        _hooks.install()

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(
                f"this module has no weight, as its rows live in table {self.table.name!r}. Give "
                "their start as init=, read them with .table.pull, and set them with .table.assign."
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.name!r}"

    def _ids(self, input: torch.Tensor) -> Array:
        if not isinstance(input, torch.Tensor) or input.dtype not in (torch.int32, torch.int64):
            kind = input.dtype if isinstance(input, torch.Tensor) else type(input).__name__
            raise psvar.UsageError(
                f"the ids for table {self.table.name!r} must be a tensor of int64 or int32, "
                f"not {kind}. For strings, use torch.from_numpy(psvar.hash_keys(strings))."
            )
        if input.is_nested or input.layout != torch.strided:
            raise psvar.UsageError(
                f"the ids for table {self.table.name!r} cannot be a nested or sparse tensor. For "
                "bags of different lengths, pass an EmbeddingBag all ids and their offsets."
            )
        # A copy, as the caller may reuse its tensor before the backward pass.
        ids: Array = input.cpu().numpy().astype(np.int64)
        return ids

    def _real(self, ids: Array) -> Array | None:
        """Which ids are no padding, unless that is all of them."""
        if self.padding_idx is None or (is_real := ids != self.padding_idx).all():
            return None
        return np.asarray(is_real)

    def _take_gradients(self, uses: list[tuple[Array, torch.Tensor]]) -> None:
        ids = np.concatenate([each.reshape(-1) for each, _ in uses])
        parts = [gradient.detach().reshape(-1, self.embedding_dim) for _, gradient in uses]
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        if (is_real := self._real(ids)) is not None:
            ids, rows = ids[is_real], rows[torch.from_numpy(is_real)]
        self._waiting.add(ids, rows, _hooks.Backward.is_scaled)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _keep: bool) -> None:
        if self.persistent or storage.is_checkpointing():
            state = _row_state.save(self.table, self.padding_idx)
            destination.update({prefix + name: value for name, value in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        _metadata: object,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if storage.is_checkpointing():  # that checkpoint has loaded the table itself
            if isinstance(weight := given.get("weight"), torch.Tensor) and weight.numel():
                errors.append(
                    f"{prefix}weight was saved from a plain module, and is now a table. Write it "
                    "to a file with psvar export, and give that to load_state_dict."
                )
        elif "weight" not in given:
            missing.extend([prefix + "weight"] * self.persistent)
            unexpected.extend(prefix + name for name in given)
        else:
            try:
                unexpected.extend(prefix + name for name in _row_state.load(self.table, given))
                self._waiting.stepped = []  # they were meant for the old rows
            except _row_state.Misfit as error:
                errors.append(f"{prefix}weight does not fit table {self.table.name!r}: {error}.")


def look_up(lookups: Sequence[Lookup]) -> list[torch.Tensor]:
    """With one pull, and one push in the backward pass."""
    if not lookups:
        return []
    _hooks.install()
    anchors = [lookup.module._anchor for lookup in lookups]
    uses = [(module, ids) for module, ids, _ in lookups]
    rows = _Rows.apply(uses, _rows(lookups), *anchors)
    return [lookup.finish(each) for lookup, each in zip(lookups, rows, strict=True)]


def _rows(lookups: Sequence[Lookup]) -> list[Array]:
    if not (regions := running_regions()):
        return _pull(lookups)
    recalled = [module._remembered.recall(ids, regions) for module, ids, _ in lookups]
    unknown = [lookup for lookup, rows in zip(lookups, recalled, strict=True) if rows is None]
    pulled = iter(_pull(unknown) if unknown else ())
    found = [next(pulled) if rows is None else rows for rows in recalled]
    for (module, ids, _), rows in zip(lookups, found, strict=True):
        module._remembered.remember(ids, rows, regions)
    return [rows.copy() for rows in found]  # an output may share its memory, and be changed


def _pull(lookups: Sequence[Lookup]) -> list[Array]:
    if not is_in_backward():
        _hooks.Backward.is_scaled = False  # which an exception in that pass would have left set
    elif pushed := [each.table for each, _, _ in lookups if storage.is_pushed(each.table)]:
        raise psvar.UsageError(
            f"table {pushed[0].name!r} is asked during a backward pass for ids that no "
            "checkpointed forward pass has looked up. That would end its step, and see newer rows. "
            "Let the checkpointed function pick the same ids each time, or look them up outside it."
        )
    # Where only some modules train, their pushes make the rows.
    trains = torch.is_grad_enabled() and all(
        module.training and module._anchor.requires_grad for module, _, _ in lookups
    )
    real = [module._real(ids) for module, ids, _ in lookups]
    pairs = [
        (module.table, ids if is_real is None else ids[is_real])
        for (module, ids, _), is_real in zip(lookups, real, strict=True)
    ]
    return list(map(_padded, psvar.pull_many(pairs, create=trains), real))


def _padded(rows: Array, is_real: Array | None) -> Array:
    if is_real is None:
        return rows
    padded = np.zeros((*is_real.shape, rows.shape[-1]), rows.dtype)
    padded[is_real] = rows
    return padded


class _Rows(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, uses: list[tuple[TableModule, Array]], rows: list[Array], *anchors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.uses = uses
        ctx.set_materialize_grads(False)  # an output that the loss ignores pushes nothing
        outputs = [
            module._staging.to_device(each, module._anchor)
            for (module, _), each in zip(uses, rows, strict=True)
        ]
        pairs = zip(outputs, anchors, strict=True)
        ctx.mark_non_differentiable(*(out for out, anchor in pairs if not anchor.requires_grad))
        return tuple(outputs)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        by_module: dict[TableModule, list[tuple[Array, torch.Tensor]]] = {}
        for (module, ids), gradient in zip(ctx.uses, gradients, strict=True):
            if gradient is not None and module._anchor.requires_grad:
                by_module.setdefault(module, []).append((ids, gradient))
        for module, uses in by_module.items():
            module._take_gradients(uses)
        send([each._waiting for each in by_module if each._waiting.update == "backward"])
        return (None,) * (2 + len(gradients))


def _for_table(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name in _UNSUPPORTED_OPTIONS:
            if value is not None and value is not False:
                raise psvar.UsageError(f"{name} is not supported. {_UNSUPPORTED_OPTIONS[name]}")
        elif name not in _TABLE_OPTIONS + _IDLE_OPTIONS:
            own = "init", "reduce", "padding_idx", "update", "persistent", "dtype", "device"
            known = wording.names(own + _TABLE_OPTIONS, like=name)
            raise psvar.UsageError(f"an embedding has no option {name!r}. It has {known}.")
    return {name: options[name] for name in _TABLE_OPTIONS if name in options}


def _checked_padding(padding_idx: Any, rows: int | None) -> int | None:
    if padding_idx is None:
        return None
    limit = rows if isinstance(rows, numbers.Integral) else 2**63
    if not isinstance(padding_idx, numbers.Integral) or not -limit <= int(padding_idx) < limit:
        raise psvar.UsageError(
            f"padding_idx={padding_idx!r} is no id. Pass an integer from {-limit} to {limit - 1}."
        )
    return int(padding_idx) if rows is None else int(padding_idx) % limit
