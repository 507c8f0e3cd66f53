"""`allreduce`, `broadcast` and `allgather`: checks their data, and takes it through the barrier."""

import contextlib
import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from psvar._api import arguments, foreign, leaves, pickling
from psvar._api.context import Context, OfJob, exclusive
from psvar._api.structure import flatten
from psvar._data.dtypes import Array, DType, dtype_named
from psvar._data.tasks import NO_OPERANDS, Operands
from psvar._errors import UsageError
from psvar._protocol.calls import ArraySpec, Call
from psvar._protocol.collectives import NUMBER_OPS
from psvar._runtime import sites

# Up to this size, a broadcast's data travels with the barrier's own messages.
_INLINE_BYTES = 4 << 10


def call_name(name: str | None) -> str:
    return sites.caller_name() if name is None else arguments.name(name)


def allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    if context.repeatable and type(x) is np.ndarray and type(op) is str and x.flags.carray:
        result = np.empty_like(x)
        operands = Operands({0: x.reshape(-1)}, {0: result.reshape(-1)})
        if context.replay((name, op, x.shape, x.dtype), operands):
            return result
    return _allreduce(owner, x, op, name)


@exclusive
def _allreduce(owner: OfJob, x: Any, op: str, name: str) -> Any:
    context = owner._context
    if not isinstance(op, str) or op not in NUMBER_OPS:
        raise UsageError(f"op={op!r} is not known. Use 'sum', 'mean', 'min' or 'max'.")
    is_bfloat16 = leaves.is_tensor(x) and leaves.dtype_name(x.dtype) == "bfloat16"
    if isinstance(x, dict) or is_bfloat16:  # which no ndarray could stand for
        return _allreduce_tree(context, x, op, name)
    x = x.item() if isinstance(x, np.generic) else leaves.read(x, "x") if leaves.is_tensor(x) else x
    array, session = _numbers(x, op), context.session
    if isinstance(x, numbers.Complex):
        operation = session.worker.collective(Call("allreduce", name, op), _plain(x))
        total, _, present = context.run(operation, "allreduce", name)
        return total / present.bit_count() if op == "mean" else total
    call = Call("allreduce", name, op, shape=array.shape, dtype=array.dtype.name)
    dtype = _result_dtype(dtype_named(call.dtype), op)
    source, result = np.require(array, dtype, ["C", "A"]).reshape(-1), np.empty(array.shape, dtype)
    specs = (ArraySpec(source.size, dtype.name),)

    def reduce(operands: Operands) -> None:
        context.run(session.worker.collective(call, None, specs, operands), "allreduce", name)

    reduce(Operands({0: source}, {0: result.reshape(-1)}))
    if array.dtype == dtype:
        context.allow_replay((name, op, array.shape, dtype), reduce)
    return result


def _allreduce_tree(context: Context, x: Any, op: str, name: str) -> Any:
    """Its numbers travel with the barrier, as a lone one does, and its arrays in one exchange."""
    found, rebuild = flatten(x, "x", leaves.is_leaf_or_tensor)
    scalars, sources, forms = {}, {}, []
    for path, leaf in sorted(found.items()):
        if isinstance(
            leaf := leaf.item() if isinstance(leaf, np.generic) else leaf, numbers.Complex
        ):
            scalars[path] = _plain(leaf)
            forms.append((path, _numbers(leaf, op).shape, "number"))
        else:
            array = _numbers(leaves.read_numbers(leaf, path), op)
            dtype = _result_dtype(dtype_named(array.dtype.name), op)
            sources[path] = np.require(array, dtype, ["C", "A"])
            forms.append((path, array.shape, leaves.dtype_name(leaf.dtype)))
    results = {path: np.empty_like(source) for path, source in sources.items()}
    flat = ({n: each.reshape(-1) for n, each in enumerate(d.values())} for d in (sources, results))
    specs = tuple(ArraySpec(each.size, each.dtype.name) for each in sources.values())
    call, session = Call("allreduce", name, op, leaves=tuple(forms)), context.session
    values = tuple(scalars.values()) or None
    operation = session.worker.collective(call, values, specs, Operands(*flat))
    outcome = context.run(operation, "allreduce", name)
    totals = outcome.value or ()
    if op == "mean":
        totals = [total / outcome.present.bit_count() for total in totals]
    made = {path: leaves.like(found[path], result) for path, result in results.items()}
    return rebuild(made | dict(zip(scalars, totals, strict=True)))


