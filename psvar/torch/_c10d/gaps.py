"""Two calls with which torch does not reach a process group that is written in Python."""

import datetime
import functools
from typing import Any

import torch
import torch.distributed as dist

from psvar.torch._c10d.group import Group

_c10d, _torchs_barrier = dist.distributed_c10d, dist.monitored_barrier


def fill() -> None:
    dist.monitored_barrier = _c10d.monitored_barrier = _monitored_barrier
    op = "_c10d_functional::all_gather_into_tensor_out"
    torch.library.impl(op, ("cpu", "cuda"), _all_gather_out)


@functools.wraps(_torchs_barrier)
def _monitored_barrier(
    group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    """torch's own refuses any backend that is not called gloo."""
    if not isinstance(chosen := group or dist.group.WORLD, Group):
        _torchs_barrier(group, timeout, wait_all_ranks)
    else:
        is_number = isinstance(timeout, float)
        chosen.monitored_barrier(datetime.timedelta(seconds=timeout) if is_number else timeout)


def _all_gather_out(own: torch.Tensor, size: int, name: Any, *, out: torch.Tensor) -> Any:
    """Inductor emits it. torch's own kernel calls a method that Python cannot override."""
    group = _c10d._resolve_process_group(name) if isinstance(name, str) else name
    if isinstance(group, Group):
        group.all_gather_single(out, own).wait()
        return out
    op = torch.ops._c10d_functional.all_gather_into_tensor_out.default
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, own, size, name, out=out)
