"""What the modules over a table have in common: their arguments, and their `state_dict`."""

import numbers
from typing import Any, NoReturn

import torch
from torch import nn

import psvar
from psvar._adapting import storage, wording
from psvar.optim import Optimizer
from psvar.torch import _hooks, _row_state
from psvar.torch._memory import FLOATS, as_array
from psvar.torch._rates import ScaledRate
from psvar.torch._waiting_gradients import UPDATES, WaitingGradients

_STANDARD_NORMAL = psvar.normal(1)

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


class TableModule(nn.Module):  # type: ignore[misc]
    """`Embedding` describes the arguments."""

    _most_inputs = 1  # of its forward pass
    _plain: type | None = None  # the class that it had before `shard`
    persistent = True
    _anchor: Any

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
        table = psvar.table(
            name,
            (num_embeddings, embedding_dim),
            str(dtype).removeprefix("torch."),
            init=as_array(init.cpu()) if isinstance(init, torch.Tensor) else init,
            reduce=reduce,
            optimizer=optimizer,
            **options,
        )
        self._attach(WaitingGradients(table, dtype, device, update, ScaledRate))

    def _attach(self, waiting: WaitingGradients) -> None:
        self.table, self._anchor, self._waiting = waiting.table, waiting.anchor, waiting
        _hooks.install()

    @property
    def _zero_row(self) -> int | None:
        """A sharded module's padding row keeps whatever value it has, as in torch."""
        return None if self._plain else self.padding_idx

    def __getattr__(self, name: str) -> Any:
        return self._refuse_weight() if name == "weight" else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._refuse_weight()
        super().__setattr__(name, value)

    def _refuse_weight(self) -> NoReturn:
        raise AttributeError(
            f"this module has no weight, as its rows live in table {self.table.name!r}. Give it "
            "init=, or initialise it before psvar.torch.shard. Later, set them with "
            "load_state_dict, and read them with .table.pull or psvar.torch.unshard."
        )

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.table.name!r}"

    def _ids(self, input: torch.Tensor) -> torch.Tensor:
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
        return input

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep: bool) -> None:
        if self.persistent or storage.is_checkpointing():
            state = _row_state.save(self.table, self._zero_row)
            destination.update({prefix + name: value for name, value in state.items()})
        super()._save_to_state_dict(destination, prefix, keep)  # what a subclass has
        del destination[prefix + "_anchor"]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: object,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        ours: list[str] = []  # the names that torch has no place for
        anchor, self._anchor = self._anchor, None
        try:
            super()._load_from_state_dict(state_dict, prefix, metadata, True, missing, ours, errors)
        finally:
            self._anchor = anchor
        given = {name.removeprefix(prefix): state_dict[name] for name in ours}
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
