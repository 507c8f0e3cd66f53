"""A table in a module's `state_dict`: its rows as `weight`, and beside them what a resume needs."""

from typing import Any

import numpy as np
import torch

import psvar
from psvar._adapting import storage
from psvar.torch._memory import Array, as_array, as_tensor


class Misfit(Exception):
    """Why a state_dict cannot be loaded."""


def save(table: psvar.Table, padding_idx: int | None) -> dict[str, Any]:
    if storage.is_checkpointing():  # that checkpoint has the table itself
        rows: Any = torch.empty(0, device="cpu")  # for a wrapper that calls .cpu() on each value
        rows._psvar_table = table
        return {"weight": rows} | ({} if padding_idx is None else {"padding_idx": padding_idx})
    state = storage.read_state(table)
    if padding_idx is not None:  # torch's modules keep zeros in that row
        state["weight"][state["keys"] == padding_idx if "keys" in state else padding_idx] = 0
    return {name: as_tensor(array) for name, array in state.items()}


def load(table: psvar.Table, given: dict[str, Any]) -> list[str]:
    """Returns the names that the table has no use for. The rows alone are enough."""
    forms = storage.state_forms(table)
    state = {n: _array(given[n], n, dtype) for n, (_, dtype) in forms.items() if n in given}
    rows = table.shape[0] or len(state["weight"])
    if "keys" in forms:
        state.setdefault("keys", np.arange(rows))
    for name, array in state.items():
        count = len(state.get("candidates", ())) if name == "candidates" else rows
        if array.shape != (shape := tuple(count if n is None else n for n in forms[name][0])):
            raise Misfit(f"its {name} has shape {array.shape}, and the table needs {shape}")
    if "keys" in state and len(np.unique(state["keys"])) < rows:
        raise Misfit("its keys are not distinct")
    if "keys" in given and "keys" not in forms:
        raise Misfit("it has the keys of an open table, and this one has a fixed size")
    storage.write_state(table, state)
    return [name for name in given if name not in forms]


def _array(value: Any, name: str, dtype: Any) -> Array:
    if not isinstance(value, torch.Tensor) or value.is_meta or not value.ndim:
        raise Misfit(f"its {name} is no tensor of rows")
    return as_array(value.detach().cpu()).astype(dtype, copy=False)
