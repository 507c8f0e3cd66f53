"""The compiled core's calls of MPI, against a library that only counts them."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p

import numpy as np
import pytest

from psvar._data.compiled import _AWAIT_SENDS, _SEND, AT_END

core = pytest.importorskip("psvar._native.core")


def test_sends_that_have_ended_are_freed_during_a_long_reduction():
    """MPI has only so many requests, and each wait looks through those that are kept."""
    held = [0]  # after each call

    @CFUNCTYPE(c_int, c_void_p, *[c_int] * 5, c_void_p)
    def isend(*_):
        held.append(held[-1] + 1)
        return 0

    @CFUNCTYPE(c_int, c_void_p, POINTER(c_int), c_void_p)
    def test(_request, has_ended, _status):
        held.append(held[-1] - 1)
        has_ended[0] = 1
        return 0

    isend_at, test_at = (ctypes.cast(each, c_void_p).value for each in (isend, test))
    network = core.Network(isend_at, 0, test_at, 0, 0, 0, 0, False, [False], 1024, 1024)
    memory, chunks = np.zeros(16, np.int64), 5000
    chunk = np.array([0, 0, 0, 0, core.address(memory), 8, 0, 0, 0, 0, 1, 0, 0, 0, 0])  # one peer
    words = [_AWAIT_SENDS, _SEND, core.address(chunk), 2]
    barrier = core.address(memory), 1, 0, [0], False
    reduction = core.Reduction(words, [1] * chunks + [0], [], [], *barrier, network)

    assert reduction.run(0, 1, 0, 1.0, 0.0) == (chunks + 1) << 2 | AT_END
    assert held[-1] == 0
    assert max(held) < 500