def _plain(x: Any) -> Any:
    """A subclass could not be unpickled on a rank that has not defined it."""
    if isinstance(x, int):
        return x if isinstance(x, bool) else int(x)
    return float(x) if isinstance(x, numbers.Real) else complex(x)


def _numbers(x: Any, op: str) -> Array:
    foreign.check_convertible(x, "x", keeps_labels=True)
    try:
        array = np.asarray(0 if isinstance(x, int) else x)  # a Python int may outgrow int64
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"x must be a number or an array of numbers: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise UsageError(
            f"x must be a number, an array of numbers or a dict of those, not {type(x).__name__}."
        )
    if array.dtype.kind == "c" and op in ("min", "max"):
        raise UsageError(f"op={op!r} has no meaning for a complex x. Reduce abs(x) instead.")
    return array


def _result_dtype(dtype: DType, op: str) -> DType:
    if op in ("min", "max") or dtype.kind not in "biu":
        return dtype
    if op == "mean":
        return np.dtype(np.float64)
    return np.dtype(np.int64) if dtype.itemsize < 4 else dtype


def broadcast(context: Context, x: Any, root: int, name: str) -> Any:
    session, parts = context.session, None
    root = arguments.root(root, len(session.membership.workers))
    if root == session.worker.id:
        try:
            parts = pickling.pack(_carried(x))
        except UsageError:
            context.advice.refused_broadcasts.add(name)
            raise
        context.advice.note_broadcast(name)
    if (received := _send(context, Call("broadcast", name, root=root), parts)) is None:
        raise session.worker.root_is_lost(root, f"given the value of broadcast(name={name!r})")
    return pickling.unpack(received, root)


def allgather(context: Context, x: Any, name: str) -> list[Any]:
    """Small values travel with the barrier, and each larger one then in a broadcast."""
    worker, parts, call = context.session.worker, pickling.pack(x), Call("allgather", name)
    operation = worker.collective(call, {worker.id: _inline(parts)})
    received: list[Iterable[Any] | None] = [None] * len(context.session.membership.workers)
    for root, inline in sorted(context.run(operation, call.kind, name).value.items()):
        sending = Call("broadcast", name, root=root), parts if root == worker.id else None
        received[root] = map(bytearray, inline) if inline else _send(context, *sending)
    return [each and pickling.unpack(each, root) for root, each in enumerate(received)]


def _inline(parts: list[Array]) -> list[bytes] | None:
    return [part.tobytes() for part in parts] if sum(map(len, parts)) <= _INLINE_BYTES else None


def _send(context: Context, call: Call, parts: list[Array] | None) -> Iterable[Any] | None:
    """Returns a copy of the root's parts, or None if it is lost."""
    inline, specs, operands = parts and _inline(parts), tuple[ArraySpec, ...](), NO_OPERANDS
    if parts and not inline:
        specs = tuple(ArraySpec(len(part), "uint8") for part in parts)
        operands = Operands(dict(enumerate(parts)), {})
    operation = context.session.worker.collective(call, inline, specs, operands)
    inline, arrays, _ = context.run(operation, call.kind, call.name)
    return map(bytearray, inline) if inline else [array.data for array in arrays.values()] or None


def _carried(x: Any) -> Any:
    """What numpy takes for an array comes back as an ndarray, unless that would lose something."""
    if leaves.is_tensor(x):
        with contextlib.suppress(TypeError):  # numpy lacks its dtype or layout
            return x.numpy(force=True)
        return x.detach()
    is_array = hasattr(x, "__array__") and not isinstance(x, np.generic | np.ma.MaskedArray | type)
    if is_array and not _is_labelled(x):
        with contextlib.suppress(TypeError):  # as for a JAX key
            if not (array := np.asarray(x)).dtype.hasobject:
                return array
    return x


def _is_labelled(x: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_mixed = pandas and isinstance(x, pandas.DataFrame) and len(set(x.dtypes)) > 1
    return bool(is_mixed) or foreign.has_labels(x)
