"""Checks what users pass for tables."""

import hashlib
import math
import mmap
import numbers
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from psvar._api import arguments
from psvar._data.dtypes import OF_TABLES, Array, DType, dtype_named
from psvar._data.tables.layout import Columns, Keys
from psvar._errors import UsageError
from psvar._protocol.specs import Spec
from psvar._runtime.options import is_integer

_STREAM_BYTES = 4 << 20
_HUGE_BYTES = 1 << 30
_LEAST_SPAN = 256  # for fewer rows, keys are as fast
ALL_ROWS = "For all rows, pass slice(None)."


@dataclass(frozen=True)
class Distribution:
    """Random starting values for a table. Made by `psvar.normal` and `psvar.uniform`."""

    _kind: str
    _parameters: tuple[float, ...]
    _seed: int | None


def normal(std: float, seed: int | None = None) -> Distribution:
    """For a table's `init=`: normally distributed values, with mean 0 and deviation `std`.

    A row depends only on its key and the `seed`, whose default is made from the table's name.

    >>> E = psvar.table("E", (100, 8), init=psvar.normal(0.01))
    """
    if not _is_finite(std) or std < 0:
        raise UsageError(f"std={std!r} is not valid. Pass a finite number, 0 or more.")
    return Distribution("normal", (float(std),), _seed(seed))


def uniform(low: float, high: float, seed: int | None = None) -> Distribution:
    """For a table's `init=`: uniformly distributed values, from `low` to `high`.

    A row depends only on its key and the `seed`, whose default is made from the table's name.

    >>> E = psvar.table("E", (100, 8), init=psvar.uniform(-0.1, 0.1, seed=1))
    """
    if not (_is_finite(low) and _is_finite(high) and low <= high):
        raise UsageError(f"low={low!r}, high={high!r} is no range. Pass finite low <= high.")
    return Distribution("uniform", (float(low), float(high)), _seed(seed))


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(
        arguments.as_float(value, "a parameter of init")
    )


def _seed(seed: Any) -> int | None:
    if seed is not None and not (is_integer(seed) and 0 <= seed < 2**64):
        raise UsageError(f"seed={seed!r} is not valid. Pass an integer from 0 to 2**64 - 1.")
    return None if seed is None else int(seed)


def shape(value: Any) -> tuple[tuple[int, ...], bool]:
    """The shape with 0 for an open table's None, and whether the table is open."""
    sizes = tuple(value) if isinstance(value, tuple | list) else ()
    is_open = bool(sizes) and sizes[0] is None
    first, *rest = (0, *sizes[1:]) if is_open else sizes or (None,)
    if not (is_integer(first) and first >= 0 and all(is_integer(n) and n > 0 for n in rest)):
        raise UsageError(
            f"shape={value!r} is not valid. Pass (rows, width), or (rows,) for one number in each "
            "row. For any 64-bit keys, put None in place of rows."
        )
    return tuple(int(size) for size in (first, *rest)), is_open


def dtype(value: Any) -> DType:
    try:
        name = (
            "bfloat16" if isinstance(value, str) and value == "bfloat16" else np.dtype(value).name
        )
        if name in OF_TABLES:
            return dtype_named(name)
    except TypeError:
        pass
    except ImportError:
        raise UsageError("dtype='bfloat16' needs ml_dtypes: pip install ml_dtypes") from None
    raise UsageError(f"dtype={value!r} cannot be shared. Use one of {', '.join(OF_TABLES)}.")


def init(value: Any, spec: Spec) -> tuple[tuple[Any, ...], Array | None]:
    """The form that workers compare, and the array to stream in, if it is one."""
    kind = dtype_named(spec.dtype)
    if isinstance(value, Distribution):
        if kind.kind in "iu":
            raise UsageError(f"init={value._kind} needs a float dtype, but {spec.label} is {kind}.")
        digest = hashlib.blake2b(spec.name.encode(errors="surrogatepass"), digest_size=8).digest()
        seed = int.from_bytes(digest, "little") if value._seed is None else value._seed
        return (value._kind, *value._parameters, seed), None
    if isinstance(value, numbers.Number | np.generic):
        if kind.kind in "iu" and isinstance(value, float):
            if math.isinf(value) and spec.reduce in ("min", "max"):
                value = np.iinfo(kind).max if value > 0 else np.iinfo(kind).min
            elif value.is_integer():
                value = int(value)
        number = arguments.fitting(value, (), kind, "init", spec.label).item()
        if number != number:
            raise UsageError("init is NaN, which no push could change. Pass a number.")
        return ("constant", number), None
    if isinstance(value, str) or callable(value):
        raise UsageError(f"init={value!r} is not valid. For random rows, pass psvar.normal(0.01).")
    if spec.open:
        raise UsageError(
            f"init of the open {spec.label} must be a number, psvar.normal or psvar.uniform. "
            "Set given rows with assign."
        )
    array = arguments.fitting(value, spec.shape, kind, "init", spec.label)
    return ("array",), value if isinstance(value, np.memmap) else array


