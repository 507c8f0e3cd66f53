import numpy as np
import pytest

from psvar import _native
from psvar._data import patches

CORES = [None, *filter(None, [_native.load()])]


def changed(base, share):
    rng, array = np.random.default_rng(0), base.copy()
    places = rng.choice(len(base), int(share * len(base)), replace=False)
    odd_ones = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, 1.5]).astype(base.dtype)
    array[places] = rng.choice(odd_ones, len(places))
    return array


def encode_alike(array, base=None):
    first, *others = (patches.encode(array, core, base) for core in CORES)
    assert all(other.tobytes() == first.tobytes() for other in others)
    return first


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c16"])
@pytest.mark.parametrize("size", [1001, 65536, 1_100_001])
def test_a_patch_is_short_and_has_every_bit(dtype, size):
    if dtype == "c16":
        size = min(size, 65536)
    base = np.random.default_rng(1).normal(size=size).astype(dtype)
    for share in 0, 0.01:
        patch = encode_alike(array := changed(base, share), base)
        assert len(patch) <= 12 + array.nbytes * (3 * share + 0.0001)
        for core in CORES:
            patches.read((result := base.copy()).view(np.uint8), patch, True, core)
            assert result.tobytes() == array.tobytes()


@pytest.mark.parametrize("background", [0.0, -0.0, np.inf, np.nan])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_without_a_base_a_patch_has_what_differs_from_the_background(background, dtype):
    patch = encode_alike(array := changed(np.full(200_003, background, dtype), 0.01))
    assert len(patch) <= 0.03 * array.nbytes
    for core in CORES:
        result = patches.decode(patch.tobytes(), len(array), array.dtype, core)
        assert result.tobytes() == array.tobytes()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4"])
def test_a_change_of_every_element_is_no_background(dtype):
    assert encode_alike(array := np.ones(1000, dtype)) is array


def test_any_array_comes_back_and_none_grows():
    rng = np.random.default_rng(2)
    for size in range(200):
        for share in 0, 0.03, 0.1, 1:
            array = (rng.integers(1, 256, size) * (rng.random(size) < share)).astype(np.uint8)
            data = encode_alike(array)
            assert data is array or len(data) <= size // 2
            for core in CORES:
                assert (patches.decode(data, size, array.dtype, core) == array).all()


@pytest.mark.parametrize("core", CORES)
def test_a_patch_for_a_longer_array_is_refused(core):
    (array := np.zeros(100, np.int32))[-1] = 1
    with pytest.raises((ValueError, IndexError)):
        patches.decode(patches.encode(array, core), 50, array.dtype, core)
