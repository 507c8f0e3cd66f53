"""Arrays on which a compiled loop and its numpy twin could differ."""

import ml_dtypes
import numpy as np

from psvar._data.dtypes import as_real

FLOATS = ["float32", "float64", "complex64", "complex128"]
HALVES = ["float16", "bfloat16"]


def random_rows(rng, count, width, dtype, special=None):
    """Of mixed magnitudes, so that the order of a sum shows, and at times with special values."""
    rows = np.empty((count, width), dtype)
    if rows.dtype.kind == "i":
        limits = np.iinfo(dtype)
        spare_bits = 16  # as a sum must not wrap
        return rng.integers(limits.min, limits.max, rows.shape, dtype, endpoint=True) >> spare_bits
    real = as_real(rows)
    real[...] = rng.standard_normal(real.shape) * 10.0 ** rng.integers(-4, 4, real.shape)
    limits = ml_dtypes.finfo(real.dtype)
    special = special or [np.nan, np.inf, -np.inf, limits.max, -limits.max]
    special = [*special, 0.0, -0.0, limits.tiny / 8]
    is_special = rng.random(real.shape) < rng.choice([0, 0.02, 0.5])
    real[is_special] = rng.choice(np.array(special, real.dtype), is_special.sum())
    return rows


def misaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def bits(array):
    """Any NaN counts as any other: neither numpy nor C fixes which of two survives a sum."""
    real = as_real(np.array(array, order="C"))
    if real.dtype.kind != "i":
        real[np.isnan(real)] = np.nan
    return array.shape, array.dtype, real.tobytes()


def assert_same_bits(ours, theirs):
    assert bits(ours) == bits(theirs)