def with_policy(spec: Spec, max_rows: Any, evict: Any, min_count: Any, servers: int) -> Spec:
    if not (max_rows is None or (is_integer(max_rows) and servers <= max_rows < 2**63)):
        raise UsageError(
            f"max_rows={max_rows!r} is not valid. Pass None, or an integer of at least {servers}: "
            "each server keeps its share of the rows."
        )
    if not (isinstance(evict, str) and evict in ("lru", "lfu")):
        raise UsageError(f"evict={evict!r} is not known. Use 'lru' or 'lfu'.")
    if not (is_integer(min_count) and 1 <= min_count < 2**63):
        raise UsageError(f"min_count={min_count!r} is not valid. Pass an integer, 1 or more.")
    spec = spec._replace(min_count=int(min_count))
    if max_rows is not None:
        spec = spec._replace(max_rows=int(max_rows), evict=str(evict))
    if spec.has_policy and not spec.open:
        raise UsageError(
            f"max_rows and min_count are for open tables, and {spec.label} has a fixed number of "
            "rows. Declare its shape with None in place of that number."
        )
    return spec


def refuse_rounding(init: Any, spec: Spec) -> None:
    """For a table that is float32 only by default. A float may lose digits, but not its size."""
    if isinstance(init, Distribution) or np.can_cast((array := np.atleast_1d(init)).dtype, "f4"):
        return
    for _, block in _blocks(array):
        with np.errstate(all="ignore"):
            rounded = block.astype(np.float32)
            is_lost = ((rounded == 0) != (block == 0)) | (np.isinf(rounded) != np.isinf(block))
            if block.dtype.kind in "iu":
                is_lost = rounded.astype(block.dtype) != block
        if is_lost.any():
            raise UsageError(
                f"{block[is_lost][0]} would become {rounded[is_lost][0]:.10g} in {spec.label}, "
                f"which is float32 by default. Declare it with dtype={block.dtype.name!r}."
            )


def stream(array: Array, spec: Spec) -> Iterator[tuple[range, Array]]:
    """The array in blocks of (keys, rows)."""
    for start, block in _blocks(array):
        rows = np.array(block, dtype_named(spec.dtype), order="C")
        yield range(start, start + len(rows)), rows.reshape(-1, spec.width)


