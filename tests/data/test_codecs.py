import numpy as np
import pytest

import psvar
from psvar._data.codecs import codec_for

# The share of float32's bytes that is sent, and the most that is left out, by norm.
METHODS = {
    "fp16": (0.501, 2**-11), "bf16": (0.5, 2**-8), "int8": (0.255, 0.01), "sign": (0.036, 0.62),
    0.1: (0.151, 0.76),
}  # fmt: skip


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_an_encoding_is_short_and_close_at_any_scale(method, scale):
    codec, (share, error) = codec_for(method), METHODS[method]
    array = (np.random.default_rng(0).normal(size=10_001) * scale).astype(np.float32)
    data = codec.encode(array)
    left_out = codec.decode(data.tobytes(), len(array), array.dtype) - array
    assert data.nbytes <= share * array.nbytes
    assert np.linalg.norm(left_out / scale) <= error * np.linalg.norm(array / scale)


@pytest.mark.parametrize("method", METHODS)
def test_zeros_stay_zeros_and_what_is_not_finite_is_not_encoded(method):
    codec, array = codec_for(method), np.zeros(999)
    assert not codec.decode(codec.encode(array), len(array), array.dtype).any()
    for array[5] in (np.nan, -np.inf, 1e200):
        with np.errstate(over="ignore"):
            assert codec.encode(array) is None


@pytest.mark.parametrize("size", [1000, 2**16, 2**16 + 1000])
def test_top_k_takes_the_largest_and_among_equals_the_last(size):
    """numpy's partition leaves the choice among equals open."""
    codec = codec_for(0.1)
    array = np.random.default_rng(0).normal(size=size).round().astype(np.float32)
    kept = np.argsort(np.abs(array), kind="stable")[size * 9 // 10 :]
    decoded = codec.decode(codec.encode(array), size, array.dtype)
    assert np.flatnonzero(decoded).tolist() == sorted(kept)
    assert (decoded[kept] == array[kept]).all()


def test_the_compiled_core_gives_the_same_float16():
    core = pytest.importorskip("psvar._native.core")
    array = np.random.default_rng(0).lognormal(sigma=8, size=10_001).astype(np.float32)
    codecs = [codec_for("fp16", each) for each in (core, None)]
    assert len({(data := codec.encode(array)).tobytes() for codec in codecs}) == 1
    assert len({codec.decode(data, len(array), array.dtype).tobytes() for codec in codecs}) == 1


def test_bad_compression_is_refused():
    with psvar.init():
        for declare, cause in [
            (lambda: psvar.shared(np.zeros(2), "W", compress="zip"), "compress='zip' is not known"),
            (lambda: psvar.shared(np.zeros(2, int), "W", compress="sign"), "needs a float dtype"),
            (lambda: psvar.TopK(10), "fraction=10"),
        ]:
            with pytest.raises(psvar.UsageError, match=cause):
                declare()
