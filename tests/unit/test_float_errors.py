import numpy as np
import pytest

import psvar
from psvar._store import float_errors, kernels

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize("version", ["1.26.4", np.__version__])
def test_settings_hold_for_the_call_alone(version, monkeypatch):
    monkeypatch.setattr(np, "__version__", version)
    strictly, before = float_errors._with(invalid="raise"), np.geterr()
    with pytest.raises(FloatingPointError):
        strictly().run(strictly().run, np.subtract, np.array([INF]), INF)
    assert np.geterr() == before


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_change_may_overwrite_the_last_pull(dtype):
    value = np.array([INF, -INF, INF, 3, NAN, 1], dtype)
    last = np.array([INF, -INF, 1, 1, INF, INF], dtype)
    kernels.write_change(last, value, last)
    np.testing.assert_array_equal(last, np.array([0, 0, INF, 2, NAN, -INF], dtype))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("size", [4, 100_000])
def test_the_users_settings_do_not_reach_into_a_sync(mode, size):
    with psvar.init(mode), np.errstate(all="raise"):
        W = psvar.shared(np.resize(np.float32([INF, 0, 3e38, 0]), size), "W")
        for _ in range(3):
            W[1::2] += 1
            psvar.sync()
        W.push(np.resize(np.float32([0, 0, 3e38, 0]), size))
        np.testing.assert_array_equal(W.pull(), np.resize([INF, 3, INF, 3], size))
        assert np.geterr()["over"] == "raise"
