"""Refuses objects that would lose a part of their meaning on becoming plain arrays."""

import sys
from typing import Any

import numpy as np

from psvar._errors import UsageError

PLAIN = {np.ndarray, float, int}


def check_convertible(x: Any, what: str, keeps_labels: bool = False) -> None:
    """With `keeps_labels`, the result stands for `x`, and its labels would be missed."""
    if (kind := type(x)) in PLAIN:
        return
    if isinstance(x, list | tuple):
        for item in x if not PLAIN.issuperset(map(type, x)) else ():
            check_convertible(item, f"a part of {what.removeprefix('a part of ')}", keeps_labels)
    elif _is_cuda_array(x):
        refuse_cuda_array(x, what)
    elif isinstance(x, np.ma.MaskedArray):
        raise UsageError(f"{what} is a masked array, whose mask would be lost. Pass x.filled().")
    elif (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(x):
        raise UsageError(f"{what} is a sparse {kind.__name__}. Pass x.toarray().")
    elif keeps_labels and has_labels(x):
        raise UsageError(
            f"{what} is a {kind.__name__}, whose labels would be lost: the workers' numbers would "
            "be matched by position. Give all workers the same labels (in pandas, "
            "x.reindex(labels, fill_value=0)), and pass x.to_numpy(), or each column by itself."
        )
    elif (pandas := sys.modules.get("pandas")) and isinstance(x, pandas.DataFrame):
        _check_frame(x, what)


def _is_cuda_array(x: Any) -> bool:
    """One of CuPy or Numba. torch's and JAX's have the interface too, and psvar knows those."""
    is_known = type(x).__module__.startswith(("torch", "jax")) or hasattr(x, "requires_grad")
    return hasattr(type(x), "__cuda_array_interface__") and not is_known


def refuse_cuda_array(x: Any, what: str) -> None:
    if _is_cuda_array(x):
        raise UsageError(
            f"{what} is a GPU array of {type(x).__module__.partition('.')[0]}. To average it on "
            "the GPU, pass torch.as_tensor(x), which shares its memory. Otherwise pass a copy on "
            "the host, such as CuPy's x.get()."
        )


def is_pandas(x: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(x, pandas.Series | pandas.DataFrame)


def axes_of(x: Any) -> list[Any]:
    """The pandas index of each axis of a pandas or xarray object."""
    if (xarray := sys.modules.get("xarray")) and isinstance(x, xarray.DataArray):
        return [x.get_index(name) for name in x.dims]
    return x.axes if is_pandas(x) else []


def has_labels(x: Any) -> bool:
    """Whether its axes say more than the positions do."""
    return not all(axis.equals(sys.modules["pandas"].RangeIndex(len(axis))) for axis in axes_of(x))


def _check_frame(frame: Any, what: str) -> None:
    if (array := np.asarray(frame)).dtype.kind not in "fc":
        return
    for place, (label, column) in enumerate(frame.items()):
        if column.dtype.kind in "iu" and column.tolist() != array[:, place].tolist():
            raise UsageError(
                f"{what} is a DataFrame whose integer column {label!r} would be rounded to "
                f"{array.dtype}. Pass that column by itself."
            )