def _blocks(array: Array) -> Iterator[tuple[int, Array]]:
    """Each with its first row. A memmap's pages are let go as they are read."""
    mapping = getattr(array, "_mmap", None) if getattr(array, "mode", "c") != "c" else None
    step = max(_STREAM_BYTES // (array[:1].size * max(array.itemsize, 8) + 32), 1)
    for start in range(0, len(array), step):
        yield start, array[start : start + step]
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


class Named(NamedTuple):
    """What a call names, as `StoredTable.route` takes it."""

    keys: Keys
    columns: Columns
    shape: tuple[int, ...]  # of its values
    rows: Any  # as given, unless it names elements


def patch(rows: Any, columns: Any, spec: Spec, may_be_span: bool = True) -> Named:
    """A span is many neighbours in a fixed table, which need no keys."""
    named = _as_range(rows, spec) if type(rows) is slice else rows
    is_span = may_be_span and type(named) is range and named.step == 1
    if is_span and named.start >= 0 and named.start + _LEAST_SPAN <= named.stop <= spec.shape[0]:
        shape: tuple[int, ...] = (len(named),)
    else:
        array = keys(named, spec)
        shape, named = array.shape, array.reshape(-1)
    if columns is None or (within := _columns(columns, spec)) == range(spec.shape[1]):
        return Named(named, None, _fitting_memory(shape + spec.shape[1:], spec), rows)
    shape = _fitting_memory((*shape, len(within), *spec.shape[2:]), spec)
    return Named(named, within, shape, rows) if within else Named(keys([], spec), None, shape, None)


def _fitting_memory(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    if (nbytes := math.prod(shape) * spec.itemsize) > _HUGE_BYTES:
        np.empty(nbytes, np.uint8)  # fails here, where that does not end the job
    return shape


def _columns(value: Any, spec: Spec) -> range:
    if not isinstance(value, slice):
        raise UsageError(
            f"columns={reprlib.repr(value)} is no slice. Pass one such as slice(2, 5), after any "
            "values. For single elements, there are pull_at and push_at."
        )
    return _sliced(value, _column_count(spec), "columns")


def elements(rows: Any, columns: Any, spec: Spec) -> Named:
    count, named = _column_count(spec), keys(rows, spec)
    if isinstance(columns, slice):
        raise UsageError("a slice of columns is a patch. Give it to pull or push as columns=.")
    within = _integers(columns, spec, "columns")
    if within.size and not 0 <= int(within.min()) <= int(within.max()) < count:
        bad = _offender(within, (within < 0) | (within > count - 1), "columns")
        raise UsageError(f"{bad} is outside {spec.label}: its columns are 0 to {count - 1}.")
    try:
        named, within = np.broadcast_arrays(named, within.astype(np.int64, copy=False))
    except ValueError:
        raise UsageError(
            f"rows of shape {named.shape} and columns of shape {within.shape} do not pair up. "
            "For these columns of every row, pass rows[:, None]."
        ) from None
    shape = _fitting_memory(named.shape + spec.shape[2:], spec)
    return Named(np.ravel(named), np.ravel(within), shape, None)


def _column_count(spec: Spec) -> int:
    if len(spec.shape) == 1:
        raise UsageError(
            f"{spec.label} has one number in each row, and no columns. Name only rows."
        )
    return spec.shape[1]


def _sliced(chosen: slice, count: int, what: str) -> range:
    try:
        return range(count)[chosen]
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what}={chosen!r} is not valid: {error}.") from None


def _as_range(rows: slice, spec: Spec) -> range:
    if not spec.open:
        return _sliced(rows, spec.shape[0], "rows")
    ends = rows.start or 0, rows.stop
    if not all(is_integer(end) and end >= 0 for end in ends):
        raise UsageError(
            f"the open {spec.label} has no end to count rows={rows!r} from. Pass a slice with a "
            "start and a stop of 0 or more, a range, or its keys()."
        )
    return _sliced(rows, max(map(int, ends)) + 1, "rows")


def keys(rows: Any, spec: Spec) -> Array:
    """The rows as contiguous uint64, in their own shape. A negative key keeps its 64 bits."""
    array = _integers(_as_range(rows, spec) if type(rows) is slice else rows, spec)
    low, high = (-(2**63), 2**64 - 1) if spec.open else (0, spec.shape[0] - 1)
    if not array.dtype.hasobject:
        is_alike = array.dtype == np.int64 and array.flags.c_contiguous
        unsigned = array.view(np.uint64) if is_alike else array.astype(np.uint64, order="C")
        if spec.open or not array.size or int(unsigned.max()) <= high:  # a negative row is huge
            return unsigned
    if int(array.min()) < low or int(array.max()) > high:
        is_bad = (array.astype(object) < low) | (array.astype(object) > high)
        allowed = "keys must fit 64 bits" if spec.open else f"its rows are 0 to {high}"
        raise UsageError(f"{_offender(array, is_bad)} is outside {spec.label}: {allowed}.")
    return np.array([int(key) % 2**64 for key in array.flat], np.uint64).reshape(array.shape)


def _integers(rows: Any, spec: Spec, what: str = "rows") -> Array:
    if type(rows) is np.ndarray and rows.dtype.kind in "iu":
        return rows
    if isinstance(rows, range) and max(abs(rows.start), abs(rows.stop), abs(rows.step)) < 2**53:
        return np.arange(rows.start, rows.stop, rows.step)
    array = arguments.as_array(rows, f"{what} for {spec.label}")
    if array.dtype.kind in "iu":
        return array
    if not array.size:
        return np.empty(array.shape, np.int64)
    # numpy makes floats of a list that mixes signed and unsigned keys, so look at the originals.
    if not hasattr(rows, "dtype"):
        array = np.array(rows, object)
    is_bad = np.ones(array.shape, bool)
    if array.dtype.hasobject:
        is_bad = ~np.vectorize(is_integer, otypes=[bool])(array)
    if is_bad.any():
        cure = (
            "Convert numbers with .astype(np.int64), a mask with np.flatnonzero, and strings with "
            "psvar.hash_keys."
        )
        if what == "rows" and (rows is None or rows is ...):
            cure = ALL_ROWS
        elif type(rows) is tuple and slice in map(type, rows):
            cure = "For a patch, pass one slice as rows and the other as columns=."
        raise UsageError(
            f"{_offender(array, is_bad, what)} is not an integer, as {what} of {spec.label} must "
            f"be. {cure}"
        )
    return array


def _offender(array: Array, is_bad: Any, what: str = "rows") -> str:
    position = np.unravel_index(np.argmax(is_bad), array.shape)
    where = f"[{', '.join(str(int(index)) for index in position)}]" if position else ""
    value = array[position]
    return f"{what}{where} = {value.item() if isinstance(value, np.generic) else value!r}"
